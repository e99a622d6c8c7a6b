"""The floor and the quick decoder. Each returns a function from row numbers to uint8 images."""

from collections.abc import Callable

import numpy as np
from scipy import sparse

from jaxpriv.audit.views import Views
from jaxpriv.stats.splits import Split

Decoder = Callable[[np.ndarray], np.ndarray]

_HIDDEN = 512
_MAX_COMPONENTS = 1024
_PENALTIES = np.logspace(-4, 3, 15)
_CHUNK = 512


def mean_decoder(images: np.ndarray, combination: np.ndarray, train: np.ndarray) -> Decoder:
    """Draws the mean training image of the row's targets, or of all rows for unseen targets."""
    seen, slot = np.unique(combination[train], return_inverse=True)
    sums = np.zeros((len(seen), images[0].size))
    for part in _chunks(np.arange(len(train))):
        member = (np.ones(len(part), np.float32), (slot[part], np.arange(len(part))))
        pixels = images[train[part]].reshape(len(part), -1)
        sums += sparse.csr_array(member, shape=(len(seen), len(part))) @ pixels
    means = np.vstack([sums / np.bincount(slot)[:, None], sums.sum(axis=0) / len(train)])
    pictures = to_pixels(means).reshape(-1, *images.shape[1:])
    slot_of = np.full(combination.max() + 1, len(seen))
    slot_of[seen] = np.arange(len(seen))
    return lambda rows: pictures[slot_of[combination[rows]]]


def quick_decoder(
    views: Views, images: np.ndarray, floor: Decoder, split: Split, rng: np.random.Generator
) -> Decoder:
    """Ridge regression from whitened features and a random ReLU layer to what the floor misses.

    It has a closed form, so it needs no compiling, cannot fail to converge, and with features that
    hold nothing falls back to the floor. The validation rows choose the penalty.
    """
    leading = views.leading(_MAX_COMPONENTS)
    leading /= max(float(np.sqrt(leading.var(axis=0).sum())), 1e-12)
    kernel = rng.standard_normal((leading.shape[1], _HIDDEN), np.float32)
    hidden = np.maximum(leading @ kernel + rng.standard_normal(_HIDDEN, np.float32) / 2, 0)
    x = np.hstack([views.whitened[:, :_MAX_COMPONENTS], hidden])
    x -= x[split.train].mean(axis=0)

    def moments(rows: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        cross = np.zeros((x.shape[1], images[0].size), np.float32)
        for part in _chunks(rows):
            cross += x[part].T @ (images[part].astype("f4") - floor(part)).reshape(len(part), -1)
        inputs = x[rows].astype(np.float64)
        return inputs.T @ inputs / len(rows), cross / len(rows)

    (gram, cross), (held_gram, held_cross) = moments(split.train), moments(split.validation)
    strength, axes = np.linalg.eigh(gram)
    # In the eigenbasis a penalty only rescales rows, so each one's error costs no pass over pixels.
    cross = axes.T.astype(np.float32) @ cross
    linear = np.einsum("ij,ij->i", cross, axes.T.astype(np.float32) @ held_cross)
    quadratic = (axes.T @ held_gram @ axes) * (cross @ cross.T)
    gain = min(
        (1 / (strength + penalty) for penalty in _PENALTIES),
        key=lambda gain: gain @ quadratic @ gain - 2 * gain @ linear,
    )
    inputs = x @ (axes * gain).astype(np.float32)
    return lambda rows: to_pixels(
        floor(rows) + (inputs[rows] @ cross).reshape(-1, *images.shape[1:])
    )


def to_pixels(values: np.ndarray) -> np.ndarray:
    return np.clip(np.rint(values), 0, 255).astype(np.uint8)


def _chunks(rows: np.ndarray) -> list[np.ndarray]:
    return np.array_split(rows, -(-len(rows) // _CHUNK))
