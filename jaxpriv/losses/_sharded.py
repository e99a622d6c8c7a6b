"""Divides a loss among the devices when plain `jit` hands it arrays on a mesh."""

import dataclasses
import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from jaxpriv.losses._kernels import ring
from jaxpriv.losses._kernels.backends import Placement
from jaxpriv.losses._kernels.tile import Tree, append_zero_rows

Axes = tuple[str, ...]


def on_devices(
    loss: Callable[[Tree, Tree, Placement], Array],
    rows: dict[str, Array | None],
    scalars: Tree,
    placement: Placement,
    axes: Axes,
    *,
    per_row: bool = False,
) -> Array:
    """Calls `loss(rows, scalars, placement)`, in a ring over the mesh if the arrays have one.

    Args:
        loss: Returns the whole batch's scalar, or with `per_row` one value for each of its rows.
        rows: Arrays with one entry per row, the mask `"where"` among them. Any of another length
            must come after them by name, and bring a mask of their own.
        scalars: Values that every device needs.
        placement: The caller's back end and mapped axis.
        axes: From `with_mesh_axes`.
        per_row: What `loss` returns.
    """

    def local(rows: Tree, scalars: Tree, placement: Placement) -> Array:
        device = None if placement.axis_name is None else jax.lax.axis_index(placement.axis_name)
        rows, scalars = ring.varying_like((rows, scalars), (rows, scalars, device))
        return loss(rows, scalars, placement)

    mesh = mesh_of(rows)
    devices = math.prod(mesh.shape[name] for name in axes)
    if devices == 1 or placement.axis_name is not None:
        return local(rows, scalars, placement)

    count = len(jax.tree.leaves(rows)[0])
    if count % devices and rows["where"] is None:
        rows = rows | {"where": jnp.ones(count, bool)}
    rows = jax.tree.map(lambda a: append_zero_rows(a, -len(a) % devices), rows)
    in_ring = dataclasses.replace(placement, axis_name=axes)
    result = jax.shard_map(
        lambda rows, scalars: local(rows, scalars, in_ring),
        mesh=mesh,
        in_specs=(jax.P(axes), jax.P()),
        out_specs=jax.P(axes) if per_row else jax.P(),
        axis_names=set(axes),
    )(rows, scalars)
    return result[:count] if per_row else result


def with_mesh_axes(function: Callable[..., Array], *arguments: Tree) -> Array:
    """Calls `function(axes, *arguments)` with the mesh axes that may share the work.

    Those are the Auto axes and the Explicit ones that split an argument; another may belong to an
    enclosing `vmap`. Inside `function` the compiler places the arrays on all of them.
    """
    mesh = mesh_of(arguments)
    if mesh.manual_axes:  # The caller's own `shard_map` has divided the work.
        return function((), *arguments)
    named = jax.tree.leaves(
        [tuple(jax.typeof(a).sharding.spec) for a in jax.tree.leaves(arguments)]
    )
    explicit = tuple(name for name in mesh.explicit_axes if name in named)
    bound = functools.partial(function, (*explicit, *mesh.auto_axes))
    if not explicit:
        return bound(*arguments)
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.sharding.auto_axes(bound, axes=explicit, out_sharding=jax.P())(*arguments)


def mesh_of(arrays: Tree) -> jax.sharding.AbstractMesh:
    """The mesh in force, or else the one that any of `arrays` lives on. It may be empty."""
    meshes = [jax.sharding.get_abstract_mesh()]
    meshes += [jax.typeof(array).sharding.mesh for array in jax.tree.leaves(arrays)]
    return next((mesh for mesh in meshes if not mesh.empty), meshes[0])
