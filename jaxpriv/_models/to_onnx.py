"""Translates a traced JAX function into ONNX, so that no model's mathematics is written twice.

It knows the primitives that our models use, with a symbolic number of rows. jax2onnx would know
more, but could not be imported beside jax 0.12.2 and flax 0.12.12.
"""

import hashlib
import itertools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax
import numpy as np
from jax.extend.core import Literal
from onnx import helper, numpy_helper

from jaxpriv.errors import JaxprivError

OPSET, IR_VERSION = 17, 8
_MOST_BYTES = 2**31 - 2**24  # Of a protocol buffer, less room for the nodes.
_END = 2**31 - 1


class Value(NamedTuple):
    """A tensor of the graph, with the shape that JAX knows it to have."""

    name: str
    shape: tuple[Any, ...]
    dtype: np.dtype


def to_onnx(function: Callable, inputs: dict[str, jax.ShapeDtypeStruct], output: str) -> bytes:
    """The first axis of each input, and of the one output, is the same symbolic size."""
    traced = jax.make_jaxpr(function)(*inputs.values())
    arguments = [Value(name, each.shape, each.dtype) for name, each in inputs.items()]
    graph = _Graph(arguments[0])
    (result,) = graph.call(traced, arguments)
    graph.nodes.append(helper.make_node("Identity", [result.name], [output]))
    if sum(array.nbytes for array in graph.arrays.values()) > _MOST_BYTES:
        raise JaxprivError("These weights are more than the 2 GB that one ONNX file holds.")

    def described(value: Value) -> Any:
        kind = helper.np_dtype_to_tensor_dtype(value.dtype)
        return helper.make_tensor_value_info(value.name, kind, ["rows", *value.shape[1:]])

    weights = [numpy_helper.from_array(array, name) for name, array in graph.arrays.items()]
    ends = list(map(described, arguments)), [described(result._replace(name=output))]
    return helper.make_model(
        helper.make_graph(graph.nodes, "jaxpriv", *ends, weights),
        ir_version=IR_VERSION,
        opset_imports=[helper.make_opsetid("", OPSET)],
    ).SerializeToString()


_ELEMENTWISE = {
    **{name: name.title() for name in "abs add and cos div erf exp log max min mul".split()},  # noqa: SIM905
    **{name: name.title() for name in "neg not or pow sign sin sqrt sub tanh".split()},  # noqa: SIM905
    "eq": "Equal",
    "ge": "GreaterOrEqual",
    "gt": "Greater",
    "le": "LessOrEqual",
    "logistic": "Sigmoid",
    "lt": "Less",
}
_IDENTITIES = {"copy", "copy_p", "optimization_barrier", "stop_gradient"}
_CALLS = {"closed_call": "call_jaxpr", "custom_jvp_call": "call_jaxpr", "jit": "jaxpr"}


