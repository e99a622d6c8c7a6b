"""The MLP attacker. Its compiled parts have fixed shapes, so folds and controls share them."""

import itertools

import jax
import numpy as np
import optax

from jaxpriv.audit.chunks import in_chunks
from jaxpriv.audit.lesson import Lesson

Layers = list[tuple[jax.Array, jax.Array]]

_WIDTHS = (128, 64)
_BATCH, _STEPS = 128, 24  # One call trains on this many batches.
_PREDICT_ROWS = 512
_WIDTH_STEP = 32
_MAX_ROUNDS, _PATIENCE, _MIN_GAIN = 40, 3, 1e-3
_MIN_EFFORT = 1024  # Calls times columns. Narrow features can afford to sit out a long plateau.
_OPTIMISER = optax.adamw(2e-3, weight_decay=0.1)
_AVERAGING = 0.05
_SOFTENINGS = (1, 0.5, 0.2, 0.05)


@jax.jit
def _forward(layers: Layers, x: jax.Array) -> jax.Array:
    for kernel, bias in layers[:-1]:
        x = jax.nn.relu(x @ kernel + bias)
    return x @ layers[-1][0] + layers[-1][1]


@jax.jit
def _start(layers: Layers) -> tuple:
    return layers, layers, _OPTIMISER.init(layers)


@jax.jit
def _train(state: tuple, x: jax.Array, secret: jax.Array) -> tuple:
    def loss(layers: Layers, x: jax.Array, secret: jax.Array) -> jax.Array:
        return optax.softmax_cross_entropy_with_integer_labels(_forward(layers, x), secret).mean()

    def step(state: tuple, batch: tuple) -> tuple[tuple, None]:
        layers, average, moments = state
        updates, moments = _OPTIMISER.update(jax.grad(loss)(layers, *batch), moments, layers)
        layers = optax.apply_updates(layers, updates)
        return (layers, optax.incremental_update(layers, average, _AVERAGING), moments), None

    return jax.lax.scan(step, state, (x, secret))[0]


def network(view: np.ndarray, lesson: Lesson) -> np.ndarray:
    """A three-layer MLP with averaged weights, stopped when the validation rows stop gaining."""
    rng = np.random.default_rng(lesson.seed)
    width = view.shape[1] + lesson.targets.shape[1]
    padding = np.zeros((len(view), -width % _WIDTH_STEP), np.float32)
    x = np.hstack([view, lesson.targets, padding])
    sizes = (x.shape[1], *_WIDTHS, lesson.classes)
    scales = (0.5 / np.sqrt(width), *np.sqrt(1 / np.array(_WIDTHS)))
    state = _start(
        [
            (np.float32(scale) * rng.standard_normal(shape, np.float32), np.zeros(shape[1], "f4"))
            for scale, shape in zip(scales, itertools.pairwise(sizes), strict=True)
        ]
    )
    # A round is about half a pass over the rows. Drawing rows by weight balances the classes.
    calls = -(-len(lesson.train) // (2 * _STEPS * _BATCH))
    best, best_loss, last_gain = state[1], np.inf, 0
    for round_ in range(_MAX_ROUNDS):
        shape, chances = (calls, _STEPS, _BATCH), lesson.weight / lesson.weight.sum()
        for drawn in rng.choice(len(lesson.train), shape, p=chances):
            state = _train(state, x[lesson.train[drawn]], lesson.secret[drawn].astype(np.int32))
        # An overconfident network can still be the better one, and the blend will soften it.
        scores = _predict(state[1], x, lesson.validation)
        loss = min(lesson.validation_loss(scores * softening) for softening in _SOFTENINGS)
        if loss < best_loss - _MIN_GAIN:
            last_gain = round_
        if loss < best_loss:
            best, best_loss = state[1], loss
        if round_ - last_gain >= _PATIENCE and (round_ + 1) * calls * x.shape[1] >= _MIN_EFFORT:
            break
    return _predict(best, x, lesson.asked)


def _predict(layers: Layers, x: np.ndarray, rows: np.ndarray) -> np.ndarray:
    return in_chunks(lambda chunk: _forward(layers, x[chunk]), rows, _PREDICT_ROWS)
