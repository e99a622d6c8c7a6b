"""The two forms in which attackers see the features. Neither looks at a label."""

from typing import NamedTuple

import numpy as np

_CHUNK = 2048
_TAIL = 0.002
# Variances below this share of the largest are the rounding of float64, not directions of the data.
_RANK_TOLERANCE = 4e-15


class Views(NamedTuple):
    raw: np.ndarray  # The user's columns, each scaled to unit variance.
    whitened: np.ndarray  # Principal components, largest first, each scaled to unit variance.
    spread: np.ndarray  # The components' standard deviations before that scaling.

    def leading(self, count: int) -> np.ndarray:
        """The largest components at their own scale: distances between raw rows, but cheaper."""
        return self.whitened[:, :count] * self.spread[:count]


def make_views(features: np.ndarray) -> Views:
    """Works in float64, where a direction a millionth the size of the others survives."""
    sample = features[:: -(-len(features) // _CHUNK)]
    low, high = np.quantile(sample, [_TAIL, 1 - _TAIL], axis=0).astype(features.dtype)
    rare = low == high
    # Without clipping, one wild row would squash the rest of its column to nothing.
    clipped = np.clip(features, np.where(rare, -np.inf, low), np.where(rare, np.inf, high))
    raw = _standardise(clipped).astype(np.float32)
    return Views(raw, *_whiten(_standardise(features)))


def _standardise(features: np.ndarray) -> np.ndarray:
    size = np.maximum(np.abs(features).max(axis=0).astype(np.float64), 1e-300)
    columns = features / size  # Keeps the squares in range.
    columns -= columns[0].copy()  # Makes a constant column exactly zero.
    columns -= columns.mean(axis=0)
    deviation = np.sqrt(np.einsum("ij,ij->j", columns, columns) / len(columns))
    columns /= np.where(deviation > 0, deviation, 1)
    return columns


def _whiten(columns: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    n, d = columns.shape
    variance, axes = np.linalg.eigh((columns.T @ columns if d <= n else columns @ columns.T) / n)
    keep = np.flatnonzero(variance > _RANK_TOLERANCE * variance[-1])[::-1]
    if len(keep) == 0:
        return np.zeros((n, 1), np.float32), np.ones(1, np.float32)
    spread = np.sqrt(variance[keep])
    whitened = columns @ (axes[:, keep] / spread) if d <= n else axes[:, keep] * np.sqrt(n)
    return np.ascontiguousarray(whitened, np.float32), spread.astype(np.float32)
