"""The stages in order: the functions behind ``train``, ``encode``, ``classify`` and ``export``."""

from typing import TYPE_CHECKING, Any

from jaxpriv.pipeline.examples import load_features, load_images
from jaxpriv.pipeline.exporting import export
from jaxpriv.pipeline.model import Model, load_model
from jaxpriv.pipeline.sharing import classify, encode

if TYPE_CHECKING:
    from jaxpriv.pipeline.stages import train

__all__ = [
    "Model",
    "classify",
    "encode",
    "export",
    "load_features",
    "load_images",
    "load_model",
    "train",
]


def __getattr__(name: str) -> Any:
    """Loads `train` on use: its attackers' libraries would double the other commands' start."""
    if name != "train":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from jaxpriv.pipeline.stages import train

    return train
