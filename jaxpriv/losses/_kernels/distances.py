"""Prepares rows and takes their squared distances, in the form that loses fewest digits."""

import dataclasses
from collections.abc import Sequence
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from jaxpriv.losses._kernels import close
from jaxpriv.losses._kernels.backends import Placement, reduce_pairs
from jaxpriv.losses._kernels.ring import Classes
from jaxpriv.losses._kernels.tile import (
    Rows,
    Terms,
    Tile,
    Tree,
    both,
    live_flags,
    only,
    power_of_two_near,
    same_label,
)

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

    @property
    def rounds(self) -> bool:
        """Whether close rows lose their distance."""
        return self.form in ("bfloat16", "floats")

    def squared(self, products: Tree, anchor: Tree, other: Tree, dtype: Any) -> Tree:
        """One tile of squared distances, which rows are equal, and which others are too close."""
        if self.form == "coordinates":
            pairs = zip(anchor["coordinates"], other["coordinates"], strict=True)
            first, *rest = ((a - b) * (a - b) for a, b in pairs)
            squared = sum(rest, first)
            return squared, squared == 0, None
        if self.form == "bytes":
            first, *rest = (
                (norms + other["norms"][name] - 2 * products[name]).astype(jnp.uint32).astype(dtype)
                for name, norms in anchor["norms"].items()
            )
            squared = sum(rest, first)
            return squared, squared == 0, None
        norms = anchor["norms"] + other["norms"]
        squared = norms - 2 * products[self.name]
        is_close, alike = (
            close.is_close(squared, norms, self.width),
            anchor["hash"] == other["hash"],
        )
        return squared, (is_close & alike) | (squared <= 0), is_close & ~alike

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


BYTES_PER_SUM = 65_536  # 255² times this still fits uint32.
OUTLIER_SPREAD = 4  # Times the mean spread, which at most a quarter of the rows can exceed.


class Points(NamedTuple):
    """One input. Lengths are in multiples of `unit`.

    Attributes:
        given: The rows as they were given, without gradient.
        centred: The rows less their class's centre. Gradients flow through this. None for bytes.
        unit: A power of two near the input's range.
        variance: The sum of the column variances of the whole batch, with its gradient.
        spread: Each row's squared distance from the bulk of its class.
        typical: The mean spread of that bulk.
        matrices: Its part of `Rows.matrices`.
        vectors: Its part of `Rows.vectors`.
    """

    given: Array
    centred: Array | None
    unit: Array
    variance: Array
    spread: Array
    typical: Array
    matrices: dict[str, Array]
    vectors: Tree


def prepare_points(
    forms: Sequence[Distances],
    inputs: dict[str, Array],
    classes: Classes,
    dtype: Any,
    placement: Placement,
) -> tuple[dict[str, Points], Tree]:
    """Also returns the inner products that have been taken on the way, for `reduce_pairs`."""
    points: dict[str, Points] = {}
    kept = None
    if byte_forms := [form for form in forms if form.form == "bytes"]:
        points, kept = _from_bytes(byte_forms, inputs, classes, dtype, placement)
    for form in forms:
        if form.name not in points:
            points[form.name] = _from_numbers(form, inputs[form.name], classes, dtype)
    return points, kept


def as_floats(rows: Array, classes: Classes, dtype: Any) -> Array:
    """The rows, or their mirror image, with zeros for the masked ones."""
    if jnp.issubdtype(rows.dtype, jnp.integer) and rows.dtype.itemsize >= 4:
        # Floats would round large integers, such as times, before they are centred.
        rows = (classes.as_one().max(rows) - rows).astype(f"uint{8 * rows.dtype.itemsize}")
    return classes.live(rows.astype(dtype))


def bounds(values: Array, classes: Classes) -> tuple[Array, Array, Array]:
    """Each class's least and greatest values, and a power of two near the widest range."""
    high, low = classes.max(values), classes.min(values)
    ranges = jnp.where(high < low, 0, high - low).max(axis=1, keepdims=True)
    return (
        low,
        high,
        power_of_two_near(Classes([], None, classes.axis_name).max(ranges).reshape(())),
    )


