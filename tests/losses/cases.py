"""Inputs for each loss, and the comparison with its definition."""

import jax
import jax.numpy as jnp
import numpy as np

from jaxpriv import losses
from tests.losses.definitions import CONTRASTIVE, DEPENDENCE, definition, in_float64

LOSSES = CONTRASTIVE + DEPENDENCE
GRADIENT_TOLERANCE = {"float64": 1e-10, "float32": 3e-5, "float16": 1e-3, "bfloat16": 8e-3}
INTERPRETERS = ["interpret_tpu", "interpret_gpu"]
PLATFORMS = [("tpu", "tpu_custom_call"), ("cuda", "mosaic_gpu")]


def inputs(name, n, d=6, dtype="float32", seed=0):
    """The arrays that a loss is differentiated in, and its labels."""
    random = np.random.default_rng(seed)
    first, noise = random.normal(size=(2, n, d))
    floats = (first, first + noise) if name in ("nt_xent", *DEPENDENCE) else (first,)
    labels = random.integers(-1, 3, n), random.integers(0, 2, n)
    count = 0 if len(floats) == 2 else 1 + name.startswith("private")
    return tuple(a.astype(jnp.dtype(dtype)) for a in floats), labels[:count]


def value_and_grads(name, floats, labels=(), **options):
    def loss(*floats):
        return getattr(losses, name)(*floats, *labels, **options)

    return jax.jit(jax.value_and_grad(loss, tuple(range(len(floats)))))(*floats)


def expected(name, floats, labels=(), **options):
    options.pop("backend", None)
    return in_float64(lambda *floats: definition(name, *floats, *labels, **options), *floats)


def assert_close(got, wanted, dtype="float32"):
    """Compares two results of `value_and_grads` or `expected`."""
    rtol = 1e-11 if dtype == "float64" else 2e-5
    np.testing.assert_allclose(got[0], wanted[0], rtol=rtol, atol=rtol / 20)
    for mine, theirs in zip(got[1], wanted[1], strict=True):
        error = np.linalg.norm(np.asarray(mine, np.float64) - np.asarray(theirs, np.float64))
        assert error <= GRADIENT_TOLERANCE[dtype] * np.linalg.norm(theirs)


def assert_meets_definition(name, floats, labels=(), **options):
    got = value_and_grads(name, floats, labels, **options)
    assert [g.dtype for g in got[1]] == [a.dtype for a in floats]
    assert_close(got, expected(name, floats, labels, **options), floats[0].dtype.name)
