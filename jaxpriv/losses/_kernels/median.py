"""The median distance between rows, for a Gaussian kernel's bandwidth."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxpriv.losses._kernels import close, ring
from jaxpriv.losses._kernels.distances import Distances, Points, byte_vectors
from jaxpriv.losses._kernels.ring import Classes
from jaxpriv.losses._kernels.tile import contract, only

SAMPLE = 1024


def median_distance(distances: Distances, points: Points, classes: Classes) -> Array:
    """In multiples of the points' unit. If most pairs are equal, it is that of the others."""
    sample, live = _sample(points.given, classes.where, classes.axis_name)
    if distances.form == "bytes":
        parts, vectors = byte_vectors(distances, sample)
        products = {name: contract(part, part, (1, 1)) for name, part in parts.items()}
        down = {"norms": {name: norms[:, None] for name, norms in vectors["norms"].items()}}
        squared = distances.squared(products, down, vectors, points.unit.dtype)[0]
    else:
        source = close.Source(sample, (sample - sample[0]) / points.unit, points.unit)
        squared = close.squared_distances(source, source)
    counts = jnp.triu(live[:, None] & live, 1)
    apart = counts & (squared != 0)
    counts = jnp.where(2 * apart.sum() < counts.sum(), apart, counts)
    lower, upper = _middle_values(only(counts, squared, jnp.inf), counts.sum())
    return only(counts.any(), (jnp.sqrt(lower) + jnp.sqrt(upper)) / 2)


def _sample(rows: Array, where: Array | None, axis_name: ring.AxisName) -> tuple[Array, Array]:
    """The same live rows on any number of devices, and which places of the sample they fill."""
    live = jnp.ones(len(rows), bool) if where is None else where
    size = min(SAMPLE, len(rows) * ring.device_count(axis_name))
    ranks, total = jnp.cumsum(live), live.sum()
    if axis_name is not None:
        totals = lax.all_gather(total, axis_name)
        ranks += only(jnp.arange(len(totals)) < lax.axis_index(axis_name), totals, 0).sum()
        total = ring.sum_over(total, axis_name)
    # One row from each stretch, at a fixed random place, so that no period in the order matters.
    edges = jnp.arange(size + 1)
    taken = jnp.maximum(total, size)
    edges = edges * (taken // size) + edges * (taken % size) // size
    wanted = 1 + edges[:-1] + np.random.default_rng(0).integers(2**30, size=size) % jnp.diff(edges)
    at = jnp.minimum(jnp.searchsorted(ranks, wanted), len(rows) - 1)
    is_own = (ranks[at] == wanted) & live[at]
    sample = jnp.where(is_own[:, None], rows[at], jnp.zeros((), rows.dtype))
    return ring.sum_over(sample, axis_name).astype(rows.dtype), wanted <= total


def _middle_values(values: Array, count: Array) -> tuple[Array, Array]:
    """Of the `count` least values, none negative. Bisecting their bits is faster than a sort."""
    info = jnp.finfo(values.dtype)
    integers = jnp.dtype(f"int{info.bits}")

    def try_bit(step: Array, bits: Array) -> Array:
        higher = bits | (jnp.ones((), integers) << jnp.asarray(info.bits - 2 - step, integers))
        below = jnp.sum(~(values >= lax.bitcast_convert_type(higher, values.dtype)), dtype="f4")
        return jnp.where(below <= (count - 1) // 2, higher, bits)

    bits = lax.fori_loop(
        0, info.bits - 1, try_bit, ring.varying_like(jnp.zeros((), integers), values)
    )
    lower = lax.bitcast_convert_type(bits, values.dtype)
    is_tied = jnp.sum(values <= lower) > count // 2
    return lower, jnp.where(is_tied, lower, only(values > lower, values, jnp.inf).min())
