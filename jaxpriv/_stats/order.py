"""Whether numbers measure something, or only name classes."""

import numpy as np
from scipy import sparse

_FEWEST_ROWS, _FEWEST_VALUES, _SHUFFLES = 5, 8, 30


def are_nominal(numbers: np.ndarray, features: np.ndarray, rng: np.random.Generator) -> bool:
    """Whether the features of neighbouring numbers differ beyond doubt, and as much as any others.

    This is von Neumann's ratio on each number's mean features, less what shuffled rows give.
    """
    _, inverse, counts = np.unique(numbers, return_inverse=True, return_counts=True)
    rows = np.flatnonzero(counts[inverse] >= _FEWEST_ROWS)
    _, value, counts = np.unique(numbers[rows], return_inverse=True, return_counts=True)
    if len(counts) < _FEWEST_VALUES:
        return False

    def gaps(rows: np.ndarray) -> np.ndarray:
        """The mean squared distance between neighbours' means, and between any two."""
        shape = len(counts), len(features)
        shares = (1 / counts[value]).astype(np.float32)
        means = sparse.csr_array((shares, (value, rows)), shape) @ features
        # Rare numbers have noisy means.
        weights = 1 / (1 / counts[1:] + 1 / counts[:-1])
        near = np.average(np.square(np.diff(means, axis=0)).sum(axis=1), weights=weights)
        spread = np.square(means - np.average(means, axis=0, weights=counts)).sum(axis=1)
        return np.array([near, 2 * np.average(spread, weights=counts)])

    by_chance = np.array([gaps(rng.permutation(rows)) for _ in range(_SHUFFLES)])
    near, any_two = gaps(rows) - by_chance.mean(axis=0)
    return bool(near > 8 * by_chance[:, 0].std() and near > any_two / 2)
