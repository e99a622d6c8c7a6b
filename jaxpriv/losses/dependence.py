"""Distance correlation and HSIC: how much two batches of samples depend on each other."""

import functools
from collections.abc import Sequence
from typing import Literal

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.typing import ArrayLike

from jaxpriv.losses import _checks as checks
from jaxpriv.losses import _sharded as sharded
from jaxpriv.losses._kernels import ring
from jaxpriv.losses._kernels.backends import Backend, Placement
from jaxpriv.losses._kernels.dependence import FEWEST_UNBIASED_ROWS, Dependence, dependence_share
from jaxpriv.losses._kernels.distances import Distances
from jaxpriv.losses._kernels.gradients import sum_of_shares
from jaxpriv.losses._kernels.tile import Tree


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
    batch = _checked(x, y, given, where, unbiased, axis_name)
    return _loss(batch, {"x": None, "y": None}, "distance", bool(unbiased), True, placement)


def hsic(
    x: ArrayLike,
    y: ArrayLike,
    *,
    bandwidth: Sequence[ArrayLike | None] | None = None,
    unbiased: bool = False,
    normalized: bool = False,
    given: ArrayLike | None = None,
    where: ArrayLike | None = None,
    axis_name: ring.AxisName = None,
    backend: Backend = "auto",
) -> Array:
    """The Hilbert-Schmidt independence criterion with the kernel `exp(−‖a − b‖² / (2σ²))`.

    Args:
        x: One sample per row, with any further axes and of any real dtype. Pass images as uint8.
        y: The same samples' other variable.
        bandwidth: `(σ_x, σ_y)`, which may be traced and differentiated. None, for either or both,
            makes σ² the sum of that input's column variances over the whole batch, gradient
            included, so that rescaling the input changes nothing.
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
    """
    placement = checks.placement(backend, axis_name)
    batch = _checked(x, y, given, where, unbiased, axis_name)
    pair = (None, None) if bandwidth is None else bandwidth
    if not (isinstance(pair, tuple | list) or np.ndim(pair) == 1) or len(pair) != 2:  # type: ignore[arg-type]
        raise ValueError(f"bandwidth must be None or a pair (for x, for y), got {bandwidth!r}")
    bandwidths = {
        name: None if sigma is None else checks.positive_scalar(f"bandwidth of {name}", sigma)
        for name, sigma in zip("xy", pair, strict=True)
    }
    return _loss(batch, bandwidths, "gaussian", bool(unbiased), bool(normalized), placement)


def _checked(
    x: ArrayLike,
    y: ArrayLike,
    given: ArrayLike | None,
    where: ArrayLike | None,
    unbiased: bool,
    axis_name: ring.AxisName,
) -> Tree:
    a, b = checks.real_rows("x", x, shift_free=True), checks.real_rows("y", y, shift_free=True)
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
    kernel: Literal["distance", "gaussian"],
    unbiased: bool,
    normalized: bool,
    placement: Placement,
) -> Array:
    wide = jnp.float64 in (batch["x"].dtype, batch["y"].dtype)
    dtype = jnp.float64 if wide else jnp.float32
    x, y = (
        Distances.of(name, batch[name].size // len(batch[name]), batch[name].dtype, dtype)
        for name in "xy"
    )
    dependence = Dependence(kernel, (x, y), unbiased, normalized)

    def total(batch: Tree, bandwidths: Tree, placement: Placement) -> Array:
        def share(inputs: Tree) -> Array:
            batch, bandwidths = inputs
            value = dependence_share(
                dependence, batch, bandwidths, batch["given"], batch["where"], dtype, placement
            )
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
