"""Yes-or-no questions about a secret of several classes, whose mean leak can hide a plain one."""

from collections.abc import Mapping

import numpy as np

from jaxpriv.audit.crossfit import Guesses
from jaxpriv.audit.results import Question
from jaxpriv.stats.leak import Cells, estimate_leak

_MOST_CLASSES = 32
_SHARES = (0.025, 0.05, *np.linspace(0.1, 0.9, 9), 0.95, 0.975)


def worst_class(cells: Cells, guesses: Guesses, names: list[str]) -> Question | None:
    """The class that is best told from the rest, among those that attackers are surest of."""
    if cells.classes == 2:
        return None
    sureness = np.exp(guesses.log_odds[np.arange(len(cells.secret)), cells.secret])
    by_class = np.bincount(cells.secret, sureness) / np.bincount(cells.secret)
    asked = np.argsort(-by_class, kind="stable")[:_MOST_CLASSES]
    return _worst(cells, guesses, {names[k]: np.arange(cells.classes) == k for k in asked})


def thresholds(numbers: np.ndarray, bins: np.ndarray) -> np.ndarray:
    """The edges of the user's bins, and quantiles that lie within them."""
    edges = [numbers[bins == each].min() for each in np.unique(bins)]
    found = np.unique([*edges, *np.quantile(numbers, _SHARES, method="higher")])
    return found[found > numbers.min()]


def worst_threshold(cells: Cells, guesses: Guesses, edges: np.ndarray) -> Question | None:
    """The best read of "is it under this?". The classes of ``cells`` lie between the ``edges``."""
    below = {f"under {edge:g}": np.arange(cells.classes) <= k for k, edge in enumerate(edges)}
    return _worst(cells, guesses, below)


def _worst(cells: Cells, guesses: Guesses, questions: Mapping[str, np.ndarray]) -> Question | None:
    """Each question is a mask of the classes for which the answer is yes."""
    prior = guesses.counts * cells.testable[cells.combination]
    posterior = np.exp(guesses.log_odds) * prior
    found = []
    for name, yes in questions.items():
        # A balanced accuracy is highest where the side with the greater likelihood is named.
        inside, outside = (posterior @ side / (prior @ side + 1e-12) for side in (yes, ~yes))
        sides = Cells(yes[cells.secret].astype(np.int64), cells.combination, cells.person, 2)
        if sides.tested.any():
            leak, low, high = estimate_leak(sides, (inside > outside).astype(np.int64))
            found.append(Question(name, leak, (low, high)))
    # By the interval's lower end, or the luck of a rare class would always win.
    return max(found, key=lambda each: each.interval[0], default=None)
