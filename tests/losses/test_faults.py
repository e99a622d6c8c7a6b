"""Faults that users of other such losses have reported, each with the value in float64."""

import jax
import jax.numpy as jnp
import numpy as np
import pytest

from jaxpriv.losses import hsic, nt_xent, private_supcon, private_unicon, supcon, unicon
from jaxpriv.losses import squared_distance_correlation as dcor

Z = np.float32([[1, 2, 0], [2, 1, 1], [-1, 0, 2], [0, -2, 1], [3, -1, 0], [-2, 1, -1]])
L, P = np.array([0, 0, 1, 1, 0, 1]), np.array([0, 1, 0, 1, 1, 0])
X = np.float32([[0, 1], [1, 3], [2, 2], [4, 7], [5, 4], [7, 9]])
Y = np.float32([[1], [0], [3], [4], [9], [6]])
ODD = np.arange(6) % 2
LOPSIDED = np.float32([[0], [0], [0], [0], [0], [1]])
WIDE_X = np.pad(X, [(0, 0), (0, 6)])  # Takes the route through a matrix product.
SHUFFLE, TIE = [4, 0, 3, 2, 1, 5], [0, 0, 2, 3, 4, 5]

VALUES = {
    "anchor alone": (lambda z: supcon(z, [0, 1, 1, 3, 1, 5], temperature=0.5), Z, 1.837538),
    "zero row": (lambda z: supcon(z, L), Z * (np.arange(6) > 0)[:, None], 3.101435),
    "one label": (lambda z: supcon(z, [0] * 6), Z, 6.093379),
    "cold": (lambda z: nt_xent(z[:3], z[3:], temperature=0.01), Z, 53.7005),
    "cold unicon": (lambda z: unicon(z, ODD, temperature=0.005), Z, 194.638),
    "cold private": (lambda z: private_unicon(z, ODD, P, temperature=0.005), Z, 150.2296),
    "bfloat16": (lambda z: supcon(z, ODD, temperature=0.07), Z.astype(jnp.bfloat16), 11.58492),
    "many pairs": (
        lambda z: unicon(z, np.tile(L, 86), temperature=0.5),
        np.tile(Z, (86, 1)),
        10.10825,
    ),
    "short batch": (lambda z: nt_xent(z[:2], z[2:4], temperature=0.5), Z, 1.866419),
    "one image": (lambda z: nt_xent(z[:1], z[1:2], temperature=0.5), Z, 0),
    "far away": (lambda x: dcor(x, Y), X + 10000, 0.7016022),
    "far away and wide": (lambda x: dcor(x, Y), WIDE_X + 10000, 0.7016022),
    "far away hsic": (lambda x: hsic(x, Y, bandwidth=(3, 3)), WIDE_X + 10000, 0.07111005),
    "negative dcor": (lambda x: dcor(x, Y[SHUFFLE], unbiased=True), X, -0.351645),
    "negative hsic": (
        lambda x: hsic(x, Y[SHUFFLE], bandwidth=(3, 3), unbiased=True),
        X,
        -0.0203936,
    ),
}

ZEROS = {
    "unicon without positives": (lambda z: unicon(z, np.arange(6)), Z),
    "supcon without positives": (lambda z: supcon(z, np.arange(6)), Z),
    "unicon without negatives": (lambda z: unicon(z, [0] * 6), Z),
    "private equals label": (lambda z: private_supcon(z, L, L), Z),
    "constant hsic": (lambda x: hsic(x, Y, bandwidth=(1, 1), normalized=True), X * 0),
    "constant hsic, own bandwidth": (lambda x: hsic(x, Y), WIDE_X * 0 + 0.1),
    "constant dcor": (lambda x: dcor(x, Y), X * 0),
    "no unbiased variance": (lambda x: dcor(x, LOPSIDED, unbiased=True), X),
    "three rows left": (lambda x: dcor(x, Y, unbiased=True, where=np.arange(6) < 3), X),
}

