"""The double-centred inner products behind distance correlation and HSIC, and their gradient.

Both measures compare two n × n matrices, of distances or of Gaussian kernel values. Double
centring needs only their row sums, so one pass gives everything. It also ignores whatever is
added to whole rows and columns, so each tile first loses an estimate of its row and column means:
the raw moments would cancel.
"""

import dataclasses
import functools
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import custom_vjp_primal_tree_values

from jaxpriv.losses._kernels.backends import Placement, reduce_pairs
from jaxpriv.losses._kernels.distances import Distances, Points, prepare_points
from jaxpriv.losses._kernels.gradients import differentiable_once
from jaxpriv.losses._kernels.ring import Classes
from jaxpriv.losses._kernels.tile import (
    Rows,
    Terms,
    Tile,
    Tree,
    both,
    label_words,
    live_flags,
    only,
    same_label,
)

FEWEST_UNBIASED_ROWS = 4
FLAT_EXPONENT = 0.05  # Below this, four terms of the series give exp(-t) - 1 to float32.
LARGEST_RATE = 1e30  # Keeps an absurdly small bandwidth from making 0 · inf.


@dataclasses.dataclass(frozen=True)
class Dependence:
    """Which matrices are compared, and how.

    Attributes:
        kernel: What is made of a squared distance: its root, or `exp(-rate · squared)`.
        inputs: How the distances of `x` and of `y` are computed.
        unbiased: Whether to leave out the diagonals and use U-centring.
        normalized: Whether to divide by the two matrices' own norms.
    """

    kernel: Literal["distance", "gaussian"]
    inputs: tuple[Distances, Distances]
    unbiased: bool
    normalized: bool

    @property
    def products(self) -> tuple[str, ...]:
        return ("xy", "xx", "yy") if self.normalized else ("xy",)


class _Moving(NamedTuple):
    """What an input's matrix is differentiated by."""

    centred: Array | None
    rate: Array | None


def dependence_share(
    dependence: Dependence,
    inputs: dict[str, Array],
    bandwidths: dict[str, Array | None],
    given: Array | None,
    where: Array | None,
    dtype: Any,
    placement: Placement,
) -> Array:
    """This device's part of the dependence between `inputs["x"]` and `inputs["y"]`."""
    classes = Classes(given, where, placement.axis_name)
    matrices: dict[str, Array] = {}
    vectors: Tree = {"class": [] if given is None else label_words(given)}
    moving, diagonals, sizes = {}, {}, {}
    prepared, kept = prepare_points(dependence.inputs, inputs, classes, dtype, placement)
    for name, points in prepared.items():
        own, rate = dict(points.vectors), None
        if dependence.kernel == "gaussian":
            if (sigma := bandwidths[name]) is not None:
                rate = 0.5 * (points.unit / sigma) ** 2
            else:
                rate = 0.5 / jnp.where(points.variance == 0, 1, points.variance)
            rate = own["rate"] = jnp.full_like(points.spread, jnp.minimum(rate, LARGEST_RATE))
            if dependence.normalized and dtype == jnp.float32:
                own["flat"] = (rate * points.typical < FLAT_EXPONENT).astype(dtype)
        own = lax.stop_gradient(own)
        own["shift"], sizes[name] = _estimate_means(dependence, own, points)
        zero = jnp.zeros_like(points.spread)
        diagonals[name] = _kernel(dependence, zero, zero == 0, own).value - 2 * own["shift"]
        matrices |= points.matrices
        vectors[name], moving[name] = own, _Moving(points.centred, rate)

    rows = Rows(matrices, vectors, live_flags(where))
    sums = _row_sums(dependence, placement, moving, rows, kept)
    if not dependence.unbiased:
        diagonals |= {key: diagonals[key[0]] * diagonals[key[1]] for key in dependence.products}
        sums = {key: total + diagonals[key] for key, total in sums.items()}
    values, counts = _class_values(dependence, sums, sizes, classes)
    counted = counts >= (FEWEST_UNBIASED_ROWS if dependence.unbiased else 1)
    counted = jnp.broadcast_to(counted if where is None else counted & where, (rows.size,))
    total = classes.as_one().sum(counted[:, None].astype(dtype)).reshape(())
    return jnp.sum(jnp.where(counted, values, 0)) / jnp.maximum(total, 1)


