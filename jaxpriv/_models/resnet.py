"""ResNet encoders, with convolutions and pooling in the forms that XLA runs fastest."""

import functools
import itertools
import math
from collections.abc import Callable
from contextvars import ContextVar
from typing import Any, NamedTuple

import flax.linen as nn
import jax
import jax.numpy as jnp
from jax import lax
from jaxtyping import Array, Float, Real

from jaxpriv.config import Architecture

Maps = Float[Array, "n _h _w _c"]
_for_cpu: ContextVar[bool | None] = ContextVar("for_cpu", default=None)


def is_for_cpu() -> bool:
    return jax.default_backend() == "cpu" if _for_cpu.get() is None else bool(_for_cpu.get())


def with_convolutions(function: Callable[[Array], Array], for_cpu: bool, x: Array) -> Array:
    """``function(x)`` with XLA's best convolutions for a CPU, or the plain ones, on any machine."""
    token = _for_cpu.set(for_cpu)
    try:
        return function(x)
    finally:
        _for_cpu.reset(token)


def on_any_platform(function: Callable[[Array], Array], x: Array) -> Array:
    """``function(x)`` for an export, with each platform's own convolutions."""
    cpu, others = (functools.partial(with_convolutions, function, each) for each in (True, False))
    return lax.platform_dependent(x, cpu=cpu, default=others)


def convolve(x: Maps, kernel: Float[Array, "k k c f"], stride: int) -> Maps:
    """Cross-correlation with ``k // 2`` zeros on every side, as PyTorch's ResNets pad."""
    size, on_cpu = len(kernel), is_for_cpu()
    # XLA's CPU convolution is a hundred times slower on a map that is smaller than its kernel.
    if on_cpu and (size == 1 or min(x.shape[1:3]) < size):
        windows = _windows(x, size, stride)
        return jnp.concatenate(windows, axis=-1) @ kernel.reshape(-1, kernel.shape[-1])
    padding = (size // 2, size // 2)
    if (size, stride) == (7, 2):
        # Three channels fill no vector unit. This is the same sum over 2 × 2 patches of pixels.
        taps = jnp.pad(kernel, [(1, 0), (1, 0), (0, 0), (0, 0)]).transpose(3, 0, 1, 2)
        x, kernel = fold_patches(x, 2), fold_patches(taps, 2).transpose(1, 2, 3, 0)
        stride, padding = 1, (2, 1)
    # On a CPU the layers on either side would be fused into the weight gradient's transposes.
    fence = lax.optimization_barrier if on_cpu else lambda maps: maps
    layout = ("NHWC", "HWIO", "NHWC")
    return fence(
        lax.conv_general_dilated(
            fence(x), kernel, (stride, stride), [padding] * 2, dimension_numbers=layout
        )
    )


def fold_patches(x: Maps, patch: int) -> Maps:
    """Turns each square patch into the channels of one place. Zeros fill the last ones."""
    n, height, width, channels = x.shape
    x = jnp.pad(x, [(0, 0), (0, -height % patch), (0, -width % patch), (0, 0)])
    x = x.reshape(n, x.shape[1] // patch, patch, -1, patch * channels).swapaxes(2, 3)
    return x.reshape(*x.shape[:3], -1)


def _windows(x: Maps, size: int, stride: int) -> list[Maps]:
    """What each place in a kernel sees."""
    _, height, width, _ = x.shape
    x = jnp.pad(x, [(0, 0), (size // 2, size // 2), (size // 2, size // 2), (0, 0)])
    places = itertools.product(range(size), repeat=2)
    return [x[:, i : i + height : stride, j : j + width : stride] for i, j in places]


def max_pool(x: Maps) -> Maps:
    """3 × 3 windows at a stride of 2, on maps that are not negative.

    Elementwise maxima fuse with their neighbours, which a windowed reduction and its gradient
    do not.
    """

    def pad(maps: Maps, axis: int, before: int, after: int) -> Maps:
        edges = [(before, after, 0) if k == axis else (0, 0, 0) for k in range(maps.ndim)]
        return lax.pad(maps, jnp.zeros((), maps.dtype), edges)

    for axis in (1, 2):
        x = pad(x, axis, 0, x.shape[axis] % 2)
        pairs = x.reshape(*x.shape[:axis], -1, 2, *x.shape[axis + 1 :])
        centre, following = jnp.unstack(pairs, axis=axis + 1)
        x = jnp.maximum(jnp.maximum(centre, following), pad(following, axis, 1, -1))
    return x


class Conv(nn.Module):
    """A square convolution without bias. It keeps float32 weights and computes in x's dtype."""

    features: int
    size: int = 3
    stride: int = 1

    @nn.compact
    def __call__(self, x: Float[Array, "n h w c"]) -> Float[Array, "n y x f"]:
        shape = (self.size, self.size, x.shape[-1], self.features)
        he_normal = nn.initializers.variance_scaling(2.0, "fan_out", "normal")
        return convolve(x, self.param("kernel", he_normal, shape).astype(x.dtype), self.stride)


_IMAGENET_MEAN = (123.675, 116.28, 103.53)
_IMAGENET_STD = (58.395, 57.12, 57.375)
_SMALL_STEM_SIDE = 16
_SMALL_LAST_SIDE = 4  # XLA's CPU convolution is very slow on smaller maps.


class _Layout(NamedTuple):
    depths: tuple[int, ...]
    widths: tuple[int, ...]
    bottleneck: bool = False


FOR_CPUS = ("tiny", "small")
_LAYOUTS = {
    "tiny": _Layout((0, 1, 1), (32, 64, 128)),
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

    ``"tiny"`` and ``"small"`` are for CPUs. They fold patches of pixels into channels, down to a
    map of at most 16 × 16, so their cost hardly depends on the image's size.

    Attributes:
        dtype: Of the activations. Weights and batch statistics stay float32.
        axis_name: The mapped axis over which batch statistics are taken, if any.
    """

    architecture: Architecture
    dtype: Any = jnp.float32
    axis_name: str | None = None

    @nn.compact
    def __call__(self, pixels: Real[Array, "n h w c"], train: bool = False) -> Float[Array, "n d"]:
        layout, small = _LAYOUTS[self.architecture], self.architecture in FOR_CPUS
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