ERRORS = {
    "labels must have shape": lambda: supcon(Z, L[:, None]),
    "private must have shape": lambda: private_supcon(Z, L, P[:, None]),
    "labels must be integers": lambda: supcon(Z, L / 2),
    r"\(3, 3\) and \(2, 3\)": lambda: nt_xent(Z[:3], Z[3:5]),
    r"embeddings must be \(n, d\)": lambda: supcon(Z[:, None, None], L),
    "at least one row": lambda: supcon(Z[:0], L[:0]),
    "real numbers": lambda: dcor(X * 1j, Y),
    "same number of rows": lambda: dcor(X, Y[:5]),
    "where must be boolean": lambda: supcon(Z, L, where=L),
    "temperature must be positive": lambda: supcon(Z, L, temperature=0),
    "reduction must be": lambda: supcon(Z, L, reduction="sum"),
    "backend must be": lambda: supcon(Z, L, backend="triton"),
    "bandwidth of y": lambda: hsic(X, LOPSIDED, bandwidth=(3, 0)),
    "bandwidth must be one value or a pair": lambda: hsic(X, Y, bandwidth=(3, 3, 3)),
    "a number, 'median' or None": lambda: hsic(X, Y, bandwidth="mean"),
    "kernel must be": lambda: hsic(X, Y, kernel="rbf"),
    "y, with the delta kernel, must be integers": lambda: hsic(X, Y, kernel=("linear", "delta")),
    "at least 4 rows": lambda: hsic(X[:3], Y[:3], bandwidth=(3, 3), unbiased=True),
    "at least 4 rows, got 3": lambda: dcor(X[:3], Y[:3], unbiased=True),
}


@pytest.mark.parametrize("fault", VALUES)
def test_value_with_a_finite_gradient(fault):
    loss, rows, wanted = VALUES[fault]
    value, gradient = jax.jit(jax.value_and_grad(loss))(rows)
    np.testing.assert_allclose(value, wanted, rtol=1e-5, atol=1e-6)
    assert np.isfinite(gradient).all()


@pytest.mark.parametrize("fault", ZEROS)
def test_exactly_zero(fault):
    loss, rows = ZEROS[fault]
    value, gradient = jax.jit(jax.value_and_grad(loss))(rows)
    assert value == 0
    assert not np.any(gradient)


@pytest.mark.parametrize("message", ERRORS)
def test_bad_input_is_named(message):
    with pytest.raises(ValueError, match=message):
        ERRORS[message]()


@pytest.mark.parametrize("x", [X, WIDE_X])
def test_equal_rows_get_the_zero_subgradient(x):
    value, gradient = jax.value_and_grad(dcor)(x[TIE], Y)
    np.testing.assert_allclose([value, np.linalg.norm(gradient)], [0.7608936, 0.067521], rtol=2e-5)


def test_default_bandwidth_of_a_lopsided_label():
    assert 0 < hsic(X, LOPSIDED) < 1


def test_25200_rows_need_no_square_matrix():
    x, y = np.tile(X, (4200, 1)), np.tile(Y, (4200, 1))
    compiled = jax.jit(dcor).lower(x, y).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < 50e6
    np.testing.assert_allclose(compiled(x, y), 0.7016022, rtol=1e-5)


def test_gradient_over_two_devices_is_whole():
    loss = jax.pmap(lambda z, labels: supcon(z, labels, temperature=0.5, axis_name="i"), "i")
    value, gradient = jax.value_and_grad(lambda z: loss(z, L.reshape(2, 3))[0])(Z.reshape(2, 3, 3))
    np.testing.assert_allclose(value, 1.316639, rtol=1e-5)
    np.testing.assert_allclose(np.linalg.norm(gradient), 0.396, atol=5e-4)


def test_twins_are_found_on_later_devices():
    loss = jax.pmap(lambda a, b: nt_xent(a, b, temperature=0.5, axis_name="i"), "i")
    np.testing.assert_allclose(loss(Z[:4].reshape(2, 2, 3), Z[2:].reshape(2, 2, 3)), 3.057257, 1e-5)


def test_traced_values_that_are_not_positive_give_nan():
    assert np.isnan(jax.jit(lambda t: supcon(Z, np.arange(6), temperature=t))(-1.0))
    assert np.isnan(jax.jit(lambda sigma: hsic(X, Y, bandwidth=(sigma, None)))(-1.0))
