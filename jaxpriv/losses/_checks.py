"""Turns the losses' arguments into arrays, or says what is wrong with them."""

import math
from typing import Any, get_args

import jax
import jax.numpy as jnp
import numpy as np
from jax.typing import ArrayLike

from jaxpriv.losses._kernels.backends import Backend, Placement
from jaxpriv.losses._kernels.ring import AxisName


def as_array(values: Any) -> Any:
    """Leaves host data on the host, where `jit` takes it from faster than `jnp.asarray` does."""
    if isinstance(values, jax.Array | np.ndarray):
        return values
    traced = any(isinstance(leaf, jax.core.Tracer) for leaf in jax.tree.leaves(values))
    return jnp.asarray(values) if traced else np.asarray(values)


def real_rows(name: str, values: ArrayLike, *, shift_free: bool = False) -> Any:
    """With `shift_free` the loss ignores a shift of all rows, which may then save digits."""
    array = as_array(values)
    if not any(jnp.issubdtype(array.dtype, kind) for kind in (jnp.floating, jnp.integer, bool)):
        raise ValueError(f"{name} must hold real numbers, got {array.dtype}")
    if any(map(jax.export.is_symbolic_dim, array.shape)):
        raise ValueError(
            f"{name} has the symbolic shape {array.shape}, but tiles are laid out for a known one. "
            "Export for the largest batch, and mask the rest with `where`."
        )
    if array.ndim == 0 or array.size == 0:
        raise ValueError(f"{name} needs at least one row and one column, got shape {array.shape}")
    if array.dtype.kind in "iu" and _too_wide(array):
        return array - np.median(array, axis=0) if shift_free else array.astype(np.float64)
    return array


def _too_wide(integers: Any) -> bool:
    """Whether JAX would cut these host integers to 32 bits and change them."""
    wide = isinstance(integers, np.ndarray) and integers.dtype.itemsize > 4
    return wide and bool(np.any(integers != integers.astype(np.int32)))


def labels(name: str, values: ArrayLike, rows: int) -> Any:
    array = as_array(values)
    if array.shape != (rows,):
        raise ValueError(f"{name} must have shape ({rows},), one per row, got {array.shape}")
    if array.dtype.kind not in "iub":
        raise ValueError(f"{name} must be integers, got {array.dtype}")
    if _too_wide(array):
        return np.unique(array, return_inverse=True)[1].astype(np.int32)
    return array.astype(np.int32) if array.dtype == bool else array


def mask(where: ArrayLike | None, rows: int, name: str = "where") -> Any:
    if where is None:
        return None
    array = as_array(where)
    if array.shape != (rows,) or array.dtype != bool:
        raise ValueError(
            f"{name} must be boolean with shape ({rows},), got {array.dtype} {array.shape}"
        )
    return array


def positive_scalar(name: str, value: Any) -> Any:
    """A float if `value` is concrete, and else the tracer."""
    if np.ndim(value) != 0:
        raise ValueError(f"{name} must be a scalar, got shape {np.shape(value)}")
    if isinstance(value, jax.core.Tracer):
        return value
    if value is None or not 0 < float(value) < math.inf:
        raise ValueError(f"{name} must be positive and finite, got {value}")
    return float(value)


def reduction(name: str) -> bool:
    """Whether it asks for a value per row."""
    if name not in ("mean", "none"):
        raise ValueError(f"reduction must be 'mean' or 'none', got {name!r}")
    return name == "none"


def placement(backend: Backend, axis_name: AxisName) -> Placement:
    if backend not in get_args(Backend):
        raise ValueError(f"backend must be 'auto', 'xla' or 'pallas', got {backend!r}")
    return Placement(backend, axis_name)
