import numpy as np
import pytest
from scipy.ndimage import gaussian_filter
from skimage.metrics import peak_signal_noise_ratio, structural_similarity

from jaxpriv.audit._reconstruction import compare_images, count_scales


def pair(side):
    rng = np.random.default_rng(0)
    first = np.clip(128 + 400 * gaussian_filter(rng.normal(size=(1, side, side, 1)), 2), 0, 255)
    second = np.clip(0.7 * first + rng.normal(0, 20, first.shape), 0, 255)
    return first.astype(np.uint8), second.astype(np.uint8)


def ms_ssim_by_definition(a, b, weights):
    def blur(x):
        return gaussian_filter(x, 1.5, radius=5)[5:-5, 5:-5]

    result = 1.0
    for scale, weight in enumerate(np.array(weights) / sum(weights), 1):
        ma, mb = blur(a), blur(b)
        term = (2 * (blur(a * b) - ma * mb) + 9e-4) / (blur(a * a + b * b) - ma**2 - mb**2 + 9e-4)
        if scale == len(weights):
            term *= (2 * ma * mb + 1e-4) / (ma**2 + mb**2 + 1e-4)
        result *= term.mean() ** weight
        a, b = (x.reshape(len(x) // 2, 2, -1, 2).mean(axis=(1, 3)) for x in (a, b))
    return result


@pytest.mark.parametrize(("low", "high"), [(0, 255), (0, 1), (-1, 1)])
def test_measures_match_their_definitions_in_any_stated_range(low, high):
    first, second = pair(64)
    mapped = (x if high == 255 else low + x / 255 * (high - low) for x in (first, second))
    got = compare_images(*mapped, value_range=(low, high))
    a, b = first[0, ..., 0] / 255, second[0, ..., 0] / 255
    options = {"gaussian_weights": True, "use_sample_covariance": False, "data_range": 1}
    assert got["ssim"] == pytest.approx([structural_similarity(a, b, **options)], abs=1e-4)
    assert got["psnr"] == pytest.approx([peak_signal_noise_ratio(a, b, data_range=1)], abs=1e-3)
    expected = ms_ssim_by_definition(a, b, [0.0448, 0.2856, 0.3001])
    assert got["ms_ssim"] == pytest.approx([expected], abs=1e-4)


def test_small_images_use_fewer_scales():
    assert [count_scales(side, 500) for side in (8, 21, 22, 64, 128, 176)] == [1, 1, 2, 3, 4, 5]
    first, second = pair(8)
    got = compare_images(first, second, value_range=(0, 255))
    assert 0 < got["ssim"] < 0.95
    assert got["ms_ssim"] == pytest.approx(got["ssim"])
    same = compare_images(first, first, value_range=(0, 255))
    assert (same["ssim"][0], same["psnr"][0]) == pytest.approx((1, 100), abs=1e-4)