def _from_numbers(form: Distances, rows: Array, classes: Classes, dtype: Any) -> Points:
    """Moves each class's bulk to the origin, where `|a|² + |b|² - 2ab` does not cancel."""
    values = as_floats(rows, classes, dtype)
    fixed, batch = lax.stop_gradient(values), classes.as_one()
    low, high, unit = bounds(fixed, classes)

    def centre_of(rows: Classes) -> Array:
        return jnp.clip(rows.common_mean(fixed), low, high)  # A constant column becomes exactly 0.

    def spread_about(centre: Array) -> Array:
        return jnp.sum((classes.live(fixed - centre) / unit) ** 2, axis=1)

    # One far outlier would drag the mean away from all the other rows.
    spread = spread_about(centre_of(classes))[:, None]
    bulk = classes.without((spread > OUTLIER_SPREAD * classes.mean(spread))[:, 0])
    centre = centre_of(bulk)
    norms = spread = spread_about(centre)
    if form.form == "bfloat16":
        centre = lax.reduce_precision(centre, exponent_bits=8, mantissa_bits=7)
        centre = _exactly_subtractable(centre, low, high)
        norms = spread_about(centre)
    centred = classes.live(values - centre) / unit

    # The variance is stationary in the mean, so the mean needs no gradient.
    near = centred if not classes.labels else batch.live(values - batch.max(values)) / unit
    deviations = near - lax.stop_gradient(batch.mean(near))
    variance = batch.mean(jnp.sum(deviations**2, axis=1, keepdims=True)).reshape(())

    matrix = lax.stop_gradient(centred)
    points = Points(
        fixed, centred, unit, variance, spread, bulk.mean(spread[:, None])[:, 0], {}, {}
    )
    if form.form == "coordinates":
        exact = classes.live(fixed - _exactly_subtractable(centre, low, high)) / unit
        return points._replace(vectors={"coordinates": list(exact.T)})
    matrix = matrix.astype(jnp.bfloat16 if form.form == "bfloat16" else dtype)
    return points._replace(
        matrices={form.name: matrix}, vectors={"norms": norms, "hash": _hashes(fixed)}
    )


def _hashes(rows: Array) -> Array:
    """Equal for equal rows, which so need no resolving. Only those of close rows are compared."""
    words = lax.bitcast_convert_type(rows, jnp.uint32).reshape(len(rows), -1)
    odd = np.random.default_rng(0).integers(2**32, size=words.shape[1], dtype=np.uint32) | 1
    return ((words ^ (words >> 15)) @ odd).astype(jnp.int32)


def _exactly_subtractable(centre: Array, low: Array, high: Array) -> Array:
    """Within a factor of two a difference is exact, and further out none is needed."""
    least, most = jnp.minimum(centre / 2, centre * 2), jnp.maximum(centre / 2, centre * 2)
    return jnp.where((least <= low) & (high <= most), centre, 0)


def _from_bytes(
    forms: Sequence[Distances],
    inputs: dict[str, Array],
    classes: Classes,
    dtype: Any,
    placement: Placement,
) -> tuple[dict[str, Points], Tree]:
    """Integer products need no centre. A first pass over them gives the spreads for less than
    a copy of the images in floats would cost.
    """
    parts, vectors = {}, {}
    for form in forms:
        parts[form.name], vectors[form.name] = byte_vectors(form, inputs[form.name])
    matrices = {key: matrix for own in parts.values() for key, matrix in own.items()}
    vectors["class"] = classes.labels

    def squares(products: Tree, anchor: Tree, other: Tree, paired: Array | None) -> Terms:
        in_class = both(paired, same_label(anchor["class"], other["class"]))
        sums: dict[str, Array] = {}
        for form in forms:
            squared, *_ = form.squared(products, anchor[form.name], other[form.name], dtype)
            sums |= {form.name: only(in_class, squared), f"all {form.name}": only(paired, squared)}
        return Terms(sums, {})

    rows = Rows(matrices, vectors, live_flags(classes.where))
    (sums, _), kept = reduce_pairs(Tile(squares), rows, placement, keep=True)
    points = {}
    for name in parts:
        # A row's mean squared distance is its own spread plus the mean spread.
        own, everyone, batch = sums[name][:, None], sums[f"all {name}"][:, None], classes.as_one()
        means = own / jnp.maximum(classes.count(own), 1)
        typical = classes.mean(means) / 2
        variance = (batch.mean(everyone) / jnp.maximum(2 * batch.count(own), 1)).reshape(())
        spread, unit = jnp.maximum(means - typical, 0)[:, 0], jnp.ones((), dtype)
        points[name] = Points(
            inputs[name], None, unit, variance, spread, typical[:, 0], parts[name], vectors[name]
        )
    return points, kept


def byte_vectors(form: Distances, rows: Array) -> tuple[dict[str, Array], Tree]:
    """The rows as signed bytes, in parts whose sums cannot overflow, and those parts' norms."""
    signed = (rows ^ 128 if rows.dtype == jnp.uint8 else rows).astype(jnp.int8)
    starts = range(0, form.width, BYTES_PER_SUM)
    parts = {f"{form.name}{start}": signed[:, start : start + BYTES_PER_SUM] for start in starts}
    return parts, {"norms": {key: _squared_norms(part) for key, part in parts.items()}}


def _squared_norms(matrix: Array) -> Array:
    def norm(row: Array) -> Array:
        return jnp.sum(row.astype(jnp.int32) ** 2, dtype=jnp.int32)

    # A CPU writes all the squares to memory before it adds them, so there a few rows go at a time.
    batch = min(len(matrix), 4) if jax.default_backend() == "cpu" else len(matrix)
    return lax.map(norm, matrix, batch_size=batch)
