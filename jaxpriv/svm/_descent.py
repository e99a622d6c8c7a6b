"""Noisy gradient descent on a squared hinge, for (ε, δ)."""

import math
import warnings
from typing import NamedTuple

import numpy as np

from jaxpriv.svm._mechanism import (
    ROW_LENGTH,
    WHOLE_SHARE,
    Mechanism,
    blocks,
    clip_rows,
    lengths,
    round_columns,
)

_MAX_MISS = 4
_TURN, _SLOWING = 0.7, 0.8  # Minus the cosine between two gradients, and what it does to the rate.
_AVERAGED = 0.2  # The share of the last steps whose weights are averaged.


class Schedule(NamedTuple):
    """How to descend.

    Attributes:
        rate: Multiplies the sum of the gradients, not their mean. It falls if steps overshoot.
        clipped_at: The miss of a margin at which a record's pull stops growing.
    """

    steps: int
    rate: float
    momentum: float
    clipped_at: float


def plan(mass: float, width: int, steps: int | None, mechanism: Mechanism) -> Schedule:
    """The schedule for rows whose weights add up to about ``mass``, from public numbers alone.

    There are more steps where the rows stand further out of the noise. The rate lets the noise on
    a score add up to a fraction of the margin, unless that would make the descent unstable.
    """
    clarity = math.sqrt(mass / max(mechanism.deviation(mechanism.left), 1e-9))
    steps = steps or round(min(max(0.35 * clarity, 20), 100))
    momentum = min(max(1 - 5 / steps, 0), 0.8)
    # Clipping biases the fit, so it is only as tight as the noise makes worthwhile.
    clipped_at = min(max(0.6 / max(mechanism.deviation(1), 1e-9), 0.5), 2)
    noise = 2 * clipped_at * mechanism.deviation(mechanism.left / steps)
    noise *= math.sqrt(steps) / (1 - momentum)
    tolerated = min(0.5, max(2 / math.sqrt(steps), 0.2))
    rate = 1 / max(noise / tolerated, mass / (2 * math.sqrt(width)))
    return Schedule(steps, rate, momentum, clipped_at)


def gradient_sum(
    rows: np.ndarray, codes: np.ndarray, limits: np.ndarray, weights: np.ndarray, clipped_at: float
) -> np.ndarray:
    """The sum of ``outer(row, pull)`` as int64, with each pull's norm within its row's limit."""
    columns, unit = round_columns(weights)
    total = np.zeros(weights.shape, np.int64)
    for block in blocks(len(rows), max(weights.shape), 2**20):
        part = rows[block]
        scores = (part @ columns).astype(np.float64) * (unit / ROW_LENGTH)
        own = np.arange(len(part)), codes[block]
        misses = np.clip(1 + scores - scores[own][:, None], 0, _MAX_MISS)
        pulls = np.rint(misses * (limits[block, None] / clipped_at))
        pulls[own] = 0
        pulls[own] = -pulls.sum(axis=1)
        active = np.flatnonzero(pulls[own])
        # With many classes a pull is first cut down, so that its norm is exact.
        own_limits = limits[block][active]
        cuts = np.minimum(2 * own_limits / -pulls[own][active], 1)
        pulls = clip_rows(pulls[active] * cuts[:, None], own_limits)
        total += (part[active].astype(np.float64).T @ pulls).astype(np.int64)
    return total


def descend(
    rows: np.ndarray,
    codes: np.ndarray,
    shares: np.ndarray,
    classes: int,
    schedule: Schedule,
    penalty: float,
    mechanism: Mechanism,
) -> np.ndarray:
    """Spends what the mechanism has left, and returns weights ``(width, classes)``.

    Args:
        rows: From `directions`.
        codes: Each row's class, from 0.
        shares: Each row's weight, out of `WHOLE_SHARE`.
        classes: How many there are.
        schedule: From `plan`.
        penalty: The weight of ``|weights|² / 2`` beside the sum of the losses.
        mechanism: Gives the noise.
    """
    steps, rate, momentum, clipped_at = schedule
    # The norm of an outer product is the product of the norms.
    norms = np.concatenate([lengths(rows[block]) for block in blocks(*rows.shape)])
    limits = shares // np.maximum(norms, ROW_LENGTH / 2)
    if (faint := (shares > 0) & (limits < 4 * math.sqrt(classes))).any():
        warnings.warn(
            f"{faint.sum():,} records weigh too little to count, given their class's weight and "
            "their person's many records. Pass fewer records of each person.",
            stacklevel=3,
        )
    weights, velocity, average, last = np.zeros((4, rows.shape[1], classes))
    averaged = math.ceil(_AVERAGED * steps)
    deviation = 2 * clipped_at * mechanism.deviation(mechanism.left / steps)
    noises = mechanism.noise(weights.shape, WHOLE_SHARE, mechanism.left, steps)
    for step, noise in enumerate(noises):
        gradient = (gradient_sum(rows, codes, limits, weights, clipped_at) + noise) / WHOLE_SHARE
        gradient *= 2 * clipped_at
        gradient -= gradient.mean(axis=1, keepdims=True)  # Only noise moves all classes alike.
        # A gradient that turns right round, by more than noise can, shows that steps overshoot.
        turn, sizes = -np.vdot(gradient, last), np.linalg.norm(gradient) * np.linalg.norm(last)
        if turn > max(_TURN * sizes, 4 * last.size * deviation**2):
            rate *= _SLOWING
        last = gradient
        velocity = momentum * velocity + gradient
        weights -= rate * (momentum * velocity + gradient)
        weights /= 1 + rate * penalty / (1 - momentum)
        if step >= steps - averaged:
            average += weights / averaged
    return average
