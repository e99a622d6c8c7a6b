"""Erased templates against their peers on CelebA, and by default on other kinds of data.

    python experiments/erasure.py faces CELEBA_FOLDER FEATURES.npy [--peers]
    python experiments/erasure.py others FASHION_MNIST_FOLDER
    python experiments/erasure.py scale FEATURES.npy

Every leak is the whole audit's, on the test people. `kept` is the mean AUC above a half of ridge
probes for the other attributes, among rows alike in secrets and target, as a share of that from all
the features. The probes learn on the training people's templates.
"""

import argparse
import ast
import functools
import importlib.util
import resource
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path

import numpy as np
import pandas as pd
from sklearn.decomposition import PCA, TruncatedSVD
from sklearn.feature_extraction.text import TfidfVectorizer
from sklearn.linear_model import LogisticRegression, RidgeCV
from sklearn.metrics import roc_auc_score
from sklearn.preprocessing import scale

import jaxpriv
from jaxpriv._labelled import TEST, TRAIN, FeatureSet, values_of
from jaxpriv._models.apply import finite_templates, standardise
from jaxpriv.audit import audit
from jaxpriv.cli._startup import start_jax
from jaxpriv.data.dataset import load_dataset
from jaxpriv.pipeline import Examples
from jaxpriv.release._erasure import at_strength

TASKS = [(["Male"], ["Smiling"]), (["Young"], ["Male"]), (["Male", "Young"], [])]


def gain(examples: Examples, values: np.ndarray) -> float:
    truth = (pd.DataFrame(examples.others) == "1").to_numpy()
    cell = np.unique(np.hstack(examples.labels[:2]), axis=0, return_inverse=True)[1].ravel()
    train, test = examples.split == TRAIN, examples.split == TEST
    x, y = scale(values.astype(np.float64)), truth.astype(np.float64)
    for rows in (cell == number for number in np.unique(cell)):
        x[rows] -= x[rows & train].mean(axis=0)
        y[rows] -= y[rows & train].mean(axis=0)
    scores = RidgeCV([1e2, 1e3, 1e4]).fit(x[train], y[train]).predict(x)
    gains = []
    for column, score in zip(truth.T, scores.T, strict=True):
        parts = [test & (cell == number) for number in np.unique(cell)]
        parts = [p for p in parts if min(column[p].sum(), (~column[p]).sum()) >= 10]
        if parts:
            areas = [roc_auc_score(column[p], score[p]) for p in parts]
            gains.append(np.average(areas, weights=[p.sum() for p in parts]) - 0.5)
    return float(np.mean(gains))


def leaks(examples: Examples, values: np.ndarray) -> str:
    test = examples.rows(TEST)
    found = audit(
        values[test],
        values_of(examples.private, test),
        values_of(examples.targets, test),
        groups=examples.groups[test],
        target_accuracy=dict.fromkeys(examples.targets, 0.0),
    )
    return ", ".join(f"{100 * each.leak:.1f}" for each in found.private.values())


def peers(examples: Examples, work: Path) -> Iterator[tuple[str, np.ndarray]]:
    """Each has 64 values, and noise in the same unit as ours."""
    import torch
    from concept_erasure import LeaceEraser, QuadraticEraser

    train, secret = examples.split == TRAIN, torch.tensor(examples.labels.private[:, 0]).long()
    x = scale(examples.inputs.astype(np.float64))
    x = PCA(64, random_state=0).fit(x[train]).transform(x)
    # Quadratic erasure needs each row's class, which a client has to estimate.
    guess = LogisticRegression(max_iter=300).fit(x[train], secret[train]).predict(x)
    x = torch.tensor(x / x.std(axis=0).mean())
    erased = {
        "Plain noise": x,
        "LEACE": LeaceEraser.fit(x[train], secret[train])(x),
        "Quadratic": QuadraticEraser.fit(x[train], secret[train])(x, torch.tensor(guess)),
    }
    noise = np.random.default_rng(0).normal(size=x.shape)
    for name, values in erased.items():
        for level in (0, 0.5, 1):
            yield f"{name}, noise {level:g}", values.numpy() + level * noise
    run = functools.partial(jaxpriv.train, examples, rivals=False)
    model = run(out=work / "paper", defence="attribute", template_size=64).model
    yield "Algorithm 1", model.templates(examples.inputs)
    yield "Certified", run(out=work / "code").model.templates(examples.inputs)


