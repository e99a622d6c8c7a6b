"""The labels that a run asks for, on the rows that have them all."""

import dataclasses
from collections.abc import Sequence
from typing import Self

import numpy as np

from jaxpriv.data import celeba
from jaxpriv.data.columns import Column, read_column, read_people, title_of
from jaxpriv.data.tables import Table
from jaxpriv.errors import JaxprivError
from jaxpriv.notes import note


@dataclasses.dataclass(frozen=True)
class Labels:
    """Labels of the ``rows`` of some array. Every other field has one entry per kept row."""

    rows: np.ndarray
    columns: dict[str, Column]
    groups: np.ndarray | None
    table: Table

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
    keep = np.ones(len(table), bool)
    for name, values in codes + ([] if group is None or groups is None else [(group, groups)]):
        if (empty := values < 0).any():
            written = sorted(set(table.values(title_of(table, name))[empty]) - {""})
            marked = f", or have {' or '.join(map(repr, written))} there" * bool(written)
            note(
                f"Left out {empty.sum():,} of {len(table):,} rows that have no value for "
                f"{name!r}{marked}.",
                example=f"The first is {table.place(np.argmax(empty))}.",
            )
            keep &= ~empty
    return Labels(np.arange(len(table)), found, groups, table).take(np.flatnonzero(keep))
