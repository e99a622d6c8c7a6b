"""Arithmetic on whole numbers, in which the sensitivities hold exactly.

The numbers are stored as floats, so that BLAS multiplies them, and are kept small enough that
nothing rounds. A row's result therefore depends neither on the other rows nor on its place.
"""

from collections.abc import Iterator

import numpy as np

ROW_LENGTH = 2**11
# By Cauchy-Schwarz, no partial sum of a row times a column then reaches float32's 2**24.
_COLUMN_LENGTH = 2**13 - 1
_PEAK = 2**14
_BLOCK_VALUES = 2**17


def blocks(count: int, width: int, values: int = _BLOCK_VALUES) -> Iterator[slice]:
    """Slices of ``count`` rows, each of about ``values`` values."""
    rows = max(1, values // width)
    return (slice(start, start + rows) for start in range(0, count, rows))


def lengths(whole: np.ndarray, order: int = 2) -> np.ndarray:
    """Each row's L1 or L2 norm, rounded up. Exact for norms up to 2**26."""
    whole = whole.astype(np.float64, copy=False)
    if order == 1:
        return np.abs(whole).sum(axis=1)
    return np.ceil(np.sqrt(np.einsum("ij,ij->i", whole, whole)))


def clip_rows(values: np.ndarray, limit: float | np.ndarray, order: int = 2) -> np.ndarray:
    """Rounds to whole numbers, then shrinks each row to a norm of at most the whole ``limit``.

    The last rounding is towards zero, so it cannot take a row past the limit again.
    """
    whole = np.rint(values, dtype=np.float64)
    length = np.maximum(lengths(whole, order), 1)
    whole *= np.minimum(limit, length)[:, None]
    whole /= length[:, None]
    return np.trunc(whole, out=whole)


def directions(values: np.ndarray) -> np.ndarray:
    """Each row scaled to whole numbers with an L2 norm just under ``ROW_LENGTH``. Zero stays."""
    peak = np.abs(values).max(axis=1, keepdims=True).astype(np.float64)
    return clip_rows(values * (_PEAK / np.maximum(peak, 1e-30)), ROW_LENGTH)


def round_columns(matrix: np.ndarray) -> tuple[np.ndarray, float]:
    """Whole numbers and their unit, such that float32 products with `directions` are exact."""
    unit = max(np.linalg.norm(matrix, axis=0).max(), 1e-30) / _COLUMN_LENGTH
    return clip_rows(matrix.T / unit, _COLUMN_LENGTH).T.astype(np.float32), float(unit)
