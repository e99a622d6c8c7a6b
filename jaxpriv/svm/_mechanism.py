"""The only way from the data to a model: whole-number sums, with exact noise that is accounted.

The sums are stored as floats, so that BLAS multiplies them, and are kept small enough that nothing
rounds. So the sensitivities hold exactly, and a row's result depends on no other row.

The samplers compare whole numbers and never touch a float. The Bernoulli and Laplace ones follow
Canonne, Kamath and Steinke (2020), and the Gaussian Karney (2016). Each works on whole arrays: a
fit needs a million draws, and OpenDP's exact sampler takes some 30 times as long for each.
"""

import functools
import math
import numbers
import os
import warnings
from collections.abc import Callable, Iterator
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np
from scipy import optimize, special
from sklearn.utils import check_random_state

from jaxpriv.errors import JaxprivError

EXACT_LENGTH = 2**26
ROW_LENGTH = 2**11
# By Cauchy-Schwarz, no partial sum of a row times a column then reaches float32's 2**24.
_COLUMN_LENGTH = 2**13 - 1
_PEAK = 2**14
WHOLE_SHARE = 2**30  # The weights of one person's rows add up to at most this.
_BLOCK_VALUES = 2**17


def blocks(count: int, width: int, values: int = _BLOCK_VALUES) -> Iterator[slice]:
    """Slices of ``count`` rows, each of about ``values`` values."""
    rows = max(1, values // width)
    return (slice(start, start + rows) for start in range(0, count, rows))


def lengths(whole: np.ndarray, order: int = 2) -> np.ndarray:
    """Each row's L1 or L2 norm, rounded up. Exact for norms up to `EXACT_LENGTH`."""
    whole = whole.astype(np.float64, copy=False)
    if order == 1:
        return np.abs(whole).sum(axis=1)
    return np.ceil(np.sqrt(np.einsum("ij,ij->i", whole, whole)))


def clip_rows(values: np.ndarray, limit: float | np.ndarray, order: int = 2) -> np.ndarray:
    """Rounds to whole numbers, then shrinks each row to a norm of at most the whole ``limit``.

    The last rounding is towards zero, so it cannot take a row past the limit again.
    """
    whole = np.rint(values, dtype=np.float64)
    length = np.maximum(lengths(whole, order), 1)
    whole *= np.minimum(limit, length)[:, None]
    whole /= length[:, None]
    return np.trunc(whole, out=whole)


def directions(values: np.ndarray) -> np.ndarray:
    """Each row scaled to whole numbers with an L2 norm just under ``ROW_LENGTH``. Zero stays."""
    peak = np.abs(values).max(axis=1, keepdims=True).astype(np.float64)
    return clip_rows(values * (_PEAK / np.maximum(peak, 1e-30)), ROW_LENGTH)


def round_columns(matrix: np.ndarray) -> tuple[np.ndarray, float]:
    """Whole numbers and their unit, such that float32 products with `directions` are exact."""
    unit = max(np.linalg.norm(matrix, axis=0).max(), 1e-30) / _COLUMN_LENGTH
    return clip_rows(matrix.T / unit, _COLUMN_LENGTH).T.astype(np.float32), float(unit)


# Returns that many random bytes: os.urandom, or a seeded generator's method.
RandomBytes = Callable[[int], bytes]

# Leaves room in int64 for draws of 4,096 scales, which have probability exp(-4096).
MAX_SCALE = 2**50
_BATCH = 2**18


def uniform(source: RandomBytes, bound: int, count: int) -> np.ndarray:
    """Whole numbers from 0 to ``bound - 1``, all equally likely."""
    word = np.min_scalar_type(16 * bound)  # Wide enough that few words are thrown away.
    width = np.iinfo(word).max // bound
    draws = (np.frombuffer(source(count * word.itemsize), word) // width).astype(np.int64)
    if len(unusable := np.flatnonzero(draws >= bound)):
        draws[unusable] = uniform(source, bound, len(unusable))
    return draws


def exp_coins(
    source: RandomBytes, count: int, *fractions: tuple[np.ndarray, int], over: int = 1
) -> np.ndarray:
    """Coins that are true with probability ``exp(-x)``, for an ``x`` from 0 to 1.

    ``x`` is the product of the ``(numerators, denominator)`` fractions, divided by ``over``. Trial
    ``k`` is passed with probability ``x / k``, and the coin is true if the first failure is odd.
    """
    coins = np.ones(count, bool)
    alive = np.arange(count)
    trial = 1
    while len(alive):
        if trial * over > 1:
            alive = alive[uniform(source, trial * over, len(alive)) == 0]
        for numerators, denominator in fractions:
            alive = alive[uniform(source, denominator, len(alive)) < numerators[alive]]
        trial += 1
        coins[alive] = trial % 2 == 1
    return coins


def geometric(source: RandomBytes, count: int, over: int = 1) -> np.ndarray:
    """Whole numbers ``k >= 0`` with probability in proportion to ``exp(-k / over)``."""
    draws = np.zeros(count, np.int64)
    alive = np.arange(count)
    while len(alive := alive[exp_coins(source, len(alive), over=over)]):
        draws[alive] += 1
    return draws


def discrete_laplace(source: RandomBytes, scale: int, count: int) -> np.ndarray:
    """Integers ``k`` with probability in proportion to ``exp(-|k| / scale)``."""

    def magnitudes(tries: int) -> np.ndarray:
        rest = uniform(source, scale, tries)
        rest = rest[exp_coins(source, tries, (rest, scale))]
        return geometric(source, len(rest)) * scale + rest

    return _signed(source, magnitudes, count)


def discrete_gaussian(source: RandomBytes, scale: int, count: int) -> np.ndarray:
    """Integers ``k`` with probability in proportion to ``exp(-k² / (2 scale²))``."""

    def magnitudes(tries: int) -> np.ndarray:
        # With |k| / scale = w + x, the weight is exp(-w/2) exp(-w(w-1)/2) exp(-x²/2) exp(-wx).
        whole = geometric(source, tries, over=2)
        far = np.flatnonzero(whole > 1)
        pairs = whole[far] * (whole[far] - 1) // 2
        whole = np.delete(whole, far[geometric(source, len(far)) < pairs])
        rest = uniform(source, scale, len(whole))
        kept = exp_coins(source, len(whole), (rest, scale), (rest, scale), over=2)
        for done in range(whole.max(initial=0)):
            rows = np.flatnonzero(kept & (whole > done))
            kept[rows] = exp_coins(source, len(rows), (rest[rows], scale))
        return (whole * scale + rest)[kept]

    return _signed(source, magnitudes, count)


def _signed(source: RandomBytes, magnitudes: Callable[[int], np.ndarray], count: int) -> np.ndarray:
    """Gives signs to accepted magnitudes until there are enough. About half are accepted."""
    draws = np.empty(count, np.int64)
    done = 0
    while done < count:
        sizes = magnitudes(min(_BATCH, (count - done) * 9 // 4 + 8))
        negative = uniform(source, 2, len(sizes)) == 1
        # Without this, 0 would count twice.
        new = np.where(negative, -sizes, sizes)[~negative | (sizes > 0)][: count - done]
        draws[done : done + len(new)] = new
        done += len(new)
    return draws


# Grid steps added to a Gaussian's scale. They make the discrete Gaussian a post-processing of the
# continuous one to within 1e-76 a draw, so that the continuous one's accounting holds.
SMOOTHING = 3
# Covers that remainder, and the tolerance of the search for μ.
_SAFETY = 1 + 1e-6
MIN_EPSILON, MAX_EPSILON = 1e-4, 1e6


class Release(NamedTuple):
    """``repeats`` sums of this sensitivity, each with noise of this scale, in grid steps."""

    sensitivity: int
    scale: int
    repeats: int


def check_guarantee(epsilon: Any, delta: Any = 0.0) -> None:
    if not is_number(epsilon) or not (MIN_EPSILON <= epsilon <= MAX_EPSILON or epsilon == math.inf):
        raise JaxprivError(
            f"epsilon must be positive, from {MIN_EPSILON:g} to {MAX_EPSILON:g}, or inf for no "
            f"privacy; got {epsilon!r}."
        )
    if not is_number(delta) or not 0 <= delta < 1:
        raise JaxprivError(f"delta must be at least 0 and below 1, such as 1e-5; got {delta!r}.")


def is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool)


def random_bytes(random_state: Any) -> RandomBytes:
    """The system's cryptographic source, or with a warning a seeded one."""
    if random_state is None:
        return os.urandom
    warnings.warn(
        "This fit is not private: whoever knows random_state can take the noise out again. "
        "Leave it at None for a model that will be shared.",
        stacklevel=3,
    )
    return check_random_state(random_state).bytes


def gaussian_delta(mu: float, epsilon: float) -> float:
    """The exact δ at ε of a Gaussian mechanism whose sensitivity is ``mu`` deviations.

    It is Theorem 8 of Balle and Wang (ICML 2018), in logarithms, which a large ε needs.
    """
    above, below = special.log_ndtr([mu / 2 - epsilon / mu, -mu / 2 - epsilon / mu])
    return -math.exp(above) * math.expm1(min(epsilon + below - above, 0))


@functools.cache
def gaussian_mu(epsilon: float, delta: float) -> float:
    """The greatest sensitivity over deviation at which a Gaussian mechanism is (ε, δ)-private."""
    log_mu = optimize.bisect(lambda x: gaussian_delta(math.exp(x), epsilon) - delta, -40, 40)
    return math.exp(log_mu) / _SAFETY


def gaussian_epsilon(mu: float, delta: float) -> float:
    """The inverse of `gaussian_mu`."""
    if not mu or gaussian_delta(mu, 0) <= delta:
        return 0.0
    return optimize.bisect(lambda x: gaussian_delta(mu, x) - delta, 0, mu * (mu + 80))


class Mechanism:
    """Hands out one fit's (ε, δ) in shares that add up to at most 1.

    With δ > 0 the noise is Gaussian, sensitivities are L2 norms and the shares divide μ². With
    δ = 0 it is Laplace, they are L1 norms and the shares divide ε.
    """

    def __init__(self, epsilon: float, delta: float, source: RandomBytes) -> None:
        self.order = 2 if delta else 1
        self.releases: list[Release] = []
        self.left = Fraction(1)
        self.other_epsilon = 0.0
        self._source = source
        self._strength = gaussian_mu(epsilon, delta) if delta and epsilon < math.inf else epsilon

    def deviation(self, share: float | Fraction) -> float:
        """The standard deviation of the noise that a share buys, at a sensitivity of 1."""
        if self.order == 1:
            return math.sqrt(2) / (self._strength * share)
        return 1 / (self._strength * math.sqrt(share))

    def spend(self, epsilon: float) -> None:
        """Takes off a pure ε that pays for something other than noise."""
        if self._strength < math.inf:
            self._take(Fraction(epsilon) / Fraction(self._strength))
            self.other_epsilon += epsilon

    def _take(self, share: Fraction) -> None:
        if not 0 < share <= self.left:
            raise RuntimeError(f"A share of {float(share)} with {float(self.left)} left.")
        self.left -= share

    def release(self, total: np.ndarray, sensitivity: int, share: float | Fraction) -> np.ndarray:
        """An int64 sum plus noise, as floats. One record moves it by at most ``sensitivity``."""
        (draws,) = self.noise(total.shape, sensitivity, share, count=1)
        return (total + draws).astype(np.float64)

    def noise(
        self, shape: tuple[int, ...], sensitivity: int, share: float | Fraction, count: int
    ) -> Iterator[np.ndarray]:
        """Spends a share on the noise for ``count`` sums, each of which may follow the last."""
        share = Fraction(share)
        self._take(share)
        if self._strength == math.inf:
            return (np.zeros(shape, np.int64) for _ in range(count))
        power = (sensitivity / Fraction(self._strength)) ** self.order * count / share
        scale = math.ceil(power)
        if self.order == 2:
            scale = math.isqrt(scale) + 1 + SMOOTHING
        if scale > MAX_SCALE:
            raise JaxprivError("epsilon is too small for so many features and steps.")
        self.releases.append(Release(sensitivity, scale, count))
        return self._draw(shape, scale, count)

    def _draw(self, shape: tuple[int, ...], scale: int, count: int) -> Iterator[np.ndarray]:
        sample = discrete_gaussian if self.order == 2 else discrete_laplace
        size = math.prod(shape)
        for block in blocks(count, size):  # Small draws are far cheaper together.
            sums = len(range(count)[block])
            yield from sample(self._source, scale, sums * size).reshape(sums, *shape)
