"""The fully connected models that follow the encoder."""

import itertools
from collections.abc import Sequence

import flax.linen as nn
import jax.numpy as jnp
from jaxtyping import Array, Float, Int


def _perceptron(x: Float[Array, "n d"], hidden: Sequence[int], outputs: int) -> Float[Array, "n o"]:
    for width in hidden:
        x = nn.relu(nn.Dense(width)(x))
    return nn.Dense(outputs)(x)


class ProjectionHead(nn.Module):
    """Features to the embeddings that a contrastive loss compares, in one space per target.

    A shared space would need rows to agree in every target to be positives, and with many
    targets hardly any do.
    """

    spaces: int = 1
    size: int = 128

    @nn.compact
    def __call__(self, features: Float[Array, "n d"]) -> list[Float[Array, "n size"]]:
        embeddings = _perceptron(features, [features.shape[1]], self.spaces * self.size)
        return jnp.split(embeddings, self.spaces, axis=1)


class Obfuscator(nn.Module):
    """Features to templates. Each row has a fixed length, so no loss is won by rescaling."""

    size: int
    width: int = 128

    @nn.compact
    def __call__(self, features: Float[Array, "n d"]) -> Float[Array, "n size"]:
        return nn.RMSNorm(use_scale=False)(_perceptron(features, [self.width] * 2, self.size))


class Classifier(nn.Module):
    """Templates to one array of logits per column."""

    classes: tuple[int, ...]
    layers: int = 3
    width: int = 128

    @nn.compact
    def __call__(self, templates: Float[Array, "n d"]) -> list[Float[Array, "n _"]]:
        logits = _perceptron(templates, [self.width] * (self.layers - 1), sum(self.classes))
        return jnp.split(logits, list(itertools.accumulate(self.classes[:-1])), axis=1)


class Adversary(nn.Module):
    """Guesses the private columns from templates and from the targets that it is told."""

    classes: tuple[int, ...]
    known_classes: tuple[int, ...]

    @nn.compact
    def __call__(
        self, templates: Float[Array, "n d"], targets: Int[Array, "n t"]
    ) -> list[Float[Array, "n _"]]:
        known = [nn.one_hot(targets[:, i], count) for i, count in enumerate(self.known_classes)]
        return Classifier(self.classes)(jnp.concatenate([templates, *known], axis=1))
