"""Walks the tiles within one block with plain XLA, on any platform."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxpriv.losses._kernels.tile import (
    Rows,
    Terms,
    Tile,
    Tree,
    contract,
    pad_rows,
    round_up,
    sum_dtype,
)

Index = int | Array

# A CPU wants a tile that stays in cache, and an accelerator one that outlasts a kernel launch.
# Any size is right on any platform, so a program exported for another one needs no dispatch.
TILE_ROWS = {"cpu": 512, "gpu": 4096, "tpu": 2048}
ROW_MULTIPLE = {"cpu": 8, "gpu": 128, "tpu": 128}

# Inner products are kept for the backward pass while reading them back is cheaper than taking
# them again: for any rows while they stay in cache, and for wide rows up to a fixed budget.
KEPT_PAIRS = 2**21
KEPT_PAIRS_OF_WIDE_ROWS = 2**26
WIDE = 384

UNROLLED_STEPS = 2  # A loop this short costs more than compiling its tiles one by one.


def worth_keeping(rows: Rows, others: int) -> frozenset[str]:
    """The matrices whose inner products to keep, when `rows` meet that many others."""
    pairs = rows.size * others
    return frozenset(
        name
        for name, matrix in rows.matrices.items()
        if pairs <= (KEPT_PAIRS_OF_WIDE_ROWS if matrix.shape[1] >= WIDE else KEPT_PAIRS)
    )


def reduce_pairs(tile: Tile, rows: Rows, keep: frozenset[str], kept: Tree) -> tuple[Terms, Tree]:
    """Totals `tile` for each of `rows`, over the other rows.

    Args:
        tile: The mathematics.
        rows: One block.
        keep: The matrices whose inner products to return for a later pass.
        kept: What an earlier pass over the same block returned, or None.
    """
    platform = jax.default_backend()
    count = max(1, round(rows.size / TILE_ROWS.get(platform, 2048)))
    if platform == "cpu" and count >= 8:
        # Larger tiles multiply faster, once the diagonal's share is small.
        count = (count + 1) // 2
    height = -(-rows.size // count)
    if count > 1:
        height = round_up(height, ROW_MULTIPLE.get(platform, 128))
        count = -(-rows.size // height)

    padded = pad_rows(rows, count * height)
    blocks = jax.tree.map(lambda a: a.reshape(count, height, *a.shape[1:]), padded)
    totals, kept = _Walk(tile, blocks, keep).within(kept or (None, None))
    return jax.tree.map(lambda a: a.reshape(-1, *a.shape[2:])[: rows.size], totals), kept


@dataclasses.dataclass(frozen=True)
class _Walk:
    """The order of the tiles between the parts of a block."""

    tile: Tile
    blocks: Rows
    keep: frozenset[str]

    def within(self, kept: Tree) -> tuple[Terms, Tree]:
        """Visits each pair of blocks once, and credits both."""
        count = self.blocks.size

        def on_diagonal(i: Index, totals: Terms, known: Tree) -> tuple[Terms, Tree]:
            # One slice that is read both down and across keeps XLA's CPU loops from vectorising.
            pair = self.pair(i, i % count, known, on_diagonal=True)
            return self.credit(totals, i, pair.for_rows()), pair.products

        def off_diagonal(step: Index, totals: Tree, known: Tree) -> tuple[Tree, Tree]:
            # Each block meets its next neighbour, then the one after, and so on half way round.
            i = step % count
            j = (i + 1 + step // count) % count
            pair = self.pair(i, j, known)
            for_rows, for_columns = pair.for_both(_block(transposed, i))
            totals = self.credit(totals[0], i, for_rows), self.credit(totals[1], j, for_columns)
            return totals, pair.products

        by_row, kept_diagonal = self.loop(count, on_diagonal, self.nothing(), kept[0])
        if count == 1:
            return by_row, (kept_diagonal, None)
        # Columns have totals of their own, or XLA would copy the whole array at every tile. They
        # are transposed, which lets the weights enter the product as they lie.
        transposed = {name: self.blocks.matrices[name].mT for name in by_row.weighted}
        steps, start = count * (count - 1) // 2, (by_row, turned(self.nothing()))
        (by_row, by_column), kept_rest = self.loop(steps, off_diagonal, start, kept[1])
        return self.tile.merge(by_row, turned(by_column)), (kept_diagonal, kept_rest)

    def loop(self, steps: int, visit: Callable, totals: Tree, kept: Tree) -> tuple[Tree, Tree]:
        """Runs `visit(step, totals, known products) -> (totals, products)`.

        This is no `scan`, out of which differentiation would hoist every mask and constant as a
        whole tile, to be read back at each step.
        """
        if steps <= UNROLLED_STEPS:
            made = []
            for step in range(steps):
                totals, products = visit(step, totals, kept and kept[step])
                made.append({name: products[name] for name in self.keep})
            return totals, made

        def advance(carry: Tree) -> Tree:
            step, totals, made = carry
            totals, products = visit(step, totals, _block(kept, step))
            made = {name: _put(tiles, products[name], step) for name, tiles in made.items()}
            return step + 1, totals, made

        height = jax.tree.leaves(self.blocks)[0].shape[1]
        room = {
            name: full_like(
                self.blocks, (steps, height, height), 0, sum_dtype(self.blocks.matrices[name].dtype)
            )
            for name in self.keep - set(kept or ())
        }
        start = jnp.uint32(0), totals, room
        _, totals, room = lax.while_loop(lambda carry: carry[0] < steps, advance, start)
        return totals, {name: (room | (kept or {}))[name] for name in self.keep}

    def pair(self, i: Index, j: Index, known: Tree, on_diagonal: bool = False) -> "Pair":
        rows = _block(self.blocks, i)
        distinct = ~jnp.eye(rows.size, dtype=bool) if on_diagonal else None
        return Pair(self.tile, rows, _block(self.blocks, j), known, distinct)

    def nothing(self) -> Terms:
        """The totals before any tile."""
        scalars, weighted = self.tile.outputs(self.blocks)
        shape = jax.tree.leaves(self.blocks)[0].shape[:2]
        return Terms(
            {
                name: full_like(self.blocks, shape, self.tile.identity, s.dtype)
                for name, s in scalars.items()
            },
            {
                name: full_like(self.blocks, self.blocks.matrices[name].shape, 0, w.dtype)
                for name, w in weighted.items()
            },
        )

    def credit(self, totals: Terms, index: Index, terms: Terms) -> Terms:
        def add(whole: Array, part: Array) -> Array:
            return _put(whole, self.tile.merge(_block(whole, index), part), index)

        return Terms(
            *(
                old | {name: add(old[name], part) for name, part in new.items()}
                for old, new in zip(totals, terms, strict=True)
            )
        )


def turned(totals: Terms) -> Terms:
    """The same totals, with the weighted ones transposed."""
    return totals._replace(weighted={name: total.mT for name, total in totals.weighted.items()})


def _block(blocks: Tree, index: Index) -> Tree:
    if isinstance(index, int):
        return jax.tree.map(lambda a: lax.index_in_dim(a, index, keepdims=False), blocks)
    return jax.tree.map(lambda a: lax.dynamic_index_in_dim(a, index, keepdims=False), blocks)


def _put(whole: Array, part: Array, index: Index) -> Array:
    return lax.dynamic_update_index_in_dim(whole, part, index, axis=0)


def rows_at(arrays: Tree, top: Array, height: int) -> Tree:
    return jax.tree.map(lambda a: lax.dynamic_slice_in_dim(a, top, height), arrays)


def with_rows_at(arrays: Tree, top: Array, rows: Tree) -> Tree:
    return jax.tree.map(lambda a, b: lax.dynamic_update_slice_in_dim(a, b, top, 0), arrays, rows)


def full_like(rows: Rows, shape: tuple[int, ...], value: float, dtype: Any) -> Array:
    """A constant that `vmap` and `shard_map` take to differ wherever the rows do."""
    row = jax.tree.leaves(rows)[0].ravel()[0].astype(dtype)
    return jnp.broadcast_to(jnp.where(False, row, jnp.asarray(value, dtype)), shape)


class Pair:
    """One tile: the terms between two blocks."""

    def __init__(
        self, tile: Tile, rows: Rows, columns: Rows, known: Tree, distinct: Array | None
    ) -> None:
        self.tile, self.columns = tile, columns
        self.products = dict(known or {})
        for name in sorted(rows.matrices.keys() - self.products.keys()):
            self.products[name] = contract(rows.matrices[name], columns.matrices[name], (1, 1))
        shape = (rows.size, columns.size)
        self.down, self.along = (
            jax.tree.map(
                functools.partial(lax.broadcast_in_dim, shape=shape, broadcast_dimensions=[axis]),
                side._replace(matrices={}),
            )
            for axis, side in enumerate((rows, columns))
        )
        self.scalars, weights = tile.between(self.products, self.down, self.along, distinct)
        self.weights = {name: w.astype(rows.matrices[name].dtype) for name, w in weights.items()}

    def for_rows(self) -> Terms:
        matrices = self.columns.matrices
        return Terms(
            {name: self.tile.reduce(values, 1) for name, values in self.scalars.items()},
            {name: contract(w, matrices[name], (1, 0)) for name, w in self.weights.items()},
        )

    def for_both(self, transposed_rows: dict[str, Array]) -> tuple[Terms, Terms]:
        """The totals of the rows, and those of the columns with their products transposed."""
        for_rows, pooled, scalars = self.for_rows(), self.tile.pooled, self.scalars
        for_rows.scalars.update(
            {name: 2 * for_rows.scalars[name] for name in pooled & scalars.keys()}
        )
        if self.tile.one_sided:
            scalars = {}
        elif not self.tile.symmetric:
            scalars = self.tile.between(self.products, self.along, self.down, None).scalars
        return for_rows, Terms(
            {name: self.tile.reduce(s, 0) for name, s in scalars.items() if name not in pooled},
            {name: contract(transposed_rows[name], w, (1, 0)) for name, w in self.weights.items()},
        )
