"""The second stage: a classifier, and any obfuscator before it, learn on frozen features."""

import functools
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, Int, PRNGKeyArray

from jaxpriv import losses
from jaxpriv._labelled import Columns
from jaxpriv._models.apply import in_float32
from jaxpriv._models.heads import Adversary, Classifier, Obfuscator
from jaxpriv._training.augment import draw_rows
from jaxpriv._training.state import (
    Batch,
    Metrics,
    State,
    Step,
    combine,
    descend,
    global_mean,
    new_state,
)
from jaxpriv.config import Config, DefenceConfig

_DEPENDENCE = {
    "dcor": functools.partial(losses.squared_distance_correlation, unbiased=True),
    "hsic": functools.partial(losses.hsic, unbiased=True, normalized=True),
}


def _obfuscate(settings: DefenceConfig, params: Any, features: Float[Array, "n d"]) -> Any:
    """Standardised features to templates. With no obfuscator they are the same."""
    if not settings.obfuscates:
        return features
    return Obfuscator(settings.template_size).apply({"params": params["obfuscator"]}, features)


obfuscate = jax.jit(in_float32(_obfuscate), static_argnums=0)


def classifier(settings: DefenceConfig, classes: tuple[int, ...]) -> Classifier:
    """As in the paper, three layers beside an adversary and two otherwise."""
    return Classifier(classes, layers=3 if settings.traits.hides_attribute else 2)


@jax.jit(static_argnums=(0, 1))
@in_float32
def best_classes(
    settings: DefenceConfig, classes: tuple[int, ...], params: Any, templates: Float[Array, "n d"]
) -> Int[Array, "n targets"]:
    logits: Any = classifier(settings, classes).apply({"params": params["classifier"]}, templates)
    return jnp.stack([jnp.argmax(each, axis=1) for each in logits], axis=1)


def read_classes(settings: DefenceConfig, columns: Columns) -> tuple[int, ...]:
    """The classifier's columns. A code must know the secrets too, to offset what they do."""
    return columns.targets + (columns.private if settings.traits.is_tuned else ())


def _adversary(settings: DefenceConfig, columns: Columns) -> Adversary:
    return Adversary(columns.private, columns.targets if settings.given_targets else ())


def blind_losses(settings: DefenceConfig, targets: np.ndarray, private: np.ndarray) -> np.ndarray:
    """For each row and private column, the loss of the best adversary that sees no template."""

    def rows_alike(codes: np.ndarray) -> np.ndarray:
        _, kind, counts = np.unique(codes, axis=0, return_inverse=True, return_counts=True)
        return counts[kind.ravel()]

    known = targets if settings.given_targets else np.zeros_like(targets)
    same_value = [rows_alike(np.column_stack([known, column])) for column in private.T]
    return np.log(rows_alike(known)[:, None] / np.column_stack(same_value)).astype(np.float32)


def init(
    key: PRNGKeyArray,
    batch: Batch,
    config: Config,
    columns: Columns,
    tx: optax.GradientTransformation,
) -> State:
    """Random weights for batches like this one."""
    settings, keys, params = config.defence, jax.random.split(key, 4), {}
    if settings.obfuscates:
        obfuscator = Obfuscator(settings.template_size)
        params["obfuscator"] = obfuscator.init(keys[0], batch["features"])["params"]
    templates = _obfuscate(settings, params, batch["features"])
    model = classifier(settings, read_classes(settings, columns))
    params["classifier"] = model.init(keys[1], templates)["params"]
    if settings.traits.hides_attribute:
        adversary = _adversary(settings, columns)
        params["adversary"] = adversary.init(keys[2], templates, batch["targets"])["params"]
    return new_state(keys[3], params, {}, tx)


def make_step(
    config: Config, columns: Columns, tx: optax.GradientTransformation, axis_name: str | None = None
) -> Step:
    """Builds the pure step of any defence.

    A batch has ``features``, ``targets`` and ``private``; to hide the input, ``inputs`` (uint8
    images, or the user's features); for an adversary, the ``blind_losses``.
    """
    settings = config.defence

    def cross_entropies(logits: Sequence[Array], codes: Int[Array, "n k"]) -> Float[Array, " k"]:
        per_row = map(optax.softmax_cross_entropy_with_integer_labels, logits, codes.T)
        return global_mean(jnp.stack([loss.mean() for loss in per_row]), axis_name)

    def target_loss(params: Any, templates: Array, batch: Batch) -> Float[Array, ""]:
        model = classifier(settings, read_classes(settings, columns))
        logits: Any = model.apply({"params": params["classifier"]}, templates)
        codes = jnp.hstack([batch["targets"], batch["private"]])[:, : len(logits)]
        return cross_entropies(logits, codes).mean()

    def adversary_losses(params: Any, templates: Array, batch: Batch) -> Float[Array, " k"]:
        model = _adversary(settings, columns)
        logits: Any = model.apply({"params": params["adversary"]}, templates, batch["targets"])
        return cross_entropies(logits, batch["private"])

    def defender(batch: Batch, params: Any) -> tuple[Array, Metrics]:
        templates = _obfuscate(settings, params, batch["features"])
        loss = target_loss(params, templates, batch)
        metrics = {"target_loss": loss}
        if settings.traits.hides_input:
            given = combine(batch["targets"], columns.targets) if settings.given_targets else None
            # Images are wider than the fused kernels take, so "pallas" leaves the choice open.
            backend: Any = "xla" if config.backend == "xla" else "auto"
            evened = losses.standardize(templates, axis_name=axis_name)
            metrics["dependence"] = _DEPENDENCE[settings.dependence](
                batch["inputs"], evened, given=given, axis_name=axis_name, backend=backend
            )
            loss += settings.reconstruction_weight * metrics["dependence"]
        if settings.traits.hides_attribute:
            # Eq. 20 rewards making the adversary ever more wrong, and so has no lower bound.
            # Here the reward ends where the adversary does no better than without templates.
            blind = global_mean(batch["blind_losses"].mean(axis=0), axis_name)
            advantage = jax.nn.relu(blind - adversary_losses(params, templates, batch))
            loss += settings.attribute_weight * advantage.mean()
        return loss, metrics | {"loss": loss}

    def readers(batch: Batch, params: Any) -> tuple[Array, Metrics]:
        templates = _obfuscate(settings, params, batch["features"])
        adversary = adversary_losses(params, templates, batch).mean()
        return adversary + target_loss(params, templates, batch), {"adversary_loss": adversary}

    def step(state: State, batch: Batch) -> tuple[State, Metrics]:
        if settings.feature_noise:
            key, features = jax.random.fold_in(state.key, state.step), batch["features"]
            noise = draw_rows(jax.random.normal, key, features.shape, axis_name)
            batch = {**batch, "features": features + settings.feature_noise * noise}
        # Algorithm 1 takes turns, and Eq. 9 trains all at once.
        turns = [(tuple(state.params), defender)]
        if settings.traits.hides_attribute:
            turns = [(("obfuscator",), defender), (("adversary", "classifier"), readers)]
        metrics: Metrics = {}
        for parts, objective in turns:
            state, found = descend(state, parts, functools.partial(objective, batch), tx, axis_name)
            metrics |= found
        return state._replace(step=state.step + 1), metrics

    return step
