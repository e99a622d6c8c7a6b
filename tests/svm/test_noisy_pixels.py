import math
from fractions import Fraction

import numpy as np
import pytest
from scipy import stats
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

from jaxpriv.errors import JaxprivError
from jaxpriv.svm import NoisyPixelSVC
from jaxpriv.svm.inputs import Bounds
from jaxpriv.svm.noisy_pixels import noised_labels, noised_rows

LN2 = math.log(2)
ROWS, TEST_ROWS, LABELS, TRUTH = train_test_split(*load_digits(return_X_y=True), random_state=0)


@pytest.mark.parametrize("kernel", ["linear", "rbf"])
def test_the_papers_figure_is_at_an_epsilon_of_710(kernel):
    model = NoisyPixelSVC(LN2, per="pixel", kernel=kernel, classes=range(10), bounds=(0, 16))
    with pytest.warns(UserWarning, match="709.8 per image"):
        assert model.fit(ROWS, LABELS).score(TEST_ROWS, TRUTH) > 0.94
    assert model.epsilon_ == pytest.approx(64 * 16 * LN2) and not model.is_private_


def test_by_default_epsilon_is_per_image_and_little_is_learned():
    model = NoisyPixelSVC(LN2, kernel="rbf", classes=range(10), bounds=(0, 16)).fit(ROWS, LABELS)
    assert model.score(TEST_ROWS, TRUTH) < 0.3
    assert (model.epsilon_, model.delta_, model.is_private_) == (LN2, 0, True)


@pytest.mark.parametrize(("per", "scales"), [("pixel", [0.25, 0.25]), ("image", [1, 16])])
def test_the_noise_is_laplace_at_the_scale_that_epsilon_needs(per, scales):
    # Per image, half of ε = 4 goes to the label, and each of the two pixels gets 1.
    bounds, source = Bounds.declared((0, [1, 16]), 2), np.random.default_rng(0).bytes
    noised = noised_rows(np.full((20_000, 2), 99.0), bounds, 4.0, per, source)
    for column in ((noised - [1, 16]) / scales).T:
        assert stats.kstest(column, "laplace").pvalue > 1e-3


def test_labels_follow_randomised_response():
    noised = noised_labels(np.full(50_000, 2), 4, Fraction(1), np.random.default_rng(0).bytes)
    expected = np.array([1, 1, math.e, 1]) * 50_000 / (3 + math.e)
    assert stats.chisquare(np.bincount(noised), expected).pvalue > 1e-3


def test_a_fit_noises_its_labels():
    model = NoisyPixelSVC(0.1, kernel="rbf", classes=range(3), bounds=(0, 16))
    assert model.fit(ROWS[:200], np.zeros(200, int)).svc_.classes_.tolist() == [0, 1, 2]


def test_an_unknown_scale_is_named():
    with pytest.raises(JaxprivError, match="per must be"):
        NoisyPixelSVC(per="row", classes=range(10), bounds=(0, 16)).fit(ROWS, LABELS)
