"""A flow that carries noisy features, whatever their context, onto one Gaussian.

A network learns to tell the noise in features from their context. Following it from one level of
noise to a very high one is the probability flow of diffusion models (Song et al., 2021). At the end
only noise is left of the distribution, so the result is independent of the context, and yet each
row has moved one to one. One network serves every level at which the flow may start.

It learns only what differs from a Gaussian with the features' own variances, for which the flow
merely rescales. So it starts as the identity, and a few steps follow it closely.
"""

import functools
import math
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float

from jaxpriv._training.augment import draw_rows
from jaxpriv._training.stages import Batches, Stage
from jaxpriv._training.state import (
    Batch,
    Metrics,
    State,
    Step,
    descend,
    global_mean,
    initialiser,
    make_optimizer,
    new_state,
)
from jaxpriv.config import Schedule

SCHEDULE = Schedule(45, 256, "adamw", 0.003, 0.1, min_steps=500)
LEAST_NOISE = 0.25  # In the features' mean standard deviation, which is 1.
_MOST_NOISE = 3  # In that of their widest column.
_STEPS = 5
_WIDTH = 192
_COVARIANCE_CONTEXTS = 12  # So many of a context's leading values get a matrix of their own.


class Denoiser(nn.Module):
    """The noise in ``scaled`` rows of unit variance, less what a Gaussian's would be."""

    @nn.compact
    def __call__(
        self,
        scaled: Float[Array, "n d"],
        noise: Float[Array, "n 1"],
        context: Float[Array, "n c"],
        variances: Float[Array, " d"],
    ) -> Float[Array, "n d"]:
        level, deviations = jnp.log(noise), jnp.sqrt(variances + noise**2)
        given = jnp.hstack([context, level, jnp.sin(2 * level), jnp.cos(2 * level)])
        signal = scaled * jnp.sqrt(variances) / deviations
        from_zero = functools.partial(nn.Dense, use_bias=False, kernel_init=nn.initializers.zeros)
        hidden = jnp.hstack([signal, given])
        for gain in jnp.split(1 + from_zero(2 * _WIDTH)(given), 2, axis=1):
            hidden = nn.silu(gain * nn.Dense(_WIDTH)(hidden))
        # Contexts differ most in their covariances, which the layers above learn only roughly.
        products = context[:, :_COVARIANCE_CONTEXTS, None] * signal[:, None]
        both = jnp.hstack([hidden, 0.3 * products.reshape(signal.shape[0], -1)])
        return from_zero(signal.shape[1])(both) * noise / deviations


def _last_level(variances: Any) -> Array:
    return jnp.log(_MOST_NOISE * jnp.sqrt(variances.max()))


def follow(
    params: Any, scaled: Float[Array, "n d"], noise: Array, context: Array, variances: Array
) -> Float[Array, "n d"]:
    """Takes rows with this much noise to the flow's end, by the midpoint rule in its logarithm."""
    first = jnp.log(noise)
    length = jnp.maximum(_last_level(variances) - first, 0) / _STEPS

    def velocity(scaled: Array, level: Array) -> Array:
        noise = jnp.full((scaled.shape[0], 1), jnp.exp(level))
        found: Any = Denoiser().apply({"params": params}, scaled, noise, context, variances)
        return found * noise * jnp.sqrt(variances) / (variances + noise**2)

    def step(number: Array, scaled: Array) -> Array:
        level = first + number * length
        middle = scaled + length / 2 * velocity(scaled, level)
        return scaled + length * velocity(middle, level + length / 2)

    return jax.lax.fori_loop(0, _STEPS, step, scaled)


def make_step(
    variances: np.ndarray, tx: optax.GradientTransformation, axis_name: str | None = None
) -> Step:
    """Builds the pure step. A batch has ``features`` of these variances, and a ``context``."""

    def step(state: State, batch: Batch) -> tuple[State, Metrics]:
        features, keys = (
            batch["features"],
            jax.random.split(jax.random.fold_in(state.key, state.step)),
        )
        share = draw_rows(jax.random.uniform, keys[0], (len(features), 1), axis_name)
        noise = LEAST_NOISE * jnp.exp(share * (_last_level(variances) - math.log(LEAST_NOISE)))
        drawn = draw_rows(jax.random.normal, keys[1], features.shape, axis_name)
        deviations, own = jnp.sqrt(variances + noise**2), np.sqrt(variances)
        scaled = (features + noise * drawn) / deviations
        beyond_gaussian = (drawn * own - noise * features / own) / deviations

        def objective(params: Any) -> tuple[Array, Metrics]:
            arguments = scaled, noise, batch["context"], variances
            found: Any = Denoiser().apply({"params": params["flow"]}, *arguments)
            loss = global_mean(jnp.sum((found - beyond_gaussian) ** 2, axis=1).mean(), axis_name)
            return loss, {"loss": loss}

        state, metrics = descend(state, ("flow",), objective, tx, axis_name)
        return state._replace(step=state.step + 1), metrics

    return step


def flow_stage(
    features: np.ndarray, context: np.ndarray, variances: np.ndarray, schedule: Schedule, seed: int
) -> Stage:
    """On all of these rows."""
    arrays, steps = {"features": features, "context": context}, schedule.steps(len(features))
    tx = make_optimizer(schedule, steps)

    def init() -> State:
        weights_key, noise_key = jax.random.split(jax.random.fold_in(jax.random.PRNGKey(seed), 2))
        example = features[:1], np.ones((1, 1), np.float32), context[:1], variances
        params = Denoiser().init(weights_key, *example)["params"]
        return new_state(noise_key, {"flow": params}, {}, tx)

    batches = Batches(arrays, np.arange(len(features)), schedule.batch_size, seed)
    step = functools.partial(make_step, variances, tx)
    return Stage("flow", initialiser(init), step, batches, steps, scan=True)
