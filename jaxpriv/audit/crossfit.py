"""Trains attackers fold by fold, and blends them on rows that do not score them."""

from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple

import numpy as np
from scipy import optimize, special

from jaxpriv.audit.attackers import Attacker
from jaxpriv.audit.lesson import Lesson
from jaxpriv.stats.leak import Cells
from jaxpriv.stats.splits import Split

_MIN_SAY = 1e-3  # With no evidence for any attacker, the blend still guesses from all of them.
# Strong shrinkage steadies the mix on few rows; a second, freer fit restores its confidence.
_MIX_SHRINKAGE, _SCALE_SHRINKAGE = 40.0, 0.1


class Guesses(NamedTuple):
    """For every test row, from attackers that saw nothing of its person."""

    log_odds: np.ndarray  # Of the blend, as if the classes were equally common.
    by_attacker: dict[str, np.ndarray]
    counts: np.ndarray  # How common each class is among known rows with the same targets.
    rarity: np.ndarray  # Those counts as a share of the class's rows.

    @property
    def likeliest(self) -> np.ndarray:
        """The guesses that are right most often."""
        return np.argmax(self.log_odds + np.log(self.counts + 1e-9), axis=1)


def cross_fit(
    attackers: Mapping[str, Attacker],
    cells: Cells,
    splits: Sequence[Split],
    rng: np.random.Generator,
    tick: Callable[[], None],
) -> Guesses:
    """Guesses for the test rows of each split. `tick` is called once per split."""
    log_odds, counts, rarity = np.zeros((3, len(cells.secret), cells.classes))
    by_attacker = {name: np.zeros(len(cells.secret), np.int64) for name in attackers}
    for split in splits:
        known = cells.count(np.concatenate([split.train, split.validation]))
        counts[split.test] = known[cells.combination[split.test]]
        rarity[split.test] = counts[split.test] / np.maximum(known.sum(axis=0), 1)
        lesson = Lesson.of(cells, split, int(rng.integers(2**31)))
        if len(np.unique(lesson.secret)) > 1 and len(lesson.validation) and len(split.test):
            scores = np.stack([attack(lesson) for attack in attackers.values()], dtype=np.float64)
            scores -= scores.mean(axis=2, keepdims=True)
            held_out = scores[:, len(lesson.validation) :]
            blended = _blend(_blend(scores, lesson, _MIX_SHRINKAGE)[None], lesson, _SCALE_SHRINKAGE)
            log_odds[split.test] = blended[len(lesson.validation) :]
            for guesses, own in zip(by_attacker.values(), held_out, strict=True):
                guesses[split.test] = cells.guess(own, split.test)
        tick()
    return Guesses(special.log_softmax(log_odds, axis=1), by_attacker, counts, rarity)


def _blend(all_scores: np.ndarray, lesson: Lesson, shrinkage: float) -> np.ndarray:
    """The best positive mix of attackers. It can be one alone, and is often better than any."""
    scores = all_scores[:, : len(lesson.validation)]
    truth = np.eye(lesson.classes)[lesson.validation_secret]
    penalty = shrinkage * np.sum(lesson.validation_weight**2)

    def objective(say: np.ndarray) -> tuple[float, np.ndarray]:
        blended = np.tensordot(say, scores, axes=1)
        error = np.exp(lesson.validation_log_odds(blended)) - truth
        gradient = np.tensordot(scores, error * lesson.validation_weight[:, None], axes=2)
        return lesson.validation_loss(blended) + penalty * say @ say / 2, gradient + penalty * say

    start = np.full(len(scores), 1 / len(scores))
    fitted = optimize.minimize(objective, start, jac=True, bounds=optimize.Bounds(_MIN_SAY, np.inf))
    return np.tensordot(fitted.x, all_scores, axes=1)
