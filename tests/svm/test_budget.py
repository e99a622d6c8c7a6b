import copy
import math
import pickle

import dp_accounting
import joblib
import numpy as np
import pytest
from sklearn.base import clone
from sklearn.model_selection import GridSearchCV

from jaxpriv.errors import JaxprivError
from jaxpriv.svm import Budget, PrivateSVC

X, Y = np.linspace(0, 1, 30)[:, None], np.arange(30) % 2


def svm(budget, **settings):
    return PrivateSVC(classes=(0, 1), bounds=(0, 1), budget=budget, **settings)


def search(budget, jobs=1):
    return GridSearchCV(svm(budget), {"C": [0.1, 1]}, cv=3, n_jobs=jobs, error_score="raise")


def gaussian_fits(count):
    accountant = dp_accounting.pld.PLDAccountant()
    event = dp_accounting.GaussianDpEvent(dp_accounting.get_sigma_gaussian(1, 1e-5))
    return accountant.compose(event, count).get_epsilon(1e-5)


@pytest.mark.parametrize("jobs", [1, 2])
def test_a_grid_search_shares_the_ledger_and_is_stopped(jobs):
    budget = Budget(2)
    with joblib.parallel_config("threading"), pytest.raises(JaxprivError, match="overspend"):
        search(budget, jobs).fit(X, Y)
    assert budget.spent == pytest.approx(gaussian_fits(3), rel=1e-3)
    assert budget.spent < 2 < gaussian_fits(4)


def test_all_seven_fits_of_a_search_are_counted():
    search(budget := Budget(5)).fit(X, Y)
    assert budget.spent == pytest.approx(gaussian_fits(7), rel=1e-3)


def test_other_processes_say_that_they_cannot_share():
    with pytest.raises(JaxprivError, match="cannot be shared"):
        search(budget := Budget(9), jobs=2).fit(X, Y)
    assert budget.spent == 0


def test_a_saved_model_predicts_but_cannot_spend_again():
    model = svm(budget := Budget(9)).fit(X, Y)
    assert clone(model).budget is copy.copy(budget) is budget
    loaded = pickle.loads(pickle.dumps(model))
    np.testing.assert_array_equal(loaded.predict(X), model.predict(X))
    with pytest.raises(JaxprivError, match="cannot be shared"):
        loaded.fit(X, Y)


@pytest.mark.parametrize(
    ("limit", "each", "fits"), [((0.3, 0), (0.1, 0), 3), ((2,), (1, 0), 2), ((1,), (1, 1e-5), 1)]
)
def test_a_budget_can_be_spent_to_the_end(limit, each, fits):
    budget = Budget(*limit)
    for _ in range(fits):
        budget.charge(*each)
    assert budget.spent == pytest.approx(limit[0], rel=1e-5)
    with pytest.raises(JaxprivError, match="overspend"):
        budget.charge(0.01, 0)


@pytest.mark.parametrize("deltas", [(0, 1e-5), (1e-5, 0)])
def test_mixed_fits_cost_no_less_than_their_exact_composition(deltas):
    budget = Budget(9)
    for delta in deltas:
        budget.charge(1, delta)
    pld = dp_accounting.pld.privacy_loss_distribution
    pure = pld.from_privacy_parameters(dp_accounting.pld.common.DifferentialPrivacyParameters(1, 0))
    both = pure.compose(pld.from_gaussian_mechanism(dp_accounting.get_sigma_gaussian(1, 1e-5)))
    assert both.get_epsilon_for_delta(1e-5) <= budget.spent


@pytest.mark.filterwarnings("ignore:This fit is not private")
@pytest.mark.parametrize(
    ("settings", "cause"),
    [
        ({"random_state": 0, "delta": 0}, "seeded"),
        ({"epsilon": math.inf}, "inf"),
        ({}, "delta=0 cannot pay"),
        ({"delta": 0, "image_shape": (2, 2)}, "image_shape"),
    ],
)
def test_a_refused_fit_costs_nothing(settings, cause):
    with pytest.raises(JaxprivError, match=cause):
        svm(budget := Budget(9, 0), **settings).fit(X, Y)
    assert budget.spent == 0


def test_fits_for_people_and_for_records_do_not_add_up():
    model = svm(budget := Budget(9)).fit(X, Y, groups=np.arange(30) // 3)
    with pytest.raises(JaxprivError, match="same groups"):
        model.fit(X, Y)
    assert budget.spent == pytest.approx(1, rel=1e-5)
