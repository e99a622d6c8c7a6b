import flax.linen as nn
import jax
import numpy as np
import pytest

from jaxpriv._models.resnet import convolve, max_pool


def assert_same_value_and_gradients(mine, theirs, *inputs):
    def with_gradients(function):
        value, pull = jax.vjp(function, *inputs)
        return value, *pull(value)

    for got, wanted in zip(with_gradients(mine), with_gradients(theirs), strict=True):
        np.testing.assert_allclose(got, wanted, atol=1e-5 * np.abs(wanted).max())


@pytest.mark.parametrize(
    ("side", "size", "stride"), [(9, 7, 2), (12, 7, 2), (2, 3, 1), (2, 3, 2), (5, 1, 2), (5, 3, 2)]
)
def test_each_form_is_the_plain_convolution(side, size, stride):
    random = np.random.default_rng(0)
    x = random.standard_normal((2, side, side + 1, 3), np.float32)
    kernel = random.standard_normal((size, size, 3, 4), np.float32)

    def plain(x, kernel):
        padding, layout = [(size // 2, size // 2)] * 2, ("NHWC", "HWIO", "NHWC")
        return jax.lax.conv_general_dilated(
            x, kernel, (stride, stride), padding, dimension_numbers=layout
        )

    assert_same_value_and_gradients(lambda *a: convolve(*a, stride), plain, x, kernel)


def test_max_pool_is_the_windowed_maximum():
    x = np.random.default_rng(0).random((2, 7, 8, 3), np.float32)
    assert_same_value_and_gradients(
        max_pool, lambda x: nn.max_pool(x, (3, 3), (2, 2), [(1, 1), (1, 1)]), x
    )
