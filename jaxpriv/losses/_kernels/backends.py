"""Runs one pass over all pairs of a batch, on the back end and the devices asked for."""

import dataclasses
import functools
import threading
from collections.abc import Callable
from typing import Any, Literal, NoReturn

import jax
import jax.numpy as jnp
from jax import lax
from jax.extend.core import Primitive
from jax.interpreters import mlir

from jaxpriv.losses._kernels import panels, ring, xla
from jaxpriv.losses._kernels.tile import Rows, Terms, Tile, Tree

# The last two run a fused kernel in Pallas's interpreter, on any machine and very slowly.
Backend = Literal["auto", "xla", "pallas", "interpret_gpu", "interpret_tpu"]

# Where the fused kernel has been run, found right and measured faster than XLA.
MEASURED_CARD = "NVIDIA H100"
MEASURED_JAX = (0, 11, 2)
MEASURED_ROWS = 8192  # And more. At 1,024 XLA was the faster.
MEASURED_WIDTHS = range(65, 129)  # The kernel pads all of these to 128.


@dataclasses.dataclass(frozen=True)
class Placement:
    """Where the pairs are computed."""

    backend: Backend
    axis_name: ring.AxisName


def reduce_pairs(
    tile: Tile, rows: Rows, placement: Placement, *, keep: bool = False, kept: Tree = None
) -> tuple[Terms, Tree]:
    """Totals `tile` for each of this device's rows, over all other rows of the whole batch.

    With `keep`, the second result saves work when a later pass over the same matrices gets it
    as `kept`.
    """
    rows = ring.varying_like(rows, rows)
    is_fused = placement.backend != "xla" and (
        placement.backend != "auto" or _measured_faster(tile, rows)
    )
    names: frozenset[str] = frozenset()
    if keep and not is_fused:
        names = xla.worth_keeping(rows, rows.size * ring.device_count(placement.axis_name))

    def meet(visitors: Rows | None, known: Tree) -> tuple[Terms, Tree]:
        if is_fused:
            return _fused(placement.backend, _Job(tile, False), rows, visitors), None
        if visitors is None:
            return xla.reduce_pairs(tile, rows, names, known)
        totals, _, known = panels.reduce_across(tile, rows, visitors, names, known)
        return totals, known

    def visit(totals: Terms, visitors: Rows, known: Tree) -> tuple[Terms, Tree]:
        terms, known = meet(visitors, known)
        return tile.merge(totals, terms), known

    kept_own, kept_visits = kept or (None, None)
    totals, kept_own = meet(None, kept_own)
    totals, kept_visits = ring.host_visitors(visit, totals, rows, kept_visits, placement.axis_name)
    return totals, (kept_own, kept_visits)


def has_whole_rows(placement: Placement) -> bool:
    """Whether `reduce_across` would meet all the columns in each of XLA's panels."""
    return placement.backend in ("auto", "xla") and ring.device_count(placement.axis_name) == 1


def reduce_across(
    placement: Placement, tile: Tile, rows: Rows, columns: Rows, kept: Tree
) -> tuple[Terms, Terms, Tree]:
    """Totals a symmetric `tile` between two batches, for this device's rows and for its columns.

    The columns' weighted totals are transposed. The last result saves work when a later pass gets
    it as `kept`. No fused kernel has been timed on this, so `"auto"` takes none.
    """
    rows, columns = ring.varying_like((rows, columns), (rows, columns))
    if has_whole_rows(placement):
        keep = xla.worth_keeping(rows, columns.size) if kept is None else frozenset()
        return panels.reduce_across(tile, rows, columns, keep, kept)

    def meet(visitors: Rows) -> tuple[Terms, Terms]:
        if placement.backend in ("auto", "xla"):
            return _Job(tile, True).walk(rows, visitors)
        return _fused(placement.backend, _Job(tile, True), rows, visitors)

    if ring.device_count(placement.axis_name) == 1:
        return *meet(columns), None
    return *ring.exchange(meet, tile.merge, columns, placement.axis_name), None


