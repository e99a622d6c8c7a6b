"""Listing the images of a folder, a zip or some files, and decoding them on every core."""

import collections
import dataclasses
import functools
import operator
import os
import zipfile
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from pathlib import Path
from typing import Any, Self

import joblib
import numpy as np
from joblib.externals import loky

from jaxpriv.data import celeba
from jaxpriv.data.names import is_hidden, is_image_name, match_names
from jaxpriv.data.preparation import Preparation, Stored, check_file_size, prepare_images
from jaxpriv.data.rows import refuse_web_page
from jaxpriv.errors import JaxprivError
from jaxpriv.progress import log

# Some rows, the pixels of the good ones, and why each of the others is bad.
Block = tuple[range, np.ndarray, dict[int, str]]

_BLOCK_BYTES, _CHUNK_BYTES = 2**24, 2**22
_CHUNKS_AHEAD = 4  # For each worker.
# Threads take turns at the Python around each decoder call, which holds back more than a few cores.
# Processes do not, but starting them pays only for many images.
_THREADS_UP_TO = 4
_PROCESSES_FROM = 10_000
_NAMED_FILES = 20


@dataclasses.dataclass(frozen=True)
class ImageSet:
    """Named images that have not been read yet.

    ``fetch`` gives the image behind a key, and ``stamp`` a text that changes when it does.
    The key None stands for a file that was asked for and is not there.
    """

    origin: str
    names: Sequence[str]
    keys: Sequence[Any]
    fetch: Callable[[Any], Stored]
    stamp: Callable[[Any], str]

    def __len__(self) -> int:
        return len(self.names)

    def take(self, rows: Sequence[int] | np.ndarray) -> Self:
        """The given images, in the given order."""
        names, keys = [self.names[row] for row in rows], [self.keys[row] for row in rows]
        return dataclasses.replace(self, names=names, keys=keys)

    def named(self, names: Sequence[str]) -> Self:
        """The image of each name, in their order. One that is absent reads as a bad file."""
        rows = match_names(names, self.names).tolist()
        if max(rows) < 0:
            raise JaxprivError(
                f"None of the {len(names):,} listed files, such as {names[0]!r}, is in "
                f"{self.origin}, whose images have names like {self.names[0]!r}. "
                "The table's first column must name the files."
            )
        pairs = zip(names, rows, strict=True)
        return dataclasses.replace(
            self,
            names=[name if row < 0 else self.names[row] for name, row in pairs],
            keys=[None if row < 0 else self.keys[row] for row in rows],
        )


def list_images(paths: str | Path | Sequence[str | Path]) -> ImageSet:
    """The images of a folder and all below it, of a zip, or of several of these and files."""
    places = [Path(path) for path in ([paths] if isinstance(paths, str | Path) else paths)]
    sets = [_list_one(place) for place in places]
    if len(sets) == 1:
        return sets[0]
    found = {
        name if name == place.as_posix() else (place / name).as_posix(): (images, key)
        for place, images in zip(places, sets, strict=True)
        for name, key in zip(images.names, images.keys, strict=True)
    }
    names = sorted(found)
    return ImageSet(
        os.path.commonpath([images.origin for images in sets]),
        names,
        [found[name] for name in names],
        fetch=lambda key: key[0].fetch(key[1]),
        stamp=lambda key: key[0].stamp(key[1]),
    )


def open_zip(path: Path) -> zipfile.ZipFile:
    """The archive, or an error that says what the file is instead."""
    try:
        refuse_web_page(path)
        return zipfile.ZipFile(path)
    except (OSError, zipfile.BadZipFile) as error:
        raise JaxprivError(f"{path} is damaged or was not downloaded in full: {error}") from error


def _list_one(path: Path) -> ImageSet:
    if not path.exists():
        raise JaxprivError(f"{path} is missing.")
    if path.is_dir():
        path = celeba.images_within(path)
    if path.is_dir():
        images = _files(path, path, sorted(_walk(path)))
    elif path.suffix.lower() == ".zip":
        images = _members(path)
    else:
        images = _files(path, Path(), [path.as_posix()])
    if not images:
        raise JaxprivError(f"{path} holds no images.")
    return images


def _walk(root: Path) -> Iterator[str]:
    def stop(error: OSError) -> None:
        raise JaxprivError(f"{error.filename} cannot be listed: {error.strerror}.")

    for folder, below, files in os.walk(root, onerror=stop, followlinks=True):
        here = Path(folder)
        # A link to a folder that the walk is already inside would never end.
        inside = {place.resolve() for place in (here, *here.parents)} if below else set()
        below[:] = [n for n in below if not is_hidden(n) and (here / n).resolve() not in inside]
        prefix = "".join(f"{part}/" for part in here.relative_to(root).parts)
        yield from (prefix + name for name in files if is_image_name(name) and not is_hidden(name))


def _files(origin: Path, root: Path, names: list[str]) -> ImageSet:
    root = root.absolute()

    def stamp(name: str) -> str:
        try:
            status = (root / name).stat()
        except OSError:
            return ""
        # Copying tools put back the time of modification, but not that of the last change.
        return f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"

    return ImageSet(str(origin.resolve()), names, names, root.joinpath, stamp)


def _members(path: Path) -> ImageSet:
    archive = open_zip(path)
    members = {member.filename.replace("\\", "/"): member for member in archive.infolist()}
    names = sorted(
        name
        for name in members
        if is_image_name(name) and not any(map(is_hidden, name.removeprefix("./").split("/")))
    )

    def fetch(member: zipfile.ZipInfo) -> bytes:
        check_file_size(member.file_size)
        return archive.read(member)

    # The archive's size and time make a repaired download count as changed.
    status = path.stat()
    whole = f"{status.st_size} {status.st_mtime_ns}"
    return ImageSet(
        str(path.resolve()),
        names,
        [members[name] for name in names],
        fetch,
        stamp=lambda member: f"{member.CRC} {whole}",
    )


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


def report_bad(images: ImageSet, bad: dict[int, str], skip_bad: bool) -> tuple[str, ...]:
    """Stops with a list of the bad files or, if they may be skipped, returns a note on them."""
    if not bad:
        return ()
    count = f"{len(bad):,} of {len(images):,} images"
    if skip_bad and len(bad) < len(images):
        for row in list(bad)[:_NAMED_FILES]:
            log.warning("Skipping %r in %s: %s.", images.names[row], images.origin, bad[row])
        return (f"Skipped {count} that cannot be read.",)
    listing = "".join(f"\n  {images.names[row]}: {why}" for row, why in bad.items())
    advice = f"\nRepair these {len(bad):,}, or pass --skip-bad to go on without them."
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
