"""The paper's sweep, on a few hundred digits with a few steps of training."""

import dataclasses

import jax
import numpy as np
import pytest

from experiments.paper import __main__ as command
from experiments.paper import datasets, figures, measures, tables
from experiments.paper.methods import Row, share
from experiments.paper.study import Study, kept
from jaxpriv._progress import quiet
from jaxpriv.config import Schedule, preset
from jaxpriv.errors import JaxprivError

pytestmark = pytest.mark.slow
PLAIN, DEFENDED = Row("features", "supcon"), Row("adversary", "supcon", 10)


@pytest.fixture(scope="module")
def study(tmp_path_factory):
    config = preset("quick", "both")
    config = config.replace(
        encoder=config.encoder.replace(schedule=Schedule(1, 64, "sgd", 0.01, 0.0)),
        # So few test people could show the default limit for a constant code alone.
        defence=config.defence.replace(schedule=Schedule(8, 64, "adamw", 0.003, 0.0), max_leak=0.9),
    )
    examples = datasets.sample(datasets.load("digits", None, None, quiet), 700)
    out = tmp_path_factory.mktemp("paper")
    # At this size, compiling takes longer than running.
    jax.config.update("jax_disable_most_optimizations", True)
    yield Study(examples, config, None, out, jax.devices()[:1], quiet)
    jax.config.update("jax_disable_most_optimizations", False)


def test_a_table_is_measured_once_and_then_read_back(study, monkeypatch):
    columns = dict.fromkeys(c for table in tables.TABLES.values() for c in table.columns)
    table = tables.Table("", [tables.Line("", DEFENDED, {"private": "19.58"})], list(columns))
    titles, cells = tables.fill(table, study, [0], with_paper=True)
    found = {title: cell.split(" ")[0] for title, cell in zip(titles, cells, strict=True)}
    assert "19.58" in cells and found["Certificate"] == ""
    assert float(found["Accuracy"]) > 80
    # The point of the comparison: a new attacker finds what the row's own adversary misses.
    assert float(found["Audit: leak (chance 50)"]) > float(found["Private accuracy (majority)"])

    monkeypatch.delattr(Study, "fit")
    monkeypatch.delattr(measures, "audit")
    again = dataclasses.replace(study)
    assert tables.fill(table, again, [0], with_paper=True) == [titles, cells]
    assert "19.58" not in tables.fill(table, again, [0], with_paper=False)[1]


def test_rows_share_an_encoder_and_the_noise_has_its_stated_size(study):
    plain, noisy = (
        share(study, row, 0)["templates"] for row in (PLAIN, Row("noisy_features", "supcon"))
    )
    assert np.std(noisy - plain) == pytest.approx(0.5, rel=0.02)


def test_the_certified_row_keeps_the_target_in_a_finite_code(study):
    assert measures.utility(study, tables.CERTIFIED, 0)["accuracy"] > 0.8
    assert set(np.unique(share(study, tables.CERTIFIED, 0)["templates"])) <= {-1, 0, 1}


def test_a_sample_keeps_the_proportions_of_the_split(study):
    assert np.bincount(study.examples.split) / 700 == pytest.approx([0.7, 0.15, 0.15], abs=0.04)


def test_the_figures_draw_every_line(study):
    lines = [tables.Line("γ = 10", DEFENDED, {})]
    originals, drawn = (
        panel.images[0].get_array() for panel in figures.reconstructions(study, lines, 0).axes
    )
    assert originals.shape == drawn.shape == (8, 80) and (originals != drawn).any()
    for panel in figures.maps(study, lines, 0).axes:
        assert len(panel.collections[0].get_offsets()) == len(study.split.test)


def test_an_interrupted_result_is_computed_again_and_other_settings_share_none(study):
    calls = []

    @kept
    def result(study, name):
        calls.append(name)
        if len(calls) == 1:
            raise KeyboardInterrupt
        return {"call": len(calls)}

    with pytest.raises(KeyboardInterrupt):
        result(study, "a")
    other = dataclasses.replace(study, config=study.config.replace(seed=1))
    assert [result(each, "a")["call"] for each in (study, study, other)] == [2, 2, 3]


def test_seeds_are_summarised_by_mean_and_standard_deviation():
    column = tables.Measured("", measures.leak, "leak", ("low", "high"), percent=True)
    found = [{"leak": leak, "low": leak - 0.02, "high": leak + 0.02} for leak in (0.5, 0.6, 0.7)]
    assert tables.summarise(column, found) == "60.0 ± 10.0 (58.0 to 62.0)"
    assert tables.summarise(column, found[:1]) == "50.0 (48.0 to 52.0)"


@pytest.mark.parametrize("options", [[], ["--dataset", "digits", "--data", "photos"]])
def test_the_command_refuses_data_that_does_not_go_with_the_data_set(options, monkeypatch):
    monkeypatch.setattr(command, "start_jax", lambda: None)  # It would outlast the test.
    with pytest.raises(JaxprivError, match="--data"):
        command.app(["table1", *options], standalone_mode=False)
