"""How an image becomes pixels: the one path for training, encoding and auditing."""

import dataclasses
import io
import warnings
from pathlib import Path
from typing import Self

import numpy as np
from PIL import Image, ImageOps, UnidentifiedImageError

from jaxpriv.data.names import image_formats
from jaxpriv.errors import JaxprivError

MAX_PIXELS = 150_000_000
MAX_FILE_BYTES = 2**30
MAX_SIZE = 1024
DEFAULT_SIZE = 64

# A file, a file's content, or pixels.
Stored = Path | bytes | np.ndarray

# Pillow warns from 89 million pixels, which phones exceed. MAX_PIXELS is the guard here.
warnings.filterwarnings("ignore", category=Image.DecompressionBombWarning)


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


def prepare_image(stored: Stored, preparation: Preparation) -> np.ndarray | str:
    """The image as uint8 of ``preparation.shape``, or the reason that it cannot be read."""
    try:
        with _open(stored) as image:
            if image.width * image.height > MAX_PIXELS:
                raise Image.DecompressionBombError
            # A JPEG decodes at 1/2, 1/4 or 1/8 scale for less, where that is still large enough.
            image.draft(None, (preparation.size, preparation.size))
            ImageOps.exif_transpose(image, in_place=True)
            plain = _eight_bits(image, "L" if preparation.channels == 1 else "RGB")
            square = ImageOps.fit(plain, preparation.shape[:2], Image.Resampling.BILINEAR)
            return np.frombuffer(square.tobytes(), np.uint8).reshape(preparation.shape)
    except Image.DecompressionBombError:
        return f"more than {MAX_PIXELS:,} pixels"
    except UnidentifiedImageError:
        return _what_else(stored)
    except Exception as error:  # Pillow's decoders raise many kinds of error on damaged files.
        return getattr(error, "strerror", None) or str(error) or type(error).__name__


def _open(stored: Stored) -> Image.Image:
    if isinstance(stored, np.ndarray):
        return Image.fromarray(stored[..., 0] if stored.shape[2:] == (1,) else stored)
    file = io.BytesIO(stored) if isinstance(stored, bytes) else stored
    return Image.open(file, formats=image_formats())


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


def _what_else(stored: Stored) -> str:
    with stored.open("rb") if isinstance(stored, Path) else io.BytesIO(stored) as stream:
        start = stream.read(132)
    if start[128:] == b"DICM":
        return "DICOM is not supported: export it as PNG"
    if start[4:11] in (b"ftyphei", b"ftypmif"):
        return "HEIC is not supported: export it as JPEG"
    return "not an image that Pillow reads" if start else "the file is empty"
