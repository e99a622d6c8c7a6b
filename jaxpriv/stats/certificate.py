"""An upper bound on a finite code's leak to every attacker. docs/certified.md derives it."""

import bisect
from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from scipy import sparse

from jaxpriv.stats.leak import MIN_CELL_PEOPLE, MIN_PEOPLE_TO_PASS, Cells
from jaxpriv.stats.splits import combine, first_rows

CONFIDENCE = 0.95
MOST_PEOPLE = 10**8

_EVIDENCE = -np.log(1 - CONFIDENCE)
_STAKES = np.geomspace(0.5, 60, 48)  # Per square root of the people.
_WIDEST_SPREAD = 0.25  # The largest variance of a number between 0 and 1.


class Sample(NamedTuple):
    """Independent people, each with one cell and their chance of each word in that cell."""

    cell: np.ndarray
    chances: np.ndarray
    classes: int

    def in_cells(self) -> dict[int, np.ndarray]:
        order = np.argsort(self.cell, kind="stable")
        cells, starts = np.unique(self.cell[order], return_index=True)
        return dict(zip(cells.tolist(), np.split(self.chances[order], starts[1:]), strict=True))


class UpperBound(NamedTuple):
    """``bound`` is None if the people were too few. ``slack`` is its allowance for sampling."""

    bound: float | None
    slack: float
    people: int
    untested_share: float


def sample_of(chances: np.ndarray, cells: Cells, rng: np.random.Generator) -> Sample:
    """Puts each person in the cell of one random row of theirs, and averages their rows in it."""
    unit = combine(cells.person, cells.cell)
    shuffled = rng.permutation(len(unit))
    drawn = shuffled[first_rows(cells.person[shuffled])]
    members = sparse.csr_array((1 / np.bincount(unit)[unit], (unit, np.arange(len(unit)))))
    return Sample(cells.cell[drawn], members[unit[drawn]] @ chances, cells.classes)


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
    stake, _ = best_stake(usual, people, spreads, classes)
    plan = plan_cells(np.bincount(sample.cell, minlength=size), spreads, classes, stake)

    means, cost = np.zeros_like(centres), plan.cost.copy()
    for cell, chances in sample.in_cells().items():
        means[cell] = chances.mean(axis=0)
        if plan.tested[cell] and plan.adaptive[cell]:
            cost[cell] = _price(plan.bet[cell]) * _largest_spread(chances - centres[cell]) / stake
    bound = plan.bound(means, cost)
    usable = people >= MIN_PEOPLE_TO_PASS and bound < 1
    return UpperBound(bound if usable else None, plan.slack(cost), people, plan.untested)


def lowest_bound(counts: np.ndarray) -> float:
    """The bound of a constant code at its best stake. ``counts`` is (combinations, classes)."""
    if counts.sum() < MIN_PEOPLE_TO_PASS:
        return 1.0
    spreads, constant = np.full(counts.size, 1e-9), np.ones((counts.size, 1))
    stakes = _STAKES * np.sqrt(counts.sum())
    plans = (plan_cells(counts.ravel(), spreads, counts.shape[1], stake) for stake in stakes)
    return min(1.0, *(plan.bound(constant, plan.cost) for plan in plans))


def people_needed(pilot: Sample, limit: float) -> int | None:
    """About how many people like these would certify ``limit`` for a code that leaks nothing.

    None if no number would: the limit is at chance, or too many cells are empty.
    """
    size = _table_size(pilot)
    counts, spreads = np.bincount(pilot.cell, minlength=size), rehearse(pilot, size)[1]
    return fewest_people(
        lambda n: 1 / pilot.classes + best_stake(counts, n, spreads, pilot.classes)[1] <= limit
    )


def fewest_people(are_enough: Callable[[int], bool]) -> int | None:
    """The first round number of people who are enough, or None if `MOST_PEOPLE` are not."""
    numbers = [int(float(f"{n:.2g}")) for n in np.geomspace(MIN_PEOPLE_TO_PASS, MOST_PEOPLE, 255)]
    place = bisect.bisect_left(numbers, True, key=are_enough)
    return numbers[place] if place < len(numbers) else None


