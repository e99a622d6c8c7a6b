"""The first stage: an encoder learns from two views of each image."""

from typing import Any

import jax
import jax.numpy as jnp
import optax
from jaxtyping import Array, Float, PRNGKeyArray

from jaxpriv import losses
from jaxpriv._labelled import Columns
from jaxpriv._models.apply import encoder_of
from jaxpriv._models.heads import ProjectionHead
from jaxpriv._training.augment import two_views
from jaxpriv._training.defence import read_classes
from jaxpriv._training.state import Batch, Metrics, State, Step, combine, descend, new_state
from jaxpriv.config import Config

_PRIVATE_SHARE = 0.5  # Of a target's say in the loss.


def _spaces(config: Config, columns: Columns) -> list[float]:
    """The weight of each space of embeddings: one for each column that the classifier will read."""
    if config.encoder.loss == "nt_xent":
        return [1.0]
    secrets = len(read_classes(config.defence, columns)) - len(columns.targets)
    return [1.0] * len(columns.targets) + [_PRIVATE_SHARE] * secrets


def init(
    key: PRNGKeyArray,
    batch: Batch,
    config: Config,
    columns: Columns,
    tx: optax.GradientTransformation,
) -> State:
    """Random weights for batches like this one."""
    encoder_key, head_key, views_key = jax.random.split(key, 3)
    encoder = encoder_of(config.encoder)
    features, variables = encoder.init_with_output(encoder_key, batch["inputs"])
    head = ProjectionHead(len(_spaces(config, columns))).init(head_key, features)
    params = {"encoder": variables["params"], "head": head["params"]}
    return new_state(views_key, params, dict(variables.get("batch_stats", {})), tx)


def make_step(
    config: Config, columns: Columns, tx: optax.GradientTransformation, axis_name: str | None = None
) -> Step:
    """Builds the pure step. A batch has ``inputs`` (uint8 images), ``targets`` and ``private``."""
    settings = config.encoder
    on_accelerator = jax.default_backend() != "cpu"
    automatic = "bfloat16" if on_accelerator else "float32"
    dtype = jnp.dtype(automatic if settings.precision == "auto" else settings.precision)
    weights = _spaces(config, columns)
    encoder, head = encoder_of(settings, dtype, axis_name), ProjectionHead(len(weights))
    options: dict[str, Any] = {
        "temperature": settings.temperature,
        "backend": config.backend,
        "axis_name": axis_name,
    }

    def contrast(embeddings: Float[Array, "views d"], batch: Batch, column: int) -> Array:
        if settings.loss == "nt_xent":
            return losses.nt_xent(*jnp.split(embeddings, 2), **options)
        labels = [jnp.hstack([batch["targets"], batch["private"]])[:, column]]
        name = settings.loss if column < len(columns.targets) else "supcon"
        if name.startswith("private"):
            labels.append(combine(batch["private"], columns.private))
        loss = getattr(losses, name)
        return loss(embeddings, *(jnp.tile(label, 2) for label in labels), **options)

    def step(state: State, batch: Batch) -> tuple[State, Metrics]:
        key = jax.random.fold_in(state.key, state.step)
        views = two_views(
            key, batch["inputs"], settings.augmentation, dtype=dtype, axis_name=axis_name
        )

        def objective(params: dict[str, Any]) -> tuple[Array, Any]:
            variables = {"params": params["encoder"], "batch_stats": state.batch_stats}
            features, updated = encoder.apply(variables, views, train=True, mutable="batch_stats")
            spaces: Any = head.apply({"params": params["head"]}, features)
            each = jnp.stack([contrast(z.astype(dtype), batch, i) for i, z in enumerate(spaces)])
            loss = jnp.average(each, weights=jnp.array(weights))
            return loss, (loss, updated.get("batch_stats", {}))

        new, (loss, batch_stats) = descend(state, ("encoder", "head"), objective, tx, axis_name)
        return new._replace(step=state.step + 1, batch_stats=batch_stats), {"loss": loss}

    return step
