"""A trained run in use: inputs to templates, and templates to labels."""

import itertools
import json
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxpriv.audit.passing import Decision
from jaxpriv.config import Config
from jaxpriv.data.preparation import Preparation
from jaxpriv.errors import JaxprivError
from jaxpriv.models.batching import (
    finite_templates,
    in_batches,
    map_batches,
    require_rows,
    standardise,
)
from jaxpriv.models.precision import in_float32
from jaxpriv.models.resnet import ResNet
from jaxpriv.pipeline.decisions import OF_OTHER_WEIGHTS, digest_of, stored_decision
from jaxpriv.release import code as codes
from jaxpriv.release.coder import Coder
from jaxpriv.release.standalone import KEY_BYTES, keyed_draws
from jaxpriv.runs.checkpoints import Checkpoints
from jaxpriv.runs.folder import CERTIFICATE, CODE, DECISION, KEY, Run, open_run
from jaxpriv.training import defence

_REFUSAL = "This run did not pass, and may not be used to share anything. "


@in_float32
def pixel_features(config: Config, variables: Any, pixels: jax.Array) -> jax.Array:
    """The frozen encoder's features, in float32 on every platform.

    An encoder that trained on mirrored views averages over each image and its mirror.
    """
    encoder = ResNet(config.encoder.architecture)
    views = [pixels, pixels[:, :, ::-1]] if config.encoder.augmentation.flip else [pixels]
    return jnp.mean(jnp.array([encoder.apply(variables, view) for view in views]), axis=0)


_pixel_features = jax.jit(pixel_features, static_argnums=0)


def encode_pixels(
    config: Config, variables: Any, batches: Iterable[np.ndarray], devices: Sequence[Any] = ()
) -> np.ndarray:
    """`pixel_features` of all the batches, which go to this host's devices in turn."""
    if not devices:  # A CPU's devices share its cores.
        devices = jax.local_devices()[: 1 if jax.default_backend() == "cpu" else None]
    copies = itertools.cycle(jax.device_put(variables, device) for device in devices)
    return map_batches(lambda x: _pixel_features(config, next(copies), x), batches, len(devices))


