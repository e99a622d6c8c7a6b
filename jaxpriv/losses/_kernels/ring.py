"""Work across the devices of a mapped axis: a ring of blocks, and sums over each class."""

import copy
import functools
import math
from collections.abc import Callable, Hashable

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxpriv.losses._kernels.tile import Tree, both, same_label

AxisName = Hashable | None


def device_count(axis_name: AxisName) -> int:
    return 1 if axis_name is None else lax.axis_size(axis_name)


def sum_over(values: Array, axis_name: AxisName) -> Array:
    return values if axis_name is None else lax.psum(values, axis_name)


def anywhere(flags: Array, axis_name: AxisName) -> Array:
    """Whether any is set. A mesh's devices all agree, since a ring on some would wait for all."""
    found = flags.any()
    if axis_name is None:
        return found
    own = axis_name if isinstance(axis_name, tuple) else (axis_name,)
    axes = tuple(dict.fromkeys((*own, *jax.sharding.get_abstract_mesh().manual_axes)))
    return lax.psum(varying_like(found.astype(jnp.int32), lax.axis_index(axes)), axes) > 0


def host_visitors(
    visit: Callable[[Tree, Tree, Tree], tuple[Tree, Tree]],
    totals: Tree,
    block: Tree,
    per_visit: Tree,
    axis_name: AxisName,
) -> tuple[Tree, Tree]:
    """Scans `visit(totals, visitor, per_visit[k]) -> (totals, output)` over the other devices.

    A device holds its own block, its visitor and the next one, which travels during the visit.
    """
    count = device_count(axis_name)
    if count == 1:
        return totals, None

    def step(carry: Tree, inputs: Tree) -> tuple[Tree, Tree]:
        totals, visitor = carry
        following = _passed_on(visitor, axis_name)
        totals, output = visit(totals, visitor, inputs)
        return (totals, following), output

    first = _passed_on(block, axis_name)
    (totals, _), outputs = lax.scan(step, (totals, first), per_visit, length=count - 1)
    return totals, outputs


def exchange(
    meet: Callable[[Tree], tuple[Tree, Tree]],
    merge: Callable[[Tree, Tree], Tree],
    block: Tree,
    axis_name: AxisName,
) -> tuple[Tree, Tree]:
    """Merges `meet(visitor) -> (the host's totals, the visitor's)` over all devices' blocks.

    A block's totals follow it round the ring, and end on its own device.
    """

    def visit(totals: Tree, visitor: Tree, _: None) -> tuple[Tree, None]:
        return merge((totals[0], _passed_on(totals[1], axis_name)), meet(visitor)), None

    (own, theirs), _ = host_visitors(visit, meet(block), block, None, axis_name)
    return own, _passed_on(theirs, axis_name)


def _passed_on(arrays: Tree, axis_name: AxisName) -> Tree:
    count = device_count(axis_name)
    to_next = [(device, (device + 1) % count) for device in range(count)]
    return lax.ppermute(arrays, axis_name, to_next)


def varying_axes(tree: Tree) -> frozenset[Hashable]:
    """The mesh axes that `shard_map` knows some leaf of `tree` to differ over."""
    leaves = jax.tree.leaves(tree)
    return frozenset().union(*(jax.typeof(leaf).manual_axis_type.varying for leaf in leaves))


def varying_like(tree: Tree, model: Tree) -> Tree:
    """Gives every leaf the `shard_map` type of `model`, which loops and gradient rules need."""
    axes = varying_axes(model)

    def cast(leaf: Array) -> Array:
        missing = tuple(axes - varying_axes(leaf))
        return lax.pcast(leaf, missing, to="varying") if missing else leaf

    return jax.tree.map(cast, tree)


