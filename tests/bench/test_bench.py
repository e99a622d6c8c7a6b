import json

import pytest
from typer.testing import CliRunner

from jaxpriv.bench import dense
from jaxpriv.bench.cases import LOSSES, Case
from jaxpriv.bench.losses import check_loss, time_loss
from jaxpriv.bench.steps import time_stage
from jaxpriv.bench.suite import benchmark
from jaxpriv.cli import app
from jaxpriv.config import preset
from jaxpriv.errors import JaxprivError
from jaxpriv.training.synthetic import synthetic_stage


@pytest.mark.parametrize("loss", LOSSES)
def test_the_baseline_does_the_same_work(loss):
    assert check_loss(Case(loss, 48, 8), "xla").passed


def test_the_check_can_fail(monkeypatch):
    monkeypatch.setattr(dense, "TEMPERATURE", 0.11)
    assert not check_loss(Case("supcon", 48, 8), "xla").passed


def test_a_dense_matrix_that_does_not_fit_is_skipped():
    assert time_loss(Case("supcon", 10**6), "dense").skipped == "too large"


def test_a_scanned_stage_is_timed_per_step():
    stage = synthetic_stage("defence", preset(defence="none"), 256, feature_size=8)
    speed = time_stage("plain", stage, seconds=0.01)
    assert speed.rows_per_second == pytest.approx(128 / speed.median_seconds)


def test_unknown_names_are_refused():
    with pytest.raises(JaxprivError, match="No loss is called 'subcon'"):
        benchmark(["subcon"])


def test_command_writes_table_json_and_plot(tmp_path, monkeypatch):
    monkeypatch.setattr("jaxpriv.training.process.keep_scratch_memory", lambda: None)
    figures, plot = tmp_path / "bench.json", tmp_path / "bench.png"
    options = ["--loss", "unicon", "--size", "64", "--width", "8", "--no-steps", "--check"]
    result = CliRunner().invoke(app, ["bench", *options, "--json", figures, "--plot", plot])
    assert result.exit_code == 0, result.output
    assert "XLA back end is right" in result.output
    speeds = json.loads(figures.read_text())["losses"]
    assert [(s["loss"], s["n"], s["backend"]) for s in speeds] == [
        ("unicon", 64, "dense"),
        ("unicon", 64, "xla"),
    ]
    assert plot.read_bytes().startswith(b"\x89PNG")
