"""What must not change a loss. The shapes stay fixed, so each loss compiles once."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from jaxpriv import losses
from tests.losses.cases import LOSSES, assert_close, inputs
from tests.losses.definitions import CONTRASTIVE, DEPENDENCE

pytestmark = pytest.mark.usefixtures("small_tiles")
quick = settings(max_examples=10, deadline=None, derandomize=True, database=None)
seeds = st.integers(0, 2**32 - 1)
N = 22


@functools.cache
def compiled(name):
    def loss(floats, labels, where):
        return getattr(losses, name)(*floats, *labels, where=where)

    return jax.jit(jax.value_and_grad(loss))


def evaluate(name, floats, labels, where=None):
    where = np.ones(N, bool) if where is None else where
    return jax.device_get(compiled(name)(tuple(floats), tuple(labels), where))


@pytest.mark.parametrize("name", LOSSES)
@quick
@given(seed=seeds)
def test_permuting_rows_permutes_the_gradient(name, seed):
    floats, labels = inputs(name, N, seed=seed)
    order = np.random.default_rng(seed).permutation(N)
    value, grads = evaluate(name, floats, labels)
    permuted = evaluate(name, [a[order] for a in floats], [a[order] for a in labels])
    assert_close(permuted, (value, [g[order] for g in grads]))


@pytest.mark.parametrize("name", LOSSES)
@quick
@given(seed=seeds)
def test_masked_rows_do_not_exist(name, seed):
    floats, labels = inputs(name, N, seed=seed)
    where = np.random.default_rng(seed).permutation(N) < 11
    poisoned = [np.where(where[:, None], a, np.nan) for a in floats]
    value, grads = evaluate(name, poisoned, labels, where)
    alone = compiled(name)(tuple(a[where] for a in floats), tuple(a[where] for a in labels), None)
    assert_close((value, [g[where] for g in grads]), alone)
    assert not any(g[~where].any() for g in grads)


@pytest.mark.parametrize("name", LOSSES)
def test_a_batch_with_no_rows_left_gives_zero(name):
    value, grads = evaluate(name, *inputs(name, N), np.zeros(N, bool))
    assert value == 0
    assert not np.any(grads)


@pytest.mark.parametrize("name", LOSSES)
def test_nan_in_a_live_row_shows(name):
    floats, labels = inputs(name, N)
    floats[-1][5, 2] = np.nan
    assert np.isnan(evaluate(name, floats, labels)[0])


@pytest.mark.parametrize("name", LOSSES)
@quick
@given(seed=seeds, exponent=st.integers(-25, 25))
def test_scale_changes_nothing(name, seed, exponent):
    floats, labels = inputs(name, N, seed=seed)
    value, grads = evaluate(name, [a * np.float32(10.0**exponent) for a in floats], labels)
    rescaled = [g.astype(float) * 10.0**exponent for g in grads]
    assert_close((value, rescaled), evaluate(name, floats, labels))


@pytest.mark.parametrize("name", DEPENDENCE)
@pytest.mark.parametrize(("dtype", "offset"), [("float32", 2**20), ("bfloat16", 192)])
@quick
@given(seed=seeds)
def test_shift_changes_nothing(name, dtype, offset, seed):
    floats = [np.round(4 * a) for a in inputs(name, N, seed=seed)[0]]  # Exact when shifted.
    near, far = ([(a + by).astype(jnp.dtype(dtype)) for a in floats] for by in (0, offset))
    assert_close(evaluate(name, far, ()), evaluate(name, near, ()), dtype)


@pytest.mark.parametrize("name", DEPENDENCE)
@quick
@given(seed=seeds)
def test_repeating_every_row_changes_nothing(name, seed):
    floats, _ = inputs(name, N // 2, seed=seed)
    value, grads = evaluate(name, [np.tile(a, (2, 1)) for a in floats], ())
    folded = [g[: N // 2] + g[N // 2 :] for g in grads]
    assert_close((value, folded), compiled(name)(floats, (), None))


@pytest.mark.parametrize("name", LOSSES)
@quick
@given(seed=seeds)
def test_a_narrow_dtype_gives_the_value_of_its_rounded_rows(name, seed):
    floats, labels = inputs(name, N, dtype="bfloat16", seed=seed)
    widened = evaluate(name, [a.astype(np.float32) for a in floats], labels)
    assert_close(evaluate(name, floats, labels), widened, "bfloat16")


@pytest.mark.parametrize("name", CONTRASTIVE[1:])
def test_labels_are_any_integers(name):
    floats, labels = inputs(name, N)
    huge = [column.astype(np.int64) << 32 for column in labels]  # All equal in 32 bits.
    wanted = evaluate(name, floats, labels)[0]
    np.testing.assert_allclose(getattr(losses, name)(*floats, *huge), wanted, rtol=1e-6)
