"""The leak and its interval: balanced accuracy within each combination of the targets."""

from dataclasses import dataclass
from functools import cached_property
from typing import Literal, NamedTuple

import numpy as np
import scipy
from scipy import special

from jaxpriv._stats.splits import combine, first_rows

_QUANTILE = 0.975


def effective_count(weight: np.ndarray) -> float:
    """How many equally weighted draws are as informative as these (Kish, 1965)."""
    return float(weight.sum() ** 2 / np.sum(weight**2))


def effective_rows(residual: np.ndarray, weight: np.ndarray, person: np.ndarray) -> float:
    """How many independent rows a weighted mean is worth, given how alike a person's rows are."""
    people = effective_count(np.bincount(person, weight))
    by_row = np.sum((weight * residual) ** 2)
    if by_row == 0:  # Nothing shows that a person's second row adds anything.
        return people
    by_person = np.sum(np.bincount(person, weight * residual) ** 2)
    return max(people, effective_count(weight) / max(1.0, by_person / by_row))


def wilson(share: float, draws: float, people: int) -> tuple[float, float]:
    """Wilson's (1927) interval, with Student's quantile because the variance comes from people."""
    shrinkage = special.stdtrit(max(people - 1, 1), _QUANTILE) ** 2 / draws
    centre = (share + shrinkage / 2) / (1 + shrinkage)
    half = np.sqrt(max(shrinkage * share * (1 - share), 0) + shrinkage**2 / 4) / (1 + shrinkage)
    return float(np.clip(centre - half, 0, share)), float(np.clip(centre + half, share, 1))


def mean_interval(values: np.ndarray, person: np.ndarray) -> tuple[float, float]:
    """Student's interval for the mean of `values`, with the variance taken over people."""
    people = len(np.unique(person))
    sums = np.bincount(person, values - values.mean()) / len(values)
    freedom = max(people - 1, 1)
    half = special.stdtrit(freedom, _QUANTILE) * np.sqrt(np.sum(sums**2) * people / freedom)
    return float(values.mean() - half), float(values.mean() + half)


Verdict = Literal["leak", "no leak found", "too little data"]

MARGIN = 0.05  # How far above chance an interval may end for "no leak found".
MIN_CELL_PEOPLE = 5  # One for each fold.
MIN_PEOPLE_TO_PASS = 50
# Each fold trains on the rows that score the others, so their errors are correlated and the
# variance is larger than that of independent draws. experiments/audit_false_alarms.py measures it.
_CROSS_FIT_VARIANCE = 1.2
# The correlation peaks when all attackers fit the same accident of the sample, as they do on a code
# that holds nothing: the variance then nearly doubles. Chance is ruled out only against that.
_FURTHER_VARIANCE_AT_CHANCE = 1.5
_PRIOR_ROWS = 2  # Draws a small cell's recall towards the common one.


@dataclass(frozen=True)
class Cells:
    """Rows sorted into cells: one for each private class in each combination of the targets."""

    secret: np.ndarray  # Each row's private class, below `classes`.
    combination: np.ndarray
    person: np.ndarray
    classes: int

    @cached_property
    def cell(self) -> np.ndarray:
        return self.combination * self.classes + self.secret

    def count(self, rows: np.ndarray | slice = slice(None)) -> np.ndarray:
        """How many of `rows` each cell holds, shape (combinations, classes)."""
        size = (self.combination.max() + 1) * self.classes
        return np.bincount(self.cell[rows], minlength=size).reshape(-1, self.classes)

    @cached_property
    def people(self) -> np.ndarray:
        return self.count(first_rows(combine(self.cell, self.person)))

    @cached_property
    def testable(self) -> np.ndarray:
        return _testable(self.people)

    @cached_property
    def tested(self) -> np.ndarray:
        """Whether each row lies in a testable cell."""
        return self.testable[self.combination, self.secret]

    def weights(self, rows: np.ndarray) -> np.ndarray:
        """Weights of `rows`, summing to 1, that balance the classes within each combination."""
        counts = self.count(rows) * self.testable
        per_class = counts.sum(axis=1) / np.maximum((counts > 0).sum(axis=1), 1)
        weight = (counts > 0) * per_class[:, None] / np.maximum(counts, 1)
        return weight.ravel()[self.cell[rows]] / max(counts.sum(), 1)

    def guess(self, scores: np.ndarray, rows: np.ndarray | slice = slice(None)) -> np.ndarray:
        """Each row's best class among those that are testable in its combination."""
        return np.where(self.testable[self.combination[rows]], scores, -np.inf).argmax(axis=1)


class Estimate(NamedTuple):
    leak: float
    low: float
    high: float


