"""A trained run in use: whether it passed, inputs to templates, and templates to labels."""

import functools
import hashlib
import io
import itertools
import json
from collections.abc import Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from jaxpriv._checkpoints import Checkpoints
from jaxpriv._models.apply import (
    BATCH_SIZE,
    encoder_of,
    finite_templates,
    in_batches,
    in_float32,
    map_batches,
    map_rows,
    require_rows,
    standardise,
)
from jaxpriv._models.resnet import FOR_CPUS
from jaxpriv._runs import AUDIT, CERTIFICATE, CODE, DECISION, ERASURE, KEY, Run, open_run
from jaxpriv._stats.limits import resolve_limits
from jaxpriv.audit._results import Decision, decide
from jaxpriv.config import Config, DefenceConfig
from jaxpriv.data._pixels import Preparation
from jaxpriv.data._templates import Form, mark_values
from jaxpriv.errors import JaxprivError
from jaxpriv.release import Mechanism, Obfuscation
from jaxpriv.release.certificate import Certificate
from jaxpriv.release.coder import Coder
from jaxpriv.release.eraser import Basis, Eraser, Strength
from jaxpriv.release.reader import Reader
from jaxpriv.release.standalone import KEY_BYTES, keyed_draws

UNFINISHED = "The run has not finished its audit. Run its train command again."
OF_OTHER_WEIGHTS = "Its certificate is of other weights."
_FROM_EARLIER = "An earlier jaxpriv trained it: run its train command again to have it judged anew."


def read_certificate(run: Run) -> Certificate | None:
    content = run.read_file(CERTIFICATE)
    try:
        return None if content is None else Certificate.from_dict(json.loads(content))
    except (ValueError, KeyError, TypeError, AttributeError) as error:
        raise JaxprivError(
            f"{run.folder / CERTIFICATE} is damaged, or from a later jaxpriv: {error!r}"
        ) from error


def digest_of(weights: Any, code: bytes) -> str:
    """Ties a certificate to all that makes a template."""
    hashed = hashlib.sha256(code)
    for leaf in jax.tree.leaves(weights):
        hashed.update(np.ascontiguousarray(leaf).data)
    return hashed.hexdigest()[:24]


def stored_decision(run: Run) -> Decision:
    """The one that its audit ended with. 0.2.0 stored none, so its evidence is judged here."""
    settings = DefenceConfig.from_dict(run.record["config"]["defence"])
    if not settings.has_limits:
        return Decision(None)
    if stored := run.record.get(DECISION):
        return Decision(**stored)
    if DECISION in run.record or (certificate := read_certificate(run)) is None:
        return Decision(False, [UNFINISHED])
    figures = json.loads(run.read_file(AUDIT) or "{}") | {"code": certificate.to_dict()}
    found = figures.get("private", {}) | figures["code"]["private"]
    chance_levels = {
        name: found.get(name, {}).get("chance", 0) for name in run.record["data"]["private"]
    }
    # Its one limit served every column, whatever their chance levels.
    limit: Any = settings.max_leak
    limits = resolve_limits(
        None if limit is None else tuple((n, limit) for n in chance_levels), chance_levels
    )
    for each in filter(None, [*figures["code"]["private"].values(), figures["code"]["joint"]]):
        if each["bound"] is not None:  # It left out the people with copies, who may all leak.
            each["bound"] += (
                (1 - each["bound"]) * each["copied"] / (each["people"] + each["copied"])
            )
    obstacle = certificate.failure if certificate.max_leak == limit else OF_OTHER_WEIGHTS
    passed, reasons = decide(figures | {"obstacles": [obstacle] if obstacle else []}, limits)
    return Decision(passed, [*reasons, *[_FROM_EARLIER] * (not passed)])


_REFUSAL = "This run did not pass, and may not be used to share anything. "


@in_float32
def pixel_features(config: Config, variables: Any, pixels: jax.Array) -> jax.Array:
    """The frozen encoder's features, in float32 on every platform.

    An encoder that trained on mirrored views averages over each image and its mirror.
    """
    encoder = encoder_of(config.encoder)
    views = [pixels, pixels[:, :, ::-1]] if config.encoder.augmentation.flip else [pixels]
    return jnp.mean(jnp.array([encoder.apply(variables, view) for view in views]), axis=0)


_pixel_features = jax.jit(pixel_features, static_argnums=0)
_SLOW_BATCH_SIZE = 8


def encode_pixels(
    config: Config, variables: Any, batches: Iterable[np.ndarray], devices: Sequence[Any] = ()
) -> np.ndarray:
    """`pixel_features` of all the batches, which go to this host's devices in turn."""
    if not devices:  # A CPU's devices share its cores.
        devices = jax.local_devices()[: 1 if jax.default_backend() == "cpu" else None]
    copies = itertools.cycle(jax.device_put(variables, device) for device in devices)
    on_cpu = devices[0].platform == "cpu"
    # A CPU gains nothing from more, and a single photo is padded to a whole batch.
    size = (
        _SLOW_BATCH_SIZE if on_cpu and config.encoder.architecture not in FOR_CPUS else BATCH_SIZE
    )
    batches = (part for batch in batches for part in in_batches(batch, size))
    calls = max(len(devices), 2 * on_cpu)  # A second call uses the cores that one leaves idle.
    with ThreadPoolExecutor(calls) as pool:
        encode = functools.partial(pool.submit, _pixel_features, config)
        return map_batches(lambda pixels: encode(next(copies), pixels), batches, calls, size)


