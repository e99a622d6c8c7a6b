"""``jaxpriv svm``: accuracy against ε on a set of images, and what the fits spend together."""

import dataclasses
import json
import math
import os
import re
import secrets
import warnings
import zlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import joblib
import numpy as np
from sklearn.base import ClassifierMixin

from jaxpriv._io import Output
from jaxpriv._labelled import TEST, Column
from jaxpriv._progress import Progress, quiet
from jaxpriv._report.svm import render_svm_report
from jaxpriv.data._labels import select_labels, split_rows, stated_split
from jaxpriv.data._pixels import Preparation
from jaxpriv.data._tables import fold
from jaxpriv.data.dataset import decode_source, open_source
from jaxpriv.errors import JaxprivError
from jaxpriv.svm._image_features import SIDE
from jaxpriv.svm._mechanism import check_guarantee, gaussian_epsilon, gaussian_mu
from jaxpriv.svm.estimator import PrivateSVC
from jaxpriv.svm.inputs import KERNELS, Bounds
from jaxpriv.svm.noisy_pixels import NoisyPixelSVC, image_epsilon, noised_rows

# By a checksum of the images' sum, which no name or order changes. With each goes the value of a
# white pixel in the paper's noise.
_BENCHMARKS = {
    0x1A15BFCB: ("scikit-learn's digits", 16),
    0x8B26BBA5: ("MNIST", 1),
    0xCB226F93: ("Fashion-MNIST", 1),
}


@dataclasses.dataclass(frozen=True)
class Task:
    """uint8 images ``(n, height, width, channels)``, and labels as places among the classes.

    Attributes:
        benchmark: The name of a well-known public dataset, or None for the user's own data.
        white: The value of a white pixel, on the scale on which per-pixel noise is 1 / ε.
    """

    train_images: np.ndarray
    train_labels: np.ndarray
    test_images: np.ndarray  # Empty unless the test set is public.
    test_labels: np.ndarray
    classes: tuple[str, ...]
    benchmark: str | None
    white: int


def load_task(
    data: str | None,
    *,
    labels: Path | None = None,
    target: str | None = None,
    classes: Sequence[str] | None = None,
    public_test: bool = False,
    skip_bad: bool = False,
    progress: Progress | None = None,
) -> Task:
    """Reads the data. Only a benchmark may go without ``classes``, or have a test set drawn."""
    if target and re.search(r":\s*\d+ ?bins$", fold(target)):
        raise JaxprivError(
            f"The target {target} would read the bins' edges from the data. State them, as in "
            "age:18,40,65."
        )
    source = open_source(data, labels, [target] if target else (), progress)
    target = target or next((n for n in ("label", "digit") if source.table.find(n) is not None), "")
    if not target:
        raise JaxprivError(f"{source.table.source} has no column 'label'. Name one with `target`.")
    stated = stated_split(source.table)
    has_test = stated is not None and bool((stated == TEST).any())
    could_be_benchmark = source.shape in ((8, 8, 1), (28, 28, 1))
    if not could_be_benchmark:  # Before the wait for decoding.
        _check_declarations(classes, public_test, has_test)
    size = min(side or SIDE for side in (*source.shape[:2], SIDE))
    chosen = select_labels(source.table, [target], None)
    preparation = Preparation.suited_to(source.shape, size)
    decoded = decode_source(source, chosen.rows, preparation, skip_bad, progress)
    chosen, images = chosen.take(decoded.rows), decoded.pixels
    benchmark, white = _BENCHMARKS.get(zlib.crc32(images.sum(axis=0, dtype="<i8").data), (None, 1))
    if benchmark is None:
        _check_declarations(classes, public_test, has_test)
    column = chosen.columns[target]
    classes = tuple(classes or column.classes)
    codes = _places(column, classes, decoded.names)
    # A drawn split depends on every row, so on private data only a stated one counts.
    split = split_rows(chosen, 0) if benchmark and not has_test else stated_split(chosen.table)
    held_out = np.zeros(len(codes), bool) if split is None else split == TEST
    if held_out.all():
        raise JaxprivError(f"{source.table.source} marks no usable row as train.")
    scored = held_out & (public_test or benchmark is not None)
    return Task(
        train_images=images[~held_out],
        train_labels=codes[~held_out],
        test_images=images[scored],
        test_labels=codes[scored],
        classes=classes,
        benchmark=benchmark,
        white=white,
    )