def _estimate_means(dependence: Dependence, own: Tree, points: Points) -> tuple[Array, Array]:
    """Shifts `u` with `matrix_ij ≈ u_i + u_j`, and the size of each row's entries.

    Row i's mean squared distance to the bulk of its class is its own spread plus the bulk's.
    """
    row, typical = (
        _kernel(dependence, squared, squared == 0, own).value
        for squared in (points.spread + points.typical, 2 * points.typical)
    )
    return row - typical / 2, row


def _class_values(
    dependence: Dependence, sums: dict[str, Array], sizes: dict[str, Array], classes: Classes
) -> tuple[Array, Array]:
    """For each row, the measure within its class and the number of rows there."""
    columns = {**sums, "count": jnp.ones_like(sums["x"])}
    columns |= {f"rows {key}": sums[key[0]] * sums[key[1]] for key in dependence.products}
    columns |= {f"size {name}": size**2 for name, size in sizes.items()}
    totals = dict(zip(columns, classes.sum(jnp.stack(list(columns.values()), 1)).T, strict=True))
    n = jnp.maximum(totals["count"], FEWEST_UNBIASED_ROWS if dependence.unbiased else 1)
    per_row, per_total, pairs = (
        (n - 2, (n - 1) * (n - 2), n * (n - 3)) if dependence.unbiased else (n, n * n, n * n)
    )
    covariances = {
        key: (
            totals[key]
            - 2 * totals[f"rows {key}"] / per_row
            + totals[key[0]] / per_total * totals[key[1]]
        )
        / pairs
        for key in dependence.products
    }
    if not dependence.normalized:
        return covariances["xy"], totals["count"]

    def is_rounding(name: str) -> Array:
        eps = jnp.finfo(n.dtype).eps
        noise = 16 * eps * totals[2 * name] / pairs + (4 * eps) ** 2 * totals[f"size {name}"] / n
        return covariances[2 * name] <= noise

    constant = is_rounding("x") | is_rounding("y")
    x, y = (lax.rsqrt(jnp.where(constant, 1, covariances[key])) for key in ("xx", "yy"))
    return jnp.where(constant, 0, covariances["xy"] * x * y), totals["count"]


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _row_sums(
    dependence: Dependence, placement: Placement, moving: dict[str, _Moving], rows: Rows, kept: Tree
) -> dict[str, Array]:
    """Sums of both shifted matrices and of their products, off the diagonal, within classes."""
    return reduce_pairs(_sums_tile(dependence), rows, placement, kept=kept)[0].scalars


def _sums_tile(dependence: Dependence) -> Tile:
    return Tile(functools.partial(_sums, dependence), pooled=frozenset(dependence.products))


def _row_sums_forward(
    dependence: Dependence, placement: Placement, moving: Tree, rows: Tree, kept: Tree
) -> tuple[dict[str, Array], Tree]:
    # Images need no gradient, and theirs would cost more than all the rest.
    wanted = jax.tree.map(lambda leaf: leaf.value if leaf.perturbed else None, moving)
    rows, kept = custom_vjp_primal_tree_values((rows, kept))
    totals, kept = reduce_pairs(_sums_tile(dependence), rows, placement, keep=True, kept=kept)
    return totals.scalars, (wanted, rows, kept)


