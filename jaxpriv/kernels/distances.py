"""Squared distances between rows, in the form that is fastest and loses fewest digits."""

import dataclasses
import math
from typing import Any, Literal

import jax.numpy as jnp
from jax import Array, lax

from jaxpriv.kernels.tile import Terms, Tree

MOST_COORDINATES = 4  # Up to here differences are cheaper than a matrix product, and exact.
FEWEST_BYTES = 257  # Narrower rows of bytes are exact in floats too.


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
