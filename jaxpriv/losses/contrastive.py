"""The five contrastive losses.

Throughout, `s_ik = cos(z_i, z_k) / temperature`, a zero row has cosine 0 with every row, and no
row pairs with itself. `P(i)` is the rows with i's label and `N(i)` those with another.
"""

import dataclasses
import functools
from typing import Any, Literal

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.typing import ArrayLike

from jaxpriv.losses import _checks as checks
from jaxpriv.losses import _sharded as sharded
from jaxpriv.losses._kernels import ring
from jaxpriv.losses._kernels.backends import Backend, Placement
from jaxpriv.losses._kernels.contrastive import (
    LOWEST_UNSHIFTED_TEMPERATURE,
    Contrast,
    pool_similarities,
)
from jaxpriv.losses._kernels.gradients import sum_of_shares
from jaxpriv.losses._kernels.tile import Tree

Reduction = Literal["mean", "none"]

_NT_XENT = Contrast("mean", positives_repel=True, one_positive=True)
_SUPCON = Contrast("mean", positives_repel=True)
_PRIVATE_SUPCON = Contrast("mean")
_UNICON = Contrast("logsumexp")


def nt_xent(
    view_a: ArrayLike,
    view_b: ArrayLike,
    *,
    temperature: ArrayLike = 0.1,
    where: ArrayLike | None = None,
    reduction: Reduction = "mean",
    axis_name: ring.AxisName = None,
    backend: Backend = "auto",
) -> Array:
    """SimCLR's loss (Chen et al., 2020): `supcon` on both views, each row's positive its twin.

    Args:
        view_a: `(n, d)` embeddings.
        view_b: `(n, d)` embeddings of the same `n` images.
        temperature: Positive divisor of the cosines. It may be traced and differentiated.
        where: `(n,)` mask, for both views.
        reduction: `"none"` gives `2n` values, those of `view_a` first.
        axis_name: Mapped axis that splits the batch, if any.
        backend: Kernel for the pairs. It changes cost, not meaning.

    Examples:
        >>> round(float(nt_xent(jnp.eye(2), jnp.eye(2), temperature=1.0)), 4)  # log(1 + 2/e)
        0.5514
    """
    a, b = checks.real_rows("view_a", view_a), checks.real_rows("view_b", view_b)
    if a.ndim != 2 or a.shape != b.shape:
        raise ValueError(f"view_a and view_b must both be (n, d), got {a.shape} and {b.shape}")
    batch = {"views": (a, b), "where": checks.mask(where, len(a))}
    return _call(_NT_XENT, batch, temperature, reduction, checks.placement(backend, axis_name))


def supcon(
    embeddings: ArrayLike,
    labels: ArrayLike,
    *,
    temperature: ArrayLike = 0.1,
    where: ArrayLike | None = None,
    reduction: Reduction = "mean",
    axis_name: ring.AxisName = None,
    backend: Backend = "auto",
) -> Array:
    """The supervised contrastive loss (Khosla et al., 2020).

    Per anchor, `logsumexp over k ≠ i of s_ik − mean over P(i) of s_ip`. An anchor counts if it
    has a positive.

    Args:
        embeddings: `(n, d)`, not necessarily normalised. In `(n, views, d)`, each view is a row
            with the label of its image.
        labels: `(n,)`, any integers.
        temperature: Positive divisor of the cosines. It may be traced and differentiated.
        where: `(n,)` mask. Masked rows do not exist.
        reduction: `"mean"` over the anchors that count, 0.0 if none does; or `"none"` for one
            value per row of this device, 0.0 for an anchor that does not count.
        axis_name: Mapped axis that splits the batch, if any.
        backend: Kernel for the pairs. It changes cost, not meaning.

    Examples:
        >>> round(float(supcon(jnp.eye(3), jnp.array([0, 0, 1]))), 4)  # log 2
        0.6931
    """
    batch = _labelled(embeddings, where, labels=labels)
    return _call(_SUPCON, batch, temperature, reduction, checks.placement(backend, axis_name))


def unicon(
    embeddings: ArrayLike,
    labels: ArrayLike,
    *,
    temperature: ArrayLike = 0.1,
    where: ArrayLike | None = None,
    reduction: Reduction = "mean",
    axis_name: ring.AxisName = None,
    backend: Backend = "auto",
) -> Array:
    """The unified contrastive loss (Dai et al., 2021). The arguments are those of `supcon`.

    Per anchor, `log(1 + Σ over N(i) of exp(s_ik) · Σ over P(i) of exp(−s_ip))`. An anchor counts
    if it has a positive and a negative.
    """
    batch = _labelled(embeddings, where, labels=labels)
    return _call(_UNICON, batch, temperature, reduction, checks.placement(backend, axis_name))


def private_supcon(
    embeddings: ArrayLike,
    labels: ArrayLike,
    private: ArrayLike,
    *,
    temperature: ArrayLike = 0.1,
    where: ArrayLike | None = None,
    reduction: Reduction = "mean",
    axis_name: ring.AxisName = None,
    backend: Backend = "auto",
) -> Array:
    """SupCon whose negatives share the anchor's `private` value, so that it tells none apart.

    Per anchor, `logsumexp over N(i) of s_ik − mean over P(i) of s_ip`, where `N(i)` is the rows
    with another label and i's private value. An anchor counts if it has a positive and a
    negative. `private` is `(n,)` integers, and the other arguments are those of `supcon`.
    """
    batch = _labelled(embeddings, where, labels=labels, private=private)
    placement = checks.placement(backend, axis_name)
    return _call(_PRIVATE_SUPCON, batch, temperature, reduction, placement)


