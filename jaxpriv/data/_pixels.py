"""How an image becomes pixels: the one path for training, encoding and auditing."""

import collections
import dataclasses
import io
import math
from collections.abc import Sequence
from pathlib import Path
from typing import Any, Self

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from jaxpriv.data._names import image_formats
from jaxpriv.errors import JaxprivError

MAX_PIXELS = 150_000_000
MAX_FILE_BYTES = 2**30
MAX_SIZE = 1024
DEFAULT_SIZE = 64
_MOST_PLAIN_PIXELS = 2**17  # Such images wait in memory for each other.

# A file, a file's content, or pixels.
Stored = Path | bytes | np.ndarray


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
        for place, square in zip(places, _fit_together(pixels, preparation.size), strict=True):
            results[place] = square
    return results


def _fit_together(images: Sequence[np.ndarray], size: int) -> np.ndarray:
    """`ImageOps.fit`, to rounding, of some RGBX images of one shape, in two calls to Pillow.

    Threads queue for the GIL after every call, which costs as much as resizing a small image.
    """
    count, (height, width) = len(images), images[0].shape[:2]
    side = min(height, width)
    # Rows beyond the filter's reach of the square play no part.
    unused = max(0, (height - side) // 2 - math.ceil(side / size) - 1)
    height -= 2 * unused
    left, top = (width - side) / 2, (height - side) / 2

    def resized(content: Any, shape: tuple[int, int], to: tuple[int, int], box: Any) -> Image.Image:
        image = Image.frombuffer("RGBX", shape, content, "raw", "RGBX", 0, 1)
        return image.resize(to, Image.Resampling.BILINEAR, box)

    # Each call resizes one axis, so the images can lie end to end along the other.
    tall, wide = count * height, count * size
    stacked = b"".join(image[unused : unused + height].data for image in images)
    narrow = resized(stacked, (width, tall), (size, tall), (left, 0, left + side, tall)).tobytes()
    abreast = np.frombuffer(narrow, np.uint32).reshape(count, height, size).swapaxes(0, 1).copy()
    squares = resized(abreast, (wide, height), (wide, size), (0, top, wide, top + side))
    rgb = np.frombuffer(squares.tobytes("raw", "RGB"), np.uint8)
    return rgb.reshape(size, count, size, 3).swapaxes(0, 1)


def _decode(stored: Stored, preparation: Preparation) -> np.ndarray | str:
    """The prepared image or a reason, except that a small JPEG stays whole, as RGBX."""
    try:
        if isinstance(stored, Path):
            check_file_size(stored.stat().st_size)
            stored = stored.read_bytes()
        if (pixels := _plain_jpeg(stored, preparation)) is not None:
            return pixels
        image = _any_image(stored, preparation)
        square = ImageOps.fit(image, preparation.shape[:2], Image.Resampling.BILINEAR)
        return np.frombuffer(square.tobytes(), np.uint8).reshape(preparation.shape)
    except Image.DecompressionBombError:
        return f"more than {MAX_PIXELS:,} pixels"
    except UnidentifiedImageError:
        return _what_else(stored[:132] if isinstance(stored, bytes) else b"")
    except Exception as error:  # Pillow's decoders raise many kinds of error on damaged files.
        return getattr(error, "strerror", None) or str(error) or type(error).__name__


def check_file_size(size: int) -> None:
    """Refuses a file that is too large to be read into memory."""
    if size > MAX_FILE_BYTES:
        raise OSError(f"more than {MAX_FILE_BYTES:,} bytes")


def _least_side(preparation: Preparation) -> int:
    """A JPEG decodes for less at 1/2, 1/4 or 1/8 scale, and does so down to this many pixels.

    Its sides are rounded up, which would shift the crop of a still smaller image visibly.
    """
    return max(preparation.size, 64)


def _any_image(stored: bytes | np.ndarray, preparation: Preparation) -> Image.Image:
    image = as_image(stored)
    if image.width * image.height > MAX_PIXELS:
        raise Image.DecompressionBombError
    image.draft(None, (_least_side(preparation),) * 2)
    ImageOps.exif_transpose(image, in_place=True)
    return _eight_bits(image, "L" if preparation.channels == 1 else "RGB")


def _plain_jpeg(stored: bytes | np.ndarray, preparation: Preparation) -> np.ndarray | None:
    """What ``_any_image`` gives for a small, sound colour JPEG with no rotation tag, else None.

    For such a file, Pillow's parsing in Python is a third of the work, and holds the GIL.
    """
    if preparation.channels == 1 or not isinstance(stored, bytes) or len(stored) > 2**18:
        return None
    if not stored.startswith(b"\xff\xd8") or b"\xff\xe1" in stored:  # EXIF and XMP's marker.
        return None
    import simplejpeg

    try:
        height, width, colours, _ = simplejpeg.decode_jpeg_header(stored)
        if colours != "YCbCr" or not 64 <= min(height, width) <= max(height, width) <= 4096:
            return None
        scales = (s for s in (8, 4, 2) if min(height, width) >= s * _least_side(preparation))
        scale = next(scales, 1)
        height, width = -(-height // scale), -(-width // scale)
        if height * width > _MOST_PLAIN_PIXELS:
            return None
        return simplejpeg.decode_jpeg(stored, "RGBX", min_height=height, min_width=width)
    except ValueError:
        return None


def as_image(stored: bytes | np.ndarray) -> Image.Image:
    """The image as Pillow opens it, not yet decoded."""
    if isinstance(stored, np.ndarray):
        return Image.fromarray(stored[..., 0] if stored.shape[2:] == (1,) else stored)
    return Image.open(io.BytesIO(stored), formats=image_formats())


def _eight_bits(image: Image.Image, mode: str) -> Image.Image:
    if image.mode.startswith(("I", "F")):  # Pillow's own conversion clips these at 255.
        values = np.asarray(image, np.float32)
        if not np.isfinite(values).all():
            raise ValueError("some pixels are NaN or infinite")
        low, high = float(values.min()), float(values.max())
        if image.mode.startswith("I;16") or (image.mode, image.format) == ("I", "PPM"):
            low, high = 0, 65535
        elif low >= 0 and high <= 65535:
            low, high = 0, next(top for top in (1, 255, 65535) if high <= top)
        scaled = (values - low) * (255 / ((high - low) or 1))
        image = Image.fromarray(scaled.round().astype(np.uint8))
    elif image.has_transparency_data:
        image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
    elif image.mode == "LAB":
        image = image.convert("RGB")
    return image if image.mode == mode else image.convert(mode)


def _what_else(start: bytes) -> str:
    if start[128:] == b"DICM":
        return "DICOM is not supported: export it as PNG"
    return "not an image that Pillow reads" if start else "the file is empty"
