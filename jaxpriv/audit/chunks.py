"""Runs a compiled function over any number of rows without compiling it again."""

from collections.abc import Callable

import numpy as np
from numpy.typing import ArrayLike


def in_chunks(
    function: Callable[[np.ndarray], ArrayLike], rows: np.ndarray, size: int
) -> np.ndarray:
    """One result per row number, from calls on exactly `size` of them. The last is padded."""
    chunks = np.resize(rows, (-(-len(rows) // size), size))
    return np.concatenate([np.asarray(function(chunk)) for chunk in chunks])[: len(rows)]
