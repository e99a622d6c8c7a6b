import numpy as np
import pytest
from scipy import ndimage
from sklearn.metrics.pairwise import rbf_kernel

from jaxpriv.svm._image_features import image_features
from jaxpriv.svm.features import FeatureMap
from jaxpriv.svm.inputs import Bounds


def test_random_features_approach_the_rbf_kernel():
    rows = np.random.default_rng(0).uniform(0, 10, (30, 5))
    features = FeatureMap(Bounds.declared((0, 10), 5), None, False).with_rbf(2.0, 20_000)(rows)
    np.testing.assert_allclose(features @ features.T, rbf_kernel(rows / 10, gamma=2), atol=0.03)


def test_an_images_features_are_the_same_to_the_bit_in_any_company():
    images = np.random.default_rng(0).random((70, 9, 40, 3), np.float32)
    images[0], images[1] = 0, 1
    features = image_features(images, coarse=False)
    assert np.linalg.norm(features, axis=1).max() == pytest.approx(1)
    np.testing.assert_array_equal(image_features(images[::-1], coarse=False)[::-1], features)
    np.testing.assert_array_equal(image_features(images[5:6], coarse=False), features[5:6])


@pytest.mark.parametrize("ink", [0, 1])
def test_place_and_slant_matter_less_than_shape(ink):
    ell = np.zeros((28, 28), np.float32)
    ell[6:22, 9:12] = ell[19:22, 9:19] = 1
    moved = ndimage.affine_transform(ell, [[1, 0], [0.3, 1]], offset=(2, -6), order=1)
    images = np.abs(1 - ink - np.stack([ell, moved, ell[::-1, ::-1]]))[..., None]
    first, same, other = image_features(images, coarse=True)
    assert first @ same > 0.95 > 0.8 > first @ other