@dataclass(frozen=True)
class Model:
    """What a finished run has learnt.

    Attributes:
        targets: Each target's classes, in the user's own label values.
        preparation: How a file becomes pixels. None for a run on features.
        key: The secret behind the mechanism's draws.
        decision: A run that did not pass makes no templates.
        feature_titles: Of the columns that a run on features was trained on, if they had any.
    """

    config: Config
    targets: dict[str, list[str]]
    preparation: Preparation | None
    weights: dict[str, Any]
    mechanism: Mechanism
    key: bytes = field(repr=False)
    decision: Decision
    feature_titles: list[str] | None

    @property
    def input_shape(self) -> tuple[int, ...]:
        features = self.weights["scaler"]["mean"].shape
        return features if self.preparation is None else self.preparation.shape

    @property
    def template_size(self) -> int:
        return self.mechanism.template_size

    @property
    def _form(self) -> Form:
        traits = self.config.defence.traits
        return "marked" if traits.erases else "words" if traits.has_bound else "normalised"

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
        return self._protect(inputs, self._draws(inputs))

    def templates_of_images(self, batches: Iterable[np.ndarray]) -> np.ndarray:
        self.require_passed()
        draws = []

        def noting_draws() -> Iterator[np.ndarray]:
            for batch in batches:
                draws.append(self._draws(batch))
                yield batch

        features = encode_pixels(self.config, self.weights["encoder"], noting_draws())
        return self._protect(features, np.concatenate(draws))

    def _draws(self, inputs: np.ndarray) -> np.ndarray:
        """Zeros, for a mechanism that needs none."""
        if (shape := self.mechanism.draw_shape) is None:
            return np.zeros(len(inputs), np.float32)
        if len(self.key) < KEY_BYTES:
            raise JaxprivError(
                f"The run's file {KEY!r} is missing, unreadable or cut short. Copy it from "
                f"where the run was trained, or write {KEY_BYTES} secret random bytes into it."
            )
        return keyed_draws(self.key, inputs, pixels=self.preparation is not None, shape=shape)

    def _protect(self, features: np.ndarray, draws: np.ndarray) -> np.ndarray:
        """Templates of the encoder's features, whether or not the run has passed."""
        scaled = standardise(self.weights["scaler"], features)
        templates = finite_templates(self.mechanism.templates, scaled, draws)
        return mark_values(templates) if self._form == "marked" else templates

    def predict(self, templates: np.ndarray) -> dict[str, np.ndarray]:
        """Each target's label for every template."""
        require_rows("templates", templates, (self.template_size,))
        templates = templates.astype(np.float32, copy=False)
        if not (is_ours := self.mechanism.could_make(templates)).all():
            raise JaxprivError(f"Row {is_ours.argmin()} is not a template of this run.")
        found = map_rows(self.mechanism.predict, templates)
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
    weights = read_weights(opened)
    try:
        data, config = opened.record["data"], Config.from_dict(opened.record["config"])
        preparation = data["preparation"] and Preparation(**data["preparation"])
        targets, load = dict(data["targets"]), _LOADERS.get(config.defence.kind, _load_obfuscation)
        mechanism, decision = load(opened, config, weights)
        key = b"" if mechanism.draw_shape is None else _read_key(opened)
        titles = data.get("feature_titles")
        return Model(config, targets, preparation, weights, mechanism, key, decision, titles)
    except JaxprivError:
        raise
    except Exception as error:  # Damaged files come as many kinds of error.
        raise JaxprivError(
            f"The settings in {opened.folder} are damaged, or from a later jaxpriv: {error!r}"
        ) from error


def _load_obfuscation(run: Run, config: Config, weights: Any) -> tuple[Mechanism, Decision]:
    settings, classes = config.defence, tuple(len(c) for _, c in run.record["data"]["targets"])
    size = settings.template_size if settings.obfuscates else len(weights["scaler"]["mean"])
    return Obfuscation(settings, classes, weights["defence"], size), stored_decision(run)


def _load_code(run: Run, config: Config, weights: Any) -> tuple[Mechanism, Decision]:
    code, certificate, decision = _read(run, CODE), _read(run, CERTIFICATE), stored_decision(run)
    if json.loads(certificate).get("weights") not in (None, digest_of(weights, code)):
        decision = Decision(False, [OF_OTHER_WEIGHTS, "Run its train command again."])
    return Coder.from_bytes(code, weights["defence"]["classifier"]), decision


def _load_eraser(run: Run, config: Config, weights: Any) -> tuple[Mechanism, Decision]:
    stored, targets = np.load(io.BytesIO(_read(run, ERASURE))), len(run.record["data"]["targets"])
    code, decision = _read(run, CODE) if targets else b"", stored_decision(run)
    if json.loads(stored["facts"].item())["weights"] != digest_of(weights, code):
        decision = Decision(
            False, ["Its strength is of other weights. Run its train command again."]
        )
    reader = Reader(weights["defence"]["classifier"], tuple(stored["read_classes"].tolist()))
    strength = Strength(*(stored[name] for name in Strength._fields))
    coder = Coder.from_bytes(code, reader.params) if targets else None
    eraser = Eraser(reader, Basis(**weights["basis"]), weights["flow"], strength, coder, targets)
    return eraser, decision


_LOADERS = {"certified": _load_code, "erase": _load_eraser}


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
