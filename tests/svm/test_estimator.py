import math
import pickle
import subprocess
import sys

import numpy as np
import pandas as pd
import pytest
import sklearn
from scipy import optimize
from sklearn.datasets import load_digits, make_blobs, make_circles
from sklearn.model_selection import GridSearchCV, GroupKFold
from sklearn.utils import estimator_checks

from jaxpriv.errors import JaxprivError
from jaxpriv.svm import NoisyPixelSVC, PrivateSVC
from jaxpriv.svm import _descent as descent
from jaxpriv.svm import _mechanism as grid
from jaxpriv.svm._mechanism import Mechanism

pytestmark = pytest.mark.filterwarnings("ignore:This fit is not private")
X, Y = np.linspace(0, 1, 20).reshape(10, 2), np.arange(10) % 2

# These checks invent their labels and expect classes_ to be read from them, which would leak.
READ_THE_CLASSES = {
    "check_classifiers_classes": "Its labels are words, and then -1 and 1.",
    "check_classifiers_train": "It expects as many classes as occur in y.",
}
TOO_FEW_ROWS = {"check_classifiers_one_label": "Ten rows must not decide a private model's answer."}


def svm(**settings):
    return PrivateSVC(**{"classes": (0, 1), "bounds": (0, 1)} | settings)


@estimator_checks.parametrize_with_checks(
    [
        PrivateSVC(classes=range(4), bounds=(-5, 5), max_iter=3, random_state=0),
        PrivateSVC(delta=0, classes=range(4), bounds=(-5, 5), random_state=0),
        NoisyPixelSVC(classes=range(4), bounds=(-5, 5), random_state=0),
    ],
    expected_failed_checks=lambda _: READ_THE_CLASSES | TOO_FEW_ROWS,
    xfail_strict=False,
)
def test_scikit_learns_checks(estimator, check):
    check(estimator)


class ToldTheClasses(PrivateSVC):
    def fit(self, X, y):
        try:
            self.classes = np.unique(y)
            return super().fit(X, y)
        finally:
            self.classes = None


@pytest.mark.parametrize("kernel", ["linear", "rbf"])
@pytest.mark.parametrize("name", READ_THE_CLASSES)
def test_the_excepted_checks_pass_once_their_classes_are_declared(name, kernel):
    model = ToldTheClasses(20, kernel=kernel, bounds=(-5, 5), n_components=32, max_iter=10)
    getattr(estimator_checks, name)("PrivateSVC", model)


@pytest.mark.parametrize("kind", [PrivateSVC, NoisyPixelSVC])
def test_one_label_is_learned_once_the_noise_is_small(kind):
    estimator_checks.check_classifiers_one_label("", kind(1e4, classes=range(4), bounds=(-5, 5)))


def test_without_noise_it_finds_the_optimum_of_the_stated_objective():
    points, labels = make_blobs(120, 4, centers=2, cluster_std=12, random_state=0)
    rows = grid.directions(points).astype(np.float32)

    def objective(flat):
        scores = rows / grid.ROW_LENGTH @ flat.reshape(4, 2)
        miss = np.maximum(1 + (scores[:, 0] - scores[:, 1]) * (2 * labels - 1), 0)
        knee = 2 / math.sqrt(2)  # Where the gradient's norm reaches its clip.
        return np.where(miss < knee, miss**2, knee * (2 * miss - knee)).sum() + flat @ flat / 2

    noiseless = Mechanism(math.inf, 1e-5, None)
    shares, schedule = np.full(120, grid.WHOLE_SHARE), descent.plan(120, 4, None, noiseless)
    found = descent.descend(rows, labels, shares, 2, schedule, 1, noiseless)
    assert objective(found.ravel()) == pytest.approx(
        optimize.minimize(objective, np.zeros(8)).fun, rel=1e-3
    )


