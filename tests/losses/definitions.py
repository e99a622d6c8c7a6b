"""The losses as their formulas state them, on n × n matrices. Shares no code with the library."""

import jax
import jax.numpy as jnp
import numpy as np

CONTRASTIVE = ["nt_xent", "supcon", "unicon", "private_supcon", "private_unicon"]
DEPENDENCE = ["squared_distance_correlation", "hsic"]


def _logsumexp(values, keep):
    return jax.nn.logsumexp(jnp.where(keep, values, -1e300), axis=1)


def _root(squares):
    """The square root, with the subgradient 0 at 0."""
    return jnp.where(squares > 0, jnp.sqrt(jnp.where(squares > 0, squares, 1)), 0)


def contrastive(name, z, labels, private=None, *, temperature=0.1, reduction="mean"):
    if name == "nt_xent":
        name, z, labels = "supcon", jnp.concatenate([z, labels]), np.tile(np.arange(len(z)), 2)
    labels = np.asarray(labels)
    norms = _root(jnp.sum(z**2, axis=1, keepdims=True))
    unit = jnp.where(norms > 0, z / jnp.where(norms > 0, norms, 1), 0)
    s = unit @ unit.T / temperature
    others = ~np.eye(len(z), dtype=bool)
    positive = (labels[:, None] == labels) & others
    negative = others if name == "supcon" else labels[:, None] != labels
    if private is not None:
        negative &= np.asarray(private)[:, None] == np.asarray(private)
    if name.endswith("supcon"):
        values = _logsumexp(s, negative) - (s * positive).sum(1) / np.maximum(positive.sum(1), 1)
    else:
        values = jnp.logaddexp(0, _logsumexp(s, negative) + _logsumexp(-s, positive))
    counts = positive.any(1) & negative.any(1)
    values = jnp.where(counts, values, 0)
    return values if reduction == "none" else values.sum() / max(counts.sum(), 1)


def _covariance(k, m, unbiased):
    n = len(k)
    if not unbiased:
        h = np.eye(n) - 1 / n
        return jnp.sum((h @ k @ h) * (h @ m @ h)) / n**2
    k, m = k * (1 - np.eye(n)), m * (1 - np.eye(n))
    terms = jnp.trace(k @ m) + k.sum() * m.sum() / (n - 1) / (n - 2) - 2 * (k @ m).sum() / (n - 2)
    return terms / n / (n - 3)


def dependence(name, x, y, *, bandwidth=None, unbiased=False, normalized=False, given=None):
    matrices = []
    for rows, sigma in zip((x, y), bandwidth or (None, None), strict=True):
        rows = rows.reshape(len(rows), -1).astype(jnp.float64)
        squares = jnp.sum((rows[:, None] - rows) ** 2, axis=-1)
        variance = rows.var(axis=0).sum() if sigma is None else sigma**2
        matrices.append(jnp.exp(-squares / (2 * variance)) if name == "hsic" else _root(squares))
    given = np.zeros(len(x)) if given is None else np.asarray(given)
    total, rows_counted = 0.0, 0
    for label in np.unique(given):
        members = np.flatnonzero(given == label)
        if len(members) < (4 if unbiased else 1):
            continue
        rows_counted += len(members)
        if len(members) > 1:
            k, m = (matrix[members][:, members] for matrix in matrices)
            value = _covariance(k, m, unbiased)
            if normalized or name != "hsic":
                value /= jnp.sqrt(_covariance(k, k, unbiased) * _covariance(m, m, unbiased))
            total += len(members) * value
    return total / max(rows_counted, 1)


def definition(name, *arguments, **options):
    return (dependence if name in DEPENDENCE else contrastive)(name, *arguments, **options)


def in_float64(function, *arrays):
    """The value of `function` and its gradient in each array, as NumPy float64."""
    with jax.enable_x64():
        arrays = [np.asarray(array).astype(np.float64) for array in arrays]
        both = jax.jit(jax.value_and_grad(function, argnums=tuple(range(len(arrays)))))
        return jax.device_get(both(*arrays))
