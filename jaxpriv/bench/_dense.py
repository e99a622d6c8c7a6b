"""The baseline: each loss on whole n × n matrices, written as fast as plain JAX allows.

The products are as precise as those of the tiled losses. Inputs are assumed to be benign: every
anchor has a positive and a negative, and no row is zero.
"""

import jax
import jax.numpy as jnp
from jax import Array

from jaxpriv.losses._kernels.tile import contract

TEMPERATURE = 0.1


def _unit(z: Array) -> Array:
    wide = z.astype(jnp.promote_types(z.dtype, jnp.float32))
    return (wide * jax.lax.rsqrt(jnp.sum(wide**2, axis=1, keepdims=True))).astype(z.dtype)


def _similarities(z: Array) -> Array:
    return contract(unit := _unit(z), unit, (1, 1)) / TEMPERATURE


def _logsumexp(values: Array, keep: Array) -> Array:
    return jax.nn.logsumexp(jnp.where(keep, values, -jnp.inf), axis=1)


def _roles(labels: Array, private: Array | None) -> tuple[Array, Array]:
    same = labels[:, None] == labels
    negative = ~same if private is None else ~same & (private[:, None] == private)
    return same & ~jnp.eye(len(labels), dtype=bool), negative


def _mean_over(values: Array, keep: Array) -> Array:
    return jnp.where(keep, values, 0).sum(axis=1) / keep.sum(axis=1)


def nt_xent(view_a: Array, view_b: Array) -> Array:
    s = _similarities(jnp.concatenate([view_a, view_b]))
    rows = jnp.arange(len(s))
    twins = rows[:, None] == jnp.roll(rows, len(view_a))
    return jnp.mean(_logsumexp(s, rows[:, None] != rows) - jnp.where(twins, s, 0).sum(axis=1))


def supcon(z: Array, labels: Array) -> Array:
    s, (positive, _) = _similarities(z), _roles(labels, None)
    return jnp.mean(_logsumexp(s, ~jnp.eye(len(z), dtype=bool)) - _mean_over(s, positive))


def private_supcon(z: Array, labels: Array, private: Array) -> Array:
    s, (positive, negative) = _similarities(z), _roles(labels, private)
    return jnp.mean(_logsumexp(s, negative) - _mean_over(s, positive))


def private_unicon(z: Array, labels: Array, private: Array | None = None) -> Array:
    s, (positive, negative) = _similarities(z), _roles(labels, private)
    return jnp.mean(jax.nn.softplus(_logsumexp(s, negative) + _logsumexp(-s, positive)))


unicon = private_unicon


def _across(a: Array, b: Array, temperature: float) -> tuple[Array, Array]:
    """All the similarities, and the positives'."""
    a, b = _unit(a), _unit(b)
    positives = jnp.sum(a * b[: len(a)], axis=1, dtype=jnp.promote_types(a.dtype, jnp.float32))
    return contract(a, b, (1, 1)) / temperature, positives / temperature


def info_nce(queries: Array, keys: Array) -> Array:
    s, positives = _across(queries, keys, TEMPERATURE)
    return jnp.mean(jax.nn.logsumexp(s, axis=1) - positives)


def clip(a: Array, b: Array) -> Array:
    s, positives = _across(a, b, 0.07)
    return jnp.mean((jax.nn.logsumexp(s, axis=0) + jax.nn.logsumexp(s, axis=1)) / 2 - positives)


def siglip(a: Array, b: Array) -> Array:
    s, positives = _across(a, b, TEMPERATURE)
    return jnp.mean(jax.nn.softplus(s - 10).sum(axis=1) - (positives - 10))


def _squared_distances(rows: Array) -> tuple[Array, Array]:
    """Also returns the sum of the column variances."""
    rows = rows.reshape(len(rows), -1)
    wide = rows.astype(jnp.promote_types(rows.dtype, jnp.float32))
    dtype = rows.dtype if jnp.issubdtype(rows.dtype, jnp.floating) else wide.dtype
    centred = (wide - wide.mean(axis=0)).astype(dtype)
    norms = jnp.sum(centred.astype(wide.dtype) ** 2, axis=1)
    return norms[:, None] + norms - 2 * contract(centred, centred, (1, 1)), norms.mean()


def _double_centred(matrix: Array) -> Array:
    means = matrix.mean(axis=1)
    return matrix - means[:, None] - means + means.mean()


def squared_distance_correlation(x: Array, y: Array) -> Array:
    diagonal = jnp.eye(len(x), dtype=bool)
    a, b = (
        _double_centred(jnp.where(diagonal, 0, jnp.sqrt(jnp.maximum(squares, 1e-12))))
        for squares, _ in map(_squared_distances, (x, y))
    )
    return jnp.mean(a * b) / jnp.sqrt(jnp.mean(a * a) * jnp.mean(b * b))


def hsic(x: Array, y: Array) -> Array:
    a, b = (
        jnp.exp(squares * (-0.5 / variance))
        for squares, variance in map(_squared_distances, (x, y))
    )
    return jnp.mean(_double_centred(a) * b)
