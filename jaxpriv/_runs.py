"""A run folder: what it was trained with, and who may write to it."""

import contextlib
import json
import secrets
import threading
import time
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import filelock

from jaxpriv._io import check_out_folder, in_bucket, locate, reaching, remove, write_whole
from jaxpriv.errors import JaxprivError

NAME = ".lock"
_SECONDS_PER_RENEWAL = 5.0
_RENEWALS_MISSED_BY_THE_DEAD = 6


@contextlib.contextmanager
def lock(folder: Path) -> Iterator[Callable[[], None]]:
    """Holds a folder, and yields a function that raises if another run has since taken it."""
    if in_bucket(folder):
        with contextlib.closing(Lease(folder)) as lease:
            yield lease.confirm
        return
    try:
        # The system drops this lock when its holder dies.
        held = filelock.FileLock(folder / NAME).acquire(blocking=False)
    except filelock.Timeout:
        raise _in_use(folder) from None
    with held:
        yield lambda: None


class Lease:
    """A lock for a bucket: an object that its holder keeps rewriting.

    One that stays unchanged for long was left by a dead run, so no two clocks are compared. Each
    write is conditional on the version last seen, so of two claimants only one succeeds.
    """

    def __init__(self, folder: Path) -> None:
        import tensorstore

        self._folder, self._holder = folder, secrets.token_hex().encode()
        self._writing, self._closing = threading.Lock(), threading.Event()
        with reaching(folder):
            self._store = tensorstore.KvStore.open(f"{folder}/").result()
            found = self._store.read(NAME).result()
            self._version = found.stamp.generation
            for _ in range(_RENEWALS_MISSED_BY_THE_DEAD if found.state == "value" else 0):
                time.sleep(_SECONDS_PER_RENEWAL)
                if self._store.read(NAME).result().stamp.generation != self._version:
                    raise _in_use(folder)
        if not self._replace(self._holder + secrets.token_hex().encode()):
            raise _in_use(folder)
        self._renewing = threading.Thread(target=self._renew, daemon=True)
        self._renewing.start()

    def confirm(self) -> None:
        if not self._replace(self._holder + secrets.token_hex().encode()):
            raise JaxprivError(f"Another run took over {self._folder} while this one was stalled.")

    def close(self) -> None:
        self._closing.set()
        self._renewing.join()
        with contextlib.suppress(JaxprivError):  # A lease that is left behind runs out.
            self._replace(None)

    def _renew(self) -> None:
        while not self._closing.wait(_SECONDS_PER_RENEWAL):
            with contextlib.suppress(JaxprivError):  # The next write to the run reports it.
                self.confirm()

    def _replace(self, content: bytes | None) -> bool:
        with self._writing, reaching(self._folder):
            while True:
                written = self._store.write(NAME, content, if_equal=self._version).result()
                if written.generation:
                    self._version = written.generation
                    return True
                # If a reply was lost, the version that stands in the way is this holder's own.
                found = self._store.read(NAME).result()
                if found.state != "value" or not found.value.startswith(self._holder):
                    return False
                self._version = found.stamp.generation
                if found.value == content:
                    return True


def _in_use(folder: Path) -> JaxprivError:
    return JaxprivError(f"Another run is using {folder}.")


FORMAT = 1
METRICS, TENSORBOARD, PROFILE = "metrics.jsonl", "tensorboard", "profile"
CODE, CERTIFICATE, KEY = "code.npz", "certificate.json", "secret.key"
ERASURE = "erasure.npz"
AUDIT, REPORT = "audit.json", "report.html"
DECISION = "decision"  # The record's entry on whether the run passed: None until its audit ends.
RECORD, _CHECKPOINTS = "run.json", "checkpoints"
_OF_TRAINING = (_CHECKPOINTS, PROFILE, TENSORBOARD, METRICS)
_RESULTS = (CODE, CERTIFICATE, ERASURE, KEY, AUDIT, REPORT)

Record = Mapping[str, Any]


