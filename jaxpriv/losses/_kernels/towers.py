"""The pairwise sums of the two-tower losses, and their gradients.

This matrix has no symmetry to use. But a panel of whole rows holds each of its rows' sums, so on
one device a single pass gives the loss and both gradients, in as few products as the dense formula.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from numpy.polynomial import Chebyshev, Polynomial

from jaxpriv.losses._kernels import backends, panels
from jaxpriv.losses._kernels.backends import Placement
from jaxpriv.losses._kernels.contrastive import LOG_2
from jaxpriv.losses._kernels.gradients import differentiable_once
from jaxpriv.losses._kernels.tile import (
    NO_EXPONENT,
    Rows,
    Terms,
    Tile,
    Tree,
    both,
    only,
    same_label,
)


@dataclasses.dataclass(frozen=True)
class Towers:
    """Which loss, and how.

    Attributes:
        kind: A softmax over each row, one over each column as well, or a sigmoid for each pair.
        shifted: Whether to subtract maxima before `exp`.
    """

    kind: Literal["rows", "both", "sigmoid"]
    shifted: bool
    placement: Placement


class Inputs(NamedTuple):
    """What gets a gradient. The rows' inner products are the similarities over log 2.

    Attributes:
        keys: The pairs' keys, and then any further ones.
        bias: Each query's copy of it.
    """

    queries: Array
    keys: Array
    bias: Array


# The queries and the keys as tiles take them. A pair is a positive if its "position" is the same,
# and a negative if its "label" differs.
Blocks = tuple[Rows, Rows]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def weighted_total(towers: Towers, inputs: Inputs, blocks: Blocks, weights: Array) -> Array:
    """`weights @ per_row(...)`, whose gradient comes from the same pass."""
    return jnp.sum(weights * _sweep(towers, inputs, blocks, None)[0])


def _total_forward(towers: Towers, inputs: Inputs, blocks: Blocks, weights: Array) -> Tree:
    values, gradients = _sweep(towers, inputs, blocks, weights)
    return jnp.sum(weights * values), gradients


def _total_backward(towers: Towers, gradients: Inputs, cotangent: Array) -> Tree:
    return jax.tree.map(lambda each: cotangent * each, gradients), None, None


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def per_row(towers: Towers, inputs: Inputs, blocks: Blocks) -> Array:
    """Each query's loss."""
    return _sweep(towers, inputs, blocks, None)[0]


def _per_row_forward(towers: Towers, *arguments: Tree) -> Tree:
    inputs, blocks = arguments
    return _sweep(towers, inputs, blocks, None)[0], arguments


def _per_row_backward(towers: Towers, arguments: Tree, cotangent: Array) -> Tree:
    inputs, blocks = arguments
    inputs, cotangent = differentiable_once((inputs, cotangent))
    return _sweep(towers, inputs, blocks, cotangent)[1], None


weighted_total.defvjp(_total_forward, _total_backward)
per_row.defvjp(_per_row_forward, _per_row_backward)


def _sweep(towers: Towers, inputs: Inputs, blocks: Blocks, weights: Array | None) -> Tree:
    """Each query's loss and, with `weights`, the gradient of their weighted sum."""
    queries, keys = blocks
    positives = LOG_2 * jnp.sum(inputs.queries * inputs.keys[: queries.size], axis=1)
    own = positives, inputs.bias, weights
    passes = _sigmoid_pass if towers.kind == "sigmoid" else _softmax_passes
    if towers.kind != "both" and backends.has_whole_rows(towers.placement):
        visit = functools.partial(passes, towers, panels.reduce_panel, keys)
        (values, by_query), by_key = panels.scan(visit, queries, keys, own)
    else:
        reduce = functools.partial(backends.reduce_across, towers.placement)
        (values, by_query), by_key = passes(towers, reduce, keys, queries, own)
    if weights is None:
        return values, None
    by_row, by_bias = by_query
    gradients = (
        slope / rows.vectors["scale"][:, None] if "scale" in rows.vectors else slope
        for slope, rows in zip((by_row, by_key.T), blocks, strict=True)
    )
    return values, Inputs(next(gradients), next(gradients), by_bias)


