"""The fused kernel for Hopper GPUs, in Mosaic GPU.

A block keeps 64 rows per warpgroup in shared memory while one more warpgroup streams the columns
past them. A tile goes from the tensor cores through the tile's mathematics and, as weights, back
into the tensor cores without leaving the registers. The warpgroups take turns there, so that one
multiplies while another takes exponentials. Nothing is added atomically: results repeat exactly.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxpriv.losses._kernels import ring
from jaxpriv.losses._kernels.tile import (
    Rows,
    Terms,
    Tile,
    Tree,
    pad_rows,
    rebuild,
    round_up,
    unfusable,
)

HEIGHT = 64  # Rows of one warpgroup's matrix instruction.
MULTIPROCESSORS = 132
SHARED_BYTES = 220 * 1024  # Of 227 KiB; the rest is for the vectors and barriers.
# What each computing thread may use, when the copying warpgroup gives up its own.
REGISTERS = {1: 232, 2: 232, 3: 160}


@dataclasses.dataclass(frozen=True)
class Plan:
    """The shape of a block's work."""

    warpgroups: int
    columns: int
    stages: int


def obstacle(rows: Rows) -> str | None:
    """Why this kernel cannot take `rows`, if it cannot."""
    if reason := unfusable(rows):
        return reason
    if _plan(rows, Terms({}, rows.matrices)) is None:
        return "has too little shared memory on a GPU for rows this wide in float32"
    return None


