"""Lines up a feature file, a label table and images, and audits them."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np

from jaxpriv._progress import Progress, collect_notes
from jaxpriv.audit._core import audit
from jaxpriv.audit._results import Audit
from jaxpriv.config import MaxLeak
from jaxpriv.data._decoding import decode_cached
from jaxpriv.data._images import list_files
from jaxpriv.data._labels import other_columns
from jaxpriv.data._pixels import Preparation
from jaxpriv.data._tables import Table
from jaxpriv.data.dataset import read_labelled_features
from jaxpriv.errors import JaxprivError

if TYPE_CHECKING:
    from jaxpriv.audit.gan import GanAttack


def audit_files(
    features: str | Path,
    labels: str | Path,
    private: Sequence[str],
    targets: Sequence[str] = (),
    *,
    group: str | None = None,
    images: str | Path | None = None,
    originals: str | Path | None = None,
    max_leak: float | Mapping[str, float] | MaxLeak = None,
    size: int | None = None,
    skip_bad: bool = False,
    gan: "GanAttack | None" = None,
    seed: int = 0,
    progress: Progress | None = None,
) -> Audit:
    """Reads the files and runs `audit` on them.

    Rows are joined by name where both files have names, and else by position. Templates are joined
    through the ``NAME.rows.csv`` that `encode` left beside them.

    Args:
        features: A .npy, .npz, .safetensors, .csv or .parquet file.
        labels: The table. With `images`, it or the features must name the files.
        private: The columns to hide.
        targets: The columns shared on purpose.
        group: The column that tells people apart.
        images: A folder or zip, for the reconstruction attack.
        originals: The features that these were made from, to measure how much they keep.
        max_leak: A limit for all private columns, or for some by name.
        size: The side at which images are redrawn. By default 64.
        skip_bad: Whether to leave out rows whose image cannot be read.
        gan: Adds the paper's generator and discriminator to the quick decoder.
        seed: Decides the splits and the attackers' draws.
        progress: Called with a task's name, the steps done and the steps in all.
    """
    columns, pixels = [*private, *targets], None
    with collect_notes() as notes:
        joined = read_labelled_features(Path(features), Path(labels), columns, group, private)
        x, table = joined.file.values, joined.labels
        sources = None
        if originals is not None:  # Through the same table, so that their order does not matter.
            other = read_labelled_features(Path(originals), Path(labels), columns, group, private)
            sources = other.file.values[other.labels.rows], other.labels.table.lines
        if images is not None:
            listing = table.table
            if joined.images is not None:
                listing = Table.of(str(features), {"file": joined.images}).take(table.rows)
            files, _ = list_files(images).listed_in(listing, columns)
            preparation = Preparation.suited_to((None, None, 3), size)
            decoded = decode_cached(files, preparation, skip_bad=skip_bad, progress=progress)
            table, pixels = table.take(decoded.rows), decoded.pixels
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
            title: [cells[row] for row in table.rows] for title, cells in joined.file.names.items()
        },
        in_step=joined.in_step,
        originals=sources and _in_order(*sources, table.table.lines),
        others=other_columns(table.table, [*columns, group]),
        gan=gan,
        seed=seed,
        progress=progress,
    )
    return replace(result, notes=list(dict.fromkeys(notes + result.notes)))


def _in_order(originals: np.ndarray, lines: np.ndarray, wanted: np.ndarray) -> np.ndarray:
    """The originals that the ``wanted`` lines of the table describe."""
    order = np.argsort(lines)
    if len(np.unique(lines)) < len(lines) or not np.isin(wanted, lines).all():
        raise JaxprivError("`originals` needs one row for each row of the features.")
    return originals[order[np.searchsorted(lines[order], wanted)]]
