"""DINOv2's and ViT's weights, under the names of `transformers` or `timm`, as those of `Vit`."""

import math
import re
from collections.abc import Mapping
from typing import Any

import numpy as np
from flax import traverse_util

from jaxpriv._models.pretrained import renamed
from jaxpriv.config import VitConfig
from jaxpriv.errors import JaxprivError

Tensors = Mapping[str, np.ndarray]

_UNUSED = re.compile(r"(classifier|pooler|head)\.|.*mask_token")
_RENAMED = {
    r"^(vit|dinov2|dinov2_with_registers)\.": "",
    r"^(encoder\.layer|layers|blocks)\.(\d+)": r"block\2",
    r"^(embeddings\.patch_embeddings\.projection|patch_embed\.proj)": "patches",
    r"^(embeddings\.position_embeddings|pos_embed)$": "positions",
    r"^(embeddings\.register_tokens|reg_token|register_tokens)$": "registers",
    r"^embeddings\.cls_token$": "cls_token",
    r"^layernorm\.": "norm.",
    r"attention\.attention\.|attn\.(?=qkv)": "",
    r"attention\.output\.dense|attn\.proj": "out",
    r"intermediate\.dense|mlp\.fc1": "fc1",
    r"output\.dense|mlp\.fc2": "fc2",
    r"layernorm_before": "norm1",
    r"layernorm_after": "norm2",
    r"(?:layer_scale|ls)(\d)\.(?:lambda1|gamma)": r"scale\1",
}
# Weights do not show how many heads share them. These are the published models'.
_HEADS = {192: 3, 384: 6, 768: 12, 1024: 16, 1280: 16}
_IMAGENET = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)
_HALVES = (0.5, 0.5, 0.5), (0.5, 0.5, 0.5)


def is_vit(tensors: Tensors) -> bool:
    return {"cls_token", "positions", "patches.weight", "block0.fc1.weight"} <= set(
        _renamed(tensors)
    )


def _renamed(tensors: Tensors) -> dict[str, np.ndarray]:
    named = {renamed(name, _RENAMED): tensor for name, tensor in tensors.items()}
    return {name: tensor for name, tensor in named.items() if not _UNUSED.match(name)}


def vit_settings(tensors: Tensors, facts: Mapping[str, Any], source: str) -> VitConfig:
    """``facts`` are those of the model's JSON files, of which a bare file of weights has none."""
    named, facts = _renamed(tensors), {**facts, **facts.get("pretrained_cfg", {})}
    width, _, patch, _ = named["patches.weight"].shape
    if (heads := facts.get("num_attention_heads", _HEADS.get(width))) is None:
        raise JaxprivError(
            f"{source} is a transformer of width {width}, whose number of heads its weights do not "
            "show. Put its config.json beside it."
        )
    if (activation := facts.get("hidden_act", "gelu")) != "gelu":
        raise JaxprivError(f"{source} uses {activation}, and jaxpriv's transformer has only gelu.")
    is_dino, is_timm = "block0.scale1" in named, "block0.qkv.weight" in named
    mean, deviation = _IMAGENET if is_dino else _HALVES
    if facts.get("do_normalize") is False:
        facts = {**facts, "image_mean": (0, 0, 0), "image_std": (1, 1, 1)}
    return VitConfig(
        width=width,
        depth=sum(name.endswith(".fc1.weight") for name in named),
        heads=heads,
        hidden=len(named["block0.fc1.weight"]),
        patch=patch,
        registers=named["registers"].shape[1] if "registers" in named else 0,
        epsilon=facts.get("layer_norm_eps", 1e-6 if is_dino or is_timm else 1e-12),
        mean=facts.get("image_mean", facts.get("mean", mean)),
        deviation=facts.get("image_std", facts.get("std", deviation)),
    )


def vit_variables(tensors: Tensors) -> dict[str, Any]:
    named = {name: tensor.astype(np.float32) for name, tensor in _renamed(tensors).items()}
    first, positions = named.pop("cls_token")[0], named.pop("positions")[0]
    if math.isqrt(len(positions)) ** 2 != len(positions):  # The class token has one too.
        first, positions = first + positions[0], positions[1:]
    flat = {"tokens": np.vstack([first, *named.pop("registers", [])]), "positions": positions}
    for name, tensor in named.items():
        if name.endswith(".weight"):
            name = name.replace(".weight", ".scale" if tensor.ndim == 1 else ".kernel")
            tensor = np.moveaxis(tensor, 1, -1) if tensor.ndim == 4 else tensor
            tensor = tensor.reshape(len(tensor), -1).T.copy() if tensor.ndim > 1 else tensor
        parts = ("query", "key", "value") if ".qkv." in name else ("qkv",)
        for part, piece in zip(parts, np.split(tensor, len(parts), axis=-1), strict=True):
            flat[name.replace("qkv", part)] = piece
    params = traverse_util.unflatten_dict(flat, sep=".")
    for name in filter(lambda name: name.startswith("block"), params):
        params[name] = dict.fromkeys(("scale1", "scale2"), np.ones_like(first[0])) | params[name]
    return {"params": params}


def resized_positions(positions: np.ndarray, side: int, antialias: bool) -> np.ndarray:
    """The embeddings of a square grid for one of another side, as PyTorch's bicubic gives them."""
    before = math.isqrt(len(positions))
    ratio = before / side
    # PyTorch has two cubic kernels, and treats the edges in two ways.
    a, reach = (-0.5, max(ratio, 1)) if antialias else (-0.75, 1)
    taps = np.arange(before) if antialias else np.arange(-2, before + 2)
    x = np.abs(taps - ((np.arange(side)[:, None] + 0.5) * ratio - 0.5)) / reach
    near, far = ((a + 2) * x - (a + 3)) * x * x + 1, a * (((x - 5) * x + 8) * x - 4)
    weights = np.select([x < 1, x < 2], [near, far]) @ np.eye(before)[taps.clip(0, before - 1)]
    weights /= weights.sum(axis=1, keepdims=True)
    grid = positions.reshape(before, before, -1)
    resized = np.einsum("yh,xw,hwd->yxd", weights, weights, grid, optimize=True)
    return resized.reshape(side * side, -1).astype(np.float32)
