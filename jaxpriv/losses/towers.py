"""The three losses between two towers.

Throughout, `s_ik = cos(a_i, b_k) / temperature`. Only pairs across the towers count, and row i of
the second is the positive of row i of the first.
"""

import dataclasses
import functools
import math
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.typing import ArrayLike

from jaxpriv.losses import _checks as checks
from jaxpriv.losses import _sharded as sharded
from jaxpriv.losses._kernels import ring
from jaxpriv.losses._kernels.backends import Backend, Placement
from jaxpriv.losses._kernels.contrastive import LOWEST_UNSHIFTED_TEMPERATURE, directions
from jaxpriv.losses._kernels.gradients import sum_of_shares
from jaxpriv.losses._kernels.tile import Tree, label_words
from jaxpriv.losses._kernels.towers import Blocks, Inputs, Towers, per_row, weighted_total
from jaxpriv.losses.contrastive import Reduction


def info_nce(
    queries: ArrayLike,
    keys: ArrayLike,
    *,
    temperature: ArrayLike = 0.1,
    labels: ArrayLike | None = None,
    where: ArrayLike | None = None,
    key_where: ArrayLike | None = None,
    reduction: Reduction = "mean",
    axis_name: ring.AxisName = None,
    backend: Backend = "auto",
) -> Array:
    """The mean over i of `logsumexp over k of s_ik − s_ii` (van den Oord et al., 2018).

    Args:
        queries: `(n, d)`, not necessarily normalised.
        keys: Their `n` positives, and then any further negatives, such as a queue. Keys that are
            all under `stop_gradient` cost no gradient.
        temperature: Positive divisor of the cosines. It may be traced and differentiated.
        labels: `(n,)` integers. Other pairs with i's label are left out of i's negatives.
        where: `(n,)` mask of the pairs. Masked rows do not exist.
        key_where: The same for the further keys alone.
        reduction: `"none"` gives a value for each of this device's pairs, 0.0 for a masked one.
        axis_name: Mapped axis that splits the batch, if any. All devices' keys are negatives.
        backend: Kernel for the pairs. It changes cost, not meaning.

    Examples:
        >>> round(float(info_nce(jnp.eye(2), jnp.eye(2), temperature=1.0)), 4)  # log(1 + 1/e)
        0.3133
    """
    a, b = checks.real_rows("queries", queries), checks.real_rows("keys", keys)
    if a.ndim != 2 or a.shape[1:] != b.shape[1:] or len(b) < len(a):
        raise ValueError(
            f"queries must be (n, d), and keys (n or more, d), got {a.shape} and {b.shape}"
        )
    further = checks.mask(key_where, len(b) - len(a), "key_where")
    options = temperature, 0.0, reduction, checks.placement(backend, axis_name)
    return _call("rows", _pairs(a, b, labels, where) | {"further_where": further}, *options)


def clip(
    a: ArrayLike,
    b: ArrayLike,
    *,
    temperature: ArrayLike = 0.07,
    labels: ArrayLike | None = None,
    where: ArrayLike | None = None,
    reduction: Reduction = "mean",
    axis_name: ring.AxisName = None,
    backend: Backend = "auto",
) -> Array:
    """The mean of `info_nce(a, b)` and `info_nce(b, a)` (Radford et al., 2021).

    Both are `(n, d)`, and the other arguments are those of `info_nce`.
    """
    options = temperature, 0.0, reduction, checks.placement(backend, axis_name)
    return _call("both", _pairs(*_equal_towers(a, b), labels, where), *options)


def siglip(
    a: ArrayLike,
    b: ArrayLike,
    *,
    temperature: ArrayLike = 0.1,
    bias: ArrayLike = -10.0,
    labels: ArrayLike | None = None,
    where: ArrayLike | None = None,
    reduction: Reduction = "mean",
    axis_name: ring.AxisName = None,
    backend: Backend = "auto",
) -> Array:
    """`Σ over i, k of softplus(∓(s_ik + bias)) / n`, with − where i = k (Zhai et al., 2023).

    `bias` may be traced and differentiated. The other arguments are those of `clip`.

    Examples:
        >>> round(float(siglip(jnp.eye(2), jnp.eye(2), temperature=1.0, bias=0.0)), 4)
        1.0064
    """
    if np.ndim(bias) or not (isinstance(bias, jax.core.Tracer) or math.isfinite(bias)):  # type: ignore[arg-type]
        raise ValueError(f"bias must be a finite scalar, got {bias}")
    options = temperature, bias, reduction, checks.placement(backend, axis_name)
    return _call("sigmoid", _pairs(*_equal_towers(a, b), labels, where), *options)


