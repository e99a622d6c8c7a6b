"""From the user's rows to the rows that the SVM separates, by a map fixed before any is seen."""

import dataclasses
import math
from typing import Any, Self

import numpy as np

from jaxpriv.errors import JaxprivError
from jaxpriv.svm._mechanism import blocks
from jaxpriv.svm.inputs import Bounds

_MAX_CHANNELS = 16
_MAX_FREQUENCIES = 200_000_000
_BLOCK_VALUES = 2**21
# A normal draw is stored as int8 in these steps, and a value from 0 to 1 in those.
_FREQUENCY_STEPS, _VALUE_STEPS = 32, 2**16
_PHASES = 4096
_COSINES = np.cos(np.arange(_PHASES) * 2 * np.pi / _PHASES).astype(np.float32)


@dataclasses.dataclass(frozen=True)
class FeatureMap:
    """Clips and scales; then describes images, if any; then applies the RBF kernel, if any.

    Attributes:
        bounds: Of the user's columns.
        image_shape: ``(height, width, channels)``, or None for rows that are not images.
        coarse: Whether images get few features, as pure ε needs.
        frequencies: The random Fourier features' directions, or None for the linear kernel.
        gamma: The RBF kernel's ``exp(-gamma |a - b|²)``.
    """

    bounds: Bounds
    image_shape: tuple[int, ...] | None
    coarse: bool
    frequencies: np.ndarray | None = None
    gamma: float = 0.0

    def with_rbf(self, gamma: float | None, components: int) -> Self:
        """Adds random Fourier features (Rahimi and Recht, 2007). They are public, hence seeded."""
        width = self.width
        if width * components > _MAX_FREQUENCIES:
            raise JaxprivError(
                f"{width:,} features times n_components={components:,} is past the limit of "
                f"{_MAX_FREQUENCIES:,}. Use fewer components, or the linear kernel."
            )
        draws = np.random.default_rng(0).standard_normal((width, -(-components // 2)), np.float32)
        frequencies = np.clip(np.rint(draws * _FREQUENCY_STEPS), -127, 127).astype(np.int8)
        gamma = gamma or (1.0 if self.image_shape else 6 / width)
        return dataclasses.replace(self, frequencies=frequencies, gamma=gamma)

    @property
    def only_scales(self) -> bool:
        return self.image_shape is None and self.frequencies is None

    @property
    def width(self) -> int:
        return self._map(self.bounds.low[None]).shape[1]

    @property
    def radius(self) -> float | None:
        """The length of each row of features, if that is known."""
        return None if self.only_scales else 1.0

    def __call__(self, rows: np.ndarray, spare_columns: int = 0) -> np.ndarray:
        """float32 features, followed by columns of zeros."""
        width = self.width
        features = np.zeros((len(rows), width + spare_columns), np.float32)
        for block in blocks(len(rows), max(width, rows.shape[1]), _BLOCK_VALUES):
            features[block, :width] = self._map(rows[block])
        return features

    def reported(self, rows: np.ndarray) -> np.ndarray:
        """What ``coef_`` multiplies: the user's own columns, if the model is linear in them."""
        return self.bounds.clip(rows) if self.only_scales else self(rows)

    def in_reported_units(
        self, coef: np.ndarray, intercept: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        """A linear model of the features, as one of `reported`."""
        if not self.only_scales:
            return coef, intercept
        coef = coef / self.bounds.reach
        return coef, intercept - coef @ self.bounds.origin

    def _map(self, rows: np.ndarray) -> np.ndarray:
        if self.only_scales:
            return (self.bounds.clip(rows) - self.bounds.origin) / self.bounds.reach
        values = self.bounds.scale(rows)
        if self.image_shape:
            from jaxpriv.svm._image_features import image_features

            images = values.astype(np.float32).reshape(-1, *self.image_shape)
            values = image_features(images, self.coarse)
        if self.frequencies is None:
            return values
        # Whole numbers and a table, so that no row's rounding depends on the others.
        whole = np.rint(values * _VALUE_STEPS, dtype=np.float64) @ self.frequencies
        turns = math.sqrt(2 * self.gamma) / (2 * np.pi * _VALUE_STEPS * _FREQUENCY_STEPS)
        phases = np.rint(whole * turns * _PHASES).astype(np.int64)
        waves = _COSINES[np.hstack([phases, phases - _PHASES // 4]) % _PHASES]
        return waves / math.sqrt(phases.shape[1])


def declared_shape(image_shape: Any, columns: int) -> tuple[int, ...] | None:
    """``image_shape`` as height, width and channels."""
    if image_shape is None:
        return None
    sides = tuple(image_shape) if np.ndim(image_shape) == 1 else ()
    if len(sides) not in (2, 3) or not all(
        isinstance(s, int | np.integer) and s > 0 for s in sides
    ):
        raise JaxprivError(
            f"image_shape must be (height, width) or (height, width, channels); "
            f"got {image_shape!r}."
        )
    shape = (*map(int, sides), 1)[:3]
    if shape[2] > _MAX_CHANNELS:
        raise JaxprivError(
            f"image_shape={image_shape!r} has {shape[2]} channels, and the limit is "
            f"{_MAX_CHANNELS}. Channels come last."
        )
    if math.prod(shape) != columns:
        raise JaxprivError(
            f"image_shape={image_shape!r} has {math.prod(shape):,} values, but X has {columns:,} "
            "features."
        )
    return shape
