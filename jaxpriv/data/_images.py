"""Lists the images of a folder, a zip or some files."""

import contextlib
import dataclasses
import os
import zipfile
from collections.abc import Callable, Iterator, Sequence
from pathlib import Path, PurePath
from typing import Any, Self

import numpy as np

from jaxpriv._progress import note
from jaxpriv.data import _celeba as celeba
from jaxpriv.data._cells import refuse_web_page
from jaxpriv.data._joining import match_files
from jaxpriv.data._names import is_hidden, is_image_name
from jaxpriv.data._pixels import Stored, check_file_size
from jaxpriv.data._tables import Table
from jaxpriv.errors import JaxprivError

# What data sets keep beside their images, and nobody would take for one.
_COMPANIONS = (".csv", ".tsv", ".txt", ".json", ".jsonl", ".xlsx", ".parquet", ".md")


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
    folder: Path | None = None  # Where the names start, if they are a folder's.
    given: frozenset[str] = frozenset()  # Files that were asked for one by one.

    def __len__(self) -> int:
        return len(self.names)

    def take(self, rows: Sequence[int] | np.ndarray) -> Self:
        """The given images, in the given order."""
        names, keys = [self.names[row] for row in rows], [self.keys[row] for row in rows]
        return dataclasses.replace(self, names=names, keys=keys)

    def is_image(self, name: str) -> bool:
        return is_image_name(name) or name in self.given

    def without_other_files(self) -> Self:
        """The images alone. The other files are counted."""
        rows = [row for row, name in enumerate(self.names) if self.is_image(name)]
        if not rows:
            raise JaxprivError(f"{self.origin} holds no images, only files like {self.names[0]!r}.")
        note_other_files([name for name in self.names if not self.is_image(name)])
        return self.take(rows)

    def listed_in(self, table: Table, wanted: Sequence[str] = ()) -> tuple[Self, int]:
        """Each row's image, and the column that names it. An absent one reads as a bad file."""
        # A table may list an image that has no suffix, but 1.xml is no rival of 1.jpg.
        rows = [i for i, n in enumerate(self.names) if self.is_image(n) or not PurePath(n).suffix]
        files = self.take(rows) if len(rows) < len(self) else self
        if not files:
            raise JaxprivError(f"{self.origin} holds no images, only files like {self.names[0]!r}.")
        match = match_files(table, files.names, self.folder, self.origin, wanted)
        note(f"Joined by name: the table's {match.heading} to the images.")
        pairs = list(zip(match.cells, match.places.tolist(), strict=True))
        names = [cell if place < 0 else files.names[place] for cell, place in pairs]
        keys = [None if place < 0 else files.keys[place] for _, place in pairs]
        return dataclasses.replace(self, names=names, keys=keys), match.column


def list_files(paths: str | Path | Sequence[str | Path]) -> ImageSet:
    """The images and other files of a folder and all below it, a zip, or several such and files."""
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
        given=frozenset().union(*(images.given for images in sets)),
    )


def note_other_files(names: Sequence[str]) -> None:
    if names:
        text = f"Skipped {len(names):,} files whose suffix is not that of an image that is read."
        note(text, example=f"The first is {names[0]!r}.")


def open_zip(path: Path) -> zipfile.ZipFile:
    """The archive, or an error that says what the file is instead."""
    try:
        refuse_web_page(path)
        with contextlib.suppress(UnicodeDecodeError):  # Most tools write UTF-8, and some say so.
            return zipfile.ZipFile(path, metadata_encoding="utf-8")
        return zipfile.ZipFile(path)
    except (OSError, zipfile.BadZipFile) as error:
        raise JaxprivError(f"{path} is damaged or was not downloaded in full: {error}") from error


def _list_one(path: Path) -> ImageSet:
    if not path.exists():
        raise JaxprivError(f"{path} is missing.")
    if path.is_dir():
        path = celeba.images_within(path)
    if path.is_dir():
        images = dataclasses.replace(_files(path, path, sorted(_walk(path))), folder=path)
    elif path.suffix.lower() == ".zip":
        images = _members(path)
    else:
        images = _files(path, Path(), [path.as_posix()])
        images = dataclasses.replace(images, given=frozenset(images.names))
    if not images:
        raise JaxprivError(f"{path} holds no images.")
    return images


def _counts(name: str) -> bool:
    return bool(name) and not is_hidden(name) and not name.lower().endswith(_COMPANIONS)


def _walk(root: Path) -> Iterator[str]:
    def stop(error: OSError) -> None:
        raise JaxprivError(f"{error.filename} cannot be listed: {error.strerror}.")

    for folder, below, files in os.walk(root, onerror=stop, followlinks=True):
        here = Path(folder)
        # A link to a folder that the walk is already inside would never end.
        inside = {place.resolve() for place in (here, *here.parents)} if below else set()
        below[:] = [n for n in below if not is_hidden(n) and (here / n).resolve() not in inside]
        prefix = "".join(f"{part}/" for part in here.relative_to(root).parts)
        yield from (prefix + name for name in files if _counts(name))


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
        if _counts(name.rpartition("/")[2])
        and not any(map(is_hidden, name.removeprefix("./").split("/")))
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
