"""What the stages have in common: their state, their optimiser and a step of descent."""

import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jaxpriv.config import Schedule

Batch = Mapping[str, Any]
Metrics = dict[str, Float[Array, ""]]


class State(NamedTuple):
    """All that changes in a stage. ``params`` and ``opt_state`` have one entry per model."""

    step: Int[Array, ""]
    key: PRNGKeyArray
    params: dict[str, Any]
    batch_stats: dict[str, Any]
    opt_state: dict[str, Any]


Step = Callable[[State, Batch], tuple[State, Metrics]]


def new_state(
    key: PRNGKeyArray,
    params: dict[str, Any],
    batch_stats: dict[str, Any],
    tx: optax.GradientTransformation,
) -> State:
    opt_state = {name: tx.init(part) for name, part in params.items()}
    return State(jnp.zeros((), jnp.int32), key, params, batch_stats, opt_state)


def initialiser(init: Callable[..., State], *arguments: Any) -> Callable[[], State]:
    """A CPU takes seconds to optimise a program that draws weights, and milliseconds to run it."""
    options = {"xla_backend_optimization_level": 0} if jax.default_backend() == "cpu" else {}
    compiled = functools.cache(lambda: jax.jit(init).lower(*arguments).compile(options))
    return lambda: compiled()(*arguments)


def descend(
    state: State,
    parts: tuple[str, ...],
    objective: Callable[[dict[str, Any]], tuple[Float[Array, ""], Any]],
    tx: optax.GradientTransformation,
    axis_name: str | None,
) -> tuple[State, Any]:
    """Updates the named models against ``objective(params)``, the loss of the whole batch."""
    trained = {name: state.params[name] for name in parts}
    grads, aux = jax.grad(lambda some: objective(state.params | some), has_aux=True)(trained)
    grads = global_mean(grads, axis_name)
    params, opt_state = dict(state.params), dict(state.opt_state)
    for name in parts:
        updates, opt_state[name] = tx.update(grads[name], opt_state[name], params[name])
        params[name] = optax.apply_updates(params[name], updates)
    return state._replace(params=params, opt_state=opt_state), aux


def global_mean(tree: Any, axis_name: str | None) -> Any:
    return tree if axis_name is None else jax.lax.pmean(tree, axis_name)


def combine(codes: Int[Array, "n k"], classes: tuple[int, ...]) -> Int[Array, " n"]:
    """One label for each combination of the columns' classes."""
    joint = jnp.zeros(len(codes), jnp.int32)
    for column, count in enumerate(classes):
        # An odd base keeps every column in play if there are more combinations than int32 holds.
        joint = joint * (count | 1) + codes[:, column]
    return joint


def make_optimizer(schedule: Schedule, steps: int) -> optax.GradientTransformation:
    """The stage's optimiser. Biases and norms' scales get no weight decay."""
    warmup = int(schedule.warmup * steps)
    peak, decay = schedule.learning_rate, schedule.weight_decay
    rate = optax.warmup_cosine_decay_schedule(
        peak / (warmup + 1), peak, warmup, max(steps, warmup + 1)
    )

    def is_kernel(params: Any) -> Any:
        return jax.tree.map(lambda leaf: leaf.ndim > 1, params)

    def convolutions(params: Any) -> Any:
        as_matrix = optax.contrib.MuonDimensionNumbers((0, 1, 2), 3)
        return jax.tree.map(lambda leaf: as_matrix if leaf.ndim == 4 else None, params)

    if schedule.optimizer == "sgd":
        return optax.chain(optax.add_decayed_weights(decay, is_kernel), optax.sgd(rate, 0.9))
    if schedule.optimizer == "adamw":
        return optax.adamw(rate, weight_decay=decay, mask=is_kernel)
    # Muon for the convolutions and Adam for the rest, scaled to share one learning rate.
    return optax.contrib.muon(
        rate, weight_decay=decay, muon_weight_dimension_numbers=convolutions, consistent_rms=0.2
    )
