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
from jaxpriv.losses._kernels.contrastive import LOG_2, LOWEST_UNSHIFTED_TEMPERATURE, directions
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
        backend: `"auto"` or `"xla"`.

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
    if placement.backend not in ("auto", "xla"):
        raise ValueError("The two-tower losses have no fused kernel. Use backend='auto'.")
    temperature = checks.positive_scalar("temperature", temperature)
    is_warm = isinstance(temperature, float) and temperature >= LOWEST_UNSHIFTED_TEMPERATURE
    towers = Towers(kind, shifted=not is_warm)
    return _loss(batch, (temperature, bias), towers, checks.reduction(reduction), placement)


@functools.partial(jax.jit, static_argnums=(2, 3, 4))
def _loss(batch: Tree, scalars: Tree, towers: Towers, by_row: bool, placement: Placement) -> Array:
    dtypes, pairs = {batch["a"].dtype, batch["b"].dtype}, len(batch["a"])
    dtype = jnp.float64 if np.dtype(np.float64) in dtypes else jnp.float32
    bfloat16 = dtypes == {np.dtype(jnp.bfloat16)}

    def local(batch: Tree, scalars: Tree, placement: Placement) -> Array:
        mapped = dataclasses.replace(towers, axis_name=placement.axis_name)

        def share(arguments: Tree) -> Array:
            batch, (temperature, bias) = arguments
            inputs, blocks = _prepare(batch, temperature, bias, placement.axis_name, bfloat16)
            live = jnp.ones_like(inputs.positives) if batch["where"] is None else batch["where"]
            validity = jnp.where(temperature > 0, 1, jnp.nan)
            if by_row:
                return jnp.where(live, per_row(mapped, inputs, blocks), 0) * validity
            count = jnp.maximum(ring.sum_over(live.sum(dtype=dtype), placement.axis_name), 1)
            return weighted_total(mapped, inputs, blocks, live / count) * validity

        arguments = batch, scalars
        return share(arguments) if by_row else sum_of_shares(share, arguments, placement.axis_name)

    def whole(axes: sharded.Axes, batch: Tree, scalars: Tree) -> Array:
        a, b = batch["a"].astype(dtype), batch["b"].astype(dtype)
        rows = batch | {"a": a, "b": b[:pairs], "further": None, "further_where": None}
        if len(b) > pairs:
            mask = batch["further_where"]
            rows["further_where"] = (
                jnp.ones(len(b) - pairs, bool) if axes and mask is None else mask
            )
            rows["further"] = b[pairs:]
        scalars = jax.tree.map(lambda scalar: jnp.asarray(scalar, dtype), scalars)
        return sharded.on_devices(local, rows, scalars, placement, axes, per_row=by_row)

    return sharded.with_mesh_axes(whole, batch, scalars)


def _prepare(
    batch: Tree, temperature: Array, bias: Array, axis_name: ring.AxisName, bfloat16: bool
) -> tuple[Inputs, Blocks]:
    pairs, labels, where = len(batch["a"]), batch["labels"], batch["where"]
    if labels is None:
        first = 0 if axis_name is None else lax.axis_index(axis_name) * pairs
        labels = first + jnp.arange(pairs, dtype=jnp.int32)
    vectors = {"label": label_words(labels)}
    queries, query_rows = directions(batch["a"], temperature, vectors, where, bfloat16)
    own = directions(batch["b"], temperature, vectors, where, bfloat16)
    keys, key_rows = ring.gather(own, axis_name)
    if (further := batch["further"]) is not None:
        blank = jax.tree.map(lambda v: jnp.zeros_like(v, shape=len(further)), vectors)
        more = directions(further, temperature, blank, batch["further_where"], bfloat16)
        keys, key_rows = _append((keys, key_rows), ring.gather(more, axis_name))
    positives = LOG_2 * jnp.sum(queries * own[0], axis=1)
    return Inputs(queries, keys, positives, bias), (query_rows, key_rows)


def _append(pairs: Tree, further: Tree) -> Tree:
    is_masked = pairs[1].live is not None or further[1].live is not None

    def marked(part: Tree, is_further: bool) -> Tree:
        scaled, rows = part
        ones = jnp.ones_like(rows.vectors["label"][0])
        vectors = rows.vectors | {"further": ones == is_further}
        return scaled, rows._replace(
            vectors=vectors, live=ones if is_masked and rows.live is None else rows.live
        )

    return jax.tree.map(
        lambda *parts: jnp.concatenate(parts), marked(pairs, False), marked(further, True)
    )