@dataclass(frozen=True)
class Run:
    """A folder, local or in a bucket, and the ``record`` of the settings and data it belongs to.

    Attributes:
        confirm_lock: Raises if the run that claimed the folder has lost it.
    """

    folder: Path
    record: Record
    confirm_lock: Callable[[], None] = lambda: None

    def checkpoints(self, name: str) -> Path:
        return self.folder / _CHECKPOINTS / name

    def has_checkpoint(self, name: str = "*") -> bool:
        """Whether a save was completed.

        Orbax gives an unfinished one a longer name or, in a bucket, no mark of success.
        """
        with reaching(self.folder):
            if in_bucket(self.folder):
                return any((self.folder / _CHECKPOINTS).glob(f"{name}/*/commit_success.txt"))
            return any(p.name.isdecimal() for p in (self.folder / _CHECKPOINTS).glob(f"{name}/*"))

    def write_file(self, name: str, content: bytes, *, secret: bool = False) -> None:
        """Replaces a small file at one stroke. In a local folder, a secret is its owner's alone."""
        self.confirm_lock()
        write_whole(self.folder / name, content, secret=secret)

    def write_record(self, decision: Record | None = None) -> None:
        record = {**self.record, DECISION: decision}
        self.write_file(RECORD, (json.dumps(record, indent=2) + "\n").encode())

    def read_file(self, name: str) -> bytes | None:
        """A small file's content, or None if there is no such file."""
        path = self.folder / name
        with reaching(path):
            return path.read_bytes() if path.exists() and not path.is_dir() else None


def open_run(folder: str | Path) -> Run:
    """An existing run, for reading."""
    folder = locate(folder)
    if (text := Run(folder, {}).read_file(RECORD)) is None:
        state = f"has no {RECORD}, so it is not a run folder" if folder.exists() else "is missing"
        raise JaxprivError(f"{folder} {state}.")
    try:
        record = json.loads(text)
        version = record["format"]
    except (ValueError, KeyError, TypeError) as error:
        raise JaxprivError(
            f"{folder / RECORD} is damaged or was not written by jaxpriv: {error}"
        ) from error
    if version != FORMAT:
        raise JaxprivError(
            f"{folder} has format {version}, and this jaxpriv reads format {FORMAT}. Upgrade it."
        )
    return Run(folder, record)


def saved_record(folder: Path) -> Record | None:
    """The record of the run in a folder, if it has got as far as a checkpoint."""
    run = Run(folder, {})
    if run.read_file(RECORD) is None:
        return None
    record = open_run(folder).record
    return record if run.has_checkpoint() else None


@contextlib.contextmanager
def lock_run(
    folder: Path, record: Record, binding: Callable[[Record], Record] = dict
) -> Iterator[Run]:
    """Locks a folder for a new run, or for going on with one that has the same record.

    A run that fails before its first checkpoint leaves nothing behind, unless it has results.

    Args:
        binding: The part of an earlier record that this one must repeat.
    """
    record = json.loads(json.dumps({"format": FORMAT, **record}))
    is_new = not in_bucket(folder) and not folder.exists()
    if not in_bucket(folder):
        check_out_folder(folder)
        folder.mkdir(parents=True, exist_ok=True)
    with lock(folder) as confirm_lock:
        run = Run(folder, record, confirm_lock)
        _refuse_other_work(run, binding)
        try:
            if not run.has_checkpoint():
                run.write_record()
            yield run
        finally:
            if not run.has_checkpoint():
                _remove_unsaved(run, is_new)


def differences(was: Any, now: Any, name: str = "") -> Iterator[str]:
    """How one record differs from an earlier one. An entry that only the later has is no change."""
    if isinstance(was, dict) and isinstance(now, dict):
        for key in (key for key in was if name or key != DECISION):
            yield from differences(was[key], now.get(key), f"{name}.{key}" if name else key)
    elif json.dumps(was) != json.dumps(now) and was != now:  # JSON has no tuples.
        yield f"{name} was {was!r:.200} and is now {now!r:.200}"


def _refuse_other_work(run: Run, binding: Callable[[Record], Record]) -> None:
    if run.read_file(RECORD) is None:
        with reaching(run.folder):
            taken = [name for name in _OF_TRAINING + _RESULTS if (run.folder / name).exists()]
        if taken:
            raise JaxprivError(
                f"{run.folder} is not a run folder, and its {taken[0]} would be overwritten. "
                "Choose another `out`."
            )
    elif (earlier := saved_record(run.folder)) and (
        found := list(differences(binding(earlier), run.record))
    ):
        raise JaxprivError(
            f"{run.folder} holds another run: {'; '.join(found)}. "
            "To resume it, use the same settings and data. For a new run, choose another `out`."
        )


def _remove_unsaved(run: Run, is_new: bool) -> None:
    # Whatever ended the run is the error to report.
    with contextlib.suppress(OSError, JaxprivError), reaching(run.folder):
        run.confirm_lock()
        for name in _OF_TRAINING:
            remove(run.folder / name)
        if any((run.folder / name).exists() for name in _RESULTS):
            return
        remove(run.folder / RECORD)
        if is_new:
            remove(run.folder / NAME)
            run.folder.rmdir()
