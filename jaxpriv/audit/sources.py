"""Lines up a feature file, a label table and images, and audits them."""

from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from jaxpriv.audit.core import audit
from jaxpriv.audit.gan import GanAttack
from jaxpriv.audit.results import Audit
from jaxpriv.data.cache import decode_cached
from jaxpriv.data.images import list_images
from jaxpriv.data.joining import order_file, read_labelled_features
from jaxpriv.data.preparation import Preparation
from jaxpriv.progress import Progress

_NO_GAIN = 0.02  # Of a target's accuracy over its majority share.


def audit_files(
    features: str | Path,
    labels: str | Path,
    private: Sequence[str],
    targets: Sequence[str] = (),
    *,
    group: str | None = None,
    images: str | Path | None = None,
    size: int | None = None,
    skip_bad: bool = False,
    gan: GanAttack | None = None,
    seed: int = 0,
    progress: Progress | None = None,
) -> Audit:
    """Reads the files and runs `audit` on them.

    Row ``i`` of the table describes row ``i`` of the features, unless ``NAME.rows.csv`` lies beside
    ``NAME.npy``, as `encode` leaves it: then the table is joined by file name.

    Args:
        features: A .npy, .npz, .safetensors, .csv or .parquet file.
        labels: The table. With `images`, its first column names the files.
        private: The columns to hide.
        targets: The columns shared on purpose.
        group: The column that tells people apart.
        images: A folder or zip, for the reconstruction attack.
        size: The side at which images are redrawn. By default 64.
        skip_bad: Whether to leave out rows whose image cannot be read.
        gan: Adds the paper's generator and discriminator to the quick decoder.
        seed: Decides the splits and the attackers' draws.
        progress: Called with a task's name, the steps done and the steps in all.
    """
    columns = [*private, *targets]
    x, table, names = read_labelled_features(Path(features), Path(labels), columns, group)
    notes, pixels = list(table.notes), None
    if images is not None:
        listed = table.table.file_names() if names is None else [names[row] for row in table.rows]
        files = list_images(images).named(listed)
        preparation = Preparation.suited_to((None, None, 3), size)
        decoded = decode_cached(files, preparation, skip_bad=skip_bad, progress=progress)
        table, pixels = table.take(decoded.rows), decoded.pixels
        notes += decoded.notes
    values = {
        name: np.array(each.classes, object)[each.codes] for name, each in table.columns.items()
    }
    result = audit(
        x if len(table.rows) == len(x) else x[table.rows],
        {name: values[name] for name in private},
        {name: values[name] for name in targets},
        groups=table.groups,
        images=pixels,
        gan=gan,
        seed=seed,
        progress=progress,
    )
    scores = result.target.values()
    if names is None and scores and all(s.accuracy < s.majority_share + _NO_GAIN for s in scores):
        notes.append(
            "The features tell next to nothing about the targets. If the table's rows are in "
            "another order than theirs, this audit is void: templates from `jaxpriv encode` need "
            f"their {order_file(Path(features)).name} beside them."
        )
    return replace(result, notes=notes + result.notes)
