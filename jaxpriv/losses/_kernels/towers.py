"""The pairs between two towers, a panel of whole rows at a time.

This matrix has no symmetry to use. But a panel holds each of its rows' sums, so one pass gives the
loss and both gradients, with no more products than the dense formula takes.
"""

import dataclasses
import functools
from collections.abc import Callable
from typing import Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxpriv.losses._kernels import ring
from jaxpriv.losses._kernels.contrastive import LOG_2
from jaxpriv.losses._kernels.gradients import differentiable_once
from jaxpriv.losses._kernels.tile import (
    Rows,
    Tree,
    append_zero_rows,
    both,
    contract,
    only,
    pad_rows,
    round_up,
    same_label,
)
from jaxpriv.losses._kernels.xla import ROW_MULTIPLE

# Each panel adds to the whole of the keys' gradient, so a low one would mostly move that about.
PANEL_ROWS = {"cpu": 512, "gpu": 4096, "tpu": 2048}
MOST_PANEL_PAIRS = {"cpu": 2**24, "gpu": 2**29, "tpu": 2**28}
KEPT_PAIRS = 2**24  # Of `clip`'s first pass, for its second.


@dataclasses.dataclass(frozen=True)
class Towers:
    """Which loss, and how.

    Attributes:
        kind: A softmax over each row, one over each column as well, or a sigmoid for each pair.
        shifted: Whether to subtract maxima before `exp`.
    """

    kind: Literal["rows", "both", "sigmoid"]
    shifted: bool
    axis_name: ring.AxisName = None


class Inputs(NamedTuple):
    """What gets a gradient. The rows' inner products are the similarities over log 2.

    Attributes:
        queries: This device's.
        keys: All devices', the pairs' before any further ones.
        positives: Each query's similarity with its own key, which the panels leave out.
    """

    queries: Array
    keys: Array
    positives: Array
    bias: Array


# The queries and the keys as panels take them. No negative has its query's "label", unless the
# keys have a vector "further" that says that it has no label at all.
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


class _Panel:
    """The similarities of some queries with all keys, and which pairs are negatives."""

    def __init__(self, rows: Rows, keys: Rows, products: Array | None = None) -> None:
        self.rows, self.keys = rows, keys
        if products is None:
            products = contract(rows.matrices["z"], keys.matrices["z"], (1, 1))
        self.products = self.similarity = products
        down, along = jax.tree.map(lambda vector: vector[:, None], rows.vectors), keys.vectors
        if "scale" in down:
            self.similarity = products * (down["scale"] * along["scale"])
        negative = ~same_label(down["label"], along["label"])
        negative = negative | along["further"] if "further" in along else negative
        negative = both(negative, None if keys.live is None else keys.live != 0)
        self.negative = both(negative, None if rows.live is None else rows.live[:, None] != 0)

    def exponentials(self, axis: int, shifted: bool) -> tuple[Array, Array, Array]:
        """Those of the negatives, their sums along an axis, and the logarithm of the true sums."""
        shift: Tree = 0.0
        if shifted:
            largest = only(self.negative, self.similarity, -jnp.inf).max(axis, keepdims=True)
            shift = jnp.where(jnp.isfinite(largest), largest, 0)
        values = self.over(shift)
        sums = values.sum(axis, keepdims=True)
        return values, sums.squeeze(axis), (jnp.log(sums) + LOG_2 * shift).squeeze(axis)

    def over(self, shift: Array) -> Array:
        return only(self.negative, jnp.exp2(self.similarity - shift))

    def gradients(self, weights: Array, factors: Array) -> tuple[Array, Array]:
        """For slopes of `factors[:, None] * weights`: the queries', and the keys' transposed."""
        queries, keys = self.rows.matrices["z"], self.keys.matrices["z"]
        if "scale" not in self.keys.vectors:
            scaled = (queries * factors[:, None]).T
            return factors[:, None] * contract(weights, keys, (1, 0)), contract(
                scaled, weights, (1, 0)
            )
        own, theirs = self.rows.vectors["scale"][:, None], self.keys.vectors["scale"]
        weights = (weights * (factors[:, None] * own) * theirs).astype(keys.dtype)
        by_key = contract(queries.T, weights, (1, 0)) / theirs
        return contract(weights, keys, (1, 0)) / jnp.where(own == 0, 1, own), by_key


