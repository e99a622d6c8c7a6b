"""Share image features that keep a label and hide the rest, and measure whether they do."""

from typing import TYPE_CHECKING

from jaxpriv._lazy import on_use

if TYPE_CHECKING:
    from jaxpriv.config import preset
    from jaxpriv.errors import DeviceMemoryError, JaxprivError, LimitNotMetError, TransientError
    from jaxpriv.pipeline import (
        classify,
        encode,
        export,
        load_features,
        load_images,
        load_model,
        train,
    )
    from jaxpriv.release.transformer import CertifiedTemplates, ErasedTemplates

__version__ = "0.2.0"
__all__ = [
    "CertifiedTemplates",
    "DeviceMemoryError",
    "ErasedTemplates",
    "JaxprivError",
    "LimitNotMetError",
    "TransientError",
    "classify",
    "encode",
    "export",
    "load_features",
    "load_images",
    "load_model",
    "preset",
    "train",
]
__getattr__ = on_use(
    __name__,
    {
        ".config": "preset",
        ".errors": "DeviceMemoryError JaxprivError LimitNotMetError TransientError",
        ".pipeline": "classify encode export load_features load_images load_model train",
        ".release.transformer": "CertifiedTemplates ErasedTemplates",
    },
)
