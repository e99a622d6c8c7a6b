"""Whole runs on populations that were built to pass while they leak."""

import functools

import numpy as np
import pandas as pd
import pytest

from experiments import populations
from experiments.populations import Rows, draw
from jaxpriv import pipeline
from jaxpriv._labelled import TEST, TRAIN, VALIDATION, Column, FeatureSet, LabelledSet, draw_parts
from jaxpriv._models.apply import standardise
from jaxpriv.audit._results import decide
from jaxpriv.release._fitting import certify_code
from tests.cli.test_train import jaxpriv
from tests.passing.commands import headline, leaks, new_people, train

pytestmark = pytest.mark.slow


def noise(people, columns=8):
    rng = np.random.default_rng(0)
    return rng.normal(size=(people, columns)), *rng.integers(2, size=(2, people)), rng


def test_people_who_share_stock_rows_are_not_left_out_of_the_certificate(tmp_path):
    rows, new = draw(populations.stock_rows, 0, 20_000), new_people(populations.stock_rows)
    status, figures, page = train(tmp_path, rows, "--max-leak 0.6")
    assert status == 0 and leaks(tmp_path, new)[0] <= figures["private"]["s"]["bound"] <= 0.6
    assert "constant" in headline(page)

    # The labels that the run passed over, as they would have been certified.
    model = pipeline.load_model(tmp_path / "run")
    coder = model.mechanism._replace(code=model.mechanism.code._replace(constant=None))
    scale, people = functools.partial(standardise, model.weights["scaler"]), np.arange(20_000)
    (true,) = new.leaks(np.asarray(coder.templates(scale(new.features), np.full(40_000, 0.5))))
    y, s = ({name: Column(rows.labels[name].to_numpy(), ("0", "1"))} for name in "ys")
    split = draw_parts(np.full(20_000, TRAIN), people, [TEST, VALIDATION], 0)
    population = LabelledSet(y, s, people, split)
    study, limits = FeatureSet(population, scale(rows.features), np.ones(8)), population.limits(0.6)
    (found,) = certify_code(study, coder, limits, 0)
    assert found.copied > 1000 and 0.61 < true <= found.bound
    assert decide({"code": {"private": {"s": vars(found)}}}, limits).passed is False


@pytest.mark.parametrize("people_known", [True, False])
def test_a_secret_too_rare_to_test_stops_the_run_before_training(tmp_path, capsys, people_known):
    rows = draw(functools.partial(populations.rare_secret, share=0.007), 0, 3000)
    command = " ".join(rows.save(tmp_path)[: None if people_known else -1])
    assert jaxpriv(tmp_path, f"{command} --out run") == 1
    said = capsys.readouterr().err
    assert all(way in said for way in ("times as many people", "fewer classes", "s = 1, y ="))
    assert not (tmp_path / "run/checkpoints").exists()
    assert "Not passed" in headline((tmp_path / "run/report.html").read_text())
    for use in ("encode run x.npy --out t.npy", "export run --out parts"):
        assert jaxpriv(tmp_path, use) == 1


def test_the_looser_limit_that_is_advised_does_pass(tmp_path, capsys):
    rows = draw(populations.parity, 0, 1000)
    assert train(tmp_path, rows, "--max-leak 0.503").status == 1
    advised = capsys.readouterr().err.partition("a looser limit (")[2].partition(")")[0]
    status, figures, _ = train(tmp_path, rows, advised)
    assert status == 0 and figures["target"]["y"]["accuracy"] > 0.9
    assert "test people can show the limit" in capsys.readouterr().err


def test_labels_that_cannot_be_balanced_are_not_released_as_they_are(tmp_path):
    def weak_encoder(world, rng, n):
        y, race, age = rng.integers([2, 5, 4], size=(n, 3)).T
        x = rng.normal(size=(n, 8))
        x[:, 0] += (2 * y - 1) * np.where(age == 0, 0.1, 1.5) + 0.4 * (race - 2)
        return Rows(x, pd.DataFrame({"y": y, "s1": race, "s2": age}))

    status, figures, page = train(tmp_path, draw(weak_encoder, 0, 12_000))
    plain, *others = figures["code"]["trade_off"]
    assert status == 0 and plain["kind"] == "labels" and plain["excess"] > 0.05
    assert np.all(leaks(tmp_path, new_people(weak_encoder)) < np.array([0.2, 0.25, 0.05]) + 0.04)
    assert len({point["name"] for point in [plain, *others]}) == 1 + len(others)
    assert "were not safe as they are" in page


