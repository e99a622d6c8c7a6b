"""One run at a time writes to a folder, and a dead run's lock does not block the next."""

import contextlib
import secrets
import threading
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import filelock

from jaxpriv.errors import JaxprivError
from jaxpriv.runs.places import in_bucket, reaching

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