def _row_sums_backward(
    dependence: Dependence, placement: Placement, residuals: Tree, cotangent: Tree
) -> tuple[dict[str, _Moving], None, None]:
    wanted, rows, kept = residuals
    wanted, cotangent = differentiable_once((wanted, cotangent))
    rows = rows.with_vectors(cotangent=cotangent)
    moves = [d for d in dependence.inputs if wanted[d.name].centred is not None]
    tile = Tile(
        functools.partial(_slopes, dependence, jax.tree.map(lambda _: True, wanted)),
        symmetric=all(distances.form != "coordinates" for distances in moves),
        pooled=frozenset({"rate x", "rate y"}),
    )
    totals = reduce_pairs(tile, rows, placement, kept=kept)[0]
    gradients = {}
    for distances in dependence.inputs:
        name, (centred, rate) = distances.name, wanted[distances.name]
        by_rows, by_rate = None, totals.scalars.get(f"rate {name}")
        if centred is not None:
            by_rows = distances.gradient(totals, centred)
            if rate is not None:
                # Stretching the rows does what raising the rate does, which saves a sum.
                by_rate = jnp.sum(by_rows * centred, axis=1) / jnp.where(rate == 0, 1, 2 * rate)
        gradients[name] = _Moving(by_rows, by_rate)
    return gradients, None, None


_row_sums.defvjp(_row_sums_forward, _row_sums_backward, symbolic_zeros=True)


class _Entries(NamedTuple):
    """A kernel's values, and their derivatives by half the squared distance and by the rate."""

    value: Array
    slope: Array
    rate_slope: Array | None


def _kernel(dependence: Dependence, squared: Array, tied: Array | None, own: Tree) -> _Entries:
    if dependence.kernel == "distance":
        inverse = lax.rsqrt(squared)
        if tied is not None:
            inverse = jnp.where(tied, 0, inverse)  # The subgradient 0 for equal rows.
        return _Entries(squared * inverse, inverse, None)
    if tied is not None:
        squared = jnp.where(tied, 0, squared)
    t = own["rate"] * squared
    value = exponential = jnp.exp(-t)
    if "flat" in own:
        # Where a class is far narrower than the bandwidth its values would round to 1, so 1 is
        # taken off them all, which centring does not notice.
        series = t * (t * (t * (t * (1 / 24) - 1 / 6) + 0.5) - 1)
        value = jnp.where(t < FLAT_EXPONENT * own["flat"], series, value - own["flat"])
    return _Entries(value, -2 * own["rate"] * exponential, -squared * exponential)


def _tile(dependence: Dependence, products: Tree, anchor: Tree, other: Tree) -> dict[str, _Entries]:
    entries = {}
    for distances in dependence.inputs:
        mine, theirs = anchor[distances.name], other[distances.name]
        squared, tied = distances.squared(products, mine, theirs, mine["shift"].dtype)
        raw = _kernel(dependence, squared, tied, mine)
        entries[distances.name] = raw._replace(value=raw.value - mine["shift"] - theirs["shift"])
    return entries


def _sums(dependence: Dependence, products: Tree, anchor: Tree, other: Tree, paired: Tree) -> Terms:
    paired = both(paired, same_label(anchor["class"], other["class"]))
    entries = _tile(dependence, products, anchor, other)
    sums = {name: only(paired, entry.value) for name, entry in entries.items()}
    return Terms(sums | {key: sums[key[0]] * sums[key[1]] for key in dependence.products}, {})


def _slopes(
    dependence: Dependence, wanted: Tree, products: Tree, anchor: Tree, other: Tree, paired: Tree
) -> Terms:
    paired = both(paired, same_label(anchor["class"], other["class"]))
    entries = _tile(dependence, products, anchor, other)
    cotangents = anchor["cotangent"]
    terms = Terms({}, {})
    for distances, opposite in zip(dependence.inputs, "yx", strict=True):
        name, entry = distances.name, entries[distances.name]
        # An entry counts for both of its rows. They share a class, and so a pull on the products.
        weight = (
            cotangents[name]
            + other["cotangent"][name]
            + 2 * cotangents["xy"] * entries[opposite].value
        )
        if dependence.normalized:
            weight += 4 * cotangents[2 * name] * entry.value
        if wanted[name].centred:
            slopes = only(paired, weight * entry.slope)
            scalars, weighted = distances.gradient_terms(slopes, anchor[name], other[name])
            terms.scalars.update(scalars)
            terms.weighted.update(weighted)
        elif wanted[name].rate:
            terms.scalars[f"rate {name}"] = only(paired, 0.5 * weight * entry.rate_slope)
    return terms
