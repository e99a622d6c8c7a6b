"""The rows that a code is made from."""

from typing import NamedTuple

import numpy as np

from jaxpriv.data.splits import TEST
from jaxpriv.stats.leak import Cells
from jaxpriv.stats.splits import combine, first_rows, number_rows, relate_rows, sample_people
from jaxpriv.training.state import Columns

_MOST_ROWS = 20_000  # In any one fit or comparison.


class Study(NamedTuple):
    """Rows with all that is known of them.

    Attributes:
        features: Standardised.
        spreads: Each column's standard deviation before that.
        targets, private: Class numbers, with a column per label.
        groups: Each row's person, if people are known.
        split: Training rows teach the reader and the bits. Validation rows balance the labels and
            pick the code. Test rows meet only that code.
    """

    features: np.ndarray
    spreads: np.ndarray
    targets: np.ndarray
    private: np.ndarray
    columns: Columns
    groups: np.ndarray | None
    split: np.ndarray

    def people(self, rows: np.ndarray) -> np.ndarray:
        return combine(rows if self.groups is None else self.groups[rows])

    def rows(self, part: int) -> np.ndarray:
        return np.flatnonzero(self.split == part)

    def enough_rows(self, part: int, seed: int) -> np.ndarray:
        """The rows of a part of the split or, of a large one, those of as many people as may be."""
        rows = self.rows(part)
        return rows[sample_people(self.people(rows), _MOST_ROWS, np.random.default_rng(seed))]

    def coincidence(self, rows: np.ndarray) -> float:
        """The chance that one row each of two of these people are equal."""
        value, person = number_rows(self.features[rows]), self.people(rows)
        share = 1 / np.bincount(person)[person]
        of_all, of_each = np.bincount(value, share), np.bincount(combine(value, person), share)
        return float(of_all @ of_all - of_each @ of_each) / (person.max() + 1) ** 2

    def new_test_rows(self) -> np.ndarray:
        """The test rows, less those of people who have a copy of another person's record."""
        person = self.people(np.arange(len(self.split)))
        labels = combine(*self.targets.T, *self.private.T)
        record = relate_rows(self.features, labels, None).record
        owners = np.bincount(record[first_rows(combine(record, person))])
        return np.flatnonzero((self.split == TEST) & ~np.isin(person, person[owners[record] > 1]))

    def secrets(self, rows: np.ndarray) -> list[Cells]:
        """The cells of each private column and, if there are several, last of all of them."""
        secrets = list(zip(self.private.T, self.columns.private, strict=True))
        if len(secrets) > 1:
            joint = combine(*self.private.T)
            secrets.append((joint, int(joint.max()) + 1))
        combination = np.ravel_multi_index(tuple(self.targets[rows].T), self.columns.targets)
        person = self.people(rows)
        return [Cells(codes[rows], combination, person, classes) for codes, classes in secrets]
