"""Names of files and rows: which are images, and which in one list means which in another."""

import functools
import re
import unicodedata
from collections import defaultdict
from collections.abc import Callable, Sequence
from enum import IntEnum
from pathlib import Path
from typing import NamedTuple

from PIL import Image

from jaxpriv.data import photos

# Listed so that they are reported as unreadable, not passed over.
_UNSUPPORTED = {".dcm", ".dicom"}
_OF_SYSTEMS = {"__MACOSX", "@eaDir", "$RECYCLE.BIN", "Thumbs.db", "desktop.ini"}
_WHOLE_NUMBER = re.compile(r"0*(\d+)(?:\.0)?")

SPLIT_WORDS = {
    **dict.fromkeys(("train", "training"), 0),
    **dict.fromkeys(("validation", "val", "valid", "dev"), 1),
    **dict.fromkeys(("test", "testing"), 2),
}

Parts = tuple[str, ...]


@functools.cache
def image_formats() -> tuple[str, ...]:
    """The Pillow formats that are read, with HEIC."""
    import pillow_heif

    pillow_heif.register_heif_opener()
    return photos.formats()


@functools.cache
def _image_suffixes() -> frozenset[str]:
    formats = image_formats()
    known = Image.registered_extensions().items()
    return frozenset({suffix for suffix, kind in known if kind in formats} | _UNSUPPORTED)


def is_image_name(name: str) -> bool:
    """Whether the name ends as an image file's does."""
    return name[name.rfind(".") :].lower() in _image_suffixes()


def is_hidden(part: str) -> bool:
    """Whether a file or folder is one that a system keeps for itself."""
    return part.startswith(".") or part in _OF_SYSTEMS


class Difference(IntEnum):
    """The most by which two names for one thing differ."""

    NONE = 0
    FOLDERS_OR_CASE = 1
    NO_SUFFIX = 2
    OTHER_SUFFIX = 3
    LEADING_ZEROS = 4


class Fit(NamedTuple):
    """The names that fit one from another list equally well.

    Attributes:
        depth: How many parts of the two paths agree.
        places: Empty where a name fits, but in another folder than the one given.
    """

    difference: Difference
    depth: int
    places: Sequence[int]


class NameIndex:
    """Looks names up in a list, whose paths start at ``folder`` if that is known."""

    def __init__(self, names: Sequence[str], folder: Path | None = None) -> None:
        self.names, self.folder = names, folder
        exact = dict(zip(reversed(names), reversed(range(len(names))), strict=True))
        self._distinct = list(exact.values())
        # The usual difference is a folder around them all, and that needs no search.
        folders = {name[: name.rfind("/") + 1] for name in exact}
        around = folders.pop() if len(folders) == 1 else ""
        self.exact = {name.removeprefix(around): place for name, place in exact.items()} | exact
        self._by_ending = functools.cache(self._index)
        self._depth_above = functools.cache(self._compare_above)

    def find(self, name: str) -> Fit | None:
        """The closest fit. Of equal names in the list, it gives the first."""
        if (place := self.exact.get(name)) is not None:
            return Fit(Difference.NONE, 0, [place])
        parts, elsewhere = _parts(name), None
        for plain, difference in _LOOSENINGS.items():
            if (found := self._search((*parts[:-1], plain(parts[-1])), plain)) is None:
                continue
            depth, places = found
            if not places:
                elsewhere = elsewhere or Fit(difference, depth, places)
                continue
            if len(places) > 1:
                same_case = [p for p in places if _last_stem(self.names[p]) == _last_stem(name)]
                places = same_case or places
            if plain is _stem and is_image_name(name) and is_image_name(self.names[places[0]]):
                difference = Difference.OTHER_SUFFIX
            return Fit(difference, depth, places)
        return elsewhere

    def _search(self, parts: Parts, plain: Callable[[str], str]) -> tuple[int, list[int]] | None:
        whole, endings = self._by_ending(plain)
        if places := whole.get(parts) or endings.get(parts):
            return len(parts), places
        for start in range(1, len(parts)):
            if places := whole.get(parts[start:]):
                above = self._depth_above(parts[:start])
                return (0, []) if above is None else (len(parts) - start + above, places)
        return (0, []) if parts[-1:] in endings else None

    def _index(self, plain: Callable[[str], str]) -> tuple[dict, dict]:
        whole, endings = defaultdict(list), defaultdict(list)
        for place in reversed(self._distinct):
            *folders, last = _parts(self.names[place])
            whole[parts := (*folders, plain(last))].append(place)
            for start in range(1, len(parts)):
                endings[parts[start:]].append(place)
        return whole, endings

    def _compare_above(self, given: Parts) -> int | None:
        """How many of these leading folders are the list's own, or None if they lead elsewhere.

        Data may have moved, so further up than its own folder only another real place counts.
        """
        if self.folder is None:
            return 0
        depths = []
        for folder in (self.folder.absolute(), self.folder.resolve()):
            depth, places = 0, (folder, *folder.parents)
            while depth < len(given) and _parts(places[depth].name) == (given[-1 - depth],):
                depth += 1
            other = given[-1 - depth] if depth < len(given) else None
            are_splits = other in SPLIT_WORDS and places[depth].name.lower() in SPLIT_WORDS
            is_sibling = other and (places[depth].parent / other / places[depth - 1].name).is_dir()
            if other in (None, "..") or (depth and not are_splits and not is_sibling):
                depths.append(depth)
        return max(depths, default=None)


def _parts(name: str) -> Parts:
    plain = unicodedata.normalize("NFC", name).casefold().replace("\\", "/").strip()
    return tuple(part for part in plain.split("/") if part not in ("", ".")) or ("",)


def _stem(name: str) -> str:
    return name.rpartition(".")[0] if is_image_name(name) else name


def _last_stem(path: str) -> str:
    return _stem(path.replace("\\", "/").rpartition("/")[2])


def _number(name: str) -> str:
    return number[1] if (number := _WHOLE_NUMBER.fullmatch(stem := _stem(name))) else stem


_LOOSENINGS: dict[Callable[[str], str], Difference] = {
    str: Difference.FOLDERS_OR_CASE,
    _stem: Difference.NO_SUFFIX,
    _number: Difference.LEADING_ZEROS,
}
