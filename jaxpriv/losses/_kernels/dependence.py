"""The double-centred inner products behind distance correlation and HSIC, and their gradient.

Both measures compare two n × n matrices, of distances or of kernel values. Double centring needs
only their row sums, so one pass gives everything. It also ignores whatever is added to whole rows
and columns, so each tile first loses an estimate of its row and column means: the raw moments
would cancel. A batch with close rows, or whose moments cancel all the same, takes further passes.
"""

import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.custom_derivatives import custom_vjp_primal_tree_values

from jaxpriv.losses._kernels import close, moments, ring
from jaxpriv.losses._kernels.backends import Placement, reduce_pairs
from jaxpriv.losses._kernels.distances import Points, byte_vectors, prepare_points
from jaxpriv.losses._kernels.entries import FLAT_EXPONENT, of_distances, slope_terms, sum_terms
from jaxpriv.losses._kernels.estimators import Dependence, Input, estimate, share_of_mean
from jaxpriv.losses._kernels.gradients import differentiable_once
from jaxpriv.losses._kernels.median import median_distance
from jaxpriv.losses._kernels.ring import Classes
from jaxpriv.losses._kernels.tile import (
    Rows,
    Terms,
    Tile,
    Tree,
    label_words,
    live_flags,
)

LARGEST_RATE = 1e30  # Keeps an absurdly small bandwidth from making 0 · inf.
MOST_CANCELLATION = 256  # Leaves a difference five digits in float32.
MOST_FURTHER_PASSES = 3


def dependence_share(
    dependence: Dependence, batch: Tree, bandwidths: Tree, dtype: Any, placement: Placement
) -> Array:
    """This device's part of the dependence between `batch["x"]` and `batch["y"]`."""
    given = [] if batch["given"] is None else label_words(batch["given"])
    classes = Classes(given, batch["where"], placement.axis_name)
    by_pairs = functools.partial(
        _by_pairs, dependence, batch, bandwidths, classes, dtype, placement
    )
    if not _needs_no_pairs(dependence, classes, len(batch["x"])):
        return by_pairs()

    sides = {
        each.name: _delta(batch[each.name], classes, dtype)
        if each.kernel == "delta"
        else moments.Linear.of(batch[each.name], classes, dtype)
        for each in dependence.inputs
    }
    sums = moments.product_sums(sides, dependence.products, classes)
    sums |= dict.fromkeys("xy", jnp.zeros_like(sums["xy"]))
    diagonals = {name: moments.diagonal(side, classes) for name, side in sides.items()}
    if dependence.unbiased:
        sums = jax.tree.map(jnp.subtract, sums, dependence.with_products(diagonals))
    linear = {name: side for name, side in sides.items() if isinstance(side, moments.Linear)}
    share = share_of_mean(dependence, sums, dict.fromkeys("xy", jnp.zeros((), dtype)), classes)
    share = _in_units(dependence, share, [side.unit for side in linear.values()])
    if not (dependence.unbiased and linear):
        return share

    def is_mostly_diagonal(name: str) -> Array:
        """Whether an outlier's own entry is so large that taking it off leaves only rounding."""
        own = lax.stop_gradient(diagonals[name])[:, None]
        rest = (classes.sum(own) - classes.max(own)) ** 2 / linear[name].values.shape[1]
        return classes.live(classes.sum(own**2) > MOST_CANCELLATION * rest, False).any()

    cancels = jnp.stack([is_mostly_diagonal(name) for name in linear])
    return lax.cond(ring.anywhere(cancels, placement.axis_name), by_pairs, lambda: share)


def _needs_no_pairs(dependence: Dependence, classes: Classes, rows: int) -> bool:
    """Second moments take a matrix for each class, and for wide rows more work than the pairs."""
    if any(each.has_distances for each in dependence.inputs):
        return False
    widths = {e.name: e.distances.width for e in dependence.inputs if e.kernel == "linear"}
    if not any(set(key) <= widths.keys() for key in dependence.products):
        return True
    return not classes.labels and max(widths.values()) <= rows * ring.device_count(
        classes.axis_name
    )


def _delta(labels: Array, classes: Classes, dtype: Any) -> moments.Delta:
    return moments.Delta.of([w for column in labels.T for w in label_words(column)], classes, dtype)


def _in_units(dependence: Dependence, share: Array, linear_units: list[Array]) -> Array:
    for unit in [] if dependence.normalized else linear_units:
        share = share * unit * unit
    return share


class _Moving(NamedTuple):
    """What an input's matrix is differentiated by."""

    centred: Array | None
    rate: Array | None


