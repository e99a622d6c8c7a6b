"""What the mathematics of a tile and the back ends know of each other."""

import dataclasses
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

Tree = Any

# Past this the matrix products are nearly all of the cost, and fusing has nothing left to save.
WIDEST_FUSED_ROW = 256
NO_EXPONENT = -1e30  # Adds nothing to a sum of exponentials, and unlike -inf makes no NaN.


class Rows(NamedTuple):
    """A block of rows.

    Attributes:
        matrices: `(n, d)` arrays. A tile sees the inner products of their rows.
        vectors: A pytree of `(n,)` arrays, integers or of the dtype that sums are taken in.
        live: `(n,)` integers, 0 for a row that pairs with no other. None if all rows do.
    """

    matrices: dict[str, Any]
    vectors: Tree
    live: Array | None

    @property
    def size(self) -> int:
        return len(jax.tree.leaves(self)[0])

    def with_vectors(self, **vectors: Tree) -> "Rows":
        return self._replace(vectors=self.vectors | vectors)


class Terms(NamedTuple):
    """What pairs contribute, either for one tile or totalled for each row.

    Attributes:
        scalars: Per tile, one number per pair. Totalled, reduced over each row.
        weighted: Per tile, symmetric weights for the matrix of the same name. Totalled,
            `weights @ matrix`.
    """

    scalars: dict[str, Any]
    weighted: dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Tile:
    """The mathematics of one pass over all pairs.

    Attributes:
        terms: Elementwise `(inner products, anchors' vectors, others' vectors, paired) -> Terms`.
            `paired` is false for pairs that do not exist, and None if all do. Their inner
            products are finite, and their vectors may hold anything.
        symmetric: Whether the scalars stay the same when anchor and other trade places.
        total: How scalars are totalled. `"logsumexp"` is in base 2.
        pooled: Symmetric sums for which it is all the same which row of a pair is credited.
        one_sided: Whether the scalars are wanted for the rows alone, between two blocks.
    """

    terms: Callable[[dict[str, Array], Tree, Tree, Array | None], Terms]
    symmetric: bool = True
    total: Literal["sum", "max", "logsumexp"] = "sum"
    pooled: frozenset[str] = frozenset()
    one_sided: bool = False

    def between(
        self, products: dict[str, Array], anchors: Rows, others: Rows, distinct: Array | None
    ) -> Terms:
        """The terms of two blocks whose vectors have been spread over the tile.

        `distinct` is false where a row meets itself, and None if none does.
        """
        flags = both(anchors.live, others.live)
        live = None if flags is None else flags != 0
        return self.terms(products, anchors.vectors, others.vectors, both(distinct, live))

    def reduce(self, scalars: Array, axis: int, keepdims: bool = False) -> Array:
        if self.total != "logsumexp":
            return (jnp.max if self.total == "max" else jnp.sum)(scalars, axis, keepdims=keepdims)
        largest = jnp.max(scalars, axis, keepdims=keepdims)
        spread = lax.broadcast_in_dim(largest, scalars.shape, [0, 1] if keepdims else [1 - axis])
        return largest + jnp.log2(jnp.sum(jnp.exp2(scalars - spread), axis, keepdims=keepdims))

    def merge(self, left: Tree, right: Tree) -> Tree:
        merge = {"sum": jnp.add, "max": jnp.maximum, "logsumexp": _log_add_exp2}[self.total]
        return jax.tree.map(merge, left, right)  # type: ignore[arg-type]

    @property
    def identity(self) -> float:
        return {"sum": 0.0, "max": -jnp.inf, "logsumexp": NO_EXPONENT}[self.total]

    def outputs(self, rows: Rows, others: Rows | None = None) -> Terms:
        """The names and dtypes of the terms, for a back end that allocates before it computes."""
        products = {
            name: jax.ShapeDtypeStruct((), sum_dtype(matrix.dtype))
            for name, matrix in rows.matrices.items()
        }
        vectors = rows.vectors, (others or rows).vectors
        vectors = jax.tree.map(lambda v: jax.ShapeDtypeStruct((), v.dtype), vectors)
        return jax.eval_shape(self.terms, products, *vectors, None)


