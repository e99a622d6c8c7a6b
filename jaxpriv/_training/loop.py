"""The one training loop: resume, step, log, save."""

import contextlib
import itertools
import json
import math
import time
from collections.abc import Callable, Iterator, Mapping
from pathlib import Path
from typing import Any

import jax
import numpy as np
from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.summary.writer.record_writer import RecordWriter

from jaxpriv._checkpoints import Checkpoints
from jaxpriv._distributed import hosts
from jaxpriv._distributed.hosts import Stopped, on_first_signal
from jaxpriv._io import in_bucket, staged, upload
from jaxpriv._progress import Progress, quiet
from jaxpriv._runs import METRICS, PROFILE, TENSORBOARD, Run
from jaxpriv._training.devices import Devices, run_steps
from jaxpriv._training.stages import Stage
from jaxpriv._training.state import Metrics, State
from jaxpriv.errors import JaxprivError


class MetricsLog:
    """Appends to the files of a local folder. A bucket's cannot grow, so it gets copies."""

    def __init__(self, run: Run, local: Path, stage: str, start: int) -> None:
        self._run, self._local, self._stage, self._start = run, local, stage, start
        self._lines = local / METRICS
        self._events: Path | None = None
        if in_bucket(run.folder):
            self._lines.write_bytes(run.read_file(METRICS) or b"")
        self._cut_lines()

    def add(self, step: int, metrics: Mapping[str, float]) -> None:
        with self._lines.open("a") as file:
            file.write(json.dumps({"stage": self._stage, "step": step, **metrics}) + "\n")
        if self._events is None:
            # TensorBoard reads a folder's files in order of name.
            name = f"events.out.tfevents.{time.time_ns()}"
            self._events = self._local / TENSORBOARD / self._stage / name
            self._events.parent.mkdir(parents=True, exist_ok=True)
            self._add_event(file_version="brain.Event:2")
            # This has TensorBoard drop what a killed run logged from here on.
            self._add_event(step=self._start + 1, session_log={"status": "START"})
        values = [{"tag": name, "simple_value": value} for name, value in metrics.items()]
        self._add_event(step=step, summary={"value": values})

    def publish(self) -> None:
        """Brings a bucket's copies up to date."""
        if in_bucket(self._run.folder):
            upload(self._local, self._run.folder)

    def _add_event(self, **fields: Any) -> None:
        assert self._events is not None
        with self._events.open("ab") as file:
            RecordWriter(file).write(Event(wall_time=time.time(), **fields).SerializeToString())

    def _cut_lines(self) -> None:
        """Cuts off what a killed run logged past its last checkpoint, since that runs again."""
        with self._lines.open("a+b") as file:
            file.seek(0)
            for line in iter(file.readline, b""):
                entry = json.loads(line) if line.endswith(b"\n") else None
                if entry is None or (entry["stage"] == self._stage and entry["step"] > self._start):
                    file.truncate(file.tell() - len(line))
                    break


@contextlib.contextmanager
def metrics_log(run: Run, stage: str, start: int) -> Iterator[MetricsLog]:
    """The log of a stage that goes on after ``start`` steps."""
    with staged(run.folder) as local:
        yield MetricsLog(run, local, stage, start)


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
