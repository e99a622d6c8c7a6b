"""A stage's metrics, as JSON lines and as TensorBoard's events."""

import contextlib
import json
import time
from collections.abc import Iterator, Mapping
from pathlib import Path
from typing import Any

from tensorboard.compat.proto.event_pb2 import Event
from tensorboard.summary.writer.record_writer import RecordWriter

from jaxpriv.runs.folder import METRICS, TENSORBOARD, Run
from jaxpriv.runs.places import in_bucket, staged, upload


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
