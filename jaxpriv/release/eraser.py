"""The mechanism of erased templates: a real vector, and then any balanced labels."""

import functools
import math
from dataclasses import dataclass, field
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float
from numpy.polynomial import Chebyshev
from scipy import special

from jaxpriv._models.apply import in_float32
from jaxpriv._training import flow
from jaxpriv.release.coder import Coder
from jaxpriv.release.reader import Reader

# A target's logit says more than its class, such as how wide a smile is, and that should stay.
_TARGET_SHARPNESS = 4
_MOST_CELLS = 256
_FARTHEST_CONTEXT = 8.0  # Standard deviations.
_LEAST_DRAW = 2.0**-24


class Basis(NamedTuple):
    """The linear part: what is left of the features once their mean given the posterior is gone.

    Attributes:
        trends: From the logits to an estimate of each secret that is a number.
        centre, axes: From `posterior` to a context of about unit variance.
        means: The components' mean, for each value of the centred posterior.
        components: From features to their leading principal components, (d, size).
        variances: Of what is left of those. Their mean deviation is 1.
    """

    trends: Any
    centre: Any
    axes: Any
    means: Any
    components: Any
    variances: Any

    def split(self, features: Any, posterior: Any) -> tuple[Any, Any]:
        """What is left of the features, and its context. It takes NumPy's arrays or JAX's."""
        centred = posterior - self.centre
        context = (centred @ self.axes).clip(-_FARTHEST_CONTEXT, _FARTHEST_CONTEXT)
        return features @ self.components - centred @ self.means, context


class Strength(NamedTuple):
    """The noise, and the mean for each value of the context that the flow leaves with it."""

    noise: Any
    shifts: Any


def normal_quantile(draws: Array) -> Array:
    """Uniform draws as Gaussian ones. JAX's own function works on bits, which ONNX cannot follow.

    The quantile over 2u - 1 is smooth in the root of -log(4u(1 - u)), so a short series gives it.
    """

    def ratio(root: np.ndarray) -> np.ndarray:
        centred = np.sqrt(-np.expm1(-(root**2)))
        return -special.ndtri(np.exp(-(root**2)) / (2 + 2 * centred)) / centred

    first, *terms = Chebyshev.interpolate(ratio, 20, (0, 4)).coef.tolist()
    draws = jnp.maximum(draws, _LEAST_DRAW)
    place = jnp.sqrt(jnp.abs(jnp.log(4 * draws * (1 - draws)))) / 2 - 1
    last, before = jnp.zeros_like(place), jnp.zeros_like(place)
    for term in terms[::-1]:  # Clenshaw's recurrence.
        last, before = term + 2 * place * last - before, last
    return (2 * draws - 1) * (first + place * last - before)


@functools.partial(jax.jit, static_argnums=1)
@in_float32
def posterior(reader: Reader, targets: int, trends: Array, features: Array) -> Float[Array, "n p"]:
    """What a template must be independent of: the probability of each cell, or of each class.

    Given that, the secret is a coin's toss, so a template that ignores it ignores the secret too.
    """
    logits = reader.logits(features)
    columns = [
        jax.nn.softmax(each * (_TARGET_SHARPNESS if place < targets else 1))
        for place, each in enumerate(logits)
    ]
    if math.prod(reader.classes) <= _MOST_CELLS:
        rows = features.shape[0]
        columns = [
            functools.reduce(lambda a, b: (a[..., None] * b[:, None]).reshape(rows, -1), columns)
        ]
    return jnp.hstack([*columns, jnp.hstack(logits) @ trends])


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Eraser:
    """A `Mechanism`. ``coder`` makes the labels, if there are any ``targets``."""

    reader: Reader
    basis: Basis
    flow_params: Any
    strength: Strength
    coder: Coder | None
    targets: int = field(metadata={"static": True})

    @property
    def vector_size(self) -> int:
        return len(self.basis.variances)

    @property
    def template_size(self) -> int:
        return self.vector_size + (self.coder.template_size if self.coder else 0)

    @property
    def draw_shape(self) -> tuple[int, ...]:
        return (self.vector_size + 1,)

    @jax.jit
    @in_float32
    def flow_ends(self, features: Float[Array, "n d"], draws: Array) -> tuple[Array, Array]:
        """Each row at the flow's end, with about unit variance, and its context."""
        basis, noise = self.basis, self.strength.noise
        rest, context = basis.split(
            features, posterior(self.reader, self.targets, basis.trends, features)
        )
        drawn = normal_quantile(draws[:, :-1])
        scaled = (rest + noise * drawn) / jnp.sqrt(basis.variances + noise**2)
        return flow.follow(self.flow_params, scaled, noise, context, basis.variances), context

    @jax.jit
    @in_float32
    def templates(self, features: Float[Array, "n d"], draws: Array) -> Float[Array, "n size"]:
        variances, (noise, shifts) = self.basis.variances, self.strength
        ends, context = self.flow_ends(features, draws)
        # As the best estimate of the features is scaled, so that distances follow theirs.
        vectors = (ends - context @ shifts) * variances / jnp.sqrt(variances + noise**2)
        if self.coder is None:
            return vectors
        return jnp.hstack([vectors, self.coder.templates(features, draws[:, -1])])

    def predict(self, templates: Float[Array, "n size"]) -> Array:
        if self.coder is None:
            return jnp.zeros((templates.shape[0], 0), jnp.int32)
        return self.coder.predict(templates[:, self.vector_size :])

    def could_make(self, templates: np.ndarray) -> np.ndarray:
        if self.coder is None:
            return np.ones(len(templates), bool)
        return self.coder.could_make(templates[:, self.vector_size :])
