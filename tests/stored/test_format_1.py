"""What 0.2.0 wrote opens, and gives the results that it gave. write.py made the archives."""

import json
import pickle
import runpy
import shutil
import tarfile
from pathlib import Path

import joblib
import numpy as np
import pandas as pd
import pytest
from sklearn.datasets import load_digits

from jaxpriv import pipeline
from jaxpriv.errors import LimitNotMetError
from tests.cli.test_train import contents, jaxpriv
from tests.stored.write import RUNS

pytestmark = pytest.mark.slow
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


@pytest.mark.parametrize(
    ("file", "change", "cause"),
    [
        ("certificate.json", lambda s: s["private"]["secret"].update(bound=0.62), "62.0%"),
        ("certificate.json", lambda s: s.update(failure="No code keeps the leak"), "No code"),
        ("certificate.json", lambda s: s["private"]["secret"].update(copied=600), "not shown"),
        ("certificate.json", lambda s: s.update(max_leak=0.9), "of other weights"),
        ("audit.json", lambda s: s["private"]["secret"].update(interval=[0.6, 0.7]), "contradicts"),
    ],
)
def test_a_default_run_is_judged_by_what_it_stored(tmp_path, file, change, cause):
    run = unpack(tmp_path, ["certified"]) / "runs/certified/run"
    change(stored := json.loads((run / file).read_text()))
    (run / file).write_text(json.dumps(stored))
    with pytest.raises(LimitNotMetError, match=cause):
        pipeline.export(run, tmp_path / "parts")
    pipeline.classify(run, run.parent / "templates.npy", tmp_path / "p.csv")


@pytest.mark.parametrize("finished", [True, False])
def test_a_run_resumes_on_the_split_that_it_began_with(tmp_path, finished):
    folder = unpack(tmp_path, ["inputs", "certified"]) / "runs/certified"
    if not finished:
        shutil.rmtree(folder / "run/checkpoints/model")
    stages = contents(folder / "run/checkpoints/defence")
    assert jaxpriv(tmp_path, f"{RUNS['certified']} --out {folder}/run") == 0
    assert contents(folder / "run/checkpoints/defence") == stages
    assert json.loads((folder / "run/audit.json").read_text())["data"]["people"] == 900
    if finished:
        assert json.loads((folder / "run/certificate.json").read_text())["training_leaks"]
        templates = pipeline.load_model(folder / "run").templates(stored_inputs(tmp_path, "some"))
        np.testing.assert_array_equal(templates, np.load(folder / "templates.npy"))


def test_a_looser_limit_brings_a_run_back_with_the_code_that_it_shared(tmp_path):
    run = unpack(tmp_path, ["inputs", "certified"]) / "runs/certified/run"
    stored = json.loads((run / "certificate.json").read_text())
    stored["private"]["secret"]["bound"] = 0.62
    (run / "certificate.json").write_text(json.dumps(stored))
    limits = " --max-leak 0.55", " --max-leak 0.65"
    code, command = (run / "code.npz").read_bytes(), f"{RUNS['certified']} --out {run}"
    assert [jaxpriv(tmp_path, command + limit) for limit in limits] == [1, 0]
    assert (run / "code.npz").read_bytes() == code and pipeline.load_model(run).decision.passed


def test_a_code_in_use_is_certified_once_its_people_are_known(tmp_path):
    run = unpack(tmp_path, ["inputs", "uncounted"]) / "runs/uncounted/run"
    code = (run / "code.npz").read_bytes()
    jaxpriv(tmp_path, f"{RUNS['uncounted']} --one-row-per-person --out {run}")
    assert 0.5 < json.loads((run / "audit.json").read_text())["private"]["secret"]["bound"] < 0.7
    assert (run / "code.npz").read_bytes() == code


def test_a_limit_that_cannot_be_shown_leaves_a_usable_run_as_it_was(tmp_path, capsys):
    run = unpack(tmp_path, ["inputs", "none"]) / "runs/none/run"
    before = contents(run)
    assert jaxpriv(tmp_path, f"{RUNS['none']} --max-leak 0.51 --out {run}") == 2
    assert "keeps its earlier result" in capsys.readouterr().err and contents(run) == before
