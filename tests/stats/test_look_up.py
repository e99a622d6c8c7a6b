import numpy as np
import pytest
from scipy import stats

from jaxpriv._stats.certificate import draw_codewords, hindsight_leak, leak_by_luck, look_up_leak
from jaxpriv._stats.leak import Cells
from jaxpriv.release._fitting import leak_of_several
from jaxpriv.release.code import Code


def noisy_secret(people, rows_each, right):
    """A word that is the secret with the chance ``right``, and its opposite in combination 1."""
    rng = np.random.default_rng(0)
    person = np.repeat(np.arange(people), rows_each)
    secret, combination = (rng.random(people) < 0.2)[person], rng.integers(2, size=len(person))
    chances = np.where(np.eye(2)[secret ^ combination], right, 1 - right)
    return chances, Cells(secret.astype(int), combination, person, 2), rng


def test_a_table_reads_each_combination_its_own_way():
    assert look_up_leak(*noisy_secret(500, 1, 0.7)) == pytest.approx(0.7)


def test_a_table_gains_nothing_from_words_that_only_name_the_person():
    _, cells, rng = noisy_secret(300, 4, 0.5)
    assert look_up_leak(np.eye(300)[cells.person], cells, rng) == pytest.approx(0.5)


def test_five_rows_leak_as_a_majority_of_five_does():
    chances, cells, rng = noisy_secret(2000, 6, 0.7)
    majority = stats.binom.sf(2, 5, 0.7)
    code = Code([np.zeros((1, 2))], np.zeros((1, 1)), np.zeros((1, 1)))  # One label, and one bit.
    known = code, chances, np.zeros((len(chances), 1), int), np.arange(len(chances)), cells
    assert leak_of_several(*known, 5, rng) == pytest.approx(majority, abs=0.015)
    assert leak_of_several(*known, 7, rng) is None


def test_the_hindsight_leak_has_the_error_of_its_people_and_not_of_its_rows():
    rng, person = np.random.default_rng(0), np.arange(4000) // 8
    secret, found = (person < 100).astype(int), []
    for _ in range(200):
        word = secret ^ (rng.random(500) < 0.2)[person]
        found.append(hindsight_leak(np.eye(2)[word], Cells(secret, 0 * secret, person, 2)))
    leaks, errors = np.array(found).T
    assert (leaks.mean(), errors.mean()) == pytest.approx((0.8, leaks.std()), abs=0.004)


def test_luck_is_what_a_fair_coin_seems_to_leak():
    _, cells, rng = noisy_secret(1000, 1, 0.5)
    heads = rng.integers(2, size=(500, 1000))
    means = [heads[:, cells.cell == cell].mean(axis=1) for cell in range(4)]
    seeming = np.mean([np.abs(means[0] - means[1]), np.abs(means[2] - means[3])]) / 2
    assert leak_by_luck(cells, rng) == pytest.approx(seeming, rel=0.15)


def test_even_draws_fall_on_words_by_their_chances():
    chances = np.tile([0, 0.25, 0, 0.75, 0], (100, 1))
    words = draw_codewords(chances, np.arange(100) / 100)
    assert np.bincount(words, minlength=5).tolist() == [0, 25, 0, 75, 0]
