"""The two forms in which attackers see the features. Neither looks at a label."""

import functools
from collections.abc import Callable, Iterator
from typing import NamedTuple

import numpy as np

from jaxpriv.memory import require_memory

_CHUNK = 2048
_BLOCK_VALUES = 2**23
_TAIL = 0.002
# Variances below this share of the largest are the rounding of float64, not directions of the data.
_RANK_TOLERANCE = 4e-15

Blocks = Callable[[], Iterator[np.ndarray]]


class Views(NamedTuple):
    raw: np.ndarray  # The user's columns, each scaled to unit variance.
    whitened: np.ndarray  # Principal components, largest first, each scaled to unit variance.
    spread: np.ndarray  # The components' standard deviations before that scaling.

    def leading(self, count: int) -> np.ndarray:
        """The largest components at their own scale: distances between raw rows, but cheaper."""
        return self.whitened[:, :count] * self.spread[:count]


def make_views(features: np.ndarray) -> Views:
    """Works in float64, where a direction a millionth the size of the others survives."""
    n, d = features.shape
    # The features, both views, and the square that is decomposed with its work space.
    least = features.nbytes + 4 * n * (d + min(n, d)) + 32 * min(n, d) ** 2
    require_memory(least, f"an audit of {n:,} × {d:,} features")
    sample = features[:: -(-len(features) // _CHUNK)]
    low, high = np.quantile(sample, [_TAIL, 1 - _TAIL], axis=0).astype(features.dtype)
    rare = low == high
    # Without clipping, one wild row would squash the rest of its column to nothing.
    clipped = np.clip(features, np.where(rare, -np.inf, low), np.where(rare, np.inf, high))
    raw = np.concatenate([block.astype(np.float32) for block in _standardiser(clipped)()])
    del clipped
    return Views(raw, *_whiten(_standardiser(features), n, d))


def _standardiser(features: np.ndarray) -> Blocks:
    """A few rows at a time, since all of them in float64 would take twice the features' memory."""
    size = np.maximum(features.max(axis=0), -features.min(axis=0)).astype(np.float64).clip(1e-300)

    def blocks(mean: np.ndarray | float, deviation: np.ndarray | float) -> Iterator[np.ndarray]:
        rows = max(1, _BLOCK_VALUES // features.shape[1])
        for start in range(0, len(features), rows):
            block = features[start : start + rows] / size  # Keeps the squares in range.
            block -= features[0] / size  # Makes a constant column exactly zero.
            block -= mean
            block /= deviation
            yield block

    mean = sum(block.sum(axis=0) for block in blocks(0, 1)) / len(features)
    variance = sum(np.einsum("ij,ij->j", each, each) for each in blocks(mean, 1)) / len(features)
    return functools.partial(blocks, mean, np.where(variance > 0, np.sqrt(variance), 1))


def _whiten(blocks: Blocks, n: int, d: int) -> tuple[np.ndarray, np.ndarray]:
    if d <= n:
        products = sum(block.T @ block for block in blocks())
    else:
        products = (columns := np.concatenate(list(blocks()))) @ columns.T
        del columns
    variance, axes = np.linalg.eigh(products / n)
    keep = np.flatnonzero(variance > _RANK_TOLERANCE * variance[-1])[::-1]
    if len(keep) == 0:
        return np.zeros((n, 1), np.float32), np.ones(1, np.float32)
    spread, axes = np.sqrt(variance[keep]), axes[:, keep]
    if d <= n:
        whitened = np.concatenate([(b @ (axes / spread)).astype(np.float32) for b in blocks()])
    else:
        whitened = np.ascontiguousarray(axes * np.sqrt(n), np.float32)
    return whitened, spread.astype(np.float32)
