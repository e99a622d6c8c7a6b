"""The finite code: from features to the chance of each codeword, and from codewords to templates.

A codeword is one class of every target, then some bits of detail. Its number counts through the
classes of the first target most slowly, and through the last bit fastest.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxpriv._models.apply import in_float32

MOST_CODEWORDS = 1024
MOST_COUNTS = 2**24  # Combinations × private classes × codewords.
_SUREST_LOG_ODDS = 8.0
_HARDENING = 1e7
_SIGNS = np.array([-1, 1], np.float32)  # Stacking the two would take XLA longer to compile.


class Code(NamedTuple):
    """What is learnt, as arrays.

    Attributes:
        equalized_odds: For each target, how the logits shift its classes: (context, 1 + k).
        projection: Standardised features to the values that the bits are cut from: (d, bits).
        offsets: Bit j's offset after each codeword of j bits, in row j: (bits, codewords).
        constant: The chance of each combination of labels being given whatever the input is.
    """

    equalized_odds: list[np.ndarray]
    projection: np.ndarray
    offsets: np.ndarray
    constant: np.ndarray | None = None

    @property
    def classes(self) -> tuple[int, ...]:
        return tuple(weights.shape[1] - 1 for weights in self.equalized_odds)

    @property
    def bits(self) -> int:
        return self.projection.shape[1]

    @property
    def codewords(self) -> int:
        return math.prod(self.classes) << self.bits

    @property
    def constant_share(self) -> float:
        return 0.0 if self.constant is None else round(float(self.constant.sum()), 6)

    def first_bits(self, bits: int) -> "Code":
        return self._replace(projection=self.projection[:, :bits], offsets=self.offsets[:bits])

    def hardened(self) -> "Code":
        """The code that always takes the likelier way, and leaves nothing to a draw."""
        equalized_odds = [np.array(weights) for weights in self.equalized_odds]
        for weights in equalized_odds:
            weights[0, 0] += np.log(_HARDENING)
        projection, offsets = _HARDENING * self.projection, _HARDENING * self.offsets
        return self._replace(equalized_odds=equalized_odds, projection=projection, offsets=offsets)


@jax.jit(static_argnums=1)
def context(logits: Sequence[Float[Array, "n _"]], target: int) -> Float[Array, "n context"]:
    """A constant, and what the reader believes of every column but one target."""
    others = [jax.nn.softmax(each) for i, each in enumerate(logits) if i != target]
    centred = [belief - 1 / belief.shape[1] for belief in others]
    return jnp.concatenate([jnp.ones((logits[0].shape[0], 1)), *centred], axis=1)


def label_probabilities(
    weights: Array | np.ndarray, known: Float[Array, "n context"], logits: Array
) -> Float[Array, "n k"]:
    """One target's released class. The context moves its thresholds and how sharp they are."""
    evidence = jnp.maximum(logits - logits.max(axis=1, keepdims=True), -_SUREST_LOG_ODDS)
    mixed = known @ weights
    return jax.nn.softmax(jnp.exp(mixed[:, :1]) * (evidence + mixed[:, 1:]))


@jax.jit
@in_float32
def probabilities(
    code: Code, features: Float[Array, "n d"], logits: Sequence[Float[Array, "n _"]]
) -> Float[Array, "n words"]:
    """Of each codeword. ``logits`` are the classifier's, of the targets and then the secrets."""

    def extend(codewords: Array, endings: Array) -> Array:
        return (codewords[:, :, None] * endings).reshape(codewords.shape[0], -1)

    codewords = jnp.ones((features.shape[0], 1))
    for target, weights in enumerate(code.equalized_odds):
        labels = label_probabilities(weights, context(logits, target), logits[target])
        codewords = extend(codewords, labels[:, None])
    if code.constant is not None:
        codewords = (1 - code.constant.sum()) * codewords + code.constant
    values = features @ code.projection
    for bit in range(code.bits):
        log_odds = values[:, bit, None] + code.offsets[bit, : codewords.shape[1]]
        codewords = extend(codewords, jax.nn.sigmoid(log_odds[:, :, None] * _SIGNS))
    return codewords


def codebook(code: Code) -> np.ndarray:
    """Each codeword's template: every target's class as one-hot columns, then the bits as ±1."""
    digits = np.unravel_index(np.arange(code.codewords), (*code.classes, *[2] * code.bits))
    labels = [np.eye(count)[digit] for count, digit in zip(code.classes, digits, strict=False)]
    bits = [2 * digit[:, None] - 1 for digit in digits[len(labels) :]]
    return np.hstack([*labels, *bits], dtype=np.float32)


@jax.jit(static_argnums=0)
def read_labels(classes: tuple[int, ...], templates: Float[Array, "n d"]) -> Array:
    """The class of every target in each template: (n, targets)."""
    *labels, _ = jnp.split(templates, np.cumsum(classes), axis=1)
    return jnp.stack([jnp.argmax(each, axis=1) for each in labels], axis=1)
