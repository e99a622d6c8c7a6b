"""The fused kernel for Hopper GPUs, in Mosaic GPU.

A block keeps 64 rows per warpgroup in shared memory while one more warpgroup streams the columns
past them. A tile goes from the tensor cores through the tile's mathematics and, as weights, back
into the tensor cores without leaving the registers. The warpgroups drift apart, so that one
multiplies while another takes exponentials. Nothing is added atomically: results repeat exactly.
"""

import dataclasses
import functools
import itertools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.experimental import pallas as pl
from jax.experimental.pallas import mosaic_gpu as plgpu

from jaxpriv.kernels import ring
from jaxpriv.kernels.tile import Rows, Terms, Tile, Tree, pad_rows, rebuild, round_up, unfusable

HEIGHT = 64  # Rows of one warpgroup's matrix instruction.
MULTIPROCESSORS = 132
SHARED_BYTES = 220 * 1024  # Of 227 KiB; the rest is for the vectors and barriers.
# What each computing thread may use, when the copying warpgroup gives up its own.
REGISTERS = {1: 232, 2: 232, 3: 160, 4: 112}

OVERRIDE: dict = {}


@dataclasses.dataclass(frozen=True)
class Plan:
    """The shape of a block's work."""

    warpgroups: int
    columns: int
    stages: int


def obstacle(rows: Rows) -> str | None:
    """Why this kernel cannot take `rows`, if it cannot."""
    if jax.__version_info__ < (0, 11, 2):
        return "needs jax 0.11.2 or later on a GPU"
    if reason := unfusable(rows):
        return reason
    if _plan(rows, Terms({}, rows.matrices)) is None:
        return "has too little shared memory on a GPU for rows this wide in float32"
    return None


def reduce_pairs(tile: Tile, rows: Rows, visitors: Rows | None, interpret: bool = False) -> Terms:
    """Totals `tile` for each of `rows`, over `visitors` or else over the other rows."""
    outputs = tile.outputs(rows)
    plan = _plan(rows, outputs)
    assert plan is not None
    size = round_up(rows.size, max(HEIGHT, plan.columns))
    own = pad_rows(rows, size)
    mine = _operands(own)
    operands = (*mine, *(mine if visitors is None else _operands(pad_rows(visitors, size))))
    blocks = pl.cdiv(size, HEIGHT * plan.warpgroups)
    splits = _splits(blocks, size // plan.columns)
    out_type = Terms(
        {name: jax.ShapeDtypeStruct((splits, size), jnp.float32) for name in outputs.scalars},
        {
            name: jax.ShapeDtypeStruct((splits, size, _padded_width(own, name)), jnp.float32)
            for name in outputs.weighted
        },
    )
    kernel = _Kernel(tile, plan, own, out_type, splits, visitors is None, interpret)
    leaves, structure = jax.tree.flatten(operands)

    def pairs(*refs: Any) -> None:
        inputs, out = refs[: len(leaves)], refs[len(leaves) :]
        body = functools.partial(
            kernel.run, *jax.tree.unflatten(structure, inputs), rebuild(out_type, out)
        )
        pl.run_scoped(body, *kernel.scratch(*mine), collective_axes="warpgroup")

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
        **({"interpret": plgpu.InterpretGPUParams(detect_races=True)} if interpret else {}),  # type: ignore[attr-defined]
    )(*leaves)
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
    if (key := ("b" if outputs.weighted else "f")) in OVERRIDE:
        return Plan(*OVERRIDE[key])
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


