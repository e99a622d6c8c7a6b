"""Passes blocks of rows round the devices of a mapped axis."""

from collections.abc import Callable, Hashable

import jax
from jax import Array, lax

from jaxpriv.kernels.tile import Tree

AxisName = Hashable | None


def device_count(axis_name: AxisName) -> int:
    return 1 if axis_name is None else lax.axis_size(axis_name)


def sum_over(values: Array, axis_name: AxisName) -> Array:
    return values if axis_name is None else lax.psum(values, axis_name)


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
    to_next = [(device, (device + 1) % count) for device in range(count)]

    def step(carry: Tree, inputs: Tree) -> tuple[Tree, Tree]:
        totals, visitor = carry
        following = lax.ppermute(visitor, axis_name, to_next)
        totals, output = visit(totals, visitor, inputs)
        return (totals, following), output

    first = lax.ppermute(block, axis_name, to_next)
    (totals, _), outputs = lax.scan(step, (totals, first), per_visit, length=count - 1)
    return totals, outputs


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
