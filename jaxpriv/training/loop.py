"""The one training loop: resume, step, log, save."""

import contextlib
import itertools
import math
import signal
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TYPE_CHECKING, Any

import jax
import numpy as np

from jaxpriv.errors import JaxprivError
from jaxpriv.runs.checkpoints import Checkpoints
from jaxpriv.training.devices import Devices, run_steps
from jaxpriv.training.stages import Stage
from jaxpriv.training.state import Metrics, State

if TYPE_CHECKING:
    from jaxpriv.runs.folder import Run

_SECONDS_PER_REPORT = 1.0
_SECONDS_PER_CHECKPOINT = 60.0


class Stopped(KeyboardInterrupt):
    """Training was asked to stop, and has saved its state."""

    def __init__(self, signal_number: int, message: str) -> None:
        super().__init__(message)
        self.signal_number = signal_number


def fit(
    stage: Stage,
    run: "Run",
    devices: Devices,
    *,
    start_from: Callable[[State], State] | None = None,
    progress: Callable[[str, int, int], None] | None = None,
    profile: bool = False,
) -> State:
    """Trains a stage to its end, from the run's last checkpoint if there is one.

    The host waits for the devices about once a second, to log and to look for NaN and signals.

    Args:
        start_from: Changes the first state of a new run, as pretrained weights do.
        profile: Trace the steps between the second report and the third into the run folder.

    Raises:
        Stopped: After Ctrl-C or SIGTERM.
    """
    report = progress or (lambda task, done, total: None)
    task = f"Training the {stage.name}"
    with Checkpoints(run.checkpoints(stage.name)) as checkpoints:
        state = checkpoints.restore(like=jax.eval_shape(stage.init))
        if state is None:
            state = stage.init() if start_from is None else start_from(stage.init())
        done = int(state.step)
        run.forget_metrics(stage.name, after=done)
        report(task, done, stage.steps)
        calls = run_steps(stage, state, devices)
        calls_per_report, saved_at = 1, time.monotonic()
        with _stop_requests() as stop:
            for window in itertools.count():
                if done >= stage.steps:
                    break
                first, began, pending = done, time.monotonic(), []
                with _trace(run.folder / "profile" / stage.name, profile and window == 2):
                    for done, state, metrics in itertools.islice(calls, calls_per_report):  # noqa: B007
                        pending.append(metrics)
                    means = _means(pending)
                seconds = time.monotonic() - began
                calls_per_report = math.ceil(len(pending) * _SECONDS_PER_REPORT / seconds)
                if profile and window < 2:
                    calls_per_report = 1  # Even a short stage then reaches its trace.
                _require_finite(means, "loss", stage, done)
                speed = (done - first) * stage.batches.size / seconds
                run.log_metrics(stage.name, done, means | {"rows_per_second": speed})
                report(task, done, stage.steps)
                stopping = bool(stop)
                is_due = time.monotonic() - saved_at >= _SECONDS_PER_CHECKPOINT
                if stopping or is_due or done == stage.steps:
                    # A copy, since the save goes on in the background while the state is donated.
                    copy = jax.tree.map(np.array, state)
                    _require_finite(copy, "weights", stage, done)
                    checkpoints.save(done, copy)
                    saved_at = time.monotonic()
                if stopping:
                    break
            checkpoints.wait()
    if stop:
        raise Stopped(
            stop[0],
            f"Stopped at step {done} of the {stage.name}'s {stage.steps}, and saved in "
            f"{run.folder}. Run the same command to go on.",
        )
    return jax.device_get(state)


def _means(pending: list[Metrics]) -> dict[str, float]:
    fetched = jax.device_get(pending)
    return {name: float(np.mean([each[name] for each in fetched])) for name in fetched[0]}


def _require_finite(tree: Any, what: str, stage: Stage, done: int) -> None:
    if not all(np.isfinite(leaf).all() for leaf in jax.tree.leaves(tree)):
        raise JaxprivError(
            f"The {stage.name}'s {what} became NaN or infinite by step {done} of {stage.steps}. "
            "No checkpoint took it. Lower the learning rate or a defence's weight, or raise the "
            "temperature."
        )


def _trace(folder: Path, wanted: bool) -> contextlib.AbstractContextManager:
    if not wanted:
        return contextlib.nullcontext()
    return jax.profiler.trace(folder, create_perfetto_trace=True)


@contextlib.contextmanager
def _stop_requests() -> Iterator[list[int]]:
    """Collects the first SIGINT or SIGTERM in a list. A second one acts as it usually does."""
    received: list[int] = []
    can_handle = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGINT, signal.SIGTERM) if can_handle else ()

    def restore() -> None:
        for number, handler in usual.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def collect(number: int, frame: Any) -> None:
        received.append(number)
        restore()

    usual = {number: signal.signal(number, collect) for number in numbers}
    try:
        yield received
    finally:
        restore()