def _equal_towers(a: ArrayLike, b: ArrayLike) -> tuple[Any, Any]:
    first, second = checks.real_rows("a", a), checks.real_rows("b", b)
    if first.ndim != 2 or first.shape != second.shape:
        raise ValueError(f"a and b must both be (n, d), got {first.shape} and {second.shape}")
    return first, second


def _pairs(a: Any, b: Any, labels: ArrayLike | None, where: ArrayLike | None) -> Tree:
    classes = None if labels is None else checks.labels("labels", labels, len(a))
    return {"a": a, "b": b, "labels": classes, "where": checks.mask(where, len(a))}


def _call(
    kind: Any, batch: Tree, temperature: Any, bias: Any, reduction: str, placement: Placement
) -> Array:
    temperature = checks.positive_scalar("temperature", temperature)
    is_warm = isinstance(temperature, float) and temperature >= LOWEST_UNSHIFTED_TEMPERATURE
    towers = Towers(kind, not is_warm, placement)
    return _loss(batch, (temperature, bias), towers, checks.reduction(reduction))


@functools.partial(jax.jit, static_argnums=(2, 3))
def _loss(batch: Tree, scalars: Tree, towers: Towers, by_row: bool) -> Array:
    dtypes, pairs = {batch["a"].dtype, batch["b"].dtype}, len(batch["a"])
    dtype = jnp.float64 if np.dtype(np.float64) in dtypes else jnp.float32
    bfloat16 = dtypes == {np.dtype(jnp.bfloat16)}

    def local(batch: Tree, scalars: Tree, placement: Placement) -> Array:
        mapped = dataclasses.replace(towers, placement=placement)

        def share(arguments: Tree) -> Array:
            batch, (temperature, bias) = arguments
            inputs, blocks = _prepare(batch, temperature, bias, placement.axis_name, bfloat16)
            live = jnp.ones_like(inputs.bias) if batch["where"] is None else batch["where"]
            validity = jnp.where(temperature > 0, 1, jnp.nan)
            if by_row:
                return jnp.where(live, per_row(mapped, inputs, blocks), 0) * validity
            count = jnp.maximum(ring.sum_over(live.sum(dtype=dtype), placement.axis_name), 1)
            return weighted_total(mapped, inputs, blocks, live / count) * validity

        arguments = batch, scalars
        return share(arguments) if by_row else sum_of_shares(share, arguments, placement.axis_name)

    def whole(axes: sharded.Axes, batch: Tree, scalars: Tree) -> Array:
        a, b = batch["a"].astype(dtype), batch["b"].astype(dtype)
        rows = batch | {"a": a, "b": b, "further": None}
        if axes and len(b) > pairs:  # Each device needs its share of both kinds of keys.
            mask = _or_ones(batch["further_where"], len(b) - pairs)
            rows |= {"b": b[:pairs], "further": b[pairs:], "further_where": mask}
        scalars = jax.tree.map(lambda scalar: jnp.asarray(scalar, dtype), scalars)
        return sharded.on_devices(local, rows, scalars, towers.placement, axes, per_row=by_row)

    return sharded.with_mesh_axes(whole, batch, scalars)


def _prepare(
    batch: Tree, temperature: Array, bias: Array, axis_name: ring.AxisName, bfloat16: bool
) -> tuple[Inputs, Blocks]:
    pairs, labels, where = len(batch["a"]), batch["labels"], batch["where"]
    b = batch["b"] if batch["further"] is None else jnp.concatenate([batch["b"], batch["further"]])
    further, first = len(b) - pairs, 0 if axis_name is None else lax.axis_index(axis_name) * pairs
    # Without the barrier XLA would count along a whole panel, and keep that in memory.
    position = lax.optimization_barrier(first + jnp.arange(pairs, dtype=jnp.int32))
    words = [position] if labels is None else label_words(labels)
    if further and labels is not None:
        words.append(jnp.zeros_like(position))  # It tells the further keys from every label.
    vectors = {"position": position, "label": words}
    key_vectors = jax.tree.map(lambda v: jnp.pad(v, (0, further), constant_values=-1), vectors)
    key_where = where
    if further and (where is not None or batch["further_where"] is not None):
        masks = _or_ones(where, pairs), _or_ones(batch["further_where"], further)
        key_where = jnp.concatenate(masks)
    queries, query_rows = directions(batch["a"], temperature, vectors, where, bfloat16)
    keys, key_rows = directions(b, temperature, key_vectors, key_where, bfloat16)
    return Inputs(queries, keys, jnp.broadcast_to(bias, pairs)), (query_rows, key_rows)


def _or_ones(mask: Array | None, rows: int) -> Array:
    return jnp.ones(rows, bool) if mask is None else mask