@dataclasses.dataclass(frozen=True)
class _Kernel:
    """One block's program. Of `rows` it uses only the structure and the shapes."""

    tile: Tile
    plan: Plan
    rows: Rows
    out_type: Terms
    splits: int
    within: bool
    interpret: bool

    def scratch(self, matrices: Tree, vectors: Array) -> tuple[Any, ...]:
        plan = self.plan
        swizzled = (plgpu.TilingTransform((8, 64)), plgpu.SwizzleTransform(128))

        def buffers(count: int, height: int) -> tuple[Tree, Any]:
            def buffer(piece: Array) -> Any:
                return plgpu.SMEM((count, height, piece.shape[1]), piece.dtype, transforms=swizzled)

            words = plgpu.SMEM((count, len(vectors), height), jnp.int32)
            return jax.tree.map(buffer, matrices), words

        copies = len(jax.tree.leaves(matrices)) + 1
        return (
            buffers(plan.warpgroups, HEIGHT),
            buffers(plan.stages, plan.columns),
            plgpu.Barrier(num_arrivals=copies, num_barriers=plan.warpgroups),
            plgpu.Barrier(num_arrivals=copies, num_barriers=plan.stages),
            plgpu.Barrier(num_arrivals=plan.warpgroups, num_barriers=plan.stages),
        )

    def run(self, *refs: Any) -> None:
        own_matrices, own_words, other_matrices, other_words, out, *scratch = refs
        held, streamed, held_ready, filled, emptied = scratch
        plan, size = self.plan, self.rows.size
        warpgroup = lax.axis_index("warpgroup")
        steps, split = size // plan.columns, lax.axis_index("split")
        first = lax.div(split * steps, self.splits)
        count = lax.div((split + 1) * steps, self.splits) - first

        def fetch(source: Tree, start: Array, target: Tree, slot: Array, barrier: Any) -> None:
            window = pl.ds(start, target[1].shape[-1])
            for piece, buffer in zip(*map(_pieces, (source[0], target[0])), strict=True):
                plgpu.copy_gmem_to_smem(piece.at[window], buffer.at[slot], barrier.at[slot])
            plgpu.copy_gmem_to_smem(source[1].at[:, window], target[1].at[slot], barrier.at[slot])

        @pl.when(warpgroup == plan.warpgroups)
        def _copy() -> None:
            if plan.warpgroups > 1:
                plgpu.set_max_registers(32, action="decrease")

            @pl.loop(0, count + plan.stages)
            def _(step: Array) -> None:
                slot = lax.rem(step, plan.stages)
                pl.when(step >= plan.stages)(lambda: plgpu.barrier_wait(emptied.at[slot]))
                start = (first + step) * plan.columns
                source = (other_matrices, other_words)
                pl.when(step < count)(lambda: fetch(source, start, streamed, slot, filled))

        @pl.when(warpgroup < plan.warpgroups)
        def _compute() -> None:
            if plan.warpgroups > 1:
                plgpu.set_max_registers(REGISTERS[plan.warpgroups], action="increase")
            wanted = (lax.axis_index("block") * plan.warpgroups + warpgroup) * HEIGHT
            # A warpgroup past the last row repeats it, to keep the barriers' counts.
            top = jnp.minimum(wanted, size - HEIGHT)
            fetch((own_matrices, own_words), top, held, warpgroup, held_ready)
            plgpu.barrier_wait(held_ready.at[warpgroup])
            anchors = self.load(held, warpgroup, axis=0)

            def accumulate(weighted: dict[str, Any]) -> None:
                def step(k: Array, scalars: dict[str, Array]) -> dict[str, Array]:
                    slot = lax.rem(k, plan.stages)
                    plgpu.barrier_wait(filled.at[slot])
                    offset = top - (first + k) * plan.columns
                    sums = self.meet(anchors, streamed, slot, offset, weighted)
                    plgpu.commit_smem()  # Orders our reads before the copy engine's next write.
                    plgpu.barrier_arrive(emptied.at[slot])
                    return self.tile.merge(scalars, sums)

                start = jnp.full((HEIGHT,), self.tile.identity, jnp.float32)
                start = plgpu.layout_cast(start, plgpu.Layout.WGMMA.reduce(1))
                scalars = lax.fori_loop(0, count, step, dict.fromkeys(out.scalars, start))
                totals = Terms(scalars, {name: total[...] for name, total in weighted.items()})

                @pl.when(wanted < size)
                def _store() -> None:
                    for refs, values in zip(out, totals, strict=True):
                        for name, ref in refs.items():
                            ref[split, pl.ds(top, HEIGHT)] = values[name]

            widths = {name: total.shape[-1] for name, total in self.out_type.weighted.items()}
            _with_accumulators(accumulate, widths)

    def load(self, buffers: Tree, slot: Array, axis: int) -> Rows:
        """A block with its matrices in shared memory, and its vectors spread over a tile."""
        matrices, words = buffers
        vectors, structure = jax.tree.flatten(self.rows._replace(matrices={}))
        layout = plgpu.Layout.WGMMA.reduce(1 - axis)
        spread = []
        for k, vector in enumerate(vectors):
            word = plgpu.load(words.at[slot, k], layout=layout)  # type: ignore[call-arg]
            value = lax.bitcast_convert_type(word, vector.dtype)
            value = lax.broadcast_in_dim(value, (HEIGHT, self.plan.columns), [axis])
            spread.append(plgpu.layout_cast(value, plgpu.Layout.WGMMA))
        pieces = {name: [ref.at[slot] for ref in refs] for name, refs in matrices.items()}
        return jax.tree.unflatten(structure, spread)._replace(matrices=pieces)

    def meet(
        self, anchors: Rows, streamed: Tree, slot: Array, offset: Array, weighted: dict[str, Any]
    ) -> dict[str, Array]:
        """Computes one tile, whose first row is `offset` rows after its first column."""
        shape = (HEIGHT, self.plan.columns)

        def inner_products(totals: dict[str, Any]) -> dict[str, Array]:
            for name, total in totals.items():
                columns = [ref.at[slot].transpose((1, 0)) for ref in streamed[0][name]]
                _multiply(total, anchors.matrices[name], columns)
            return {name: total[...] for name, total in totals.items()}

        products = _with_accumulators(inner_products, dict.fromkeys(anchors.matrices, shape[1]))

        def evaluate(on_diagonal: bool) -> tuple[dict[str, Array], dict[str, list[Array]]]:
            distinct = None
            if on_diagonal:
                row, column = (
                    plgpu.broadcasted_iota(jnp.int32, shape, axis, layout=plgpu.Layout.WGMMA)
                    for axis in (0, 1)
                )
                distinct = row + offset != column
            others = self.load(streamed, slot, axis=1)
            terms = self.tile.between(products, anchors, others, distinct)
            pieces = {
                name: _split_weights(weights, len(anchors.matrices[name]))
                for name, weights in terms.weighted.items()
            }
            return {name: self.tile.reduce(s, 1) for name, s in terms.scalars.items()}, pieces

        if self.within:
            crosses = (offset > -HEIGHT) & (offset < self.plan.columns)
            scalars, weights = lax.cond(crosses, lambda: evaluate(True), lambda: evaluate(False))
        else:
            scalars, weights = evaluate(False)
        for name, pieces in weights.items():
            _multiply(weighted[name], pieces, [ref.at[slot] for ref in streamed[0][name]])
        if weights:
            plgpu.wgmma_wait(0)
        return scalars


def _with_accumulators(body: Callable[[dict[str, Any]], Tree], widths: dict[str, int]) -> Tree:
    """Calls `body` with zeroed tensor-core accumulators. The interpreter takes no empty scope."""
    types = {name: plgpu.ACC((HEIGHT, width), jnp.float32) for name, width in widths.items()}
    return pl.run_scoped(body, types) if types else body({})


def _pieces(matrices: dict[str, list[Any]]) -> list[Any]:
    return [piece for name in sorted(matrices) for piece in matrices[name]]


def _split_weights(weights: Array, count: int) -> list[Array]:
    pieces = [weights.astype(jnp.bfloat16)]
    while len(pieces) < count:
        weights -= pieces[-1].astype(jnp.float32)
        pieces.append(weights.astype(jnp.bfloat16))
    return pieces
