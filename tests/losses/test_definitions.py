"""Values and gradients against the formulas in float64."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxpriv import losses
from tests.losses.cases import (
    LOSSES,
    assert_close,
    assert_meets_definition,
    expected,
    inputs,
    value_and_grads,
)
from tests.losses.definitions import CONTRASTIVE, DEPENDENCE, definition, in_float64

pytestmark = pytest.mark.usefixtures("small_tiles")


@pytest.mark.parametrize("name", LOSSES)
@pytest.mark.parametrize(("n", "dtype"), [(29, "float32"), (24, "bfloat16")])
def test_loss_meets_its_definition(name, n, dtype):
    assert_meets_definition(name, *inputs(name, n, dtype=dtype))


@pytest.mark.parametrize("name", ["supcon", "hsic"])
@pytest.mark.parametrize("dtype", ["float16", "float64"])
def test_other_dtypes(name, dtype):
    with jax.enable_x64(dtype == "float64"):
        assert_meets_definition(name, *inputs(name, 21, dtype=dtype))


def test_float16_gradient_survives_loss_scaling():
    (z,), (labels,) = inputs("supcon", 21, dtype="float16")
    z = z * np.float16(8192)  # The unscaled gradient is now below float16's normal range.
    got = jax.grad(lambda z: 4096 * losses.supcon(z, labels))(z)
    wanted = 4096 * expected("supcon", (z,), (labels,))[1][0]
    assert np.linalg.norm(got - wanted) < 1e-3 * np.linalg.norm(wanted)


@pytest.mark.parametrize("name", ["supcon", "private_supcon", "private_unicon"])
def test_cold_temperature(name):
    assert_meets_definition(name, *inputs(name, 29), temperature=0.008)


def test_bfloat16_gradient_of_views_that_nearly_agree():
    (a, b), _ = inputs("nt_xent", 12, d=32)
    views = tuple(view.astype(jnp.bfloat16) for view in (a, a + 0.1 * (b - a)))
    assert_meets_definition("nt_xent", views)


@pytest.mark.parametrize("name", CONTRASTIVE)
def test_per_anchor_values_and_their_weighted_gradient(name):
    floats, labels = inputs(name, 19)
    if labels:
        labels[0][3] = 77  # An anchor that does not count.
    weights = np.linspace(-1, 2, 19 * len(floats))

    def weighted(loss):
        return lambda *floats: (loss(*floats, *labels, reduction="none") * weights).sum()

    got = jax.jit(jax.value_and_grad(weighted(getattr(losses, name)), range(len(floats))))(*floats)
    assert_close(got, in_float64(weighted(lambda *a, **k: definition(name, *a, **k)), *floats))


@pytest.mark.parametrize("temperature", [0.3, 0.01])
def test_gradient_in_the_temperature(temperature):
    (z,), (labels,) = inputs("unicon", 19)
    got = jax.value_and_grad(lambda t: losses.unicon(z, labels, temperature=t), (0,))(temperature)
    wanted = in_float64(
        lambda t: definition("unicon", z.astype(float), labels, temperature=t), temperature
    )
    assert_close(got, wanted)


@pytest.mark.parametrize(
    ("name", "width", "options"),
    [
        ("squared_distance_correlation", 1, {"unbiased": True}),
        ("squared_distance_correlation", 6, {"unbiased": True, "given": True}),
        ("squared_distance_correlation", 3, {"given": True}),
        ("hsic", 6, {"unbiased": True, "normalized": True, "given": True}),
        ("hsic", 2, {"bandwidth": (1.5, None), "unbiased": True}),
        ("hsic", 6, {"bandwidth": (3000.0, 2.0), "normalized": True}),
    ],
)
def test_dependence_options(name, width, options):
    (x, y), _ = inputs(name, 27, d=width)
    if "given" in options:
        given = np.repeat([7, -3, 2**31 - 1, 0], [13, 10, 3, 1])
        options = options | {"given": given}
        x = x + 30 * (given[:, None] == 7).astype(np.float32)
    assert_meets_definition(name, (x, y), **options)


@pytest.mark.parametrize("name", DEPENDENCE)
def test_classes_that_have_collapsed_keep_their_inner_dependence(name):
    given, options = np.arange(24) % 2, {"normalized": True} if name == "hsic" else {}
    (x, y), _ = inputs(name, 24)
    y = (1e-4 * y + given[:, None]).astype(np.float32)
    assert_meets_definition(name, (x, y), given=given, **options)


@pytest.mark.parametrize("name", DEPENDENCE)
@pytest.mark.parametrize("shape", [(5, 5, 3), (150, 150, 3)])  # The larger overflows int32.
def test_images_as_bytes(name, shape):
    random = np.random.default_rng(0)
    images = random.integers(0, 9, (10, *shape), np.uint8)
    images[::2] = 255 - images[::2]
    features = random.normal(size=(10, 6)).astype(np.float32)
    got = jax.value_and_grad(lambda y: getattr(losses, name)(images, y, unbiased=True), (0,))
    wanted = in_float64(lambda y: definition(name, images, y, unbiased=True), features)
    assert_close(got(features), wanted)


def test_gradient_in_the_bandwidths():
    (x, y), _ = inputs("hsic", 19)
    sigmas = np.float32([2.0, 3.0])
    got = jax.value_and_grad(lambda s: losses.hsic(x, y, bandwidth=s), (0,))(sigmas)
    assert_close(got, in_float64(lambda s: definition("hsic", x, y, bandwidth=tuple(s)), sigmas))


def test_wide_rows_whose_distances_are_nearly_equal():
    x, y = np.random.default_rng(0).uniform(size=(2, 20, 4000)).astype(np.float32)
    name = "squared_distance_correlation"
    got = value_and_grads(name, (x, x + y), unbiased=True)[0]
    np.testing.assert_allclose(got, expected(name, (x, x + y), unbiased=True)[0], rtol=1e-4)


@pytest.mark.parametrize(
    ("name", "far", "options"),
    [
        ("squared_distance_correlation", 9999, {"unbiased": True}),
        ("hsic", 1000, {"unbiased": True, "normalized": True}),
        ("hsic", 1e5, {"bandwidth": (3, 3), "normalized": True}),
    ],
)
def test_one_far_outlier_does_not_hide_the_dependence(name, far, options):
    (x, y), _ = inputs(name, 27)
    x[0, 0] = far
    got, wanted = value_and_grads(name, (x, y), **options), expected(name, (x, y), **options)
    np.testing.assert_allclose(got[0], wanted[0], rtol=1e-4)
    np.testing.assert_allclose(got[1][1], wanted[1][1], atol=1e-3 * np.abs(wanted[1][1]).max())


@pytest.mark.parametrize(("dtype", "start"), [(np.int32, 1_700_000_000), (np.int64, 10**13)])
def test_large_integers_keep_their_differences(dtype, start):
    name, steps = "squared_distance_correlation", np.arange(-10, 10) ** 2
    wanted = expected(name, (steps, np.arange(20)))[0]
    got = losses.squared_distance_correlation((start + steps).astype(dtype), np.arange(20))
    np.testing.assert_allclose(got, wanted, rtol=1e-5)