@dataclass(frozen=True)
class Model:
    """What a finished run has learnt.

    Attributes:
        targets: Each target's classes, in the user's own label values.
        preparation: How a file becomes pixels. None for a run on features.
        coder: A certified run's code.
        key: The secret behind that code's draws.
        decision: A run that did not pass makes no templates.
        feature_titles: Of the columns that a run on features was trained on, if they had any.
    """

    config: Config
    targets: dict[str, list[str]]
    preparation: Preparation | None
    weights: dict[str, Any]
    coder: Coder | None = None
    key: bytes = field(default=b"", repr=False)
    decision: Decision = Decision(None)  # noqa: RUF009
    feature_titles: list[str] | None = None

    @classmethod
    def of(cls, run: Run, weights: dict[str, Any]) -> "Model":
        try:
            data = run.record["data"]
            preparation = data["preparation"] and Preparation(**data["preparation"])
            config = Config.from_dict(run.record["config"])
            parts = config, dict(data["targets"]), preparation, weights
            titles = data.get("feature_titles")
            if config.defence.kind != "certified":
                return cls(*parts, decision=stored_decision(run), feature_titles=titles)
            code, certificate = _read(run, CODE), _read(run, CERTIFICATE)
            decision = stored_decision(run)
            if json.loads(certificate).get("weights") not in (None, digest_of(weights, code)):
                decision = Decision(False, [OF_OTHER_WEIGHTS, "Run its train command again."])
            coder = Coder.from_bytes(code, weights["defence"]["classifier"])
            return cls(*parts, coder, _read_key(run), decision, titles)
        except JaxprivError:
            raise
        except Exception as error:  # Damaged files come as many kinds of error.
            raise JaxprivError(
                f"The settings in {run.folder} are damaged, or from a later jaxpriv: {error!r}"
            ) from error

    @property
    def input_shape(self) -> tuple[int, ...]:
        features = self.weights["scaler"]["mean"].shape
        return features if self.preparation is None else self.preparation.shape

    @property
    def template_size(self) -> int:
        settings = self.config.defence
        if self.coder is not None:
            return codes.codebook(self.coder.code).shape[1]
        return (
            settings.template_size if settings.obfuscates else len(self.weights["scaler"]["mean"])
        )

    def require_passed(self) -> None:
        self.decision.require(_REFUSAL)

    def templates(self, inputs: np.ndarray) -> np.ndarray:
        """float32 templates of prepared uint8 images or, for a run on features, of features."""
        if self.preparation is not None and inputs.dtype != np.uint8:
            raise JaxprivError(f"Images must be uint8, not {inputs.dtype}.")
        require_rows("images" if self.preparation else "features", inputs, self.input_shape)
        if self.preparation is not None:
            return self.templates_of_images(in_batches(inputs))
        self.require_passed()
        return self.protect(inputs, self.draws(inputs))

    def templates_of_images(self, batches: Iterable[np.ndarray]) -> np.ndarray:
        self.require_passed()
        draws = []

        def noting_draws() -> Iterator[np.ndarray]:
            for batch in batches:
                draws.append(self.draws(batch))
                yield batch

        features = encode_pixels(self.config, self.weights["encoder"], noting_draws())
        return self.protect(features, np.concatenate(draws))

    def draws(self, inputs: np.ndarray) -> np.ndarray:
        """What decides each input's word. A run without a code needs none, and gets zeros."""
        if self.coder is None:
            return np.zeros(len(inputs), np.float32)
        if len(self.key) < KEY_BYTES:
            raise JaxprivError(
                f"The run's file {KEY!r} is missing, unreadable or cut short. Copy it from "
                f"where the run was trained, or write {KEY_BYTES} secret random bytes into it."
            )
        return keyed_draws(self.key, inputs, pixels=self.preparation is not None)

    def protect(self, features: np.ndarray, draws: np.ndarray) -> np.ndarray:
        """Templates of the encoder's features."""
        scaled = standardise(self.weights["scaler"], features)
        return finite_templates(self.release, scaled, draws)

    def release(self, scaled: jax.Array, draws: jax.Array) -> jax.Array:
        """The pure function from standardised features to templates."""
        if self.coder is not None:
            return self.coder.templates(scaled, draws)
        return defence.obfuscate(self.config.defence, self.weights["defence"], scaled)

    def best_classes(self, templates: jax.Array) -> jax.Array:
        """The pure function from templates to each target's class number."""
        classes = tuple(map(len, self.targets.values()))
        if self.coder is not None:
            return codes.read_labels(classes, templates)
        params = self.weights["defence"]
        return defence.best_classes(self.config.defence, classes, params, templates)

    def predict(self, templates: np.ndarray) -> dict[str, np.ndarray]:
        """Each target's label for every template."""
        require_rows("templates", templates, (self.template_size,))
        templates = templates.astype(np.float32, copy=False)
        if self.coder is not None:
            words = {row.tobytes() for row in codes.codebook(self.coder.code)}
            for place, row in enumerate(templates):
                if (row + 0).tobytes() not in words:
                    raise JaxprivError(f"Row {place} is not a template of this run's code.")
        found = map_batches(self.best_classes, in_batches(templates))
        return {
            name: np.array(classes, object)[column]
            for (name, classes), column in zip(self.targets.items(), found.T, strict=True)
        }


def load_model(run: str | Path) -> Model:
    """The model of a finished run folder."""
    opened = open_run(run)
    if not opened.has_checkpoint("model"):
        if opened.record.get(DECISION):  # It was stopped before training, as it could not pass.
            stored_decision(opened).require(_REFUSAL)
        raise JaxprivError(f"{run} has not finished training. Run its train command again.")
    return Model.of(opened, read_weights(opened))


def read_weights(run: Run) -> dict[str, Any]:
    with Checkpoints(run.checkpoints("model"), read_only=True) as checkpoints:
        return checkpoints.restore()


def _read_key(run: Run) -> bytes:
    """Empty for whoever may not read it, who can still classify."""
    try:
        return run.read_file(KEY) or b""
    except PermissionError:
        return b""


def _read(run: Run, name: str) -> bytes:
    if (content := run.read_file(name)) is None:
        raise JaxprivError(f"{run.folder} has lost its {name}.")
    return content
