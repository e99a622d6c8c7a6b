"""File names: which are images, and which name in one list means which in another."""

import functools
import re
import unicodedata
from collections import defaultdict
from collections.abc import Sequence

import numpy as np
from PIL import Image

from jaxpriv.errors import JaxprivError

# Pillow names these but cannot decode them by itself, or only by running another program.
_NOT_PICTURES = {"BUFR", "EPS", "GRIB", "HDF5", "IPTC", "MPEG", "WMF"}
# Listed so that they are reported as unreadable, not passed over.
_UNSUPPORTED = {".dcm", ".dicom", ".heic", ".heif"}


@functools.cache
def image_formats() -> tuple[str, ...]:
    """The Pillow formats that are read, the commonest first."""
    Image.init()
    return tuple(sorted(set(Image.OPEN) - _NOT_PICTURES, key=lambda f: (f != "JPEG", f)))


@functools.cache
def _image_suffixes() -> frozenset[str]:
    known = Image.registered_extensions().items()
    return frozenset({suffix for suffix, kind in known if kind in image_formats()} | _UNSUPPORTED)


def is_image_name(name: str) -> bool:
    """Whether the name ends as an image file's does."""
    return name[name.rfind(".") :].lower() in _image_suffixes()


def is_hidden(part: str) -> bool:
    """Whether a file or folder is one that a system keeps for itself."""
    return part.startswith(".") or part in ("__MACOSX", "@eaDir", "$RECYCLE.BIN")


def match_names(wanted: Sequence[str], available: Sequence[str]) -> np.ndarray:
    """For each wanted name, its index among the available ones, or -1.

    An equal name wins. Otherwise letter case, the direction of slashes, leading folders, the
    image suffix and a number's leading zeros may differ, as long as only one name fits.
    """
    exact = {name: index for index, name in enumerate(available)}
    # The usual difference is a folder around them all, and that needs no search.
    folders = {name[: name.rfind("/") + 1] for name in available}
    folder = folders.pop() if len(folders) == 1 else ""
    exact = {name.removeprefix(folder): index for name, index in exact.items()} | exact
    found = np.array([exact.get(name, -1) for name in wanted], dtype=np.int64)
    for keep_suffix in (True, False):
        if (found >= 0).all():
            break
        whole, endings = defaultdict(list), defaultdict(list)
        for index, name in enumerate(available):
            keys = _endings(name, keep_suffix)
            whole[keys[0]].append(index)
            for key in keys[1:]:
                endings[key].append(index)
        for row in np.flatnonzero(found < 0).tolist():
            keys = _endings(wanted[row], keep_suffix)
            fits = whole.get(keys[0]) or endings.get(keys[0])
            fits = fits or next((whole[key] for key in keys if key in whole), [-1])
            if len(fits) > 1:
                raise JaxprivError(
                    f"{wanted[row]!r} could be {available[fits[0]]!r} or {available[fits[1]]!r}. "
                    "Name the file in full, with its folder and suffix."
                )
            found[row] = fits[0]
    return found


def _endings(name: str, keep_suffix: bool) -> list[str]:
    """The name in a plain form, then the same without each leading folder in turn."""
    plain = unicodedata.normalize("NFC", name).casefold().replace("\\", "/").strip()
    parts = [part for part in plain.split("/") if part not in ("", ".")] or [""]
    if not keep_suffix:
        stem = parts[-1].rpartition(".")[0] if is_image_name(parts[-1]) else parts[-1]
        parts[-1] = re.sub(r"^0*(\d+)(\.0)?$", r"\1", stem)
    return ["/".join(parts[start:]) for start in range(len(parts))]
