import json
import sys

import numpy as np
import pandas as pd
import pytest
from PIL import Image

from jaxpriv.cli import main

ROWS = 100


@pytest.fixture
def run(tmp_path, monkeypatch, capsys):
    """Runs the command on templates.npy, which gives away `secret`, and returns what it left."""
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("JAXPRIV_CACHE", str(tmp_path / "cache"))
    secret = np.random.default_rng(0).integers(2, size=ROWS)
    np.save("templates.npy", np.column_stack([secret, np.arange(ROWS)]).astype("f4"))
    names = [f"{row}.png" for row in range(ROWS)]
    table = {"file": names, "secret": np.array(["no", "yes"])[secret], "[/b]": np.arange(ROWS) % 2}
    pd.DataFrame(table).to_csv("labels.csv", index=False)

    def command(*options):
        start = "jaxpriv audit templates.npy --labels labels.csv --out out"
        monkeypatch.setattr(sys, "argv", [*start.split(), *options])
        with pytest.raises(SystemExit) as stop:
            main()
        return stop.value.code, "".join(capsys.readouterr())

    return command


def test_a_leak_exits_1_only_against_a_limit_and_names_stay_text(run, tmp_path):
    status, text = run("--private", "secret", "--target", "[/b]")
    assert status == 0
    assert "Accuracy of [/b]" in text
    figures = json.loads((tmp_path / "out/audit.json").read_text())
    assert figures["private"]["secret"]["verdict"] == "leak"
    assert figures["private"]["secret"]["bound"] is figures["reconstruction"] is None
    status, text = run("--private", "secret", "--private", "[/b]", "--max-leak", "0.55")
    assert status == 1
    assert "for secret is exceeded" in text
    assert "for [/b] is not shown to be met" in text


def test_shuffled_templates_are_joined_to_labels_and_images_by_name(run, tmp_path):
    templates = np.load("templates.npy")
    (tmp_path / "images").mkdir()
    for secret, row in templates.astype(int):
        picture = np.eye(8, dtype=np.uint8)[:: 2 * secret - 1] * 255
        Image.fromarray(picture).save(f"images/{row}.png")
    order = np.random.default_rng(0).permutation(ROWS)[:80]
    np.save("templates.npy", templates[order])
    pd.DataFrame({"file": [f"{row}.png" for row in order]}).to_csv(
        "templates.rows.csv", index=False
    )
    assert (
        run("--private", "secret", "--images", "images", "--size", "8", "--max-leak", "1")[0] == 0
    )
    figures = json.loads((tmp_path / "out/audit.json").read_text())
    assert figures["private"]["secret"]["leak"] > 0.95
    assert figures["reconstruction"]["ssim"] > 0.95 > 0.8 > figures["reconstruction"]["ssim_floor"]

    np.save("templates.npy", templates)
    status, text = run("--private", "secret")
    assert status == 2
    assert "lists 80 files, but templates.npy has 100 rows" in text


def test_features_that_miss_their_target_raise_the_question_of_order(run):
    assert "different orders" not in run("--private", "[/b]", "--target", "secret")[1]
    np.save("templates.npy", np.ones((ROWS, 2)))
    assert "different orders" in run("--private", "[/b]", "--target", "secret")[1]


@pytest.mark.parametrize("name", ["report.html", "audit.json"])
def test_another_kind_of_report_is_not_overwritten(run, tmp_path, name):
    (tmp_path / name).write_text("[1]")
    status, text = run("--private", "secret", "--out", ".")
    assert (status, "not hold an earlier audit" in text, (tmp_path / name).read_text()) == (
        2,
        True,
        "[1]",
    )


def test_a_runs_own_audit_is_not_overwritten(run, tmp_path):
    (tmp_path / "run.json").write_text("{}")
    status, text = run("--private", "secret", "--out", ".")
    assert (status, "is a run folder" in text) == (2, True)


@pytest.mark.parametrize(
    ("features", "options", "message"),
    [
        (np.ones((ROWS, 2)), ["--private", "secrt"], "Did you mean 'secret'"),
        (np.ones((7, 2)), ["--private", "secret"], "100 rows of labels, but there are 7 rows"),
        (np.where(np.arange(ROWS)[:, None] == 42, np.nan, 1), ["--private", "secret"], "42"),
        (np.ones((ROWS, 2)), ["--private", "secret", "--max-leak", "55"], "between 0 and 1"),
        (np.ones((ROWS, 2)), ["--private", "secret", "--out", "labels.csv"], "must be a folder"),
        (np.ones((ROWS, 2)), ["--private", "secret", "--out", "gs://b/out"], "not a URL"),
    ],
)
def test_bad_input_exits_2_and_writes_nothing(run, tmp_path, features, options, message):
    np.save("templates.npy", features)
    status, text = run(*options)
    assert status == 2
    assert message in text
    assert not (tmp_path / "out").exists()
