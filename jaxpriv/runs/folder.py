"""A run folder: what it was trained with, who may write to it, and its log."""

import contextlib
import json
import re
import shutil
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import filelock

from jaxpriv.errors import JaxprivError

FORMAT = 1
_RECORD, _METRICS, _CHECKPOINTS, _LOCK = "run.json", "metrics.jsonl", "checkpoints", ".lock"
_WRITTEN = (_RECORD, _METRICS, _CHECKPOINTS, "profile", "audit.json", "report.html")


@dataclass(frozen=True)
class Run:
    """A folder, and the ``record`` of the settings and data that it belongs to."""

    folder: Path
    record: Mapping[str, Any]

    def checkpoints(self, name: str) -> Path:
        return self.folder / _CHECKPOINTS / name

    def has_checkpoint(self, name: str = "*") -> bool:
        """Whether a save was completed. Orbax gives an unfinished one a longer name."""
        return any(p.name.isdecimal() for p in (self.folder / _CHECKPOINTS).glob(f"{name}/*"))

    def log_metrics(self, stage: str, step: int, metrics: Mapping[str, float]) -> None:
        with (self.folder / _METRICS).open("a") as file:
            file.write(json.dumps({"stage": stage, "step": step, **metrics}) + "\n")

    def forget_metrics(self, stage: str, after: int) -> None:
        """Cuts off what a killed run logged past its last checkpoint, since that runs again."""
        with (self.folder / _METRICS).open("a+b") as file:
            file.seek(0)
            for line in iter(file.readline, b""):
                entry = json.loads(line) if line.endswith(b"\n") else None
                if entry is None or (entry["stage"] == stage and entry["step"] > after):
                    file.truncate(file.tell() - len(line))
                    break


def open_run(folder: Path) -> Run:
    """An existing run, for reading."""
    path = folder / _RECORD
    if not path.is_file():
        state = f"has no {_RECORD}, so it is not a run folder" if folder.exists() else "is missing"
        raise JaxprivError(f"{folder} {state}.")
    try:
        record = json.loads(path.read_text("utf-8"))
        version = record["format"]
    except (ValueError, KeyError, TypeError) as error:
        raise JaxprivError(f"{path} is damaged or was not written by jaxpriv: {error}") from error
    if version != FORMAT:
        raise JaxprivError(
            f"{folder} has format {version}, and this jaxpriv reads format {FORMAT}. Upgrade it."
        )
    return Run(folder, record)


def check_out_folder(folder: Path) -> None:
    """Refuses, before any work, a place where no folder can or should be made."""
    # A path reads gs://bucket as a local folder called "gs:", which goes when a cloud VM does.
    if re.match(r"\w{2,}:/", folder.as_posix()):
        raise JaxprivError("--out must be a local folder, not a URL. Copy the folder afterwards.")
    if any(place.is_file() for place in (folder, *folder.parents)):
        raise JaxprivError(f"--out must be a folder, but a file is in the way of {folder}.")


@contextlib.contextmanager
def claim_run(folder: Path, record: Mapping[str, Any]) -> Iterator[Run]:
    """Locks a folder for a new run, or for going on with one that has the same record.

    A run that fails before its first checkpoint leaves nothing behind.
    """
    check_out_folder(folder)
    run = Run(folder, json.loads(json.dumps({"format": FORMAT, **record})))
    is_new = not folder.exists()
    folder.mkdir(parents=True, exist_ok=True)
    try:
        # The system drops this lock when its holder dies.
        lock = filelock.FileLock(folder / _LOCK).acquire(blocking=False)
    except filelock.Timeout:
        raise JaxprivError(f"Another run is using {folder}.") from None
    with lock:
        _refuse_other_work(run)
        try:
            if not run.has_checkpoint():
                draft = folder / f".{_RECORD}.draft"
                draft.write_text(json.dumps(run.record, indent=2) + "\n", "utf-8")
                draft.replace(folder / _RECORD)
            yield run
        finally:
            if not run.has_checkpoint():
                _remove_unsaved(folder, is_new)


def _refuse_other_work(run: Run) -> None:
    if not (run.folder / _RECORD).exists():
        if taken := [name for name in _WRITTEN if (run.folder / name).exists()]:
            raise JaxprivError(
                f"{run.folder} is not a run folder, and its {taken[0]} would be overwritten. "
                "Choose another --out."
            )
        return
    earlier = open_run(run.folder)
    if run.has_checkpoint() and (found := list(_differences(earlier.record, run.record))):
        raise JaxprivError(
            f"{run.folder} holds another run: {'; '.join(found)}. "
            "To resume it, use the same settings and data. For a new run, choose another --out."
        )


def _differences(was: Any, now: Any, name: str = "") -> Iterator[str]:
    if isinstance(was, dict) and isinstance(now, dict):
        for key in was | now:
            yield from _differences(was.get(key), now.get(key), f"{name}.{key}" if name else key)
    elif was != now:
        yield f"{name} was {was!r:.200} and is now {now!r:.200}"


def _remove_unsaved(folder: Path, is_new: bool) -> None:
    shutil.rmtree(folder / _CHECKPOINTS, ignore_errors=True)
    shutil.rmtree(folder / "profile", ignore_errors=True)
    for name in (_METRICS, _RECORD):
        (folder / name).unlink(missing_ok=True)
    if is_new:
        with contextlib.suppress(OSError):
            (folder / _LOCK).unlink(missing_ok=True)
            folder.rmdir()
