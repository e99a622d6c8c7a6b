"""How an image becomes pixels: the one path for training, encoding and auditing."""

import collections
import dataclasses
import io
from collections.abc import Sequence
from pathlib import Path
from typing import Self

import numpy as np
from PIL import Image, UnidentifiedImageError

from jaxpriv.data import photos
from jaxpriv.data._names import image_formats
from jaxpriv.errors import JaxprivError

MAX_FILE_BYTES = 2**30
MAX_SIZE = 1024
DEFAULT_SIZE = 64

# A file, a file's content, or pixels.
type Stored = Path | bytes | np.ndarray


@dataclasses.dataclass(frozen=True)
class Preparation:
    """Turn upright, keep the largest central square, and resize it to ``size`` pixels a side."""

    size: int
    channels: int = 3
    crop: str = "centre"

    def __post_init__(self) -> None:
        if not 1 <= self.size <= MAX_SIZE:
            raise JaxprivError(f"The image size must be from 1 to {MAX_SIZE}, got {self.size}.")
        if self.channels not in (1, 3) or self.crop != "centre":
            raise JaxprivError(f"This version of jaxpriv cannot prepare images by {self}.")

    @classmethod
    def suited_to(cls, shape: tuple[int | None, ...], size: int | None) -> Self:
        """For images of a shape ``(height, width, channels)``, None where it varies."""
        natural = min(side or DEFAULT_SIZE for side in (*shape[:2], DEFAULT_SIZE))
        return cls(natural if size is None else size, 1 if shape[2] == 1 else 3)

    @property
    def shape(self) -> tuple[int, int, int]:
        return self.size, self.size, self.channels


def prepare_images(stored: Sequence[Stored], preparation: Preparation) -> list[np.ndarray | str]:
    """Each image as uint8 of ``preparation.shape``, or the reason that it cannot be read."""
    results = [_decode(each, preparation) for each in stored]
    unfitted = collections.defaultdict(list)
    for place, result in enumerate(results):
        if isinstance(result, np.ndarray) and result.shape != preparation.shape:
            unfitted[result.shape].append((place, result))
    for alike in unfitted.values():
        places, pixels = zip(*alike, strict=True)
        for place, square in zip(
            places, photos.fit_together(pixels, preparation.size), strict=True
        ):
            results[place] = square
    return results


def _decode(stored: Stored, preparation: Preparation) -> np.ndarray | str:
    """The prepared image or a reason, except that a small JPEG stays whole, as RGBX."""
    try:
        if isinstance(stored, Path):
            check_file_size(stored.stat().st_size)
            stored = stored.read_bytes()
        if (pixels := _plain_jpeg(stored, preparation)) is not None:
            return pixels
        content = stored if isinstance(stored, bytes) else b""
        return photos.prepare(as_image(stored), content, preparation.size, preparation.channels)
    except Image.DecompressionBombError:
        return f"more than {photos.MAX_PIXELS:,} pixels"
    except UnidentifiedImageError:
        return _what_else(stored[:132] if isinstance(stored, bytes) else b"")
    except Exception as error:  # Pillow's decoders raise many kinds of error on damaged files.
        return getattr(error, "strerror", None) or str(error) or type(error).__name__


def check_file_size(size: int) -> None:
    """Refuses a file that is too large to be read into memory."""
    if size > MAX_FILE_BYTES:
        raise OSError(f"more than {MAX_FILE_BYTES:,} bytes")


def _plain_jpeg(stored: bytes | np.ndarray, preparation: Preparation) -> np.ndarray | None:
    """A plain, sound JPEG's pixels as RGBX, else None.

    For such a file, Pillow's parsing in Python is a third of the work, and holds the GIL.
    """
    if not (isinstance(stored, bytes) and photos.may_be_plain(stored, preparation.channels)):
        return None
    import simplejpeg

    try:
        height, width, colours, _ = simplejpeg.decode_jpeg_header(stored)
        shape = photos.plain_shape(height, width, preparation.size)
        if colours != "YCbCr" or shape is None:
            return None
        return simplejpeg.decode_jpeg(stored, "RGBX", min_height=shape[0], min_width=shape[1])
    except ValueError:
        return None


def as_image(stored: bytes | np.ndarray) -> Image.Image:
    """The image as Pillow opens it, not yet decoded."""
    if isinstance(stored, np.ndarray):
        return Image.fromarray(stored[..., 0] if stored.shape[2:] == (1,) else stored)
    return Image.open(io.BytesIO(stored), formats=image_formats())


def _what_else(start: bytes) -> str:
    if start[128:] == b"DICM":
        return "DICOM is not supported: export it as PNG"
    return "not an image that Pillow reads" if start else "the file is empty"
