"""Lines up a feature file with its labels, in order or through the order that `encode` recorded."""

import dataclasses
from collections.abc import Sequence
from pathlib import Path

import numpy as np

from jaxpriv.data.features import read_keyed_features
from jaxpriv.data.labels import Labels, read_labels
from jaxpriv.data.tables import read_table
from jaxpriv.errors import JaxprivError


def order_file(templates: Path) -> Path:
    """Where `encode` records the image behind each template."""
    return templates.with_suffix(".rows.csv")


def recorded_names(features: Path, rows: int) -> list[str] | None:
    """The image behind each row, if `encode` recorded it."""
    order = order_file(features)
    if not order.exists():
        return None
    names = read_table(order).values("file").tolist()
    if len(names) != rows:
        raise JaxprivError(f"{order} lists {len(names):,} files, but {features} has {rows:,} rows.")
    return names


def read_labelled_features(
    features: Path, labels: Path, columns: Sequence[str], group: str | None
) -> tuple[np.ndarray, Labels, list[str] | None]:
    """All the features, the labels of their usable rows, and every row's file if recorded."""
    x, keys = read_keyed_features(features)
    names = recorded_names(features, len(x))
    table = read_labels(labels, columns, group=group, rows=len(x), names=names, keys=keys)
    if names is not None:
        notes = (*table.notes, "Labels were joined to the templates by file name.")
        table = dataclasses.replace(table, notes=notes)
    return x, table, names
