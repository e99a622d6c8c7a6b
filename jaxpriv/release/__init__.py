"""What every way of making templates offers, and the paper's defences as one of them."""

from typing import Any, NamedTuple, Protocol

import numpy as np
from jaxtyping import Array, Float, Int

from jaxpriv._training import defence
from jaxpriv.config import DefenceConfig


class Mechanism(Protocol):
    """Standardised features to templates, and templates to the targets' classes."""

    @property
    def template_size(self) -> int: ...

    @property
    def draw_shape(self) -> tuple[int, ...] | None:
        """Of the uniform numbers that the key gives each row. None if it needs none."""

    def templates(self, features: Float[Array, "n d"], draws: Array) -> Float[Array, "n size"]:
        """A pure function, as is `predict`."""

    def predict(self, templates: Float[Array, "n size"]) -> Int[Array, "n targets"]: ...

    def could_make(self, templates: np.ndarray) -> np.ndarray:
        """For each row, False if it is certainly no template of this mechanism."""


class Obfuscation(NamedTuple):
    """An obfuscator, if there is one, and the classifier of its templates."""

    settings: DefenceConfig
    classes: tuple[int, ...]
    params: Any
    template_size: int
    draw_shape: None = None

    def templates(self, features: Float[Array, "n d"], draws: Any = None) -> Float[Array, "n size"]:
        return defence.obfuscate(self.settings, self.params, features)

    def predict(self, templates: Float[Array, "n size"]) -> Int[Array, "n targets"]:
        return defence.best_classes(self.settings, self.classes, self.params, templates)

    def could_make(self, templates: np.ndarray) -> np.ndarray:
        return np.ones(len(templates), bool)
