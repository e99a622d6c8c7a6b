"""The fused kernel for TPUs, in Pallas. It has been interpreted and lowered, but never run on one.

The grid walks each block of rows along the columns. Pallas fetches the next blocks while this one
is computed, and a row's totals stay in VMEM until its last column.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import tpu as pltpu

from jaxpriv.losses._kernels import ring
from jaxpriv.losses._kernels.tile import (
    Rows,
    Terms,
    Tile,
    contract,
    pad_rows,
    rebuild,
    round_up,
    unfusable,
)

LANES, SUBLANES = 128, 8
VMEM_LIMIT = 16 * 2**20  # What every TPU since v4 has.
VMEM_BYTES = VMEM_LIMIT * 3 // 4  # The rest is for what the estimate misses.
LIVE_TILES = 12  # An allowance for the tile's intermediate values, which Mosaic places itself.

obstacle = unfusable


def vmem_bytes(tile: Tile, rows: Rows, columns: Rows, height: int) -> int:
    """What a grid step holds. Pallas keeps two copies of each block, padded to whole registers."""
    outputs = tile.outputs(rows, columns)
    widths = {name: round_up(matrix.shape[1], LANES) for name, matrix in rows.matrices.items()}
    vectors = max(len(jax.tree.leaves(block._replace(matrices={}))) for block in (rows, columns))
    per_row = sum(2 * widths[name] * m.dtype.itemsize for name, m in rows.matrices.items())
    per_row += 4 * vectors * (LANES + SUBLANES)
    per_row += 4 * (LANES * len(outputs.scalars) + sum(widths[name] for name in outputs.weighted))
    return 2 * height * per_row + LIVE_TILES * 4 * height**2


def block_height(tile: Tile, rows: Rows, columns: Rows) -> int:
    fits = (
        h
        for h in (512, 384, 256)
        if h <= rows.size and vmem_bytes(tile, rows, columns, h) <= VMEM_BYTES
    )
    return next(fits, LANES)


def reduce_pairs(tile: Tile, rows: Rows, visitors: Rows | None, interpret: bool = False) -> Terms:
    """Totals `tile` for each of `rows`, over `visitors` or else over the other rows."""
    columns = visitors or rows
    height = block_height(tile, rows, columns)
    size, length = round_up(rows.size, height), round_up(columns.size, height)
    # A vector stands upright for the anchors and lies flat for the others, so neither is turned.
    anchors = _with_vectors(pad_rows(rows, size), (size, 1))
    others = _with_vectors(pad_rows(columns, length), (1, length))

    def by_anchor(array: Any) -> pl.BlockSpec:
        return pl.BlockSpec((height, array.shape[1]), lambda i, j: (i, 0))

    def by_other(array: Any) -> pl.BlockSpec:
        if len(array) == 1:
            return pl.BlockSpec((1, height), lambda i, j: (0, j))
        return pl.BlockSpec((height, array.shape[1]), lambda i, j: (j, 0))

    def total(width: int) -> jax.ShapeDtypeStruct:
        varying = jax.sharding.ManualAxisType(varying=ring.varying_axes(rows))
        return jax.ShapeDtypeStruct((size, width), jnp.float32, manual_axis_type=varying)

    outputs = tile.outputs(rows, visitors)
    out_shape = Terms(
        {name: total(1) for name in outputs.scalars},
        {name: total(rows.matrices[name].shape[1]) for name in outputs.weighted},
    )
    totals = pl.pallas_call(
        functools.partial(_step, tile, height, visitors is None, outputs),
        jax.tree.leaves(out_shape),
        grid=(size // height, length // height),
        in_specs=[jax.tree.map(by_anchor, anchors), jax.tree.map(by_other, others)],
        out_specs=[by_anchor(leaf) for leaf in jax.tree.leaves(out_shape)],
        compiler_params=pltpu.CompilerParams(
            dimension_semantics=("parallel", "arbitrary"), vmem_limit_bytes=VMEM_LIMIT
        ),
        interpret=pltpu.InterpretParams() if interpret else False,
    )(anchors, others)
    scalars, weighted = rebuild(out_shape, [t[: rows.size] for t in totals])
    return Terms({name: column[:, 0] for name, column in scalars.items()}, weighted)


def _with_vectors(rows: Rows, shape: tuple[int, int]) -> Rows:
    vectors = jax.tree.map(lambda v: v.reshape(shape), rows._replace(matrices={}))
    return vectors._replace(matrices=rows.matrices)


def _step(
    tile: Tile, height: int, within: bool, outputs: Terms, anchors: Rows, others: Rows, *out: Any
) -> None:
    totals = rebuild(outputs, out)
    i, j = pl.program_id(0), pl.program_id(1)
    shape = (height, height)

    @pl.when(j == 0)
    def _start() -> None:
        for ref in out:
            ref[...] = jnp.full(ref.shape, tile.identity, ref.dtype)

    def spread(block: Rows) -> Rows:
        return jax.tree.map(lambda v: jnp.broadcast_to(v[...], shape), block._replace(matrices={}))

    distinct = None
    if within:
        row, column = (lax.broadcasted_iota(jnp.int32, shape, axis) for axis in (0, 1))
        distinct = row + (i - j) * height != column
    columns = {name: ref[...] for name, ref in others.matrices.items()}
    products = {
        name: contract(anchors.matrices[name][...], m, (1, 1)) for name, m in columns.items()
    }
    terms = tile.between(products, spread(anchors), spread(others), distinct)
    for name, ref in totals.scalars.items():
        ref[...] = tile.merge(ref[...], tile.reduce(terms.scalars[name], 1, keepdims=True))
    for name, ref in totals.weighted.items():
        matrix = columns[name]
        ref[...] += contract(terms.weighted[name].astype(matrix.dtype), matrix, (1, 0))
