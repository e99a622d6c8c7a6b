"""The functions behind ``train``, ``encode``, ``classify`` and ``export``."""

from typing import TYPE_CHECKING

from jaxpriv._lazy import on_use

if TYPE_CHECKING:
    from jaxpriv.pipeline._examples import Examples, load_features, load_images
    from jaxpriv.pipeline._export import export
    from jaxpriv.pipeline._inference import classify, encode
    from jaxpriv.pipeline._model import Model, load_model
    from jaxpriv.pipeline._training import train

__all__ = [
    "Examples",
    "Model",
    "classify",
    "encode",
    "export",
    "load_features",
    "load_images",
    "load_model",
    "train",
]
__getattr__ = on_use(
    __name__,
    {
        "._examples": "Examples load_features load_images",
        "._export": "export",
        "._inference": "classify encode",
        "._model": "Model load_model",
        "._training": "train",
    },
)
