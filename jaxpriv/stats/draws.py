"""Draws from the chances of a code's words."""

from typing import Any


def draw_words(chances: Any, draws: Any) -> Any:
    """The word that each row's uniform draw falls on, for NumPy's arrays or JAX's."""
    upto = chances.cumsum(axis=1)
    return (upto[:, :-1] <= draws[:, None] * upto[:, -1:]).sum(axis=1)