class Plan(NamedTuple):
    """How each cell is treated. It follows from the cells' sizes, and not from their words."""

    classes: int
    stake: float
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
        return float(_EVIDENCE / self.stake + cost[self.tested].sum())

    def bound(self, means: np.ndarray, cost: np.ndarray) -> float:
        """From each cell's mean chance of each word, and what it costs."""
        seen = (self.tested * self.weight)[:, None] * means
        best_attacker = seen.reshape(-1, self.classes, seen.shape[1]).max(axis=1).sum()
        excess = best_attacker + self.untested + self.slack(cost) - 1 / self.classes
        return float(1 / self.classes + excess * self.widening)


def plan_cells(counts: np.ndarray, spreads: np.ndarray, classes: int, stake: float) -> Plan:
    in_combination = counts.reshape(-1, classes).sum(axis=1)
    weight = np.repeat(in_combination / counts.sum() / classes, classes)
    bet = stake * weight / np.maximum(counts, 1)
    bernstein, hoeffding = _price(bet) * spreads, bet**2 / 8
    cost = counts * np.minimum(bernstein, hoeffding) / stake
    tested = (counts >= MIN_CELL_PEOPLE) & (cost < weight)
    reach = stake / counts.sum() * (1 - 1 / classes)
    widening = reach / -np.expm1(-reach)
    return Plan(classes, stake, widening, weight, bet, bernstein < hoeffding, cost, tested)


def _price(bet: np.ndarray) -> np.ndarray:
    """The c for which exp(bet x - c x²) ≤ 1 + bet x wherever x ≥ -1 (Fan, Grama and Liu, 2015)."""
    return np.where(bet < 1, -np.log1p(-np.minimum(bet, 1 - 1e-12)) - bet, np.inf)


def best_stake(
    counts: np.ndarray, people: float, spreads: np.ndarray, classes: int
) -> tuple[float, float]:
    """The stake that gives the narrowest bound on so many people, and that bound's width."""

    def width(stake: float) -> float:
        plan = plan_cells(counts * people / counts.sum(), spreads, classes, stake)
        return (plan.slack(plan.cost) + plan.untested) * plan.widening

    return min(((s, width(s)) for s in _STAKES * np.sqrt(people)), key=lambda pair: pair[1])


def rehearse(pilot: Sample, size: int) -> tuple[np.ndarray, np.ndarray]:
    """Each cell's mean chances, and a cautious guess at a person's largest squared deviation."""
    centres = np.tile(pilot.chances.mean(axis=0), (size, 1))
    spreads = np.full(size, 1.0)
    for cell, chances in pilot.in_cells().items():
        centres[cell] = chances.mean(axis=0)
        spreads[cell] = (_largest_spread(chances - centres[cell]) + _WIDEST_SPREAD) / len(chances)
    return centres, spreads


def _largest_spread(deviations: np.ndarray) -> float:
    """At least the largest Σ_i (a · deviations_i)² over all sets of words a.

    Each row sums to zero, so a's zeros and ones may be read as ∓1/2. That maximum is NP-hard; this
    is the lesser of two bounds on it, and exact for two words.
    """
    lengths = np.linalg.norm(deviations, axis=0)
    scaled = deviations / np.sqrt(np.maximum(lengths, 1e-30))
    gram = scaled.T @ scaled if len(scaled) > len(lengths) else scaled @ scaled.T
    spectral = np.linalg.eigvalsh(gram)[-1] * lengths.sum()
    return min(spectral, np.sum(np.abs(deviations).sum(axis=1) ** 2)) / 4


def _table_size(*samples: Sample) -> int:
    classes = samples[0].classes
    return (max(int(sample.cell.max()) for sample in samples) // classes + 1) * classes
