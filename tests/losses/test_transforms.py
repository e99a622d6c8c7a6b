"""The losses inside JAX's transformations, and on several devices."""

import functools
import subprocess
import sys

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.sharding import AxisType, NamedSharding

from jaxpriv import losses
from tests.losses.cases import LOSSES, assert_close, expected, inputs
from tests.losses.definitions import definition, in_float64

ONE_PER_KERNEL = ["private_unicon", "hsic"]


def loss_of(name, **options):
    return lambda floats, labels: getattr(losses, name)(*floats, *labels, **options)


def split(arrays, devices):
    return jax.tree.map(lambda a: a.reshape(devices, -1, *a.shape[1:]), arrays)


def mesh_of(shape, kind=AxisType.Auto):
    names = ("batch", "model")[: len(shape)]
    return jax.make_mesh(
        shape, names, (kind,) * len(shape), devices=jax.devices()[: np.prod(shape)]
    )


@pytest.mark.parametrize(("name", "devices"), list(zip(LOSSES, [8, 2, 4, 2, 8, 4, 2], strict=True)))
@pytest.mark.parametrize("mapping", ["pmap", "shard_map"])
def test_the_documented_gradient_is_that_of_one_device(name, devices, mapping):
    floats, labels = inputs(name, 24)
    weights = np.random.default_rng(1).normal(size=(6, 5)).astype(np.float32)
    loss = loss_of(name, axis_name="batch")

    def step(weights, floats, labels):
        value, grad = jax.value_and_grad(lambda w: loss([a @ w for a in floats], labels))(weights)
        return value, [jax.lax.pmean(grad, "batch")]

    if mapping == "pmap":
        mapped = jax.pmap(step, "batch", in_axes=(None, 0, 0), out_axes=None)
        got = mapped(weights, *split((floats, labels), devices))
    else:
        rows = jax.P("batch")
        specs = {"in_specs": (jax.P(), rows, rows), "out_specs": jax.P()}
        got = jax.jit(jax.shard_map(step, mesh=mesh_of((devices,)), **specs))(
            weights, floats, labels
        )
    wanted = in_float64(lambda w: definition(name, *[a @ w for a in floats], *labels), weights)
    assert_close(got, wanted)


@pytest.mark.parametrize("check_vma", [True, False])
def test_classes_masks_and_bandwidth_across_devices(check_vma, small_tiles):
    (x, y), _ = inputs("hsic", 80)
    random = np.random.default_rng(0)
    given, where = random.integers(0, 5, 80), np.arange(80) >= 23  # One device has no rows.
    options = {"unbiased": True, "normalized": True}

    def loss(sigma, x, y, given, where):
        return losses.hsic(
            x, y, bandwidth=(sigma, None), given=given, where=where, axis_name="batch", **options
        )

    specs = {"in_specs": (jax.P(), *[jax.P("batch")] * 4), "out_specs": jax.P()}
    mapped = jax.shard_map(loss, mesh=mesh_of((4,)), check_vma=check_vma, **specs)
    got = jax.jit(jax.value_and_grad(mapped, (0, 1, 2)))(2.0, x, y, given, where)

    def wanted(sigma, x, y):
        return definition(
            "hsic", x[23:], y[23:], bandwidth=(sigma, None), given=given[23:], **options
        )

    assert_close(got, in_float64(wanted, 2.0, x, y))


@pytest.mark.parametrize("both_bytes", [False, True])
def test_images_in_classes_across_devices(both_bytes, small_tiles):
    random, given = np.random.default_rng(0), np.arange(48) % 2
    images = (random.integers(0, 6, (48, 300)) + 240 * given[:, None]).astype(np.uint8)
    y = images[:, ::-1] // 2 if both_bytes else images[:, :6] + random.random((48, 6), np.float32)
    options = {"unbiased": True, "normalized": True}

    def loss(x, y, given, where):
        return losses.hsic(x, y, given=given, where=where, axis_name="i", **options)

    got = jax.pmap(loss, "i")(*split((images, y, given, np.arange(48) >= 5), 2))
    wanted = expected("hsic", (images[5:], y[5:]), given=given[5:], **options)[0]
    np.testing.assert_allclose(got, wanted, rtol=1e-4)


def test_per_anchor_values_and_temperature_across_devices():
    (z,), (labels,) = inputs("supcon", 24)
    weights = np.linspace(-1, 2, 24)

    def anchors(z, labels, t):
        return losses.supcon(z, labels, temperature=t, reduction="none", axis_name="batch")

    rows = jax.P("batch")
    mapped = jax.shard_map(
        anchors, mesh=mesh_of((4,)), in_specs=(rows, rows, jax.P()), out_specs=rows
    )
    got = jax.jit(jax.value_and_grad(lambda z, t: mapped(z, labels, t) @ weights, (0, 1)))(z, 0.2)

    def wanted(z, t):
        return definition("supcon", z, labels, temperature=t, reduction="none") @ weights

    assert_close(got, in_float64(wanted, z, 0.2))


