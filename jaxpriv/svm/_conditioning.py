"""Private conditioning of the rows: counts, the columns' scales, centring and whitening.

After it a few steps of descent are enough. It works in place, on float32 rows whose last column is
spare, for the intercept. Each share of the budget follows from public numbers and earlier releases.
"""

import math
from typing import NamedTuple, Self

import numpy as np
from scipy import linalg, special

from jaxpriv.svm._mechanism import (
    EXACT_LENGTH,
    ROW_LENGTH,
    Mechanism,
    blocks,
    clip_rows,
    directions,
    lengths,
    round_columns,
)

_STEPS = 2**16  # Of the grid, in one person's vote or in the radius.
_COUNT_SHARE, _SPREAD_SHARE, _WHITENING_SHARE = 0.01, 0.005, 0.15


class People(NamedTuple):
    """Whom the rows belong to. A row's term in any sum is that of a person, over its ``divisor``.

    Attributes:
        divisor: How many rows each row's person has.
        number: About how many people there are. It is public.
    """

    divisor: np.ndarray
    number: float

    @classmethod
    def counted(cls, divisor: np.ndarray, mechanism: Mechanism) -> Self:
        """With a noisy count, which is no smaller than its noise."""
        total = np.sum(_STEPS // divisor, keepdims=True)
        noisy = mechanism.release(total, _STEPS, _COUNT_SHARE).item() / _STEPS
        return cls(divisor, max(noisy, mechanism.deviation(_COUNT_SHARE), 1.0))

    def histogram(
        self, bins: np.ndarray, size: int, mechanism: Mechanism, share: float
    ) -> np.ndarray:
        """The noisy number of people in each bin, given each row's."""
        total = np.bincount(bins, _STEPS // self.divisor, size).astype(np.int64)
        return mechanism.release(total, _STEPS, share) / _STEPS


def _share_for(deviation: float, mechanism: Mechanism, least: float, most: float) -> float:
    """The share, within limits, that buys so little noise at a sensitivity of 1."""
    return float(np.clip((mechanism.deviation(1) / deviation) ** mechanism.order, least, most))


def _beyond_noise(mechanism: Mechanism, draws: float = 25_000) -> float:
    """So many deviations of noise are passed once in that many draws."""
    if mechanism.order == 1:
        return math.log(draws / 2) / math.sqrt(2)
    return -float(special.ndtri(1 / draws))


def class_counts(
    codes: np.ndarray, classes: int, people: People, mechanism: Mechanism
) -> np.ndarray:
    """Noisy, and 0 for a class that does not stand out of the noise."""
    share = _share_for(0.01 * people.number / classes, mechanism, 0.005, 0.1)
    counts = people.histogram(codes, classes, mechanism, share)
    return np.where((counts > 3 * mechanism.deviation(share)) | (counts == counts.max()), counts, 0)


class Affine(NamedTuple):
    """Features have become ``(features * gain) @ projection - offset``, beside a ``constant``."""

    gain: np.ndarray
    projection: np.ndarray | None
    offset: np.ndarray
    constant: float

    def undone(self, weights: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """A linear model of the new columns as the coefficients and intercept of the features."""
        coef = weights[:-1] if self.projection is None else self.projection @ weights[:-1]
        return coef.T * self.gain, self.constant * weights[-1] - self.offset @ weights[:-1]


# A second round is taken if it costs so little that the noise of a 1% share, in the sum of a dense
# column, is under this part of the people: for Laplace noise, and for Gaussian.
_SECOND_ROUND_NOISE = {1: 0.15, 2: 0.02}


def centre(
    rows: np.ndarray, radius: float | None, width: int, people: People, mechanism: Mechanism
) -> tuple[np.ndarray, Affine]:
    """Scales and centres the columns, fills in a constant, and turns rows into `directions`.

    Args:
        radius: The features' public length. None for columns from -1 to 1, of any true scale.
        width: More features than this are projected onto so many random directions.
    """
    features, projection = rows[:, :-1], None
    gain, is_dense = np.ones(features.shape[1]), np.zeros(features.shape[1], bool)
    if radius is None:
        scales, is_dense = _column_scales(features, ~is_dense, people, mechanism)
        features /= scales
        gain /= scales
    radius = radius or _private_radius(features, people, mechanism)
    if width < len(gain):
        rows, projection = _projected(features, radius, width)
        features, is_dense = rows[:, :-1], np.zeros(width, bool)
    offset = _private_mean(features, radius, people, mechanism)
    features -= offset
    # A column such as a year varies far less than its size. Seeing that takes a second round.
    cost = mechanism.deviation(0.01) * len(gain) ** (1 / mechanism.order)
    if is_dense.any() and cost < _SECOND_ROUND_NOISE[mechanism.order] * people.number:
        # What clipping took off the first mean would pass for that column's spread.
        features -= (mean := _private_mean(features, radius, people, mechanism))
        offset = offset.astype(float) + mean
        scales, _ = _column_scales(features, is_dense, people, mechanism)
        features /= scales
        radius = _private_radius(features, people, mechanism)
        features -= (mean := _private_mean(features, radius, people, mechanism))
        gain, offset = gain / scales, offset / scales + mean
    # The intercept's column is about as large as any other, but never so small that it is lost.
    spread = _private_length(features, radius, people, mechanism)
    rows[:, -1] = constant = spread * max(0.2, features.shape[1] ** -0.5)
    for block in blocks(*rows.shape):
        rows[block] = directions(rows[block])
    return rows, Affine(gain, projection, offset, constant)


def _projected(features: np.ndarray, radius: float, width: int) -> tuple[np.ndarray, np.ndarray]:
    """New rows with a spare column, and their matrix. It is public, hence seeded."""
    signs = np.random.default_rng(0).choice([-1.0, 1.0], (features.shape[1], width))
    rows, unit = np.zeros((len(features), width + 1), np.float32), radius / _STEPS
    for block in blocks(*features.shape):
        whole = np.rint(features[block] / unit, dtype=float).clip(-(2**32), 2**32)
        rows[block, :-1] = whole @ signs * (unit / math.sqrt(width))
    return rows, signs / math.sqrt(width)


_LEAST_POWER = -22
_SIZES = 4.0 ** np.arange(_LEAST_POWER, 4)
_SCALE_SHARES = 0.02, 0.1
# The parts of a dense column's votes that should stand out of the noise, and that have to.
_SOUGHT_VOTES, _NEEDED_VOTES = 0.08, 0.25
_LIKE_SCALES = 2.5  # Columns within this factor of the usual one keep their proportions.


def _column_scales(
    rows: np.ndarray, columns: np.ndarray, people: People, mechanism: Mechanism
) -> tuple[np.ndarray, np.ndarray]:
    """The size of each of some columns' values, and whether hardly any is 0. Else 1, and False.

    Each value that is not 0 votes for its power of four, and a row's votes have a norm of 1.
    """
    width, order, chosen = rows.shape[1], mechanism.order, np.flatnonzero(columns)
    scales, is_dense = np.ones(width, np.float32), np.zeros(width, bool)
    beyond = _beyond_noise(mechanism)
    hoped = people.number / min(len(chosen), 8) ** (1 / order)  # Even if rows are mostly zeros.
    if beyond * mechanism.deviation(_SCALE_SHARES[1]) > _NEEDED_VOTES * hoped:
        return scales, is_dense
    parts = list(blocks(*rows.shape))
    voting = np.concatenate([np.count_nonzero(rows[block][:, chosen], axis=1) for block in parts])
    roots = np.maximum(voting if order == 1 else np.ceil(8 * np.sqrt(voting)) / 8, 1)
    votes = np.floor(_STEPS / roots) // people.divisor
    # What a column without zeros gets in all.
    full = mechanism.release(np.array([votes.sum()], np.int64), _STEPS, 0.005).item() / _STEPS
    full = max(full - 2 * mechanism.deviation(0.005), people.number / len(chosen) ** (1 / order))
    share = _share_for(_SOUGHT_VOTES * full / beyond, mechanism, *_SCALE_SHARES)
    if (least := beyond * mechanism.deviation(share)) > _NEEDED_VOTES * full:
        return scales, is_dense
    total = np.zeros(len(chosen) * len(_SIZES), np.int64)
    for block in parts:
        values = rows[block][:, chosen]
        # A float's exponent is exact, where a logarithm's rounding could depend on its neighbours.
        bins = np.clip(np.frexp(values)[1] // 2 - _LEAST_POWER, 0, len(_SIZES) - 1)
        bins += np.arange(len(chosen)) * len(_SIZES)
        weights = (values != 0) * votes[block, None]
        total += np.bincount(bins.ravel(), weights.ravel(), len(total)).astype(np.int64)
    counts = mechanism.release(total, _STEPS, share).reshape(len(chosen), -1) / _STEPS
    is_dense[chosen] = counts.sum(axis=1) > 0.8 * full
    # Among so many bins noise does pass, and at a wild size it would blow a column up or wipe it
    # out. So sizes count only within the range of those that are beyond all doubt.
    sure = counts.max(axis=0) > _beyond_noise(mechanism, 1_000 * counts.size) * least / beyond
    within = np.logical_or.accumulate(sure) & np.logical_or.accumulate(sure[::-1])[::-1]
    counts = np.where(within & (counts > max(least, 1e-3 * full)), counts, 0)
    # Between the root mean square, which would blow a rare value up, and the greatest value.
    found = (counts @ _SIZES**4 / full) ** 0.25
    if found.any():
        # The estimates are coarse, and among like columns a small one is small for a reason.
        usual = np.median(found[found > 0])
        ratios = np.where(found > 0, found, found.max()) / usual
        scales[chosen] = usual * ratios / ratios.clip(1 / _LIKE_SCALES, _LIKE_SCALES)
    return scales, is_dense


_RADII = 2.0 ** (np.arange(4 * _LEAST_POWER, 24) / 2)
_MEAN_ERROR = 0.12  # The part of the radius that the mean's noise should be.


def _private_radius(rows: np.ndarray, people: People, mechanism: Mechanism) -> float:
    """A length that most rows stay within."""
    beyond = _beyond_noise(mechanism)
    share = _share_for(0.2 * people.number / beyond, mechanism, 0.005, 0.15)
    # Each row's own sum, in an order that depends on its width alone.
    squares = [np.square(rows[block], dtype=float).sum(axis=1) for block in blocks(*rows.shape)]
    bins = np.searchsorted(_RADII[:-1] ** 2, np.concatenate(squares))
    counts = people.histogram(bins, len(_RADII), mechanism, share)[1:]
    counts = np.where(counts > beyond * mechanism.deviation(share), counts, 0).cumsum()
    if not counts[-1]:
        return math.sqrt(rows.shape[1])
    return _RADII[1 + np.searchsorted(counts, 0.6 * counts[-1])]


def _private_mean(
    rows: np.ndarray, radius: float, people: People, mechanism: Mechanism
) -> np.ndarray:
    width, order, unit = rows.shape[1], mechanism.order, radius / _STEPS
    reach = 1 if order == 2 else math.sqrt(width)
    error = reach * math.sqrt(width) / people.number  # As a part of the radius, per unit of noise.
    share = _share_for(_MEAN_ERROR / error, mechanism, 0.01, 0.25)
    limit, farthest = math.ceil(_STEPS * reach), EXACT_LENGTH // math.sqrt(width)
    total = np.zeros(width, np.int64)
    for block in blocks(*rows.shape):
        divisor = people.divisor[block]
        # An outlier is cut down first, so that its norm is exact too.
        steps = np.clip(rows[block] / (unit * divisor[:, None]), -farthest, farthest)
        terms = clip_rows(steps, limit // divisor, order)
        total += terms.sum(axis=0).astype(np.int64)
    mean = mechanism.release(total, limit, share) * unit / people.number
    # An estimate that is mostly noise is worse than none.
    mean /= 1 + 2 * (error * mechanism.deviation(share)) ** 2
    return (mean * radius / max(np.linalg.norm(mean), radius)).astype(np.float32)


def _private_length(rows: np.ndarray, radius: float, people: People, mechanism: Mechanism) -> float:
    """The rows' mean length, and no less than its noise."""
    unit, count = radius / _STEPS, people.number
    total = np.zeros(1, np.int64)
    for block in blocks(*rows.shape):
        terms = np.minimum(lengths(np.rint(rows[block] / unit)), _STEPS) // people.divisor[block]
        total += int(terms.sum())
    noisy = mechanism.release(total, _STEPS, _SPREAD_SHARE).item() * unit / count
    return min(max(noisy, radius * mechanism.deviation(_SPREAD_SHARE) / count, unit), radius)


_MAX_WHITENED = 2_100  # The second moments take memory, and noise, in the square of this.
_MAX_EDGE = 0.2
# So many rows of this length multiply exactly in float32. The aim leaves room for rounding.
_MOMENT_ROWS, _MOMENT_LENGTH, _MOMENT_AIM = 1024, 128, 126


def whiten(rows: np.ndarray, people: People, mechanism: Mechanism) -> np.ndarray | None:
    """Shrinks the directions whose variance stands out of the noise, and rescales each row.

    Returns:
        The matrix that the rows were multiplied by, scaled so that their length stays about 1,
        or None where the noise would hide them all.
    """
    width = rows.shape[1]
    # The noise on the second moments has eigenvalues up to this edge.
    edge = mechanism.deviation(_WHITENING_SHARE) * math.sqrt(2 * width) / people.number
    if mechanism.order == 1 or width > _MAX_WHITENED or edge > _MAX_EDGE:
        return None
    floor = max(0.75 * edge, 0.5 / width)  # The mean variance is 1 / width.
    variances, axes = linalg.eigh(
        _private_moments(rows, people, mechanism), lower=False, driver="evd"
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


def _private_moments(rows: np.ndarray, people: People, mechanism: Mechanism) -> np.ndarray:
    """The upper triangle of the mean of ``outer(row, row)``, for rows of length 1."""
    width = rows.shape[1]
    total = np.zeros((width, width), np.int64)
    for start in range(0, len(rows), _MOMENT_ROWS):
        block = slice(start, start + _MOMENT_ROWS)
        limits = np.floor(np.sqrt(_MOMENT_LENGTH**2 // people.divisor[block]))
        shortened = rows[block] * (limits[:, None] * _MOMENT_AIM / (_MOMENT_LENGTH * ROW_LENGTH))
        part = clip_rows(shortened, limits).astype(np.float32)
        total += (part.T @ part).astype(np.int32)
    # As 7² ≤ 2·5², a row moves the weighted triangle by at most 5 |row|².
    upper = np.triu_indices(width)
    weights = np.where(upper[0] == upper[1], 5, 7)
    noisy = mechanism.release(total[upper] * weights, 5 * _MOMENT_LENGTH**2, _WHITENING_SHARE)
    moments = np.zeros((width, width))
    moments[upper] = noisy / (weights * _MOMENT_AIM**2 * people.number)
    return moments
