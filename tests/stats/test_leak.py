import numpy as np
import pytest
from sklearn.metrics import balanced_accuracy_score, roc_auc_score

from jaxpriv._stats import leak
from jaxpriv._stats.leak import mean_interval


def cells_of(secret, combination=None, person=None):
    combination = np.zeros_like(secret) if combination is None else combination
    person = np.arange(len(secret)) if person is None else person
    return leak.Cells(secret, combination, person, secret.max() + 1)


@pytest.mark.parametrize("classes", [2, 4])
def test_leak_and_auc_are_size_weighted_means_over_the_combinations(classes):
    rng = np.random.default_rng(0)
    combination = rng.choice(3, 3000, p=[0.6, 0.3, 0.1])
    secret = np.minimum(rng.geometric(0.6 - 0.1 * combination) - 1, classes - 1)
    scores = rng.normal(size=(3000, classes)) + np.eye(classes)[secret] * combination[:, None]
    cells, guess = cells_of(secret, combination), scores.argmax(axis=1)
    parts = [combination == value for value in range(3)]
    accuracy = sum(p.mean() * balanced_accuracy_score(secret[p], guess[p]) for p in parts)
    auc = sum(
        p.mean() * roc_auc_score(secret[p] == k, scores[p, k]) / classes
        for p in parts
        for k in range(classes)
    )
    assert leak.estimate_leak(cells, guess).leak == pytest.approx(accuracy)
    assert leak.area_under_curve(cells, scores) == pytest.approx(auc)
    assert leak.balanced_accuracy(secret, guess) == pytest.approx(
        balanced_accuracy_score(secret, guess)
    )


def test_chance_is_the_same_when_the_targets_rule_classes_out():
    digit = np.arange(2000) % 10
    cells = cells_of(digit, digit % 2)
    assert leak.estimate_leak(cells, digit % 2).leak == pytest.approx(0.1)
    assert leak.estimate_leak(cells, digit).leak == pytest.approx(1.0)


@pytest.mark.parametrize(("rows_each", "alike"), [(1, False), (5, False), (5, True)])
def test_interval_covers_the_truth_and_is_not_much_wider_than_the_spread(rows_each, alike):
    rng = np.random.default_rng(0)
    person = np.repeat(np.arange(600), rows_each)
    secret = (person < 120).astype(int)
    estimates = []
    for _ in range(300):
        right = (rng.random(600)[person] if alike else rng.random(len(person))) < 0.7
        guess = np.where(right, secret, 1 - secret)
        estimates.append(leak.estimate_leak(cells_of(secret, person=person), guess))
    value, low, high = np.array(estimates).T
    assert np.mean((low <= 0.7) & (high >= 0.7)) >= 0.94
    assert np.median(high - low) < 1.35 * 2 * 1.96 * value.std()


@pytest.mark.parametrize("rare_recall", [0.15, 0.55])
def test_interval_follows_the_rare_class(rare_recall):
    rng = np.random.default_rng(0)
    secret = (np.arange(4000) < 200).astype(int)
    rights = rng.random((400, 4000)) < np.where(secret, rare_recall, 0.98)
    guesses = np.where(rights, secret, 1 - secret)
    value, low, high = np.array([leak.estimate_leak(cells_of(secret), g) for g in guesses]).T
    truth = (rare_recall + 0.98) / 2
    assert np.mean((low <= truth) & (truth <= high)) >= 0.95
    assert np.median(value - low) < 1.25 * 1.96 * value.std()


def test_neither_a_constant_answer_nor_bad_luck_passes_on_few_people():
    secret = np.arange(100) % 2
    unlucky = np.where(np.arange(100) < 38, secret, 1 - secret)
    for guess in (np.zeros_like(secret), unlucky):
        assert leak.verdict(leak.estimate_leak(cells_of(secret), guess), 0.5) == "too little data"
    person = np.repeat(np.arange(100), 100)
    many_photos = leak.estimate_leak(cells_of(person % 2, person=person), np.zeros_like(person))
    assert leak.verdict(many_photos, 0.5) == "too little data"


def test_rows_that_cannot_be_tested_count_as_leaked_in_the_upper_end():
    secret = np.arange(10_000) % 2
    combination = np.maximum(np.arange(10_000) - 7999, 0)
    estimate = leak.estimate_leak(cells_of(secret, combination), np.zeros_like(secret))
    assert estimate.leak == pytest.approx(0.5)
    assert 0.6 < estimate.high < 0.62


def test_mean_interval_gains_nothing_from_repeating_a_persons_row():
    values = np.random.default_rng(0).normal(size=40)
    half = 2.02269 * values.std(ddof=1) / np.sqrt(40)
    got = mean_interval(np.repeat(values, 7), np.repeat(np.arange(40), 7))
    assert got == pytest.approx((values.mean() - half, values.mean() + half), abs=1e-5)
