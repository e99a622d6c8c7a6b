"""A vision transformer (Dosovitskiy et al., 2021), with DINOv2's layer scales and registers."""

from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, Real

from jaxpriv._models.resnet import fold_patches, is_for_cpu
from jaxpriv.config import VitConfig

Heads = Float[Array, "n tokens heads d"]


def attend(query: Heads, key: Heads, value: Heads) -> Heads:
    """JAX's attention, except on a CPU, where its layout costs three more transposes."""
    if not is_for_cpu():
        return jax.nn.dot_product_attention(query, key, value)
    query, key, value = (
        each.swapaxes(1, 2) for each in (query * query.shape[3] ** -0.5, key, value)
    )
    return (jax.nn.softmax(query @ key.mT) @ value).swapaxes(1, 2)


class Block(nn.Module):
    """Attention and then a perceptron, each around a shortcut."""

    settings: VitConfig
    dtype: Any

    @nn.compact
    def __call__(self, x: Float[Array, "rows d"], tokens: int) -> Float[Array, "rows d"]:
        """The tokens of all images are rows of one matrix, which a CPU multiplies fastest."""
        settings, width = self.settings, self.settings.width

        def dense(name: str, x: Array, features: int = width) -> Array:
            return nn.Dense(features, dtype=self.dtype, name=name)(x)

        def norm(name: str, x: Array) -> Array:
            return nn.LayerNorm(settings.epsilon, self.dtype, name=name)(x)

        def scaled(name: str, x: Array) -> Array:
            return self.param(name, nn.initializers.ones, (width,)).astype(x.dtype) * x

        y, by_head = norm("norm1", x), (-1, tokens, settings.heads, width // settings.heads)
        query, key, value = (dense(name, y).reshape(by_head) for name in ("query", "key", "value"))
        y = attend(query, key, value).reshape(x.shape)
        x += scaled("scale1", dense("out", y))
        y = dense("fc1", norm("norm2", x), settings.hidden)
        y = 0.5 * y * (1 + jax.lax.erf(y * 0.5**0.5))  # `nn.gelu`'s erfc is far slower on a CPU.
        return x + scaled("scale2", dense("fc2", y))


class Vit(nn.Module):
    """Grey or RGB pixels in 0..255 to float32 features: the class token, then the mean patch's.

    Attributes:
        dtype: Of the activations. Weights stay float32.
    """

    settings: VitConfig
    dtype: Any = jnp.float32

    @nn.compact
    def __call__(self, pixels: Real[Array, "n h w c"], train: bool = False) -> Float[Array, "n d"]:
        settings, width, rows = self.settings, self.settings.width, pixels.shape[0]
        # Broadcasting turns one grey channel into three.
        x = (pixels / 255 - jnp.array(settings.mean)) / jnp.array(settings.deviation)
        x = fold_patches(x.astype(self.dtype), settings.patch)
        x = nn.Dense(width, dtype=self.dtype, name="patches")(x.reshape(-1, x.shape[-1]))
        x, small = x.reshape(rows, -1, width), nn.initializers.normal(0.02)
        x += self.param("positions", small, x.shape[1:]).astype(x.dtype)
        first = self.param("tokens", small, (1 + settings.registers, width)).astype(x.dtype)
        x = jnp.concatenate([jnp.broadcast_to(first, (rows, *first.shape)), x], axis=1)
        tokens, x = x.shape[1], x.reshape(-1, width)
        for number in range(settings.depth):
            x = Block(settings, self.dtype, name=f"block{number}")(x, tokens)
        x = nn.LayerNorm(settings.epsilon, jnp.float32, name="norm")(x).reshape(rows, tokens, width)
        return jnp.concatenate([x[:, 0], x[:, len(first) :].mean(axis=1)], axis=1)
