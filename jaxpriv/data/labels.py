"""The labels that a run asks for, on the rows that have them all."""

import dataclasses
import itertools
from collections.abc import Mapping, Sequence
from pathlib import Path, PureWindowsPath
from typing import Self

import numpy as np

from jaxpriv.data import celeba
from jaxpriv.data.columns import Column, read_column, read_people
from jaxpriv.data.names import is_image_name
from jaxpriv.data.tables import Table, read_table
from jaxpriv.errors import JaxprivError
from jaxpriv.progress import log


@dataclasses.dataclass(frozen=True)
class Labels:
    """Labels of the ``rows`` of some array. Every other field has one entry per kept row.

    Attributes:
        agree_with_keys: Whether the array's file names its rows as the table does, row by row.
    """

    rows: np.ndarray
    columns: dict[str, Column]
    groups: np.ndarray | None
    table: Table
    notes: tuple[str, ...] = ()
    agree_with_keys: bool = False

    def take(self, keep: np.ndarray) -> Self:
        """The given rows, and only the classes that they have, of which there must be two."""
        columns = {}
        for name, column in self.columns.items():
            used, codes = np.unique(column.codes[keep], return_inverse=True)
            classes = tuple(column.classes[code] for code in used)
            if len(classes) < 2:
                found = f"only the label {classes[0]!r}" if classes else "no label"
                raise JaxprivError(
                    f"{self.table.source}: {name!r} has {found} on the {len(keep):,} usable rows; "
                    "at least two classes are needed."
                )
            columns[name] = Column(codes.astype(np.int32), classes, column.take(keep).numbers)
        groups = None if self.groups is None else self.groups[keep]
        return dataclasses.replace(
            self, rows=self.rows[keep], columns=columns, groups=groups, table=self.table.take(keep)
        )


def select_labels(table: Table, columns: Sequence[str], group: str | None) -> Labels:
    """Reads the columns as classes, and leaves out and counts the rows where one is empty."""
    found = {name: read_column(table, name) for name in columns}
    group = celeba.people_column(table, group)
    groups = None if group is None else read_people(table, group)
    codes = [(name, column.codes) for name, column in found.items()]
    keep, notes = np.ones(len(table), bool), []
    for name, values in itertools.chain(codes, [] if groups is None else [(group, groups)]):
        if (empty := values < 0).any():
            notes.append(
                f"Left out {empty.sum():,} of {len(table):,} rows that have no value for {name!r}."
            )
            log.warning("The first row without %r is %s.", name, table.place(np.argmax(empty)))
            keep &= ~empty
    labels = Labels(np.arange(len(table)), found, groups, table, tuple(notes))
    return labels.take(np.flatnonzero(keep))


def read_labels(
    path: Path,
    columns: Sequence[str],
    *,
    group: str | None = None,
    rows: int | None = None,
    names: Sequence[str] | None = None,
    order: np.ndarray | None = None,
    keys: Mapping[str, list[str]] | None = None,
) -> Labels:
    """Reads the labels of an array's rows from a table.

    Args:
        path: The table.
        columns: The columns to read as classes.
        group: The column that tells people apart. CelebA's identities load by themselves.
        rows: The array's length, when row ``i`` of the table describes its row ``i``.
        names: The file behind each row of the array, when rows are joined by name.
        order: The table's row for each row of the array, when that was shuffled.
        keys: Columns of the array's own file that tell its rows apart, by title.
    """
    table = celeba.complete(read_table(Path(path), columns), Path(path))
    agree = False
    if names is not None:
        table = table.named(names)
    elif rows is not None and rows != len(table):
        raise JaxprivError(
            f"{path} has {len(table):,} rows of labels, but there are {rows:,} rows of features. "
            "Row i of the table must describe row i of the features."
        )
    elif order is not None:
        table = table.take(order)
    else:
        agree = _agree_in_order(table, keys or {})
    return dataclasses.replace(select_labels(table, columns, group), agree_with_keys=agree)


def _agree_in_order(table: Table, keys: Mapping[str, list[str]]) -> bool:
    """Refuses another order: labels on the wrong rows look like features that give nothing away."""
    agree = False
    for title, ours in keys.items():
        if table.find(title) is not None:
            theirs = table.values(title).tolist()
        elif is_image_name(ours[0]) and any(map(is_image_name, table.cells[0])):
            theirs = table.file_names()
        else:
            continue
        ours, theirs = ([PureWindowsPath(cell).name for cell in each] for each in (ours, theirs))
        if ours != theirs and sorted(ours) == sorted(theirs):
            row = next(row for row, cell in enumerate(ours) if cell != theirs[row])
            raise JaxprivError(
                f"{table.place(row)} describes {theirs[row]!r}, but that row of the features is "
                f"{ours[row]!r}. Sort both files in the same way."
            )
        # Running numbers agree whatever the order that each file was in when it got them.
        counts_up = ours in ([str(row + first) for row in range(len(ours))] for first in (0, 1))
        agree |= ours == theirs and len(set(ours)) == len(ours) and not counts_up
    return agree