class Classes:
    """The live rows of a batch, grouped by the words of `labels`; one class if there are none.

    Each method takes `(n, k)` values and returns, for each row, the result of its class. That is
    `(1, k)` when there is only one class.
    """

    def __init__(self, labels: list[Array], where: Array | None, axis_name: AxisName) -> None:
        self.labels, self.where, self.axis_name = labels, where, axis_name

    def live(self, values: Array, otherwise: float = 0) -> Array:
        """Replaces the values of masked rows."""
        return values if self.where is None else jnp.where(self.where[:, None], values, otherwise)

    def as_one(self) -> "Classes":
        return Classes([], self.where, self.axis_name)

    def split_by(self, labels: list[Array]) -> "Classes":
        return Classes([*self.labels, *labels], self.where, self.axis_name)

    def without(self, rows: Array) -> "Classes":
        """The same classes, with these rows masked too."""
        fewer = copy.copy(self)
        fewer.where = both(self.where, ~rows)
        return fewer

    def sum(self, values: Array) -> Array:
        values = self.live(values)
        if not self.labels:
            return sum_over(values.sum(axis=0, keepdims=True), self.axis_name)
        return self._by_label(values, _segment_sum, jnp.add)

    def count(self, like: Array) -> Array:
        return self.sum(jnp.ones_like(like, shape=(len(like), 1)))

    def mean(self, values: Array) -> Array:
        return self.sum(values) / jnp.maximum(self.count(values), 1)

    def common_mean(self, values: Array) -> Array:
        """The mean, to the last bit on every device, though each adds a class in its own order."""
        mean = self.mean(values)
        return self.max(mean) if self.labels and self.axis_name is not None else mean

    def is_last(self) -> Array:
        """True for one row of each class."""
        rows = len(self.labels[0])
        first = 0 if self.axis_name is None else lax.axis_index(self.axis_name) * rows
        position = first + jnp.arange(rows, dtype=jnp.int32)
        return self.max(position[:, None])[:, 0] == position

    def max(self, values: Array) -> Array:
        """Has no gradient, and is the same on every device to the last bit."""
        lowest = jnp.iinfo(values.dtype).min if values.dtype.kind in "iu" else -jnp.inf
        values = self.live(lax.stop_gradient(values), lowest)
        if not self.labels:
            largest = values.max(axis=0, keepdims=True)
            return largest if self.axis_name is None else lax.pmax(largest, self.axis_name)
        return self._by_label(values, jax.ops.segment_max, jnp.maximum)

    def min(self, values: Array) -> Array:
        """The same for floats. A CPU would write the negated values to memory first."""
        if self.labels:
            return -self.max(-values)
        least = self.live(lax.stop_gradient(values), jnp.inf).min(axis=0, keepdims=True)
        return least if self.axis_name is None else lax.pmin(least, self.axis_name)

    @functools.cached_property
    def _slots(self) -> tuple[list[Array], Array]:
        """The sorted labels, and where each row's label first stands among them."""
        ordered = list(lax.sort(self.labels, num_keys=len(self.labels), is_stable=False))
        return ordered, _first_position(ordered, self.labels)

    def _by_label(
        self, values: Array, reduce_segments: Callable[..., Array], merge: Callable[..., Array]
    ) -> Array:
        labels = self.labels
        ordered, slots = self._slots
        table = reduce_segments(values, slots, num_segments=len(values))

        def visit(totals: Array, visitor: Tree, _: None) -> tuple[Array, Tree]:
            their_labels, their_table = visitor
            at = jnp.minimum(_first_position(their_labels, labels), len(values) - 1)
            found = same_label([word[at] for word in their_labels], labels)[:, None]
            return jnp.where(found, merge(totals, their_table[at]), totals), None

        return host_visitors(visit, table[slots], (ordered, table), None, self.axis_name)[0]


def _segment_sum(values: Array, slots: Array, num_segments: int) -> Array:
    """Adding one row at a time drifts in a large class, so that is first added in parts.

    A class has as many slots as rows, from its first on, and the parts take some of those.
    """
    add, rows = functools.partial(jax.ops.segment_sum, num_segments=num_segments), len(values)
    if rows <= 2**12:
        return add(values, slots)
    parts = jnp.minimum(add(jnp.ones_like(slots), slots)[slots], math.isqrt(rows))
    own = slots + jnp.arange(rows, dtype=slots.dtype) % parts
    return add(add(values, own), jnp.zeros_like(slots).at[own].set(slots))


def _first_position(ordered: list[Array], labels: list[Array]) -> Array:
    """`searchsorted` for labels of several words."""
    if len(labels) == 1:
        return jnp.searchsorted(ordered[0], labels[0], method="scan_unrolled")
    rows = len(ordered[0])

    def halve(step: Array, before: Array) -> Array:
        further = before + jnp.asarray(2 ** (rows.bit_length() - 1) >> step, before.dtype)
        is_less = jnp.zeros_like(before, bool)
        for words, word in zip(ordered[::-1], labels[::-1], strict=True):
            theirs = words[jnp.minimum(further, rows) - 1]
            is_less = (theirs < word) | ((theirs == word) & is_less)
        return jnp.where(is_less & (further <= rows), further, before)

    start = varying_like(jnp.zeros(len(labels[0]), jnp.int32), (ordered, labels))
    return lax.fori_loop(0, rows.bit_length(), halve, start)
