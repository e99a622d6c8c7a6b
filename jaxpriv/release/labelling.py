"""The first part of a word: predicted labels whose mistakes do not depend on the secret."""

from collections.abc import Sequence
from typing import NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxpriv.release.balance import Strata, chi_squared, make_strata, minimise
from jaxpriv.release.code import context, label_chances
from jaxpriv.stats.leak import Cells

_STEPS, _RATE = 80, 0.1
_PRIOR_ROWS = 2.0


class Path(NamedTuple):
    """A sequence of fits, each of which starts from the last.

    Attributes:
        penalties: What a unit of χ² costs in accuracy. At 0 the labels are the best predictions.
    """

    first_sharpness: float
    penalties: tuple[float, ...]


TIGHTENING = Path(2.0, (0.0, 0.3, 1.0, 2.0, 4.0, 8.0, 30.0))
# Sharp labels have no gradient where the reader is sure, and those rows may be the ones to blur.
LOOSENING = Path(0.1, (100.0, 30.0, 12.0, 6.0, 3.0, 2.0, 1.5))

# The reader's logits of some rows, their classes of the targets, and their cells.
Rows = tuple[Sequence[np.ndarray], np.ndarray, Cells]


def fit_labellings(path: Path, parts: Sequence[Rows]) -> list[list[np.ndarray]]:
    """A `Code.labelling` for each penalty, which balances each of the ``parts`` by itself.

    The first holds rows that the reader has not seen, and its accuracy alone counts.
    """
    strata = [make_strata(cells) for _, _, cells in parts]
    by_target = []
    for i, truth in enumerate(parts[0][1].T):
        read = [(context(logits, i), logits[i]) for logits, _, _ in parts]
        by_target.append(np.asarray(_fit_target(path, read, truth, strata)))
    return [list(each) for each in zip(*by_target, strict=True)]


@jax.jit
def _fit_target(
    path: Path,
    read: list[tuple[Float[Array, "_ context"], Float[Array, "_ k"]]],
    truth: Int[Array, " n"],
    strata: list[Strata],
) -> Float[Array, "penalties context k+1"]:
    known, logits = read[0]
    start = (
        jnp.zeros((known.shape[1], 1 + logits.shape[1])).at[0, 0].set(jnp.log(path.first_sharpness))
    )

    def fit(last: Array, penalty: Array) -> tuple[Array, Array]:
        def loss(weights: Array) -> Array:
            released = [label_chances(weights, *part) for part in read]
            accuracy = jnp.take_along_axis(released[0], truth[:, None], axis=1).mean()
            prior = _PRIOR_ROWS * jnp.sum((weights - start) ** 2) / len(truth)
            # Gaps no larger than sampling makes them are not worth any accuracy.
            gaps = map(chi_squared, released, strata)
            leaked = sum(jax.nn.relu(shown - jax.lax.stop_gradient(luck)) for shown, luck in gaps)
            return penalty * leaked - accuracy + prior

        weights = minimise(loss, last, _STEPS, _RATE)
        return weights, weights

    return jax.lax.scan(fit, start, jnp.array(path.penalties))[1]
