"""The one training loop: resume, step, log, save."""

import contextlib
import itertools
import math
import time
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np

from jaxpriv.errors import JaxprivError
from jaxpriv.progress import Progress, quiet
from jaxpriv.runs.checkpoints import Checkpoints
from jaxpriv.runs.folder import PROFILE, Run
from jaxpriv.runs.metrics import metrics_log
from jaxpriv.runs.places import staged
from jaxpriv.training import hosts
from jaxpriv.training.devices import Devices, run_steps
from jaxpriv.training.signals import Stopped, on_first_signal
from jaxpriv.training.stages import Stage
from jaxpriv.training.state import Metrics, State

_SECONDS_PER_REPORT = 1.0
SECONDS_PER_CHECKPOINT = 60.0


def fit(
    stage: Stage,
    run: Run,
    devices: Devices,
    *,
    start_from: Callable[[State], State] | None = None,
    progress: Progress | None = None,
    profile: bool = False,
    checkpoint_every: float = SECONDS_PER_CHECKPOINT,
) -> State:
    """Trains a stage to its end, from the run's last checkpoint if there is one.

    The hosts wait for the devices and for each other about once a second, to look for NaN and
    signals. The leading host alone logs and saves.

    Args:
        start_from: Changes the first state of a new run, as pretrained weights do.
        profile: Trace the steps between the second report and the third into the run folder.
        checkpoint_every: Seconds between saves.

    Raises:
        Stopped: On every host, after Ctrl-C or SIGTERM on any.
    """
    report = progress or quiet
    task, leads = f"Training the {stage.name}", hosts.is_leader()
    state = _restore(stage, run)
    if state is None:
        state = stage.init() if start_from is None else start_from(stage.init())
    done, stop = int(state.step), 0
    report(task, done, stage.steps)
    if done >= stage.steps:
        return jax.device_get(state)

    signals: list[int] = []
    with contextlib.ExitStack() as held:
        held.enter_context(on_first_signal(signals.append))
        if leads:
            log = held.enter_context(metrics_log(run, stage.name, done))
            checkpoints = held.enter_context(Checkpoints(run.checkpoints(stage.name)))

        def save(done: int, state: State) -> None:
            # A copy, since the save goes on in the background while the state is donated.
            copy = jax.tree.map(np.array, state)
            _require_finite(copy, "weights", stage, done)
            run.confirm_lock()
            log.publish()
            checkpoints.save(done, copy)

        calls = run_steps(stage, state, devices)
        calls_per_report, saved_at = 1, time.monotonic()
        for window in itertools.count():
            first, began, pending = done, time.monotonic(), []
            with _trace(run, stage, profile and leads and window == 2):
                for done, state, metrics in itertools.islice(calls, calls_per_report):  # noqa: B007
                    pending.append(metrics)
                means = _means(pending)
            seconds = time.monotonic() - began
            _require_finite(means, "loss", stage, done)
            report(task, done, stage.steps)
            is_due = time.monotonic() - saved_at >= checkpoint_every or done == stage.steps
            if leads:
                speed = (done - first) * stage.batches.size / seconds
                log.add(done, means | {"rows_per_second": speed})
                if is_due:
                    save(done, state)
                    saved_at = time.monotonic()
            fitting = len(pending) * min(_SECONDS_PER_REPORT, checkpoint_every) / seconds
            if profile and window < 2:
                fitting = 1  # Even a short stage then reaches its trace.
            # After the leader's work, so that its failure finds the others here and not in a step.
            wishes = hosts.exchange([math.ceil(fitting), max(signals, default=0)])
            calls_per_report = max(1, wishes[0][0])
            stop = max(number for _, number in wishes)
            if stop and leads and not is_due:
                save(done, state)
            if stop or done == stage.steps:
                break
    hosts.exchange()  # No host leaves before the last save is whole.
    if stop := stop or max(signals, default=0):
        raise Stopped(
            stop,
            f"Stopped at step {done} of the {stage.name}'s {stage.steps}, and saved in "
            f"{run.folder}. Run the same command to go on.",
        )
    return jax.device_get(state)


def _restore(stage: Stage, run: Run) -> State | None:
    state = None
    if hosts.from_leader(lambda: run.has_checkpoint(stage.name)):
        with Checkpoints(run.checkpoints(stage.name), read_only=True) as checkpoints:
            state = checkpoints.restore(like=jax.eval_shape(stage.init))
    if len(set(steps := hosts.exchange(state and int(state.step)))) > 1:
        raise JaxprivError(
            f"The hosts see different checkpoints in {run.folder}, of steps {steps}. "
            "Run the same command again once its file system has caught up."
        )
    return state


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


@contextlib.contextmanager
def _trace(run: Run, stage: Stage, wanted: bool) -> Iterator[None]:
    with contextlib.ExitStack() as held:
        if wanted:
            folder = held.enter_context(staged(run.folder)) / PROFILE / stage.name
            held.enter_context(jax.profiler.trace(folder, create_perfetto_trace=True))
        yield
