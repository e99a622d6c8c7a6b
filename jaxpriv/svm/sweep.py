"""Accuracy against ε: the fits behind ``jaxpriv svm``, and what they spend together."""

import dataclasses
import math
import os
import secrets
import warnings
from collections.abc import Sequence
from typing import Any

import numpy as np
from sklearn.base import ClassifierMixin

from jaxpriv.progress import Progress
from jaxpriv.svm.estimator import PrivateSVC
from jaxpriv.svm.inputs import KERNELS, Bounds
from jaxpriv.svm.mechanism import gaussian_epsilon, gaussian_mu
from jaxpriv.svm.noisy_pixels import NoisyPixelSVC, image_epsilon, noised_rows
from jaxpriv.svm.sources import Task

FORMAT = 1
# Algorithm 1's time grows with the square of its rows, and noise makes each a support vector.
PAPER_ROWS = 2_000


@dataclasses.dataclass(frozen=True)
class Sweep:
    """What a sweep found.

    Attributes:
        figures: The contents of svm.json. On the user's own data, nothing in them comes from the
            training rows except through a fit.
        models: The `PrivateSVC` of each ε.
        noised: For a benchmark, one image with Algorithm 1's noise at each ε, and then clean.
    """

    figures: dict[str, Any]
    models: dict[float, PrivateSVC]
    noised: list[dict[str, Any]]


def run_sweep(
    task: Task,
    epsilons: Sequence[float],
    *,
    delta: float,
    kernel: str,
    paper: str | None,
    progress: Progress,
) -> Sweep:
    """Fits `PrivateSVC` at each ε, and if ``paper`` is "image" or "pixel", Algorithm 1 too."""
    rows, test_rows = (
        images.reshape(len(images), task.train_images[0].size)
        for images in (task.train_images, task.test_images)
    )
    names = np.array(task.classes)
    labels = names[task.train_labels]
    fits: list[dict[str, Any]] = []
    total = len(epsilons) * (3 if paper else 1)

    def record(model: Any, method: str, tested: np.ndarray) -> None:
        settings = {"method": method, "kernel": model.kernel, "epsilon": model.epsilon}
        guarantee = {"image_epsilon": model.epsilon_, "delta": model.delta_}
        scores = _scores(model, tested, task)
        fits.append(settings | guarantee | {"labels_protected": model.is_private_} | scores)
        progress("Fits", len(fits), total)

    progress("Fits", 0, total)
    models = {}
    for epsilon in epsilons:
        model = PrivateSVC(epsilon, delta, kernel=kernel, classes=task.classes, bounds=(0, 255))
        models[epsilon] = model.set_params(image_shape=task.train_images.shape[1:])
        record(model.fit(rows, labels), "PrivateSVC", test_rows)
    if paper:
        # Drawn in secret: rows are sorted by name, so one replaced image would shift a fixed draw.
        chosen = secrets.SystemRandom().sample(range(len(rows)), min(len(rows), PAPER_ROWS))
        unit = task.white / 255
        for epsilon in epsilons:
            for each in KERNELS:
                noisy = NoisyPixelSVC(
                    epsilon, per=paper, kernel=each, classes=task.classes, bounds=(0, task.white)
                )
                with warnings.catch_warnings(action="ignore"):  # The table gives the true ε.
                    noisy.fit(rows[chosen] * unit, labels[chosen])
                record(noisy, f"Algorithm 1, per {paper}", test_rows * unit)
    figures = {
        "format": FORMAT,
        "benchmark": task.benchmark,
        "classes": list(task.classes),
        "train_rows": len(rows) if task.benchmark else None,
        "test_rows": len(test_rows),
        "paper_rows": PAPER_ROWS if paper else None,
        "fits": fits,
        "spent": _spent(fits, delta),
    }
    return Sweep(figures, models, _noised_image(task, epsilons, paper or "image"))


def _scores(model: ClassifierMixin, rows: np.ndarray, task: Task) -> dict[str, Any]:
    if not len(rows):
        return {"accuracy": None, "confusion": None}
    predicted = np.array([task.classes.index(name) for name in model.predict(rows)])
    confusion = np.zeros((len(task.classes),) * 2, int)
    np.add.at(confusion, (task.test_labels, predicted), 1)
    return {"accuracy": np.trace(confusion) / len(rows), "confusion": confusion.tolist()}


def _spent(fits: Sequence[dict[str, Any]], delta: float) -> dict[str, Any]:
    """The ε of all fits together, which were all planned before the first.

    Algorithm 1 only protects a record that is replaced. For `PrivateSVC` that is a removal and an
    addition, which doubles each μ, or each pure ε.
    """
    ours = [fit["epsilon"] for fit in fits if fit["method"] == "PrivateSVC"]
    papers = [fit["image_epsilon"] for fit in fits if fit["method"] != "PrivateSVC"]

    def together(changes: int) -> float:
        if not delta:
            return changes * sum(ours)
        return gaussian_epsilon(changes * math.hypot(*(gaussian_mu(e, delta) for e in ours)), delta)

    return {
        "epsilon": together(2) + sum(papers) if papers else together(1),
        "delta": delta,
        "neighbours": "replaced" if papers else "added or removed",
        "labels_protected": all(fit["labels_protected"] for fit in fits),
        "private_svc_epsilon": together(1),
    }


def _noised_image(task: Task, epsilons: Sequence[float], per: str) -> list[dict[str, Any]]:
    """The paper's Figure 2, on a test image. None is made of the user's own data."""
    if not task.benchmark:
        return []
    image = task.test_images[np.argmax(task.test_labels == 1)]
    row, bounds = (
        image.reshape(1, -1) * (task.white / 255),
        Bounds.declared((0, task.white), image.size),
    )
    return [
        {
            "per": per,
            "epsilon": epsilon,
            "image_epsilon": image_epsilon(epsilon, per, bounds),
            "pixels": np.uint8(
                255 * bounds.scale(noised_rows(row, bounds, epsilon, per, os.urandom))
            ).reshape(image.shape),
        }
        for epsilon in (*epsilons, math.inf)
    ]
