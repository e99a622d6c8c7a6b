"""Pretrained weights, from a safetensors file or the Hugging Face hub, as Flax variables."""

import json
import re
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import numpy as np
import safetensors
import safetensors.numpy
from flax import traverse_util

from jaxpriv.errors import JaxprivError

WEIGHTS = "model.safetensors"
_WRAPPERS = re.compile(r"^((module|_orig_mod)\.)+")  # PyTorch's DataParallel and compile.


def load_weights(source: str | Path) -> dict[str, np.ndarray]:
    """Reads named tensors, in the layout that they were saved in.

    Args:
        source: A ``.safetensors`` file, a folder with a ``model.safetensors``, or a hub repository
            such as ``timm/resnet18.a1_in1k``, which is downloaded once into the hub's cache.
    """
    path = Path(source)
    path = (
        _download(str(source), WEIGHTS)
        if _is_on_hub(path)
        else path / WEIGHTS
        if path.is_dir()
        else path
    )
    if not path.is_file():
        raise JaxprivError(f"There is no weights file {path}.")
    try:
        tensors = safetensors.numpy.load_file(path)
    except safetensors.SafetensorError as error:
        raise JaxprivError(f"{path} is not a safetensors file: {error}") from error
    return {_WRAPPERS.sub("", name): tensor for name, tensor in tensors.items()}


def load_facts(source: str | Path) -> dict[str, Any]:
    """The settings in the model's own JSON files, as far as they lie beside its weights."""
    facts: dict[str, Any] = {}
    place = Path(source)
    for name in ("config.json", "preprocessor_config.json"):
        path = (place if place.is_dir() else place.parent) / name
        if _is_on_hub(place):
            path = _download(str(source), name, optional=True)
        try:
            facts.update(json.loads(path.read_bytes()) if path.is_file() else {})
        except (ValueError, TypeError) as error:
            raise JaxprivError(f"{path} does not hold a model's settings: {error}") from error
    return facts


def describe(tensors: Mapping[str, np.ndarray], facts: Mapping[str, Any]) -> str:
    """What unknown weights look like."""
    kind = facts.get("model_type", facts.get("architecture"))
    parts = dict.fromkeys(re.sub(r"\.\d+\..*|\.(weight|bias)$", "", name) for name in tensors)
    size = sum(tensor.size for tensor in tensors.values())
    return (
        f"It looks like {f'a model of the type {kind!r}' if kind else 'another model'}, with "
        f"{size:,} weights in {', '.join(list(parts)[:6])}{' and more' * (len(parts) > 6)}."
    )


def _is_on_hub(path: Path) -> bool:
    return not (path.exists() or path.suffix == ".safetensors" or path.is_absolute())


def _download(repository: str, name: str, optional: bool = False) -> Path:
    import huggingface_hub

    try:
        return Path(huggingface_hub.hf_hub_download(repository, name))
    except (OSError, ValueError) as error:
        if optional and isinstance(error, huggingface_hub.errors.EntryNotFoundError):
            return Path()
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


# From the names of `transformers` to those of torchvision.
_RESNET_NAMES: dict[str, Any] = {
    r"^resnet\.": "",
    r"^classifier\.1": "fc",
    r"^embedder\.embedder": "layer.0",
    r"^encoder\.stages\.(\d)\.layers": lambda found: f"layer{int(found[1]) + 1}",
    r"layer\.(\d)\.convolution": lambda found: f"conv{int(found[1]) + 1}",
    r"layer\.(\d)\.normalization": lambda found: f"bn{int(found[1]) + 1}",
    r"shortcut\.convolution": "downsample.0",
    r"shortcut\.normalization": "downsample.1",
}


def renamed(name: str, rules: Mapping[str, Any]) -> str:
    for pattern, replacement in rules.items():
        name = re.sub(pattern, replacement, name)
    return name


def resnet_variables(tensors: Mapping[str, np.ndarray]) -> dict[str, Any]:
    """Renames and transposes a PyTorch state dict, leaving out its ImageNet classifier."""
    flat = {}
    for name, tensor in tensors.items():
        *parts, leaf = renamed(name, _RESNET_NAMES).split(".")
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
