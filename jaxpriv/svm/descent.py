"""Full-batch gradient descent on a joint multi-class squared hinge, clipped and noised."""

import math
from typing import NamedTuple

import numpy as np

from jaxpriv.svm import grid
from jaxpriv.svm.mechanism import Mechanism

# A record's pull on the scores is clipped at this many grid steps, which a margin missed by
# _CLIPPED_AT fills.
_PULL = 2**13
_CLIPPED_AT = 0.5
_MAX_MISS = 4
_AVERAGED = 0.2  # The share of the last steps whose weights are averaged.


class Schedule(NamedTuple):
    steps: int
    rate: float  # Multiplies the sum of the gradients, not their mean.
    momentum: float


def sensitivity(width: int, order: int) -> int:
    """The norm at which one record's gradient is clipped, in grid steps."""
    return math.ceil(grid.ROW_LENGTH * _PULL * (1 if order == 2 else math.sqrt(width)))


def gradient_sum(
    rows: np.ndarray, codes: np.ndarray, limits: np.ndarray, weights: np.ndarray, order: int
) -> np.ndarray:
    """The sum of ``outer(row, pull)`` as int64, with each pull's norm within its row's limit."""
    columns, unit = grid.round_columns(weights)
    total = np.zeros(weights.shape, np.int64)
    for block in grid.blocks(len(rows), max(weights.shape), 2**20):
        part = rows[block]
        scores = (part @ columns).astype(np.float64) * (unit / grid.ROW_LENGTH)
        own = np.arange(len(part)), codes[block]
        misses = np.clip(1 + scores - scores[own][:, None], 0, _MAX_MISS)
        pulls = np.rint(misses * (_PULL / _CLIPPED_AT))
        pulls[own] = 0
        pulls[own] = -pulls.sum(axis=1)
        active = np.flatnonzero(pulls[own])
        pulls = grid.clip_rows(pulls[active], limits[block][active], order)
        total += (part[active].astype(np.float64).T @ pulls).astype(np.int64)
    return total


def pull_limits(rows: np.ndarray, order: int) -> np.ndarray:
    """The norm of an outer product is the product of the norms, in L1 as in L2."""
    lengths = [grid.lengths(rows[block], order) for block in grid.blocks(*rows.shape)]
    return sensitivity(rows.shape[1], order) // np.maximum(np.concatenate(lengths), 1)


def plan(count: float, width: int, steps: int | None, mechanism: Mechanism) -> Schedule:
    """The schedule for about ``count`` rows, from public numbers alone.

    There are more steps where the rows stand further out of the noise. The rate lets the noise on
    a score add up to a fraction of the margin, unless that would make the descent unstable.
    """
    reach = sensitivity(width, mechanism.order) / (grid.ROW_LENGTH * _PULL)
    if steps is None:
        clarity = math.sqrt(count / max(reach * mechanism.deviation(mechanism.left), 1e-9))
        slope, least = (0.35, 20) if mechanism.order == 2 else (0.17, 1)
        steps = round(min(max(slope * clarity, least), 100))
    momentum = min(max(1 - 5 / steps, 0), 0.8)
    noise = reach * mechanism.deviation(mechanism.left / steps) * math.sqrt(steps) / (1 - momentum)
    tolerated = min(0.5, max(2 / math.sqrt(steps), 0.2))
    return Schedule(steps, 1 / max(noise / tolerated, count / (2 * math.sqrt(width))), momentum)


def descend(
    rows: np.ndarray,
    codes: np.ndarray,
    classes: int,
    schedule: Schedule,
    penalty: float,
    mechanism: Mechanism,
) -> np.ndarray:
    """Spends what the mechanism has left, and returns weights ``(width, classes)``.

    Args:
        rows: From `grid.directions`.
        codes: Each row's class, from 0.
        classes: How many there are.
        schedule: From `plan`.
        penalty: The weight of ``|weights|² / 2`` beside the sum of the losses.
        mechanism: Gives the noise.
    """
    steps, rate, momentum = schedule
    width, order = rows.shape[1], mechanism.order
    limits = pull_limits(rows, order)
    weights, velocity, average = np.zeros((3, width, classes))
    averaged = math.ceil(_AVERAGED * steps)
    noises = mechanism.noise(weights.shape, sensitivity(width, order), mechanism.left, steps)
    for step, noise in enumerate(noises):
        noisy = gradient_sum(rows, codes, limits, weights, order) + noise
        gradient = noisy / (grid.ROW_LENGTH * _PULL)
        gradient -= gradient.mean(axis=1, keepdims=True)  # Only noise moves all classes alike.
        velocity = momentum * velocity + gradient
        weights -= rate * (momentum * velocity + gradient)
        weights /= 1 + rate * penalty / (1 - momentum)
        if step >= steps - averaged:
            average += weights / averaged
    return average
