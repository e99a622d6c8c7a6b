"""Sums and maxima over each row's class, across devices, for any integer labels."""

import copy
import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxpriv.kernels import ring
from jaxpriv.kernels.tile import Tree, both


class Classes:
    """The live rows of a batch, grouped by `labels`; all in one class if that is None.

    Each method takes `(n, k)` values and returns, for each row, the result of its class. That is
    `(1, k)` when there is only one class.
    """

    def __init__(self, labels: Array | None, where: Array | None, axis_name: ring.AxisName) -> None:
        self.labels, self.where, self.axis_name = labels, where, axis_name

    def live(self, values: Array, otherwise: float = 0) -> Array:
        """Replaces the values of masked rows."""
        return values if self.where is None else jnp.where(self.where[:, None], values, otherwise)

    def as_one(self) -> "Classes":
        return Classes(None, self.where, self.axis_name)

    def without(self, rows: Array) -> "Classes":
        """The same classes, with these rows masked too."""
        fewer = copy.copy(self)
        fewer.where = both(self.where, ~rows)
        return fewer

    def sum(self, values: Array) -> Array:
        values = self.live(values)
        if self.labels is None:
            return ring.sum_over(values.sum(axis=0, keepdims=True), self.axis_name)
        return self._by_label(values, jax.ops.segment_sum, jnp.add)

    def count(self, like: Array) -> Array:
        return self.sum(jnp.ones_like(like, shape=(len(like), 1)))

    def mean(self, values: Array) -> Array:
        return self.sum(values) / jnp.maximum(self.count(values), 1)

    def max(self, values: Array) -> Array:
        """Has no gradient, and is the same on every device to the last bit."""
        lowest = jnp.iinfo(values.dtype).min if values.dtype.kind in "iu" else -jnp.inf
        values = self.live(lax.stop_gradient(values), lowest)
        if self.labels is None:
            largest = values.max(axis=0, keepdims=True)
            return largest if self.axis_name is None else lax.pmax(largest, self.axis_name)
        return self._by_label(values, jax.ops.segment_max, jnp.maximum)

    @functools.cached_property
    def _slots(self) -> tuple[Array, Array]:
        """The sorted labels, and where each row's label first stands among them."""
        assert self.labels is not None
        ordered = jnp.sort(self.labels, stable=False)
        return ordered, _first_position(ordered, self.labels)

    def _by_label(
        self, values: Array, reduce_segments: Callable[..., Array], merge: Callable[..., Array]
    ) -> Array:
        labels: Any = self.labels
        ordered, slots = self._slots
        table = reduce_segments(values, slots, num_segments=len(values))

        def visit(totals: Array, visitor: tuple[Array, Array], _: None) -> tuple[Array, Tree]:
            their_labels, their_table = visitor
            at = jnp.minimum(_first_position(their_labels, labels), len(values) - 1)
            found = (their_labels[at] == labels)[:, None]
            return jnp.where(found, merge(totals, their_table[at]), totals), None

        return ring.host_visitors(visit, table[slots], (ordered, table), None, self.axis_name)[0]


def _first_position(ordered: Array, labels: Array) -> Array:
    return jnp.searchsorted(ordered, labels, method="scan_unrolled")
