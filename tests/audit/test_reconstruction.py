import numpy as np
import pytest
from sklearn.datasets import load_digits

from jaxpriv.audit._attackers import make_views
from jaxpriv.audit._reconstruction import mean_decoder, reconstruct

DIGITS = load_digits()
IMAGES = (DIGITS.images[..., None] * 15).astype(np.uint8)
ODD = DIGITS.target % 2


def redraw(features, **options):
    views, person = make_views(features), np.arange(len(IMAGES))
    return reconstruct(views, IMAGES, person, ODD, np.random.default_rng(0), **options)


def test_the_floor_is_the_mean_training_image_of_the_targets():
    combination = np.where(np.arange(len(IMAGES)) == 1500, 2, ODD)
    drawn = mean_decoder(IMAGES, combination, np.arange(1000))(np.array([1, 1500]))
    expected = IMAGES[:1000][ODD[:1000] == 1].mean(axis=0), IMAGES[:1000].mean(axis=0)
    np.testing.assert_allclose(drawn, expected, atol=0.5)


def test_features_that_hold_the_image_are_redrawn_far_above_the_floor():
    found, pictures = redraw(DIGITS.data @ np.random.default_rng(0).normal(size=(64, 32)))
    assert found.ssim > 0.9 > 0.6 > found.ssim_floor
    assert found.psnr > found.psnr_floor + 6
    assert pictures.shape == (3, 8, 8, 8, 1)


@pytest.mark.parametrize("noise", [0.0, 0.1])
def test_features_that_hold_only_the_target_stay_at_the_floor(noise):
    found, _ = redraw(ODD[:, None] + noise * np.random.default_rng(0).normal(size=(len(ODD), 20)))
    assert found.ssim == pytest.approx(found.ssim_floor, abs=0.005)