def _check_declarations(classes: Sequence[str] | None, public_test: bool, has_test: bool) -> None:
    if classes is None:
        raise JaxprivError(
            "On your own data, list every possible label with `classes`, such as cat,dog. "
            "Reading them from the data would give away a rare one."
        )
    if public_test and not has_test:
        raise JaxprivError(
            "`public_test=True` needs rows that are marked as test: folders train/CLASS and "
            "test/CLASS, or a 'split' column in `labels`."
        )


def _places(column: Column, classes: Sequence[str], names: Sequence[str]) -> np.ndarray:
    """Each row's place among the declared classes. Case and zeros count only if they must."""
    if len(set(classes)) < max(len(classes), 2):
        raise JaxprivError(f"`classes` must list two or more different labels; got {classes}.")

    def place(label: str) -> int:
        alike = [index for index, name in enumerate(classes) if _plain(name) == _plain(label)]
        return classes.index(label) if label in classes else alike[0] if len(alike) == 1 else -1

    codes = np.array(list(map(place, column.classes)))[column.codes]
    if (codes < 0).any():
        row = int(np.argmax(codes < 0))
        raise JaxprivError(
            f"Image {names[row]} has the label {column.classes[column.codes[row]]!r}, which is "
            "not in `classes`."
        )
    return codes


def _plain(label: str) -> str | float:
    return float(label) if re.fullmatch(r"[-+]?\d+(\.\d*)?", label) else fold(label)


_BENCHMARK_EPSILONS = 0.1, math.log(2), 1.0, 3.0, 10.0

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
    labels: Path | None = None,
    target: str | None = None,
    public_test: bool = False,
    paper: str | None = None,
    skip_bad: bool = False,
    progress: Progress | None = None,
) -> Sweep:
    """What ``jaxpriv svm`` does, with its options as arguments."""
    for each in epsilon or [1.0]:
        check_guarantee(each, delta)
        if each == math.inf:
            raise JaxprivError("An infinite `epsilon` would not be private. Give a finite value.")
    if paper not in (None, "image", "pixel", "off"):
        raise JaxprivError(f"`paper` is image, pixel or off; got {paper!r}.")
    output = _output(out := Path(out))
    task = load_task(
        data,
        labels=labels,
        target=target,
        classes=classes,
        public_test=public_test,
        skip_bad=skip_bad,
        progress=progress,
    )
    paper = paper or ("image" if task.benchmark else "off")
    if paper != "off" and not len(task.test_labels):
        raise JaxprivError("`paper` only adds scores, so it needs `public_test=True`.")
    out.mkdir(parents=True, exist_ok=True)  # If this fails, no ε is spent yet.
    sweep = run_sweep(
        task,
        sorted(set(epsilon or (_BENCHMARK_EPSILONS if task.benchmark else [1.0]))),
        delta=delta,
        kernel=kernel,
        paper=None if paper == "off" else paper,
        progress=progress or quiet,
    )
    output.write(
        json.dumps(sweep.figures, indent=2, allow_nan=False).encode(),
        lambda file: joblib.dump(sweep.models, file),
        render_svm_report(sweep.figures, sweep.noised).encode(),
    )
    return sweep


def _output(out: Path) -> Output:
    """Only a benchmark's results are replaced: others cost privacy to make again."""
    return Output(
        "a public benchmark's results (each run on the same images spends more epsilon)",
        tuple(out / name for name in ("svm.json", "models.joblib", "report.html")),
        lambda _: bool(json.loads((out / "svm.json").read_bytes())["benchmark"]),
    )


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
