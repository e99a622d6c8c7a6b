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


def _centred(matrix, unbiased):
    n = len(matrix)
    if not unbiased:
        return matrix - matrix.mean(0) - matrix.mean(1)[:, None] + matrix.mean()
    others = ~np.eye(n, dtype=bool)
    sums = (matrix * others).sum(1) / (n - 2)
    return (matrix - sums - sums[:, None] + sums.sum() / (n - 1)) * others


def _covariance(k, m, unbiased):
    return jnp.sum(_centred(k, unbiased) * _centred(m, unbiased)) / len(k) / (len(k) - 3 * unbiased)


def _matrix(rows, kernel, sigma):
    rows = rows.reshape(len(rows), -1).astype(rows.dtype if rows.dtype.kind == "f" else float)
    squares = jnp.sum((rows[:, None] - rows) ** 2, axis=-1)
    if kernel != "gaussian":
        return {"distance": _root(squares), "linear": rows @ rows.T, "delta": 1.0 * (squares == 0)}[
            kernel
        ]
    if isinstance(sigma, str):
        sigma = jax.lax.stop_gradient(jnp.median(_root(squares)[np.triu_indices(len(rows), 1)]))
    # Centring takes the 1 off anyway, and it would round a wide kernel's values away.
    return jnp.expm1(-squares / (2 * (rows.var(axis=0).sum() if sigma is None else sigma**2)))


def dependence(
    name, x, y, *, kernel="gaussian", bandwidth=None, unbiased=False, normalized=False, given=None
):
    settings = (kernel if name == "hsic" else "distance", bandwidth)
    pairs = (each if isinstance(each, tuple) else (each, each) for each in settings)
    matrices = list(map(_matrix, (x, y), *pairs))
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
