"""What 0.2.0 wrote opens, and gives the results that it gave. write.py made the archives."""

import json
import pickle
import runpy
import tarfile
from pathlib import Path

import joblib
import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import load_digits

from jaxpriv import pipeline
from jaxpriv.errors import LimitNotMetError

USABLE = ["certified", "limited", "uncounted", "both", "attribute", "reconstruction", "none"]


def unpack(home, names=("*",)):
    for name in names:
        for archive in (Path(__file__).parent / "format_1").glob(f"{name}.tar.xz"):
            with tarfile.open(archive) as file:
                file.extractall(home, filter="data")
    return home


@pytest.fixture(scope="module")
def home(tmp_path_factory):
    return unpack(tmp_path_factory.mktemp("stored"))


def stored_inputs(home, name):
    """The inputs behind a run's stored templates, in their order."""
    if name != "images":
        return np.load(home / "some.npy").astype(np.float32)
    files = pd.read_csv(home / "runs/images/templates.rows.csv")["file"]
    roles = {"targets": ["size"], "private": ["secret"], "size": 8}
    pixels = pipeline.load_images(home / "images", labels=home / "images.csv", **roles).inputs
    return pixels[[int(Path(file).stem) for file in files]]


@pytest.mark.parametrize("name", [*USABLE, "images"])
def test_a_run_gives_its_templates_and_predictions(home, tmp_path, name):
    folder = home / "runs" / name
    templates = pipeline.load_model(folder / "run").templates(stored_inputs(home, name))
    np.testing.assert_allclose(templates, np.load(folder / "templates.npy"), rtol=1e-4, atol=1e-4)
    pipeline.classify(folder / "run", folder / "templates.npy", tmp_path / "p.csv")
    assert (tmp_path / "p.csv").read_text() == (folder / "predictions.csv").read_text()


def test_a_run_that_missed_its_limit_opens_and_is_still_refused(home):
    model = pipeline.load_model(home / "runs/missed/run")
    assert model.targets == {"size": ["large", "small"]}
    with pytest.raises(LimitNotMetError, match=r"51\.8%"):
        model.templates(np.load(home / "some.npy"))


@pytest.mark.parametrize("name", ["certified", "images"])
def test_an_export_runs_by_its_own_script(home, name):
    folder = home / "runs" / name
    key = b"" if name == "images" else (folder / "run/secret.key").read_bytes()
    client, server = (
        runpy.run_path(folder / "parts" / part / "part.py")["load"](key=key)
        for part in ("client", "server")
    )
    templates = np.load(folder / "templates.npy")
    np.testing.assert_allclose(client(stored_inputs(home, name)), templates, rtol=1e-4, atol=1e-4)
    assert server(templates) == pd.read_csv(folder / "predictions.csv").to_dict("list")


@pytest.mark.parametrize("name", ["templates", "linear", "rbf", "image", "noisy_pixels"])
def test_a_pickled_estimator_gives_its_results(home, name):
    estimator = pickle.loads((home / f"estimators/{name}.pickle").read_bytes())
    with np.load(home / f"estimators/{name}.npz") as stored:
        use = estimator.transform if name == "templates" else estimator.predict
        np.testing.assert_array_equal(use(stored["rows"]), stored["results"])


def test_the_svm_commands_model_still_reads_digits(home):
    (model,) = joblib.load(home / "estimators/svm/models.joblib").values()
    (fit,) = json.loads((home / "estimators/svm/svm.json").read_text())["fits"]
    pixels, digit = load_digits(return_X_y=True)
    right = model.predict(np.round(pixels * 255 / 16)).astype(int) == digit
    assert right.mean() == pytest.approx(fit["accuracy"], abs=0.04)
