"""Residual networks that turn pixels into features. Parts are named as in torchvision and timm."""

import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float, Real

from jaxpriv.config import Architecture
from jaxpriv.models.layers import Conv, fold_patches, max_pool

_IMAGENET_MEAN = (123.675, 116.28, 103.53)
_IMAGENET_STD = (58.395, 57.12, 57.375)
_SMALL_STEM_SIDE = 16
_SMALL_LAST_SIDE = 4  # XLA's CPU convolution is very slow on smaller maps.


class _Layout(NamedTuple):
    depths: tuple[int, ...]
    widths: tuple[int, ...]
    bottleneck: bool = False


_LAYOUTS = {
    "small": _Layout((0, 1, 1), (48, 96, 192)),
    "resnet18": _Layout((2, 2, 2, 2), (64, 128, 256, 512)),
    "resnet34": _Layout((3, 4, 6, 3), (64, 128, 256, 512)),
    "resnet50": _Layout((3, 4, 6, 3), (64, 128, 256, 512), bottleneck=True),
}


class Block(nn.Module):
    """Two convolutions, or a bottleneck of three, around a shortcut."""

    width: int
    stride: int
    bottleneck: bool
    norm: Callable[..., nn.Module]

    @nn.compact
    def __call__(self, x: Float[Array, "n h w c"]) -> Float[Array, "n y x f"]:
        if self.bottleneck:
            convs = [(self.width, 1, 1), (self.width, 3, self.stride), (4 * self.width, 1, 1)]
        else:
            convs = [(self.width, 3, self.stride), (self.width, 3, 1)]
        y = x
        for i, (features, size, stride) in enumerate(convs, 1):
            y = self.norm(name=f"bn{i}")(Conv(features, size, stride, name=f"conv{i}")(y))
            y = nn.relu(y) if i < len(convs) else y
        if x.shape != y.shape:
            x = Conv(y.shape[-1], 1, self.stride, name="downsample_0")(x)
            x = self.norm(name="downsample_1")(x)
        return nn.relu(x + y)


class ResNet(nn.Module):
    """Grey or RGB pixels in 0..255 to float32 features.

    ``"small"`` is for CPUs. It folds patches of pixels into channels, down to a map of at most
    16 × 16, so its cost hardly depends on the image's size.

    Attributes:
        dtype: Of the activations. Weights and batch statistics stay float32.
        axis_name: The mapped axis over which batch statistics are taken, if any.
    """

    architecture: Architecture
    dtype: Any = jnp.float32
    axis_name: str | None = None

    @nn.compact
    def __call__(self, pixels: Real[Array, "n h w c"], train: bool = False) -> Float[Array, "n d"]:
        layout, small = _LAYOUTS[self.architecture], self.architecture == "small"
        norm = functools.partial(
            nn.BatchNorm,
            use_running_average=not train,
            momentum=0.9,
            dtype=self.dtype,
            axis_name=self.axis_name,
        )
        # Broadcasting turns one grey channel into three.
        x = ((pixels - jnp.array(_IMAGENET_MEAN)) / jnp.array(_IMAGENET_STD)).astype(self.dtype)
        if small:
            patch = math.ceil(max(x.shape[1:3]) / _SMALL_STEM_SIDE)
            x = Conv(layout.widths[0], name="conv1")(fold_patches(x, patch))
            x = nn.relu(norm(name="bn1")(x))
        else:
            x = nn.relu(norm(name="bn1")(Conv(layout.widths[0], 7, 2, name="conv1")(x)))
            x = max_pool(x)
        for stage, (depth, width) in enumerate(zip(layout.depths, layout.widths, strict=True)):
            halve = stage > 0 and not (small and x.shape[1] <= _SMALL_LAST_SIDE)
            for i in range(depth):
                stride = 2 if halve and i == 0 else 1
                x = Block(width, stride, layout.bottleneck, norm, name=f"layer{stage + 1}_{i}")(x)
        return jnp.mean(x, axis=(1, 2), dtype=jnp.float32)