@pytest.mark.parametrize(("delta", "epsilon", "least"), [(1e-5, 1, 0.85), (0, 10, 0.8)])
def test_it_learns_the_digits(delta, epsilon, least):
    rows, labels = load_digits(return_X_y=True)
    model = svm(epsilon=epsilon, delta=delta, classes=range(10), bounds=(0, 16), random_state=0)
    model.set_params(image_shape=(8, 8)).fit(rows[:1400], labels[:1400])
    assert model.score(rows[1400:], labels[1400:]) > least


def test_only_the_rbf_kernel_separates_circles():
    rows, labels = make_circles(2_000, noise=0.08, factor=0.5, random_state=0)
    for kernel, low, high in ("linear", 0, 0.75), ("rbf", 0.95, 1):
        model = svm(kernel=kernel, bounds=(-1.5, 1.5), n_components=128, random_state=0)
        assert low < model.fit(rows[::2], labels[::2]).score(rows[1::2], labels[1::2]) <= high


def test_a_linear_models_coefficients_are_in_the_users_units():
    rng = np.random.default_rng(0)
    frame = pd.DataFrame({"age": rng.uniform(18, 90, 3_000), "pay": rng.uniform(0, 1e5, 3_000)})
    labels = np.where(frame.age > 60, "old", np.where(frame.pay > 4e4, "rich", "other"))
    model = svm(classes=["rich", "old", "other"], bounds=([18, 0], [90, 1e5]), random_state=0)
    assert model.fit(frame, labels).score(frame, labels) > 0.9
    assert model.classes_.tolist() == ["old", "other", "rich"]
    by_hand = frame.to_numpy() @ model.coef_.T + model.intercept_
    np.testing.assert_allclose(model.decision_function(frame), by_hand)


@pytest.mark.parametrize("kind", [PrivateSVC, NoisyPixelSVC])
def test_values_outside_the_bounds_are_clipped(kind):
    def fit(last):
        model = kind(5.0, classes=(0, 1), bounds=(0, 1), random_state=0)
        return model.fit([[0.1], [0.2], [last]], [0, 1, 1])

    assert pickle.dumps(fit(1000.0)) == pickle.dumps(fit(1.0))
    assert fit(1.0).predict([[1e9]]) == fit(1.0).predict([[1.0]])


@pytest.mark.parametrize("labels", [[0, 0, 1, 1, 2], [0, 0, 1, 1], [1]])
def test_the_models_shape_does_not_tell_which_labels_occur(labels):
    model = svm(classes=range(3)).fit(X[: len(labels)], labels)
    assert model.classes_.tolist() == [0, 1, 2] and model.coef_.shape == (3, 2)
    assert np.isfinite(model.coef_).all()


def test_two_classes_have_a_row_each():
    assert svm().fit(X, Y).coef_.shape == (2, 2)


def test_private_fits_differ_and_seeded_ones_are_marked():
    np.random.seed(0)
    first = svm().fit(X, Y)
    np.random.seed(0)
    assert not np.array_equal(first.coef_, svm().fit(X, Y).coef_)
    with pytest.warns(UserWarning, match="not private"):
        seeded = svm(random_state=1).fit(X, Y)
    np.testing.assert_array_equal(seeded.coef_, svm(random_state=1).fit(X, Y).coef_)
    assert seeded.epsilon_ == math.inf and not seeded.is_private_


@pytest.mark.parametrize("delta", [1e-5, 0])
def test_infinite_epsilon_is_the_same_algorithm_without_noise(delta):
    rows, labels = load_digits(return_X_y=True)
    model = svm(epsilon=math.inf, delta=delta, classes=range(10), bounds=(0, 16))
    coef = model.fit(rows, labels).coef_
    assert model.score(rows, labels) > 0.96 and not model.is_private_
    np.testing.assert_array_equal(model.fit(rows, labels).coef_, coef)
    assert (
        np.corrcoef(model.set_params(epsilon=1e6).fit(rows, labels).coef_.flat, coef.flat)[0, 1]
        > 0.99
    )


