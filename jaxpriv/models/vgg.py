"""VGG's convolutions, for the perceptual loss. The weights decide the depth."""

import re
from pathlib import Path

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxpriv.errors import JaxprivError
from jaxpriv.models.layers import convolve
from jaxpriv.models.weights import load_weights

Blocks = list[list[tuple[jax.Array, jax.Array]]]  # Kernels and biases; pooling parts the blocks.

_MEAN, _DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def load_vgg(source: str | Path) -> Blocks:
    """Reads a VGG without batch norm, as timm and torchvision name its tensors."""
    tensors = load_weights(source)
    found = (re.fullmatch(r"features\.(\d+)\.weight", name) for name in tensors)
    places = sorted(int(match[1]) for match in found if match)
    problem = JaxprivError(f"{source} does not hold the weights of a VGG without batch norm.")
    blocks: Blocks = []
    channels = 3
    for place in places:
        kernel, bias = tensors[f"features.{place}.weight"], tensors.get(f"features.{place}.bias")
        if bias is None or kernel.shape[1:] != (channels, 3, 3):
            raise problem
        # A ReLU takes one place between convolutions, and a pooling one more.
        if place - 2 not in places:
            blocks.append([])
        layer = jnp.asarray(kernel.transpose(2, 3, 1, 0), "float32"), jnp.asarray(bias, "float32")
        blocks[-1].append(layer)
        channels = len(kernel)
    if not blocks:
        raise problem
    return blocks


def vgg_features(blocks: Blocks, images: Float[Array, "n h w c"]) -> Float[Array, "n y x f"]:
    """The last convolution's activations for grey or RGB images in [0, 1], as SRGAN uses them.

    Images too small for every pooling stop at the last block that they reach.
    """
    x = (images - jnp.array(_MEAN)) / jnp.array(_DEVIATION)
    for number, block in enumerate(blocks[: min(images.shape[1:3]).bit_length()]):
        if number:
            x = nn.max_pool(x, (2, 2), (2, 2))
        for kernel, bias in block:
            x = nn.relu(convolve(x, kernel, 1) + bias)
    return x