def _by_pairs(
    dependence: Dependence,
    batch: Tree,
    bandwidths: Tree,
    classes: Classes,
    dtype: Any,
    placement: Placement,
) -> Array:
    classes = Classes(classes.labels, classes.where, classes.axis_name)  # Its own, in a `cond`.
    numeric = [each.distances for each in dependence.inputs if each.kernel != "delta"]
    prepared, kept = prepare_points(numeric, batch, classes, dtype, placement)
    matrices: dict[str, Array] = {}
    vectors: Tree = {"class": classes.labels}
    moving, diagonals, sizes, sources, units = {}, {}, {}, {}, []
    for each in dependence.inputs:
        name, rate = each.name, None
        if each.kernel == "delta":
            delta = _delta(batch[name], classes, dtype)
            vectors[name] = {"label": delta.groups.labels, "shift": delta.shift}
            moving[name], diagonals[name] = _Moving(None, None), jnp.ones_like(delta.shift)
            sizes[name] = jnp.zeros_like(delta.shift)
            continue
        points = prepared[name]
        own, zero = dict(points.vectors), jnp.zeros_like(points.spread)
        if each.kernel == "linear":
            assert points.centred is not None
            own, sizes[name] = {"shift": zero}, zero
            diagonals[name] = jnp.sum(points.centred**2, axis=1)
            units.append(points.unit)
        else:
            if each.kernel == "gaussian":
                rate = own["rate"] = zero + _rate(each, points, bandwidths[name], classes)
                if dependence.normalized and dtype == jnp.float32:
                    own["flat"] = (rate * points.typical < FLAT_EXPONENT).astype(dtype)
            own = lax.stop_gradient(own)
            # Row i's mean squared distance to the bulk of its class is its spread plus the bulk's.
            row, sizes[name], diagonals[name] = (
                of_distances(each, squared, squared == 0, own).value
                for squared in (points.spread + points.typical, 2 * points.typical, zero)
            )
            own["shift"] = row - sizes[name] / 2
            if each.distances.form != "coordinates":
                sources[name] = points.given, points.unit
        matrices |= points.matrices
        vectors[name], moving[name] = own, _Moving(points.centred, rate)

    rows = Rows(matrices, vectors, live_flags(classes.where))
    sums, shifts = _row_sums(dependence, placement, moving, rows, sources, kept)
    if not dependence.unbiased:
        diagonals = {name: entries - 2 * shifts[name] for name, entries in diagonals.items()}
        sums = jax.tree.map(jnp.add, sums, dependence.with_products(diagonals))
    return _in_units(dependence, share_of_mean(dependence, sums, sizes, classes), units)


def _rate(each: Input, points: Points, sigma: Array | None, classes: Classes) -> Array:
    if sigma is not None:
        return jnp.minimum(0.5 * (points.unit / sigma) ** 2, LARGEST_RATE)
    squared = points.variance
    if each.bandwidth == "median":
        squared = median_distance(each.distances, points, classes) ** 2
    return jnp.minimum(0.5 / jnp.where(squared == 0, 1, squared), LARGEST_RATE)


@functools.partial(jax.custom_vjp, nondiff_argnums=(0, 1))
def _row_sums(
    dependence: Dependence,
    placement: Placement,
    moving: Tree,
    rows: Rows,
    sources: Tree,
    kept: Tree,
) -> Tree:
    """Sums of both shifted matrices and of their products, off the diagonal, within classes.

    Also returns the shifts that were used in the end.
    """
    return _settled_sums(dependence, placement, rows, sources, kept, keep=False)[0]


def _settled_sums(
    dependence: Dependence, placement: Placement, rows: Rows, sources: Tree, kept: Tree, keep: bool
) -> Tree:
    """The result of `_row_sums`, whether it took further passes, and the products kept."""
    tile = Tile(
        functools.partial(sum_terms, dependence, False), pooled=frozenset(dependence.products)
    )
    (sums, _), kept = reduce_pairs(tile, rows, placement, keep=keep, kept=kept)
    shifts = {name: rows.vectors[name]["shift"] for name in "xy"}
    may_cancel = dependence.unbiased and dependence.normalized
    if not (may_cancel or any(e.has_distances and e.distances.rounds for e in dependence.inputs)):
        return (sums, shifts), None, kept

    def classes() -> Classes:
        live = None if rows.live is None else rows.live != 0
        return Classes(rows.vectors["class"], live, placement.axis_name)

    def is_unsettled(sums: Tree, shifts: Tree, is_first: bool) -> Array:
        doubtful = jnp.isnan(sums["x"] + sums["y"]) & is_first
        if may_cancel:
            found = estimate(dependence, sums, classes())
            for name in "xy":
                # An outlier's shift rounds the other row's away, unless it is taken off first.
                rounding = (jnp.finfo(shifts[name].dtype).eps * shifts[name]) ** 2 / found.rows
                lost = found.moments[2 * name] / MOST_CANCELLATION + 1e5 * rounding * is_first
                doubtful |= found.counted & (lost > found.covariances[2 * name])
        return ring.anywhere(doubtful, placement.axis_name)

    def once_more(state: Tree) -> Tree:
        _, passes, sums, shifts = state
        if may_cancel:
            shifts = {name: shifts[name] + _row_effects(sums[name], classes()) for name in "xy"}
        tile = Tile(functools.partial(sum_terms, dependence, True))
        sums = _resolved_pass(dependence, tile, _shifted(rows, shifts), sources, placement).scalars
        goes_on = is_unsettled(sums, shifts, False) & (passes + 1 < MOST_FURTHER_PASSES)
        return goes_on, passes + 1, sums, shifts

    # Under `vmap` a loop runs only if some batch needs it, where a `cond` always runs both ways.
    unsettled = is_unsettled(sums, shifts, True)
    start = unsettled, jnp.zeros_like(unsettled, int), sums, ring.varying_like(shifts, sums)
    return lax.while_loop(lambda state: state[0], once_more, start)[2:], unsettled, kept


