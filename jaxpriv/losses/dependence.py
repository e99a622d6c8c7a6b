"""Distance correlation and HSIC: how much two batches of samples depend on each other."""

import functools
from collections.abc import Sequence
from typing import Any, Literal, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxpriv.losses import _checks as checks
from jaxpriv.losses import _sharded as sharded
from jaxpriv.losses._kernels import ring
from jaxpriv.losses._kernels.backends import Backend, Placement
from jaxpriv.losses._kernels.dependence import dependence_share
from jaxpriv.losses._kernels.distances import Distances
from jaxpriv.losses._kernels.estimators import FEWEST_UNBIASED_ROWS, Dependence, Input
from jaxpriv.losses._kernels.gradients import sum_of_shares
from jaxpriv.losses._kernels.tile import Tree, power_of_two_near

Kernel = Literal["gaussian", "linear", "delta"]
Bandwidth = ArrayLike | Literal["median"] | None


def squared_distance_correlation(
    x: ArrayLike,
    y: ArrayLike,
    *,
    unbiased: bool = False,
    given: ArrayLike | None = None,
    where: ArrayLike | None = None,
    axis_name: ring.AxisName = None,
    backend: Backend = "auto",
) -> Array:
    """The squared distance correlation (Székely, Rizzo and Bakirov, 2007). 0.0 for a constant.

    Args:
        x: One sample per row, with any further axes and of any real dtype. Pass images as uint8.
        y: The same samples' other variable.
        unbiased: Use U-centring (Székely and Rizzo, 2014). It needs four rows and may be negative,
            but stays near 0 for independent wide inputs, where the biased value nears 1.
        given: `(n,)` integer classes. The result is then the size-weighted mean of the values
            within each class that has enough rows.
        where: `(n,)` mask. Masked rows do not exist.
        axis_name: Mapped axis that splits the batch, if any.
        backend: Kernel for the pairs. It changes cost, not meaning.

    Examples:
        >>> x = jnp.arange(6.0)
        >>> round(float(squared_distance_correlation(x, 1 - 3 * x)), 4)
        1.0
    """
    placement = checks.placement(backend, axis_name)
    batch = _checked(_samples("x", x), _samples("y", y), given, where, unbiased, axis_name)
    kernels = (("distance", "variance"),) * 2
    return _loss(batch, {"x": None, "y": None}, kernels, bool(unbiased), True, placement)


def hsic(
    x: ArrayLike,
    y: ArrayLike,
    *,
    kernel: Kernel | Sequence[Kernel] = "gaussian",
    bandwidth: Bandwidth | Sequence[Bandwidth] = None,
    unbiased: bool = False,
    normalized: bool = False,
    given: ArrayLike | None = None,
    where: ArrayLike | None = None,
    axis_name: ring.AxisName = None,
    backend: Backend = "auto",
) -> Array:
    """The Hilbert-Schmidt independence criterion (Gretton et al., 2005).

    Args:
        x: One sample per row, with any further axes and of any real dtype. Pass images as uint8.
        y: The same samples' other variable.
        kernel: One name, or one for each input. `"gaussian"` is `exp(−‖a − b‖² / (2σ²))`,
            `"linear"` is `a · b`, and `"delta"` is 1 where integer labels are equal.
        bandwidth: A Gaussian kernel's σ, or one for each input. It may be traced and
            differentiated. None makes σ² the sum of that input's column variances over the whole
            batch, gradient included, so that rescaling the input changes nothing. `"median"` is
            the median distance between at most 1,024 of its rows, without gradient.
        unbiased: The estimator of Song et al. (2012), which needs four rows and may be negative,
            in place of `tr(KHLH) / n²`.
        normalized: Divide by `sqrt(hsic(x, x) · hsic(y, y))`.
        given: `(n,)` integer classes. The result is then the size-weighted mean of the values
            within each class that has enough rows.
        where: `(n,)` mask. Masked rows do not exist.
        axis_name: Mapped axis that splits the batch, if any.
        backend: Kernel for the pairs. It changes cost, not meaning.

    Examples:
        >>> x = jnp.arange(6.0)
        >>> round(float(hsic(x, 1 - 3 * x, normalized=True)), 4)
        1.0
        >>> round(float(hsic(x, x > 2, kernel=("linear", "delta"))), 4)
        1.125
    """
    placement = checks.placement(backend, axis_name)
    samples, sigmas, kernels = [], {}, []
    settings = _for_both("kernel", kernel), _for_both("bandwidth", bandwidth)
    for name, values, kind, sigma in zip("xy", (x, y), *settings, strict=True):
        if kind not in get_args(Kernel):
            raise ValueError(f"kernel must be 'gaussian', 'linear' or 'delta', got {kind!r}")
        if isinstance(sigma, str) and sigma != "median":
            raise ValueError(
                f"bandwidth of {name} must be a number, 'median' or None, got {sigma!r}"
            )
        source = "variance" if sigma is None else "median" if isinstance(sigma, str) else "given"
        sigma = checks.positive_scalar(f"bandwidth of {name}", sigma) if source == "given" else None
        samples.append(_samples(name, values, kind))
        sigmas[name] = sigma if kind == "gaussian" else None
        kernels.append((kind, source))
    batch = _checked(samples[0], samples[1], given, where, unbiased, axis_name)
    return _loss(batch, sigmas, tuple(kernels), bool(unbiased), bool(normalized), placement)