def faces(celeba: Path, features: Path, with_peers: bool) -> None:
    for private, targets in TASKS:
        table = celeba / "list_attr_celeba.txt"
        examples = jaxpriv.load_features(features, table, targets=targets, private=private)
        whole = gain(examples, examples.inputs)

        def show(
            name: str, values: np.ndarray, rows: Examples = examples, of: float = whole
        ) -> None:
            print(f"  {name}: leak {leaks(rows, values)}, kept {100 * gain(rows, values) / of:.1f}")

        with tempfile.TemporaryDirectory() as work:
            start = time.perf_counter()
            _, model, result = jaxpriv.train(examples, out=Path(work, "run"), defence="erase")
            print(f"Hide {private}, keep {targets}: {time.perf_counter() - start:.0f} s", end=", ")
            print(f"passed {result.passed}, noise {result.erasure['noise']}, {result.reasons}")
            print(f"  neighbours {result.utility.neighbour_recall:.3f}, {result.reidentification}")
            for name, found in result.private.items():
                print(f"  {name}: training rows {found.training_leak:.3f}", end=", ")
                print(result.erasure["private"][name])
            scaled = standardise(model.weights["scaler"], examples.inputs)
            for name, column in examples.targets.items():
                train, test = examples.rows(TRAIN), examples.rows(TEST)
                plain = LogisticRegression(C=0.01, max_iter=300).fit(
                    scaled[train], column.codes[train]
                )
                unprotected = plain.score(scaled[test], column.codes[test])
                print(
                    f"  {name}: {result.target[name].accuracy:.3f}, unprotected {unprotected:.3f}"
                )
            show("Erased, by default", model.templates(examples.inputs))
            if not (with_peers and targets):
                continue
            dataset = FeatureSet(examples, scaled, model.weights["scaler"]["scale"])
            draws = np.random.default_rng(0).random((len(scaled), 65), np.float32)
            for noise in (0.25, 1.0):
                eraser = at_strength(model.mechanism, dataset, noise, 0)
                show(f"Erased, noise {noise:g}", finite_templates(eraser.templates, scaled, draws))
            for name, values in peers(examples, Path(work)):
                show(name, values)


def docstrings() -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """Latent semantic analysis of five packages' docstrings, with each one's package and file."""
    rows = []
    for package in ("scipy", "sklearn", "pandas", "jax", "matplotlib"):
        folder = Path(importlib.util.find_spec(package).origin).parent
        for file in sorted(f for f in folder.rglob("*.py") if "tests" not in f.parts):
            nodes = (
                n for n in ast.walk(ast.parse(file.read_text())) if isinstance(n, ast.FunctionDef)
            )
            texts = [text for text in map(ast.get_docstring, nodes) if text and len(text) > 60]
            rows += [(text[:300], package, str(file)) for text in texts[:20]]
    table = pd.DataFrame(rows, columns=["text", "package", "file"]).drop_duplicates("text")
    counts = TfidfVectorizer(min_df=3, sublinear_tf=True).fit_transform(table.text)
    return TruncatedSVD(256, random_state=0).fit_transform(counts), table.package, table.file


def others(fashion: Path) -> None:
    images = load_dataset(fashion, columns=["label"])
    pixels = images.images[:20_000].reshape(20_000, -1).astype(np.float32)
    kinds = {
        "Fashion-MNIST's pixels, hide the class": (
            pixels,
            images.columns["label"].codes[:20_000],
            None,
        ),
        "Docstrings, hide the package": docstrings(),
    }
    for name, (x, secret, groups) in kinds.items():
        try:
            model = jaxpriv.ErasedTemplates().fit(x, private=secret, groups=groups)
        except jaxpriv.LimitNotMetError as error:
            print(f"{name}: {error}")
            continue
        test, found = model.test_rows_, model.audit_.private["private"]
        people = None if groups is None else np.asarray(groups)[test]
        before = audit(x[test], {"s": np.asarray(secret)[test]}, groups=people).private["s"].leak
        print(
            f"{name}, {len(x):,} rows: leak {before:.3f} before and {found.leak:.3f} after, chance "
            f"{found.chance:.2f}, noise {model.noise_}, "
            f"neighbours {model.audit_.utility.neighbour_recall:.3f}"
        )


def at_scale(features: Path, copies: int) -> None:
    """The transformer, whose fit ends with the whole audit. Copies get a little noise."""
    x, rng = np.tile(np.load(features), (copies, 1)).astype(np.float32), np.random.default_rng(0)
    x += rng.standard_normal(x.shape, np.float32) / 10
    secret = x[:, :50].sum(axis=1) + rng.normal(size=len(x))
    start = time.perf_counter()
    model = jaxpriv.ErasedTemplates().fit(x, private=secret > np.median(secret))
    seconds, memory = (
        time.perf_counter() - start,
        resource.getrusage(resource.RUSAGE_SELF).ru_maxrss,
    )
    start = time.perf_counter()
    model.transform(x)
    rate = len(x) / (time.perf_counter() - start)
    print(f"{len(x):,} rows: fit {seconds:.0f} s, {memory / 1e6:.1f} GB; {rate:,.0f} rows/s")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("part", choices=["faces", "others", "scale"])
    parser.add_argument("paths", type=Path, nargs="+")
    parser.add_argument("--peers", action="store_true")
    parser.add_argument("--copies", type=int, default=1)
    options = parser.parse_args()
    start_jax()
    if options.part == "faces":
        faces(*options.paths, options.peers)
    elif options.part == "others":
        others(*options.paths)
    else:
        at_scale(*options.paths, options.copies)
