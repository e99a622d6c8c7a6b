"""Walks the tiles with plain XLA, on any platform."""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxpriv.kernels.tile import Rows, Terms, Tile, Tree, contract, pad_rows, round_up

# A CPU wants a tile that stays in cache, and an accelerator one that outlasts a kernel launch.
# Any size is right on any platform, so a program exported for another one needs no dispatch.
TILE_ROWS = {"cpu": 512, "gpu": 4096, "tpu": 2048}
ROW_MULTIPLE = {"cpu": 8, "gpu": 128, "tpu": 128}

# Inner products are kept for the backward pass while reading them back is cheaper than taking
# them again: for any rows while they stay in cache, and for wide rows up to a fixed budget.
KEPT_PAIRS = 2**21
KEPT_PAIRS_OF_WIDE_ROWS = 2**26
WIDE = 384


def worth_keeping(rows: Rows, blocks: int) -> frozenset[str]:
    """The matrices whose inner products to keep, when `rows` meet `blocks` blocks of their size."""
    pairs = rows.size**2 * blocks
    return frozenset(
        name
        for name, matrix in rows.matrices.items()
        if pairs <= (KEPT_PAIRS_OF_WIDE_ROWS if matrix.shape[1] >= WIDE else KEPT_PAIRS)
    )


def reduce_pairs(
    tile: Tile, rows: Rows, visitors: Rows | None, keep: frozenset[str], kept: Tree
) -> tuple[Terms, Tree]:
    """Totals `tile` for each of `rows`, over `visitors` or else over the other rows.

    Args:
        tile: The mathematics.
        rows: The anchors.
        visitors: Another block of the same size, or None.
        keep: The matrices whose inner products to return for a later pass.
        kept: What an earlier pass over the same blocks returned, or None.
    """
    platform = jax.default_backend()
    count = max(1, round(rows.size / TILE_ROWS.get(platform, 2048)))
    height = -(-rows.size // count)
    if count > 1:
        height = round_up(height, ROW_MULTIPLE.get(platform, 128))
        count = -(-rows.size // height)

    def split(block: Rows) -> Rows:
        padded = pad_rows(block, count * height)
        return jax.tree.map(lambda a: a.reshape(count, height, *a.shape[1:]), padded)

    if visitors is None:
        totals, kept = _within(tile, split(rows), keep, kept)
    else:
        totals, kept = _across(tile, split(rows), split(visitors), keep, kept)
    return jax.tree.map(lambda a: a.reshape(-1, *a.shape[2:])[: rows.size], totals), kept


def _within(tile: Tile, blocks: Rows, keep: frozenset[str], kept: Tree) -> tuple[Terms, Tree]:
    """Visits each pair of blocks once, and credits both."""
    count = blocks.size
    kept_diagonal, kept_rest = kept or (None, None)

    def on_diagonal(inputs: tuple[Rows, Tree]) -> tuple[Terms, Tree]:
        block, known = inputs
        pair = _Pair(tile, block, block, known, distinct=~jnp.eye(block.size, dtype=bool))
        return pair.for_rows(), pair.products_of(keep)

    def off_diagonal(totals: Terms, inputs: tuple[Array, Tree]) -> tuple[Terms, Tree]:
        step, known = inputs
        # Each block meets its next neighbour, then the one after, and so on half way round.
        i = step % count
        j = (i + 1 + step // count) % count
        pair = _Pair(tile, _block(blocks, i), _block(blocks, j), known)
        totals = _credit(tile, totals, i, pair.for_rows())
        return _credit(tile, totals, j, pair.for_columns()), pair.products_of(keep)

    totals, kept_diagonal = lax.map(on_diagonal, (blocks, kept_diagonal))
    if count > 1:
        steps = jnp.arange(count * (count - 1) // 2)
        totals, kept_rest = lax.scan(off_diagonal, totals, (steps, kept_rest))
    return totals, (kept_diagonal, kept_rest)


def _across(
    tile: Tile, blocks: Rows, visitors: Rows, keep: frozenset[str], kept: Tree
) -> tuple[Terms, Tree]:
    def for_block(inputs: tuple[Rows, Tree]) -> tuple[Terms, Tree]:
        block, known = inputs

        def meet(inputs: tuple[Rows, Tree]) -> tuple[Terms, Tree]:
            pair = _Pair(tile, block, *inputs)
            return pair.for_rows(), pair.products_of(keep)

        # One block's terms from each visiting block take no more room than the totals do.
        terms, products = lax.map(meet, (visitors, known))
        return jax.tree.map(lambda a: tile.reduce(a, 0), terms), products

    return lax.map(for_block, (blocks, kept))


def _block(blocks: Tree, index: Array) -> Tree:
    take = functools.partial(lax.dynamic_index_in_dim, keepdims=False, allow_negative_indices=False)
    return jax.tree.map(lambda a: take(a, index), blocks)


def _credit(tile: Tile, totals: Terms, index: Array, terms: Terms) -> Terms:
    put = functools.partial(lax.dynamic_update_index_in_dim, axis=0, allow_negative_indices=False)
    merged = tile.merge(_block(totals, index), terms)
    return jax.tree.map(lambda whole, part: put(whole, part, index), totals, merged)


class _Pair:
    """One tile: the terms between two blocks."""

    def __init__(
        self, tile: Tile, rows: Rows, columns: Rows, known: Tree, distinct: Array | None = None
    ) -> None:
        self.tile, self.rows, self.columns = tile, rows, columns
        self.products = dict(known or {})
        for name in sorted(rows.matrices.keys() - self.products.keys()):
            self.products[name] = contract(rows.matrices[name], columns.matrices[name], (1, 1))
        shape = (rows.size, columns.size)
        self.down, self.along = (
            jax.tree.map(
                functools.partial(lax.broadcast_in_dim, shape=shape, broadcast_dimensions=[axis]),
                block._replace(matrices={}),
            )
            for axis, block in enumerate((rows, columns))
        )
        self.terms = tile.between(self.products, self.down, self.along, distinct)

    def products_of(self, names: frozenset[str]) -> dict[str, Array]:
        return {name: self.products[name] for name in names}

    def for_rows(self) -> Terms:
        return self._total(self.terms.scalars, self.columns, axis=1)

    def for_columns(self) -> Terms:
        terms = self.terms
        if not self.tile.symmetric:
            terms = self.tile.between(self.products, self.along, self.down, None)
        return self._total(terms.scalars, self.rows, axis=0)

    def _total(self, scalars: dict[str, Array], others: Rows, axis: int) -> Terms:
        weighted = {}
        for name, weights in self.terms.weighted.items():
            matrix = others.matrices[name]
            weighted[name] = contract(weights.astype(matrix.dtype), matrix, (axis, 0))
        return Terms({name: self.tile.reduce(s, axis) for name, s in scalars.items()}, weighted)