def reduce_pairs(tile: Tile, rows: Rows, visitors: Rows | None, interpret: bool = False) -> Terms:
    """Totals `tile` for each of `rows`, over `visitors` or else over the other rows."""
    outputs = tile.outputs(rows, visitors)
    plan = _plan(rows, outputs)
    assert plan is not None
    own, other = (
        pad_rows(block, round_up(block.size, max(HEIGHT, plan.columns)))
        for block in (rows, visitors or rows)
    )
    size, mine = own.size, _operands(own)
    operands = (mine, mine if visitors is None else _operands(other))
    blocks = pl.cdiv(size, HEIGHT * plan.warpgroups)
    splits = _splits(blocks, other.size // plan.columns)
    out_type = Terms(
        {name: jax.ShapeDtypeStruct((splits, size), jnp.float32) for name in outputs.scalars},
        {
            name: jax.ShapeDtypeStruct((splits, size, _padded_width(own, name)), jnp.float32)
            for name in outputs.weighted
        },
    )
    kernel = _Kernel(tile, plan, own, other, out_type, splits, visitors is None)

    def pairs(*refs: Any) -> None:
        (anchors, others), out = rebuild((operands, out_type), refs)
        body = functools.partial(kernel.run, anchors, others, out)
        pl.run_scoped(body, kernel.scratch(*operands), collective_axes="warpgroup")

    results = plgpu.kernel(
        pairs,
        out_type=jax.tree.leaves(out_type),
        grid=(blocks, splits),
        grid_names=("block", "split"),
        num_threads=plan.warpgroups + 1,
        thread_name="warpgroup",
        compiler_params=plgpu.CompilerParams(
            approx_math=True, lowering_semantics=plgpu.LoweringSemantics.Lane
        ),
        interpret=plgpu.InterpretGPUParams(detect_races=True) if interpret else None,
    )(*jax.tree.leaves(operands))
    parts = ring.varying_like(rebuild(out_type, results), rows)
    return Terms(
        {name: tile.reduce(part, 0)[: rows.size] for name, part in parts.scalars.items()},
        {
            name: part.sum(0)[: rows.size, : rows.matrices[name].shape[1]]
            for name, part in parts.weighted.items()
        },
    )


def _padded_width(rows: Rows, name: str) -> int:
    return round_up(rows.matrices[name].shape[1], 64)


def _piece_count(dtype: Any) -> int:
    return 1 if dtype == jnp.bfloat16 else 3


def _plan(rows: Rows, outputs: Terms) -> Plan | None:
    """The first shape, in order of measured speed, that fits registers and shared memory."""
    row_bytes = sum(
        2 * _padded_width(rows, name) * _piece_count(matrix.dtype)
        for name, matrix in rows.matrices.items()
    )
    totals = sum(_padded_width(rows, name) // 2 for name in outputs.weighted)
    shapes = [(3, 128), (2, 128), (2, 64), (1, 64)]
    fitting = [
        Plan(warpgroups, columns, stages)
        for (warpgroups, columns), stages in itertools.product(shapes, (4, 3, 2, 1))
        if row_bytes * (HEIGHT * warpgroups + columns * stages) <= SHARED_BYTES
        # A warpgroup waits for the next columns during its turn, so another must not hold them up.
        and (stages > 1 or warpgroups == 1)
    ]
    for plan in fitting:
        in_tile = plan.columns // 2 * (max(len(rows.matrices), 1) + len(outputs.weighted) / 2)
        if totals + in_tile + 40 <= REGISTERS[plan.warpgroups]:
            return plan
    return fitting[-1] if fitting else None  # It spills registers, and is still right.


def _splits(blocks: int, steps: int) -> int:
    """Into how many parts to cut the columns, so that the last wave of blocks fills the card."""

    def cost(splits: int) -> int:
        return pl.cdiv(blocks * splits, MULTIPROCESSORS) * (pl.cdiv(steps, splits) + 8)

    return min(range(1, min(steps, 8) + 1), key=cost)


def _operands(rows: Rows) -> tuple[dict[str, list[Array]], Array]:
    """The matrices as bfloat16 pieces, and all vectors as one array of 32-bit words."""
    matrices: dict[str, list[Array]] = {}
    for name, matrix in rows.matrices.items():
        rest = jnp.pad(matrix, [(0, 0), (0, _padded_width(rows, name) - matrix.shape[1])])
        matrices[name] = []
        for _ in range(_piece_count(matrix.dtype)):
            # XLA would optimise a round trip through `astype` away.
            piece = lax.reduce_precision(rest, exponent_bits=8, mantissa_bits=7)
            matrices[name].append(piece.astype(jnp.bfloat16))
            rest -= piece
    vectors = jax.tree.leaves(rows._replace(matrices={}))
    return matrices, jnp.stack([lax.bitcast_convert_type(v, jnp.int32) for v in vectors])


def _multiply(total: Any, left: list[Any], right: list[Any]) -> None:
    """Adds the products of pieces that matter to float32, smallest first."""
    for order in reversed(range(len(left))):
        for k in range(order + 1):
            plgpu.wgmma(total, left[k], right[order - k])


class _Scratch(NamedTuple):
    """A block's shared memory and barriers. `turn` is whose it is at the tensor cores."""

    held: Tree
    streamed: Tree
    held_ready: Any
    filled: Any
    emptied: Any
    turn: Any


@dataclasses.dataclass(frozen=True)
class _Kernel:
    """One block's program. Of `rows` and `columns` it uses only the structure and the shapes."""

    tile: Tile
    plan: Plan
    rows: Rows
    columns: Rows
    out_type: Terms
    splits: int
    within: bool

    def scratch(self, own: Tree, others: Tree) -> _Scratch:
        plan = self.plan
        swizzled = (plgpu.TilingTransform((8, 64)), plgpu.SwizzleTransform(128))  # type: ignore[abstract]

        def buffers(matrices: Tree, words: Array, count: int, height: int) -> tuple[Tree, Any]:
            def buffer(piece: Array) -> Any:
                return plgpu.SMEM((count, height, piece.shape[1]), piece.dtype, transforms=swizzled)

            vectors = plgpu.SMEM((count, len(words), height), jnp.int32)
            return jax.tree.map(buffer, matrices), vectors

        copies = len(jax.tree.leaves(own))
        return _Scratch(
            held=buffers(own[0], own[1], plan.warpgroups, HEIGHT),
            streamed=buffers(others[0], others[1], plan.stages, plan.columns),
            held_ready=plgpu.Barrier(num_arrivals=copies, num_barriers=plan.warpgroups),
            filled=plgpu.Barrier(num_arrivals=copies, num_barriers=plan.stages),
            emptied=plgpu.Barrier(num_arrivals=plan.warpgroups, num_barriers=plan.stages),
            turn=plgpu.Barrier(num_barriers=plan.warpgroups),
        )

    def run(self, own: Tree, others: Tree, out: Terms, scratch: _Scratch) -> None:
        plan, warpgroup = self.plan, lax.axis_index("warpgroup")
        steps, split = self.columns.size // plan.columns, lax.axis_index("split")
        first = lax.div(split * steps, self.splits)
        count = lax.div((split + 1) * steps, self.splits) - first

        @pl.when(warpgroup == plan.warpgroups)
        def _copy() -> None:
            if plan.warpgroups > 1:
                plgpu.set_max_registers(32, action="decrease")

            @pl.loop(0, count + plan.stages)
            def _(step: Array) -> None:
                slot, start = lax.rem(step, plan.stages), (first + step) * plan.columns
                pl.when(step >= plan.stages)(lambda: plgpu.barrier_wait(scratch.emptied.at[slot]))
                pl.when(step < count)(
                    lambda: _fetch(others, start, scratch.streamed, slot, scratch.filled)
                )

        @pl.when(warpgroup < plan.warpgroups)
        def _compute() -> None:
            if plan.warpgroups > 1:
                plgpu.set_max_registers(REGISTERS[plan.warpgroups], action="increase")
            wanted = (lax.axis_index("block") * plan.warpgroups + warpgroup) * HEIGHT
            # A warpgroup past the last row repeats it, to keep the barriers' counts.
            top = jnp.minimum(wanted, self.rows.size - HEIGHT)
            _fetch(own, top, scratch.held, warpgroup, scratch.held_ready)
            plgpu.barrier_wait(scratch.held_ready.at[warpgroup])
            totals = _with_accumulators(
                functools.partial(self.sweep, scratch, top - first * plan.columns, count),
                {name: total.shape[-1] for name, total in self.out_type.weighted.items()},
            )

            @pl.when(wanted < self.rows.size)
            def _store() -> None:
                for ref, total in zip(jax.tree.leaves(out), jax.tree.leaves(totals), strict=True):
                    ref[split, pl.ds(top, HEIGHT)] = total

    def sweep(self, scratch: _Scratch, offset: Array, count: Array, weighted: Tree) -> Terms:
        """Totals `count` tiles. The first row lies `offset` rows after the first column."""
        plan, warpgroup = self.plan, lax.axis_index("warpgroup")
        anchors = self.load(scratch.held, warpgroup, axis=0)
        pieces = scratch.streamed[0]

        def inner_products(slot: Array) -> dict[str, Array]:
            """Ends this warpgroup's turn, and waits for all that it has queued."""

            def multiply(totals: dict[str, Any]) -> dict[str, Array]:
                for name, total in totals.items():
                    columns = [ref.at[slot].transpose((1, 0)) for ref in pieces[name]]
                    _multiply(total, anchors.matrices[name], columns)
                plgpu.barrier_arrive(scratch.turn.at[lax.rem(warpgroup + 1, plan.warpgroups)])
                return {name: total[...] for name, total in totals.items()}

            return _with_accumulators(multiply, dict.fromkeys(pieces, plan.columns))

        def release(slot: Array) -> None:
            plgpu.wgmma_wait(0)
            plgpu.commit_smem()  # Orders our reads before the copy engine's next write.
            plgpu.barrier_arrive(scratch.emptied.at[slot])

        def step(k: Array, carry: Tree) -> Tree:
            scalars, products = carry
            slot = lax.rem(k, plan.stages)
            others = functools.partial(self.load, scratch.streamed, slot, axis=1)
            sums, weights = self.evaluate(products, anchors, others, offset - k * plan.columns)
            scalars = self.tile.merge(scalars, sums)
            plgpu.barrier_wait(scratch.turn.at[warpgroup])
            for name, parts in weights.items():
                _multiply(weighted[name], parts, [ref.at[slot] for ref in pieces[name]])
            if plan.stages == 1:
                release(slot)
            # The last step multiplies its own columns again, which spares the loop a branch.
            following = lax.rem(jnp.minimum(k + 1, count - 1), plan.stages)
            pl.when(k + 1 < count)(lambda: plgpu.barrier_wait(scratch.filled.at[following]))
            products = inner_products(following)
            if plan.stages > 1:
                release(slot)
            return scalars, products

        pl.when(warpgroup > 0)(lambda: plgpu.barrier_wait(scratch.turn.at[warpgroup]))
        plgpu.barrier_wait(scratch.filled.at[0])
        start = jnp.full((HEIGHT,), self.tile.identity, jnp.float32)
        start = plgpu.layout_cast(start, plgpu.Layout.WGMMA.reduce(1))
        carry = dict.fromkeys(self.out_type.scalars, start), inner_products(jnp.int32(0))
        scalars, _ = lax.fori_loop(0, count, step, carry)
        return Terms(scalars, {name: total[...] for name, total in weighted.items()})

    def load(self, buffers: Tree, slot: Array, axis: int) -> Rows:
        """A block with its matrices in shared memory, and its vectors spread over a tile."""
        matrices, words = buffers
        model = (self.rows, self.columns)[axis]._replace(matrices={})
        layout = plgpu.Layout.WGMMA.reduce(1 - axis)
        spread = []
        for k, vector in enumerate(jax.tree.leaves(model)):
            word = plgpu.load(words.at[slot, k], layout=layout)  # type: ignore[call-arg]
            value = lax.bitcast_convert_type(word, vector.dtype)
            value = lax.broadcast_in_dim(value, (HEIGHT, self.plan.columns), [axis])
            spread.append(plgpu.layout_cast(value, plgpu.Layout.WGMMA))
        pieces = {name: [ref.at[slot] for ref in refs] for name, refs in matrices.items()}
        return rebuild(model, spread)._replace(matrices=pieces)

    def evaluate(
        self, products: Tree, anchors: Rows, others: Callable[[], Rows], offset: Array
    ) -> tuple[dict[str, Array], dict[str, list[Array]]]:
        """One tile's totals for each row, and its weights in bfloat16 pieces."""

        def terms(on_diagonal: bool) -> tuple[dict[str, Array], dict[str, list[Array]]]:
            distinct = None
            if on_diagonal:
                shape, layout = (HEIGHT, self.plan.columns), plgpu.Layout.WGMMA
                row, column = (
                    plgpu.broadcasted_iota(jnp.int32, shape, axis, layout=layout) for axis in (0, 1)
                )
                distinct = row + offset != column
            scalars, weighted = self.tile.between(products, anchors, others(), distinct)
            return (
                {name: self.tile.reduce(values, 1) for name, values in scalars.items()},
                {name: _split(w, len(anchors.matrices[name])) for name, w in weighted.items()},
            )

        if not self.within:
            return terms(False)
        crosses = (offset > -HEIGHT) & (offset < self.plan.columns)
        return lax.cond(crosses, lambda: terms(True), lambda: terms(False))


def _fetch(source: Tree, start: Array, target: Tree, slot: Array, barrier: Any) -> None:
    """Copies the rows from `start` on into a slot of shared memory."""
    (matrices, words), (buffers, word_buffer) = source, target
    window = pl.ds(start, word_buffer.shape[-1])
    for name, pieces in matrices.items():
        for piece, buffer in zip(pieces, buffers[name], strict=True):
            plgpu.copy_gmem_to_smem(piece.at[window], buffer.at[slot], barrier.at[slot])
    plgpu.copy_gmem_to_smem(words.at[:, window], word_buffer.at[slot], barrier.at[slot])


def _with_accumulators(body: Callable[[dict[str, Any]], Tree], widths: dict[str, int]) -> Tree:
    """Calls `body` with zeroed tensor-core accumulators. The interpreter takes no empty scope."""
    types = {name: plgpu.ACC((HEIGHT, width), jnp.float32) for name, width in widths.items()}
    return pl.run_scoped(body, types) if types else body({})


def _split(weights: Array, count: int) -> list[Array]:
    pieces = [weights.astype(jnp.bfloat16)]
    while len(pieces) < count:
        weights -= pieces[-1].astype(jnp.float32)
        pieces.append(weights.astype(jnp.bfloat16))
    return pieces
