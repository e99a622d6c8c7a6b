"""What look-up tables, the best attackers of a finite code, get out of its words."""

import numpy as np
from scipy import sparse

from jaxpriv.stats.leak import Cells
from jaxpriv.stats.splits import FOLDS, split_by_person

_REPEATS = 4
_COINS = 1000


class _Tables:
    """Weighted counts of words by cell.

    As in the audit, cells that cannot be tested are left out, and the gain among the others is
    rescaled so that chance is 1 / classes.
    """

    def __init__(self, chances: np.ndarray, cells: Cells) -> None:
        self.rows, self._chances = np.flatnonzero(cells.tested), chances
        used, place = np.unique(cells.combination[self.rows], return_inverse=True)
        self._testable = cells.testable[used]
        self.cell = place * cells.classes + cells.secret[self.rows]
        self._chance, local_chance = 1 / cells.classes, 1 / self._testable.sum(axis=1)[place]
        self._weight = cells.weights(self.rows) * (1 - self._chance) / (1 - local_chance)
        self._hits_by_guessing = self._weight @ local_chance

    def count(self, some: np.ndarray | slice = slice(None)) -> np.ndarray:
        """Of some of `rows`: (combinations, classes, words)."""
        entries = self._weight[some], (self.cell[some], self.rows[some])
        members = sparse.csr_array(entries, (self._testable.size, len(self._chances)))
        return (members @ self._chances).reshape(*self._testable.shape, self._chances.shape[1])

    def hits(self, learnt: np.ndarray, scored: np.ndarray) -> float:
        shares = learnt / (learnt.sum(axis=2, keepdims=True) + 1e-12)
        guess = np.where(self._testable[:, :, None], shares, -1).argmax(axis=1, keepdims=True)
        return np.take_along_axis(scored, guess, axis=1).sum()

    def leak(self, hits: float) -> float:
        # Guessing is open to any attacker.
        return float(self._chance + np.maximum(hits - self._hits_by_guessing, 0))


def look_up_leak(chances: np.ndarray, cells: Cells, rng: np.random.Generator) -> float:
    """The leak to cross-fitted tables, averaged over the code's draws and over several splits.

    ``chances`` holds each row's chance of every word.
    """
    tables, hits = _Tables(chances, cells), 0.0
    everybody, person = tables.count(), np.unique(cells.person[tables.rows], return_inverse=True)[1]
    for _ in range(_REPEATS if len(person) else 0):
        for split in split_by_person(person, tables.cell, rng, FOLDS):
            scored = tables.count(split.test)
            hits += tables.hits(np.maximum(everybody - scored, 0), scored) / _REPEATS
    return tables.leak(hits)


def hindsight_leak(chances: np.ndarray, cells: Cells) -> tuple[float, float]:
    """The leak of these very rows to the table that suits them best, and its standard error.

    Every cell that has a row counts, and every row counts, however many its person has.
    """
    counts, chance, rows = cells.count(), 1 / cells.classes, np.arange(len(chances))
    size = counts.ravel()[cells.cell]
    members = sparse.csr_array((1 / size, (cells.cell, rows)), (counts.size, len(rows)))
    guess = (members @ chances).reshape(*counts.shape, -1).argmax(axis=1)
    hit = np.sum(chances, axis=1, where=guess[cells.combination] == cells.secret[:, None])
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
