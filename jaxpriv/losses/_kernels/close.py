"""Resolves the distances of close rows, which `|a|² + |b|² - 2ab` loses in its rounding.

The formula does tell which pairs those are. Each row of such a pair is then centred again, on a
row close to it, and one more product resolves all of a tile's clusters at once. That repeats for
clusters within clusters. It runs in plain XLA, and only for batches that need it.
"""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxpriv.losses._kernels import ring, xla
from jaxpriv.losses._kernels.tile import Rows, Terms, Tile, Tree, contract, pad_rows, round_up

# Below this share of the two squared norms, a squared distance has under four digits in float32.
CLOSE = 2**-10


def is_close(squared: Array, norms: Array, width: int) -> Array:
    return squared < CLOSE * max(1, width / 128) ** 0.25 * norms


class Source(NamedTuple):
    """Rows as they were given, and the same less a centre, over `unit`, and so rounded."""

    given: Array
    centred: Array
    unit: Array


def squared_distances(rows: Source, columns: Source) -> Array:
    def visit(found: Array, a: Array, b: Array, norms: Array, candidates: Array) -> Tree:
        found = jnp.where(candidates, norms - 2 * contract(a, b, (1, 1)), found)
        return found, is_close(found, norms, a.shape[1])

    start = jnp.zeros_like(rows.centred, shape=(len(rows.centred), len(columns.centred)))
    return _in_rounds(visit, start, rows, columns)


def weighted_differences(weights: Array, squared: Array, rows: Source, columns: Source) -> Array:
    """`Σ_j weights_ij (rows_i - columns_j)`, in multiples of the unit."""

    def visit(total: Array, a: Array, b: Array, norms: Array, candidates: Array) -> Tree:
        close = is_close(squared, norms, a.shape[1])
        taken = jnp.where(candidates & ~close, weights, 0)
        return total + (taken.sum(axis=1, keepdims=True) * a - contract(taken, b, (1, 0))), close

    return _in_rounds(visit, jnp.zeros_like(rows.centred), rows, columns)


def _in_rounds(visit: Callable, result: Array, rows: Source, columns: Source) -> Array:
    """Runs `visit(result, a, b, norms, candidates) -> (result, close)` until no pair is left.

    The candidates are the open pairs whose rows `a` and `b` share a centre. The first open column
    becomes the centre of all its rows, so that each round settles at least that column.
    """
    none = len(columns.centred)
    index = jnp.arange(none, dtype=jnp.float32)

    def centred_on(centre: Array, source: Source) -> Array:
        centres = columns.given[jnp.minimum(centre, none - 1).astype(jnp.int32)]
        return (source.given - centres) / source.unit

    def take_round(state: Tree) -> Tree:
        result, is_open, (a, row_centres), (b, column_centres) = state
        candidates = is_open & (row_centres[:, None] == column_centres)
        norms = jnp.sum(a * a, axis=1)[:, None] + jnp.sum(b * b, axis=1)
        result, close = visit(result, a, b, norms, candidates)
        is_open &= close | ~candidates
        row_centres = jnp.where(is_open, index, none).min(axis=1)
        column_centres = jnp.where(is_open, row_centres[:, None], none).min(axis=0)
        again = zip((row_centres, column_centres), (rows, columns), strict=True)
        return result, is_open, *((centred_on(centre, side), centre) for centre, side in again)

    sides = ((side.centred, jnp.zeros(len(side.centred), jnp.float32)) for side in (rows, columns))
    start = result, jnp.ones((len(rows.centred), none), bool), *sides
    start = ring.varying_like(start, (result, rows, columns))
    return lax.while_loop(lambda state: state[2][1].min() < none, take_round, start)[0]


def reduce_pairs(tile: Tile, rows: Rows, given: dict[str, Tree], axis_name: ring.AxisName) -> Terms:
    """Totals `tile` as `backends.reduce_pairs` does, with no rounding in some of the distances.

    `given` has `(Source.given, Source.unit)` for those matrices. For them the tile sees squared
    distances in place of inner products, and its weights are totalled by `weighted_differences`.
    """
    platform = jax.default_backend()
    count = -(-rows.size // xla.TILE_ROWS.get(platform, 2048))
    height = round_up(-(-rows.size // count), xla.ROW_MULTIPLE.get(platform, 128))
    matrices = dict(rows.matrices)
    for name, (values, _) in given.items():
        matrices |= {name: matrices[name].astype(values.dtype), f"given {name}": values}
    own = pad_rows(rows._replace(matrices=matrices), count * height)
    own = ring.varying_like(own, own)

    def terms_at(others: Rows | None, top: Array, left: Array) -> Terms:
        down, along = xla.rows_at(own, top, height), xla.rows_at(others or own, left, height)
        sources = {
            name: [
                Source(s.matrices[f"given {name}"], s.matrices[name], unit) for s in (down, along)
            ]
            for name, (_, unit) in given.items()
        }
        squared = {name: squared_distances(*sides) for name, sides in sources.items()}
        index = jnp.arange(height, dtype=jnp.uint32)
        distinct = (top + index)[:, None] != left + index if others is None else None
        pair = xla.Pair(tile, down, along, squared, distinct)
        terms = pair.for_rows()
        for name in pair.weights.keys() & given.keys():
            weights = pair.weights[name]
            terms.weighted[name] = weighted_differences(weights, squared[name], *sources[name])
        return terms

    def meet(totals: Terms, others: Rows | None, _: None = None) -> tuple[Terms, None]:
        def step(carry: Tree) -> Tree:
            index, totals = carry
            top, left = index // count * height, index % count * height
            merged = tile.merge(xla.rows_at(totals, top, height), terms_at(others, top, left))
            return index + 1, xla.with_rows_at(totals, top, merged)

        return lax.while_loop(lambda c: c[0] < count**2, step, (jnp.uint32(0), totals))[1], None

    scalars, weighted = tile.outputs(own)
    zeros = functools.partial(xla.full_like, own, value=0)
    start = Terms(
        {name: zeros((own.size,), dtype=s.dtype) for name, s in scalars.items()},
        {name: zeros(own.matrices[name].shape, dtype=w.dtype) for name, w in weighted.items()},
    )
    totals, _ = ring.host_visitors(meet, meet(start, None)[0], own, None, axis_name)
    return jax.tree.map(lambda total: total[: rows.size], totals)
