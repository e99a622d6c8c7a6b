"""How the hand-written gradient passes join JAX's differentiation."""

import functools
from collections.abc import Callable
from typing import Any, NoReturn

import jax
import jax.numpy as jnp
from jax import Array
from jax.custom_derivatives import SymbolicZero
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir

from jaxpriv.losses._kernels import ring
from jaxpriv.losses._kernels.tile import Tree, rebuild


def sum_of_shares(share: Callable[[Tree], Array], inputs: Tree, axis_name: ring.AxisName) -> Array:
    """Adds up each device's scalar `share(inputs)`, differentiably in either mode.

    The kernels have reverse rules only. A scalar's forward derivative is its gradient's inner
    product with the tangent, and JAX transposes that back into the gradient.
    """
    leaves, structure = jax.tree.flatten(inputs)

    def own_share(leaves: Any) -> Array:
        # Shares that `shard_map` knows to be equal would be differentiated as one.
        return ring.varying_like(share(jax.tree.unflatten(structure, leaves)), leaves)

    @jax.custom_jvp
    def total(*leaves: Array) -> Array:
        return ring.sum_over(own_share(leaves), axis_name)

    @functools.partial(total.defjvp, symbolic_zeros=True)
    def total_jvp(leaves: Any, tangents: Any) -> tuple[Array, Array]:
        moving = {k: t for k, t in enumerate(tangents) if not isinstance(t, SymbolicZero)}
        leaves = differentiable_once(leaves)

        def share_of(moved: dict[int, Array]) -> Array:
            return own_share([moved.get(k, x) for k, x in enumerate(leaves)])

        value, gradients = jax.value_and_grad(share_of)({k: leaves[k] for k in moving})
        slope = sum((jnp.sum(gradients[k] * t) for k, t in moving.items()), jnp.zeros_like(value))
        return ring.sum_over(value, axis_name), ring.sum_over(slope, axis_name)

    return total(*leaves)


def differentiable_once(tree: Tree) -> Tree:
    """Marks the inputs of a gradient pass, whose own derivative would come out wrong."""
    return rebuild(tree, _once.bind(*jax.tree.leaves(tree)))


def _refuse_second_derivative(primals: Any, tangents: Any) -> NoReturn:
    raise NotImplementedError("jaxpriv's losses have first derivatives only")


# An identity. As a `custom_jvp` it would lose its rule under `jax.checkpoint`.
_once = Primitive("jaxpriv_differentiable_once")
_once.multiple_results = True
_once.def_impl(lambda *arrays: arrays)
_once.def_abstract_eval(lambda *types: types)
mlir.register_lowering(_once, lambda context, *values: values)
batching.primitive_batchers[_once] = lambda arrays, axes: (_once.bind(*arrays), axes)
ad.primitive_jvps[_once] = _refuse_second_derivative
