"""Runs the attackers where the answer is known, because a broken attacker looks like privacy."""

from collections.abc import Callable
from dataclasses import replace

import numpy as np

from jaxpriv.audit.attackers import Attackers
from jaxpriv.audit.crossfit import cross_fit
from jaxpriv.audit.results import Control
from jaxpriv.audit.views import make_views
from jaxpriv.stats.leak import Cells, estimate_leak
from jaxpriv.stats.splits import Rows, combine, first_rows, split_by_person

CONTROLS = 2
_MAX_ROWS = 2000
_ROWS_PER_CELL = 30
_PLANTED_SIZE = 1e-6


def run_controls(
    features: np.ndarray,
    cells: Cells,
    rows: Rows,
    attackers: Attackers,
    rng: np.random.Generator,
    tick: Callable[[], None],
) -> dict[str, Control]:
    """Attacks a shuffled secret, which must stay hidden, then plants it, and must find it.

    Both use one split of a sample with about equally many rows from every testable cell.
    """
    records = first_rows(rows.record)
    records = records[cells.tested[records]]
    urgency = rng.exponential(size=len(records)) * cells.count(records).ravel()[cells.cell[records]]
    sample = records[np.argsort(urgency)[: max(_MAX_ROWS, _ROWS_PER_CELL * cells.testable.sum())]]
    features, rows, combination = features[sample], rows.take(sample), cells.combination[sample]
    secret = cells.secret[sample]
    for members in (np.flatnonzero(combination == value) for value in np.unique(combination)):
        secret[members] = rng.permutation(secret[members])
    shuffled = replace(cells, secret=secret, combination=combination, person=rows.person)
    split = split_by_person(rows.person, shuffled.cell, rng, folds=3)[0]

    def attack(features: np.ndarray, value: np.ndarray) -> tuple[float, float, float]:
        guesses = cross_fit(attackers(make_views(features), value), shuffled, [split], rng, tick)
        return estimate_leak(shuffled, shuffled.guess(guesses.log_odds), split.test)

    chance = 1 / cells.classes
    leak, low, high = attack(features, rows.value)
    # Twice the interval's half-width, so that luck alone almost never fails the control.
    hidden = Control(leak, (low, high), leak - chance <= 2 * (leak - low))
    bits = secret[:, None] >> np.arange((cells.classes - 1).bit_length()) & 1
    mark = (_PLANTED_SIZE * bits).astype(features.dtype)
    leak, low, high = attack(np.hstack([features, mark]), combine(rows.value, secret))
    return {"shuffled": hidden, "planted": Control(leak, (low, high), low > chance)}
