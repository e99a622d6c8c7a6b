"""One tile of the walkers, in plain XLA."""

import functools

import jax
import jax.numpy as jnp
from jax import Array, lax

from jaxpriv.losses._kernels.tile import Rows, Terms, Tile, Tree, contract


class Pair:
    """The terms between two blocks.

    Attributes:
        products: The inner products, of which the `known` ones were not taken again.
    """

    BYTES = 8  # What a pair of rows takes in memory, at most.

    def __init__(
        self, tile: Tile, rows: Rows, columns: Rows, known: Tree, distinct: Array | None
    ) -> None:
        self.tile, self.rows, self.columns = tile, rows, columns
        self.products = dict(known or {})
        for name in sorted(rows.matrices.keys() - self.products.keys()):
            self.products[name] = contract(rows.matrices[name], columns.matrices[name], (1, 1))
        shape = (rows.size, columns.size)
        self.sides = [
            jax.tree.map(
                functools.partial(lax.broadcast_in_dim, shape=shape, broadcast_dimensions=[axis]),
                side._replace(matrices={}),
            )
            for axis, side in enumerate((rows, columns))
        ]
        self.scalars, weights = tile.between(self.products, self.sides[0], self.sides[1], distinct)
        self.weights = {name: w.astype(rows.matrices[name].dtype) for name, w in weights.items()}

    def evaluate(self, by_column: bool) -> tuple[Tree, Tree, Tree]:
        """The scalars' totals by row and by column, and the weights, which zeros may follow."""
        tile = self.tile
        columns = tile.by_column(self.scalars, self.products, *self.sides) if by_column else {}
        return (
            {name: tile.reduce(values, 1) for name, values in self.scalars.items()},
            {name: tile.reduce(values, 0) for name, values in columns.items()},
            self.weights,
        )

    def for_rows(self) -> Terms:
        by_row, _, weights = self.evaluate(False)
        return Terms(by_row, self.weighted_columns(weights))

    def for_both(self, transposed_rows: dict[str, Array]) -> tuple[Terms, Terms]:
        """The totals of the rows, and those of the columns with their products transposed."""
        by_row, by_column, weights = self.evaluate(True)
        by_row |= {name: 2 * by_row[name] for name in self.tile.pooled & by_row.keys()}
        return (
            Terms(by_row, self.weighted_columns(weights)),
            Terms(by_column, self.weighted_rows(weights, transposed_rows)),
        )

    def weighted_columns(self, weights: Tree) -> Tree:
        matrices = self.columns.matrices
        return {name: _product(w, matrices[name])[: self.rows.size] for name, w in weights.items()}

    def weighted_rows(self, weights: Tree, transposed: Tree) -> Tree:
        size = self.columns.size
        return {name: _product(transposed[name], w)[:, :size] for name, w in weights.items()}


def _product(left: Array, right: Array) -> Array:
    """Pads the rows to the weights, of which a slice would be a copy."""
    if (missing := len(right) - left.shape[1]) > 0:
        left = jnp.pad(left, [(0, 0), (0, missing)])
    elif missing:
        right = jnp.pad(right, [(0, -missing), (0, 0)])
    return contract(left, right, (1, 0))
