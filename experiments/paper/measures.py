"""A row's figures: as the paper measures them, and against the audit's new attackers."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from experiments.paper.methods import Row, settings, share, train_defence
from experiments.paper.study import Arrays, Study, kept
from jaxpriv import losses
from jaxpriv.audit import Audit, audit
from jaxpriv.audit._attackers import make_views
from jaxpriv.audit._reconstruction import compare_images, mean_decoder, quick_decoder
from jaxpriv.audit.gan import gan_decoder
from jaxpriv.data._decoding import digest

_BATCH = 128  # The biased measures depend on it.
_PICTURES = 10


def utility(study: Study, row: Row, seed: int) -> Arrays:
    """The accuracy of the row's own classifier on the test rows, and its certificate if any."""
    shared = share(study, row, seed)
    accuracy = _accuracy(study, shared["classifier"], study.labels.targets)
    return {"accuracy": accuracy, "bound": shared.get("bound", np.nan)}


@kept
def dependence(study: Study, row: Row, seed: int) -> Arrays:
    """Of test images and their templates, as the mean over batches."""
    templates, rng = share(study, row, seed)["templates"], np.random.default_rng(seed)
    test = rng.permutation(study.split.test)
    size = min(_BATCH, len(test))
    found = [
        _dependence(study.examples.inputs[rows], templates[rows], study.labels.targets[rows, 0])
        for rows in test[: len(test) // size * size].reshape(-1, size)
    ]
    return {name: np.mean([batch[name] for batch in found]) for name in found[0]}


@jax.jit
def _dependence(images: jax.Array, templates: jax.Array, target: jax.Array) -> dict[str, Any]:
    dcor = functools.partial(losses.squared_distance_correlation, images)
    hsic = functools.partial(losses.hsic, images, normalized=True)
    of_others = jnp.roll(templates, 1, axis=0)
    return {
        "dcor": dcor(templates),
        "dcor_floor": dcor(of_others),
        "hsic": hsic(templates),
        "hsic_floor": hsic(of_others),
        "beyond_target": dcor(templates, unbiased=True, given=target),
    }


def decoded(study: Study, row: Row, seed: int) -> Arrays:
    """The paper's reconstruction attack: learn on the training rows, and draw the test rows."""
    return drawn(study, row, seed, "quick" if study.gan is None else digest([study.gan])[:8])


@kept
def drawn(study: Study, row: Row, seed: int, _decoder: str) -> Arrays:
    """``_decoder`` only names the result, so that a change of decoder keeps all the others."""
    images, split = study.examples.inputs, study.split
    views = make_views(share(study, row, seed)["templates"])
    if study.gan is None:
        mean_image = mean_decoder(images, np.zeros(len(images), int), split.train)
        draw = quick_decoder(views, images, mean_image, split, np.random.default_rng(seed))
    else:
        draw = gan_decoder(study.gan, views.whitened, images, split.train, seed, study.progress)
    scores = compare_images(images[split.test], draw(split.test), value_range=(0, 255))
    means = {name: values.mean() for name, values in scores.items()}
    return means | {"pictures": draw(shown_rows(study))}


def shown_rows(study: Study) -> np.ndarray:
    return np.random.default_rng(0).permutation(study.split.test)[:_PICTURES]


@kept
def inferred(study: Study, row: Row, seed: int) -> Arrays:
    """The paper's "private accuracy": of the row's own adversary, or else of a new classifier."""
    shared, labels = share(study, row, seed), study.labels
    if (guesses := shared.get("adversary")) is None:
        columns = labels.columns._replace(targets=labels.columns.private)
        secret = labels._replace(targets=labels.private, columns=columns)
        config, name = settings(study, seed, kind="none"), f"attacker-{row}-{seed}"
        guesses = train_defence(study, config, shared["templates"], secret, name)["classifier"]
    accuracy = _accuracy(study, guesses, labels.private)
    answers = guesses[study.split.test]
    return {
        "accuracy": accuracy,
        "flipped": max(accuracy, 1 - accuracy),
        "majority_share": np.bincount(labels.private[study.split.test, 0]).max() / len(answers),
        "commonest_answer": np.bincount(answers).max() / len(answers),
    }


@kept
def leak(study: Study, row: Row, seed: int) -> Arrays:
    """The audit's attribute attack."""
    found = _audit(study, row, seed, with_images=False).private["private"]
    low, high = found.interval
    return {"leak": found.leak, "low": low, "high": high}


@kept
def reconstruction(study: Study, row: Row, seed: int) -> Arrays:
    """The audit's reconstruction attack, with the quick decoder."""
    found = _audit(study, row, seed, with_images=True).reconstruction
    names = ("ssim", "ssim_floor", "ms_ssim", "ms_ssim_floor")
    return {name: np.nan if found is None else getattr(found, name) for name in names}


def _audit(study: Study, row: Row, seed: int, with_images: bool) -> Audit:
    examples, labels = study.examples, study.labels
    rows = study.split.test
    if row.method != "certified":  # A code is chosen on the validation rows.
        rows = np.union1d(study.split.validation, rows)
    return audit(
        share(study, row, seed)["templates"][rows],
        {} if with_images else {"private": labels.private[rows, 0]},
        {"target": labels.targets[rows, 0]},
        groups=None if examples.groups is None else examples.groups[rows],
        images=examples.inputs[rows] if with_images else None,
        seed=seed,
        target_accuracy={"target": utility(study, row, seed)["accuracy"]},
    )


def _accuracy(study: Study, guesses: np.ndarray, codes: np.ndarray) -> float:
    return float(np.mean((guesses == codes[:, 0])[study.split.test]))
