"""The reconstruction attacker's generator and discriminator."""

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float

from jaxpriv.models.layers import Conv

_SMALLEST_SIDE = 8
_MAX_WIDENING = 8


def _doublings(height: int, width: int) -> int:
    """How often a map of at most 8 by 8 must double to cover the image; at least once."""
    return max(1, ((max(height, width) - 1) // _SMALLEST_SIDE).bit_length())


class Generator(nn.Module):
    """Features to images of ``shape``, meant to lie in [0, 1]. ``width`` is a multiple of 4."""

    shape: tuple[int, ...]
    width: int = 32

    @nn.compact
    def __call__(self, features: Float[Array, "n d"]) -> Float[Array, "n h w c"]:
        height, width, channels = self.shape
        levels = _doublings(height, width)
        widths = [self.width * min(2**level, _MAX_WIDENING) for level in range(levels, -1, -1)]
        start = (-(-height >> levels), -(-width >> levels), widths[0])
        x = nn.leaky_relu(nn.DenseGeneral(start)(features), 0.2)
        for filters in widths[1:]:
            x = jnp.repeat(jnp.repeat(x, 2, axis=1), 2, axis=2)
            # Group norm keeps an image independent of its batch, and needs no running state.
            x = nn.leaky_relu(nn.GroupNorm(4)(Conv(filters)(x)), 0.2)
        return jax.nn.sigmoid(nn.Dense(channels)(x[:, :height, :width]))


class Discriminator(nn.Module):
    """The log-odds that an image is real."""

    width: int = 32

    @nn.compact
    def __call__(self, images: Float[Array, "n h w c"]) -> Float[Array, " n"]:
        x = nn.leaky_relu(Conv(self.width)(2 * images - 1), 0.2)
        for level in range(_doublings(*images.shape[1:3])):
            x = Conv(self.width * min(2 ** (level + 1), _MAX_WIDENING), stride=2)(x)
            x = nn.leaky_relu(nn.GroupNorm(4)(x), 0.2)
        return nn.Dense(1)(x.reshape(len(x), -1))[:, 0]
