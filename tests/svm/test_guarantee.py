"""The steps of the derivation in docs/svm.md, each checked on real fits."""

import math
import os
from fractions import Fraction

import dp_accounting
import mpmath
import numpy as np
import pytest
from scipy import stats

from experiments.svm_audit import audit
from jaxpriv.svm import PrivateSVC, estimator
from jaxpriv.svm import _mechanism as mechanism
from jaxpriv.svm import _mechanism as noise
from jaxpriv.svm._mechanism import Mechanism

SEEDED = pytest.mark.filterwarnings("ignore:This fit is not private")


@pytest.fixture
def mechanisms(monkeypatch):
    made = []

    def make(*settings):
        made.append(Mechanism(*settings))
        return made[-1]

    monkeypatch.setattr(estimator, "Mechanism", make)
    return made


def data(rows, width):
    rng = np.random.default_rng(0)
    return rng.random((rows, width)) ** 3, rng.integers(3, size=rows)


@pytest.mark.parametrize(("epsilon", "delta"), [(0.1, 1e-5), (math.log(2), 1e-5), (8, 1e-9)])
def test_the_noise_drawn_composes_to_the_claimed_epsilon(epsilon, delta, mechanisms):
    model = PrivateSVC(epsilon, delta, classes=range(3), bounds=(0, 1)).fit(*data(5_000, 8))
    (used,) = mechanisms
    assert len(used.releases) == 5  # Count, mean, length, second moments, gradients.
    accountant = dp_accounting.pld.PLDAccountant(value_discretization_interval=epsilon / 1000)
    for sensitivity, scale, repeats in used.releases:
        continuous = math.sqrt(scale**2 - mechanism.SMOOTHING**2)
        accountant.compose(dp_accounting.GaussianDpEvent(continuous / sensitivity), repeats)
    assert 0.98 * epsilon < accountant.get_epsilon(delta) <= 1.0001 * epsilon
    mu = math.sqrt(sum(n * s**2 / (scale**2 - 9) for s, scale, n in used.releases))
    first, second = stats.norm.cdf([mu / 2 - epsilon / mu, -mu / 2 - epsilon / mu])
    assert first - math.exp(epsilon) * second < delta
    assert (model.epsilon_, model.delta_, model.is_private_) == (epsilon, delta, True)


def test_pure_releases_add_up_to_epsilon(mechanisms):
    PrivateSVC(2, 0, classes=range(3), bounds=(0, 1)).fit(*data(3_000, 8))
    assert 1.99 < sum(Fraction(n * s, scale) for s, scale, n in mechanisms[0].releases) <= 2


def test_the_smoothing_leaves_less_than_is_claimed():
    with mpmath.workdps(100):
        for shift in 0, 0.25, 0.5:
            mass = sum(mpmath.npdf(k, shift, mechanism.SMOOTHING) for k in range(-80, 81))
            assert abs(mass - 1) < 2e-77


def test_a_mechanism_refuses_to_hand_out_more_than_it_has():
    spent = Mechanism(1.0, 1e-5, os.urandom)
    spent.release(np.zeros(1, int), 1, 0.6)
    with pytest.raises(RuntimeError):
        spent.release(np.zeros(1, int), 1, 0.6)


class Sum(np.ndarray):
    """Stands in for a release's noise: it notes the true sum, and answers as a transcript says."""

    __array_ufunc__ = None

    def __radd__(self, total):
        assert total.dtype == np.int64
        self.log.append((total, self.sensitivity))
        if len(self.transcript) < len(self.log):
            self.transcript.append(total + self.draws)
        return self.transcript[len(self.log) - 1]


@pytest.mark.parametrize("delta", [1e-5, 0])
@pytest.mark.parametrize(
    "options", [{}, {"kernel": "rbf", "n_components": 32}, {"image_shape": (4, 4)}]
)
def test_given_the_same_releases_a_record_moves_each_sum_by_its_sensitivity_and_nothing_else(
    delta, options, monkeypatch
):
    real, transcript = Mechanism.noise, []

    def fit(rows, labels):
        log = []

        def replayed(self, shape, sensitivity, share, count):
            for draws in real(self, shape, sensitivity, share, count):
                stand_in = Sum(0)
                vars(stand_in).update(
                    log=log, transcript=transcript, sensitivity=sensitivity, draws=draws
                )
                yield stand_in

        monkeypatch.setattr(Mechanism, "noise", replayed)
        model = PrivateSVC(30, delta, classes=range(3), bounds=(0, 1), max_iter=6, **options)
        return model.fit(rows, labels), log

    rows, labels = data(301, 16)
    model, sums = fit(rows, labels)
    order, ratios = 2 if delta else 1, []
    for record in np.full(16, 1e9), np.full(16, -1e9), np.eye(16)[3], rows[7]:
        # In front, so that every other row changes its place.
        other, other_sums = fit(np.vstack([record, rows]), np.append(0, labels))
        np.testing.assert_array_equal(other.coef_, model.coef_)
        np.testing.assert_array_equal(other.intercept_, model.intercept_)
        for (before, sensitivity), (after, _) in zip(sums, other_sums, strict=True):
            moved = (np.abs(after - before).astype(object) ** order).sum()
            assert moved <= sensitivity**order
        ratios.append(moved ** (1 / order) / sensitivity)
    assert max(ratios) > (0.95 if delta else 0.7)  # The bound on a gradient is not idle.


def test_noise_is_whole_numbers_from_the_systems_source(monkeypatch):
    asked, urandom = [], os.urandom
    monkeypatch.setattr(os, "urandom", lambda count: asked.append(count) or urandom(count))
    for delta in 0, 1e-5:
        for value in 0, 1:
            asked.clear()
            releasing = Mechanism(1.0, delta, mechanism.random_bytes(None))
            released = releasing.release(np.full(10_000, value), 1, 1)
            assert (released == np.rint(released)).all() and sum(asked) > 10_000


@pytest.mark.parametrize("delta", [1e-5, 0])
def test_every_release_gets_new_noise_of_the_stated_size(delta):
    spent = Mechanism(0.5, delta, np.random.default_rng(0).bytes)
    draws = np.array(list(spent.noise((50, 100), 1_000, 0.5, count=30)))
    assert draws.std() == pytest.approx(1_000 * spent.deviation(0.5 / 30), rel=0.01)
    assert np.abs(np.corrcoef(draws.reshape(30, -1)) - np.eye(30)).max() < 0.07
    assert spent.releases[0].scale < noise.MAX_SCALE


@SEEDED
@pytest.mark.parametrize("delta", [1e-5, 0])
def test_an_audit_finds_no_more_than_is_claimed_and_catches_weak_noise(delta):
    fits = 30 if delta else 200
    assert audit(1.0, delta, fits, seed=0) <= 1 < audit(1.0, delta, fits, factor=10, seed=0)
