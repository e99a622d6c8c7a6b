"""One tile of the two matrices that a dependence measure compares, and its derivatives."""

from typing import NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxpriv.losses._kernels.estimators import Dependence, Input
from jaxpriv.losses._kernels.tile import Terms, Tree, both, only, same_label

FLAT_EXPONENT = 0.05  # Below this, four terms of the series give exp(-t) - 1 to float32.
SMOOTH_EXPONENT = 4  # Up to this rate times two rows' norms, no rounding of their distance shows.


class Entries(NamedTuple):
    """A kernel's values, and their derivatives by half the squared distance and by the rate.

    Attributes:
        unresolved: Where rounding may have spoilt them.
    """

    value: Array
    slope: Array | None = None
    rate_slope: Array | None = None
    unresolved: Array | None = None


def of_distances(each: Input, squared: Array, tied: Array, own: Tree) -> Entries:
    if each.kernel == "distance":
        inverse = jnp.where(tied, 0, lax.rsqrt(squared))  # The subgradient 0 for equal rows.
        return Entries(squared * inverse, inverse)
    squared = jnp.where(tied, 0, squared)
    t = own["rate"] * squared
    value = exponential = jnp.exp(-t)
    if "flat" in own:
        # Where a class is far narrower than the bandwidth its values would round to 1, so 1 is
        # taken off them all, which centring does not notice.
        series = t * (t * (t * (t * (1 / 24) - 1 / 6) + 0.5) - 1)
        value = jnp.where(t < FLAT_EXPONENT * own["flat"], series, value - own["flat"])
    return Entries(value, -2 * own["rate"] * exponential, -squared * exponential)


def _entries(each: Input, resolved: bool, products: Tree, anchor: Tree, other: Tree) -> Entries:
    """One tile of an input's shifted matrix. With `resolved`, `close` has walked to it."""
    mine, theirs = anchor[each.name], other[each.name]
    dtype = mine["shift"].dtype
    if each.kernel == "linear":
        raw = Entries(products[each.name])
    elif each.kernel == "delta":
        raw = Entries(
            only(same_label(mine["label"], theirs["label"]), jnp.ones_like(mine["shift"]))
        )
    elif resolved and each.distances.rounds:
        raw = of_distances(each, products[each.name], products[each.name] == 0, mine)
    else:
        squared, tied, unresolved = each.distances.squared(products, mine, theirs, dtype)
        if each.kernel == "gaussian" and unresolved is not None:
            unresolved &= mine["rate"] * mine["norms"] > SMOOTH_EXPONENT / 2
        raw = of_distances(each, squared, tied, mine)._replace(unresolved=unresolved)
    first, second = mine["shift"], theirs["shift"]
    if resolved:
        is_larger = jnp.abs(first) > jnp.abs(second)
        first, second = jnp.where(is_larger, first, second), jnp.where(is_larger, second, first)
    return raw._replace(value=raw.value - first - second)


def sum_terms(dependence: Dependence, resolved: bool, *inputs: Tree) -> Terms:
    """An unresolved pair makes its rows' sums NaN, which costs less than a sum of its own."""
    products, anchor, other, paired = inputs
    paired, sums = both(paired, same_label(anchor["class"], other["class"])), {}
    for each in dependence.inputs:
        value, _, _, unresolved = _entries(each, resolved, products, anchor, other)
        value = value if unresolved is None else jnp.where(unresolved, jnp.nan, value)
        sums[each.name] = only(paired, value)
    return Terms(dependence.with_products(sums), {})


def slope_terms(dependence: Dependence, resolved: bool, wanted: Tree, *inputs: Tree) -> Terms:
    products, anchor, other, paired = inputs
    paired = both(paired, same_label(anchor["class"], other["class"]))
    entries = {e.name: _entries(e, resolved, products, anchor, other) for e in dependence.inputs}
    cotangents = anchor["cotangent"]
    terms = Terms({}, {})
    for each, opposite in zip(dependence.inputs, "yx", strict=True):
        name, entry = each.name, entries[each.name]
        # An entry counts for both of its rows. They share a class, and so a pull on the products.
        weight = (
            cotangents[name]
            + other["cotangent"][name]
            + 2 * cotangents["xy"] * entries[opposite].value
        )
        if dependence.normalized:
            weight += 4 * cotangents[2 * name] * entry.value
        if wanted[name].centred:
            slopes = only(paired, weight if entry.slope is None else weight * entry.slope)
            if each.kernel == "linear" or (resolved and each.distances.rounds):
                terms.weighted[name] = slopes
            else:
                scalars, weighted = each.distances.gradient_terms(slopes, anchor[name], other[name])
                terms.scalars.update(scalars)
                terms.weighted.update(weighted)
        # Under a narrow kernel the sum that stands in for this one would cancel.
        if wanted[name].rate and not (wanted[name].centred and each.bandwidth == "variance"):
            terms.scalars[f"rate {name}"] = only(paired, 0.5 * weight * entry.rate_slope)
    return terms