def _log_add_exp2(left: Array, right: Array) -> Array:
    """`jnp.logaddexp2` in operations that the fused kernels have."""
    largest = jnp.maximum(left, right)
    return largest + jnp.log2(jnp.exp2(left - largest) + jnp.exp2(right - largest))


def unfusable(rows: Rows) -> str | None:
    """Why no fused kernel takes `rows`, if none does."""
    if any(leaf.dtype == jnp.float64 for leaf in jax.tree.leaves(rows)):
        return "has no float64"
    if any(matrix.shape[1] > WIDEST_FUSED_ROW for matrix in rows.matrices.values()):
        return f"takes rows of at most {WIDEST_FUSED_ROW} values"
    return None


def sum_dtype(dtype: Any) -> Any:
    """The dtype that products of `dtype` are summed in."""
    wide = jnp.int32 if jnp.issubdtype(dtype, jnp.integer) else jnp.float32
    return jnp.promote_types(dtype, wide)


def contract(left: Array, right: Array, axes: tuple[int, int]) -> Array:
    """A matrix product that never rounds its inputs to TF32 or bfloat16."""
    return lax.dot_general(
        left,
        right,
        (((axes[0],), (axes[1],)), ((), ())),
        precision=lax.Precision.HIGHEST if left.dtype.itemsize >= 4 else lax.Precision.DEFAULT,
        preferred_element_type=sum_dtype(left.dtype),
    )


def both(first: Array | None, second: Array | None) -> Any:
    """Logical and, where None is true everywhere."""
    if first is None or second is None:
        return second if first is None else first
    return first & second


def only(condition: Array | None, values: Array, otherwise: float = 0.0) -> Array:
    """`values` where `condition` holds, which None does everywhere."""
    return values if condition is None else jnp.where(condition, values, otherwise)


def live_flags(where: Array | None) -> Array | None:
    return None if where is None else where.astype(jnp.int32)


def pad_rows(rows: Rows, size: int) -> Rows:
    """Fills `rows` up to `size` with rows that pair with no other."""
    if size == rows.size:
        return rows
    if rows.live is None:
        rows = rows._replace(
            live=jnp.ones_like(jax.tree.leaves(rows)[0], jnp.int32, shape=(rows.size,))
        )
    return append_zero_rows(rows, size - rows.size)


def append_zero_rows(arrays: Tree, extra: int) -> Tree:
    return jax.tree.map(lambda a: jnp.pad(a, [(0, extra)] + [(0, 0)] * (a.ndim - 1)), arrays)


def rebuild(model: Tree, leaves: Any) -> Tree:
    return jax.tree.unflatten(jax.tree.structure(model), leaves)


def round_up(value: int, multiple: int) -> int:
    return -(-value // multiple) * multiple


def label_words(labels: Array) -> list[Array]:
    """Integer labels as int32 vectors, all equal exactly where the labels are."""
    if labels.dtype.itemsize <= 4:
        return [labels.astype(jnp.int32)]
    return list(lax.bitcast_convert_type(labels, jnp.int32).T)


def same_label(anchor: list[Array], other: list[Array]) -> Any:
    """Compares two results of `label_words`. None if there are no words, so that all match."""
    same = None
    for mine, theirs in zip(anchor, other, strict=True):
        same = both(same, mine == theirs)
    return same


def power_of_two_near(magnitude: Array) -> Array:
    """A divisor that brings `magnitude` into [1, 2) without rounding anything; 1 for zero."""
    info = jnp.finfo(magnitude.dtype)
    bits = lax.bitcast_convert_type(lax.stop_gradient(magnitude), f"int{info.bits}")
    power = lax.bitcast_convert_type(bits >> info.nmant << info.nmant, magnitude.dtype)
    # The reciprocal, which XLA may multiply by, has to be a normal number too.
    return jnp.where(power == 0, 1, jnp.minimum(power, 1 / info.tiny))
