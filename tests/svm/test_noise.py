"""The samplers against their definitions."""

import numpy as np
import pytest
from scipy import stats

from jaxpriv.svm import _mechanism as noise

WEIGHTS = {
    noise.discrete_gaussian: lambda k, scale: np.exp(-(k**2) / (2 * scale**2)),
    noise.discrete_laplace: lambda k, scale: np.exp(-np.abs(k) / scale),
}


@pytest.fixture
def source():
    return np.random.default_rng(0).bytes


@pytest.mark.parametrize("sample", WEIGHTS)
@pytest.mark.parametrize("scale", [1, 3, 20])
def test_each_integer_comes_as_often_as_defined(sample, scale, source):
    count, support = 300_000, np.arange(-60 * scale, 60 * scale + 1)
    weights = WEIGHTS[sample](support, scale)
    expected = count * weights / weights.sum()
    seen = np.bincount(sample(source, scale, count) - support[0], minlength=len(support))
    common = expected > 5

    def pooled(counts):
        return np.append(counts[common], counts[~common].sum())

    assert stats.chisquare(pooled(seen), pooled(expected)).pvalue > 1e-3


@pytest.mark.parametrize(
    ("sample", "limit"), [(noise.discrete_gaussian, "norm"), (noise.discrete_laplace, "laplace")]
)
def test_the_greatest_scale_has_the_right_shape_and_even_low_bits(sample, limit, source):
    scale = noise.MAX_SCALE - 1
    draws = sample(source, scale, 100_000)
    assert stats.kstest(draws / scale, limit).pvalue > 1e-3
    assert stats.chisquare(np.bincount(draws % 64)).pvalue > 1e-3


@pytest.mark.parametrize("bound", [1, 2, 3, 7, 15])
def test_uniform_gives_each_value_equally_many_bytes(bound):
    answers = iter([bytes(range(256))])
    draws = noise.uniform(lambda count: next(answers, bytes(count)), bound, 256)
    usable = 255 // bound * bound
    assert np.bincount(draws[:usable]).tolist() == [255 // bound] * bound
    assert not draws[usable:].any()  # Drawn again, from the zeros.
