"""Decodes images on every core, and once only: into a file of pixels that is mapped into memory."""

import collections
import contextlib
import dataclasses
import functools
import hashlib
import json
import math
import operator
import os
import zlib
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, Protocol

import filelock
import joblib
import numpy as np
import PIL
import platformdirs
from joblib.externals import loky

from jaxpriv._progress import Progress, note
from jaxpriv.data._images import ImageSet
from jaxpriv.data._pixels import Preparation, Stored, prepare_images
from jaxpriv.errors import JaxprivError

# Some rows, the pixels of the good ones, and why each of the others is bad.
Block = tuple[range, np.ndarray, dict[int, str]]

_BLOCK_BYTES, _CHUNK_BYTES = 2**24, 2**22
_SHARED_BLOCK_BYTES = 2**30
_CHUNKS_AHEAD = 4  # For each worker.
# Threads take turns at the Python around each decoder call, which holds back more than a few cores.
# Processes do not, but starting them pays only for many images.
_THREADS_UP_TO = 4
_PROCESSES_FROM = 10_000
_NAMED_FILES = 20


def _prepare_chunk(stored: dict[int, Stored | str], preparation: Preparation) -> Block:
    fetched = {row: item for row, item in stored.items() if not isinstance(item, str)}
    prepared = prepare_images(list(fetched.values()), preparation)
    results = stored | dict(zip(fetched, prepared, strict=True))
    good = [result for result in results.values() if not isinstance(result, str)]
    return (
        range(min(stored), max(stored) + 1),
        np.array(good, np.uint8).reshape(-1, *preparation.shape),
        {row: why for row, why in results.items() if isinstance(why, str)},
    )


def _decode_chunks(images: ImageSet, preparation: Preparation, start: int) -> Iterator[Block]:
    """Small blocks in order. The workers stay a few ahead of the reader."""

    def fetch(row: int) -> Stored | str:
        try:
            return "missing" if images.keys[row] is None else images.fetch(images.keys[row])
        except Exception as error:  # Archives and records raise many kinds of error on damage.
            return str(error)

    workers = min(joblib.cpu_count(), 32)
    ahead = _CHUNKS_AHEAD * workers
    most = int(np.clip(min(_block_rows(preparation), len(images)) // ahead, 1, 64))
    many = workers > _THREADS_UP_TO and len(images) - start >= _PROCESSES_FROM
    with (loky.ProcessPoolExecutor if many else ThreadPoolExecutor)(workers) as pool:
        running: collections.deque[Future[Block]] = collections.deque()
        chunk, size = {}, 0
        for row in range(start, len(images)):
            chunk[row] = item = fetch(row)
            size += len(item) if isinstance(item, bytes) else 0
            if len(chunk) == most or size > _CHUNK_BYTES or row == len(images) - 1:
                running.append(pool.submit(_prepare_chunk, chunk, preparation))
                chunk, size = {}, 0
            if len(running) > ahead:
                yield running.popleft().result()
        yield from (future.result() for future in running)


def _block_rows(preparation: Preparation) -> int:
    return int(np.clip(_BLOCK_BYTES // np.prod(preparation.shape), 1, 4096))


def decode_blocks(images: ImageSet, preparation: Preparation, start: int = 0) -> Iterator[Block]:
    """Decodes the images from ``start`` on, in blocks that are worth a write to the disk."""
    chunks, most = [], _block_rows(preparation)
    for chunk in _decode_chunks(images, preparation, start):
        chunks.append(chunk)
        if (stop := chunk[0].stop) - start >= most or stop == len(images):
            _, pixels, bad = zip(*chunks, strict=True)
            yield range(start, stop), np.concatenate(pixels), functools.reduce(operator.or_, bad)
            chunks, start = [], stop


class Hosts(Protocol):
    """Several hosts that all make the same calls."""

    def exchange(self, value: Any) -> list[Any]:
        """Every host's value, as JSON carries it."""

    def map_rows(self, function: Callable[[np.ndarray], np.ndarray], rows: int) -> np.ndarray:
        """``function(np.arange(rows))``, of which each host computes a share."""


def decode_together(images: ImageSet, preparation: Preparation, hosts: Hosts) -> Iterator[Block]:
    """What `decode_blocks` gives. Each host decodes a share, and the devices bring the rest."""
    most = max(1, _SHARED_BLOCK_BYTES // math.prod(preparation.shape))
    for first in range(0, len(images), most):
        rows = range(first, min(first + most, len(images)))
        found: dict[int, str] = {}
        share = functools.partial(_decode_share, images, preparation, first, found)
        pixels = hosts.map_rows(share, len(rows))
        bad = {int(row): why for each in hosts.exchange(found) for row, why in each.items()}
        good = np.delete(pixels, [row - first for row in bad], axis=0)
        yield rows, good.reshape(-1, *preparation.shape), bad


def _decode_share(
    images: ImageSet, preparation: Preparation, first: int, bad: dict[int, str], rows: np.ndarray
) -> np.ndarray:
    """Flat pixels, with zeros for the files that it adds to ``bad``."""
    pixels = np.zeros((len(rows), *preparation.shape), np.uint8)
    for places, block, newly_bad in _decode_chunks(images.take(first + rows), preparation, 0):
        pixels[[place for place in places if place not in newly_bad]] = block
        bad |= {first + int(rows[place]): why for place, why in newly_bad.items()}
    return pixels.reshape(len(rows), -1)


def report_bad(images: ImageSet, bad: dict[int, str], skip_bad: bool) -> None:
    """Stops with a list of the bad files or, if they may be skipped, counts them."""
    if not bad:
        return
    count = f"{len(bad):,} of {len(images):,} images"
    if skip_bad and len(bad) < len(images):
        named = "; ".join(f"{images.names[row]!r}: {bad[row]}" for row in list(bad)[:_NAMED_FILES])
        note(f"Skipped {count} that cannot be read.", example=f"In {images.origin}: {named}.")
        return
    listing = "".join(f"\n  {images.names[row]}: {why}" for row, why in bad.items())
    advice = f"\nRepair these {len(bad):,}, or pass `skip_bad=True` to go on without them."
    raise JaxprivError(
        f"{count} in {images.origin} cannot be read:{listing}{advice * (len(bad) < len(images))}"
    )


def read_batches(
    images: ImageSet, preparation: Preparation, batch_size: int, *, skip_bad: bool = False
) -> Iterator[tuple[list[str], np.ndarray]]:
    """Yields names and their uint8 pixels, ``batch_size`` at a time but for the last.

    Nothing is kept on disk. Unless bad files may be skipped, the first one ends the batches, and
    the error lists them all.
    """
    names: list[str] = []
    pixels = np.empty((0, *preparation.shape), np.uint8)
    bad: dict[int, str] = {}
    for rows, block, newly_bad in _decode_chunks(images, preparation, 0):
        bad |= newly_bad
        if bad and not skip_bad:
            continue
        names += [images.names[row] for row in rows if row not in bad]
        pixels = np.concatenate([pixels, block])
        while len(names) >= batch_size:
            yield names[:batch_size], pixels[:batch_size]
            names, pixels = names[batch_size:], pixels[batch_size:]
    report_bad(images, bad, skip_bad)
    if names:
        yield names, pixels


# An entry of the cache is KEY.pixels, which only grows, and KEY.json, which says how much of it is
# whole. The key covers every file's name and stamp, so no entry changes under a run that uses it.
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
