"""Divides a loss among the devices when plain `jit` hands it arrays on a mesh."""

import dataclasses
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array

from jaxpriv.kernels import ring
from jaxpriv.kernels.backends import Placement
from jaxpriv.kernels.tile import Tree, round_up


def on_devices(
    loss: Callable[[Tree, Tree, Placement], Array],
    rows: dict[str, Array | None],
    scalars: Tree,
    placement: Placement,
    *,
    per_row: bool = False,
) -> Array:
    """Calls `loss(rows, scalars, placement)`, in a ring over the mesh if the arrays have one.

    Args:
        loss: Returns the whole batch's scalar, or with `per_row` one value for each of its rows.
        rows: Arrays with one entry per row, the mask `"where"` among them.
        scalars: Values that every device needs.
        placement: The caller's back end and mapped axis.
        per_row: What `loss` returns.
    """

    def local(rows: Tree, scalars: Tree, placement: Placement) -> Array:
        rows, scalars = ring.varying_like((rows, scalars), (rows, scalars))
        return loss(rows, scalars, placement)

    mesh = mesh_of(rows)
    axes = tuple(name for name in mesh.axis_names if name not in mesh.manual_axes)
    devices = math.prod(mesh.shape[name] for name in axes)
    if devices == 1 or placement.axis_name is not None:
        return local(rows, scalars, placement)

    count = len(jax.tree.leaves(rows)[0])
    if extra := round_up(count, devices) - count:
        where = jnp.ones(count, bool) if rows["where"] is None else rows["where"]
        rows = jax.tree.map(
            lambda a: jnp.pad(a, [(0, extra)] + [(0, 0)] * (a.ndim - 1)), {**rows, "where": where}
        )
    in_ring = dataclasses.replace(placement, axis_name=axes)
    result = jax.shard_map(
        lambda rows, scalars: local(rows, scalars, in_ring),
        mesh=mesh,
        in_specs=(jax.P(axes), jax.P()),
        out_specs=jax.P(axes) if per_row else jax.P(),
        axis_names=set(axes),
    )(rows, scalars)
    return result[:count] if per_row else result


def with_auto_axes(function: Callable[..., Array], *arguments: Tree) -> Array:
    """Lets the compiler place the arrays inside `function`, where a mesh's axes are Explicit."""
    mesh = mesh_of(arguments)
    if not mesh.explicit_axes:
        return function(*arguments)
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.sharding.auto_axes(function, axes=mesh.explicit_axes, out_sharding=jax.P())(
            *arguments
        )


def mesh_of(arrays: Tree) -> jax.sharding.AbstractMesh:
    """The mesh in force, or else the one that any of `arrays` lives on. It may be empty."""
    meshes = [jax.sharding.get_abstract_mesh()]
    meshes += [jax.typeof(array).sharding.mesh for array in jax.tree.leaves(arrays)]
    return next((mesh for mesh in meshes if not mesh.empty), meshes[0])