def _softmax_passes(towers: Towers, reduce: Callable, keys: Rows, queries: Rows, own: Tree) -> Tree:
    """What `_sweep` finds for each of these queries, and the keys' gradient, transposed."""
    positives, bias, weights = own
    total: Literal["logsumexp", "sum"] = "logsumexp" if towers.shifted else "sum"
    tile = Tile(functools.partial(_sums, towers), total=total, one_sided=towers.kind == "rows")
    *totals, kept = reduce(tile, queries, keys, None)
    sums = [terms.scalars["negatives"] for terms in totals if terms.scalars]
    # Apart from the negatives, a positive that outweighs them all cancels nothing.
    margins = [(LOG_2 * s if towers.shifted else jnp.log(s)) - positives for s in sums]
    values = sum(map(jax.nn.softplus, margins)) / len(margins)
    if weights is None:
        return (values, None), None

    slopes = [weights / len(margins) * jax.nn.sigmoid(margin) for margin in margins]
    blocks = [queries.with_vectors(positive=-LOG_2 * sum(slopes)), keys]
    for side, (summed, slope) in enumerate(zip(sums, slopes, strict=True)):
        if towers.shifted:
            blocks[side] = blocks[side].with_vectors(cotangent=LOG_2 * slope, shift=summed)
        else:
            cotangent = slope / only(summed != 0, summed, 1)
            blocks[side] = blocks[side].with_vectors(cotangent=LOG_2 * cotangent)
    by_query, by_key, _ = reduce(Tile(functools.partial(_weights, towers)), *blocks, kept)
    return (values, (by_query.weighted["z"], jnp.zeros_like(bias))), by_key.weighted["z"]


def _sigmoid_pass(towers: Towers, reduce: Callable, keys: Rows, queries: Rows, own: Tree) -> Tree:
    """The same where no pair's weight depends on a sum, so that one pass gives both."""
    positives, bias, weights = own
    margins, queries = -positives - bias, queries.with_vectors(bias=bias)
    if weights is not None:
        slopes = LOG_2 * weights
        queries = queries.with_vectors(cotangent=slopes, positive=-slopes * jax.nn.sigmoid(margins))
    by_query, by_key, _ = reduce(Tile(_sigmoid_terms, one_sided=True), queries, keys, None)
    values = by_query.scalars["negatives"] + jax.nn.softplus(margins)
    if weights is None:
        return (values, None), None
    by_bias = by_query.scalars["bias"] / LOG_2
    return (values, (by_query.weighted["z"], by_bias)), by_key.weighted["z"]


class _Pairs:
    """The similarities of one tile. Either tower may be its anchor."""

    def __init__(self, products: Tree, anchor: Tree, other: Tree, paired: Array | None) -> None:
        self.sides = anchor, other
        self.scale = anchor["scale"] * other["scale"] if "scale" in anchor else None
        self.similarity = products["z"] if self.scale is None else products["z"] * self.scale
        self.positive = both(anchor["position"] == other["position"], paired)
        self.negative = both(~same_label(anchor["label"], other["label"]), paired)

    def exponentials(self, shift: Array | None = None) -> Array:
        exponent = self.similarity if shift is None else self.similarity - shift
        return jnp.exp2(only(self.negative, exponent, NO_EXPONENT))

    def of_query(self, name: str) -> Array:
        return next(side[name] for side in self.sides if name in side)

    def by_product(self, weights: Array) -> Tree:
        """From the derivatives by the similarities, those by the inner products."""
        return {"z": weights if self.scale is None else weights * self.scale}

    def with_positives(self, weights: Array) -> Array:
        return jnp.where(self.positive, self.of_query("positive"), weights)


def _sums(towers: Towers, *inputs: Tree) -> Terms:
    pairs = _Pairs(*inputs)
    if towers.shifted:
        return Terms({"negatives": only(pairs.negative, pairs.similarity, NO_EXPONENT)}, {})
    return Terms({"negatives": pairs.exponentials()}, {})


def _weights(towers: Towers, *inputs: Tree) -> Terms:
    pairs = _Pairs(*inputs)
    sides = [side for side in pairs.sides if "cotangent" in side]
    if towers.shifted:
        first, *rest = (side["cotangent"] * pairs.exponentials(side["shift"]) for side in sides)
        weights = sum(rest, first)
    else:
        first, *rest = (side["cotangent"] for side in sides)
        weights = sum(rest, first) * pairs.exponentials()
    return Terms({}, pairs.by_product(pairs.with_positives(weights)))


def _sigmoid_terms(*inputs: Tree) -> Terms:
    pairs = _Pairs(*inputs)
    logits = LOG_2 * pairs.similarity + pairs.of_query("bias")
    small = jnp.exp(-jnp.abs(logits))
    sums = {"negatives": only(pairs.negative, jnp.maximum(logits, 0) + _log1p(small))}
    if not any("cotangent" in side for side in pairs.sides):
        return Terms(sums, {})
    sigmoids = jnp.where(logits > 0, 1.0, small) / (1 + small)
    weights = pairs.with_positives(only(pairs.negative, pairs.of_query("cotangent") * sigmoids))
    return Terms(sums | {"bias": weights}, pairs.by_product(weights))


def _log1p(x: Array) -> Array:
    """For x in [0, 1]. In float32 a polynomial is as exact, and takes a third as long on a CPU."""
    if x.dtype != jnp.float32:
        return jnp.log1p(x)
    ratio = Chebyshev.interpolate(lambda x: np.log1p(x) / x, 8, (0, 1)).convert(kind=Polynomial)
    return x * functools.reduce(lambda total, term: total * x + term, ratio.coef[::-1].tolist())
