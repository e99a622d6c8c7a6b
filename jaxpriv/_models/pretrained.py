"""Pretrained weights, from a safetensors file or the Hugging Face hub, as Flax variables."""

import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy
from flax import traverse_util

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


_LEAVES = {
    "weight": ("params", "scale"),
    "bias": ("params", "bias"),
    "running_mean": ("batch_stats", "mean"),
    "running_var": ("batch_stats", "var"),
}


def resnet_variables(tensors: Mapping[str, np.ndarray]) -> dict[str, Any]:
    """Renames and transposes a PyTorch state dict, leaving out its ImageNet classifier."""
    flat = {}
    for name, tensor in tensors.items():
        *parts, leaf = name.split(".")
        if leaf not in _LEAVES or parts == ["fc"]:
            continue
        modules: list[str] = []
        for part in parts:
            modules.append(f"{modules.pop()}_{part}" if part.isdigit() and modules else part)
        collection, leaf = _LEAVES[leaf]
        if tensor.ndim == 4:
            leaf, tensor = "kernel", tensor.transpose(2, 3, 1, 0)
        flat[collection, *modules, leaf] = tensor.astype(np.float32)
    return traverse_util.unflatten_dict(flat)


def check_variables(given: dict[str, Any], wanted: dict[str, Any], mismatch: str) -> None:
    """Refuses weights unless they are exactly the model's: none missing, spare or misshapen."""
    has, needs = (
        {name: leaf.shape for name, leaf in traverse_util.flatten_dict(tree, sep="/").items()}
        for tree in (given, wanted)
    )
    for name in needs | has:
        if has.get(name) != needs.get(name):
            raise JaxprivError(
                f"{mismatch}: {name} is {has.get(name, 'absent')} there and "
                f"{needs.get(name, 'absent')} here. Check `encoder` and `size`."
            )
