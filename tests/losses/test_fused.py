"""The GPU and TPU kernels, in Pallas's interpreters, where a race raises, and lowered."""

import functools
import re

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxpriv import losses
from tests.losses.cases import (
    INTERPRETERS,
    LOSSES,
    PLATFORMS,
    assert_close,
    assert_meets_definition,
    expected,
    inputs,
)

pytestmark = pytest.mark.slow


@pytest.mark.parametrize("backend", INTERPRETERS)
@pytest.mark.parametrize(
    ("name", "n", "dtype", "options"),
    [
        ("nt_xent", 128, "bfloat16", {}),
        ("supcon", 150, "float32", {}),
        ("unicon", 37, "float16", {}),
        ("private_supcon", 37, "bfloat16", {}),
        ("private_unicon", 37, "float32", {"temperature": 0.01}),
        ("squared_distance_correlation", 150, "bfloat16", {"unbiased": True}),
        ("hsic", 37, "float32", {"given": np.arange(37) % 2, "normalized": True}),
    ],
)
def test_kernel_meets_the_definition(backend, name, n, dtype, options):
    assert_meets_definition(name, *inputs(name, n, dtype=dtype), backend=backend, **options)


@pytest.mark.parametrize(("name", "n"), [("supcon", 200), ("hsic", 70)])  # Two stages, and one.
def test_gpu_pipeline_reuses_its_buffers(name, n, monkeypatch):
    monkeypatch.setattr(
        "jaxpriv.losses._kernels.gpu.MULTIPROCESSORS", 1
    )  # One block takes all columns.
    assert_meets_definition(name, *inputs(name, n, d=128), backend="interpret_gpu")


@pytest.mark.parametrize("backend", INTERPRETERS)
@pytest.mark.parametrize(("name", "width"), [("unicon", 6), ("squared_distance_correlation", 2)])
def test_kernel_under_pmap(backend, name, width):
    floats, labels = inputs(name, 42, d=width)

    def loss(floats, labels):
        return getattr(losses, name)(*floats, *labels, axis_name="i", backend=backend)

    halves = jax.tree.map(lambda a: a.reshape(2, 21, *a.shape[1:]), (floats, labels))
    values, grads = jax.pmap(jax.value_and_grad(loss), "i")(*halves)
    got = values[1], [g.reshape(42, -1) / 2 for g in grads]  # Both devices pull on the one loss.
    assert_close(got, expected(name, floats, labels))


@pytest.mark.parametrize(("platform", "marker"), PLATFORMS)
@pytest.mark.parametrize("name", ["supcon", "private_unicon", *LOSSES[-2:]])
def test_kernel_lowers_for_its_platform_on_a_mesh(platform, marker, name):
    mesh, rows = jax.sharding.AbstractMesh((16,), ("batch",)), jax.P("batch")
    shapes = jax.tree.map(
        lambda a: jax.ShapeDtypeStruct(
            (16 * 200, *a.shape[1:]), jnp.asarray(a).dtype, sharding=jax.NamedSharding(mesh, rows)
        ),
        inputs(name, 1, d=128, dtype="bfloat16"),
    )

    def loss(floats, labels):
        return getattr(losses, name)(*floats, *labels, axis_name="batch", backend="pallas")

    mapped = jax.shard_map(loss, mesh=mesh, in_specs=rows, out_specs=jax.P())
    exported = jax.export.export(jax.jit(jax.grad(mapped)), platforms=[platform])(*shapes)
    assert marker in exported.mlir_module()


def test_the_widest_tpu_blocks_leave_room_in_vmem():
    def loss(x, y, given):
        options = {"bandwidth": (1, None), "normalized": True, "where": given > 0}
        return losses.hsic(x, y, given=given, backend="pallas", **options)

    x = jax.ShapeDtypeStruct((4096, 256), jnp.float32)
    traced = jax.make_jaxpr(jax.grad(loss, (0, 1)))(x, x, jax.ShapeDtypeStruct((4096,), jnp.int32))
    kernels = re.findall(r"grid_mapping=GridMapping.*", str(traced))
    assert kernels
    for kernel in kernels:  # The blocks that Pallas was really given, twice each and padded.
        blocks = np.array(re.findall(r"block_size=(\d+)\), Blocked\(block_size=(\d+)", kernel), int)
        padded = -(-blocks // [8, 128]) * [8, 128]
        assert 2**20 < 2 * 4 * padded.prod(axis=1).sum() < 12 * 2**20


def test_a_kernel_that_cannot_run_says_so():
    (z,), (labels,) = inputs("supcon", 8)
    with pytest.raises(ValueError, match="cpu: it runs on Hopper GPUs and on TPUs only"):
        losses.supcon(z, labels, backend="pallas")
    wide = jax.jit(lambda z: losses.supcon(jnp.tile(z, 50), labels, backend="pallas"))
    with pytest.raises(ValueError, match="tpu: it takes rows of at most 256"):
        jax.export.export(wide, platforms=["tpu"])(z)


@pytest.mark.parametrize(
    ("card", "n", "version", "fused"),
    [
        ("cpu", 8192, jax.__version_info__, True),
        ("cpu", 1024, jax.__version_info__, False),
        ("NVIDIA H100", 8192, jax.__version_info__, False),
        ("cpu", 8192, (0, 1, 0), False),  # D12
    ],
)
def test_auto_takes_the_kernel_only_where_it_was_measured(card, n, version, fused, monkeypatch):
    monkeypatch.setattr("jaxpriv.losses._kernels.backends.MEASURED_JAX", version[:3])
    monkeypatch.setattr("jaxpriv.losses._kernels.backends.MEASURED_CARD", card)
    jax.clear_caches()
    shapes = jax.ShapeDtypeStruct((n, 128), jnp.bfloat16), jax.ShapeDtypeStruct((n,), jnp.int32)
    export = functools.partial(jax.export.export, jax.jit(jax.grad(losses.supcon)))
    assert ("mosaic_gpu" in export(platforms=["cuda"])(*shapes).mlir_module()) == fused
    assert "mosaic_gpu" not in export(platforms=["cpu"])(*shapes).mlir_module()
    jax.clear_caches()


def test_the_default_exports_for_every_platform_at_once():
    floats, labels = inputs("supcon", 8)
    exported = jax.export.export(jax.jit(losses.supcon), platforms=["cpu", "cuda", "tpu"])
    got = exported(*floats, *labels).call(*floats, *labels)
    np.testing.assert_allclose(got, expected("supcon", floats, labels)[0], rtol=1e-5)
