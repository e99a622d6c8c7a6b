"""Takes every GPU figure of the docs on one Hopper card, offline: first the checks, then the times.

    PYTHONPATH=. python experiments/gpu_figures.py [--parts supcon training ...] [--json FILE]

Each part is a process. They all check and compile at once, and then have the machine in turn.
"""

import argparse
import dataclasses
import itertools
import json
import math
import multiprocessing
import os
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

# JAX and PyTorch share the card, so neither may take it all in advance.
os.environ.update(XLA_PYTHON_CLIENT_PREALLOCATE="false", XLA_PYTHON_CLIENT_MEM_FRACTION="0.92")

import jax
import torch
import torch_losses

from jaxpriv._distributed.process import keep_compilations
from jaxpriv._training.stages import synthetic_stage
from jaxpriv.bench._cases import CONTRASTIVE, DEPENDENCE, Case
from jaxpriv.bench._timing import (
    BATCHES,
    check_loss,
    relative_errors,
    time_calls,
    time_loss,
    time_stage,
)
from jaxpriv.config import Config, preset

SIZES = (8192, 65536)
HUGE = 2**20
BATCH_SIZE = 1024
PREPARATION_SECONDS = 190
Figures = Iterator[dict[str, Any] | None]  # None ends the preparation.


def time_torch(call: Callable[[], Any], seconds: float = 0.2) -> float:
    return time_calls(call, lambda _: torch.cuda.synchronize(), seconds).median


def time_torch_loss(case: Case, ours: Any) -> float | None:
    """None if the matrices do not fit the card."""
    try:
        call = torch_losses.compiled(case, "cuda")
        value, gradients = call()
        errors = relative_errors((value.item(), [g.float().cpu() for g in gradients]), ours)
        if not (errors[0] < 2e-2 and errors[1] < 0.2):  # Its similarities are bfloat16.
            raise SystemExit(f"PyTorch disagrees on {case}: errors {errors}")
        return time_torch(call)
    except torch.OutOfMemoryError:
        return None


def time_jax_loss(case: Case, backend: str) -> float | None:
    """None if the matrices do not fit the card."""
    try:
        return time_loss(case, backend, 0.2).median_seconds
    except jax.errors.JaxRuntimeError as error:
        print(case, backend, str(error)[:200], file=sys.stderr)
        return None


def loss_figures(loss: str) -> Figures:
    for dtype, backend in itertools.product(("bfloat16", "float32"), ("pallas", "xla")):
        check = check_loss(Case(loss, 1500, dtype=dtype), backend)
        yield dataclasses.asdict(check)
        if not check.passed:
            sys.exit(1)
    cases = [Case(loss, n, dtype="bfloat16") for n in SIZES]
    ours = [jax.device_get(case.value_and_grad("pallas")(*case.inputs())) for case in cases]
    work = {cases[0]: ["pallas", "xla", "dense"], cases[1]: ["pallas", "dense"]}
    if loss == "supcon":
        work[Case(loss, HUGE, dtype="bfloat16")] = ["pallas"]
    if loss in ("supcon", "hsic"):
        for n, dtype in ((1024, "bfloat16"), (1024, "float32"), (8192, "float32")):
            work[Case(loss, n, dtype=dtype)] = ["pallas", "xla"]
    for case, backends in work.items():
        for backend in backends:
            if backend != "dense" or case.n == SIZES[0]:  # Tuning the larger one fills the card.
                case.value_and_grad(backend).lower(*case.inputs()).compile()
    torch_losses.compiled(cases[0], "cuda")()
    torch.cuda.empty_cache()
    yield None

    # PyTorch goes first, because it can give its memory back.
    peers = {case: time_torch_loss(case, result) for case, result in zip(cases, ours, strict=True)}
    torch.cuda.empty_cache()
    for case, backends in work.items():
        fused = time_loss(case, "pallas", 0.2)
        figure = {"loss": loss, "n": case.n, "dtype": case.dtype, "pallas": fused.median_seconds}
        figure |= {backend: time_jax_loss(case, backend) for backend in backends[1:]}
        if case in peers:
            fastest = min(filter(None, (figure["dense"], peers[case])), default=None)
            figure |= {"torch": peers[case], "ratio": fastest and fastest / fused.median_seconds}
        yield figure | {"pallas bytes": fused.peak_bytes}


