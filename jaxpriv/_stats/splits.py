"""Which rows belong together, and splits that keep them together."""

from typing import NamedTuple

import numpy as np
from scipy import sparse

FOLDS = 5
_BLOCKS_PER_FOLD = 6  # One block in six of the rows outside a fold chooses the attacker.
_CODE_SHARE = 0.1


class Rows(NamedTuple):
    """Per row: three numberings, each from 0 without gaps."""

    value: np.ndarray  # Equal for equal feature rows.
    record: np.ndarray  # Equal for copies of one record.
    person: np.ndarray  # Equal for rows that no split may part.

    def take(self, rows: np.ndarray) -> "Rows":
        return Rows(*(combine(numbers[rows]) for numbers in self))


class Split(NamedTuple):
    """Row numbers. An attacker learns on `train`, is chosen on `validation`, scores on `test`."""

    train: np.ndarray
    validation: np.ndarray
    test: np.ndarray


def combine(*columns: np.ndarray) -> np.ndarray:
    """Numbers the distinct combinations of non-negative integer columns, in sorted order."""
    numbers = np.zeros(len(columns[0]), np.int64)
    for column in columns:
        numbers = np.unique(numbers * (int(column.max()) + 1) + column, return_inverse=True)[1]
    return numbers


def first_rows(numbers: np.ndarray) -> np.ndarray:
    """The first row that carries each number."""
    return np.unique(numbers, return_index=True)[1]


def number_rows(rows: np.ndarray) -> np.ndarray:
    """Numbers the distinct rows, in order of appearance."""
    seen: dict[bytes, int] = {}
    # Adding zero turns -0.0 into 0.0.
    return np.array([seen.setdefault((row + 0).tobytes(), len(seen)) for row in rows])


def relate_rows(features: np.ndarray, labels: np.ndarray, groups: np.ndarray | None) -> Rows:
    """Tells copies of a record from codewords of a finite code, and ties copies to one person.

    Copies must stay on one side of a split, or an attacker is scored on what it memorised.
    Codewords must not, or the best attack on a code, a table look-up, is never tried. Copies agree
    in their labels and group, so repeats are codewords when they often disagree. They are also
    codewords when there are at most √n distinct rows.

    Args:
        features: Shape (n, d).
        labels: A number for each row's combination of all labels.
        groups: A number for each row's person, if known.
    """
    n = len(features)
    value = number_rows(features)
    counts = np.bincount(value)
    described = combine(value, labels) if groups is None else combine(value, labels, groups)
    disagrees = np.bincount(value[first_rows(described)]) > 1
    repeats = counts > 1
    is_code = len(counts) ** 2 <= n or (
        counts[repeats].sum() >= _CODE_SHARE * n and disagrees.sum() >= _CODE_SHARE * repeats.sum()
    )
    # A stand-in for missing data, such as a row of zeros, is a codeword among ordinary rows.
    is_word = is_code | (disagrees & (counts**2 > n))
    record = combine(np.where(is_word[value], n + np.arange(n), value))
    if groups is None:
        return Rows(value, record, record)
    links = sparse.coo_array((np.ones(n), (record, n + groups)), shape=(2 * n, 2 * n))
    component = sparse.csgraph.connected_components(links, directed=False)[1]
    return Rows(value, record, combine(component[record]))


def split_by_person(
    person: np.ndarray, cell: np.ndarray, rng: np.random.Generator, folds: int = FOLDS
) -> list[Split]:
    """Splits whose test rows cover every row once, with each cell's people spread evenly."""
    cell_of_person = cell[first_rows(person)]
    order = np.lexsort((rng.random(len(cell_of_person)), cell_of_person))
    place = np.argsort(order)[person]
    splits = []
    for fold in range(folds):
        test = place % folds == fold
        rank_among_rest = place - (place + folds - 1 - fold) // folds
        validation = ~test & (rank_among_rest % _BLOCKS_PER_FOLD == fold % _BLOCKS_PER_FOLD)
        splits.append(Split(*map(np.flatnonzero, (~test & ~validation, validation, test))))
    return splits


def sample_people(person: np.ndarray, rows: int, rng: np.random.Generator) -> np.ndarray:
    """At most `rows` row numbers, from as many different people as possible."""
    shuffled = rng.permutation(len(person))
    by_person = shuffled[np.argsort(person[shuffled], kind="stable")]
    turn = np.empty(len(person), np.int64)
    turn[by_person] = np.arange(len(person)) - np.searchsorted(person[by_person], person[by_person])
    return np.sort(shuffled[np.argsort(turn[shuffled], kind="stable")[:rows]])
