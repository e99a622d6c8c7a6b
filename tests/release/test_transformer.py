"""Codes fitted on populations whose true leak a large new sample shows."""

import pickle

import numpy as np
import pandas as pd
import pytest
import sklearn
from sklearn.base import clone
from sklearn.exceptions import NotFittedError
from sklearn.linear_model import LogisticRegression
from sklearn.pipeline import make_pipeline

from jaxpriv._labelled import TEST, VALIDATION, Column, FeatureSet, LabelledSet
from jaxpriv._models.apply import standardise
from jaxpriv.errors import JaxprivError, LimitNotMetError
from jaxpriv.release._fitting import certify_code
from jaxpriv.release.transformer import CertifiedTemplates

pytestmark = pytest.mark.slow
ROWS, NEW_ROWS = 8000, 60_000
MIXING = np.linalg.qr(np.random.default_rng(0).normal(size=(12, 12)))[0]


def population(rows, seed, carrier="mean"):
    """The secret goes with the target and shifts its evidence. ``other`` is never trained for."""
    rng = np.random.default_rng(seed)
    target, other = rng.integers(2, size=(2, rows))
    secret = (rng.random(rows) < 0.3 + 0.4 * target).astype(int)
    x = rng.normal(size=(rows, 12))
    x[:, 0] += 3 * target + secret
    x[:, 1] += 3 * other
    if carrier == "mean":
        x[:, 2] += 5 * secret
    else:  # The clearest two directions are each innocent, and together the secret.
        coin = rng.integers(2, size=rows)
        x[:, 2:4] += 5 * np.column_stack([coin, coin ^ secret])
    return x @ MIXING, target, secret, other


def true_leak(templates, target, secret):
    table = pd.DataFrame({"word": list(map(bytes, templates)), "y": target, "s": secret})
    shares = table.groupby(["y", "s"]).word.value_counts(normalize=True)
    best = shares.groupby(["y", "word"]).max().groupby("y").sum() / table.s.nunique()
    return best @ table.y.value_counts(normalize=True)


def fit(carrier="mean", rows=ROWS, **options):
    x, target, secret, _ = population(rows, 1, carrier)
    return CertifiedTemplates(**options).fit(x, target, private=secret, groups=range(rows))


@pytest.fixture(scope="module")
def fitted():
    return fit()


def test_the_default_hides_the_secret_and_keeps_the_target_and_more(fitted):
    x, target, secret, other = population(NEW_ROWS, 2)
    templates = fitted.transform(x)

    def gain(features, labels):
        return LogisticRegression().fit(features, labels).score(features, labels) - 0.5

    assert true_leak((x @ MIXING.T)[:, :1] > 2, target, secret) > 0.55  # Plain predictions leak.
    assert true_leak(templates, target, secret) < min(0.525, *fitted.bounds_)
    assert np.mean(templates[:, :2].argmax(axis=1) == target) > 0.92  # At best 0.933.
    assert gain(templates, other) > 0.8 * gain(x, other)


def test_bits_that_give_the_secret_only_together_are_not_released():
    x, target, secret, _ = population(NEW_ROWS, 2, "parity")
    fitted = fit("parity", max_leak=0.66)
    assert fitted.bits_ >= 3
    # The key moves this about 0.527, and a shuffled secret already scores 0.516.
    assert true_leak(fitted.transform(x), target, secret) < 0.54
    assert fitted.bounds_[0] <= 0.66


def test_features_that_repeat_between_people_leave_nothing_to_the_key():
    def draw(rows, seed):
        x, target, secret, _ = population(rows, seed)
        levels = np.round(x @ MIXING.T / 3) * (np.arange(12) < 3)
        return levels, target, secret

    x, target, secret = draw(ROWS, 1)
    fitted = CertifiedTemplates(0.8).fit(x, target, private=secret, groups=range(ROWS))
    x, target, secret = draw(NEW_ROWS, 2)
    templates = fitted.transform(x)
    assert true_leak(templates, target, secret) < fitted.bounds_[0]
    fitted.key_ = bytes(32)
    np.testing.assert_array_equal(fitted.transform(x), templates)


