"""The stages in order: the functions behind ``jaxpriv train``, ``encode`` and ``classify``."""

from jaxpriv.pipeline.examples import load_features, load_images
from jaxpriv.pipeline.model import Model, load_model
from jaxpriv.pipeline.sharing import classify, encode
from jaxpriv.pipeline.stages import train

__all__ = ["Model", "classify", "encode", "load_features", "load_images", "load_model", "train"]
