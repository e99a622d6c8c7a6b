import json

import pytest
from typer.testing import CliRunner

from jaxpriv._training.stages import synthetic_stage
from jaxpriv.bench import _dense as dense
from jaxpriv.bench._cases import LOSSES, Case
from jaxpriv.bench._timing import check_loss, time_loss, time_stage
from jaxpriv.bench.suite import benchmark
from jaxpriv.cli import app
from jaxpriv.config import preset
from jaxpriv.errors import JaxprivError


@pytest.mark.parametrize("loss", LOSSES)
@pytest.mark.parametrize("hard", [False, True])
def test_the_baseline_does_the_same_work(loss, hard):
    assert check_loss(Case(loss, 48, 8, hard=hard), "xla").passed


def test_the_hard_rows_catch_unresolved_distances(monkeypatch):
    monkeypatch.setattr("jaxpriv.losses._kernels.close.CLOSE", 0.0)
    cases = (Case("squared_distance_correlation", 51, 32, hard=hard) for hard in (False, True))
    assert [check_loss(case, "xla").passed for case in cases] == [True, False]


def test_the_check_can_fail(monkeypatch):
    monkeypatch.setattr(dense, "TEMPERATURE", 0.11)
    assert not check_loss(Case("supcon", 48, 8), "xla").passed


def test_a_dense_matrix_that_does_not_fit_is_skipped():
    assert time_loss(Case("supcon", 10**6), "dense").skipped == "too large"


def test_a_scanned_stage_is_timed_per_step(monkeypatch):
    monkeypatch.setattr("jaxpriv.bench._timing.time_calls", lambda *_, **__: (1.0, 0.0))
    stage = synthetic_stage("defence", preset(defence="none"), 256, feature_size=8)
    speed = time_stage("plain", stage)  # A call is an epoch of two steps.
    assert (speed.median_seconds, speed.rows_per_second) == (0.5, 256)


def test_unknown_names_are_refused():
    with pytest.raises(JaxprivError, match="No loss is called 'subcon'"):
        benchmark(["subcon"])


def test_command_writes_table_json_and_plot(tmp_path, monkeypatch):
    monkeypatch.setattr("jaxpriv._distributed.process.keep_scratch_memory", lambda: None)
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
