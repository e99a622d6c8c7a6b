import itertools

import numpy as np
import pytest

from experiments.certificate_coverage import slacks
from jaxpriv._stats import certificate
from jaxpriv._stats.certificate import Sample, certify, people_needed, sample_of
from jaxpriv._stats.leak import Cells


def coins(people, heads, rng, shares=(0.5, 0.5)):
    """One row for each person, whose word is a coin with their cell's bias."""
    cell = rng.choice(len(shares), people, p=shares)
    return Sample(cell, np.eye(2)[(rng.random(people) < np.array(heads)[cell]).astype(int)], 2)


def test_it_covers_populations_with_repeated_people_and_rare_cells():
    slack = slacks(populations=150, people=600)
    assert np.sum(slack < 0) <= 7
    assert np.median(slack) < 0.08


@pytest.mark.parametrize("heads", [(0.3, 0.7), (0.0, 0.03)])
def test_it_holds_where_the_best_attacker_is_plain_and_the_sample_alone_misleads(heads):
    rng, leak = np.random.default_rng(0), 0.5 + (heads[1] - heads[0]) / 2
    found = [certify(coins(400, heads, rng), coins(400, heads, rng)) for _ in range(200)]
    assert sum(each.bound < leak for each in found) <= 10
    assert sum(each.bound - each.slack < leak for each in found) > 50


def test_a_misleading_pilot_costs_width_and_not_truth():
    rng = np.random.default_rng(0)
    pilot = coins(400, (0, 0), rng, shares=(0.95, 0.05))
    bounds = [certify(coins(400, (0.3, 0.7), rng), pilot).bound for _ in range(100)]
    assert None not in bounds and sum(bound < 0.7 for bound in bounds) <= 5


def test_a_steady_code_gets_a_narrower_bound_than_hoeffdings():
    rng = np.random.default_rng(0)
    found = certify(coins(600, (0.02, 0.02), rng), coins(600, (0.02, 0.02), rng))
    assert found.slack < np.sqrt(np.log(20) / (2 * 600)) / 2


def test_copies_of_a_persons_rows_add_nothing():
    rng = np.random.default_rng(0)
    people, pilot = coins(300, (0.5, 0.5), rng), coins(300, (0.5, 0.5), rng)
    rows = np.repeat(np.arange(300), rng.integers(1, 30, 300))
    cells = Cells(people.cell[rows], np.zeros_like(rows), rows, 2)
    repeated = certify(sample_of(people.probabilities[rows], cells, rng), pilot)
    assert repeated == pytest.approx(certify(people, pilot))


def test_a_combination_without_one_class_counts_as_fully_leaked():
    rng, shares = np.random.default_rng(0), (0.4, 0.4, 0.2, 0.0)
    found = certify(*(coins(5000, [0] * 4, rng, shares) for _ in range(2)))
    assert found.bound == pytest.approx(0.8 * 0.5 + 0.2 * 1, abs=0.015)


def test_too_few_people_get_no_bound_and_the_number_needed_is_about_right():
    rng, fair = np.random.default_rng(0), (0.5, 0.5)
    pilot = coins(1000, fair, rng)
    assert certify(coins(30, fair, rng), pilot).bound is None
    needed = people_needed(pilot, 0.55)
    assert certify(coins(needed, fair, rng), pilot).slack == pytest.approx(0.05, rel=0.1)
    assert people_needed(pilot, 0.5) is None


@pytest.mark.parametrize("words", [2, 3, 8])
def test_the_largest_spread_is_at_least_that_of_every_set_of_words(words):
    rng = np.random.default_rng(words)
    deviations = rng.dirichlet(np.full(words, 0.3), 40) - rng.dirichlet(np.ones(words))
    sets = np.array(list(itertools.product([0, 1], repeat=words)))
    largest = np.max(np.sum((deviations @ sets.T) ** 2, axis=0))
    assert largest * (1 - 1e-9) <= certificate._largest_spread(deviations) <= 1.6 * largest
