"""``jaxpriv svm``: accuracy against ε on images or features, and what the fits spend together."""

import dataclasses
import json
import math
import os
import secrets
import warnings
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import joblib
import numpy as np
from sklearn.base import ClassifierMixin, clone

from jaxpriv._io import Output
from jaxpriv._progress import Progress, note, quiet
from jaxpriv._report.svm import render_svm_report
from jaxpriv.errors import JaxprivError
from jaxpriv.svm._mechanism import check_guarantee, gaussian_epsilon, gaussian_mu
from jaxpriv.svm.estimator import PrivateSVC
from jaxpriv.svm.inputs import KERNELS, Bounds, declared_weights
from jaxpriv.svm.noisy_pixels import NoisyPixelSVC, image_epsilon, noised_rows
from jaxpriv.svm.tasks import Task, load_features, load_images

_BENCHMARK_EPSILONS = 0.1, math.log(2), 1.0, 3.0, 10.0
_LOOSE_BOUNDS = -1e9, 1e9  # The fit finds the scales within them, down to about 1e-4.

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


def train_on_images(
    data: str | None = None,
    out: str | Path = "svm",
    *,
    classes: Sequence[str] | None = None,
    epsilon: Sequence[float] = (),
    delta: float = 1e-5,
    kernel: str = "linear",
    class_weight: Mapping[str, float] | str | None = None,
    labels: Path | None = None,
    target: str | None = None,
    group: str | None = None,
    public_test: bool = False,
    paper: str | None = None,
    skip_bad: bool = False,
    progress: Progress | None = None,
) -> Sweep:
    """What ``jaxpriv svm`` does, with its options as arguments."""
    _check_guarantees(epsilon, delta)
    if paper not in (None, "image", "pixel", "off"):
        raise JaxprivError(f"`paper` is image, pixel or off; got {paper!r}.")
    if group and paper in ("image", "pixel"):
        raise JaxprivError("`paper` protects single images, so it cannot go with `group`.")
    output = _output(Path(out))
    task = load_images(
        data,
        labels=labels,
        target=target,
        group=group,
        classes=classes,
        public_test=public_test,
        skip_bad=skip_bad,
        progress=progress,
    )
    paper = paper or ("image" if task.benchmark and not group else "off")
    if paper != "off" and not len(task.test_labels):
        raise JaxprivError("`paper` only adds scores, so it needs `public_test=True`.")
    if paper != "off" and task.groups is not None:
        note("The paper's algorithm protects single images, so the identities are not used.")
        task = dataclasses.replace(task, groups=None)
    model = PrivateSVC(delta=delta, kernel=kernel, bounds=(0, 255), class_weight=class_weight)
    return _run(task, model, epsilon, None if paper == "off" else paper, output, progress or quiet)


def train_on_features(
    features: str | Path,
    out: str | Path = "svm",
    *,
    classes: Sequence[str] | None = None,
    epsilon: Sequence[float] = (),
    delta: float = 1e-5,
    kernel: str = "linear",
    class_weight: Mapping[str, float] | str | None = None,
    bounds: tuple[float, float] | None = None,
    labels: Path | None = None,
    target: str | None = None,
    group: str | None = None,
    public_test: bool = False,
    progress: Progress | None = None,
) -> Sweep:
    """What ``jaxpriv svm --features`` does, with its options as arguments."""
    _check_guarantees(epsilon, delta)
    if kernel == "rbf" and bounds is None:
        raise JaxprivError("`kernel='rbf'` measures distances by the bounds. Give tight `bounds`.")
    low, high = bounds = bounds or _LOOSE_BOUNDS
    Bounds.declared(bounds, 1)
    output = _output(Path(out))
    task = load_features(
        Path(features),
        labels=labels,
        target=target,
        group=group,
        classes=classes,
        public_test=public_test,
    )
    if outside := np.count_nonzero((task.train_inputs < low) | (task.train_inputs > high)):
        note(f"Clipped {outside:,} values to the bounds, {low:g} and {high:g}.")
    model = PrivateSVC(delta=delta, kernel=kernel, bounds=bounds, class_weight=class_weight)
    return _run(task, model, epsilon, None, output, progress or quiet)


def _check_guarantees(epsilons: Sequence[float], delta: float) -> None:
    for each in epsilons or [1.0]:
        check_guarantee(each, delta)
        if each == math.inf:
            raise JaxprivError("An infinite `epsilon` would not be private. Give a finite value.")


def _output(out: Path) -> Output:
    """Only a benchmark's results are replaced: others cost privacy to make again."""
    return Output(
        "a public benchmark's results (each run on the same data spends more epsilon)",
        tuple(out / name for name in ("svm.json", "models.joblib", "report.html")),
        lambda _: bool(json.loads((out / "svm.json").read_bytes())["benchmark"]),
    )


def _run(
    task: Task,
    model: PrivateSVC,
    epsilons: Sequence[float],
    paper: str | None,
    output: Output,
    progress: Progress,
) -> Sweep:
    declared_weights(model.class_weight, np.array(task.classes))
    output.paths[0].parent.mkdir(parents=True, exist_ok=True)  # If this fails, no ε is spent yet.
    model.set_params(classes=task.classes, image_shape=task.image_shape)
    epsilons = sorted(set(epsilons or (_BENCHMARK_EPSILONS if task.benchmark else [1.0])))
    sweep = _fit_all(task, model, epsilons, paper, progress)
    output.write(
        json.dumps(sweep.figures, indent=2, allow_nan=False).encode(),
        lambda file: joblib.dump(sweep.models, file),
        render_svm_report(sweep.figures, sweep.noised).encode(),
    )
    return sweep


def _fit_all(
    task: Task, svm: PrivateSVC, epsilons: Sequence[float], paper: str | None, progress: Progress
) -> Sweep:
    """Fits the SVM at each ε, and if ``paper`` is "image" or "pixel", Algorithm 1 too."""
    rows, test_rows = (
        inputs.reshape(len(inputs), task.train_inputs[0].size)
        for inputs in (task.train_inputs, task.test_inputs)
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
        models[epsilon] = clone(svm).set_params(epsilon=epsilon).fit(rows, labels, task.groups)
        record(models[epsilon], "PrivateSVC", test_rows)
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
    item = "image" if task.image_shape else "row"
    figures = {
        "format": FORMAT,
        "benchmark": task.benchmark,
        "item": item,
        "unit": item if task.groups is None else "person",
        "features": task.titles,
        "classes": list(task.classes),
        "class_weight": svm.class_weight,
        "train_rows": len(rows) if task.benchmark else None,
        "test_rows": len(test_rows),
        "paper_rows": PAPER_ROWS if paper else None,
        "fits": fits,
        "spent": _spent(fits, svm.delta),
    }
    return Sweep(figures, models, _noised_image(task, epsilons, paper or "image"))


def _scores(model: ClassifierMixin, rows: np.ndarray, task: Task) -> dict[str, Any]:
    if not len(rows):
        return {"accuracy": None, "balanced_accuracy": None, "confusion": None}
    predicted = np.array([task.classes.index(name) for name in model.predict(rows)])
    confusion = np.zeros((len(task.classes),) * 2, int)
    np.add.at(confusion, (task.test_labels, predicted), 1)
    sizes = confusion.sum(axis=1)
    return {
        "accuracy": np.trace(confusion) / len(rows),
        "balanced_accuracy": np.mean(confusion.diagonal()[sizes > 0] / sizes[sizes > 0]),
        "confusion": confusion.tolist(),
    }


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
    image = task.test_inputs[np.argmax(task.test_labels == 1)]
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
