"""What each row of the paper shares, and what its own classifier and adversary make of that."""

import dataclasses
from typing import Any, Literal

import jax
import numpy as np

from experiments.paper.deep_obfuscator import deep_obfuscator_stage
from experiments.paper.study import Arrays, Study, kept
from jaxpriv._labelled import FeatureSet, Labels
from jaxpriv._models.apply import finite_templates, fit_scaler, in_batches, map_batches, standardise
from jaxpriv._models.heads import Adversary
from jaxpriv._training import defence
from jaxpriv._training.stages import defence_stage, encoder_stage
from jaxpriv._training.state import State
from jaxpriv.config import Config, ContrastiveLoss, DefenceConfig, EncoderConfig
from jaxpriv.pipeline._model import encode_pixels
from jaxpriv.release._fitting import fit_code
from jaxpriv.release.code import read_labels

# The certified default has an encoder of its own, which learns the secret too.
Encoder = Literal[ContrastiveLoss, "certified"]

# Standard deviations: in grey levels, and in units of each feature's own.
IMAGE_NOISE, FEATURE_NOISE = 16.0, 0.5
# The package stops rewarding the obfuscator once the adversary's loss reaches that of a blind
# guess. A blind loss that is out of reach gives Eq. 20 as it is written.
_NO_CEILING = 1e4


@dataclasses.dataclass(frozen=True)
class Row:
    """A way of sharing images, with its encoder's loss and its γ if it has them."""

    method: Literal[
        "features",
        "noisy_images",
        "noisy_features",
        "dcor",
        "hsic",
        "adversary",
        "deep_obfuscator",
        "certified",
    ]
    loss: ContrastiveLoss | None = None
    gamma: int | None = None

    def __str__(self) -> str:
        return "-".join(str(part) for part in dataclasses.astuple(self) if part is not None)


def share(study: Study, row: Row, seed: int) -> Arrays:
    """Every image's ``templates``, and the guesses of the row's ``classifier``.

    Some rows add the guesses of their ``adversary``, or their certificate's ``bound``. Whatever
    trains on pixels does so once, with the study's seed; ``seed`` varies all that comes after.
    """
    if row.method == "certified":
        return certified(study, row, seed)
    if row.method == "deep_obfuscator":
        return deep_obfuscator(study, row)
    return defended(study, row, seed)


def settings(study: Study, seed: int, **changes: Any) -> Config:
    """The study's settings with another defence. As in the paper, it is not given the targets."""
    changed = study.config.defence.replace(given_targets=False, **changes)
    return study.config.replace(defence=changed, seed=seed)


def train_defence(
    study: Study, config: Config, features: np.ndarray, labels: Labels, name: str
) -> Arrays:
    """Trains the second stage on the training rows, and applies it to all rows."""
    stage = defence_stage(config, features, study.examples.inputs, labels)
    if config.defence.traits.hides_attribute:
        arrays = dict(stage.batches.arrays)
        arrays["blind_losses"] = np.full_like(arrays["blind_losses"], _NO_CEILING)
        stage = stage._replace(batches=dataclasses.replace(stage.batches, arrays=arrays))
    return _apply(config, study.fit(stage, name).params, features, labels)


@kept
def encoded(study: Study, loss: Encoder) -> Arrays:
    return {"features": _encode(study, _encoder(study, loss), None)}


@kept
def defended(study: Study, row: Row, seed: int) -> Arrays:
    rng = np.random.default_rng(seed)
    if row.method == "noisy_images":
        features = _encode(study, _encoder(study, row.loss), rng)
    else:
        features = encoded(study, row.loss)["features"]
    features = standardise(fit_scaler(features[study.split.train]), features)
    if row.method == "noisy_features":
        features += FEATURE_NOISE * rng.standard_normal(features.shape, np.float32)

    changes: dict[str, Any] = {"kind": "none"}
    if row.method == "adversary":
        changes = {"kind": "attribute", "attribute_weight": row.gamma}
    elif row.method in ("dcor", "hsic"):
        changes = {"kind": "reconstruction", "reconstruction_weight": row.gamma}
        changes["dependence"] = row.method
    config = settings(study, seed, **changes)
    return train_defence(study, config, features, study.labels, f"{row}-{seed}")


@kept
def deep_obfuscator(study: Study, row: Row) -> Arrays:
    config = settings(study, study.config.seed, kind="attribute", attribute_weight=row.gamma)
    state = study.fit(deep_obfuscator_stage(config, study.examples.inputs, study.labels), str(row))
    return _apply(config, state.params, _encode(study, state, None), study.labels)


@kept
def certified(study: Study, row: Row, seed: int) -> Arrays:
    """The stages of a default ``jaxpriv train``, with seeded draws in place of its secret key."""
    examples, labels = study.examples, study.labels
    config = _default(study).replace(seed=seed)
    features = encoded(study, "certified")["features"]
    scaler = fit_scaler(features[study.split.train])
    features = standardise(scaler, features)
    state = study.fit(defence_stage(config, features, examples.inputs, labels), f"{row}-{seed}")
    rows = FeatureSet(study.population, features, scaler["scale"])
    limits = study.population.limits(study.config.defence.max_leak)
    coder, certificate = fit_code(rows, state.params["classifier"], limits, seed)
    draws = np.random.default_rng(seed).random(len(features), np.float32)
    templates = finite_templates(coder.templates, features, draws)
    found = [*certificate.private.values(), certificate.joint]
    bounds = [each.bound for each in found if each and each.bound is not None]
    return {
        "templates": templates,
        "classifier": read_labels(labels.columns.targets, templates)[:, 0],
        "bound": max(bounds, default=np.nan),
    }


def _default(study: Study) -> Config:
    return study.config.replace(
        encoder=study.config.encoder.replace(loss=EncoderConfig.loss),
        defence=DefenceConfig(schedule=study.config.defence.schedule),
    )


def _encoder(study: Study, loss: Encoder | None) -> State:
    config = _default(study)
    if loss != "certified":
        config = study.config.replace(encoder=study.config.encoder.replace(loss=loss))
    return study.fit(encoder_stage(config, study.examples.inputs, study.labels), str(loss))


def _encode(study: Study, state: State, noise: np.random.Generator | None) -> np.ndarray:
    batches = in_batches(study.examples.inputs)
    if noise is not None:
        batches = (
            noise.normal(pixels, IMAGE_NOISE).round().clip(0, 255).astype(np.uint8)
            for pixels in batches
        )
    variables = {"params": state.params["encoder"], "batch_stats": state.batch_stats}
    return encode_pixels(study.config, variables, batches)


def _apply(config: Config, params: Any, features: np.ndarray, labels: Labels) -> Arrays:
    def over(rows: np.ndarray, function: Any) -> np.ndarray:
        return map_batches(jax.jit(function), in_batches(rows))

    templates = over(features, lambda x: defence.obfuscate(config.defence, params, x))
    classifier = defence.classifier(config.defence, labels.columns.targets)
    logits = {"classifier": lambda x: classifier.apply({"params": params["classifier"]}, x)[0]}
    if "adversary" in params:
        adversary = Adversary(labels.columns.private, known_classes=())
        logits["adversary"] = lambda x: adversary.apply({"params": params["adversary"]}, x, None)[0]
    guesses = {name: over(templates, read).argmax(axis=1) for name, read in logits.items()}
    return {"templates": templates, **guesses}
