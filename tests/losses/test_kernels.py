"""HSIC's linear and delta kernels, and the median bandwidth."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from scipy.spatial.distance import pdist

from jaxpriv import losses
from jaxpriv.losses._kernels import moments
from tests.losses.cases import INTERPRETERS, assert_close, inputs
from tests.losses.definitions import definition, in_float64

N = 28
GIVEN = np.repeat([7, -3, 0], [14, 11, 3])


def variables(kernels, width=6):
    (x, y), _ = inputs("hsic", N, d=width)
    labels = np.digitize(x[:, 0], [-1, 0, 0.5]) * 1000, np.c_[y[:, 0] > 0, y[:, 1] > 1].astype(int)
    return [labels[k] if kernels[k] == "delta" else 50 + 3 * (x, y)[k] for k in (0, 1)]


def both_ways(loss, reference, arrays):
    """The value and the gradient in each float input, as computed and as defined."""
    floats = [a for a in arrays if a.dtype.kind == "f"] or [np.ones(1, np.float32)]

    def bound(function):
        def call(*moved):
            moved = iter(moved)
            return function(*(next(moved) if a.dtype.kind == "f" else a for a in arrays))

        return call

    got = jax.jit(jax.value_and_grad(bound(loss), range(len(floats))))(*floats)
    return got, in_float64(bound(reference), *floats)


@pytest.mark.parametrize(
    ("kernel", "width", "options"),
    [
        (("linear", "linear"), 6, {}),
        (("linear", "linear"), 6, {"normalized": True, "unbiased": True}),
        (("linear", "linear"), 40, {"normalized": True}),
        (("linear", "linear"), 2, {"given": GIVEN, "unbiased": True}),
        (("linear", "delta"), 6, {"normalized": True}),
        (("delta", "linear"), 6, {"given": GIVEN, "unbiased": True}),
        (("delta", "delta"), 6, {"normalized": True, "unbiased": True}),
        (("delta", "delta"), 6, {"given": GIVEN}),
        (("gaussian", "delta"), 6, {"given": GIVEN, "normalized": True, "bandwidth": 7.0}),
        (("linear", "gaussian"), 6, {"unbiased": True, "bandwidth": "median"}),
    ],
)
def test_each_pair_of_kernels(kernel, width, options):
    options = {"kernel": kernel, **options}
    pair = (
        functools.partial(losses.hsic, **options),
        functools.partial(definition, "hsic", **options),
    )
    assert_close(*both_ways(*pair, variables(kernel, width)))


@pytest.mark.parametrize(
    "kernel", [("linear", "linear"), ("linear", "delta"), ("delta", "delta"), ("gaussian", "delta")]
)
@pytest.mark.parametrize("check_vma", [True, False])
def test_masked_and_over_devices(kernel, check_vma):
    options = {"kernel": kernel, "normalized": True, "unbiased": True, "bandwidth": "median"}
    live, mesh = np.arange(N) % 6 != 0, jax.sharding.Mesh(jax.devices()[:4], ("i",))

    @jax.shard_map(mesh=mesh, in_specs=jax.P("i"), out_specs=jax.P(), check_vma=check_vma)
    def split(x, y, live):
        if x.dtype.kind == "f":
            x = jnp.where(live[:, None], x, jnp.nan)
        return losses.hsic(x, y, where=live, axis_name="i", **options)

    def reference(x, y):
        return definition("hsic", x[live], y[live], **options)

    assert_close(*both_ways(lambda x, y: split(x, y, live), reference, variables(kernel)))


def test_linear_cka_of_many_wide_rows(monkeypatch):
    monkeypatch.setitem(moments.CHUNK_VALUES, "cpu", 1)
    x, noise = np.random.default_rng(0).normal(size=(2, 1100, 300))
    x, y = (a.astype(np.float32) for a in (1e4 + x, (x + noise)[:, :130]))
    a, b = (rows - rows.mean(axis=0, dtype=float) for rows in (x, y))
    wanted = np.sum((a.T @ b) ** 2) / np.linalg.norm(a.T @ a) / np.linalg.norm(b.T @ b)
    np.testing.assert_allclose(losses.hsic(x, y, kernel="linear", normalized=True), wanted, 1e-5)


@pytest.mark.parametrize("kernel", ["linear", "delta", ("linear", "delta")])
def test_a_million_rows_take_no_pairs(kernel):
    rare = np.arange(10**6) % 1000 == 0
    x, y = rare.astype(int), rare | (np.arange(10**6) % 1000 == 1)
    got = losses.hsic(x, y, kernel=kernel, normalized=True)
    np.testing.assert_allclose(got, np.corrcoef(x, y)[0, 1] ** 2, rtol=1e-4)


@pytest.mark.parametrize("kernel", ["linear", "delta"])
@pytest.mark.parametrize("unbiased", [False, True])
def test_a_constant_gives_zero(kernel, unbiased):
    constant = np.full(N, 0.1 if kernel == "linear" else 3)
    assert losses.hsic(constant, GIVEN, kernel=kernel, normalized=True, unbiased=unbiased) == 0


@pytest.mark.parametrize(
    ("rows", "rtol"),
    [
        (lambda r: r.normal(size=(30, 5)).astype("f4"), 1e-5),
        (lambda r: r.integers(0, 256, (29, 300), np.uint8), 1e-5),
        (lambda r: (r.random((30, 1)) < 0.1) * np.float32(4), 1e-5),  # Most pairs are equal.
        (lambda r: r.normal(size=(2048, 2)) * np.tile([[1], [9]], (1024, 1)), 0.1),  # A sample.
    ],
)
def test_the_median_distance(rows, rtol):
    x = rows(np.random.default_rng(0))
    distances = pdist(x)
    got, wanted = (
        losses.hsic(x, x, bandwidth=s) for s in ("median", np.median(distances[distances > 0]))
    )
    np.testing.assert_allclose(got, wanted, rtol=rtol)


@pytest.mark.slow
@pytest.mark.parametrize("backend", INTERPRETERS)
@pytest.mark.parametrize("kernel", [("gaussian", "delta"), ("gaussian", "linear")])
def test_on_the_fused_kernels(backend, kernel):
    ours = functools.partial(losses.hsic, kernel=kernel, backend=backend)
    reference = functools.partial(definition, "hsic", kernel=kernel)
    assert_close(*both_ways(ours, reference, variables(kernel)))


def test_the_median_bandwidth_works_without_jit():
    x = np.float32([0, 1, 3])  # The distances are 1, 2 and 3.
    with jax.disable_jit():
        got = losses.hsic(x, x, bandwidth="median")
    np.testing.assert_allclose(got, losses.hsic(x, x, bandwidth=2.0), rtol=1e-5)


def test_two_delta_kernels_work_without_jit():
    x, y = np.arange(12) % 2, np.arange(12) % 4 // 3
    with jax.disable_jit():
        got = losses.hsic(x, y, kernel="delta", normalized=True)
    np.testing.assert_allclose(got, np.corrcoef(x, y)[0, 1] ** 2, rtol=1e-5)
