"""An upper bound on a finite code's leak to every attacker. docs/certified.md derives it."""

import bisect
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from jaxpriv._stats.leak import MIN_CELL_PEOPLE, MIN_PEOPLE_TO_PASS, Cells
from jaxpriv._stats.splits import FOLDS, combine, first_rows, split_by_person


def draw_codewords(probabilities: Any, draws: Any) -> Any:
    """The codeword that each row's uniform draw falls on, for NumPy's arrays or JAX's."""
    upto = probabilities.cumsum(axis=1)
    return (upto[:, :-1] <= draws[:, None] * upto[:, -1:]).sum(axis=1)


_REPEATS = 4
_COINS = 1000


class _Tables:
    """Weighted counts of codewords by cell.

    As in the audit, cells that cannot be tested are left out, and the gain among the others is
    rescaled so that chance is 1 / classes.
    """

    def __init__(self, probabilities: np.ndarray, cells: Cells) -> None:
        self.rows, self._probabilities = np.flatnonzero(cells.tested), probabilities
        used, place = np.unique(cells.combination[self.rows], return_inverse=True)
        self._testable = cells.testable[used]
        self.cell = place * cells.classes + cells.secret[self.rows]
        self._chance, local_chance = 1 / cells.classes, 1 / self._testable.sum(axis=1)[place]
        self._weight = cells.weights(self.rows) * (1 - self._chance) / (1 - local_chance)
        self._hits_by_guessing = self._weight @ local_chance

    def count(self, some: np.ndarray | slice = slice(None)) -> np.ndarray:
        """Of some of `rows`: (combinations, classes, codewords)."""
        entries = self._weight[some], (self.cell[some], self.rows[some])
        members = sparse.csr_array(entries, (self._testable.size, len(self._probabilities)))
        return (members @ self._probabilities).reshape(
            *self._testable.shape, self._probabilities.shape[1]
        )

    def hits(self, learnt: np.ndarray, scored: np.ndarray) -> float:
        shares = learnt / (learnt.sum(axis=2, keepdims=True) + 1e-12)
        guess = np.where(self._testable[:, :, None], shares, -1).argmax(axis=1, keepdims=True)
        return np.take_along_axis(scored, guess, axis=1).sum()

    def leak(self, hits: float) -> float:
        # Guessing is open to any attacker.
        return float(self._chance + np.maximum(hits - self._hits_by_guessing, 0))


def look_up_leak(probabilities: np.ndarray, cells: Cells, rng: np.random.Generator) -> float:
    """The leak to cross-fitted tables, averaged over the code's draws and over several splits.

    ``probabilities`` holds each row's chance of every codeword.
    """
    tables, hits = _Tables(probabilities, cells), 0.0
    everybody, person = tables.count(), np.unique(cells.person[tables.rows], return_inverse=True)[1]
    for _ in range(_REPEATS if len(person) else 0):
        for split in split_by_person(person, tables.cell, rng, FOLDS):
            scored = tables.count(split.test)
            hits += tables.hits(np.maximum(everybody - scored, 0), scored) / _REPEATS
    return tables.leak(hits)


def hindsight_leak(probabilities: np.ndarray, cells: Cells) -> tuple[float, float]:
    """The leak of these very rows to the table that suits them best, and its standard error.

    Every cell that has a row counts, and every row counts, however many its person has.
    """
    counts, chance, rows = cells.count(), 1 / cells.classes, np.arange(len(probabilities))
    size = counts.ravel()[cells.cell]
    members = sparse.csr_array((1 / size, (cells.cell, rows)), (counts.size, len(rows)))
    guess = (members @ probabilities).reshape(*counts.shape, -1).argmax(axis=1)
    hit = np.sum(probabilities, axis=1, where=guess[cells.combination] == cells.secret[:, None])
    present = (counts > 0).sum(axis=1)[cells.combination]
    share = counts.sum(axis=1)[cells.combination] / len(rows)
    weight = (present > 1) * share * (1 - chance) / (present - 1).clip(1) / size
    by_person = np.bincount(cells.person, weight * (hit - (members @ hit)[cells.cell]))
    return float(chance + weight @ (hit - 1 / present)), float(np.linalg.norm(by_person))


def leak_by_luck(cells: Cells, rng: np.random.Generator) -> float:
    """How far above chance one fair coin per person would seem to leak among these people."""
    error = rng.normal(size=(_COINS, *cells.people.shape)) / np.sqrt(4 * cells.people.clip(1))
    error = np.where(cells.testable, error, np.nan)[:, cells.testable.any(axis=1)]
    if not error.size:
        return 0.0
    gaps = (np.nanmax(error, axis=2) - np.nanmin(error, axis=2)).mean(axis=0)
    sizes = cells.count().sum(axis=1)[cells.testable.any(axis=1)]
    return float(np.average(gaps, weights=sizes) / cells.classes)


