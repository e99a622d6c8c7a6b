"""A labelled set: each row's targets, private attributes, person and part of the split."""

import itertools
import math
from collections.abc import Mapping
from dataclasses import dataclass, replace
from functools import cached_property
from typing import NamedTuple

import numpy as np

from jaxpriv._progress import note
from jaxpriv._stats.leak import Cells
from jaxpriv._stats.limits import Limits, joint_name, resolve_limits
from jaxpriv._stats.splits import combine, first_rows, number_rows, relate_rows, sample_people
from jaxpriv.config import MaxLeak
from jaxpriv.errors import JaxprivError

TRAIN, VALIDATION, TEST = 0, 1, 2
_HELD_OUT_SHARE = 0.15
_RANGES = 6
MOST_NUMBERS = 20  # That are always classes.
_FEWEST_OF_A_CLASS = 30
_MOST_ROWS = 20_000  # In any one fit or comparison.


@dataclass(frozen=True)
class Column:
    """Row ``i`` has the label ``classes[codes[i]]``, spelled as in the user's table.

    Attributes:
        numbers: Each row's value, if the classes are bins.
        is_continuous: Whether nobody asked for those bins, so that they only serve to measure.
    """

    codes: np.ndarray
    classes: tuple[str, ...]
    numbers: np.ndarray | None = None
    is_continuous: bool = False

    @classmethod
    def binned(cls, numbers: np.ndarray, bins: int | np.ndarray) -> "Column":
        """Into so many bins of about equal size, or at these edges. NaN gets the code -1."""
        if isinstance(bins, int):
            bins = _quantiles(numbers, bins)
        edges = np.unique(bins)
        marks = [np.format_float_positional(edge + 0.0, trim="-") for edge in edges]
        between = [f"{low} to under {high}" for low, high in itertools.pairwise(marks)]
        codes = np.where(np.isnan(numbers), -1, np.digitize(numbers, edges)).astype(np.int32)
        return cls(codes, (f"under {marks[0]}", *between, f"{marks[-1]} or more"), numbers)

    @classmethod
    def continuous(cls, name: str, numbers: np.ndarray) -> "Column":
        values, counts = np.unique(known := numbers[~np.isnan(numbers)], return_counts=True)
        # A common value, such as an income of zero, gets a range of its own.
        after_ties = values[1:][counts[:-1] * _RANGES > len(known)]
        edges = np.append(_quantiles(numbers, _RANGES), after_ties)
        column = cls.binned(numbers, edges[edges > values[0]] if len(values) > 1 else values)
        note(f"{name!r} is a quantity. Its leak is that of its {len(column.classes)} ranges.")
        return replace(column, is_continuous=True)

    def as_quantity(self, name: str) -> "Column":
        """Continuous, if it is many numbers of which some are too rare to be tested as classes."""
        if len(self.classes) <= MOST_NUMBERS or np.bincount(self.codes).min() >= _FEWEST_OF_A_CLASS:
            return self
        try:
            return self.continuous(name, np.array(self.classes, float)[self.codes])
        except ValueError:
            return self

    def take(self, rows: np.ndarray) -> "Column":
        numbers = None if self.numbers is None else self.numbers[rows]
        return replace(self, codes=self.codes[rows], numbers=numbers)

    def values(self) -> np.ndarray:
        """Each row's label."""
        return np.array(self.classes, object)[self.codes]


def _quantiles(numbers: np.ndarray, bins: int) -> np.ndarray:
    return np.nanquantile(numbers, np.linspace(0, 1, bins + 1)[1:-1], method="higher")


def values_of(columns: Mapping[str, Column], rows: np.ndarray) -> dict[str, np.ndarray]:
    return {name: column.take(rows).values() for name, column in columns.items()}


def for_defence(private: Mapping[str, Column], erases: bool) -> dict[str, Column]:
    """Only erasure hides a quantity as it is. Other defences would know nothing but its bins."""
    for name, column in private.items():
        if column.is_continuous and not erases:
            raise JaxprivError(
                f"{name!r} is continuous, and this defence needs classes. Bin it, as with "
                f"'{name}:4bins' in a table, or pass `defence='erase'`."
            )
    return {name: each.as_quantity(name) if erases else each for name, each in private.items()}


class Columns(NamedTuple):
    """The number of classes in each label column."""

    targets: tuple[int, ...]
    private: tuple[int, ...]


class Labels(NamedTuple):
    """Class numbers, with a column per label, and the ``rows`` to train on."""

    targets: np.ndarray
    private: np.ndarray
    columns: Columns
    rows: np.ndarray


def draw_parts(split: np.ndarray, people: np.ndarray, parts: list[int], seed: int) -> np.ndarray:
    """The split, with a random share of its training people moved into each of ``parts``."""
    order = np.random.default_rng(seed).permutation(np.unique(people[split == TRAIN]))
    count, split = max(1, round(_HELD_OUT_SHARE * len(order))), split.copy()
    for index, part in enumerate(parts):
        split[np.isin(people, order[index * count : (index + 1) * count])] = part
    return split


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
class LabelledSet:
    """All that is known of some rows before any training.

    Attributes:
        groups: Each row's person, if people are known.
        split: Training rows teach a mechanism, and validation rows tune it. Test rows meet only the
            one that was chosen.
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
        return combine(np.zeros(len(self.split), np.int64), *self.labels.targets.T)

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

    def enough_rows(self, part: int, seed: int, most: int = _MOST_ROWS) -> np.ndarray:
        """The rows of a part of the split or, of a large one, those of as many people as may be."""
        rows = self.rows(part)
        return rows[sample_people(self.people(rows), most, np.random.default_rng(seed))]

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


class FeatureSet(NamedTuple):
    """A labelled set with its ``features``, standardised, and their ``deviations`` before that."""

    labelled: LabelledSet
    features: np.ndarray
    deviations: np.ndarray

    def coincidence(self, rows: np.ndarray) -> float:
        """The chance that one row each of two of these people are equal."""
        value, person = number_rows(self.features[rows]), self.labelled.people(rows)
        share = 1 / np.bincount(person)[person]
        of_all, of_each = np.bincount(value, share), np.bincount(combine(value, person), share)
        return float(of_all @ of_all - of_each @ of_each) / (person.max() + 1) ** 2

    def without_copies(self, among: np.ndarray) -> np.ndarray:
        """These rows, less those of people who share a record with another of these people."""
        person, labels = self.labelled.people(among), self.labelled.labels
        described = combine(*labels.targets[among].T, *labels.private[among].T)
        features = self.features if len(among) == len(self.features) else self.features[among]
        record = relate_rows(features, described, None).record
        owners = np.bincount(record[first_rows(combine(record, person))])
        return among[~np.isin(person, person[owners[record] > 1])]
