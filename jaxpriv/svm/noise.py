"""Exact samplers of integer noise. They compare whole numbers and never touch a float.

The Bernoulli and Laplace samplers follow Canonne, Kamath and Steinke (2020); the Gaussian follows
Karney (2016). Each works on whole arrays: a fit needs a million draws, and OpenDP's exact sampler
takes some 30 times as long for each.
"""

from collections.abc import Callable

import numpy as np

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
