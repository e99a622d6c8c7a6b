"""The only way from the data to a model: whole-number sums, with noise that is accounted for."""

import functools
import math
import numbers
import os
import warnings
from collections.abc import Iterator
from fractions import Fraction
from typing import Any, NamedTuple

import numpy as np
from sklearn.utils import check_random_state

from jaxpriv.errors import JaxprivError
from jaxpriv.svm import grid, noise

# Grid steps added to a Gaussian's scale. They make the discrete Gaussian a post-processing of the
# continuous one to within 1e-76 a draw, so that the continuous one's accounting holds.
SMOOTHING = 3
# Covers that remainder, and the tolerance of the accountant's search.
_SAFETY = 1 + 1e-6
MIN_EPSILON, MAX_EPSILON = 1e-4, 1e6


class Release(NamedTuple):
    """``repeats`` sums of this sensitivity, each with noise of this scale, in grid steps."""

    sensitivity: int
    scale: int
    repeats: int


def check_guarantee(epsilon: Any, delta: Any = 0.0) -> None:
    if not is_number(epsilon) or not (MIN_EPSILON <= epsilon <= MAX_EPSILON or epsilon == math.inf):
        raise JaxprivError(
            f"epsilon must be positive, from {MIN_EPSILON:g} to {MAX_EPSILON:g}, or inf for no "
            f"privacy; got {epsilon!r}."
        )
    if not is_number(delta) or not 0 <= delta < 1:
        raise JaxprivError(f"delta must be at least 0 and below 1, such as 1e-5; got {delta!r}.")


def is_number(value: Any) -> bool:
    return isinstance(value, numbers.Real) and not isinstance(value, bool)


def random_bytes(random_state: Any) -> noise.RandomBytes:
    """The system's cryptographic source, or with a warning a seeded one."""
    if random_state is None:
        return os.urandom
    warnings.warn(
        "This fit is not private: whoever knows random_state can take the noise out again. "
        "Leave it at None for a model that will be shared.",
        stacklevel=3,
    )
    return check_random_state(random_state).bytes


@functools.cache
def gaussian_mu(epsilon: float, delta: float) -> float:
    """The greatest sensitivity over deviation at which a Gaussian mechanism is (ε, δ)-private."""
    import dp_accounting

    with np.errstate(divide="ignore"):
        return 1 / (dp_accounting.get_sigma_gaussian(epsilon, delta) * _SAFETY)


def gaussian_epsilon(mu: float, delta: float) -> float:
    """The inverse of `gaussian_mu`."""
    import dp_accounting

    with np.errstate(divide="ignore"):
        return float(dp_accounting.get_epsilon_gaussian(1 / mu, delta)) if mu else 0.0


class Mechanism:
    """Hands out one fit's (ε, δ) in shares that add up to at most 1.

    With δ > 0 the noise is Gaussian, sensitivities are L2 norms and the shares divide μ². With
    δ = 0 it is Laplace, they are L1 norms and the shares divide ε.
    """

    def __init__(self, epsilon: float, delta: float, source: noise.RandomBytes) -> None:
        self.order = 2 if delta else 1
        self.releases: list[Release] = []
        self.left = Fraction(1)
        self._source = source
        self._strength = gaussian_mu(epsilon, delta) if delta and epsilon < math.inf else epsilon

    def deviation(self, share: float | Fraction) -> float:
        """The standard deviation of the noise that a share buys, at a sensitivity of 1."""
        if self.order == 1:
            return math.sqrt(2) / (self._strength * share)
        return 1 / (self._strength * math.sqrt(share))

    def release(self, total: np.ndarray, sensitivity: int, share: float | Fraction) -> np.ndarray:
        """An int64 sum plus noise, as floats. One record moves it by at most ``sensitivity``."""
        (draws,) = self.noise(total.shape, sensitivity, share, count=1)
        return (total + draws).astype(np.float64)

    def noise(
        self, shape: tuple[int, ...], sensitivity: int, share: float | Fraction, count: int
    ) -> Iterator[np.ndarray]:
        """Spends a share on the noise for ``count`` sums, each of which may follow the last."""
        share = Fraction(share)
        if not 0 < share <= self.left:
            raise RuntimeError(f"A share of {float(share)} with {float(self.left)} left.")
        self.left -= share
        if self._strength == math.inf:
            return (np.zeros(shape, np.int64) for _ in range(count))
        power = (sensitivity / Fraction(self._strength)) ** self.order * count / share
        scale = math.ceil(power)
        if self.order == 2:
            scale = math.isqrt(scale) + 1 + SMOOTHING
        if scale > noise.MAX_SCALE:
            raise JaxprivError("epsilon is too small for so many features and steps.")
        self.releases.append(Release(sensitivity, scale, count))
        return self._draw(shape, scale, count)

    def _draw(self, shape: tuple[int, ...], scale: int, count: int) -> Iterator[np.ndarray]:
        sample = noise.discrete_gaussian if self.order == 2 else noise.discrete_laplace
        size = math.prod(shape)
        for block in grid.blocks(count, size):  # Small draws are far cheaper together.
            sums = len(range(count)[block])
            yield from sample(self._source, scale, sums * size).reshape(sums, *shape)
