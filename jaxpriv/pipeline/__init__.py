"""The stages in order: the functions behind ``train``, ``encode``, ``classify`` and ``export``."""

from jaxpriv.pipeline.examples import load_features, load_images
from jaxpriv.pipeline.exporting import export
from jaxpriv.pipeline.model import Model, load_model
from jaxpriv.pipeline.sharing import classify, encode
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