def test_a_secret_that_is_plain_in_a_rare_target_class_is_hidden_there(tmp_path):
    assert train(tmp_path, draw(populations.rare_target, 0, 6000)).status == 0
    x, labels = new_people(populations.rare_target, 100_000)
    rare = labels.y.to_numpy() == 1
    assert leaks(tmp_path, Rows(x[rare], labels[rare]))[0] < 0.62


def test_the_combinations_of_two_secrets_get_their_own_limit(tmp_path):
    status, figures, _ = train(tmp_path, draw(populations.pair, 0, 8000), "--max-leak 0.55")
    assert status == 0 and figures["joint"]["limit"] == pytest.approx(0.25 + 0.1 * 0.75)
    assert leaks(tmp_path, new_people(populations.pair))[-1] <= figures["joint"]["bound"] <= 0.325


def test_five_templates_are_attacked_as_a_set(tmp_path):
    x, y, s, rng = noise(15_000)
    person = np.arange(15_000) // 5
    s, y = s[person], y[person]
    x = np.where(s[:, None], x, 0.99 * rng.normal(size=x.shape)[person] + 0.14 * x)
    x[:, 0] = 4 * y + rng.normal(0, 0.3, len(y))
    rows = Rows(x, pd.DataFrame({"y": y, "s": s, "person": person}))
    _, figures, page = train(tmp_path, rows, "--max-leak 0.7")
    templates = pipeline.load_model(tmp_path / "run").templates(x.astype(np.float32))
    agreement = np.abs(templates[:, 2:].reshape(3000, 5, -1).sum(axis=1)).sum(axis=1)
    true = max(np.mean((agreement < cut) == s[::5]) for cut in np.unique(agreement))
    assert true > 0.8
    assert figures["code"]["private"]["s"]["leak_of_five"] == pytest.approx(true, abs=0.04)
    assert "Five templates of one person give s away" in headline(page)


def test_the_rows_that_a_run_trained_on_meet_its_limit_too(tmp_path):
    rows = draw(populations.memorised, 0, 6000)
    status, figures, page = train(tmp_path, rows)
    found = figures["private"]["s"]
    assert status == 0 and figures["target"]["y"]["accuracy"] > 0.6
    assert leaks(tmp_path, rows)[0] < found["training_leak"] <= 0.6
    assert "training rows' own templates" in page


def test_the_headline_says_what_the_targets_give_away(tmp_path):
    x, y, _, rng = noise(6000)
    x[:, 0] += 3 * (2 * y - 1)
    s = np.where(rng.random(6000) < 0.9, y, 1 - y)
    status, figures, page = train(tmp_path, Rows(x, pd.DataFrame({"y": y, "s": s})))
    assert status == 0 and figures["private"]["s"]["targets_alone"] == pytest.approx(0.9, abs=0.02)
    assert "The targets themselves give s away at" in headline(page)


def test_the_papers_defences_are_held_to_a_limit_only_if_one_is_given(tmp_path):
    x, y, s, _ = noise(2000, 2)
    rows = Rows(x + 4 * np.column_stack([y, s]), pd.DataFrame({"y": y, "s": s}))
    status, figures, _ = train(tmp_path, rows, "--defence none")
    assert (status, figures["passed"]) == (0, None)
    status, figures, _ = train(tmp_path, rows, "--defence none --max-leak 0.7")
    assert status == 1 and "is exceeded" in figures["reasons"][0]
    assert figures["private"]["s"]["training_leak"] > 0.95
    assert jaxpriv(tmp_path, "encode run x.npy --out t.npy") == 1
    (tmp_path / "run/audit.json").unlink()
    assert jaxpriv(tmp_path, "export run --out parts") == 1


def test_a_run_on_features_in_another_order_than_their_labels_does_not_pass(tmp_path):
    x, labels = draw(populations.apart, 0, 2000)
    status, figures, _ = train(tmp_path, Rows(x[::-1], labels))
    assert status == 1 and figures["in_step"] is False
