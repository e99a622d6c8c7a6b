"""The ten losses against float64, and against dense XLA, `torch.compile` and Inf-CL."""

import contextlib
import dataclasses
import functools
import itertools
import time
from collections.abc import Callable
from typing import Any

import jax
import numpy as np
import torch
import torch._functorch.config
import torch_losses

from gpu.card import DEVICE, REHEARSAL, time_torch
from gpu.turns import Figure, Steps
from jaxpriv import losses
from jaxpriv.bench._cases import TWO_TOWERS, Case
from jaxpriv.bench._timing import check_loss, relative_errors, time_calls

SIZES = (256, 512) if REHEARSAL else (8192, 65536)
WIDTHS = (128,) if REHEARSAL else (128, 512, 1024)
HUGE = 1024 if REHEARSAL else 2**20
CHECKED_ROWS = 200 if REHEARSAL else 1500


def checks(loss: str) -> Steps:
    kinds = [(128, "bfloat16"), (128, "float32"), (520, "bfloat16")]
    for (d, dtype), backend, hard in itertools.product(kinds, ("pallas", "xla"), (False, True)):
        if backend == "xla" or not (REHEARSAL or d > 256):
            case = Case(loss, CHECKED_ROWS, d, dtype, hard=hard)
            yield {"d": d}, lambda c=case, b=backend: dataclasses.asdict(check_loss(c, b))


def _inf_cl(a: torch.Tensor, b: torch.Tensor, *, loss: str) -> torch.Tensor:
    from inf_cl import cal_flash_loss

    a, b = (torch.nn.functional.normalize(each.float(), dim=1) for each in (a, b))
    scale, pairs = (1 / 0.07, [(a, b), (b, a)]) if loss == "clip" else (10.0, [(a, b)])
    head = min(a.shape[1], 256)
    return sum(cal_flash_loss(*p, scale=scale, head_dim=head).mean() for p in pairs) / len(pairs)


class Cell:
    """One case, with all that computes it."""

    def __init__(self, case: Case) -> None:
        self.case = case
        self.programs: dict[str, Callable] = {}
        self.peers: dict[str, Callable] = {}
        self.inputs = jax.device_put(case.inputs())

    def compile(self, backend: str) -> None:
        self.programs[backend] = self.case.value_and_grad(backend).lower(*self.inputs).compile()
        if backend == "auto":
            self.ours = jax.device_get(self.programs[backend](*self.inputs))

    def compile_peer(self, name: str) -> None:
        peer = functools.partial(_inf_cl, loss=self.case.loss)
        self.peers[name] = (
            torch_losses.compiled(self.case, DEVICE)
            if name == "torch"
            else torch_losses.value_and_grad(peer, self.case, DEVICE)
        )
        with contextlib.suppress(torch.OutOfMemoryError):
            if name == "torch" or self.case.n == SIZES[0]:
                self.peers[name]()

    def time_peer(self, call: Callable) -> float:
        value, gradients = call()
        errors = relative_errors((value.item(), [g.float().cpu() for g in gradients]), self.ours)
        if not (errors[0] < 2e-2 and errors[1] < 0.2):  # Its similarities are bfloat16.
            raise ValueError(f"The peer disagrees, with errors of {errors}.")
        return time_torch(call)

    def time_peers(self) -> None:
        self.seconds = {name: self.time_peer(call) for name, call in self.peers.items()}

    def time(self) -> Figure:
        seconds = {
            name: time_calls(functools.partial(program, *self.inputs), seconds=0.15).median
            for name, program in self.programs.items()
        } | self.seconds
        dense = min(seconds.get("dense", np.inf), seconds["torch"])
        figure = {name: 1e3 * each for name, each in seconds.items()}
        return figure | {"ratio": dense / seconds["auto"]}


def times(loss: str) -> Steps:
    """In milliseconds. Dense XLA's float32 matrices do not fit the card at the larger size."""
    # Compiling must not fill the card, so there PyTorch runs out of memory as soon as it is done.
    torch._functorch.config.force_non_lazy_backward_lowering = True
    limit = (lambda _: None) if REHEARSAL else torch.cuda.set_per_process_memory_fraction
    limit(0.03)
    cells = {
        (n, d): Cell(Case(loss, n, d, "bfloat16")) for n, d in itertools.product(SIZES, WIDTHS)
    }
    names = {(n, d): {"loss": loss, "n": n, "d": d} for n, d in cells}
    for key, cell in cells.items():
        is_narrow = key[1] <= 256 and not REHEARSAL
        other = ["pallas" if loss in TWO_TOWERS else "xla"] * is_narrow  # What "auto" is not.
        for backend in ["auto", *other, *["dense"] * (key[0] == SIZES[0])]:
            yield names[key], functools.partial(cell.compile, backend)
        for peer in ("torch", "Inf-CL")[: 2 if loss == "clip" and not REHEARSAL else 1]:
            yield names[key], functools.partial(cell.compile_peer, peer)
    torch.cuda.empty_cache()
    yield None
    limit(1.0)
    for key, cell in cells.items():  # PyTorch goes first, because it can give its memory back.
        yield names[key], cell.time_peers
    torch.cuda.empty_cache()
    for key, cell in cells.items():
        yield names[key], cell.time


def huge_batch() -> Steps:
    """CLIP on rows whose loss is known: 512 classes, each with a direction of its own."""
    shape = jax.ShapeDtypeStruct((HUGE, 512), "bfloat16")
    made: dict[str, Any] = {}

    def prepare() -> None:
        made["program"] = jax.jit(jax.value_and_grad(losses.clip, (0, 1))).lower(shape, shape)

    def take() -> Figure:
        program = made["program"].compile()
        rows = jax.nn.one_hot(jax.numpy.arange(HUGE) % 512, 512, dtype="bfloat16")
        value = float(jax.block_until_ready(program(rows, rows))[0])
        wanted = np.log(HUGE / 512 * (1 + 511 * np.exp(-1 / 0.07)))
        # Zeros multiply faster, so the time is taken on Gaussian rows.
        a, b = (jax.random.normal(jax.random.key(k), shape.shape, shape.dtype) for k in (0, 1))
        jax.block_until_ready((a, b))
        start = time.perf_counter()
        jax.block_until_ready(program(a, b))
        seconds, memory = time.perf_counter() - start, program.memory_analysis()
        held = (
            memory.temp_size_in_bytes + memory.argument_size_in_bytes + memory.output_size_in_bytes
        )
        error = abs(value / wanted - 1)
        return {"seconds": seconds, "GB": held / 1e9, "error": error, "passed": bool(error < 1e-4)}

    names = {"loss": "clip", "n": HUGE, "d": 512}
    yield names, prepare
    yield None
    yield names, take
