"""A trained run in use: inputs to templates, and templates to labels."""

import functools
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxpriv.config import Config
from jaxpriv.data.preparation import Preparation
from jaxpriv.errors import JaxprivError
from jaxpriv.models.resnet import ResNet
from jaxpriv.runs.checkpoints import Checkpoints
from jaxpriv.runs.folder import Run, open_run
from jaxpriv.training import defence

BATCH_SIZE = 128


def in_batches(rows: np.ndarray) -> Iterator[np.ndarray]:
    return (rows[start : start + BATCH_SIZE] for start in range(0, len(rows), BATCH_SIZE))


def map_batches(function: Callable, batches: Iterable[np.ndarray]) -> np.ndarray:
    """Applies a compiled function while the next batch is read.

    Short batches are padded, so one program serves every row whatever its neighbours.
    """
    results: list[np.ndarray] = []
    running: Any = None
    for batch in batches:
        padding = [(0, BATCH_SIZE - len(batch))] + [(0, 0)] * (batch.ndim - 1)
        launched = function(np.pad(batch, padding)), len(batch)
        if running is not None:
            results.append(np.asarray(running[0])[: running[1]])
        running = launched
    return np.concatenate([*results, np.asarray(running[0])[: running[1]]])


def encode_pixels(config: Config, variables: Any, batches: Iterable[np.ndarray]) -> np.ndarray:
    """The frozen encoder's features, in float32 on every platform.

    An encoder that trained on mirrored views averages over each image and its mirror.
    """
    encoder = ResNet(config.encoder.architecture)

    @jax.jit
    def features(variables: Any, pixels: jax.Array) -> jax.Array:
        views = [pixels, pixels[:, :, ::-1]] if config.encoder.augmentation.flip else [pixels]
        return jnp.mean(jnp.array([encoder.apply(variables, view) for view in views]), axis=0)

    return map_batches(functools.partial(features, jax.device_put(variables)), batches)


def standardise(scaler: dict[str, np.ndarray], features: np.ndarray) -> np.ndarray:
    scaled = np.empty(features.shape, np.float32)
    with np.errstate(over="ignore"):
        for rows, out in zip(in_batches(features), in_batches(scaled), strict=True):
            out[:] = (rows - scaler["mean"]) / scaler["scale"]
    return scaled


@dataclass(frozen=True)
class Model:
    """What a finished run has learnt.

    Attributes:
        targets: Each target's classes, in the user's own label values.
        preparation: How a file becomes pixels. None for a run on features.
    """

    config: Config
    targets: dict[str, list[str]]
    preparation: Preparation | None
    weights: dict[str, Any]

    @classmethod
    def of(cls, run: Run, weights: dict[str, Any]) -> "Model":
        try:
            data = run.record["data"]
            preparation = data["preparation"] and Preparation(**data["preparation"])
            config = Config.from_dict(run.record["config"])
            return cls(config, dict(data["targets"]), preparation, weights)
        except (KeyError, TypeError, AttributeError) as error:
            raise JaxprivError(
                f"The settings in {run.folder} are damaged, or from a later jaxpriv: {error!r}"
            ) from error

    def templates(self, inputs: np.ndarray) -> np.ndarray:
        """float32 templates of prepared uint8 images or, for a run on features, of features."""
        if self.preparation is None:
            return self.protect(inputs)
        if inputs.dtype != np.uint8:
            raise JaxprivError(f"Images must be uint8, not {inputs.dtype}.")
        _require_rows("images", inputs, self.preparation.shape)
        return self.protect(encode_pixels(self.config, self.weights["encoder"], in_batches(inputs)))

    def protect(self, features: np.ndarray) -> np.ndarray:
        """Templates of the encoder's features."""
        _require_rows("features", features, self.weights["scaler"]["mean"].shape)
        obfuscate = jax.jit(
            functools.partial(defence.obfuscate, self.config.defence, self.weights["defence"])
        )
        scaled = standardise(self.weights["scaler"], features)
        templates = map_batches(obfuscate, in_batches(scaled))
        if len(faulty := np.flatnonzero(~np.isfinite(templates).all(axis=1))):
            raise JaxprivError(f"Row {faulty[0]} is NaN, or too far from the training rows.")
        return templates

    def predict(self, templates: np.ndarray) -> dict[str, np.ndarray]:
        """Each target's label for every template."""
        settings = self.config.defence
        features = len(self.weights["scaler"]["mean"])
        width = features if settings.kind == "none" else settings.template_size
        _require_rows("templates", templates, (width,))
        classifier = defence.classifier(settings, tuple(map(len, self.targets.values())))

        @jax.jit
        def best_classes(batch: jax.Array) -> jax.Array:
            logits: Any = classifier.apply({"params": self.weights["defence"]["classifier"]}, batch)
            return jnp.stack([jnp.argmax(each, axis=1) for each in logits], axis=1)

        codes = map_batches(best_classes, in_batches(templates.astype(np.float32, copy=False)))
        return {
            name: np.array(classes, object)[column]
            for (name, classes), column in zip(self.targets.items(), codes.T, strict=True)
        }


def load_model(run: str | Path) -> Model:
    """The model of a finished run folder."""
    opened = open_run(Path(run))
    if not opened.has_checkpoint("model"):
        raise JaxprivError(f"{run} has not finished training. Run its train command again.")
    with Checkpoints(opened.checkpoints("model"), read_only=True) as checkpoints:
        return Model.of(opened, checkpoints.restore())


def _require_rows(what: str, array: np.ndarray, shape: tuple[int, ...]) -> None:
    if array.shape[1:] != shape or not len(array):
        wanted = ", ".join(map(str, shape))
        raise JaxprivError(f"This run takes {what} of shape (n, {wanted}); got {array.shape}.")
