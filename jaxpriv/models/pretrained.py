"""ResNet weights in the layout of torchvision and timm, as Flax variables."""

from collections.abc import Mapping
from typing import Any

import numpy as np
from flax import traverse_util

from jaxpriv.errors import JaxprivError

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
                f"{needs.get(name, 'absent')} here. Check --encoder and --size."
            )
