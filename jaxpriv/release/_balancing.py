"""Fits a code that is alike in all private classes: labels by equalized odds, then residual bits.

The bits tell as much of the features, and as little of the secret, as they can. Each is a noisy
threshold on one direction, so that few people suffice to balance it.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, Int
from scipy import linalg, sparse
from sklearn.utils.extmath import randomized_svd

from jaxpriv._stats.leak import Cells
from jaxpriv._stats.splits import combine
from jaxpriv.release.code import context, label_probabilities

_DOUBTFUL_PEOPLE = 5  # A cell of this many people has half its say.


class Strata(NamedTuple):
    """Groups of rows, within each of which the private classes are to look alike.

    Both numberings are below the number of rows, so that one program serves any grouping.

    Attributes:
        weight: Makes the private classes equally common in each combination of the targets.
        cell: A private class within a stratum.
    """

    weight: Float[Array, " n"]
    stratum: Int[Array, " n"]
    cell: Int[Array, " n"]


def make_strata(cells: Cells, codewords: np.ndarray | None = None) -> Strata:
    """The combinations of the targets, each divided by the ``codewords`` released so far."""
    counts, people = cells.count(), cells.people
    trust = people / (people + _DOUBTFUL_PEOPLE)
    share = counts.sum(axis=1, keepdims=True) / counts.sum() / cells.classes
    weight = (share * trust / np.maximum(counts, 1)).ravel()[cells.cell]
    stratum = (
        combine(cells.combination) if codewords is None else combine(cells.combination, codewords)
    )
    return Strata(*jax.device_put([weight, stratum, combine(stratum, cells.secret)]))


def chi_squared(probabilities: Float[Array, "n k"], strata: Strata) -> tuple[Array, Array]:
    """How far the private classes' shares of k answers differ, and how far sampling makes them.

    For two classes, the answers' leak is at most chance + √χ² / 2.
    """

    def total(values: Array, groups: Array) -> Array:
        return jax.ops.segment_sum(values, groups, len(groups))[groups]

    weight = strata.weight[:, None]
    in_stratum, in_cell = total(weight, strata.stratum), total(weight, strata.cell)
    usual = total(weight * probabilities, strata.stratum) / in_stratum
    gap = total(weight * probabilities, strata.cell) / in_cell - usual
    # The floor keeps an answer that nobody gives from ruling the sum.
    scale = weight / (jax.lax.stop_gradient(usual) + 0.1 / probabilities.shape[1])
    sampling = (weight / in_cell - weight / in_stratum) * (probabilities - usual) ** 2
    return jnp.sum(scale * gap**2), jnp.sum(scale * sampling)


def minimise(loss: Callable[[Any], Array], start: Any, steps: int, rate: float) -> Any:
    """Adam on all rows at once, with a cosine decay."""
    tx = optax.adam(optax.cosine_decay_schedule(rate, steps), b2=0.95)

    def step(_: int, state: tuple[Any, Any]) -> tuple[Any, Any]:
        params, opt_state = state
        updates, opt_state = tx.update(jax.grad(loss)(params), opt_state)
        return optax.apply_updates(params, updates), opt_state

    return jax.lax.fori_loop(0, steps, step, (start, tx.init(start)))[0]


_LABEL_STEPS, _LABEL_RATE = 80, 0.1
_PRIOR_ROWS = 2.0


class Path(NamedTuple):
    """A sequence of fits, each of which starts from the last.

    Attributes:
        penalties: What a unit of χ² costs in accuracy. At 0 the labels are the best predictions.
    """

    first_sharpness: float
    penalties: tuple[float, ...]


TIGHTENING = Path(2.0, (0.0, 0.3, 1.0, 2.0, 4.0, 8.0, 30.0))
# Sharp labels have no gradient where the reader is sure, and those rows may be the ones to blur.
LOOSENING = Path(0.1, (100.0, 30.0, 12.0, 6.0, 3.0, 2.0, 1.5))

# The reader's logits of some rows, their classes of the targets, and their cells.
Rows = tuple[Sequence[np.ndarray], np.ndarray, Cells]


def fit_equalized_odds(path: Path, parts: Sequence[Rows]) -> list[list[np.ndarray]]:
    """A `Code.labelling` for each penalty, which balances each of the ``parts`` by itself.

    The first holds rows that the reader has not seen, and its accuracy alone counts.
    """
    strata = [make_strata(cells) for _, _, cells in parts]
    by_target = []
    for i, truth in enumerate(parts[0][1].T):
        read = [(context(logits, i), logits[i]) for logits, _, _ in parts]
        by_target.append(np.asarray(_fit_target(path, read, truth, strata)))
    return [list(each) for each in zip(*by_target, strict=True)]


@jax.jit
def _fit_target(
    path: Path,
    read: list[tuple[Float[Array, "_ context"], Float[Array, "_ k"]]],
    truth: Int[Array, " n"],
    strata: list[Strata],
) -> Float[Array, "penalties context k+1"]:
    known, logits = read[0]
    start = (
        jnp.zeros((known.shape[1], 1 + logits.shape[1])).at[0, 0].set(jnp.log(path.first_sharpness))
    )

    def fit(last: Array, penalty: Array) -> tuple[Array, Array]:
        def loss(weights: Array) -> Array:
            released = [label_probabilities(weights, *part) for part in read]
            accuracy = jnp.take_along_axis(released[0], truth[:, None], axis=1).mean()
            prior = _PRIOR_ROWS * jnp.sum((weights - start) ** 2) / len(truth)
            # Gaps no larger than sampling makes them are not worth any accuracy.
            gaps = map(chi_squared, released, strata)
            leaked = sum(jax.nn.relu(shown - jax.lax.stop_gradient(luck)) for shown, luck in gaps)
            return penalty * leaked - accuracy + prior

        weights = minimise(loss, last, _LABEL_STEPS, _LABEL_RATE)
        return weights, weights

    return jax.lax.scan(fit, start, jnp.array(path.penalties))[1]


_COMPONENTS = 32
_STARTS, _START_ROUNDS = 32, 12
_BIT_STEPS, _BIT_RATE = 60, 0.05
_SHARPNESS = 8.0  # Log-odds per standard deviation from the threshold.
_ATTEMPTS, _LEAST_WORTH = 4, 0.5
# What a unit of χ² costs, as a share of a bit's worth. Gaps that sampling could have made cost
# less, or the bit would be bent to fit them; were they free, it would drift towards the secret.
_WEIGHT_OF_ANY, _WEIGHT_BEYOND_CHANCE = 30.0, 200.0
_SCALE_RANGE = 3.0
_NOTHING = 1e-4  # A spread that only rounding has left.


def fit_residual_bits(
    features: np.ndarray,
    deviations: np.ndarray,
    codewords: np.ndarray,
    label_words: int,
    cells: Cells,
    bits: int,
    rng: np.random.Generator,
) -> tuple[np.ndarray, np.ndarray]:
    """A code's ``projection`` and ``offsets``. Any first few of the bits are a code too.

    There are fewer than ``bits`` if the features have no more to tell safely.

    Args:
        features: Standardised.
        deviations: Their columns' standard deviations before that.
        codewords: The labels released for these rows, each below ``label_words``.
    """
    basis = _basis(features, importance(deviations), codewords, cells)
    values = features @ basis
    projection = np.zeros((features.shape[1], bits), np.float32)
    offsets = np.zeros((bits, label_words << max(bits - 1, 0)), np.float32)
    allowed = np.eye(values.shape[1], dtype=np.float32)
    for bit in range(bits):
        centres = _means(values, codewords, label_words << bit)
        rest = values - centres[codewords]
        rest /= (size := np.sqrt(np.mean(np.sum(rest**2, axis=1))) + _NOTHING)
        strata = make_strata(cells, codewords)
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
        codewords = 2 * codewords + (rng.logistic(size=len(codewords)) < rest @ direction + shift)
    return projection, offsets


def importance(deviations: np.ndarray) -> np.ndarray:
    """How much each standardised column counts: by its spread, but none can rule the others."""
    return np.clip(deviations / np.median(deviations), 1 / _SCALE_RANGE, _SCALE_RANGE).astype(
        np.float32
    )


def _basis(
    features: np.ndarray, weights: np.ndarray, codewords: np.ndarray, cells: Cells
) -> np.ndarray:
    """The leading directions of what the labels leave, and in which the secrets' means agree."""
    weighted = features * weights
    within = weighted - _means(weighted, cells.combination)[cells.combination]
    gaps = _means(within, cells.secret)
    revealing = linalg.orth(gaps.T, rcond=1e-4)[:, : features.shape[1] // 2]
    rest = weighted - _means(weighted, codewords)[codewords]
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
        return _WEIGHT_OF_ANY * leaked + _WEIGHT_BEYOND_CHANCE * jax.nn.relu(leaked) - told / most

    best = minimise(loss, first, _BIT_STEPS, _BIT_RATE)
    return *unpack(best), -loss(best)
