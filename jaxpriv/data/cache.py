"""Images decoded once into a file of uint8 pixels, which is then mapped into memory.

An entry is ``KEY.pixels``, which only grows, and ``KEY.json``, which says how much of it is whole.
The key covers every file's name and stamp, so an entry is never changed under a run that uses it.
"""

import collections
import contextlib
import dataclasses
import functools
import hashlib
import json
import math
import os
import zlib
from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import filelock
import numpy as np
import PIL
import platformdirs

from jaxpriv.data.decoding import Block, Hosts, decode_blocks, decode_together, report_bad
from jaxpriv.data.images import ImageSet
from jaxpriv.data.preparation import Preparation
from jaxpriv.errors import JaxprivError
from jaxpriv.progress import Progress

# Raise this whenever the same file would give other pixels, or the layout changes.
_VERSION = 3
_ENTRIES_PER_SOURCE = 3


@dataclasses.dataclass(frozen=True)
class Decoded:
    """The pixels, names and ``rows`` of the images that could be read."""

    pixels: np.ndarray
    names: list[str]
    rows: np.ndarray
    checksum: int


@dataclasses.dataclass
class _State:
    done: int = 0
    checksum: int = 0
    bad: dict[int, str] = dataclasses.field(default_factory=dict)

    @property
    def good(self) -> int:
        return self.done - len(self.bad)


def cache_folder() -> Path:
    """``$JAXPRIV_CACHE``, or jaxpriv's folder in the user's cache directory."""
    folder = os.environ.get("JAXPRIV_CACHE") or platformdirs.user_cache_path("jaxpriv")
    return Path(folder).expanduser()


def digest(parts: Iterable[object]) -> str:
    """A name for a cache entry that depends on every part."""
    hashed = hashlib.sha256()
    for part in parts:
        hashed.update(ascii(part).encode())
    return hashed.hexdigest()[:24]


def decode_cached(
    images: ImageSet,
    preparation: Preparation,
    *,
    skip_bad: bool = False,
    progress: Progress | None = None,
    hosts: Hosts | None = None,
) -> Decoded:
    """Decodes the images that the cache lacks, and maps them all. Every bad file is reported.

    Args:
        hosts: Those that make this call too, and share the work.
    """
    folder = cache_folder() / "images" / digest([images.origin, preparation])
    stamps = [key is not None and images.stamp(key) for key in images.keys]
    key = digest([_VERSION, PIL.__version__, list(images.names), stamps])
    path = folder / f"{key}.pixels"
    try:
        folder.mkdir(mode=0o700, parents=True, exist_ok=True)  # These are the user's images.
        if hosts is not None:
            _fill_together(path, images, preparation, progress, hosts)
        with filelock.FileLock(folder / "lock"):
            blocks = functools.partial(decode_blocks, images, preparation)
            state = _fill(path, len(images), preparation, blocks, progress)
            report_bad(images, state.bad, skip_bad)
            pixels = np.memmap(path, np.uint8, "r", shape=(state.good, *preparation.shape))
    except OSError as error:
        size = len(images) * math.prod(preparation.shape)
        raise JaxprivError(
            f"The decoded images ({size / 1e9:.2g} GB) cannot be kept in {folder}: "
            f"{error.strerror or error}. Set JAXPRIV_CACHE to a folder with room for them."
        ) from error
    rows = np.setdiff1d(np.arange(len(images)), np.fromiter(state.bad, np.int64))
    return Decoded(pixels, [images.names[row] for row in rows], rows, state.checksum)


def _fill_together(
    path: Path, images: ImageSet, preparation: Preparation, progress: Progress | None, hosts: Hosts
) -> None:
    work = digest([list(images.names), preparation])
    is_whole = path.exists() and _read_state(path, math.prod(preparation.shape)).done == len(images)
    works, are_whole = zip(*hosts.exchange([work, is_whole]), strict=True)
    if len(set(works)) > 1 or all(are_whole):
        return
    blocks = decode_together(images, preparation, hosts)
    # Hosts may share a cache. One that waited for its lock would stall the one that holds it.
    lock = filelock.FileLock(path.with_name("lock"), blocking=False)
    with contextlib.suppress(filelock.Timeout), lock:
        _fill(path, len(images), preparation, functools.partial(_from_row, blocks), progress)
    collections.deque(blocks, maxlen=0)  # The others need this host's share all the same.


def _from_row(blocks: Iterable[Block], start: int) -> Iterable[Block]:
    for rows, pixels, bad in blocks:
        if rows.stop > start:
            had = range(rows.start, max(start, rows.start))
            later = {row: why for row, why in bad.items() if row not in had}
            yield range(had.stop, rows.stop), pixels[len(had) - len(bad) + len(later) :], later


def _fill(
    path: Path,
    count: int,
    preparation: Preparation,
    blocks_from: Callable[[int], Iterable[Block]],
    progress: Progress | None,
) -> _State:
    path.touch()
    _drop_old_entries(path.parent)
    row_bytes = math.prod(preparation.shape)
    state = _read_state(path, row_bytes)
    if state.done == count:
        return state

    def append(before: _State, rows: range, pixels: np.ndarray, bad: dict[int, str]) -> _State:
        file.write(pixels.data)
        file.flush()
        os.fsync(file.fileno())
        after = _State(rows.stop, zlib.crc32(pixels.data, before.checksum), before.bad | bad)
        draft = path.with_name("draft")
        draft.write_text(json.dumps(vars(after)))
        draft.replace(path.with_suffix(".json"))
        return after

    # One block goes to the disk while the next is decoded.
    with path.open("r+b") as file, ThreadPoolExecutor(1) as writer:
        file.seek(file.truncate(state.good * row_bytes))
        written = writer.submit(lambda: state)
        for rows, pixels, bad in blocks_from(state.done):
            written = writer.submit(append, written.result(), rows, pixels, bad)
            if progress is not None:
                progress("Decoding images", rows.stop, count)
        return written.result()


def _read_state(path: Path, row_bytes: int) -> _State:
    try:
        state = _State(**json.loads(path.with_suffix(".json").read_text()))
    except (FileNotFoundError, ValueError):
        return _State()
    state.bad = {int(row): why for row, why in state.bad.items()}
    return state if path.stat().st_size >= state.good * row_bytes else _State()


def _drop_old_entries(folder: Path) -> None:
    entries = sorted(folder.glob("*.pixels"), key=lambda entry: entry.stat().st_mtime_ns)
    for entry in entries[:-_ENTRIES_PER_SOURCE]:
        entry.with_suffix(".json").unlink(missing_ok=True)
        entry.unlink()