def standardize(
    features: ArrayLike, *, where: ArrayLike | None = None, axis_name: ring.AxisName = None
) -> Array:
    """Evens out columns and rows, for a penalty on dependence that an optimiser is to lower.

    Any such measure falls when one row or one unrelated column grows, though nothing is hidden.
    Here each column gets the same deviation and long rows are shortened, in turns, which loses no
    information. `where` and `axis_name` are as in `hsic`.

    Examples:
        >>> standardize(jnp.array([[0.0, 5.0], [2000.0, 3.0]])).round(3).tolist()
        [[-1.0, 1.0], [1.0, -1.0]]
    """
    rows = jnp.asarray(checks.real_rows("features", features))
    batch = ring.Classes([], checks.mask(where, len(rows)), axis_name)

    def by_column(rows: Array) -> Array:
        deviations = batch.live(rows - batch.max(rows))  # A constant column becomes exactly 0.
        deviations /= power_of_two_near(-batch.min(deviations))
        deviations = batch.live(deviations - batch.mean(deviations))
        variances = batch.mean(deviations**2)
        return jnp.where(variances == 0, 0, deviations * lax.rsqrt(variances + (variances == 0)))

    rows = by_column(rows.reshape(len(rows), -1).astype(jnp.promote_types(rows.dtype, "float32")))
    for _ in range(2):
        rows = by_column(rows * lax.rsqrt(1 + jnp.mean(rows**2, axis=1, keepdims=True)))
    return rows


def _for_both(name: str, value: Any) -> tuple[Any, Any]:
    if not isinstance(value, tuple | list) and np.ndim(value) == 0:
        return value, value
    if len(value) != 2:
        raise ValueError(f"{name} must be one value or a pair (for x, for y), got {value!r}")
    return value[0], value[1]


def _samples(name: str, values: ArrayLike, kernel: str | None = None) -> Any:
    if kernel != "delta":
        return checks.real_rows(name, values, shift_free=True)
    array = checks.as_array(values)
    labels = checks.labels(f"{name}, with the delta kernel,", array.reshape(-1), array.size)
    return checks.real_rows(name, labels.reshape(array.shape))


def _checked(
    a: Any,
    b: Any,
    given: ArrayLike | None,
    where: ArrayLike | None,
    unbiased: bool,
    axis_name: ring.AxisName,
) -> Tree:
    rows = len(a)
    if len(b) != rows:
        raise ValueError(f"x and y must have the same number of rows, got {a.shape} and {b.shape}")
    if unbiased and (total := rows * ring.device_count(axis_name)) < FEWEST_UNBIASED_ROWS:
        raise ValueError(f"unbiased=True needs at least {FEWEST_UNBIASED_ROWS} rows, got {total}")
    classes = None if given is None else checks.labels("given", given, rows)
    return {"x": a, "y": b, "given": classes, "where": checks.mask(where, rows)}


@functools.partial(jax.jit, static_argnums=(2, 3, 4, 5))
def _loss(
    batch: Tree,
    bandwidths: Tree,
    kernels: Tree,
    unbiased: bool,
    normalized: bool,
    placement: Placement,
) -> Array:
    wide = jnp.float64 in (batch["x"].dtype, batch["y"].dtype)
    dtype = jnp.float64 if wide else jnp.float32

    def described(name: str, kernel: Any, bandwidth: Any) -> Input:
        width = batch[name].size // len(batch[name])
        if kernel == "linear":
            return Input(kernel, Distances(name, width, "floats"))
        return Input(kernel, Distances.of(name, width, batch[name].dtype, dtype), bandwidth)

    inputs = described("x", *kernels[0]), described("y", *kernels[1])
    dependence = Dependence(inputs, unbiased, normalized)

    def total(batch: Tree, bandwidths: Tree, placement: Placement) -> Array:
        def share(inputs: Tree) -> Array:
            batch, bandwidths = inputs
            value = dependence_share(dependence, batch, bandwidths, dtype, placement)
            for sigma in jax.tree.leaves(bandwidths):
                value *= jnp.where(sigma > 0, 1, jnp.nan)
            return value

        return sum_of_shares(share, (batch, bandwidths), placement.axis_name)

    def whole(axes: sharded.Axes, batch: Tree, bandwidths: Tree) -> Array:
        flat = {name: batch[name].reshape(len(batch[name]), -1) for name in "xy"}
        # Widened out here, a float16 gradient is rounded only after the caller has scaled it.
        flat = {name: a if a.dtype.kind in "iub" else a.astype(dtype) for name, a in flat.items()}
        bandwidths = jax.tree.map(lambda sigma: jnp.asarray(sigma, dtype), bandwidths)
        return sharded.on_devices(total, batch | flat, bandwidths, placement, axes)

    return sharded.with_mesh_axes(whole, batch, bandwidths)
