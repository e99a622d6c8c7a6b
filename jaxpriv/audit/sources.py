"""Lines up a feature file, a label table and images, and audits them."""

from collections.abc import Callable, Sequence
from dataclasses import replace
from pathlib import Path

import numpy as np

from jaxpriv.audit.core import audit
from jaxpriv.audit.gan import GanAttack
from jaxpriv.audit.results import Audit
from jaxpriv.data.cache import decode_cached
from jaxpriv.data.features import read_features
from jaxpriv.data.images import list_images
from jaxpriv.data.labels import read_labels
from jaxpriv.data.preparation import Preparation
from jaxpriv.data.tables import read_table
from jaxpriv.errors import JaxprivError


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
    progress: Callable[[str, int, int], None] | None = None,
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
    x = read_features(Path(features))
    names = _file_names(Path(features), len(x))
    table = read_labels(Path(labels), [*private, *targets], group=group, rows=len(x), names=names)
    notes, pixels = list(table.notes), None
    if names is not None:
        notes.append("Labels were joined to the templates by file name.")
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
    return replace(result, notes=notes + result.notes)


def _file_names(features: Path, rows: int) -> list[str] | None:
    """The image behind each template, if `encode` recorded it."""
    order = features.with_suffix(".rows.csv")
    if not order.exists():
        return None
    names = read_table(order).values("file").tolist()
    if len(names) != rows:
        raise JaxprivError(f"{order} lists {len(names):,} files, but {features} has {rows:,} rows.")
    return names