CONFIDENCE = 0.95
MOST_PEOPLE = 10**8

_EVIDENCE = -np.log(1 - CONFIDENCE)
_LAMBDAS = np.geomspace(0.5, 60, 48)  # Per square root of the people.
_WIDEST_SPREAD = 0.25  # The largest variance of a number between 0 and 1.


class Sample(NamedTuple):
    """Independent people, each with one cell and their chance of each codeword in that cell."""

    cell: np.ndarray
    probabilities: np.ndarray
    classes: int

    def in_cells(self) -> dict[int, np.ndarray]:
        order = np.argsort(self.cell, kind="stable")
        cells, starts = np.unique(self.cell[order], return_index=True)
        return dict(
            zip(cells.tolist(), np.split(self.probabilities[order], starts[1:]), strict=True)
        )


class UpperBound(NamedTuple):
    """``bound`` is None if the people were too few. ``slack`` is its allowance for sampling."""

    bound: float | None
    slack: float
    people: int
    untested_share: float


def sample_of(probabilities: np.ndarray, cells: Cells, rng: np.random.Generator) -> Sample:
    """Puts each person in the cell of one random row of theirs, and averages their rows in it."""
    unit = combine(cells.person, cells.cell)
    shuffled = rng.permutation(len(unit))
    drawn = shuffled[first_rows(cells.person[shuffled])]
    members = sparse.csr_array((1 / np.bincount(unit)[unit], (unit, np.arange(len(unit)))))
    return Sample(cells.cell[drawn], members[unit[drawn]] @ probabilities, cells.classes)


def certify(sample: Sample, pilot: Sample, usual: np.ndarray | None = None) -> UpperBound:
    """A bound that the true leak exceeds with probability at most ``1 - CONFIDENCE``.

    Args:
        sample: People who played no part in making or choosing the code.
        pilot: Any other people. They tune the bound's width, and cannot make it wrong.
        usual: The size of each cell among any other people. By default, among the pilot's.
    """
    people, classes = len(sample.cell), sample.classes
    size = _table_size(sample, pilot) if usual is None else usual.size
    usual = np.bincount(pilot.cell, minlength=size) if usual is None else usual.ravel()
    centres, spreads = rehearse(pilot, size)
    lambda_, _ = best_lambda(usual, people, spreads, classes)
    plan = plan_cells(np.bincount(sample.cell, minlength=size), spreads, classes, lambda_)

    means, cost = np.zeros_like(centres), plan.cost.copy()
    for cell, probabilities in sample.in_cells().items():
        means[cell] = probabilities.mean(axis=0)
        if plan.tested[cell] and plan.adaptive[cell]:
            cost[cell] = (
                _cost(plan.bet[cell]) * _largest_spread(probabilities - centres[cell]) / lambda_
            )
    bound = plan.bound(means, cost)
    usable = people >= MIN_PEOPLE_TO_PASS and bound < 1
    return UpperBound(bound if usable else None, plan.slack(cost), people, plan.untested)


def lowest_bound(counts: np.ndarray) -> float:
    """The bound of a constant code at its best stake. ``counts`` is (combinations, classes)."""
    if counts.sum() < MIN_PEOPLE_TO_PASS:
        return 1.0
    spreads, constant = np.full(counts.size, 1e-9), np.ones((counts.size, 1))
    lambdas = _LAMBDAS * np.sqrt(counts.sum())
    plans = (plan_cells(counts.ravel(), spreads, counts.shape[1], lambda_) for lambda_ in lambdas)
    return min(1.0, *(plan.bound(constant, plan.cost) for plan in plans))


def people_needed(pilot: Sample, limit: float) -> int | None:
    """About how many people like these would certify ``limit`` for a code that leaks nothing.

    None if no number would: the limit is at chance, or too many cells are empty.
    """
    size = _table_size(pilot)
    counts, spreads = np.bincount(pilot.cell, minlength=size), rehearse(pilot, size)[1]
    return fewest_people(
        lambda n: 1 / pilot.classes + best_lambda(counts, n, spreads, pilot.classes)[1] <= limit
    )


