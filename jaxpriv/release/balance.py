"""What both parts of a code are trained with: a count of the leak, and a descent."""

from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float, Int

from jaxpriv.stats.leak import Cells
from jaxpriv.stats.splits import combine

_DOUBTFUL_PEOPLE = 5  # A cell of this many people has half its say.


class Strata(NamedTuple):
    """Groups of rows, within each of which the private classes are to look alike.

    Both numberings are below the number of rows, so that one program serves any grouping.

    Attributes:
        weight: Makes the private classes equally common in each combination of the targets.
        cell: A private class within a stratum.
    """

    weight: Float[Array, " n"]
    stratum: Int[Array, " n"]
    cell: Int[Array, " n"]


def make_strata(cells: Cells, words: np.ndarray | None = None) -> Strata:
    """The combinations of the targets, each divided by the ``words`` that are released already."""
    counts, people = cells.count(), cells.people
    trust = people / (people + _DOUBTFUL_PEOPLE)
    share = counts.sum(axis=1, keepdims=True) / counts.sum() / cells.classes
    weight = (share * trust / np.maximum(counts, 1)).ravel()[cells.cell]
    stratum = combine(cells.combination) if words is None else combine(cells.combination, words)
    return Strata(*jax.device_put([weight, stratum, combine(stratum, cells.secret)]))


def chi_squared(chances: Float[Array, "n k"], strata: Strata) -> tuple[Array, Array]:
    """How far the private classes' shares of k answers differ, and how far sampling makes them.

    For two classes, the answers' leak is at most chance + √χ² / 2.
    """

    def total(values: Array, groups: Array) -> Array:
        return jax.ops.segment_sum(values, groups, len(groups))[groups]

    weight = strata.weight[:, None]
    in_stratum, in_cell = total(weight, strata.stratum), total(weight, strata.cell)
    usual = total(weight * chances, strata.stratum) / in_stratum
    gap = total(weight * chances, strata.cell) / in_cell - usual
    # The floor keeps an answer that nobody gives from ruling the sum.
    scale = weight / (jax.lax.stop_gradient(usual) + 0.1 / chances.shape[1])
    sampling = (weight / in_cell - weight / in_stratum) * (chances - usual) ** 2
    return jnp.sum(scale * gap**2), jnp.sum(scale * sampling)


def minimise(loss: Callable[[Any], Array], start: Any, steps: int, rate: float) -> Any:
    """Adam on all rows at once, with a cosine decay."""
    tx = optax.adam(optax.cosine_decay_schedule(rate, steps), b2=0.95)

    def step(_: int, state: tuple[Any, Any]) -> tuple[Any, Any]:
        params, opt_state = state
        updates, opt_state = tx.update(jax.grad(loss)(params), opt_state)
        return optax.apply_updates(params, updates), opt_state

    return jax.lax.fori_loop(0, steps, step, (start, tx.init(start)))[0]