class _Graph:
    """Collects nodes. A method `_name` translates the primitive of that name."""

    def __init__(self, first_input: Value) -> None:
        self.nodes: list[Any] = []
        self.arrays: dict[str, np.ndarray] = {}
        self.rows = first_input.shape[0]
        self.row_count = self.node("Shape", first_input, end=1)

    def node(self, kind: str, *inputs: Value | str, **attributes: Any) -> str:
        name = f"v{len(self.nodes)}"
        names = [each if isinstance(each, str) else each.name for each in inputs]
        self.nodes.append(helper.make_node(kind, names, [name], **attributes))
        return name

    def constant(self, values: Any, dtype: Any = np.int64) -> Value:
        """Equal constants are stored once, as an unrolled loop's weights are."""
        array = np.asarray(values, dtype)
        content = repr((array.shape, array.dtype)).encode() + array.tobytes()
        name = f"c{hashlib.sha256(content).hexdigest()[:16]}"
        self.arrays[name] = array
        return Value(name, array.shape, array.dtype)

    def call(self, closed: Any, arguments: Sequence[Value]) -> list[Value]:
        jaxpr = closed.jaxpr
        consts = zip(jaxpr.constvars, closed.consts, strict=True)
        known = {var: self.constant(value, var.aval.dtype) for var, value in consts}
        known |= dict(zip(jaxpr.invars, arguments, strict=True))

        def read(var: Any) -> Value:
            return (
                self.constant(var.val, var.aval.dtype) if isinstance(var, Literal) else known[var]  # type: ignore[attr-defined]
            )

        for equation in jaxpr.eqns:
            found = self.translate(equation, list(map(read, equation.invars)))
            for var, each in zip(equation.outvars, found, strict=True):
                name = each if isinstance(each, str) else each.name
                known[var] = Value(name, var.aval.shape, var.aval.dtype)
        return list(map(read, jaxpr.outvars))

    def translate(self, equation: Any, inputs: list[Value]) -> Sequence[Value | str]:
        name, params = equation.primitive.name, equation.params
        if name in _IDENTITIES:
            return inputs
        if name in _CALLS:
            return self.call(params[_CALLS[name]], inputs)
        if name in _ELEMENTWISE:
            return [self.node(_ELEMENTWISE[name], *inputs)]
        if not hasattr(self, f"_{name}"):
            raise NotImplementedError(f"JAX's {name} has no translation into ONNX.")
        found = getattr(self, f"_{name}")(equation.outvars[0].aval, *inputs, **params)
        return found if equation.primitive.multiple_results else [found]

    def shaped(self, x: Value | str, shape: Sequence[Any]) -> str:
        sizes = [-1 if jax.export.is_symbolic_dim(size) else size for size in shape]
        if 0 in sizes:  # No size can be inferred beside it.
            return self.node("Reshape", x, self.sizes(shape), allowzero=1)
        return self.node("Reshape", x, self.constant(sizes))

    def sizes(self, shape: Sequence[Any]) -> str:
        def size(value: Any) -> Value | str:
            if not jax.export.is_symbolic_dim(value):
                return self.constant([value])
            return self.node("Mul", self.row_count, self.constant([int(value // self.rows)]))

        return self.node("Concat", *map(size, shape), axis=0)

    def cast(self, x: Value | str, dtype: Any) -> str:
        return self.node("Cast", x, to=helper.np_dtype_to_tensor_dtype(np.dtype(dtype)))

    def transposed(self, x: Value | str, order: Sequence[int]) -> Value | str:
        return x if list(order) == sorted(order) else self.node("Transpose", x, perm=list(order))

    def part(self, x: Value | str, axis: int, start: int, stop: int, step: int = 1) -> str:
        return self.node("Slice", x, *(self.constant([k]) for k in (start, stop, axis, step)))

    def _reshape(self, out: Any, x: Value, **_: Any) -> str:
        return self.shaped(x, out.shape)

    _squeeze = _reshape

    def _broadcast_in_dim(self, out: Any, x: Value, broadcast_dimensions: Any, **_: Any) -> str:
        own = dict(zip(broadcast_dimensions, x.shape, strict=True))
        shape = tuple(own.get(axis, 1) for axis in range(out.ndim))
        shaped = self.shaped(x, shape)
        return shaped if shape == out.shape else self.node("Expand", shaped, self.sizes(out.shape))

    def _transpose(self, out: Any, x: Value, permutation: Any) -> Value | str:
        return self.transposed(x, permutation)

    def _concatenate(self, out: Any, *parts: Value, dimension: int) -> str:
        return self.node("Concat", *parts, axis=dimension)

    def _stack(self, out: Any, *parts: Value, axis: int) -> str:
        parts_ = (self.node("Unsqueeze", part, self.constant([axis])) for part in parts)
        return self.node("Concat", *parts_, axis=axis)

    def _split(self, out: Any, x: Value, sizes: Any, axis: int) -> list[str]:
        edges = itertools.pairwise(itertools.accumulate(sizes, initial=0))
        return [self.part(x, axis, start, stop) for start, stop in edges]

    def _unstack(self, out: Any, x: Value, axis: int) -> list[str]:
        return [self.node("Gather", x, self.constant(k), axis=axis) for k in range(x.shape[axis])]

    def _slice(
        self, out: Any, x: Value, start_indices: Any, limit_indices: Any, strides: Any
    ) -> str:
        stops = [_END if a == b else a for a, b in zip(limit_indices, x.shape, strict=True)]
        axes = range(out.ndim)
        return self.node(
            "Slice", x, *map(self.constant, (start_indices, stops, axes, strides or [1] * out.ndim))
        )

    def _rev(self, out: Any, x: Value, dimensions: Any) -> str:
        (axis,) = dimensions
        return self.part(x, axis, -1, -_END, -1)

    def _pad(self, out: Any, x: Value, value: Value, padding_config: Any) -> Value | str:
        before, after, between = zip(*padding_config, strict=True)
        assert not any(between)
        return (
            self.node("Pad", x, self.constant(before + after), value) if any(before + after) else x
        )

    def _gather(self, out: Any, x: Value, at: Value, **params: Any) -> str:
        """Only windows along one axis, which is what indexing makes."""
        (axis,) = params["dimension_numbers"].start_index_map
        window = self.constant(range(params["slice_sizes"][axis]), at.dtype)
        places = self.node("Add", self.shaped(at, [-1, 1]), window)
        return self.shaped(self.node("Gather", x, places, axis=axis), out.shape)

    def _iota(self, out: Any, dimension: int, **_: Any) -> Value:
        return self.constant(np.indices(out.shape)[dimension], out.dtype)

    def _convert_element_type(self, out: Any, x: Value, **_: Any) -> Value | str:
        return x if x.dtype == out.dtype else self.cast(x, out.dtype)

    def _dim_as_value(self, out: Any, dim: Any) -> str:
        return self.cast(self.shaped(self.sizes([dim]), []), out.dtype)

    def _select_n(self, out: Any, which: Value, if_false: Value, if_true: Value) -> str:
        return self.node("Where", which, if_true, if_false)

    def _ne(self, out: Any, x: Value, y: Value) -> str:
        return self.node("Not", self.node("Equal", x, y))

    def _is_finite(self, out: Any, x: Value) -> str:
        return self.node("Less", self.node("Abs", x), self.constant(np.inf, x.dtype))

    def _rsqrt(self, out: Any, x: Value, **_: Any) -> str:
        return self.node("Reciprocal", self.node("Sqrt", x))

    def _square(self, out: Any, x: Value) -> str:
        return self.node("Mul", x, x)

    def _integer_pow(self, out: Any, x: Value, y: int) -> str:
        return self.node("Pow", x, self.constant(y, x.dtype))

    def _reduce_sum(self, out: Any, x: Value, axes: Any, **_: Any) -> str:
        return self.node("ReduceSum", x, self.constant(axes), keepdims=0, noop_with_empty_axes=1)

    def _reduce_max(self, out: Any, x: Value, axes: Any, **_: Any) -> str:
        return self.node("ReduceMax", x, axes=list(axes), keepdims=0)

    def _reduce_and(self, out: Any, x: Value, axes: Any) -> str:
        least = self.node("ReduceMin", self.cast(x, np.int32), axes=list(axes), keepdims=0)
        return self.cast(least, bool)

    def _argmax(self, out: Any, x: Value, axes: Any, **_: Any) -> str:
        return self.cast(self.node("ArgMax", x, axis=axes[0], keepdims=0), out.dtype)

    def _cumsum(self, out: Any, x: Value, axis: int, reverse: bool) -> str:
        return self.node("CumSum", x, self.constant(axis), reverse=int(reverse))

    def _dot_general(self, out: Any, x: Value, y: Value, dimension_numbers: Any, **_: Any) -> str:
        summed, batch = dimension_numbers

        def as_matrices(side: int, value: Value) -> Value | str:
            free = [a for a in range(len(value.shape)) if a not in (*summed[side], *batch[side])]
            groups = (summed[side], free) if side else (free, summed[side])
            shape = [value.shape[axis] for axis in batch[side]]
            shape += [math.prod(value.shape[axis] for axis in group) for group in groups]
            return self.shaped(
                self.transposed(value, [*batch[side], *groups[0], *groups[1]]), shape
            )

        return self.shaped(self.node("MatMul", as_matrices(0, x), as_matrices(1, y)), out.shape)

    def _conv_general_dilated(
        self, out: Any, x: Value, kernel: Value, **params: Any
    ) -> Value | str:
        layout, (before, after) = params["dimension_numbers"], zip(*params["padding"], strict=True)
        operands = self.transposed(x, layout.lhs_spec), self.transposed(kernel, layout.rhs_spec)
        maps = self.node("Conv", *operands, strides=params["window_strides"], pads=before + after)
        return self.transposed(maps, np.argsort(layout.out_spec).tolist())

    def _scan(
        self, out: Any, *inputs: Value, jaxpr: Any, length: int, **params: Any
    ) -> list[Value]:
        """Unrolled. Ours have a few steps, and give only their carry."""
        assert not params["reverse"]
        carried = len(jaxpr.out_avals)
        whole = sum(x.shape == aval.shape for x, aval in zip(inputs, jaxpr.in_avals, strict=True))
        consts, carry = inputs[: whole - carried], list(inputs[whole - carried : whole])
        for step in range(length):
            slices = [
                Value(self.node("Gather", x, self.constant(step), axis=0), x.shape[1:], x.dtype)
                for x in inputs[whole:]
            ]
            carry = self.call(jaxpr, [*consts, *carry, *slices])
        return carry
