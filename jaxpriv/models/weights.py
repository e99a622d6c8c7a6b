"""Pretrained weights, from a safetensors file or the Hugging Face hub."""

import re
from pathlib import Path

import numpy as np
import safetensors
import safetensors.numpy

from jaxpriv.errors import JaxprivError

_WRAPPERS = re.compile(r"^((module|_orig_mod)\.)+")  # PyTorch's DataParallel and compile.


def load_weights(source: str | Path) -> dict[str, np.ndarray]:
    """Reads named tensors, in the layout that they were saved in.

    Args:
        source: A ``.safetensors`` file, or a hub repository such as ``timm/resnet18.a1_in1k``,
            whose ``model.safetensors`` is downloaded once into the hub's cache.
    """
    path = Path(source)
    if not path.exists() and path.suffix != ".safetensors" and not path.is_absolute():
        path = _download(str(source))
    if not path.is_file():
        raise JaxprivError(f"There is no weights file {path}.")
    try:
        tensors = safetensors.numpy.load_file(path)
    except safetensors.SafetensorError as error:
        raise JaxprivError(f"{path} is not a safetensors file: {error}") from error
    return {_WRAPPERS.sub("", name): tensor for name, tensor in tensors.items()}


def _download(repository: str) -> Path:
    import huggingface_hub

    try:
        return Path(huggingface_hub.hf_hub_download(repository, "model.safetensors"))
    except (OSError, ValueError) as error:
        raise JaxprivError(
            f"{repository} is not a local file, and fetching it from the Hugging Face hub failed: "
            f"{str(error).splitlines()[0]}"
        ) from error
