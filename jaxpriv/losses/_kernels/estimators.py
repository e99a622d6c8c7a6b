"""The biased and unbiased estimates of dependence, from the row sums of two matrices."""

import dataclasses
from typing import Literal, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxpriv.losses._kernels.distances import Distances
from jaxpriv.losses._kernels.ring import Classes
from jaxpriv.losses._kernels.tile import both

FEWEST_UNBIASED_ROWS = 4


@dataclasses.dataclass(frozen=True)
class Input:
    """One of the two variables.

    Attributes:
        kernel: Its matrix: distances, `exp(-rate · squared distance)`, inner products, or equality.
        distances: How its rows are multiplied.
        bandwidth: Where a Gaussian kernel's comes from.
    """

    kernel: Literal["distance", "gaussian", "linear", "delta"]
    distances: Distances
    bandwidth: Literal["variance", "median", "given"] = "variance"

    @property
    def name(self) -> str:
        return self.distances.name

    @property
    def has_distances(self) -> bool:
        return self.kernel in ("distance", "gaussian")


@dataclasses.dataclass(frozen=True)
class Dependence:
    """Which matrices are compared, and how.

    Attributes:
        unbiased: Whether to leave out the diagonals and use U-centring.
        normalized: Whether to divide by the two matrices' own norms.
    """

    inputs: tuple[Input, Input]
    unbiased: bool
    normalized: bool

    @property
    def products(self) -> tuple[str, ...]:
        return ("xy", "xx", "yy") if self.normalized else ("xy",)

    def with_products(self, entries: dict[str, Array]) -> dict[str, Array]:
        return entries | {key: entries[key[0]] * entries[key[1]] for key in self.products}


class Estimates(NamedTuple):
    """For each row, what holds in its class.

    Attributes:
        covariances: The centred inner products, by the names of `Dependence.products`.
        moments: The same without centring.
        rows: The class's rows.
        counted: Whether the row exists, and the class has enough.
    """

    covariances: dict[str, Array]
    moments: dict[str, Array]
    rows: Array
    counted: Array


def estimate(dependence: Dependence, sums: dict[str, Array], classes: Classes) -> Estimates:
    """`sums` are those of each row's entries and of their products, within its class."""
    columns = {**sums, "count": jnp.ones_like(sums["x"])}
    columns |= {f"rows {key}": sums[key[0]] * sums[key[1]] for key in dependence.products}
    totals = dict(zip(columns, classes.sum(jnp.stack(list(columns.values()), 1)).T, strict=True))
    fewest = FEWEST_UNBIASED_ROWS if dependence.unbiased else 1
    n = jnp.maximum(totals["count"], fewest)
    per_row, per_total, pairs = (
        (n - 2, (n - 1) * (n - 2), n * (n - 3)) if dependence.unbiased else (n, n * n, n * n)
    )
    covariances = {
        key: (
            totals[key]
            - 2 * totals[f"rows {key}"] / per_row
            + totals[key[0]] / per_total * totals[key[1]]
        )
        / pairs
        for key in dependence.products
    }
    moments = {key: totals[key] / pairs for key in dependence.products}
    counted = jnp.broadcast_to(both(totals["count"] >= fewest, classes.where), sums["x"].shape)
    return Estimates(covariances, moments, n, counted)


def share_of_mean(
    dependence: Dependence, sums: dict[str, Array], sizes: dict[str, Array], classes: Classes
) -> Array:
    """This device's part of the mean over the classes. `sizes` are those of typical entries."""
    covariances, moments, _, counted = estimate(dependence, sums, classes)
    values = covariances["xy"]
    if dependence.normalized:
        eps = jnp.finfo(values.dtype).eps
        x, y = (
            covariances[2 * name] <= 16 * eps * moments[2 * name] + (4 * eps * sizes[name]) ** 2
            for name in "xy"
        )
        constant = x | y  # But for rounding.
        x, y = (lax.rsqrt(jnp.where(constant, 1, covariances[key])) for key in ("xx", "yy"))
        values = jnp.where(constant, 0, values * x * y)
    total = classes.as_one().sum(counted[:, None].astype(values.dtype)).reshape(())
    return jnp.sum(jnp.where(counted, values, 0)) / jnp.maximum(total, 1)
