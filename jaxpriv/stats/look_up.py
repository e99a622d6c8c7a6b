"""What look-up tables, the best attackers of a finite code, get out of its words."""

import numpy as np
from scipy import sparse

from jaxpriv.stats.draws import draw_words
from jaxpriv.stats.leak import MIN_PEOPLE_TO_PASS, Cells, estimate_leak
from jaxpriv.stats.splits import FOLDS, combine, split_by_person

_REPEATS = 4
_COINS = 200
_PRIOR_ROWS = 20  # Draws a small cell towards the words of its whole combination.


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


def hindsight_leak(chances: np.ndarray, cells: Cells) -> float:
    """The leak of these very rows to the table that suits them best."""
    tables = _Tables(chances, cells)
    return tables.leak(tables.hits(tables.count(), tables.count()))


def leak_of_several(
    chances: np.ndarray, cells: Cells, rows_each: int, rng: np.random.Generator
) -> float | None:
    """The leak to an attacker who multiplies the likelihoods of several words of one person.

    None unless enough people have so many rows with one private class.
    """
    owner = combine(cells.person, cells.secret)
    shuffled = rng.permutation(len(owner))
    by_owner = shuffled[np.argsort(owner[shuffled], kind="stable")]
    firsts = np.searchsorted(owner[by_owner], np.flatnonzero(np.bincount(owner) >= rows_each))
    if len(firsts) < MIN_PEOPLE_TO_PASS:
        return None
    albums = by_owner[firsts[:, None] + np.arange(rows_each)]
    rows = albums.ravel()
    scored = Cells(cells.secret[rows], cells.combination[rows], cells.person[rows], cells.classes)
    leaks = []
    for _ in range(_REPEATS):
        words = draw_words(chances[rows], rng.random(len(rows)))
        evidence = np.zeros((len(rows), cells.classes))
        for split in split_by_person(cells.person, cells.cell, rng, FOLDS):
            asked, known = np.isin(rows, split.test), np.append(split.train, split.validation)
            members = sparse.csr_array(
                (np.ones(len(known)), (cells.cell[known], known)), (cells.people.size, len(chances))
            )
            counts = (members @ chances).reshape(*cells.people.shape, -1)
            usual = counts.sum(axis=1, keepdims=True) + 1e-9
            counts += _PRIOR_ROWS * usual / usual.sum(axis=2, keepdims=True)
            likelihood = np.log(counts / counts.sum(axis=2, keepdims=True))
            evidence[asked] = likelihood[scored.combination[asked], :, words[asked]]
        together = evidence.reshape(len(albums), rows_each, -1).sum(axis=1).repeat(rows_each, 0)
        leaks.append(estimate_leak(scored, scored.guess(together)).leak)
    return float(np.mean(leaks))


def leak_by_luck(cells: Cells, rng: np.random.Generator) -> float:
    """How far above chance one fair coin per person would seem to leak among these people."""
    error = rng.normal(size=(_COINS, *cells.people.shape)) / np.sqrt(4 * cells.people.clip(1))
    error = np.where(cells.testable, error, np.nan)[:, cells.testable.any(axis=1)]
    if not error.size:
        return 0.0
    gaps = (np.nanmax(error, axis=2) - np.nanmin(error, axis=2)).mean(axis=0)
    sizes = cells.count().sum(axis=1)[cells.testable.any(axis=1)]
    return float(np.average(gaps, weights=sizes) / cells.classes)
