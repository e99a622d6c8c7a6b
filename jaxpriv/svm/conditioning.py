"""Private centring and whitening, after which a few noisy gradient steps are enough.

The functions work in place on float32 rows whose last column is spare, for the intercept.
"""

import math

import numpy as np
import scipy.linalg

from jaxpriv.svm import grid
from jaxpriv.svm.mechanism import Mechanism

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
    """Subtracts a noisy mean, fills in a constant, and turns each row into its `grid.directions`.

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
    for block in grid.blocks(*rows.shape):
        rows[block] = grid.directions(rows[block])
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
    for block in grid.blocks(*rows.shape):
        total += grid.clip_rows(rows[block] / unit, limit, order).sum(axis=0).astype(np.int64)
    mean = mechanism.release(total, limit, share) * unit / count
    mean /= 1 + 2 * error(share) ** 2  # An estimate that is mostly noise is worse than none.
    return mean * radius / max(np.linalg.norm(mean), radius)


def _private_length(rows: np.ndarray, radius: float, count: float, mechanism: Mechanism) -> float:
    """The rows' mean length, and no less than its noise."""
    unit = radius / _RADIUS_STEPS
    total = np.zeros(1, np.int64)
    for block in grid.blocks(*rows.shape):
        total += int(np.minimum(grid.lengths(np.rint(rows[block] / unit)), _RADIUS_STEPS).sum())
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
    (onto, onto_unit), (back, back_unit) = grid.round_columns(axes), grid.round_columns(axes.T)
    for block in grid.blocks(len(rows), width, 2**19):
        excess = grid.clip_rows(rows[block] @ onto * (onto_unit * cuts), grid.ROW_LENGTH)
        rows[block] = grid.directions(rows[block] - excess.astype(np.float32) @ back * back_unit)
    kept = max(1 - np.sum(variances - floor), floor)
    return (np.eye(width) - axes * cuts @ axes.T) / math.sqrt(kept)


def _private_moments(rows: np.ndarray, count: float, mechanism: Mechanism) -> np.ndarray:
    """The upper triangle of the mean of ``outer(row, row)``, for rows of length 1."""
    width = rows.shape[1]
    total = np.zeros((width, width), np.int64)
    for start in range(0, len(rows), _MOMENT_ROWS):
        shortened = rows[start : start + _MOMENT_ROWS] * (_MOMENT_AIM / grid.ROW_LENGTH)
        part = grid.clip_rows(shortened, _MOMENT_LENGTH).astype(np.float32)
        total += (part.T @ part).astype(np.int32)
    # As 7² ≤ 2·5², a row moves the weighted triangle by at most 5 |row|².
    upper = np.triu_indices(width)
    weights = np.where(upper[0] == upper[1], 5, 7)
    noisy = mechanism.release(total[upper] * weights, 5 * _MOMENT_LENGTH**2, _WHITENING_SHARE)
    moments = np.zeros((width, width))
    moments[upper] = noisy / (weights * _MOMENT_AIM**2 * count)
    return moments
