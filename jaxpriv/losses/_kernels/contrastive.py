"""The pairwise sums of the contrastive losses, and their gradient."""

import dataclasses
import functools
import math
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxpriv.losses._kernels.backends import Placement, reduce_pairs
from jaxpriv.losses._kernels.gradients import differentiable_once
from jaxpriv.losses._kernels.tile import (
    Rows,
    Terms,
    Tile,
    Tree,
    both,
    label_words,
    live_flags,
    only,
    power_of_two_near,
    same_label,
)

# From here up, exp(±1 / temperature) times or over n² stays far inside float32's range.
LOWEST_UNSHIFTED_TEMPERATURE = 0.02
# Tiles work in base 2, which is the exponential that accelerators have.
LOG_2 = math.log(2)


@dataclasses.dataclass(frozen=True)
class Contrast:
    """Which sums a loss needs.

    Attributes:
        positives: How an anchor's positives are pooled: the mean of `s`, or `log Σ exp(-s)`.
        positives_repel: Whether they are in the sum over the negatives too.
        one_positive: Whether every anchor is known to have exactly one, so none are counted.
        bfloat16: Whether the embeddings are bfloat16 values, to be multiplied as such.
        shifted: Whether to subtract each row's maximum before `exp`, at the cost of a pass.
    """

    positives: Literal["mean", "logsumexp"]
    positives_repel: bool = False
    one_positive: bool = False
    bfloat16: bool = False
    shifted: bool = False


class Pooled(NamedTuple):
    """Per anchor, `log Σ exp(s)` over its negatives and its pooled positives; -inf if none."""

    negative: Array
    positive: Array


def pool_similarities(
    contrast: Contrast,
    embeddings: Array,
    temperature: Array,
    labels: Array,
    private: Array | None,
    where: Array | None,
    placement: Placement,
) -> Pooled:
    """Pools `s = cos / temperature` over each anchor's negatives and positives."""
    vectors = {
        "label": label_words(labels),
        "private": [] if private is None else label_words(private),
    }
    scaled, rows = directions(embeddings, temperature, vectors, where, contrast.bfloat16)
    return _pool(contrast, placement, scaled, rows)


def directions(
    embeddings: Array, temperature: Array, vectors: Tree, where: Array | None, bfloat16: bool
) -> tuple[Array, Rows]:
    """Rows whose inner products are `s / log 2`: to differentiate, and as tiles multiply them."""
    if where is not None:
        embeddings = jnp.where(where[:, None], embeddings, 0)
    scaled, (embeddings, scale) = _normalised(embeddings, temperature)
    matrix = scaled
    if bfloat16:
        # Rounding the normalised rows would cost three digits, so the tile is scaled instead.
        matrix, vectors = embeddings.astype(jnp.bfloat16), vectors | {"scale": scale}
    return scaled, lax.stop_gradient(Rows({"z": matrix}, vectors, live_flags(where)))


@jax.custom_vjp
def _normalised(embeddings: Array, temperature: Array) -> Tree:
    """The scaled rows, and without gradient their two factors, of which the first is exact."""
    return _normalised_forward(embeddings, temperature)[0]


def _normalised_forward(embeddings: Array, temperature: Array) -> Tree:
    unit = power_of_two_near(jnp.abs(embeddings).max(axis=1))
    rows = embeddings / unit[:, None]
    squares = jnp.sum(rows**2, axis=1)
    scale = lax.rsqrt(jnp.where(squares == 0, 1, squares) * (temperature * LOG_2))
    scaled = rows * scale[:, None]
    # A zero row has no direction to turn, so it gets no gradient.
    return (scaled, (rows, scale)), (scaled, jnp.where(squares == 0, 0, scale), unit, temperature)


def _normalised_backward(residuals: Tree, cotangents: Tree) -> tuple[Array, Array]:
    """Needs only the scaled rows, where JAX's own rule would keep two more copies of them."""
    (scaled, scale, unit, temperature), (gradient, _) = residuals, cotangents
    radial = jnp.sum(gradient * scaled, axis=1, keepdims=True)
    turning = gradient - scaled * (radial * (temperature * LOG_2))
    return turning * scale[:, None] / unit[:, None], jnp.sum(radial) / (-2 * temperature)


_normalised.defvjp(_normalised_forward, _normalised_backward)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _pool(contrast: Contrast, placement: Placement, scaled: Array, rows: Rows) -> Pooled:
    """`scaled` receives the gradient: its rows' inner products are the similarities over log 2."""
    return _pool_forward(contrast, placement, scaled, rows)[0]


