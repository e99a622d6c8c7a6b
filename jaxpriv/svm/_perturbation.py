"""Objective perturbation, for pure ε: one draw of noise tilts the loss, which is then minimised.

Steps of descent would each pay their own ε. This follows Chaudhuri, Monteleoni and Sarwate (2011),
with the second, small noise by which Iyengar et al. (2019) allow for an inexact minimum.
"""

import math
from fractions import Fraction

import numpy as np
from scipy import special
from scipy.sparse.linalg import LinearOperator, cg

from jaxpriv.errors import JaxprivError
from jaxpriv.svm._mechanism import ROW_LENGTH, WHOLE_SHARE, Mechanism, blocks, clip_rows

_OUTPUT_SHARE = Fraction(1, 200)
_MOST_CURVATURE_SHARE = 0.1
_GRID = 2**32  # Steps of the tilt in a gradient of 1.
_WEIGHT_GRID = 2**10  # Steps of the second noise in the distance at which the search may stop.
_OUTPUT_NOISE = 0.005  # What the second noise should do to a score.
_MOST_STEPS = 200
_PENALTY_PER_NOISE = 0.6


def affordable_width(width: int, mass: float, classes: int, epsilon: float) -> int:
    """The noise grows with the root of the width, so few rows are better off with fewer columns."""
    fewer = max(32, 0.04 * mass * epsilon / (classes if classes > 2 else 1))
    return round(fewer) if fewer < width / 2 else width


def minimise(
    rows: np.ndarray,
    codes: np.ndarray,
    shares: np.ndarray,
    classes: int,
    penalty: float,
    mass: float,
    mechanism: Mechanism,
) -> np.ndarray:
    """Spends what the mechanism has left. The arguments are those of `descend`."""
    width, free = rows.shape[1], classes if classes > 2 else 1
    reach = math.floor(max(1, 0.65 * math.sqrt(width)) * ROW_LENGTH) / ROW_LENGTH
    for block in blocks(*rows.shape):  # To an L1 norm within that, and an L2 norm within 1.
        rows[block] = clip_rows(rows[block], reach * ROW_LENGTH, order=1) / ROW_LENGTH
    # Two classes need one vector of weights. With more, a record pulls one up and the others down.
    sensitivity, curvature = (2 * reach, 1.0) if free > 1 else (reach, 0.25)
    penalty = max(
        penalty,
        _PENALTY_PER_NOISE * sensitivity * mechanism.deviation(mechanism.left),
        curvature * mechanism.deviation(_MOST_CURVATURE_SHARE) / math.sqrt(2),
        1e-6,
    )
    mechanism.spend(curvature / penalty)
    size = width * free
    steps = math.ceil(sensitivity * _GRID) + size
    (tilt,) = mechanism.noise((width, free), steps, mechanism.left - _OUTPUT_SHARE, count=1)

    noise_per_gradient = mechanism.deviation(_OUTPUT_SHARE) * 2 * math.sqrt(size) / penalty
    # Half of it is left for the tilt's grid and for rounding, which the floor keeps far smaller.
    floor = (8 * math.sqrt(size) + mass / 16) / _GRID
    tolerance = max(_OUTPUT_NOISE / max(noise_per_gradient, 5), floor)
    objective = _Objective(rows, codes, shares / WHOLE_SHARE, penalty, tilt / _GRID)
    unit = tolerance / penalty / _WEIGHT_GRID
    whole = np.rint(_newton(objective, tolerance / 2) / unit).astype(np.int64)
    apart = 2 * (math.ceil(_WEIGHT_GRID * math.sqrt(size)) + size)
    weights = mechanism.release(whole, apart, _OUTPUT_SHARE) * unit
    return weights if free > 1 else np.hstack([-weights, weights]) / 2


class _Objective:
    """``Σ weight · log Σ_k exp(s_k - s_y + margin · [k ≠ y]) + penalty |w|² / 2 + tilt · w``.

    The loss is the multi-class hinge with its maximum softened, since the proof needs it smooth.
    """

    def __init__(
        self,
        rows: np.ndarray,
        codes: np.ndarray,
        weights: np.ndarray,
        penalty: float,
        tilt: np.ndarray,
    ) -> None:
        self.rows, self.weights, self.penalty, self.tilt = rows, weights[:, None], penalty, tilt
        self.margin = 2 + math.log(tilt.shape[1]) / 2
        self.own = codes[:, None] == (np.arange(tilt.shape[1]) if tilt.shape[1] > 1 else 1)

    def scores(self, w: np.ndarray) -> np.ndarray:
        return np.concatenate(
            [self.rows[block].astype(float) @ w for block in blocks(*self.rows.shape)]
        )

    def probabilities(self, scores: np.ndarray) -> np.ndarray:
        if scores.shape[1] == 1:
            return special.expit(scores + self.margin * (1 - 2 * self.own))
        return special.softmax(scores - self.margin * self.own, axis=1)

    def pulls(self, scores: np.ndarray) -> np.ndarray:
        return self.weights * (self.probabilities(scores) - self.own)

    def gradient(self, w: np.ndarray, scores: np.ndarray) -> np.ndarray:
        pulls, parts = self.pulls(scores), blocks(*self.rows.shape)
        return (
            sum(self.rows[b].astype(float).T @ pulls[b] for b in parts)
            + self.penalty * w
            + self.tilt
        )

    def hessian(self, scores: np.ndarray) -> LinearOperator:
        """In float32, since it only steers."""
        p = self.probabilities(scores).astype(np.float32)
        weighted = (self.weights * p).astype(np.float32)

        def times(flat: np.ndarray) -> np.ndarray:
            moves = self.rows @ flat.reshape(self.tilt.shape).astype(np.float32)
            moves = weighted * (moves - np.einsum("ik,ik->i", p, moves)[:, None])
            return (moves.T @ self.rows).T.ravel() + self.penalty * flat

        return LinearOperator((self.tilt.size,) * 2, times, dtype=float)


def _newton(objective: _Objective, tolerance: float) -> np.ndarray:
    """Weights at which the gradient's L2 norm is within the tolerance."""
    w = np.zeros(objective.tilt.shape)
    for _ in range(_MOST_STEPS):
        scores = objective.scores(w)
        gradient = objective.gradient(w, scores)
        if np.linalg.norm(gradient) <= tolerance:
            return w
        step = cg(objective.hessian(scores), -gradient.ravel(), rtol=0.05)[0].reshape(w.shape)
        moves, start = objective.scores(step), np.vdot(gradient, step)
        # By slopes, since near the minimum the loss's own rounding hides what a step gains.
        for length in 0.5 ** np.arange(40):
            of_penalty = np.vdot(objective.penalty * (w + length * step) + objective.tilt, step)
            if np.vdot(objective.pulls(scores + length * moves), moves) + of_penalty < -0.2 * start:
                break
        w = w + length * step
    raise JaxprivError("The search for the minimum did not end. Lower C, or use a delta above 0.")
