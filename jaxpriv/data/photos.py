"""How a photo becomes pixels, with Pillow and NumPy alone. Every exported client has a copy."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np
from PIL import Image, ImageOps

MAX_PIXELS = 150_000_000
_MOST_PLAIN_PIXELS = 2**17  # Such images wait in memory for each other.
# Pillow names these but cannot decode them by itself, or only by running another program.
_NOT_PICTURES = {"BUFR", "EPS", "GRIB", "HDF5", "IPTC", "MPEG", "WMF"}


def formats() -> tuple[str, ...]:
    """The Pillow formats that are read, the commonest first."""
    Image.init()
    return tuple(sorted(set(Image.OPEN) - _NOT_PICTURES, key=lambda f: (f != "JPEG", f)))


def prepare(image: Image.Image, content: bytes, size: int, channels: int) -> np.ndarray:
    """Turns an opened file upright, and resizes its largest central square. Returns uint8."""
    if image.width * image.height > MAX_PIXELS:
        raise Image.DecompressionBombError
    is_plain = may_be_plain(content, channels) and image.mode == "RGB"
    is_plain = is_plain and plain_shape(image.height, image.width, size) is not None
    image.draft(None, (_least_side(size),) * 2)
    ImageOps.exif_transpose(image, in_place=True)
    if is_plain:
        return fit_together([np.asarray(image.convert("RGBX"))], size)[0]
    image = _eight_bits(image, "L" if channels == 1 else "RGB")
    square = ImageOps.fit(image, (size, size), Image.Resampling.BILINEAR)
    return np.frombuffer(square.tobytes(), np.uint8).reshape(size, size, channels)


def may_be_plain(content: bytes, channels: int) -> bool:
    """Plain files are small colour JPEGs with no rotation tag. Many can be resized at once."""
    is_small_jpeg = len(content) <= 2**18 and content.startswith(b"\xff\xd8")
    return channels == 3 and is_small_jpeg and b"\xff\xe1" not in content  # EXIF and XMP's marker.


def plain_shape(height: int, width: int, size: int) -> tuple[int, int] | None:
    """What such a file is decoded at, or None if its sides are not those of a plain one."""
    if not 64 <= min(height, width) <= max(height, width) <= 4096:
        return None
    scale = next((s for s in (8, 4, 2) if min(height, width) >= s * _least_side(size)), 1)
    height, width = -(-height // scale), -(-width // scale)
    return (height, width) if height * width <= _MOST_PLAIN_PIXELS else None


def _least_side(size: int) -> int:
    """A JPEG decodes for less at 1/2, 1/4 or 1/8 scale, and does so down to this many pixels.

    Its sides are rounded up, which would shift the crop of a still smaller image visibly.
    """
    return max(size, 64)


def fit_together(images: Sequence[np.ndarray], size: int) -> np.ndarray:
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