def _pool_forward(
    contrast: Contrast, placement: Placement, scaled: Array, rows: Rows
) -> tuple[Pooled, Tree]:
    shift: Tree = {"negative": 0.0, "positive": 0.0}
    if contrast.shifted:
        tile = Tile(functools.partial(_largest_exponents, contrast), total="max")
        largest = reduce_pairs(tile, rows, placement)[0].scalars
        shift = {name: jnp.where(jnp.isfinite(top), top, 0) for name, top in largest.items()}
        rows = rows.with_vectors(shift=shift)

    tile = Tile(functools.partial(_sums, contrast), symmetric=not contrast.shifted)
    totals, kept = reduce_pairs(tile, rows, placement, keep=True)
    sums = totals.scalars
    if contrast.one_positive:
        sums["count"] = (sums["negative"] != 0).astype(scaled.dtype)
    negative = jnp.log(sums["negative"]) + LOG_2 * shift["negative"]
    if contrast.positives == "mean":
        divisors = Pooled(sums["negative"], sums["count"])
        positive = jnp.where(sums["count"] == 0, -jnp.inf, LOG_2 * sums["positive"] / sums["count"])
    else:
        divisors = Pooled(sums["negative"], -sums["positive"])
        positive = jnp.log(sums["positive"]) + LOG_2 * shift["positive"]
    return Pooled(negative, positive), (scaled, rows, divisors, kept)


def _pool_backward(
    contrast: Contrast, placement: Placement, residuals: Tree, cotangent: Pooled
) -> tuple[Array, None]:
    scaled, rows, divisors, kept = residuals
    _, cotangent = differentiable_once((scaled, cotangent))
    cotangents = jax.tree.map(lambda c, d: jnp.where(d == 0, 0, LOG_2 * c / d), cotangent, divisors)
    rows = rows.with_vectors(cotangent=cotangents._asdict())
    tile = Tile(functools.partial(_weights, contrast))
    gradient = reduce_pairs(tile, rows, placement, kept=kept)[0].weighted["z"]
    return gradient / rows.vectors["scale"][:, None] if contrast.bfloat16 else gradient, None


_pool.defvjp(_pool_forward, _pool_backward)


class _Pairs:
    """The similarities of one tile, and what each pair is to its anchor."""

    def __init__(
        self, contrast: Contrast, products: Tree, anchor: Tree, other: Tree, paired: Array | None
    ) -> None:
        self.contrast = contrast
        self.scale = anchor["scale"] * other["scale"] if contrast.bfloat16 else None
        self.similarity = self.scaled(products["z"])
        self.same = same_label(anchor["label"], other["label"])
        self.positive = both(self.same, paired)
        self.negative: Tree = paired
        if not contrast.positives_repel:
            self.negative = both(~self.same, paired)
            self.negative = both(self.negative, same_label(anchor["private"], other["private"]))

    def scaled(self, values: Array) -> Array:
        return values if self.scale is None else values * self.scale

    def by_role(self, values: dict[str, Array]) -> Array:
        """Picks the entry for the sum whose exponential each pair takes."""
        if self.contrast.positives == "mean":
            return values["negative"]
        return jnp.where(self.same, values["positive"], values["negative"])

    def exponential(self, anchor: Tree) -> Array:
        # No pair is in two sums of exponentials, so one `exp` serves both.
        exponent = self.by_role({"negative": self.similarity, "positive": -self.similarity})
        if self.contrast.shifted:
            exponent -= self.by_role(anchor["shift"])
        return jnp.exp2(exponent)


def _largest_exponents(contrast: Contrast, *inputs: Tree) -> Terms:
    pairs = _Pairs(contrast, *inputs)
    largest = {"negative": only(pairs.negative, pairs.similarity, -jnp.inf)}
    if contrast.positives == "logsumexp":
        largest["positive"] = only(pairs.positive, -pairs.similarity, -jnp.inf)
    return Terms(largest, {})


def _sums(contrast: Contrast, products: Tree, anchor: Tree, other: Tree, paired: Tree) -> Terms:
    pairs = _Pairs(contrast, products, anchor, other, paired)
    exponential = pairs.exponential(anchor)
    sums = {"negative": only(pairs.negative, exponential)}
    if contrast.one_positive:
        sums["positive"] = only(pairs.positive, pairs.similarity)
    elif contrast.positives == "mean":
        sums["count"] = only(pairs.positive, jnp.ones_like(exponential))
        sums["positive"] = sums["count"] * pairs.similarity
    else:
        sums["positive"] = only(pairs.positive, exponential)
    return Terms(sums, {})


def _weights(contrast: Contrast, products: Tree, anchor: Tree, other: Tree, paired: Tree) -> Terms:
    """The derivative by each inner product, which counts for both of its rows."""
    pairs = _Pairs(contrast, products, anchor, other, paired)
    mine, theirs = pairs.by_role(anchor["cotangent"]), pairs.by_role(other["cotangent"])
    if contrast.shifted:
        weights = mine * pairs.exponential(anchor) + theirs * pairs.exponential(other)
    else:
        weights = (mine + theirs) * pairs.exponential(anchor)
    if contrast.positives == "mean":
        # The two terms nearly cancel once a class is tight, so they meet before any rounding.
        attraction = anchor["cotangent"]["positive"] + other["cotangent"]["positive"]
        weights = only(pairs.negative, weights) + only(pairs.positive, attraction)
    else:
        weights = only(pairs.negative | pairs.positive, weights)
    return Terms({}, {"z": pairs.scaled(weights)})
