"""The people and the rows that a code is made from."""

import math
from collections.abc import Mapping
from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from jaxpriv.config import MaxLeak
from jaxpriv.data.columns import Column
from jaxpriv.data.splits import TRAIN
from jaxpriv.stats.leak import Cells
from jaxpriv.stats.limits import Limits, joint_name, resolve_limits
from jaxpriv.stats.splits import combine, first_rows, number_rows, relate_rows, sample_people
from jaxpriv.training.stages import Labels
from jaxpriv.training.state import Columns

_MOST_ROWS = 20_000  # In any one fit or comparison.


class Secret(NamedTuple):
    """A private column, or the combinations of several, with a class number for every row."""

    name: str
    codes: np.ndarray
    classes: int

    @property
    def chance(self) -> float:
        return 1 / self.classes

    def limit(self, limits: Limits) -> float:
        return limits.columns.get(self.name, limits.joint(self.chance))


@dataclass(frozen=True)
class Population:
    """All that is known of some rows before any training.

    Attributes:
        groups: Each row's person, if people are known.
        split: Training rows teach the reader and the bits. Validation rows balance the labels and
            pick the code. Test rows meet only that code.
    """

    targets: Mapping[str, Column]
    private: Mapping[str, Column]
    groups: np.ndarray | None
    split: np.ndarray

    @cached_property
    def labels(self) -> Labels:
        """The class numbers, and the rows to train on."""

        def codes(columns: Mapping[str, Column]) -> np.ndarray:
            stacked = np.array([column.codes for column in columns.values()], np.int32)
            return stacked.reshape(len(columns), len(self.split)).T

        def classes(columns: Mapping[str, Column]) -> tuple[int, ...]:
            return tuple(len(column.classes) for column in columns.values())

        columns = Columns(classes(self.targets), classes(self.private))
        return Labels(codes(self.targets), codes(self.private), columns, self.rows(TRAIN))

    @cached_property
    def secrets(self) -> list[Secret]:
        """Each private column and, if there are several, last of all of them."""
        secrets = [Secret(name, c.codes, len(c.classes)) for name, c in self.private.items()]
        if len(secrets) > 1:
            joint = combine(*self.labels.private.T)
            secrets.append(Secret(joint_name(self.private), joint, int(joint.max()) + 1))
        return secrets

    @cached_property
    def combination(self) -> np.ndarray:
        """Each row's combination of the targets, numbered among those that occur."""
        return combine(*self.labels.targets.T)

    @property
    def combinations(self) -> int:
        return int(self.combination.max()) + 1

    @property
    def label_words(self) -> int:
        return math.prod(self.labels.columns.targets)

    def limits(self, max_leak: MaxLeak) -> Limits:
        return resolve_limits(
            max_leak, {s.name: s.chance for s in self.secrets[: len(self.private)]}
        )

    def people(self, rows: np.ndarray) -> np.ndarray:
        return combine(rows if self.groups is None else self.groups[rows])

    def count_people(self, rows: np.ndarray) -> int:
        return len(rows if self.groups is None else np.unique(self.groups[rows]))

    def rows(self, *parts: int) -> np.ndarray:
        return np.flatnonzero(np.isin(self.split, parts))

    def enough_rows(self, part: int, seed: int) -> np.ndarray:
        """The rows of a part of the split or, of a large one, those of as many people as may be."""
        rows = self.rows(part)
        return rows[sample_people(self.people(rows), _MOST_ROWS, np.random.default_rng(seed))]

    def cells(self, secret: Secret, rows: np.ndarray) -> Cells:
        return Cells(secret.codes[rows], self.combination[rows], self.people(rows), secret.classes)

    def counts(self, secret: Secret, rows: np.ndarray, *, of_people: bool = True) -> np.ndarray:
        """(combinations, classes). A person is shared out among the cells of their rows."""
        shape = self.combinations, secret.classes
        if not len(rows):
            return np.zeros(shape)
        cells = self.cells(secret, rows)
        share = 1 / np.bincount(cells.person)[cells.person] if of_people else None
        return np.bincount(cells.cell, share, math.prod(shape)).reshape(shape).round(6)


class Study(NamedTuple):
    """A population with its ``features``, standardised, and their ``spreads`` before that."""

    population: Population
    features: np.ndarray
    spreads: np.ndarray

    def coincidence(self, rows: np.ndarray) -> float:
        """The chance that one row each of two of these people are equal."""
        value, person = number_rows(self.features[rows]), self.population.people(rows)
        share = 1 / np.bincount(person)[person]
        of_all, of_each = np.bincount(value, share), np.bincount(combine(value, person), share)
        return float(of_all @ of_all - of_each @ of_each) / (person.max() + 1) ** 2

    def without_copies(self, among: np.ndarray) -> np.ndarray:
        """These rows, less those of people who share a record with another of these people."""
        person, labels = self.population.people(among), self.population.labels
        described = combine(*labels.targets[among].T, *labels.private[among].T)
        features = self.features if len(among) == len(self.features) else self.features[among]
        record = relate_rows(features, described, None).record
        owners = np.bincount(record[first_rows(combine(record, person))])
        return among[~np.isin(person, person[owners[record] > 1])]
