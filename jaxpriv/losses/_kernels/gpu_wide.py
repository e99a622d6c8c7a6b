"""The fused kernel for wide rows on Hopper GPUs, in Mosaic GPU.

A wide row's gradient does not fit the registers, so this kernel fuses one product only: it takes
the inner products and the tile's mathematics, and writes sums and bfloat16 weights. XLA's walkers
call it in place of their own tile, and multiply the weights. Two warpgroups take alternate tiles,
so that one multiplies while the other takes exponentials.
"""

import dataclasses
import functools
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxpriv.losses._kernels import gpu, pair, ring
from jaxpriv.losses._kernels.tile import Rows, Tile, Tree, pad_rows, rebuild, round_up

SIDE = 128  # Of a warpgroup's tile.
CHUNK = 64  # So many of each row's values are multiplied at a time.
WARPGROUPS = 2
CLUSTER = 2  # These blocks take the same columns, and fetch them from the cache once.
STAGES = {False: 6, True: 4}  # What shared memory holds, without and with room for weights.


def obstacle(rows: Rows) -> str | None:
    """Why this kernel cannot take `rows`, if it cannot."""
    if [matrix.dtype for matrix in rows.matrices.values()] != [jnp.bfloat16]:
        return "takes wide rows of one bfloat16 matrix only"
    return None


class Pair(pair.Pair):
    """One tile of XLA's walkers. Its inner products never reach memory."""

    BYTES = 2
    interpret = False

    def __init__(
        self, tile: Tile, rows: Rows, columns: Rows, known: Tree, distinct: Array | None
    ) -> None:
        self.tile, self.rows, self.columns, self.products = tile, rows, columns, {}
        self.on_diagonal = distinct is not None

    def evaluate(self, by_column: bool) -> tuple[Tree, Tree, Tree]:
        tile, rows, columns = self.tile, self.rows, self.columns
        cluster = 1 if self.interpret else CLUSTER  # The interpreter has no shared fetches.
        down = pad_rows(rows, round_up(rows.size, SIDE * cluster))
        along = pad_rows(columns, round_up(columns.size, SIDE))
        scalars, weighted = tile.outputs(rows, columns)

        def sums(names: Any, parts: Rows, side: Rows) -> Tree:
            shape = parts.size // SIDE, side.size
            return dict.fromkeys(names, jax.ShapeDtypeStruct(shape, jnp.float32))

        out_type = _Results(
            sums(scalars, along, down),
            sums(tile.names_by_column(scalars) if by_column else (), down, along),
            dict.fromkeys(weighted, jax.ShapeDtypeStruct((down.size, along.size), jnp.bfloat16)),
        )
        kernel = _Kernel(tile, down, along, self.on_diagonal, cluster)
        operands = gpu.as_operands(down), gpu.as_operands(along)

        def pairs(*refs: Any) -> None:
            sides, out = rebuild((operands, out_type), refs)
            body = functools.partial(kernel.run, sides, out)
            pl.run_scoped(body, kernel.scratch(operands, out_type), collective_axes="warpgroup")

        results = plgpu.kernel(
            pairs,
            out_type=jax.tree.leaves(out_type),
            grid=(kernel.clusters,),
            grid_names=("cluster",),
            cluster=(cluster,),
            cluster_names=("block",),
            num_threads=WARPGROUPS + 1,
            thread_name="warpgroup",
            **gpu.launch_options(self.interpret, reduction_scratch_bytes=6144),
        )(*jax.tree.leaves(operands))
        found = ring.varying_like(rebuild(out_type, results), (rows, columns))
        return (
            {name: tile.reduce(s, 0)[: rows.size] for name, s in found.by_row.items()},
            {name: tile.reduce(s, 0)[: columns.size] for name, s in found.by_column.items()},
            found.weights,
        )


class InterpretedPair(Pair):
    interpret = True