def _sweep(towers: Towers, inputs: Inputs, blocks: Blocks, weights: Array | None) -> Tree:
    """Each query's loss and, with `weights`, the gradient of their weighted sum."""
    (queries, keys), positives = blocks, inputs.positives
    count, height = _layout(queries.size, keys.size)

    def split(rows: Tree) -> Tree:
        return jax.tree.map(lambda a: a.reshape(count, height, *a.shape[1:]), rows)

    def joined(panels: Array) -> Array:
        return panels.reshape(-1, *panels.shape[2:])[: queries.size]

    def gathered(vector: Array) -> Array:
        return ring.gather(vector, towers.axis_name)

    panels, kept, by_column = split(pad_rows(queries, count * height)), None, None
    if towers.kind == "both":
        columns, kept = _column_sums(towers, panels, keys, positives)
        own_columns = ring.own_part(columns, towers.axis_name)
        if weights is not None:
            weights = weights / 2
            slopes = weights * jax.nn.sigmoid(own_columns - positives)
            by_column = jnp.where(jnp.isfinite(columns), columns, 0), gathered(slopes)

    def visit(by_key: Tree, part: Tree) -> Tree:
        rows, products, (own_positives, own_weights) = part
        panel = _Panel(rows, keys, products)
        if towers.kind == "sigmoid":
            pooled, terms, sums = _sigmoids(panel, inputs.bias)
        else:
            terms, sums, pooled = panel.exponentials(1, towers.shifted)
        if own_weights is None:
            return None, (pooled, None, None)
        factors = own_weights
        if towers.kind != "sigmoid":
            factors *= jax.nn.sigmoid(pooled - own_positives) / jnp.where(sums == 0, 1, sums)
        if by_column is not None:
            logarithms, slopes = by_column
            if towers.shifted:
                terms = terms * factors[:, None] + panel.over(logarithms / LOG_2) * slopes
            else:
                terms *= factors[:, None] + slopes * jnp.exp(-logarithms)
            factors = jnp.ones_like(factors)
        by_query, more = panel.gradients(terms, LOG_2 * factors)
        return by_key + more, (pooled, sums, by_query)

    per_query = split(append_zero_rows((positives, weights), count * height - queries.size))
    start = None if weights is None else ring.varying_like(jnp.zeros_like(inputs.keys.T), inputs)
    by_key, found = _scan(visit, start, (panels, kept, per_query), count)
    pooled, sums, by_query = jax.tree.map(joined, found)

    def losses(positives: Array, bias: Array) -> Array:
        if towers.kind == "sigmoid":
            return pooled + jax.nn.softplus(-positives - bias)
        # Apart from the negatives, a positive that outweighs them all cancels nothing.
        values = jax.nn.softplus(pooled - positives)
        return (
            values + jax.nn.softplus(own_columns - positives) if towers.kind == "both" else values
        )

    values, transpose = jax.vjp(losses, positives, inputs.bias)
    values /= 1 + (towers.kind == "both")
    if weights is None:
        return values, None
    by_positive, by_bias = transpose(weights)
    by_bias += jnp.sum(weights * sums) if towers.kind == "sigmoid" else 0
    return values, Inputs(by_query, by_key.T, by_positive, by_bias)


def _sigmoids(panel: _Panel, bias: Array) -> tuple[Array, Array, Array]:
    """Each row's sum of softplus over its negatives, their sigmoids, and the sums of those."""
    logits = LOG_2 * panel.similarity + bias
    small = jnp.exp(-jnp.abs(logits))
    sigmoids = only(panel.negative, jnp.where(logits > 0, 1, small) / (1 + small))
    softplus = only(panel.negative, jnp.maximum(logits, 0) + jnp.log1p(small))
    return softplus.sum(axis=1), sigmoids, sigmoids.sum(axis=1)


def _column_sums(towers: Towers, panels: Rows, keys: Rows, like: Array) -> tuple[Array, Tree]:
    """Each key's `log Σ exp(s)` over all devices' queries, and any products worth keeping."""
    count, height = panels.matrices["z"].shape[:2]

    def visit(total: Array, rows: Rows) -> Tree:
        panel = _Panel(rows, keys)
        total = jnp.logaddexp(total, panel.exponentials(0, towers.shifted)[2])
        return total, panel.products if count * height * keys.size <= KEPT_PAIRS else None

    nothing = ring.varying_like(jnp.full(keys.size, -jnp.inf, like.dtype), like)
    total, kept = _scan(visit, nothing, panels, count)
    if towers.axis_name is not None:
        largest = lax.pmax(total, towers.axis_name)
        largest = jnp.where(jnp.isfinite(largest), largest, 0)
        total = largest + jnp.log(lax.psum(jnp.exp(total - largest), towers.axis_name))
    return ring.varying_like(total, like), kept


def _layout(queries: int, keys: int) -> tuple[int, int]:
    """How many panels, and how high."""
    platform = jax.default_backend()
    most = min(PANEL_ROWS.get(platform, 2048), MOST_PANEL_PAIRS.get(platform, 2**28) // keys)
    count = max(1, round(queries / max(most, 1)))
    height = (
        queries if count == 1 else round_up(-(-queries // count), ROW_MULTIPLE.get(platform, 128))
    )
    return -(-queries // height), height


def _scan(visit: Callable, carry: Tree, parts: Tree, count: int) -> Tree:
    """One panel needs no loop."""
    return lax.scan(visit, carry, parts, unroll=count == 1)
