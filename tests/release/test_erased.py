"""Erased templates of populations built to fool them, attacked by other people's attackers."""

import json
import pickle
import runpy

import numpy as np
import pandas as pd
import pytest
from sklearn.discriminant_analysis import QuadraticDiscriminantAnalysis
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.linear_model import LinearRegression
from sklearn.model_selection import cross_val_score

from jaxpriv import ErasedTemplates, JaxprivError, LimitNotMetError, load_model
from tests.cli.test_train import contents, jaxpriv

pytestmark = pytest.mark.slow

ROWS = 6000
MIXING = np.linalg.qr(np.random.default_rng(0).normal(size=(8, 8)))[0]


def population(rows, seed):
    """The secret is in a mean, a variance and a parity. Two columns have nothing to do with it."""
    rng = np.random.default_rng(seed)
    target, secret, coin = rng.integers(2, size=(3, rows))
    x = rng.normal(size=(rows, 8))
    x[:, 0] += 5 * target
    x[:, 1] += 3 * secret
    x[:, 2] *= 1 + secret
    x[:, 3:5] += 3 * np.column_stack([coin, coin ^ secret])
    x[:, 6:] *= 2
    return x @ MIXING, target, secret, x[:, 6:]


@pytest.fixture(scope="module")
def fitted():
    x, target, secret, _ = population(ROWS, 0)
    return ErasedTemplates(n_components=8).fit(x, target, private=secret)


@pytest.mark.parametrize(
    "attacker", [HistGradientBoostingClassifier(), QuadraticDiscriminantAnalysis(reg_param=0.01)]
)
def test_new_attackers_with_more_people_do_not_read_the_secret(fitted, attacker):
    x, _, secret, _ = population(20_000, 1)
    assert cross_val_score(attacker, x, secret, cv=2).mean() > 0.95
    assert cross_val_score(attacker, fitted.transform(x), secret, cv=2).mean() < 0.55


def test_the_target_and_the_rest_are_kept(fitted):
    x, target, _, rest = population(5000, 1)
    templates = fitted.transform(x)
    assert np.mean(templates[:, -1] == target) > 0.98
    assert LinearRegression().fit(templates, rest).score(templates, rest) > 0.7
    assert fitted.audit_.passed and fitted.audit_.private["private"].bound is None
    assert fitted.get_feature_names_out()[-3:].tolist() == ["erased7", "y0_class0", "y0_class1"]


def test_a_template_follows_from_its_row_and_the_key_alone(fitted):
    x = population(200, 2)[0]
    copy = pickle.loads(pickle.dumps(fitted))
    np.testing.assert_allclose(copy.transform(x[::-1])[::-1], fitted.transform(x), atol=1e-5)
    copy.key_ = bytes(32)
    assert np.abs(copy.transform(x) - fitted.transform(x)).mean() > 0.1


def test_a_quantity_is_hidden_within_its_ranges_too():
    rng = np.random.default_rng(0)
    age, x = rng.normal(40, 10, 2 * ROWS).round(), rng.normal(size=(2 * ROWS, 8))
    x[:, :2] += age[:, None] / 3
    model = ErasedTemplates(n_components=8).fit(x[:ROWS], private=age[:ROWS])
    templates = model.transform(x[ROWS:])
    assert LinearRegression().fit(templates, age[ROWS:]).score(templates, age[ROWS:]) < 0.02
    assert model.audit_.private["private"].worst_threshold.leak < 0.62


def test_class_numbers_with_a_rare_one_are_not_hidden_as_a_quantity():
    rng = np.random.default_rng(0)
    site = np.append(rng.integers(23, size=3000), [23] * 20)
    x = rng.normal(size=(len(site), 8)) + rng.normal(size=(24, 8))[site]
    with pytest.raises(JaxprivError, match="seem to name classes"):
        ErasedTemplates(n_components=8).fit(x, private=site)


def test_rows_that_repeat_share_their_noise_and_do_not_pass():
    secret = np.random.default_rng(0).integers(2, size=2000)
    with pytest.raises(LimitNotMetError, match="is exceeded"):
        ErasedTemplates().fit(np.eye(2)[secret], private=secret, groups=range(2000))


@pytest.mark.parametrize(
    ("options", "rows", "cause"), [({"n_components": 0}, 500, "1 or more"), ({}, 60, "cannot show")]
)
def test_what_cannot_work_is_refused_before_training(options, rows, cause):
    x, _, secret, _ = population(rows, 0)
    with pytest.raises(JaxprivError, match=cause):
        ErasedTemplates(**options).fit(x, private=secret)


@pytest.mark.parametrize("roles", ["--defence erase --target y", ""])
def test_the_commands(tmp_path, roles):
    x, target, secret, rest = population(ROWS, 0)
    np.save(tmp_path / "x.npy", x)
    table = {"y": target, "s": secret, "who": np.arange(ROWS) // 4, "height": rest[:, 0]}
    pd.DataFrame(table).to_csv(tmp_path / "y.csv", index=False)
    train = f"train --features x.npy --labels y.csv --private s --group who {roles} --out run"
    assert jaxpriv(tmp_path, train) == 0
    figures = json.loads((tmp_path / "run/audit.json").read_text())
    found = figures["private"]["s"]
    assert found["bound"] is figures["code"] is None and found["training_leak"] < 0.6
    # At a noise of 1 the leak lies so near the aim that rounding decides whether 1.4 is taken.
    noise, utility = figures["erasure"]["noise"], figures["utility"]
    gain, kept, recall = (0.33, 0.7, 0.04) if noise <= 1 else (0.28, 0.58, 0.025)
    assert noise <= 1.4 and utility["columns"]["height"]["gain"] > gain
    assert utility["kept"] > kept and utility["neighbour_recall"] > recall
    assert all(figures["erasure"]["private"]["s"].values())
    assert "certif" not in (tmp_path / "run/report.html").read_text().lower()

    assert jaxpriv(tmp_path, "encode run x.npy --keep-order --out t.npy") == 0
    assert jaxpriv(tmp_path, "classify run t.npy --out p.csv") == (0 if roles else 2)
    assert jaxpriv(tmp_path, "export run --out parts") == 0
    load = runpy.run_path(str(tmp_path / "parts/client/part.py"))["load"]
    client = load(key=(tmp_path / "run/secret.key").read_bytes())
    np.testing.assert_allclose(client(x[:300]), np.load(tmp_path / "t.npy")[:300], atol=1e-3)
    if roles:
        assert np.mean(pd.read_csv(tmp_path / "p.csv").y == target) > 0.98
        return

    before = contents(tmp_path / "run")[tmp_path / "run/erasure.npz"]
    assert jaxpriv(tmp_path, train) == 0
    assert (tmp_path / "run/erasure.npz").read_bytes() == before
    np.testing.assert_array_equal(
        load_model(tmp_path / "run").templates(x), np.load(tmp_path / "t.npy")
    )

    # A13: a shuffled copy without its record seems to leak nothing.
    np.save(tmp_path / "sent.npy", np.load(tmp_path / "t.npy")[::-1].astype(float))
    audit = "audit sent.npy --labels y.csv --private s --max-leak 0.6 --out sent"
    assert jaxpriv(tmp_path, audit) == 1
    assert json.loads((tmp_path / "sent/audit.json").read_text())["in_step"] is False

    # B10: only the paper's defences make rows like a layer norm's.
    np.save(tmp_path / "mine.npy", np.sign(np.load(tmp_path / "t.npy")))
    assert jaxpriv(tmp_path, "encode run x.npy --out mine.npy") == 2