def fewest_people(are_enough: Callable[[int], bool]) -> int | None:
    """The first round number of people who are enough, or None if `MOST_PEOPLE` are not."""
    numbers = [int(float(f"{n:.2g}")) for n in np.geomspace(MIN_PEOPLE_TO_PASS, MOST_PEOPLE, 255)]
    place = bisect.bisect_left(numbers, True, key=are_enough)
    return numbers[place] if place < len(numbers) else None


class Plan(NamedTuple):
    """How each cell is treated. It follows from the cells' sizes, and not from their codewords."""

    classes: int
    lambda_: float
    widening: float  # Pays for having taken the combinations' sizes from the sample.
    weight: np.ndarray
    bet: np.ndarray
    adaptive: np.ndarray  # Empirical Bernstein's inequality, or else Hoeffding's.
    cost: np.ndarray  # What the cell is expected to add to the bound.
    tested: np.ndarray

    @property
    def untested(self) -> float:
        return float(self.weight[~self.tested].sum())

    def slack(self, cost: np.ndarray) -> float:
        return float(_EVIDENCE / self.lambda_ + cost[self.tested].sum())

    def bound(self, means: np.ndarray, cost: np.ndarray) -> float:
        """From each cell's mean chance of each codeword, and what it costs."""
        seen = (self.tested * self.weight)[:, None] * means
        best_attacker = seen.reshape(-1, self.classes, seen.shape[1]).max(axis=1).sum()
        excess = best_attacker + self.untested + self.slack(cost) - 1 / self.classes
        return float(1 / self.classes + excess * self.widening)


def plan_cells(counts: np.ndarray, spreads: np.ndarray, classes: int, lambda_: float) -> Plan:
    in_combination = counts.reshape(-1, classes).sum(axis=1)
    weight = np.repeat(in_combination / counts.sum() / classes, classes)
    bet = lambda_ * weight / np.maximum(counts, 1)
    bernstein, hoeffding = _cost(bet) * spreads, bet**2 / 8
    cost = counts * np.minimum(bernstein, hoeffding) / lambda_
    tested = (counts >= MIN_CELL_PEOPLE) & (cost < weight)
    reach = lambda_ / counts.sum() * (1 - 1 / classes)
    widening = reach / -np.expm1(-reach)
    return Plan(classes, lambda_, widening, weight, bet, bernstein < hoeffding, cost, tested)


def _cost(bet: np.ndarray) -> np.ndarray:
    """The c for which exp(bet x - c x²) ≤ 1 + bet x wherever x ≥ -1 (Fan, Grama and Liu, 2015)."""
    return np.where(bet < 1, -np.log1p(-np.minimum(bet, 1 - 1e-12)) - bet, np.inf)


def best_lambda(
    counts: np.ndarray, people: float, spreads: np.ndarray, classes: int
) -> tuple[float, float]:
    """The stake that gives the narrowest bound on so many people, and that bound's width."""

    def width(lambda_: float) -> float:
        plan = plan_cells(counts * people / counts.sum(), spreads, classes, lambda_)
        return (plan.slack(plan.cost) + plan.untested) * plan.widening

    return min(((s, width(s)) for s in _LAMBDAS * np.sqrt(people)), key=lambda pair: pair[1])


def rehearse(pilot: Sample, size: int) -> tuple[np.ndarray, np.ndarray]:
    """Each cell's mean, and a cautious guess at a person's largest squared deviation."""
    centres = np.tile(pilot.probabilities.mean(axis=0), (size, 1))
    spreads = np.full(size, 1.0)
    for cell, probabilities in pilot.in_cells().items():
        centres[cell] = probabilities.mean(axis=0)
        spreads[cell] = (_largest_spread(probabilities - centres[cell]) + _WIDEST_SPREAD) / len(
            probabilities
        )
    return centres, spreads


def _largest_spread(deviations: np.ndarray) -> float:
    """At least the largest Σ_i (a · deviations_i)² over all sets of codewords a.

    Each row sums to zero, so a's zeros and ones may be read as ∓1/2. That maximum is NP-hard; this
    is the lesser of two bounds on it, and exact for two codewords.
    """
    lengths = np.linalg.norm(deviations, axis=0)
    scaled = deviations / np.sqrt(np.maximum(lengths, 1e-30))
    gram = scaled.T @ scaled if len(scaled) > len(lengths) else scaled @ scaled.T
    spectral = np.linalg.eigvalsh(gram)[-1] * lengths.sum()
    return min(spectral, np.sum(np.abs(deviations).sum(axis=1) ** 2)) / 4


def _table_size(*samples: Sample) -> int:
    classes = samples[0].classes
    return (max(int(sample.cell.max()) for sample in samples) // classes + 1) * classes
