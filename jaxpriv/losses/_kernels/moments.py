"""HSIC's sums for the linear and delta kernels, from moments and counts, with no pairs."""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxpriv.losses._kernels import ring, xla
from jaxpriv.losses._kernels.distances import as_floats, bounds
from jaxpriv.losses._kernels.ring import Classes
from jaxpriv.losses._kernels.tile import Tree, both, contract, only

CHUNK_VALUES = {"cpu": 2**19}  # Of one input, centred while they are in cache.
BAND = 128  # Columns whose products with the earlier ones symmetry saves.


class Linear(NamedTuple):
    """An input of the linear kernel. Its mean is taken off in two parts, to keep its digits."""

    values: Array
    centre: Array
    unit: Array
    rest: Array

    @classmethod
    def of(cls, rows: Array, classes: Classes, dtype: Any) -> "Linear":
        values = as_floats(rows, classes, dtype)
        fixed = lax.stop_gradient(values)
        low, high, unit = bounds(fixed, classes)
        centre = jnp.clip(classes.common_mean(fixed), low, high)
        return cls(values, centre, unit, classes.mean((values - centre) / unit))

    def centred(self, live: Array | None) -> Array:
        centred = (self.values - self.centre) / self.unit - self.rest
        return only(None if live is None else live[:, None], centred)


class Delta(NamedTuple):
    """An input of the delta kernel.

    Attributes:
        groups: The rows of one class and label.
        share: Each row's group as a share of its class.
        collision: The chance that two rows of the class have one label.
    """

    groups: Classes
    share: Array
    collision: Array

    @classmethod
    def of(cls, words: list[Array], classes: Classes, dtype: Any) -> "Delta":
        groups, like = classes.split_by(words), jnp.zeros_like(words[0], dtype)
        share = groups.count(like) / jnp.maximum(classes.count(like), 1)
        return cls(groups, share, classes.sum(only(groups.is_last()[:, None], share**2)))

    @property
    def shift(self) -> Array:
        """The centred matrix is the kernel less this for each of its two rows."""
        return (self.share - self.collision / 2)[:, 0]


def diagonal(side: Linear | Delta, classes: Classes) -> Array:
    """That of the centred matrix."""
    if isinstance(side, Delta):
        return 1 - 2 * side.shift
    return jnp.sum(side.centred(classes.where) ** 2, axis=1)


def product_sums(sides: dict[str, Any], keys: tuple[str, ...], classes: Classes) -> Tree:
    """For each key, such as "xy", values whose sum over a class is that of `(HKH) * (HLH)`."""
    linear = {name: side for name, side in sides.items() if isinstance(side, Linear)}
    sums = {}
    if both_linear := tuple(key for key in keys if set(key) <= linear.keys()):
        centred = {name: side.centred(classes.where) for name, side in linear.items()}
        moments = _second_moments(both_linear, centred, lax.stop_gradient(linear), classes.where)
        ones = jnp.ones_like(next(iter(centred.values()))[:, 0])
        each = ones / jnp.maximum(classes.count(ones)[0], 1)
        for key, moment in moments.items():
            sums[key] = each * jnp.sum(ring.sum_over(moment, classes.axis_name) ** 2)
    for key in keys:
        first, second = sorted((sides[name] for name in key), key=lambda s: isinstance(s, Delta))
        if isinstance(first, Delta):
            sums[key] = _from_counts(first, second, classes)
        elif isinstance(second, Delta):
            rows = first.centred(classes.where)
            sums[key] = jnp.sum(rows * second.groups.sum(rows), axis=1)
    return sums


def _from_counts(a: Delta, b: Delta, classes: Classes) -> Array:
    """`Σ (count - expected count)²` over the table of two labels, from its occupied cells alone."""
    cells, n = a.groups.split_by(b.groups.labels), classes.count(a.share)
    in_cell = cells.is_last()[:, None]
    occupied = only(in_cell, (cells.count(a.share) - n * a.share * b.share) ** 2)

    def missing(squares: Array) -> Array:
        """Their sum over those labels of `b` that never go with this row's label of `a`."""
        everywhere = classes.sum(only(b.groups.is_last()[:, None], squares))
        return jnp.maximum(everywhere - a.groups.sum(only(in_cell, squares)), 0)

    # A majority's square would round the others away.
    empty = sum(missing(only(part, b.share**2)) for part in (b.share > 0.5, b.share <= 0.5))
    return (occupied + only(a.groups.is_last()[:, None], (n * a.share) ** 2 * empty))[:, 0]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0,))
def _second_moments(keys: tuple[str, ...], centred: Tree, sides: Tree, live: Array | None) -> Tree:
    """This device's `centred[a].T @ centred[b]`. Only a gradient needs `centred` in memory."""
    shapes = {name: side.values.shape for name, side in sides.items()}
    rows, width = map(max, zip(*shapes.values(), strict=True))
    height = min(rows, max(512, CHUNK_VALUES.get(jax.default_backend(), 2**26) // width))

    def of_chunk(top: Array) -> Tree:
        start = jnp.minimum(top, rows - height)  # The last chunk overlaps, and masks that part.
        counts = both(start + jnp.arange(height) >= top, xla.rows_at(live, start, height))
        chunks = {
            name: side._replace(values=xla.rows_at(side.values, start, height)).centred(counts)
            for name, side in sides.items()
        }
        return {key: _products(chunks[key[0]], chunks[key[1]]) for key in keys}

    def step(carry: Tree) -> Tree:
        return carry[0] + height, jax.tree.map(jnp.add, carry[1], of_chunk(carry[0]))

    start = jax.tree.map(lambda s: jnp.zeros(s.shape, s.dtype), jax.eval_shape(of_chunk, 0))
    start = ring.varying_like(start, (sides, live))
    _, bands = lax.while_loop(lambda carry: carry[0] < rows, step, (0, start))
    return {
        key: _symmetric(parts) if key[0] == key[1] else parts[0] for key, parts in bands.items()
    }


def _products(left: Array, right: Array) -> list[Array]:
    """`left.T @ right`, or if they are one array, bands of rows that cover its upper triangle."""
    if left is not right:
        return [contract(left, right, (0, 0))]
    tops = range(0, left.shape[1], max(BAND, -(-left.shape[1] // 8)))
    return [contract(left[:, top : top + tops.step], left[:, top:], (0, 0)) for top in tops]


def _symmetric(bands: list[Array]) -> Array:
    width = bands[0].shape[1]
    upper = jnp.concatenate([jnp.pad(b, [(0, 0), (width - b.shape[1], 0)]) for b in bands])
    return jnp.triu(upper) + jnp.triu(upper, 1).T


def _moments_forward(keys: tuple[str, ...], centred: Tree, *rest: Tree) -> Tree:
    return _second_moments(keys, centred, *rest), centred


def _moments_backward(keys: tuple[str, ...], centred: Tree, cotangents: Tree) -> Tree:
    gradients = jax.tree.map(jnp.zeros_like, centred)
    for (a, b), cotangent in cotangents.items():
        if a == b:
            gradients[a] += contract(centred[a], cotangent + cotangent.T, (1, 0))
        else:
            gradients[a] += contract(centred[b], cotangent, (1, 1))
            gradients[b] += contract(centred[a], cotangent, (1, 0))
    return gradients, None, None


_second_moments.defvjp(_moments_forward, _moments_backward)
