"""Dependence on rows that `|a|² + |b|² - 2ab` cannot tell apart, and on outliers."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxpriv import losses
from jaxpriv.losses._kernels import close
from tests.losses.cases import INTERPRETERS
from tests.losses.definitions import definition

DCOR = "squared_distance_correlation"
MEASURES = {
    "dcor": (DCOR, {}),
    "unbiased dcor": (DCOR, {"unbiased": True}),
    "hsic": ("hsic", {"unbiased": True, "normalized": True}),
    "narrow hsic": ("hsic", {"bandwidth": (3.0, None)}),
    "median hsic": ("hsic", {"bandwidth": "median", "unbiased": True, "normalized": True}),
    "linear hsic": ("hsic", {"kernel": "linear", "unbiased": True, "normalized": True}),
}


def clusters(random, y, ratio):
    return y + ratio * random.normal(size=(8, y.shape[1]))[random.integers(0, 8, len(y))]


def copies(random, y, ratio):
    return np.tile(y[: len(y) // 2], (2, 1)) + random.normal(size=y.shape) / ratio


def one_outlier(random, y, ratio):
    return y * np.where(np.arange(len(y)) == 3, ratio, 1)[:, None]


KINDS = {
    "clusters": clusters,
    "clusters in clusters": lambda r, y, ratio: clusters(r, clusters(r, y, ratio**0.5), ratio),
    "low rank": lambda r, y, ratio: y[:, :1] * r.normal(size=y.shape[1]) + y / ratio,
    "near copies": copies,
    "exact copies": lambda r, y, ratio: clusters(r, y, ratio)[r.integers(0, 20, len(y))],
    "sentinels": lambda r, y, ratio: np.c_[np.where(y[:, 0] < -0.5, -ratio, y[:, 0]), y[:, 1:]],
    "outlier": one_outlier,
    "outliers of two sizes": lambda r, y, ratio: one_outlier(
        r, one_outlier(r, y[::-1], ratio**0.6)[::-1], ratio
    ),
}


def hard(kind, ratio, n=256, d=128, seed=0):
    random = np.random.default_rng(seed)
    y = random.normal(size=(n, d))
    x = KINDS[kind](random, y, ratio)
    return x.astype(np.float32), (y + 0.3 * random.normal(size=(n, d))).astype(np.float32)


@functools.cache
def compiled(measure, ours, backend="auto"):
    name, options = MEASURES[measure]
    loss = functools.partial(getattr(losses, name), backend=backend)
    loss = loss if ours else functools.partial(definition, name)
    return jax.jit(jax.value_and_grad(functools.partial(loss, **options), (0, 1)))


def errors(got, measure, x, y):
    with jax.enable_x64():
        value, gradients = jax.device_get(compiled(measure, False)(*np.float64([x, y])))
    pairs = zip(map(np.float64, (got[0], *got[1])), (value, *gradients), strict=True)
    gaps, sizes = np.transpose([(np.linalg.norm(a - b), np.linalg.norm(b)) for a, b in pairs])
    if MEASURES[measure][1].get("unbiased"):  # A correlation that may be 0 by chance.
        sizes[0] = max(sizes[0], 0.01)
    return gaps / sizes


def assert_resolved(measure, x, y, backend="auto"):
    found = errors(compiled(measure, True, backend)(x, y), measure, x, y)
    allowed = np.array([1e-4, 1e-3, 1e-3])
    if not (found <= allowed).all():  # Some answers hang on digits that float32 does not have.
        dense = errors(compiled(measure, False)(x, y), measure, x, y)
        allowed = np.maximum(allowed, np.nan_to_num(dense, nan=1.0))
    assert (found <= allowed).all(), (found, allowed)


@pytest.mark.parametrize("measure", MEASURES)
@pytest.mark.parametrize("width", [3, 12])
def test_as_exact_as_direct_differences(measure, width, small_tiles):
    for seed, (kind, ratio) in enumerate((k, 10.0**r) for k in KINDS for r in range(6)):
        try:
            assert_resolved(measure, *hard(kind, ratio, 44, width, seed))
        except AssertionError as error:
            raise AssertionError(f"{kind} at {ratio}: {error}") from None


@pytest.mark.parametrize(
    ("kind", "ratio"), [("clusters", 500), ("clusters", 700), ("near copies", 1000)]
)
def test_c1_c2_the_gradient_among_close_rows(kind, ratio):
    x, y = hard(kind, ratio)
    assert errors(compiled("dcor", True)(x, y), "dcor", x, y).max() < 1e-4


def test_c3_a_code_for_missing_values():
    x, y = hard("sentinels", 9999, d=5)
    assert errors(compiled("median hsic", True)(x, y), "median hsic", x, y).max() < 1e-4


def test_c4_one_outlier_leaves_the_answer():
    y = np.random.default_rng(0).normal(size=(256, 128)).astype(np.float32)
    x = one_outlier(None, y, 30_000).astype(np.float32)
    got = compiled("hsic", True)(x, y)
    assert got[0] > 0.98 and errors(got, "hsic", x, y)[0] < 1e-4


@pytest.mark.parametrize("measure", ["unbiased dcor", "hsic", "median hsic", "linear hsic"])
@pytest.mark.parametrize("ratio", [1e7, 1e9])
def test_no_outlier_reads_as_independence(measure, ratio):
    x, y = hard("outlier", ratio, 44, 12)
    assert compiled(measure, True)(x, y)[0] > 0.05


def test_c5_class_numbers_are_names():
    random = np.random.default_rng(0)
    classes = random.integers(0, 100, 256)
    z = (random.normal(size=(100, 128))[classes] + 0.1 * random.normal(size=(256, 128))).astype(
        "f4"
    )
    options = {"kernel": ("gaussian", "delta"), "normalized": True}
    values = [losses.hsic(z, ids, **options) for ids in (classes, random.permutation(100)[classes])]
    assert values[0] > 0.75
    np.testing.assert_allclose(values, definition("hsic", z, classes, **options), rtol=1e-4)


@pytest.mark.parametrize("measure", ["unbiased dcor", "hsic"])
@pytest.mark.parametrize("part", [np.s_[3], np.s_[:, 5]])
def test_c6_growing_a_row_or_a_column_escapes_no_standardised_penalty(measure, part):
    z = np.random.default_rng(0).normal(size=(256, 16)).astype(np.float32)
    secret, grown = z[:, :1] > 0, z.copy()
    grown[part] *= 100
    name, options = MEASURES[measure]
    before, after = (
        getattr(losses, name)(losses.standardize(rows), secret, **options) for rows in (z, grown)
    )
    assert after > 0.85 * before > 0.1


def test_standardising_over_devices_with_a_mask_and_a_constant_column():
    z, live = np.random.default_rng(0).normal(size=(12, 3)).astype("f4"), np.arange(12) % 5 != 0
    z[:, 1], z[~live] = 0.1, np.nan
    split = jax.pmap(lambda z, live: losses.standardize(z, where=live, axis_name="i"), "i")
    got = np.reshape(split(z.reshape(2, 6, 3), live.reshape(2, 6)), (12, 3))
    np.testing.assert_allclose(got[live], losses.standardize(z[live]), atol=1e-5)
    np.testing.assert_allclose(got[live].std(axis=0), [1, 0, 1], atol=1e-5)
    assert not got[~live].any()


@pytest.mark.parametrize("loss", [losses.hsic, losses.clip, losses.nt_xent])
def test_c7_a_symbolic_batch_is_named(loss):
    rows = jax.ShapeDtypeStruct(jax.export.symbolic_shape("n, 8"), jnp.float32)
    with pytest.raises(ValueError, match="symbolic shape"):
        jax.export.export(jax.jit(loss))(rows, rows)


@pytest.mark.parametrize("mapping", ["pmap", "shard_map", "vmap"])
def test_close_rows_on_different_devices(mapping):
    x, y = hard("near copies", 1e4, 44, 12)
    loss = functools.partial(losses.squared_distance_correlation, unbiased=True, axis_name="i")

    def whole(x, y):
        if mapping != "shard_map":
            return getattr(jax, mapping)(loss, axis_name="i")(
                *(a.reshape(4, 11, 12) for a in (x, y))
            )[0]
        mesh = jax.sharding.Mesh(np.reshape(jax.devices(), (4, 2)), ("i", "other"))
        return jax.jit(jax.shard_map(loss, mesh=mesh, in_specs=jax.P("i"), out_specs=jax.P()))(x, y)

    assert errors(jax.value_and_grad(whole, (0, 1))(x, y), "unbiased dcor", x, y).max() < 1e-4


def test_gradient_in_a_narrow_bandwidth_between_far_clusters():
    x, y = hard("clusters", 1e5, 44, 12)

    def slope(loss, *rows):
        return jax.grad(lambda x, y, s: loss(x, y, bandwidth=(s, None)), (0, 2))(*rows, 3.0)[1]

    with jax.enable_x64():
        wanted = float(slope(functools.partial(definition, "hsic"), *np.float64([x, y])))
    np.testing.assert_allclose(slope(losses.hsic, x, y), wanted, rtol=1e-3)


def test_only_close_rows_that_differ_pay_for_further_passes(monkeypatch):
    monkeypatch.setattr(close, "squared_distances", lambda a, b: a.centred @ b.centred.T * jnp.nan)
    loss = jax.jit(functools.partial(losses.squared_distance_correlation, unbiased=True))
    x, y = hard("exact copies", 1, 43, 12)
    assert np.isfinite(loss(x, y)) and np.isnan(loss(x + 1e-4 * y, y))


@pytest.mark.slow
@pytest.mark.parametrize("backend", INTERPRETERS)
def test_close_rows_on_the_fused_kernels(backend):
    assert_resolved("dcor", *hard("clusters", 1e4, 44, 12), backend)