def private_unicon(
    embeddings: ArrayLike,
    labels: ArrayLike,
    private: ArrayLike,
    *,
    temperature: ArrayLike = 0.1,
    where: ArrayLike | None = None,
    reduction: Reduction = "mean",
    axis_name: ring.AxisName = None,
    backend: Backend = "auto",
) -> Array:
    """`unicon` with the negatives and the arguments of `private_supcon`."""
    batch = _labelled(embeddings, where, labels=labels, private=private)
    return _call(_UNICON, batch, temperature, reduction, checks.placement(backend, axis_name))


def _labelled(embeddings: ArrayLike, where: ArrayLike | None, **columns: ArrayLike) -> Tree:
    z = checks.real_rows("embeddings", embeddings)
    if z.ndim not in (2, 3):
        raise ValueError(f"embeddings must be (n, d) or (n, views, d), got {z.shape}")
    checked = {name: checks.labels(name, values, len(z)) for name, values in columns.items()}
    return {"embeddings": z, "where": checks.mask(where, len(z)), **checked}


def _call(
    contrast: Contrast, batch: Tree, temperature: Any, reduction: Reduction, placement: Placement
) -> Array:
    checks.reduction(reduction)
    temperature = checks.positive_scalar("temperature", temperature)
    known = isinstance(temperature, float)
    shifted = temperature < LOWEST_UNSHIFTED_TEMPERATURE if known else None
    return _loss(batch, temperature, contrast, shifted, reduction, placement)


@functools.partial(jax.jit, static_argnums=(2, 3, 4, 5))
def _loss(
    batch: Tree,
    temperature: Array,
    contrast: Contrast,
    shifted: bool | None,
    reduction: Reduction,
    placement: Placement,
) -> Array:
    def whole(axes: sharded.Axes, batch: Tree, temperature: Array) -> Array:
        if "views" in batch:
            batch = _twins_as_classes(batch["views"], batch["where"], placement.axis_name)
        if (z := batch["embeddings"]).ndim == 3:
            columns = jax.tree.map(
                lambda c: jnp.repeat(c, z.shape[1]), batch | {"embeddings": None}
            )
            batch = columns | {"embeddings": z.reshape(-1, z.shape[2])}
        given_dtype = batch["embeddings"].dtype
        dtype = jnp.float64 if given_dtype == jnp.float64 else jnp.float32
        exact = dataclasses.replace(contrast, bfloat16=given_dtype == jnp.bfloat16)
        return sharded.on_devices(
            functools.partial(_per_anchor if reduction == "none" else _mean, exact, shifted),
            {**batch, "embeddings": batch["embeddings"].astype(dtype)},
            jnp.asarray(temperature, dtype),
            placement,
            axes,
            per_row=reduction == "none",
        )

    return sharded.with_mesh_axes(whole, batch, temperature)


def _twins_as_classes(views: Tree, where: Array | None, axis_name: ring.AxisName) -> Tree:
    images = len(views[0])
    first = 0 if axis_name is None else lax.axis_index(axis_name) * images
    return {
        "embeddings": jnp.concatenate(views),
        "labels": jnp.tile(first + jnp.arange(images, dtype=jnp.int32), 2),
        "where": None if where is None else jnp.tile(where, 2),
    }


def _mean(
    contrast: Contrast, shifted: bool | None, batch: Tree, temperature: Array, placement: Placement
) -> Array:
    def share(inputs: Tree) -> Array:
        batch, temperature = inputs
        values, counts = _anchors(contrast, shifted, batch, temperature, placement)
        counted = ring.sum_over(counts.sum(dtype=values.dtype), placement.axis_name)
        return values.sum() / jnp.maximum(counted, 1)

    return sum_of_shares(share, (batch, temperature), placement.axis_name)


def _per_anchor(contrast: Contrast, shifted: bool | None, *inputs: Tree) -> Array:
    return _anchors(contrast, shifted, *inputs)[0]


def _anchors(
    contrast: Contrast, shifted: bool | None, batch: Tree, temperature: Array, placement: Placement
) -> tuple[Array, Array]:
    """Each anchor's loss, and whether it counts."""

    def pool(shifted: bool) -> tuple[Array, Array]:
        return pool_similarities(
            dataclasses.replace(contrast, shifted=shifted),
            batch["embeddings"],
            temperature,
            batch["labels"],
            batch.get("private"),
            batch["where"],
            placement,
        )

    if shifted is None:
        cold = temperature < LOWEST_UNSHIFTED_TEMPERATURE
        negative, positive = lax.cond(cold, lambda: pool(True), lambda: pool(False))
    else:
        negative, positive = pool(shifted)
    counts = (negative != -jnp.inf) & (positive != -jnp.inf)
    negative, positive = jnp.where(counts, negative, 0), jnp.where(counts, positive, 0)
    if contrast.positives == "mean":
        values = negative - positive
    else:
        values = jax.nn.softplus(negative + positive)
    return jnp.where(counts, values, 0) * jnp.where(temperature > 0, 1, jnp.nan), counts
