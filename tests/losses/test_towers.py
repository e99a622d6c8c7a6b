"""The two-tower losses against their formulas in float64."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding

from jaxpriv import losses
from jaxpriv.losses._kernels import panels, xla
from tests.losses.cases import INTERPRETERS, PLATFORMS, assert_close, expected, value_and_grads
from tests.losses.definitions import in_float64

NAMES = ["info_nce", "clip", "siglip"]


@pytest.fixture(autouse=True, scope="module")
def low_panels():
    with pytest.MonkeyPatch.context() as patch:
        patch.setitem(panels.PANEL_ROWS, "cpu", 8)
        patch.setattr(xla, "KEPT_PAIRS", 700)  # 21 rows are kept, and 40 are not.
        jax.clear_caches()
        yield
    jax.clear_caches()


def definition(name, a, b, temperature, bias=-10.0, labels=None):
    """Each pair's value."""
    a, b = (x / jnp.linalg.norm(x, axis=1, keepdims=True) for x in (a, b))
    s, own = a @ b.T / temperature, np.eye(len(a), len(b), dtype=bool)
    counts = np.ones(s.shape, bool)
    if labels is not None:
        counts[:, : len(a)] = labels[:, None] != labels
    counts |= own
    if name == "siglip":
        return (jax.nn.softplus(np.where(own, -1, 1) * (s + bias)) * counts).sum(axis=1)
    rows, columns = (jax.nn.logsumexp(s, axis, where=counts) for axis in (1, 0))
    return (rows if name == "info_nce" else (rows + columns) / 2) - s[own]


def pair(name, n, dtype="float32", further=8, noise=1.0):
    a, b = np.random.default_rng(0).normal(size=(2, n + further, 6))
    b = (a + noise * b)[: n + further * (name == "info_nce")]
    return a[:n].astype(jnp.dtype(dtype)), b.astype(jnp.dtype(dtype))


def wanted(name, *arrays, **options):
    return in_float64(lambda *arrays: definition(name, *arrays, **options).mean(), *arrays)


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize(
    ("n", "dtype", "temperature"),
    [(21, "float32", 0.1), (40, "float32", 0.01), (21, "bfloat16", 0.1), (5, "float16", 0.5)],
)
def test_value_and_both_gradients(name, n, dtype, temperature):
    got = value_and_grads(name, arrays := pair(name, n, dtype), temperature=temperature)
    assert [g.dtype for g in got[1]] == [a.dtype for a in arrays]
    assert_close(got, wanted(name, *arrays, temperature=temperature), dtype)


@pytest.mark.parametrize("name", ["info_nce", "clip"])
def test_positives_that_outweigh_all_negatives_keep_their_digits(name):
    a = (np.eye(9) + 0.1 * np.random.default_rng(0).normal(size=(2, 9, 9))).astype(np.float32)
    value, gradients = got = value_and_grads(name, tuple(a), temperature=0.04)
    assert 0 < value < 1e-4 and len(gradients) == 2
    assert_close(got, wanted(name, *a, temperature=0.04))


@pytest.mark.parametrize("name", NAMES)
def test_gradients_in_the_temperature_and_the_bias(name):
    scalars = (np.float32(0.05), np.float32(-3))[: 1 + (name == "siglip")]

    def loss(a, b, *scalars):
        return getattr(losses, name)(
            a, b, **dict(zip(["temperature", "bias"], scalars, strict=False))
        )

    arrays = *pair(name, 21), *scalars
    assert_close(jax.value_and_grad(loss, range(len(arrays)))(*arrays), wanted(name, *arrays))


@pytest.mark.parametrize("name", NAMES)
@pytest.mark.parametrize("reduction", ["mean", "none"])
def test_labels_masks_and_values_per_pair(name, reduction):
    a, b = pair(name, 21)
    labels, live = np.arange(21) % 5, np.arange(len(b)) % 4 != 1
    weights = np.linspace(-1, 2, 21) if reduction == "none" else 1.0
    options = {"labels": labels, "where": live[:21], "temperature": 0.2, "reduction": reduction}
    options |= {"key_where": live[21:]} if name == "info_nce" else {}

    def formula(a, b):
        values = definition(name, a[live[:21]], b[live], 0.2, labels=labels[live[:21]])
        return values @ weights[live[:21]] if reduction == "none" else values.mean()

    spoilt = (np.where(live[: len(x), None], x, np.nan) for x in (a, b))
    loss = jax.value_and_grad(
        lambda *x: (getattr(losses, name)(*x, **options) * weights).sum(), (0, 1)
    )
    assert_close(loss(*spoilt), in_float64(formula, a, b))


@pytest.mark.parametrize("name", ["info_nce", "clip"])
def test_a_pair_without_negatives_costs_nothing(name):
    value, gradients = value_and_grads(name, pair("clip", 9), labels=(), where=np.arange(9) < 1)
    assert value == 0 and not np.any(gradients)


