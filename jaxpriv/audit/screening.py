"""Finds the few columns and products on which boosted trees should spend their time."""

import numpy as np

from jaxpriv.audit.lesson import Lesson

_BINS = 16
_MAX_ROWS = 8192
_MAX_PAIR_COLUMNS = 2048
_MAX_PAIR_CLASSES = 8
_COLUMNS, _PAIRS, _DIRECTIONS = 64, 4, 4
_POWER_STEPS = 12


def screen(view: np.ndarray, lesson: Lesson) -> np.ndarray:
    """A narrow matrix for all rows, chosen on training rows only.

    It holds the columns whose histograms differ most between classes, and what differs most
    between the classes' second moments: products of two columns, and directions. Greedy trees do
    not find an XOR of two columns among hundreds; its product stands out at once.
    """
    # Heavy rows first, so that a cap on the rows costs a rare class nothing.
    rng = np.random.default_rng(lesson.seed)
    picked = np.argsort(rng.exponential(size=len(lesson.train)) / lesson.weight)[:_MAX_ROWS]
    x, secret = view[lesson.train[picked]], lesson.secret[picked]
    cell = lesson.combination[lesson.train[picked]] * lesson.classes + secret
    cell_weight = np.bincount(
        lesson.combination[lesson.train] * lesson.classes + lesson.secret, lesson.weight
    )
    weight = cell_weight[cell] / np.bincount(cell)[cell]

    ranked = np.argsort(-_histogram_differences(x, secret, weight), kind="stable")
    paired = np.sort(ranked[:_MAX_PAIR_COLUMNS])
    pairs, directions = _moment_differences(x.take(paired, axis=1), secret, weight, rng)
    first, second = paired[pairs]
    axes = np.zeros((view.shape[1], directions.shape[1]), np.float32)
    axes[paired] = directions
    columns = np.unique(np.concatenate([ranked[:_COLUMNS], first, second]))
    return np.hstack([view[:, columns], view[:, first] * view[:, second], view @ axes])


def _histogram_differences(x: np.ndarray, secret: np.ndarray, weight: np.ndarray) -> np.ndarray:
    """Pearson's χ² between the class and each column's quantile."""
    edges = np.sort(x[:512], axis=0)
    bins = np.zeros(x.shape, np.uint8)
    for edge in edges[np.arange(1, _BINS) * len(edges) // _BINS]:
        bins += x >= edge
    classes = secret.max() + 1
    counts = np.stack(
        [np.bincount(secret * _BINS + column, weight, classes * _BINS) for column in bins.T]
    ).reshape(-1, classes, _BINS)
    expected = counts.sum(1, keepdims=True) * counts.sum(2, keepdims=True) / weight.sum()
    return np.sum((counts - expected) ** 2 / np.maximum(expected, 1e-12), axis=(1, 2))


def _moment_differences(
    x: np.ndarray, secret: np.ndarray, weight: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Pairs of columns, shape (2, pairs), and directions whose products depend on the class."""
    pooled = secret % _MAX_PAIR_CLASSES
    moments = []
    for rows in (pooled == value for value in np.unique(pooled)):
        scaled = x[rows] * np.sqrt(weight[rows] / weight[rows].sum()).astype(np.float32)[:, None]
        moments.append(scaled.T @ scaled)
    differences = np.stack(moments) - np.mean(moments, axis=0)
    strength = np.triu(np.sum(differences**2, axis=0), k=1).ravel()
    count = min(_PAIRS, len(strength))
    pairs = np.unravel_index(np.argpartition(-strength, count - 1)[:count], differences.shape[1:])

    directions = rng.standard_normal((x.shape[1], _DIRECTIONS), np.float32)
    for _ in range(_POWER_STEPS):
        directions = np.linalg.qr((differences @ (differences @ directions)).sum(axis=0))[0]
    return np.stack(pairs), directions