@dataclasses.dataclass(frozen=True)
class _Job:
    """A block's totals over its visitors or else over itself, and with `both` theirs too."""

    tile: Tile
    both: bool

    def walk(self, rows: Rows, visitors: Rows | None) -> Tree:
        """With XLA's walkers."""
        if visitors is None:
            return xla.reduce_pairs(self.tile, rows, frozenset(), None)[0]
        totals = panels.reduce_across(self.tile, rows, visitors, frozenset(), None)
        return totals[:2] if self.both else totals[0]

    def stream(self, kernel: Callable[..., Terms], rows: Rows, visitors: Rows | None) -> Tree:
        """With a kernel that totals the rows alone."""
        tile, totals = self.tile, kernel(self.tile, rows, visitors)
        if not self.both:
            return totals
        if tile.one_sided:
            if not totals.weighted:
                return totals, Terms({}, {})
            tile = Tile(lambda *inputs: self.tile.terms(*inputs)._replace(scalars={}))
        return totals, xla.turned(kernel(tile, visitors, rows))


def _measured_faster(tile: Tile, rows: Rows) -> bool:
    widths = [matrix.shape[1] for matrix in rows.matrices.values()]
    return (
        jax.local_devices()[0].device_kind.startswith(MEASURED_CARD)
        and jax.__version_info__[:3] == MEASURED_JAX
        and rows.size >= MEASURED_ROWS
        and bool(widths)
        and all(width in MEASURED_WIDTHS for width in widths)
        and len(tile.outputs(rows).weighted) <= 1  # Two gradients at once spill registers.
    )


def _fused(backend: Backend, job: _Job, rows: Rows, visitors: Rows | None) -> Tree:
    """Does the job with a fused kernel. Where there is none, `"auto"` takes XLA."""
    from jaxpriv.losses._kernels import gpu, tpu  # Pallas is slow to import.

    if backend in ("interpret_gpu", "interpret_tpu"):
        kernel = gpu if backend == "interpret_gpu" else tpu
        if reason := kernel.obstacle(rows):
            raise ValueError(f"backend={backend!r} {reason}")
        run = functools.partial(job.stream, functools.partial(kernel.reduce_pairs, interpret=True))
        return _interpret(run, job.walk, rows, visitors)

    def on(kernel: Any) -> Callable:
        reason = "runs on Hopper GPUs and on TPUs only" if kernel is None else kernel.obstacle(rows)
        if not reason:
            return functools.partial(job.stream, kernel.reduce_pairs)
        return job.walk if backend == "auto" else functools.partial(_refuse, reason, job.walk)

    # A machine without a GPU may be exporting for one.
    is_other_gpu = getattr(jax.local_devices()[0], "compute_capability", "9.0") != "9.0"
    branches = {"cuda": on(None if is_other_gpu else gpu), "default": on(None)}
    if backend == "pallas":
        branches["tpu"] = on(tpu)
    return lax.platform_dependent(rows, visitors, **branches)


_INTERPRETER = threading.Lock()


def _interpret(run: Callable, plain: Callable, rows: Rows, visitors: Rows | None) -> Tree:
    """Interprets one device's call at a time.

    Left to themselves the interpreters make the devices wait for each other, which deadlocks
    with a collective that one of them has entered first.
    """
    run = jax.jit(run)

    def alone(*blocks: Tree) -> Terms:
        with _INTERPRETER:
            return jax.device_get(run(*jax.device_get(blocks)))

    shapes = jax.eval_shape(plain, rows, visitors)
    totals = jax.pure_callback(alone, shapes, rows, visitors, vmap_method="sequential")
    return ring.varying_like(totals, rows)


# The platform is known only when the program is lowered, so that is when a refusal is raised.
_refusal = Primitive("jaxpriv_refusal")
_refusal.def_abstract_eval(lambda reason: jax.core.ShapedArray((), jnp.float32))


def _raise_refusal(context: Any, reason: str) -> NoReturn:
    platforms = ", ".join(context.platforms or context.module_context.platforms)
    raise ValueError(
        f"backend='pallas' cannot be compiled for {platforms}: it {reason}. Use backend='auto'."
    )


mlir.register_lowering(_refusal, _raise_refusal)


def _refuse(reason: str, plain: Callable, *blocks: Tree) -> Tree:
    refusal = _refusal.bind(reason=reason)
    return jax.tree.map(lambda total: total + refusal, plain(*blocks))
