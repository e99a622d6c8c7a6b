"""The first part of a word: predicted labels whose mistakes do not depend on the secret."""

from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float, Int

from jaxpriv.release.balance import Strata, chi_squared, make_strata, minimise
from jaxpriv.release.code import context, label_chances
from jaxpriv.stats.leak import Cells

# What a unit of χ² costs in accuracy. At 0 the labels are the best predictions.
STRICTNESS = (0.0, 0.3, 1.0, 2.0, 4.0, 8.0, 30.0)
_STEPS, _RATE = 80, 0.1
_FIRST_SHARPNESS = 2.0
_PRIOR_ROWS = 2.0


def fit_labellings(
    logits: Sequence[np.ndarray], targets: np.ndarray, cells: Cells
) -> list[list[np.ndarray]]:
    """A `Code.labelling` for each of `STRICTNESS`, from rows that the reader has not seen."""
    strata = make_strata(cells)
    by_target = [
        np.asarray(_fit_target(context(logits, i), logits[i], truth, strata))
        for i, truth in enumerate(targets.T)
    ]
    return [list(each) for each in zip(*by_target, strict=True)]


@jax.jit
def _fit_target(
    known: Float[Array, "n context"],
    logits: Float[Array, "n k"],
    truth: Int[Array, " n"],
    strata: Strata,
) -> Float[Array, "strictness context k+1"]:
    start = jnp.zeros((known.shape[1], 1 + logits.shape[1])).at[0, 0].set(jnp.log(_FIRST_SHARPNESS))

    def tighten(looser: Array, strictness: Array) -> tuple[Array, Array]:
        def loss(weights: Array) -> Array:
            released = label_chances(weights, known, logits)
            accuracy = jnp.take_along_axis(released, truth[:, None], axis=1).mean()
            prior = _PRIOR_ROWS * jnp.sum((weights - start) ** 2) / len(truth)
            # Gaps no larger than sampling makes them are not worth any accuracy.
            shown, by_chance = chi_squared(released, strata)
            leaked = jax.nn.relu(shown - jax.lax.stop_gradient(by_chance))
            return strictness * leaked - accuracy + prior

        weights = minimise(loss, looser, _STEPS, _RATE)
        return weights, weights

    return jax.lax.scan(tighten, start, jnp.array(STRICTNESS))[1]
