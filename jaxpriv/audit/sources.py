"""Lines up a feature file, a label table and images, and audits them."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path

from jaxpriv.audit.core import audit
from jaxpriv.audit.gan import GanAttack
from jaxpriv.audit.results import Audit
from jaxpriv.config import MaxLeak
from jaxpriv.data.cache import decode_cached
from jaxpriv.data.images import list_images
from jaxpriv.data.joining import read_labelled_features
from jaxpriv.data.preparation import Preparation
from jaxpriv.progress import Progress


def audit_files(
    features: str | Path,
    labels: str | Path,
    private: Sequence[str],
    targets: Sequence[str] = (),
    *,
    group: str | None = None,
    images: str | Path | None = None,
    max_leak: float | Mapping[str, float] | MaxLeak = None,
    size: int | None = None,
    skip_bad: bool = False,
    gan: GanAttack | None = None,
    seed: int = 0,
    progress: Progress | None = None,
) -> Audit:
    """Reads the files and runs `audit` on them.

    Row ``i`` of the table describes row ``i`` of the features, unless ``NAME.rows.csv`` lies beside
    ``NAME.npy``, as `encode` leaves it: then the table is joined through that.

    Args:
        features: A .npy, .npz, .safetensors, .csv or .parquet file.
        labels: The table. With `images`, its first column names the files.
        private: The columns to hide.
        targets: The columns shared on purpose.
        group: The column that tells people apart.
        images: A folder or zip, for the reconstruction attack.
        max_leak: A limit for all private columns, or for some by name.
        size: The side at which images are redrawn. By default 64.
        skip_bad: Whether to leave out rows whose image cannot be read.
        gan: Adds the paper's generator and discriminator to the quick decoder.
        seed: Decides the splits and the attackers' draws.
        progress: Called with a task's name, the steps done and the steps in all.
    """
    joined = read_labelled_features(Path(features), Path(labels), [*private, *targets], group)
    x, table = joined.features, joined.labels
    notes, pixels = list(table.notes), None
    if images is not None:
        names = joined.files
        listed = table.table.file_names() if names is None else [names[row] for row in table.rows]
        files = list_images(images).named(listed)
        preparation = Preparation.suited_to((None, None, 3), size)
        decoded = decode_cached(files, preparation, skip_bad=skip_bad, progress=progress)
        table, pixels = table.take(decoded.rows), decoded.pixels
        notes += decoded.notes
    binned = {name: table.columns[name].numbers for name in private}
    result = audit(
        x if len(table.rows) == len(x) else x[table.rows],
        {name: table.columns[name].values() for name in private},
        {name: table.columns[name].values() for name in targets},
        groups=table.groups,
        images=pixels,
        max_leak=max_leak,
        numbers={name: numbers for name, numbers in binned.items() if numbers is not None},
        name_columns={
            title: [cells[row] for row in table.rows] for title, cells in joined.keys.items()
        },
        in_step=joined.in_step,
        gan=gan,
        seed=seed,
        progress=progress,
    )
    return replace(result, notes=notes + result.notes)
