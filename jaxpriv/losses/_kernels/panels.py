"""Walks the pairs between two different blocks with plain XLA, a panel of whole rows at a time.

The columns' weighted totals are transposed throughout, which lets the weights enter that product
as they lie.
"""

import dataclasses
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxpriv.losses._kernels import ring, xla
from jaxpriv.losses._kernels.tile import (
    Rows,
    Terms,
    Tile,
    Tree,
    append_zero_rows,
    pad_rows,
    round_up,
)

# Each panel adds to the whole of the columns' totals, so a low one would mostly move those about.
PANEL_ROWS = {"cpu": 512, "gpu": 4096, "tpu": 2048}
MOST_PANEL_PAIRS = {"cpu": 2**24, "gpu": 2**29, "tpu": 2**28}


def reduce_across(
    tile: Tile, rows: Rows, columns: Rows, keep: frozenset[str], kept: Tree
) -> tuple[Terms, Terms, Tree]:
    """The totals of each row and of each column. `keep` and `kept` are as in `xla.reduce_pairs`."""

    def visit(panel: Rows, known: Tree) -> Tree:
        by_row, by_column, products = reduce_panel(tile, panel, columns, known)
        return (by_row, {name: products[name] for name in keep}), by_column

    (by_row, kept), by_column = scan(visit, rows, columns, kept, tile)
    return by_row, by_column, kept


def reduce_panel(tile: Tile, rows: Rows, columns: Rows, known: Tree) -> tuple[Terms, Terms, Tree]:
    """The same for one panel, with all of its inner products."""
    pair = xla.Pair(dataclasses.replace(tile, pooled=frozenset()), rows, columns, known, None)
    transposed = {name: rows.matrices[name].T for name in pair.weights}
    if rows.size < columns.size:
        # XLA would fold this into the product, and a CPU would then take its slower one. That
        # pays only where it also saves transposing the result.
        transposed = lax.optimization_barrier(transposed)
    return *pair.for_both(transposed), pair.products


def scan(
    visit: Callable[[Rows, Tree], Tree],
    rows: Rows,
    columns: Rows,
    per_row: Tree,
    tile: Tile | None = None,
) -> Tree:
    """Runs `visit(panel, its part of per_row) -> (results by row, totals by column)` on each panel.

    Joins the first, and adds up the second, or merges them as `tile` does.
    """
    count, height = _layout(rows.size, columns.size)
    if count == 1:
        return visit(rows, per_row)
    parts = pad_rows(rows, count * height), append_zero_rows(per_row, count * height - rows.size)
    traced = jax.jit(visit)  # Traced once, for its shapes and for the loop.

    def visit_at(top: Array) -> Tree:
        return traced(*xla.rows_at(parts, top, height))

    def step(carry: Tree) -> Tree:
        top, (found, totals) = carry
        by_row, more = visit_at(top)
        found = xla.with_rows_at(found, top, by_row)
        merged = jax.tree.map(jnp.add, totals, more) if tile is None else tile.merge(totals, more)
        return top + height, (found, merged)

    size, first, identity = count * height, jnp.uint32(0), 0.0 if tile is None else tile.identity
    by_row, by_column = jax.eval_shape(visit_at, first)
    start = (
        jax.tree.map(lambda s: xla.full_like(rows, (size, *s.shape[1:]), 0, s.dtype), by_row),
        jax.tree.map(lambda s: xla.full_like(rows, s.shape, identity, s.dtype), by_column),
    )
    # No `scan`, for the reason that `xla` gives.
    start = first, ring.varying_like(start, (rows, columns))
    _, (by_row, by_column) = lax.while_loop(lambda carry: carry[0] < size, step, start)
    return jax.tree.map(lambda a: a[: rows.size], by_row), by_column


def _layout(rows: int, columns: int) -> tuple[int, int]:
    """How many panels, and how high."""
    platform = jax.default_backend()
    most = min(PANEL_ROWS.get(platform, 2048), MOST_PANEL_PAIRS.get(platform, 2**28) // columns)
    count = max(1, round(rows / max(most, 1)))
    height = round_up(-(-rows // count), xla.ROW_MULTIPLE.get(platform, 128))
    return -(-rows // height), height