def estimate_leak(cells: Cells, guess: np.ndarray, rows: np.ndarray | None = None) -> Estimate:
    """The leak of cross-fitted guesses and its 95% interval, on `rows` or on all rows.

    Where only some classes of a combination are testable, the gain over guessing among those is
    rescaled, so that chance is always 1 / classes. The interval's upper end is cautious in three
    ways. It starts from chance if the attacker did worse, since guessing is open to any attacker.
    It counts cells that cannot be tested as fully leaked. It is 1 if there are very few people.
    """
    chance = 1 / cells.classes
    asked = np.arange(len(guess)) if rows is None else rows
    rows = asked[cells.tested[asked]]
    if len(rows) == 0:
        return Estimate(chance, 0.0, 1.0)
    weight, person, cell = cells.weights(rows), cells.person[rows], cells.cell[rows]
    right = guess[rows] == cells.secret[rows]
    local_chance = 1 / cells.testable.sum(axis=1)[cells.combination[rows]]
    stretch = (1 - chance) / (1 - local_chance)
    leak = float(np.clip(chance + np.sum(weight * stretch * (right - local_chance)), 0, 1))

    hits, size = np.bincount(cell, right)[cell], np.bincount(cell)[cell]
    draws = effective_rows(right - hits / size, weight, person) / _CROSS_FIT_VARIANCE
    # Wilson's interval assumes one recall for all cells. The rare cells' recalls matter most, so
    # the draws are rescaled to the variance that the cells show.
    recall = (hits + _PRIOR_ROWS * (weight @ right)) / (size + _PRIOR_ROWS)
    shown = np.average(stretch**2 * recall * (1 - recall), weights=weight**2)
    at_chance = np.average(stretch**2 * local_chance * (1 - local_chance), weights=weight**2)
    inflation = shown / (leak * (1 - leak)) if 0 < leak < 1 and shown > 1e-12 else 1.0
    people = len(np.unique(person))
    low = wilson(leak, draws / inflation, people)[0]
    if wilson(leak, draws / inflation / _FURTHER_VARIANCE_AT_CHANCE, people)[0] <= chance:
        low = min(low, chance)
    # An attacker who always gives one answer shows no variance, and proves nothing by it.
    inflation = max(inflation, at_chance / (chance * (1 - chance)))
    high = wilson(max(leak, chance), draws / inflation, people)[1]
    high += (1 - high) * untested_share(cells.count(asked), cells.testable)
    too_few = effective_count(np.bincount(person, weight)) < MIN_PEOPLE_TO_PASS
    return Estimate(leak, low, 1.0 if too_few else high)


def untested_share(counts: np.ndarray, testable: np.ndarray) -> float:
    """The share of the way from chance to 1 that rests on cells which have rows and are too small.

    A rare class weighs as much in a balanced accuracy as a common one, however few its rows.
    """
    present = counts > 0
    local = (present & ~testable).sum(axis=1) / np.maximum(present.sum(axis=1) - 1, 1)
    return float(np.average(np.minimum(local, 1), weights=counts.sum(axis=1)))


def lowest_upper_end(counts: np.ndarray) -> float:
    """Where `estimate_leak` ends for a constant guess, on independent rows in these cells."""
    testable, chance = _testable(counts), 1 / counts.shape[1]
    tested = np.where(testable, counts, 0)
    if not tested.any():
        return 1.0
    local_chance = 1 / testable.sum(axis=1, keepdims=True).clip(2)
    weight = tested.sum(axis=1, keepdims=True) / tested.sum() * local_chance
    squares = testable * weight**2 / counts.clip(1)
    if squares.sum() > 1 / MIN_PEOPLE_TO_PASS:
        return 1.0
    variance = np.sum(squares * (1 - chance) ** 2 * local_chance / (1 - local_chance))
    draws = chance * (1 - chance) / variance / _CROSS_FIT_VARIANCE
    high = wilson(chance, draws, int(tested.sum()))[1]
    return high + (1 - high) * untested_share(counts, testable)


def _testable(people: np.ndarray) -> np.ndarray:
    """Cells with enough people, in a combination that has a second such cell."""
    large = people >= MIN_CELL_PEOPLE
    return large & (large.sum(axis=1, keepdims=True) >= 2)


def is_below_chance(estimate: Estimate, chance: float) -> bool:
    """Whether a score is too far below chance to be luck: the attacker is inverted or broken."""
    return chance - estimate.leak > max(MARGIN, 2 * (estimate.leak - estimate.low))


def verdict(estimate: Estimate, chance: float) -> Verdict:
    if estimate.low > chance:
        return "leak"
    return "no leak found" if estimate.high < chance + MARGIN else "too little data"


def balanced_accuracy(truth: np.ndarray, guess: np.ndarray) -> float:
    """The mean recall of the classes that occur."""
    counts = np.bincount(truth)
    return float(np.mean(np.bincount(truth, truth == guess)[counts > 0] / counts[counts > 0]))


def area_under_curve(cells: Cells, scores: np.ndarray) -> float | None:
    """One class against the rest within each combination, averaged as the leak is."""
    areas, sizes = [], []
    for combination in np.flatnonzero(cells.testable.any(axis=1)):
        rows = np.flatnonzero(cells.tested & (cells.combination == combination))
        classes = np.flatnonzero(cells.testable[combination])
        ranks = scipy.stats.rankdata(scores[np.ix_(rows, classes)], axis=0)
        member = cells.secret[rows, None] == classes
        inside = member.sum(axis=0)
        wins = (ranks * member).sum(axis=0) - inside * (inside + 1) / 2
        areas.append(np.mean(wins / (inside * (len(rows) - inside))))
        sizes.append(len(rows))
    return float(np.average(areas, weights=sizes)) if areas else None