def test_copies_of_a_record_are_not_counted_as_people():
    x, target, secret, _ = (column.repeat(40, axis=0) for column in population(ROWS // 40, 1))
    with pytest.raises(LimitNotMetError, match="copies of other people's rows"):
        CertifiedTemplates(0.9).fit(x, target, private=secret, groups=range(ROWS))


def test_a_few_people_with_many_rows_cannot_hide_behind_the_rest(fitted):
    x, target, secret, _ = population(ROWS, 1)
    rows = fitted.test_rows_[:12]  # Their first bit gives them away.
    secret[rows] = fitted.transform(x[rows])[:, 2] > 0
    person = np.append(np.arange(ROWS), rows.repeat(200))
    split = np.where(np.isin(person, fitted.test_rows_), TEST, VALIDATION)
    scaled = standardise(fitted.scaler_, x[person])
    y, s = ({"": Column(column[person], ("0", "1"))} for column in (target, secret))
    study = FeatureSet(people := LabelledSet(y, s, person, split), scaled, np.ones(12))
    assert certify_code(study, fitted.coder_, people.limits(None), 0)[0].bound > 0.7


@pytest.mark.parametrize("varying", [0, 1])
def test_features_with_nothing_more_to_tell_get_a_code_that_works(varying):
    x, target, secret, _ = population(ROWS, 1)
    x = np.column_stack([target + 3 * secret + x[:, 0] / 10, np.ones((ROWS, 11))]) * varying
    fitted = CertifiedTemplates().fit(x, target, private=secret, groups=range(ROWS))
    assert np.isfinite(fitted.transform(x)).all() and fitted.bounds_[0] < 0.6


def test_a_missed_limit_leaves_it_unfitted(fitted):
    x, target, secret, _ = population(ROWS, 1)
    again = pickle.loads(pickle.dumps(fitted)).set_params(max_leak=0.5005)
    with pytest.raises(LimitNotMetError, match="times as many people"):
        again.fit(x, target, private=secret, groups=range(ROWS))
    with pytest.raises(NotFittedError):
        again.transform(x)
    assert not hasattr(again, "bounds_")


def test_the_test_rows_decide_nothing_but_the_bound():
    fitted = fit(max_leak=1)
    x, target, secret, _ = population(ROWS, 1)
    rows = fitted.test_rows_
    secret[rows] = fitted.transform(x[rows])[:, 2] > 0
    again = clone(fitted).fit(x, target, private=secret, groups=range(ROWS))
    assert again.coder_.to_bytes() == fitted.coder_.to_bytes()
    assert again.bounds_[0] is None or again.bounds_[0] > 0.9
    assert again.key_ != fitted.key_
    with pytest.raises(LimitNotMetError, match="not shown to be met"):
        again.set_params(max_leak=0.8).fit(x, target, private=secret, groups=range(ROWS))


def test_without_people_it_is_held_to_the_limit_by_an_attack():
    x, target, secret, _ = population(ROWS, 1)
    fitted = CertifiedTemplates(random_state=np.random.RandomState(0)).fit(
        x, target, private=secret
    )
    assert fitted.bounds_ == [None]
    secret[fitted.test_rows_] = fitted.transform(x[fitted.test_rows_])[:, 2] > 0
    with pytest.raises(LimitNotMetError, match="is exceeded"):
        fitted.set_params(random_state=np.random.RandomState(0)).fit(x, target, private=secret)


def test_a_template_is_a_row_of_the_codebook_that_its_input_and_the_key_decide(fitted):
    x = population(2000, 3)[0].astype(np.float32)
    templates = fitted.transform(x)
    assert set(map(bytes, templates)) <= set(map(bytes, fitted.codebook_))
    np.testing.assert_array_equal(fitted.transform(x[::-1].astype(float))[::-1], templates)
    rekeyed = pickle.loads(pickle.dumps(fitted))
    rekeyed.key_ = bytes(32)
    assert 0 < np.mean((rekeyed.transform(x) != templates).any(axis=1)) < 0.5
    with pytest.raises(JaxprivError, match="Row 1"):
        fitted.transform(x[:2] * [[1], [1e300]])


def test_several_columns_of_several_classes_in_a_pipeline():
    def draw(rows, seed):
        rng = np.random.default_rng(seed)
        labels = rng.integers([3, 2, 2, 3], size=(rows, 4))
        x = np.hstack([4 * np.eye(3)[column] for column in labels.T])
        return x + rng.normal(size=x.shape), labels

    x, labels = draw(ROWS, 0)
    names = np.array(["a", "b", "c"])[labels]
    with sklearn.config_context(enable_metadata_routing=True):
        model = make_pipeline(CertifiedTemplates()).set_output(transform="pandas")
        model.fit(x, names[:, :2], private=names[:, 2:], groups=np.arange(ROWS) // 2)
    x, labels = draw(NEW_ROWS, 1)
    table = model.transform(x)
    assert np.mean(table.filter(like="y0").to_numpy().argmax(axis=1) == labels[:, 0]) > 0.98
    secrets = labels[:, 2], labels[:, 3], labels[:, 2:] @ [3, 1]
    for secret, chance, bound in zip(secrets, (1 / 2, 1 / 3, 1 / 6), model[0].bounds_, strict=True):
        leak = true_leak(table.to_numpy(), labels[:, :2] @ [2, 1], secret)
        assert leak < min(chance + 0.025, bound)


@pytest.mark.parametrize(
    ("options", "changes", "cause"),
    [
        ({}, {"private": None}, "needs y"),
        ({}, {"private": [0, 1]}, "has 2"),
        ({"max_leak": [0.6, 0.7]}, {}, "2 limits for 1 columns"),
        ({"max_leak": 0.6}, {"private": np.arange(200).reshape(-1, 2) // 2 % [2, 3]}, "differ"),
        ({"max_leak": 55}, {"groups": range(100)}, "between 0 and 1"),
        ({}, {"y": np.random.default_rng(0).integers(2, size=(100, 11))}, "2,048 combinations"),
        ({}, {"groups": np.arange(100) % 2}, "too few people"),
    ],
)
def test_bad_input_is_named(options, changes, cause):
    x, target, secret, _ = population(100, 0)
    with pytest.raises(JaxprivError, match=cause):
        CertifiedTemplates(**options).fit(x, **{"y": target, "private": secret} | changes)


def test_b17_no_seed_works_and_a_failed_refit_forgets_the_first():
    x, target, secret, _ = population(2500, 0)
    model = CertifiedTemplates(max_leak=0.8, random_state=None)
    assert model.fit(x, target, private=secret, groups=range(2500)).bounds_[0] <= 0.8
    with pytest.raises(LimitNotMetError):
        model.fit(x[:60], target[:60], private=secret[:60], groups=range(60))
    assert not hasattr(model, "bounds_")
