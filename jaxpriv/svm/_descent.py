"""Private training of a linear model: conditioning of the rows, then noisy gradient descent.

After private centring and whitening, a few steps are enough. Those two work in place on float32
rows whose last column is spare, for the intercept.
"""

import math
from typing import NamedTuple

import numpy as np
import scipy.linalg

from jaxpriv.svm._mechanism import (
    ROW_LENGTH,
    Mechanism,
    blocks,
    clip_rows,
    directions,
    lengths,
    round_columns,
)

_RADIUS_STEPS = 2**16
_COUNT_SHARE, _SPREAD_SHARE, _WHITENING_SHARE = 0.01, 0.005, 0.15
# The mean gets the share, within these, at which its noise is this part of the radius.
_MEAN_SHARES, _MEAN_ERROR = (0.01, 0.25), 0.12
_MAX_WHITENED = 2_100  # The second moments take memory, and noise, in the square of this.
_MAX_EDGE = 0.2
# So many rows of this length multiply exactly in float32. The aim leaves room for rounding.
_MOMENT_ROWS, _MOMENT_LENGTH, _MOMENT_AIM = 1024, 128, 126


def private_count(rows: int, mechanism: Mechanism) -> float:
    """The number of rows, with noise, and no smaller than that noise."""
    noisy = mechanism.release(np.array([rows], np.int64), 1, _COUNT_SHARE).item()
    return max(noisy, mechanism.deviation(_COUNT_SHARE), 1.0)


def centre(
    rows: np.ndarray, radius: float, count: float, mechanism: Mechanism
) -> tuple[np.ndarray, float]:
    """Subtracts a noisy mean, fills in a constant, and turns each row into its `directions`.

    Args:
        rows: Features no longer than ``radius``, and the spare column.
        radius: A public bound.
        count: About how many rows there are, publicly.
        mechanism: Pays for the mean, and for the mean distance from it.

    Returns:
        The mean and the constant.
    """
    features = rows[:, :-1]
    mean = _private_mean(features, radius, count, mechanism)
    features -= mean.astype(np.float32)
    # The intercept's column is about as large as any other, but never so small that it is lost.
    spread = _private_length(features, radius, count, mechanism)
    rows[:, -1] = constant = spread * max(0.2, features.shape[1] ** -0.5)
    for block in blocks(*rows.shape):
        rows[block] = directions(rows[block])
    return mean, constant


def _private_mean(
    rows: np.ndarray, radius: float, count: float, mechanism: Mechanism
) -> np.ndarray:
    width, order, unit = rows.shape[1], mechanism.order, radius / _RADIUS_STEPS
    reach = 1 if order == 2 else math.sqrt(width)

    def error(share: float) -> float:
        return mechanism.deviation(share) * reach * math.sqrt(width) / count

    share = float(np.clip((error(1) / _MEAN_ERROR) ** order, *_MEAN_SHARES))
    limit = math.ceil(_RADIUS_STEPS * reach)
    total = np.zeros(width, np.int64)
    for block in blocks(*rows.shape):
        total += clip_rows(rows[block] / unit, limit, order).sum(axis=0).astype(np.int64)
    mean = mechanism.release(total, limit, share) * unit / count
    mean /= 1 + 2 * error(share) ** 2  # An estimate that is mostly noise is worse than none.
    return mean * radius / max(np.linalg.norm(mean), radius)


def _private_length(rows: np.ndarray, radius: float, count: float, mechanism: Mechanism) -> float:
    """The rows' mean length, and no less than its noise."""
    unit = radius / _RADIUS_STEPS
    total = np.zeros(1, np.int64)
    for block in blocks(*rows.shape):
        total += int(np.minimum(lengths(np.rint(rows[block] / unit)), _RADIUS_STEPS).sum())
    noisy = mechanism.release(total, _RADIUS_STEPS, _SPREAD_SHARE).item() * unit / count
    return min(max(noisy, radius * mechanism.deviation(_SPREAD_SHARE) / count, unit), radius)