def paper_config() -> Config:
    config = preset("paper", "both")
    schedule = config.encoder.schedule.replace(batch_size=BATCH_SIZE)
    augmentation = config.encoder.augmentation.replace(flip=True)
    return config.replace(
        encoder=config.encoder.replace(schedule=schedule, augmentation=augmentation)
    )


def training_figures() -> Figures:
    stage = synthetic_stage("encoder", paper_config(), BATCHES * BATCH_SIZE)
    state, step = stage.init(), jax.jit(stage.make_step(None), donate_argnums=0)
    batch = jax.device_put(stage.batches.take(stage.batches.positions(0)))

    def on_one_batch() -> Any:
        nonlocal state
        state, metrics = step(state, batch)
        return metrics

    on_one_batch()
    time_stage("", stage, seconds=0)
    yield None
    fed = time_stage("", stage, seconds=3).median_seconds
    unfed = time_calls(on_one_batch, seconds=3).median
    yield {"jaxpriv views/s": 2 * BATCH_SIZE / fed, "waiting for input": 1 - unfed / fed}


def torch_training_figures() -> Figures:
    import torch_training

    torch.backends.cudnn.benchmark = True
    config, workers = paper_config(), len(os.sched_getaffinity(0))
    step = torch_training.encoder_step(config, "cuda")
    ready = torch.randn(2 * BATCH_SIZE, 3, 128, 128, device="cuda")
    step(ready)
    torch.cuda.empty_cache()
    yield None
    yield {"PyTorch views/s, no input": 2 * BATCH_SIZE / time_torch(lambda: step(ready), 2)}
    # The workers deliver in waves, so whole waves are timed, after the first two.
    views, marks = torch_training.loaded_views(config, workers), []
    for _ in range(2):
        for batch in itertools.islice(views, 2 * workers):
            step(batch)
        torch.cuda.synchronize()
        marks.append(time.perf_counter())
    rate = 2 * BATCH_SIZE * 2 * workers / (marks[1] - marks[0])
    yield {"PyTorch views/s": rate, "workers": workers}


def serve(part: str, parent: Connection) -> None:
    parts = {"training": training_figures, "torch training": torch_training_figures}
    with tempfile.TemporaryDirectory() as cache:
        keep_compilations(Path(cache))  # So that a turn starts with its programs compiled.
        for figure in parts[part]() if part in parts else loss_figures(part):
            parent.send(figure)
            if figure is None:
                parent.recv()


def collect(children: list[Any], figures: list[dict[str, Any]], seconds: float) -> list[Any]:
    """Prints figures as they come, and returns the children that then wait for their turn."""
    busy, waiting, deadline = list(children), [], time.time() + seconds
    while busy and time.time() < deadline:
        for child in wait(busy, timeout=1):
            try:
                figure = child.recv()
            except EOFError:
                busy.remove(child)
                continue
            if figure is None:
                busy.remove(child)
                waiting.append(child)
                continue
            figures.append(figure)
            shown = (f"{v:.4g}" if isinstance(v, float) else v for v in figure.values())
            print(*map("{}={}".format, figure, shown), flush=True)
    return waiting


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    everything = ["training", "torch training", *CONTRASTIVE, *DEPENDENCE]
    parser.add_argument("--parts", nargs="+", default=everything, choices=everything)
    parser.add_argument("--json", type=Path)
    options, context, start = parser.parse_args(), multiprocessing.get_context("spawn"), time.time()
    running, figures = {}, []
    for part in options.parts:
        child, parent = context.Pipe()
        running[child] = context.Process(target=serve, args=(part, parent))
        running[child].start()
        parent.close()
    ready = collect(list(running), figures, PREPARATION_SECONDS)
    for child in running.keys() - ready:  # It failed or is late, and would disturb the others.
        running[child].kill()
    for child, process in running.items():
        if child in ready:
            child.send("go")
            collect([child], figures, math.inf)
        process.join()
        if options.json:
            options.json.write_text(json.dumps(figures, indent=1))
    versions = f"jax {jax.__version__}, torch {torch.__version__}"
    print(f"{torch.cuda.get_device_name()}, {versions}, {time.time() - start:.0f} s")
    sys.exit(any(process.exitcode != 0 for process in running.values()))


if __name__ == "__main__":
    main()
