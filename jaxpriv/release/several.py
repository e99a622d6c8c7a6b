"""What several templates of one person give away together. No certificate covers that."""

import numpy as np
from scipy import sparse

from jaxpriv.audit.attribute import measure_leak
from jaxpriv.release.code import Code, codebook
from jaxpriv.stats.draws import draw_words
from jaxpriv.stats.leak import MIN_PEOPLE_TO_PASS, Cells, estimate_leak
from jaxpriv.stats.splits import FOLDS, combine, split_by_person

_REPEATS = 4
_PRIOR_ROWS = 20  # Draws a small cell towards the words of its whole combination.


def leak_of_several(
    code: Code,
    chances: np.ndarray,
    truth: np.ndarray,
    value: np.ndarray,
    cells: Cells,
    rows_each: int,
    rng: np.random.Generator,
) -> float | None:
    """The greater of two attackers' leaks. None unless enough people have so many rows.

    One multiplies the likelihoods of a person's words. The other learns from the set of them, and
    so sees how far they agree.

    Args:
        truth: Each row's class of every target.
        value: Equal for equal rows, which share their draw.
    """
    owner = combine(cells.person, cells.secret)
    firsts = np.cumsum(sizes := np.bincount(owner)) - sizes
    if len(firsts := firsts[sizes >= rows_each]) < MIN_PEOPLE_TO_PASS:
        return None
    albums, words = [], []
    for _ in range(_REPEATS):
        shuffled = rng.permutation(len(owner))
        by_owner = shuffled[np.argsort(owner[shuffled], kind="stable")]
        albums.append(by_owner[firsts[:, None] + np.arange(rows_each)])
        words.append(draw_words(chances, rng.random(value.max() + 1)[value])[albums[-1]])
    rows, drawn = np.concatenate(albums), np.concatenate(words)

    def cells_of(some: np.ndarray) -> Cells:
        return Cells(cells.secret[some], cells.combination[some], cells.person[some], cells.classes)

    scored = cells_of(rows.ravel())
    evidence = _evidence(chances, cells, rows, drawn, rng).repeat(rows_each, axis=0)
    multiplied = estimate_leak(scored, scored.guess(evidence))
    learnt = measure_leak(_describe_sets(code, drawn, truth[rows]), cells_of(rows[:, 0]), rng)
    return max(multiplied.leak, learnt.leak)


def _evidence(
    chances: np.ndarray, cells: Cells, rows: np.ndarray, words: np.ndarray, rng: np.random.Generator
) -> np.ndarray:
    """Each set's cross-fitted log-likelihood of every class, if its words were independent."""
    evidence = np.zeros((len(rows), cells.classes))
    for split in split_by_person(cells.person, cells.cell, rng, FOLDS):
        asked, known = np.isin(rows[:, 0], split.test), np.append(split.train, split.validation)
        members = sparse.csr_array(
            (np.ones(len(known)), (cells.cell[known], known)), (cells.people.size, len(chances))
        )
        counts = (members @ chances).reshape(*cells.people.shape, -1)
        usual = counts.sum(axis=1, keepdims=True) + 1e-9
        counts += _PRIOR_ROWS * usual / usual.sum(axis=2, keepdims=True)
        likelihood = np.log(counts / counts.sum(axis=2, keepdims=True))
        evidence[asked] = likelihood[cells.combination[rows[asked]], :, words[asked]].sum(axis=1)
    return evidence


def _describe_sets(code: Code, words: np.ndarray, truth: np.ndarray) -> np.ndarray:
    """Counts of mistakes and bits, and of the pairs that agree in them.

    Right labels are left out, since they are the targets, which the leak does not count.
    """
    labels = np.stack(np.unravel_index(words >> code.bits, code.classes), axis=2)
    bits = codebook(code)[words, sum(code.classes) :] > 0
    parts = np.concatenate([np.where(labels == truth, 0, labels + 1), bits], axis=2)
    agree = parts[:, :, None] == parts[:, None]
    counts = (parts > 0).sum(axis=1), agree.sum(axis=(1, 2)), agree.all(axis=3).sum(axis=(1, 2))
    return np.column_stack(counts).astype(np.float32)