@pytest.mark.parametrize(("name", "devices"), list(zip(NAMES, [8, 4, 2], strict=True)))
@pytest.mark.parametrize("mapping", ["pmap", "shard_map"])
def test_the_documented_gradient_is_that_of_one_device(name, devices, mapping):
    a, b = pair(name, 24)
    weights, rows = np.random.default_rng(1).normal(size=(6, 5)).astype(np.float32), jax.P("batch")

    def step(weights, a, b, further):
        def loss(w):
            keys = jnp.concatenate([b, further]) @ w
            return getattr(losses, name)(a @ w, keys, temperature=0.1, axis_name="batch")

        value, gradient = jax.value_and_grad(loss)(weights)
        return value, [jax.lax.pmean(gradient, "batch")]

    parts = a, b[:24], b[24:]
    if mapping == "pmap":
        split = (x.reshape(devices, len(x) // devices, 6) for x in parts)
        got = jax.pmap(step, "batch", in_axes=(None, 0, 0, 0), out_axes=None)(weights, *split)
    else:
        mesh = jax.sharding.Mesh(jax.devices()[:devices], ("batch",))
        specs = {"in_specs": (jax.P(), rows, rows, rows), "out_specs": jax.P()}
        got = jax.jit(jax.shard_map(step, mesh=mesh, **specs))(weights, *parts)
    assert_close(got, in_float64(lambda w: definition(name, a @ w, b @ w, 0.1).mean(), weights))


@pytest.mark.parametrize("name", ["info_nce", "clip"])
@pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit])
def test_arrays_on_a_mesh_under_plain_jit(name, kind):
    mesh = jax.make_mesh((2,), ("batch",), (kind,), devices=jax.devices()[:2])
    is_auto = kind == AxisType.Auto
    arrays = pair(name, 21, further=5) if is_auto else pair(name, 22, further=4)
    placed = jax.device_put(arrays, NamedSharding(mesh, jax.P() if is_auto else jax.P("batch")))
    with jax.set_mesh(mesh):
        got = value_and_grads(name, placed, temperature=0.1)
    assert_close(got, wanted(name, *arrays, temperature=0.1))


@pytest.mark.parametrize("name", NAMES)
def test_a_pod_of_256_chips_holds_no_batch_by_batch_array(name):
    mesh, rows = jax.sharding.AbstractMesh((256,), ("batch",)), jax.P("batch")
    tower = jax.ShapeDtypeStruct((32768, 512), jnp.bfloat16, sharding=NamedSharding(mesh, rows))
    loss = functools.partial(getattr(losses, name), axis_name="batch")
    mapped = jax.shard_map(loss, mesh=mesh, in_specs=rows, out_specs=jax.P())
    exported = jax.export.export(jax.jit(jax.grad(mapped, (0, 1))), platforms=["tpu"])(tower, tower)
    module = exported.mlir_module()
    assert "collective_permute" in module and "all_gather" not in module
    assert "x128xf32" in module and "x32768x" not in module


@pytest.mark.slow
@pytest.mark.parametrize("backend", INTERPRETERS)
@pytest.mark.parametrize(
    ("name", "n", "dtype", "temperature"),
    [
        ("info_nce", 37, "bfloat16", 0.1),
        ("info_nce", 37, "float32", 0.01),
        ("clip", 150, "float32", 0.01),
        ("siglip", 37, "float32", 0.1),
    ],
)
def test_the_fused_kernels(backend, name, n, dtype, temperature):
    arrays = pair(name, n, dtype, further=130)
    got = value_and_grads(name, arrays, temperature=temperature, backend=backend)
    assert_close(got, wanted(name, *arrays, temperature=temperature), dtype)


@pytest.mark.slow
@pytest.mark.parametrize(("platform", "marker"), PLATFORMS)
@pytest.mark.parametrize("name", NAMES)
def test_the_fused_kernels_lower_in_a_ring(platform, marker, name):
    mesh, rows = jax.sharding.AbstractMesh((16,), ("batch",)), jax.P("batch")
    tower = jax.ShapeDtypeStruct((3200, 128), jnp.bfloat16, sharding=NamedSharding(mesh, rows))
    options = {"axis_name": "batch", "backend": "pallas", "temperature": 0.01}
    loss = functools.partial(getattr(losses, name), **options)
    mapped = jax.shard_map(loss, mesh=mesh, in_specs=rows, out_specs=jax.P())
    export = jax.export.export(jax.jit(jax.grad(mapped, (0, 1))), platforms=[platform])
    assert marker in export(tower, tower).mlir_module()


def test_keys_under_stop_gradient_cost_no_product():
    def products(moves):
        def loss(a, b):
            return losses.info_nce(a, b if moves else jax.lax.stop_gradient(b))

        compiled = jax.jit(jax.grad(loss, (0, 1))).lower(*pair("info_nce", 24)).compile()
        return compiled.as_text().count(" dot(")

    assert (products(False), products(True)) == (2, 3)


@pytest.mark.parametrize(
    ("call", "cause"),
    [
        (lambda a: losses.clip(a, a[1:]), "must both be"),
        (lambda a: losses.info_nce(a, a[1:]), "n or more"),
        (lambda a: losses.info_nce(a[1:], a, key_where=np.ones(4, bool)), r"key_where.*\(1,\)"),
        (lambda a: losses.siglip(a, a, bias=np.nan), "finite scalar"),
        (lambda a: losses.clip(a, a, temperature=0), "positive"),
    ],
)
def test_wrong_arguments_are_named(call, cause):
    with pytest.raises(ValueError, match=cause):
        call(np.eye(4))


def test_each_view_is_a_row_with_its_images_label():
    z, labels = np.random.default_rng(0).normal(size=(7, 3, 6)).astype("f4"), np.arange(7) % 3
    value, (gradient,) = value_and_grads("supcon", (z,), (labels,), where=np.arange(7) < 6)
    flat = expected("supcon", (z[:6].reshape(18, 6),), (labels[:6].repeat(3),))
    assert_close((value, [gradient[:6].reshape(18, 6)]), flat)