@pytest.mark.parametrize("name", ["nt_xent", "squared_distance_correlation"])
@pytest.mark.parametrize(
    ("shape", "kind", "spec"),
    [
        ((2,), AxisType.Auto, jax.P("batch")),
        ((2,), AxisType.Explicit, jax.P("batch")),
        ((2, 2), AxisType.Auto, jax.P("batch", "model")),
        ((2, 4), AxisType.Explicit, jax.P("batch")),  # 18 rows do not divide by 8.
    ],
)
def test_sharded_arrays_under_plain_jit(name, shape, kind, spec):
    floats, _ = inputs(name, 18)
    placed = jax.device_put(floats, NamedSharding(mesh_of(shape, kind), spec))
    compiled = jax.jit(jax.value_and_grad(loss_of(name))).lower(placed, ()).compile()
    assert "collective-permute" in compiled.as_text()  # The devices share the work.
    assert_close(compiled(placed, ()), expected(name, floats))


def test_vmap_over_an_explicit_mesh_axis():
    floats, labels = inputs("supcon", 24)
    halves = jax.device_put(
        split((floats, labels), 2), NamedSharding(mesh_of((2,), AxisType.Explicit), jax.P("batch"))
    )
    wanted = expected("supcon", [floats[0][12:]], [labels[0][12:]])[0]
    got = np.asarray(jax.jit(jax.vmap(loss_of("supcon")))(*halves))
    np.testing.assert_allclose(got[1], wanted, rtol=1e-5)


@pytest.mark.parametrize(("spec", "copies"), [(jax.P("batch"), 1), (jax.P(), 2)])
def test_shard_map_over_one_of_two_axes(spec, copies):
    floats, labels = inputs("supcon", 12)
    specs = {"in_specs": spec, "out_specs": jax.P(), "axis_names": {"batch"}}
    mapped = jax.shard_map(loss_of("supcon", axis_name="batch"), mesh=mesh_of((2, 2)), **specs)

    def wanted(z):
        return definition("supcon", jnp.tile(z, (copies, 1)), np.tile(labels[0], copies))

    assert_close(jax.jit(jax.value_and_grad(mapped))(floats, labels), in_float64(wanted, *floats))


def test_memory_per_device_follows_the_local_batch():
    def temporary_bytes(devices):
        loss = functools.partial(losses.supcon, axis_name="batch")
        mapped = jax.shard_map(
            loss, mesh=mesh_of((devices,)), in_specs=jax.P("batch"), out_specs=jax.P()
        )
        z = jax.ShapeDtypeStruct((8192 * devices, 64), jnp.float32)
        labels = jax.ShapeDtypeStruct(z.shape[:1], jnp.int32)
        compiled = jax.jit(jax.grad(mapped)).lower(z, labels).compile()
        return compiled.memory_analysis().temp_size_in_bytes

    assert temporary_bytes(8) < 1.1 * temporary_bytes(4) < 4 * 8192**2 / 4


@pytest.mark.parametrize("name", ONE_PER_KERNEL)
@pytest.mark.parametrize("loop", [jax.vmap, lambda f: lambda *a: jax.lax.map(lambda a: f(*a), a)])
def test_vmap_and_scan(name, loop):
    floats, labels = inputs(name, 24)
    halves = split((floats, labels), 2)
    value, grads = jax.jit(jax.value_and_grad(lambda *a: loop(loss_of(name))(*a)[1]))(*halves)
    wanted = expected(name, [a[12:] for a in floats], [a[12:] for a in labels])
    assert_close((value, [g[1] for g in grads]), wanted)


@pytest.mark.parametrize("name", ONE_PER_KERNEL)
def test_vmap_with_an_axis_name(name):
    floats, labels = inputs(name, 24)
    mapped = jax.vmap(loss_of(name, axis_name="i"), axis_name="i")
    both = jax.value_and_grad(lambda *a: mapped(*split(a, 3))[2])
    assert_close(jax.jit(both)(floats, labels), expected(name, floats, labels))


@pytest.mark.parametrize("name", ONE_PER_KERNEL)
def test_forward_mode(name):
    floats, labels = inputs(name, 12)
    tangents = inputs(name, 12, seed=1)[0]
    slope = jax.jvp(lambda *floats: loss_of(name)(floats, labels), floats, tangents)[1]
    wanted = sum(map(np.vdot, expected(name, floats, labels)[1], tangents))
    np.testing.assert_allclose(slope, wanted, rtol=1e-4)


@pytest.mark.parametrize("outer", [jax.grad, jax.jacfwd])
@pytest.mark.parametrize(
    "wrap", [lambda f: f, jax.checkpoint, lambda f: lambda z: jax.lax.map(f, z[None])[0]]
)
@pytest.mark.parametrize(
    "loss",
    [
        lambda z: losses.supcon(z, np.arange(8) % 2),
        lambda z: losses.unicon(z, np.arange(8) % 2, reduction="none").sum(),
        lambda z: losses.hsic(z, z[:, :1]),
    ],
)
def test_a_second_derivative_raises(outer, wrap, loss):
    z = inputs("supcon", 8)[0][0]
    with pytest.raises((NotImplementedError, TypeError), match=r"first derivatives|forward-mode"):
        jax.eval_shape(outer(lambda z: jnp.sum(jax.grad(wrap(loss))(z) ** 2)), z)


def test_importing_the_losses_loads_nothing_heavy():
    program = "import sys; from jaxpriv import losses; print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    assert not {"flax", "optax", "pandas", "sklearn", "jax.experimental.pallas"} & set(modules)
