"""Tables, embeddings, rare classes and people, as users bring them."""

import numpy as np
import pytest
from sklearn.metrics import balanced_accuracy_score, recall_score
from sklearn.pipeline import make_pipeline
from sklearn.preprocessing import StandardScaler
from sklearn.svm import LinearSVC

from jaxpriv.svm import PrivateSVC

pytestmark = [
    pytest.mark.filterwarnings("ignore:This fit is not private"),
    pytest.mark.parametrize("delta", [1e-5, 0]),
]


def svm(delta, **settings):
    return PrivateSVC(**{"delta": delta, "classes": (0, 1), "random_state": 0} | settings)


def test_unit_embeddings_with_a_large_common_part_are_learned(delta):
    rng = np.random.default_rng(0)
    causes = rng.normal(size=(8_000, 20))
    rows = np.maximum(causes @ rng.normal(size=(20, 512)) + rng.normal(4, 3, (8_000, 512)), 0)
    rows /= np.linalg.norm(rows, axis=1, keepdims=True)
    labels = (causes[:, 0] > 0).astype(int)
    model = svm(delta, bounds=(0, 1)).fit(rows[:6_000], labels[:6_000])
    assert model.score(rows[6_000:], labels[6_000:]) > 0.8


@pytest.mark.parametrize("bounds", [(0, [100, 20, 1e5, 1e5, 1, 3_000]), (-1e9, 1e9)])
def test_a_census_needs_neither_a_scaler_nor_tight_bounds(delta, bounds):
    rng, count = np.random.default_rng(0), 32_000
    gains = rng.lognormal(8, 0.7, (2, count)) * (rng.random((2, count)) < 0.08)
    age, school, year = rng.uniform(17, 90, count), *rng.integers(1, 17, (2, count))
    rows = np.column_stack([age, school, *gains, rng.random(count) < 0.5, 2_000 + year])
    scores = rows @ [0.03, 0.2, 8e-4, -4e-4, 1, 0.2] + rng.logistic(size=count)
    labels = (scores > np.quantile(scores, 0.77)).astype(int)
    plain = make_pipeline(StandardScaler(), LinearSVC()).fit(rows[::2], labels[::2])
    model = svm(delta, epsilon=10, bounds=bounds).fit(rows[::2], labels[::2])
    best = plain.score(rows[1::2], labels[1::2])
    assert model.score(rows[1::2], labels[1::2]) > best - 0.01 > 0.8


def test_noise_in_the_votes_does_not_blow_a_rare_column_up(delta):
    rng = np.random.default_rng(0)
    rows = rng.uniform(0.5, 1, (2_000, 400)) * (rng.random((2_000, 400)) < 0.02)
    rows[:, :4] = rng.uniform(0.5, 1, (2_000, 4))
    labels = (rows[:, 0] > 0.75).astype(int)
    for seed in range(8):
        model = svm(delta, epsilon=8 if delta else 40, bounds=(0, 1), random_state=seed)
        assert np.abs(model.set_params(max_iter=5).fit(rows, labels).coef_).max() < 1e3


def rare_class(count):
    rng = np.random.default_rng(0)
    labels = (rng.random(count) < 0.08).astype(int)
    return rng.normal(size=(count, 5)) + 0.8 * labels[:, None], labels


@pytest.mark.parametrize("weights", ["balanced", {1: 11.5}])
def test_class_weights_find_a_rare_class(delta, weights):
    rows, labels = rare_class(12_000)
    plain, weighted = (
        svm(delta, bounds=(-9, 9), class_weight=each).fit(rows, labels).predict(rows)
        for each in (None, weights)
    )
    assert recall_score(labels, plain) < 0.5 and recall_score(labels, weighted) > 0.75
    assert balanced_accuracy_score(labels, weighted) > 0.79  # The best possible is 0.81.


def test_a_declared_class_without_rows_does_not_take_all_the_weight(delta):
    rows, labels = rare_class(12_000)
    model = svm(delta, epsilon=3, bounds=(-9, 9), classes=range(3), class_weight="balanced")
    assert np.mean(model.fit(rows, labels).predict(rows)[labels == 1] == 1) > 0.75


def test_a_person_with_most_of_the_rows_has_one_vote(delta):
    rows = np.random.default_rng(0).normal(size=(1_500, 2))
    truth = (rows[:, 0] > 0).astype(int)
    labels = np.where(np.arange(1_500) < 500, truth, 1 - truth)
    people = [f"person {min(row, 500)}" for row in range(1_500)]
    model = svm(delta, epsilon=3, bounds=(-5, 5))
    assert model.fit(rows, labels, people).score(rows, truth) > 0.9
    assert model.fit(rows, labels).score(rows, truth) < 0.2


def test_people_with_a_thousand_rows_each_are_learned_from(delta):
    rows = np.random.default_rng(0).normal(size=(60_000, 3))
    labels = (rows[:, 0] > 0).astype(int)
    model = svm(delta, epsilon=10, bounds=(-5, 5)).fit(rows, labels, np.arange(60_000) % 60)
    assert model.score(rows, labels) > 0.88
