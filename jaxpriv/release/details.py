"""The rest of a word: bits that tell as much of the features, and as little of the secret, as
they can. Each is a noisy threshold on one direction, so that few people suffice to balance it."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from scipy import linalg, sparse
from sklearn.utils.extmath import randomized_svd

from jaxpriv.release.balance import Strata, chi_squared, make_strata, minimise
from jaxpriv.stats.leak import Cells

_COMPONENTS = 32
_STARTS, _START_ROUNDS = 32, 12
_STEPS, _RATE = 60, 0.05
_SHARPNESS = 8.0  # Log-odds per standard deviation from the threshold.
_ATTEMPTS, _LEAST_WORTH = 4, 0.5
# What a unit of χ² costs, as a share of a bit's worth. Gaps that sampling could have made cost
# less, or the bit would be bent to fit them; were they free, it would drift towards the secret.
_PRICE_OF_ANY, _PRICE_BEYOND_CHANCE = 30.0, 200.0
_SCALE_RANGE = 3.0
_NOTHING = 1e-4  # A spread that only rounding has left.


def fit_details(
    features: np.ndarray,
    spreads: np.ndarray,
    words: np.ndarray,
    label_words: int,
    cells: Cells,
    bits: int,
    rng: np.random.Generator,
) -> tuple[np.ndarray, np.ndarray]:
    """A code's ``projection`` and ``offsets``. Any first few of the bits are a code too.

    There are fewer than ``bits`` if the features have no more to tell safely.

    Args:
        features: Standardised.
        spreads: Their columns' standard deviations before that.
        words: The labels released for these rows, each below ``label_words``.
    """
    basis = _basis(features, importance(spreads), words, cells)
    values = features @ basis
    projection = np.zeros((features.shape[1], bits), np.float32)
    offsets = np.zeros((bits, label_words << max(bits - 1, 0)), np.float32)
    allowed = np.eye(values.shape[1], dtype=np.float32)
    for bit in range(bits):
        centres = _means(values, words, label_words << bit)
        rest = values - centres[words]
        rest /= (size := np.sqrt(np.mean(np.sum(rest**2, axis=1))) + _NOTHING)
        strata = make_strata(cells, words)
        for _ in range(_ATTEMPTS):
            if size * np.std(usable := rest @ allowed) < _NOTHING:
                return projection[:, :bit], offsets[:bit]
            start = _clearest_split(usable, rng)
            direction, shift, worth = map(np.asarray, _refine(rest, start, strata))
            if worth >= _LEAST_WORTH:
                break
            # No small turn makes this direction safe, so later searches start elsewhere.
            allowed -= np.outer(start, start)
        projection[:, bit] = basis @ direction / size
        offsets[bit, : len(centres)] = shift - centres @ direction / size
        words = 2 * words + (rng.logistic(size=len(words)) < rest @ direction + shift)
    return projection, offsets


def importance(spreads: np.ndarray) -> np.ndarray:
    """How much each standardised column counts: by its spread, but none can rule the others."""
    return np.clip(spreads / np.median(spreads), 1 / _SCALE_RANGE, _SCALE_RANGE).astype(np.float32)


def _basis(
    features: np.ndarray, weights: np.ndarray, words: np.ndarray, cells: Cells
) -> np.ndarray:
    """The leading directions of what the labels leave, and in which the secrets' means agree."""
    weighted = features * weights
    within = weighted - _means(weighted, cells.combination)[cells.combination]
    gaps = _means(within, cells.secret)
    revealing = linalg.orth(gaps.T, rcond=1e-4)[:, : features.shape[1] // 2]
    rest = weighted - _means(weighted, words)[words]
    rest -= rest @ revealing @ revealing.T
    count = max(1, min(_COMPONENTS, len(rest) - 1, rest.shape[1] - revealing.shape[1]))
    leading = randomized_svd(rest, count, n_iter=2, random_state=0)[2].T
    return (weights[:, None] * leading).astype(np.float32)


def _means(values: np.ndarray, groups: np.ndarray, count: int = 0) -> np.ndarray:
    sizes = np.bincount(groups, minlength=count)
    shares = (1 / sizes[groups]).astype(np.float32)
    rows = np.arange(len(groups))
    return sparse.csr_array((shares, (groups, rows)), (len(sizes), len(rows))) @ values


def _clearest_split(rest: np.ndarray, rng: np.random.Generator) -> np.ndarray:
    """The best direction that two-means finds from several starts."""
    directions = rest[rng.integers(len(rest), size=_STARTS)].T
    for _ in range(_START_ROUNDS):
        directions = rest.T @ np.sign(rest @ directions)
    best = directions[:, np.argmax(np.sum(directions**2, axis=0))]
    return best / (np.linalg.norm(best) + 1e-12)


@jax.jit
def _refine(
    rest: Float[Array, "n m"], start: Float[Array, " m"], strata: Strata
) -> tuple[Array, Array, Array]:
    """Turns, shifts and softens a threshold until what it tells outweighs what it leaks.

    Returns its direction, its shift, and its worth, which is 1 if the start leaked nothing.
    """

    def unpack(params: Any) -> tuple[Array, Array]:
        direction, shift, softness = params
        sharpness = _SHARPNESS * jnp.exp(-jnp.abs(softness))
        return sharpness * direction / (jnp.std(rest @ direction) + 1e-9), sharpness * shift

    def told_and_leaked(params: Any) -> tuple[Array, Array]:
        direction, shift = unpack(params)
        bit = jax.nn.sigmoid(rest @ direction + shift)
        told = jnp.sum((bit @ rest / len(bit)) ** 2) / (bit.mean() * (1 - bit.mean()) + 1e-6)
        shown, by_chance = chi_squared(jnp.stack([bit, 1 - bit], axis=1), strata)
        return told, shown - by_chance

    first = start, jnp.zeros(()), jnp.full((), 1e-3)
    most = told_and_leaked(first)[0] + 1e-12

    def loss(params: Any) -> Array:
        told, leaked = told_and_leaked(params)
        return _PRICE_OF_ANY * leaked + _PRICE_BEYOND_CHANCE * jax.nn.relu(leaked) - told / most

    best = minimise(loss, first, _STEPS, _RATE)
    return *unpack(best), -loss(best)