class _Results(NamedTuple):
    """Each tile's totals for its rows and for its columns, and the weights of all pairs."""

    by_row: Tree
    by_column: Tree
    weights: Tree


class _Scratch(NamedTuple):
    """A block's shared memory and barriers. The first two have an entry for each side."""

    chunks: Tree
    words: Tree
    weights: Tree
    filled: Any
    emptied: Any
    words_ready: Any
    turn: Any


@dataclasses.dataclass(frozen=True)
class _Kernel:
    """One block's program. Of `rows` and `columns` it uses only the structure and the shapes."""

    tile: Tile
    rows: Rows
    columns: Rows
    on_diagonal: bool
    cluster: int

    @property
    def tiles(self) -> tuple[int, int]:
        """How many a cluster could take, down and along."""
        return self.rows.size // (SIDE * self.cluster), self.columns.size // SIDE

    @property
    def clusters(self) -> int:
        return min(gpu.MULTIPROCESSORS // self.cluster, self.tiles[0] * self.tiles[1])

    def scratch(self, sides: Tree, out: _Results) -> _Scratch:
        stages = STAGES[bool(out.weights)]
        swizzled = functools.partial(plgpu.SMEM, dtype=jnp.bfloat16, transforms=gpu.SWIZZLED)
        emptied: Any = plgpu.Barrier(num_barriers=stages)
        if self.cluster > 1:
            emptied = plgpu.ClusterBarrier(collective_axes=("block",), num_barriers=stages)
        return _Scratch(
            chunks=[swizzled((stages, SIDE, CHUNK)) for _ in sides],
            words=[plgpu.SMEM((WARPGROUPS, len(words), SIDE), jnp.int32) for _, words in sides],
            weights={name: swizzled((WARPGROUPS, SIDE, SIDE)) for name in out.weights},
            # Whoever waits at a barrier has to see each of its phases, so each has its own.
            filled=plgpu.Barrier(num_arrivals=2, num_barriers=WARPGROUPS * stages),
            emptied=emptied,
            words_ready=plgpu.Barrier(num_arrivals=2, num_barriers=WARPGROUPS),
            turn=plgpu.Barrier(num_barriers=WARPGROUPS),
        )

    def corner(self, number: Array) -> tuple[Array, Array]:
        """The first row and column of this block's tile. The rows, being fewer, stay in cache."""
        index = lax.axis_index("cluster") + number * self.clusters
        top = lax.rem(index, self.tiles[0]) * self.cluster + lax.axis_index("block")
        return top * SIDE, lax.div(index, self.tiles[0]) * SIDE

    def run(self, sides: Tree, out: _Results, scratch: _Scratch) -> None:
        warpgroup, stages = lax.axis_index("warpgroup"), scratch.chunks[0].shape[0]
        matrices = [jax.tree.leaves(pieces)[0] for pieces, _ in sides]
        depth = matrices[0].shape[1] // CHUNK
        last = self.tiles[0] * self.tiles[1] - 1 - lax.axis_index("cluster")
        count = lax.div(last, self.clusters) + 1

        @pl.when(warpgroup == WARPGROUPS)
        def _copy() -> None:
            plgpu.set_max_registers(40, action="decrease")

            @pl.loop(0, count * depth + stages)
            def _(step: Array) -> None:
                slot, number = lax.rem(step, stages), lax.div(step, depth)
                pl.when(step >= stages)(lambda: plgpu.barrier_wait(scratch.emptied.at[slot]))

                @pl.when(number < count)
                def _fetch() -> None:
                    filled = scratch.filled.at[lax.rem(number, WARPGROUPS) * stages + slot]
                    values = pl.ds(lax.rem(step, depth) * CHUNK, CHUNK)
                    for axis, start in enumerate(self.corner(number)):
                        plgpu.copy_gmem_to_smem(
                            matrices[axis].at[pl.ds(start, SIDE), values],
                            scratch.chunks[axis].at[slot],
                            filled,
                            collective_axes="block" if axis and self.cluster > 1 else None,
                        )

        @pl.when(warpgroup < WARPGROUPS)
        def _compute() -> None:
            plgpu.set_max_registers(gpu.REGISTERS[WARPGROUPS], action="increase")

            @pl.loop(0, lax.div(count - warpgroup + WARPGROUPS - 1, WARPGROUPS))
            def _(own: Array) -> None:
                number, ready = own * WARPGROUPS + warpgroup, scratch.words_ready.at[warpgroup]
                for (_, words), buffer, start in zip(
                    sides, scratch.words, self.corner(number), strict=True
                ):
                    window = words.at[:, pl.ds(start, SIDE)]
                    plgpu.copy_gmem_to_smem(window, buffer.at[warpgroup], ready)
                products = pl.run_scoped(
                    functools.partial(self.multiply, scratch, number * depth, depth),
                    plgpu.ACC((SIDE, SIDE), jnp.float32),
                )
                plgpu.barrier_wait(ready)
                self.finish(products, number, count, out, scratch)

            plgpu.wait_smem_to_gmem(0)

    def multiply(self, scratch: _Scratch, first: Array, depth: int, total: Any) -> Array:
        """A tile's inner products. A chunk is given back once the next one is under way."""
        down, along = scratch.chunks
        stages = down.shape[0]

        def release(step: Array) -> None:
            plgpu.barrier_arrive(scratch.emptied.at[lax.rem(step, stages)])

        @pl.loop(0, depth)
        def _(k: Array) -> None:
            slot = lax.rem(first + k, stages)
            plgpu.barrier_wait(scratch.filled.at[lax.axis_index("warpgroup") * stages + slot])
            plgpu.wgmma(total, down.at[slot], along.at[slot].transpose((1, 0)))
            plgpu.wgmma_wait(1)
            pl.when(k > 0)(lambda: release(first + k - 1))

        products = total[...]
        release(first + depth - 1)
        return products

    def finish(
        self, inner: Array, number: Array, count: Array, out: _Results, scratch: _Scratch
    ) -> None:
        """Takes a tile's mathematics, and stores what comes of it."""
        warpgroup, tile, (top, left) = lax.axis_index("warpgroup"), self.tile, self.corner(number)
        down, along = (
            gpu.spread(side, words.at[warpgroup], inner.shape, axis)
            for axis, (side, words) in enumerate(
                zip((self.rows, self.columns), scratch.words, strict=True)
            )
        )
        products = dict.fromkeys(self.rows.matrices, inner)
        distinct = gpu.distinct(inner.shape, top - left) if self.on_diagonal else None
        scalars, weighted = tile.between(products, down, along, distinct)
        for name, values in scalars.items():
            out.by_row[name][lax.div(left, SIDE), pl.ds(top, SIDE)] = tile.reduce(values, 1)
        if out.by_column:
            # A sum down the columns passes through shared memory, the same for both warpgroups.
            pl.when(number > 0)(lambda: plgpu.barrier_wait(scratch.turn.at[warpgroup]))
            for name, values in tile.by_column(scalars, products, down, along).items():
                out.by_column[name][lax.div(top, SIDE), pl.ds(left, SIDE)] = tile.reduce(values, 0)
            following = scratch.turn.at[lax.rem(warpgroup + 1, WARPGROUPS)]
            pl.when(number + 1 < count)(lambda: plgpu.barrier_arrive(following))
        for name, weights in weighted.items():
            plgpu.wait_smem_to_gmem(0, wait_read_only=True)
            scratch.weights[name][warpgroup] = weights.astype(jnp.bfloat16)
        plgpu.commit_smem()  # Also orders our reads of the words before the next ones are written.
        for name, buffer in scratch.weights.items():
            window = out.weights[name].at[pl.ds(top, SIDE), pl.ds(left, SIDE)]
            plgpu.copy_smem_to_gmem(buffer.at[warpgroup], window)
