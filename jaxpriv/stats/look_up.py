"""What look-up tables, the best attackers of a finite code, get out of its words."""

import numpy as np
from scipy import sparse

from jaxpriv.stats.draws import draw_words
from jaxpriv.stats.leak import MIN_PEOPLE_TO_PASS, Cells, estimate_leak
from jaxpriv.stats.splits import FOLDS, combine, split_by_person

_REPEATS = 4
_COINS = 200
_PRIOR_ROWS = 20  # Draws a small cell towards the words of its whole combination.


def look_up_leak(chances: np.ndarray, cells: Cells, rng: np.random.Generator) -> float:
    """The leak to cross-fitted tables, averaged over the code's draws and over several splits.

    ``chances`` holds each row's chance of every word. As in the audit, cells that cannot be tested
    are left out, and the gain among the others is rescaled so that chance is 1 / classes.
    """
    chance, rows = 1 / cells.classes, np.flatnonzero(cells.tested)
    if not len(rows):
        return chance
    used, place = np.unique(cells.combination[rows], return_inverse=True)
    testable, cell = cells.testable[used], place * cells.classes + cells.secret[rows]
    local_chance = 1 / testable.sum(axis=1)
    weight = cells.weights(rows) * (1 - chance) / (1 - local_chance[place])

    def table(some: np.ndarray) -> np.ndarray:
        members = sparse.csr_array(
            (weight[some], (cell[some], rows[some])), (testable.size, len(chances))
        )
        return (members @ chances).reshape(*testable.shape, -1)

    everybody, hits = table(np.arange(len(rows))), 0.0
    person = np.unique(cells.person[rows], return_inverse=True)[1]
    for _ in range(_REPEATS):
        for split in split_by_person(person, cell, rng, FOLDS):
            scored = table(split.test)
            learnt = np.maximum(everybody - scored, 0)
            learnt /= learnt.sum(axis=2, keepdims=True) + 1e-12
            guess = np.where(testable[:, :, None], learnt, -1).argmax(axis=1, keepdims=True)
            hits += np.take_along_axis(scored, guess, axis=1).sum() / _REPEATS
    # Guessing is open to any attacker.
    return chance + max(0.0, float(hits - weight @ local_chance[place]))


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
