"""DeepObfuscator (Li et al., 2019) against the attribute attack alone, as the paper adapts it.

There is no contrastive stage: the whole network, from the pixels on, learns to serve a classifier
and to defeat an adversary. It gets the same backbone, heads, views and schedule as the other rows.
"""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxpriv._labelled import Columns, Labels
from jaxpriv._models.heads import Adversary
from jaxpriv._models.resnet import ResNet
from jaxpriv._training import defence
from jaxpriv._training.augment import two_views
from jaxpriv._training.stages import Stage, encoder_stage
from jaxpriv._training.state import (
    Batch,
    Metrics,
    State,
    Step,
    descend,
    global_mean,
    make_optimizer,
    new_state,
)
from jaxpriv.config import Config


def deep_obfuscator_stage(config: Config, images: np.ndarray, labels: Labels) -> Stage:
    stage = encoder_stage(config, images, labels)
    tx = make_optimizer(config.encoder.schedule, stage.steps)

    @jax.jit
    def init(batch: Batch) -> State:
        encoder_key, heads_key = jax.random.split(jax.random.PRNGKey(config.seed))
        encoder = ResNet(config.encoder.architecture)
        features, variables = encoder.init_with_output(encoder_key, batch["inputs"])
        heads = defence.init(heads_key, {**batch, "features": features}, config, labels.columns, tx)
        params = heads.params | {"encoder": variables["params"]}
        return new_state(heads.key, params, dict(variables["batch_stats"]), tx)

    return stage._replace(
        init=functools.partial(init, stage.batches.take(slice(1))),
        make_step=functools.partial(make_step, config, labels.columns, tx),
    )


def make_step(
    config: Config, columns: Columns, tx: optax.GradientTransformation, axis_name: str | None = None
) -> Step:
    """All players move at once, so that the network makes one pass a step."""
    encoder = ResNet(config.encoder.architecture, axis_name=axis_name)
    classifier = defence.classifier(config.defence, columns.targets)
    adversary = Adversary(columns.private, known_classes=())

    def cross_entropy(logits: Any, codes: jax.Array) -> jax.Array:
        rows = optax.softmax_cross_entropy_with_integer_labels(logits[0], jnp.tile(codes[:, 0], 2))
        return global_mean(rows.mean(), axis_name)

    def step(state: State, batch: Batch) -> tuple[State, Metrics]:
        key = jax.random.fold_in(state.key, state.step)
        views = two_views(key, batch["inputs"], config.encoder.augmentation, axis_name=axis_name)

        def attack(params: Any, templates: jax.Array) -> jax.Array:
            logits = adversary.apply({"params": params["adversary"]}, templates, None)
            return cross_entropy(logits, batch["private"])

        def objective(params: dict[str, Any]) -> tuple[jax.Array, Any]:
            variables = {"params": params["encoder"], "batch_stats": state.batch_stats}
            features, updated = encoder.apply(variables, views, train=True, mutable="batch_stats")
            templates = defence.obfuscate(config.defence, params, features)
            logits = classifier.apply({"params": params["classifier"]}, templates)
            target = cross_entropy(logits, batch["targets"])
            # One copy of the adversary's loss moves the network, and the other the adversary.
            fooled = attack(state.params, templates)
            learning = attack(params, jax.lax.stop_gradient(templates))
            loss = target - config.defence.attribute_weight * fooled + learning
            return loss, ({"target_loss": target, "adversary_loss": learning}, updated)

        new, (metrics, updated) = descend(state, tuple(state.params), objective, tx, axis_name)
        return new._replace(step=state.step + 1, batch_stats=updated["batch_stats"]), metrics

    return step