def _resolved_pass(
    dependence: Dependence, tile: Tile, rows: Rows, sources: Tree, placement: Placement
) -> Terms:
    matrices, sources = dict(rows.matrices), dict(sources)
    for each in dependence.inputs:
        if each.has_distances and each.distances.form == "bytes":
            # Made again, so that a batch without close rows pays for no copy of its images.
            matrices |= byte_vectors(each.distances, sources.pop(each.name)[0])[0]
    return close.reduce_pairs(tile, rows._replace(matrices=matrices), sources, placement.axis_name)


def _row_effects(sums: Array, classes: Classes) -> Array:
    """What U-centring takes off each row and column, given the rows' sums. 0 where unknown."""
    n = jnp.maximum(classes.count(sums), 3)
    effects = ((sums[:, None] - classes.sum(sums[:, None]) / (2 * n - 2)) / (n - 2))[:, 0]
    return jnp.where(jnp.isfinite(effects), effects, 0)


def _shifted(rows: Rows, shifts: Tree) -> Rows:
    return rows.with_vectors(**{n: rows.vectors[n] | {"shift": s} for n, s in shifts.items()})


def _row_sums_forward(
    dependence: Dependence, placement: Placement, moving: Tree, *rest: Tree
) -> Tree:
    # Images need no gradient, and theirs would cost more than all the rest.
    wanted = jax.tree.map(lambda leaf: leaf.value if leaf.perturbed else None, moving)
    rows, sources, kept = custom_vjp_primal_tree_values(rest)
    result, unsettled, kept = _settled_sums(dependence, placement, rows, sources, kept, keep=True)
    return result, (wanted, _shifted(rows, result[1]), sources, unsettled, kept)


def _row_sums_backward(
    dependence: Dependence, placement: Placement, residuals: Tree, cotangents: Tree
) -> tuple[dict[str, _Moving], None, None, None]:
    wanted, rows, sources, unsettled, kept = residuals
    wanted, cotangent = differentiable_once((wanted, cotangents[0]))
    rows = rows.with_vectors(cotangent=cotangent)
    is_wanted = jax.tree.map(lambda _: True, wanted)
    moves = [each.distances for each in dependence.inputs if is_wanted[each.name].centred]
    tile = Tile(
        functools.partial(slope_terms, dependence, False, is_wanted),
        symmetric=all(distances.form != "coordinates" for distances in moves),
        pooled=frozenset({"rate x", "rate y"}),
    )

    def gradients(totals: Terms, resolved: bool) -> dict[str, _Moving]:
        return {e.name: _gradient(e, totals, wanted[e.name], resolved) for e in dependence.inputs}

    def once_more(state: Tree) -> Tree:
        tile = Tile(functools.partial(slope_terms, dependence, True, is_wanted))
        totals = _resolved_pass(dependence, tile, rows, sources, placement)
        return jnp.zeros_like(state[0]), gradients(totals, True)

    found = gradients(reduce_pairs(tile, rows, placement, kept=kept)[0], False)
    if unsettled is not None:
        _, found = lax.while_loop(lambda state: state[0], once_more, (unsettled, found))
    return found, None, None, None


_row_sums.defvjp(_row_sums_forward, _row_sums_backward, symbolic_zeros=True)


def _gradient(each: Input, totals: Terms, wanted: _Moving, resolved: bool) -> _Moving:
    by_rows, by_rate = None, totals.scalars.get(f"rate {each.name}")
    if wanted.centred is not None:
        if each.kernel == "linear" or (resolved and each.distances.rounds):
            by_rows = totals.weighted[each.name]
        else:
            by_rows = each.distances.gradient(totals, wanted.centred)
        if wanted.rate is not None and by_rate is None:
            # Stretching the rows does what raising the rate does, which saves a sum.
            stretch = jnp.sum(by_rows * wanted.centred, axis=1)
            by_rate = stretch / jnp.where(wanted.rate == 0, 1, 2 * wanted.rate)
    return _Moving(by_rows, by_rate)