def whiten(rows: np.ndarray, count: float, mechanism: Mechanism) -> np.ndarray | None:
    """Shrinks the directions whose variance stands out of the noise, and rescales each row.

    Returns:
        The matrix that the rows were multiplied by, scaled so that their length stays about 1,
        or None where the noise would hide them all.
    """
    width = rows.shape[1]
    # The noise on the second moments has eigenvalues up to this edge.
    edge = mechanism.deviation(_WHITENING_SHARE) * math.sqrt(2 * width) / count
    if mechanism.order == 1 or width > _MAX_WHITENED or edge > _MAX_EDGE:
        return None
    floor = max(0.75 * edge, 0.5 / width)  # The mean variance is 1 / width.
    variances, axes = scipy.linalg.eigh(
        _private_moments(rows, count, mechanism), lower=False, driver="evd"
    )
    variances, axes = variances[variances > floor], axes[:, variances > floor]
    if not len(variances):
        return None
    cuts = 1 - np.sqrt(floor / variances)
    (onto, onto_unit), (back, back_unit) = round_columns(axes), round_columns(axes.T)
    for block in blocks(len(rows), width, 2**19):
        excess = clip_rows(rows[block] @ onto * (onto_unit * cuts), ROW_LENGTH)
        rows[block] = directions(rows[block] - excess.astype(np.float32) @ back * back_unit)
    kept = max(1 - np.sum(variances - floor), floor)
    return (np.eye(width) - axes * cuts @ axes.T) / math.sqrt(kept)


def _private_moments(rows: np.ndarray, count: float, mechanism: Mechanism) -> np.ndarray:
    """The upper triangle of the mean of ``outer(row, row)``, for rows of length 1."""
    width = rows.shape[1]
    total = np.zeros((width, width), np.int64)
    for start in range(0, len(rows), _MOMENT_ROWS):
        shortened = rows[start : start + _MOMENT_ROWS] * (_MOMENT_AIM / ROW_LENGTH)
        part = clip_rows(shortened, _MOMENT_LENGTH).astype(np.float32)
        total += (part.T @ part).astype(np.int32)
    # As 7² ≤ 2·5², a row moves the weighted triangle by at most 5 |row|².
    upper = np.triu_indices(width)
    weights = np.where(upper[0] == upper[1], 5, 7)
    noisy = mechanism.release(total[upper] * weights, 5 * _MOMENT_LENGTH**2, _WHITENING_SHARE)
    moments = np.zeros((width, width))
    moments[upper] = noisy / (weights * _MOMENT_AIM**2 * count)
    return moments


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
    return math.ceil(ROW_LENGTH * _PULL * (1 if order == 2 else math.sqrt(width)))


def gradient_sum(
    rows: np.ndarray, codes: np.ndarray, limits: np.ndarray, weights: np.ndarray, order: int
) -> np.ndarray:
    """The sum of ``outer(row, pull)`` as int64, with each pull's norm within its row's limit."""
    columns, unit = round_columns(weights)
    total = np.zeros(weights.shape, np.int64)
    for block in blocks(len(rows), max(weights.shape), 2**20):
        part = rows[block]
        scores = (part @ columns).astype(np.float64) * (unit / ROW_LENGTH)
        own = np.arange(len(part)), codes[block]
        misses = np.clip(1 + scores - scores[own][:, None], 0, _MAX_MISS)
        pulls = np.rint(misses * (_PULL / _CLIPPED_AT))
        pulls[own] = 0
        pulls[own] = -pulls.sum(axis=1)
        active = np.flatnonzero(pulls[own])
        pulls = clip_rows(pulls[active], limits[block][active], order)
        total += (part[active].astype(np.float64).T @ pulls).astype(np.int64)
    return total


def pull_limits(rows: np.ndarray, order: int) -> np.ndarray:
    """The norm of an outer product is the product of the norms, in L1 as in L2."""
    norms = [lengths(rows[block], order) for block in blocks(*rows.shape)]
    return sensitivity(rows.shape[1], order) // np.maximum(np.concatenate(norms), 1)


def plan(count: float, width: int, steps: int | None, mechanism: Mechanism) -> Schedule:
    """The schedule for about ``count`` rows, from public numbers alone.

    There are more steps where the rows stand further out of the noise. The rate lets the noise on
    a score add up to a fraction of the margin, unless that would make the descent unstable.
    """
    reach = sensitivity(width, mechanism.order) / (ROW_LENGTH * _PULL)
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
        rows: From `directions`.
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
        gradient = noisy / (ROW_LENGTH * _PULL)
        gradient -= gradient.mean(axis=1, keepdims=True)  # Only noise moves all classes alike.
        velocity = momentum * velocity + gradient
        weights -= rate * (momentum * velocity + gradient)
        weights /= 1 + rate * penalty / (1 - momentum)
        if step >= steps - averaged:
            average += weights / averaged
    return average
