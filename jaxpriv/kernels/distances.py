"""Squared distances between rows, in the form that is fastest and loses fewest digits."""

import dataclasses
import math
from typing import Any, Literal, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from jaxpriv.kernels.classes import Classes
from jaxpriv.kernels.tile import Terms, Tree, power_of_two_near

MOST_COORDINATES = 4  # Up to here differences are cheaper than a matrix product, and exact.
FEWEST_BYTES = 257  # Narrower rows of bytes are exact in floats too.
BYTES_PER_SUM = 65_536  # 255² times this still fits uint32.
OUTLIER_SPREAD = 4  # Times the mean spread, which at most a quarter of the rows can exceed.


class Points(NamedTuple):
    """One input, ready for its distances to be taken.

    Attributes:
        centred: The rows less their class's centre, over `unit`. Gradients flow through this.
        unit: The scalar that the rows were divided by.
        spread: Each row's squared distance from the bulk of its class, in those units.
        typical: The mean spread of that bulk.
        matrices: Its part of `Rows.matrices`.
        vectors: Its part of `Rows.vectors`.
    """

    centred: Array
    unit: Array
    spread: Array
    typical: Array
    matrices: dict[str, Array]
    vectors: Tree


@dataclasses.dataclass(frozen=True)
class Distances:
    """How the squared distances of one `(n, width)` input are computed."""

    name: str
    width: int
    form: Literal["coordinates", "bytes", "bfloat16", "floats"]

    @classmethod
    def of(cls, name: str, width: int, dtype: Any, sum_dtype: Any) -> "Distances":
        if width <= MOST_COORDINATES:
            return cls(name, width, "coordinates")
        if dtype in (jnp.uint8, jnp.int8, jnp.bool_):
            return cls(name, width, "bytes" if width >= FEWEST_BYTES else "floats")
        narrow = dtype == jnp.bfloat16 and sum_dtype == jnp.float32
        return cls(name, width, "bfloat16" if narrow else "floats")

    def prepare(self, rows: Array, classes: Classes, dtype: Any) -> Points:
        """Moves each class's bulk to the origin, where `|a|² + |b|² - 2ab` does not cancel."""
        if self.form == "bytes":
            return self._prepare_bytes(rows, classes, dtype)
        if jnp.issubdtype(rows.dtype, jnp.integer) and rows.dtype.itemsize >= 4:
            # Floats would round large integers, such as times, before they are centred.
            rows = (classes.max(rows) - rows).astype(f"uint{8 * rows.dtype.itemsize}")
        values = classes.live(rows.astype(dtype))
        fixed = lax.stop_gradient(values)
        high, low = classes.max(fixed), -classes.max(-fixed)
        ranges = jnp.where(high < low, 0, high - low).max(axis=1, keepdims=True)
        unit = power_of_two_near(Classes(None, None, classes.axis_name).max(ranges).reshape(()))

        def centre_of(rows: Classes) -> Array:
            mean = rows.mean(fixed)
            if classes.labels is not None and classes.axis_name is not None:
                mean = classes.max(mean)  # Each device added the class up in another order.
            return jnp.clip(mean, low, high)  # A constant column becomes exactly 0.

        def spread_about(centre: Array) -> Array:
            return jnp.sum((classes.live(fixed - centre) / unit) ** 2, axis=1)

        # One far outlier would drag the mean away from all the other rows.
        spread = spread_about(centre_of(classes))[:, None]
        bulk = classes.without((spread > OUTLIER_SPREAD * classes.mean(spread))[:, 0])
        centre = centre_of(bulk)
        norms = spread = spread_about(centre)
        if self.form == "bfloat16":
            centre = _exactly_subtractable(centre, low, high)
            norms = spread_about(centre)
        centred = classes.live(values - centre) / unit

        matrix = lax.stop_gradient(centred)
        matrices, vectors = {}, {"coordinates": list(matrix.T[:MOST_COORDINATES])}
        if self.form != "coordinates":
            matrix = matrix.astype(jnp.bfloat16 if self.form == "bfloat16" else dtype)
            matrices, vectors = {self.name: matrix}, {"norms": norms}  # type: ignore[dict-item]
        return Points(centred, unit, spread, bulk.mean(spread[:, None])[:, 0], matrices, vectors)

    def _prepare_bytes(self, rows: Array, classes: Classes, dtype: Any) -> Points:
        signed = (rows ^ 128 if rows.dtype == jnp.uint8 else rows).astype(jnp.int8)
        matrices = {
            f"{self.name}{start}": signed[:, start : start + BYTES_PER_SUM]
            for start in range(0, self.width, BYTES_PER_SUM)
        }
        norms = {
            name: jnp.sum(part.astype(jnp.int32) ** 2, axis=1, dtype=jnp.int32)
            for name, part in matrices.items()
        }
        values = signed.astype(dtype)
        spread = spread_about_mean(values, classes)
        typical = classes.mean(spread[:, None])[:, 0]
        return Points(values, jnp.ones((), dtype), spread, typical, matrices, {"norms": norms})

    def squared(self, products: Tree, anchor: Tree, other: Tree, dtype: Any) -> tuple[Array, Array]:
        """One tile of squared distances, and which of them are 0 for all that can be told."""
        if self.form == "coordinates":
            pairs = zip(anchor["coordinates"], other["coordinates"], strict=True)
            first, *rest = ((a - b) * (a - b) for a, b in pairs)
            squared = sum(rest, first)
            return squared, squared == 0
        if self.form == "bytes":
            first, *rest = (
                (norms + other["norms"][name] - 2 * products[name]).astype(jnp.uint32).astype(dtype)
                for name, norms in anchor["norms"].items()
            )
            squared = sum(rest, first)
            return squared, squared == 0
        norms = anchor["norms"] + other["norms"]
        squared = norms - 2 * products[self.name]
        rounding = float(jnp.finfo(dtype).eps) * (12 + math.sqrt(self.width))
        return squared, squared <= rounding * norms

    def gradient_terms(self, slopes: Array, anchor: Tree, other: Tree) -> Terms:
        """A tile's part of `Σ_j slope_ij (x_i - x_j)`."""
        if self.form == "coordinates":
            pairs = enumerate(zip(anchor["coordinates"], other["coordinates"], strict=True))
            return Terms({f"{self.name}{k}": slopes * (a - b) for k, (a, b) in pairs}, {})
        if self.form == "bfloat16":
            # Both halves of the difference have to see the same slopes, so they are rounded to
            # bfloat16 here, and on their bits: compilers drop a round trip through `astype`.
            bits = lax.bitcast_convert_type(slopes, jnp.int32)
            slopes = lax.bitcast_convert_type((bits + 0x8000) & -0x10000, jnp.float32)
        return Terms({self.name: slopes}, {self.name: slopes})

    def gradient(self, totals: Terms, centred: Array) -> Array:
        """`Σ_j slope_ij (x_i - x_j)`, from the totals of `gradient_terms`."""
        if self.form == "coordinates":
            return jnp.stack([totals.scalars[f"{self.name}{k}"] for k in range(self.width)], 1)
        return totals.scalars[self.name][:, None] * centred - totals.weighted[self.name]


def _exactly_subtractable(centre: Array, low: Array, high: Array) -> Array:
    """Within a factor of two a bfloat16 difference is exact, and further out none is needed."""
    centre = lax.reduce_precision(centre, exponent_bits=8, mantissa_bits=7)
    exact = (jnp.minimum(centre / 2, centre * 2) <= low) & (
        high <= jnp.maximum(centre / 2, centre * 2)
    )
    return jnp.where(exact, centre, 0)


def spread_about_mean(values: Array, classes: Classes) -> Array:
    """Its sum over a class does not change with the mean, so the mean takes no gradient."""
    return jnp.sum(classes.live(values - lax.stop_gradient(classes.mean(values))) ** 2, axis=1)
