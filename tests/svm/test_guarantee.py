"""The steps of the derivation in docs/svm.md, each checked on real fits."""

import math
import os
from fractions import Fraction

import dp_accounting
import mpmath
import numpy as np
import pytest
from scipy import optimize, stats
from sklearn.base import clone

from experiments.svm_audit import audit
from jaxpriv.svm import PrivateSVC, estimator
from jaxpriv.svm import _mechanism as mechanism
from jaxpriv.svm import _mechanism as noise
from jaxpriv.svm import _perturbation as perturbation
from jaxpriv.svm._mechanism import Mechanism
from jaxpriv.svm._perturbation import _Objective as Objective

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
    model = PrivateSVC(epsilon, delta, classes=range(3), bounds=(0, 1), class_weight="balanced")
    model.fit(*data(20_000, 8), groups=np.arange(20_000) // 2)
    (used,) = mechanisms
    # People, classes, rounds of (votes, sizes, radius, means), length, second moments, gradients.
    assert len(used.releases) == (9 if epsilon == 0.1 else 14)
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
    PrivateSVC(8, 0, classes=range(3), bounds=(0, 1), class_weight="balanced").fit(*data(10_000, 8))
    (used,) = mechanisms
    assert len(used.releases) == 14 and used.other_epsilon > 0.1
    noises = sum(Fraction(n * s, scale) for s, scale, n in used.releases)
    assert 7.99 < noises + Fraction(used.other_epsilon) <= 8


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

    def __truediv__(self, grid):
        """As objective perturbation's tilt, it is added to no sum."""
        tilt = Tilt(self.draws.shape)
        tilt[:], tilt.sensitivity = 0, self.sensitivity
        return tilt


class Tilt(np.ndarray):
    """Zeros that know the sensitivity that their noise was made for."""


@pytest.fixture
def replaying(monkeypatch):
    """Fits models that all get the first one's releases, and returns each one's true sums."""
    real, transcript = Mechanism.noise, []

    def fit(model, *arguments):
        log = []

        def replayed(self, shape, sensitivity, share, count):
            for draws in real(self, shape, sensitivity, share, count):
                stand_in = Sum(0)
                vars(stand_in).update(
                    log=log, transcript=transcript, sensitivity=sensitivity, draws=draws
                )
                yield stand_in

        def tilted(rows, codes, weights, penalty, tilt):
            """The proof fixes the minimum, and asks which tilt would have led there."""
            objective = Objective(rows, codes, weights, penalty, np.zeros(tilt.shape))
            w = np.random.default_rng(0).normal(0, 20, tilt.shape)
            pulled = objective.gradient(w, objective.scores(w)) * perturbation._GRID
            log.append((np.rint(pulled).astype(np.int64), tilt.sensitivity))
            if len(transcript) < len(log):
                transcript.append(None)
            return objective

        monkeypatch.setattr(Mechanism, "noise", replayed)
        monkeypatch.setattr(perturbation, "_Objective", tilted)
        monkeypatch.setattr(perturbation, "_newton", lambda objective, _: objective.tilt)
        return clone(model).fit(*arguments), log

    return fit


@SEEDED
@pytest.mark.parametrize("delta", [1e-5, 0])
@pytest.mark.parametrize("added", [1, 3, 1_000])
@pytest.mark.parametrize(
    ("width", "options"),
    [
        (16, {"class_weight": "balanced", "bounds": (-1e4, 1e4), "epsilon": 3_000}),
        (16, {"class_weight": {1: 0.5}, "classes": (0, 1)}),
        (300, {}),  # With pure ε it is projected.
        (16, {"kernel": "rbf", "n_components": 32}),
        (16, {"image_shape": (4, 4)}),
    ],
)
def test_given_the_same_releases_a_person_moves_each_sum_by_its_sensitivity_and_nothing_else(
    delta, added, width, options, replaying
):
    model = PrivateSVC(30, delta, classes=range(3), bounds=(0, 1), max_iter=6, random_state=0)
    model.set_params(**options)
    rows, labels = data(301, width)
    labels, people = labels % len(model.classes), np.arange(301) // (1 if added == 1 else 2)
    fitted, sums = replaying(model, rows, labels, None if added == 1 else people)
    order, ratios = 2 if delta else 1, []
    far = np.full(width, 1e9)
    for record in far, -far, np.eye(width)[3], rows[7], rows[np.arange(added) % 301]:
        other, other_sums = replaying(
            model,
            # In front, so that every other row changes its place.
            np.vstack([np.broadcast_to(record, (added, width)), rows]),
            np.append([0] * added, labels),
            None if added == 1 else np.append([-1] * added, people),
        )
        np.testing.assert_array_equal(other.coef_, fitted.coef_)
        np.testing.assert_array_equal(other.intercept_, fitted.intercept_)
        ratios.append([])
        for (before, sensitivity), (after, _) in zip(sums, other_sums, strict=True):
            moved = (np.abs(after - before)[after != before].astype(object) ** order).sum()
            assert moved <= sensitivity**order
            ratios[-1].append(moved ** (1 / order) / sensitivity)
    if added == 1 and "bounds" in options:  # Every release is made, and no bound is idle.
        reached = np.max(ratios, axis=0)[: None if delta else -1]
        assert len(sums) == (19 if delta else 14)
        assert (reached < 0.9).sum() == 1  # The second total of votes, as no centred value is 0.


@pytest.mark.parametrize("classes", [2, 3])
@pytest.mark.parametrize("added", [1, 1_000])
def test_a_person_changes_the_minimums_density_by_at_most_the_epsilon_paid(
    classes, added, mechanisms, monkeypatch
):
    """The curvature's part, with the Jacobian of the map from weights to tilts by differences."""
    made = []
    monkeypatch.setattr(
        perturbation, "_Objective", lambda *parts: made.append(Objective(*parts)) or made[-1]
    )
    model = PrivateSVC(1, 0, classes=range(classes), bounds=(-1, 1), n_samples=10**9)
    model.fit(np.ones((added, 1)), [0] * added, groups=[7] * added)
    (objective,), (used,) = made, mechanisms
    shape, costs = objective.tilt.shape, []

    def tilt(flat):
        return objective.gradient(w := flat.reshape(shape), objective.scores(w)).ravel()

    for w in np.random.default_rng(0).normal(0, 2, (60, math.prod(shape))):
        costs.append(
            np.linalg.slogdet(optimize.approx_fprime(w, tilt, 1e-6) / objective.penalty)[1]
        )
    assert 0.5 * used.other_epsilon < max(costs) <= used.other_epsilon


@SEEDED
@pytest.mark.parametrize("classes", [2, 3])
def test_the_second_noise_covers_wherever_the_search_may_stop(classes, monkeypatch):
    newton, release, released = perturbation._newton, Mechanism.release, []

    def noted(self, total, sensitivity, share):
        released.append((total, sensitivity))
        return release(self, total, sensitivity, share)

    def stopped(objective, tolerance):
        found, exact = newton(objective, tolerance), newton(objective, tolerance / 1e4)
        farthest = tolerance / objective.penalty
        assert np.linalg.norm(found - exact) <= farthest
        # As far again for the tilt's grid and for rounding, in the direction worst for L1.
        return exact + side * 2 * farthest / math.sqrt(exact.size)

    monkeypatch.setattr(Mechanism, "release", noted)
    monkeypatch.setattr(perturbation, "_newton", stopped)
    rows, labels = data(300, 5)
    ends = []
    for side in -1, 1:  # noqa: B007
        model = PrivateSVC(2, 0, classes=range(classes), bounds=(0, 1), random_state=0)
        model.fit(rows, labels % classes)
        ends.append(released[-1])
    (low, sensitivity), (high, _) = ends
    assert 0.95 * sensitivity < np.abs(high - low).sum() <= sensitivity


@SEEDED
@pytest.mark.parametrize("delta", [1e-5, 0])
def test_the_shares_never_run_out(delta, mechanisms):
    rng = np.random.default_rng(0)
    for _ in range(40):
        rows, labels = data(int(10 ** rng.uniform(0, 3.5)), int(10 ** rng.uniform(0, 1.7)))
        model = PrivateSVC(10 ** rng.uniform(-2, 2), delta, classes=range(3), bounds=(0, 1))
        model.set_params(class_weight="balanced", max_iter=1, random_state=0).fit(rows, labels)
        sensitivity, scale, _ = mechanisms[-1].releases[-1 if delta else -2]
        assert mechanisms[-1].left == 0  # And training itself had a fifth or more.
        assert scale / sensitivity < mechanisms[-1].deviation(0.2)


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
@pytest.mark.parametrize(
    ("delta", "fits"), [(1e-5, 120), pytest.param(0, 12_000, marks=pytest.mark.slow)]
)
def test_an_audit_finds_no_more_than_is_claimed_and_catches_half_the_noise(delta, fits):
    assert audit(1.0, delta, fits, seed=0) <= 1 < audit(1.0, delta, fits, factor=2, seed=0)