@pytest.mark.parametrize("kernel", ["linear", "rbf"])
def test_a_saved_model_holds_no_rows_and_no_noise_state(kernel):
    def saved(count):
        rows = np.random.default_rng(0).random((count, 3))
        rows[0] = 0.123456789
        model = svm(kernel=kernel, n_components=16, max_iter=2).fit(rows, np.arange(count) % 2)
        return pickle.dumps(model)

    small, large = saved(20), saved(2_000)
    assert len(small) == len(large)
    for trace in np.float64(0.123456789).tobytes(), np.float32(0.123456789).tobytes(), b"Mechanism":
        assert trace not in small + large


@pytest.mark.parametrize(
    ("name", "values"),
    {
        "epsilon": [0, -1, math.nan, "1", None, True, 1e-9],
        "delta": [-1e-5, 1, math.nan, None],
        "classes": [None, 2, "01", [0], [0, 0, 1], [0, "1"], [0, None], [[0], [1]], iter([0, 1])],
        "bounds": [None, 1, (1, 0), (0, math.inf), (0, math.nan), (0, 1, 2), ([0] * 3, 1), "ab"],
        "image_shape": [2, (2,), (3, 3), (1.0, 2.0), (-1, -2), (3, 28, 28)],
        "kernel": ["poly"],
        "C": [0, math.nan],
        "gamma": ["scale", 0],
        "max_iter": [0, 1.5],
        "n_components": [-1, 10**9],
        "n_samples": [0],
        "budget": [2.0],
        "class_weight": ["auto", [1, 2], {2: 1}, {0: -1}, {0: math.nan}, {0: 0, 1: 0}, {0: "1"}],
    }.items(),
)
def test_a_bad_setting_is_named(name, values):
    for value in values:
        with pytest.raises(JaxprivError, match=name):
            svm(**{name: value}).fit(X, Y)


@pytest.mark.parametrize(
    ("rows", "labels", "cause"),
    [
        (X, Y + 1, "Row 1 has the label 2"),
        (X, Y.astype(str), "label '0', which is not in classes"),
        (np.where(X == 0, np.nan, X), Y, "NaN"),
        (X, np.where(Y, 1, np.nan), "NaN"),
        (X, Y[1:], "inconsistent"),
    ],
)
def test_bad_data_is_named(rows, labels, cause):
    with pytest.raises(JaxprivError, match=cause):
        svm().fit(rows, labels)


@pytest.mark.parametrize(
    ("groups", "cause"),
    [(range(9), r"shape \(10,\)"), ("ab", "shape"), ([1] * 9 + [None], "Row 9 has no group")],
)
def test_bad_groups_are_named(groups, cause):
    with pytest.raises(JaxprivError, match=cause):
        svm().fit(X, Y, groups=groups)


@pytest.mark.parametrize("delta", [1e-5, 0])
@pytest.mark.parametrize("epsilon", [1e-3, 1, 1e6, math.inf])
def test_extreme_settings_give_a_finite_model(delta, epsilon):
    for settings in (
        {"C": 1e-320},
        {"C": math.inf},
        {"n_samples": 1},
        {"n_samples": 10**12},
        {"class_weight": {0: 0}},
        {"class_weight": {0: 1e300}},
        {"class_weight": "balanced", "classes": range(5)},
        {"bounds": (-1e299, 1e299)},
    ):
        model = svm(epsilon=epsilon, delta=delta, random_state=0, **settings).fit(X, Y)
        assert np.isfinite(model.decision_function(X)).all(), settings


def test_metadata_routing_hands_the_groups_on():
    with sklearn.config_context(enable_metadata_routing=True):
        search = GridSearchCV(svm(), {"C": [1]}, cv=GroupKFold(2), error_score="raise")
        assert search.fit(X, Y, groups=np.arange(10) // 2).best_estimator_.unit_ == "person"
    assert svm().fit(X, Y).unit_ == "record"


def test_importing_it_loads_nothing_heavy():
    heavy = "{'flax', 'orbax', 'tensorflow_datasets', 'jax'}"
    code = f"import sys, jaxpriv.svm; assert not {heavy} & set(sys.modules)"
    subprocess.run([sys.executable, "-c", code], check=True)
