"""Fixed features of one image: nothing in them is learned, or depends on another image."""

import functools
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import joblib
import numpy as np
from jax.scipy.ndimage import map_coordinates

SIDE = 28
_BATCH = 64
_WAVELET_SIDE = 5


def image_features(images: np.ndarray, coarse: bool) -> np.ndarray:
    """Rows of unit length, for float32 images ``(n, height, width, channels)`` from 0 to 1.

    ``coarse`` keeps only a small histogram, for noise that grows with the number of features.
    """

    def describe(start: int) -> np.ndarray:
        batch = images[start : start + _BATCH]
        padded = np.pad(batch, [(0, _BATCH - len(batch)), (0, 0), (0, 0), (0, 0)])
        return np.asarray(_describe_each(padded, coarse))[: len(batch)]

    with ThreadPoolExecutor(joblib.cpu_count()) as pool:
        return np.concatenate(list(pool.map(describe, range(0, len(images), _BATCH))))


@functools.partial(jax.jit, static_argnums=1)
def _describe_each(images: jax.Array, coarse: bool) -> jax.Array:
    # A loop runs the same instructions for every image. Under vmap, the rounding could depend on
    # an image's place in the batch, and so on whether another record is present.
    return jax.lax.map(functools.partial(_describe, coarse=coarse), images)


def _describe(image: jax.Array, coarse: bool) -> jax.Array:
    height, width, channels = image.shape
    cells = int(np.clip(max(height, width) // 2, 2, 5 if coarse else 7))
    image = jax.image.resize(image, (SIDE, SIDE, channels), "linear")
    grey = image.mean(axis=2)
    edges = _even_out(_pool(_edges(_straighten(grey), 8 if coarse else 12), cells))
    if coarse:
        return edges
    texture = _even_out(_pool(_wavelet_moduli(grey, 8), cells))
    shades = _pool(image.swapaxes(1, 2), 2 * cells, blur=0.3).reshape(cells, 2, cells, -1)
    shades = _even_out(shades.swapaxes(1, 2).reshape(cells, cells, -1))
    return _unit(jnp.concatenate([edges, 0.8 * texture, 0.5 * shades]))


def _straighten(grey: jax.Array) -> jax.Array:
    """Centres whatever differs from the border, takes out its slant and evens its size."""
    figure = grey - jnp.median(jnp.stack([grey[0], grey[-1], grey[:, 0], grey[:, -1]])[:, 1::5])
    mass = jnp.abs(figure) / (jnp.abs(figure).sum() + 1e-6)
    middle = (SIDE - 1) / 2
    place = jnp.arange(SIDE) - middle
    by_row, by_column = mass.sum(axis=1), mass.sum(axis=0)
    y, x = by_row @ place, by_column @ place
    tall, wide = by_row @ (place - y) ** 2 + 0.1, by_column @ (place - x) ** 2 + 0.1
    slant = (place - y) @ mass @ (place - x) / tall
    rows = jnp.broadcast_to(place[:, None] * jnp.sqrt(tall) / 6, (SIDE, SIDE))
    # The width is evened only in part, since a narrow shape says something.
    columns = place * (jnp.maximum(wide - slant**2 * tall, 0.1) / 25) ** 0.3 + slant * rows
    return map_coordinates(figure, [rows + y + middle, columns + x + middle], order=1)


def _edges(grey: jax.Array, count: int) -> jax.Array:
    """The gradient's size, shared among the nearest of ``count`` directions."""
    padded = jnp.pad(grey, 1)
    across = (padded[1:-1, 2:] - padded[1:-1, :-2])[:, None]
    down = (padded[2:, 1:-1] - padded[:-2, 1:-1])[:, None]
    angles = np.arange(count)[:, None] * 2 * np.pi / count
    along = across * np.cos(angles) + down * np.sin(angles)
    return jnp.maximum(along - jnp.sqrt(across**2 + down**2) * np.cos(1.2 * angles[1]), 0)


def _wavelet_moduli(grey: jax.Array, count: int) -> jax.Array:
    """The first layer of a scattering transform: the moduli of ``count`` Morlet wavelets."""
    reach = _WAVELET_SIDE // 2
    y, x = np.indices((_WAVELET_SIDE, _WAVELET_SIDE)) - reach
    angles = np.arange(count)[:, None, None] * np.pi / count
    along, across = x * np.cos(angles) + y * np.sin(angles), y * np.cos(angles) - x * np.sin(angles)
    window = np.exp(-(along**2 + across**2 / 4) / (2 * 0.8**2))
    window /= window.sum(axis=(1, 2), keepdims=True)
    wave = np.exp(0.75j * np.pi * along)
    wavelets = window * (wave - (window * wave).sum(axis=(1, 2), keepdims=True))
    # The convolution as one product with a banded matrix, which is faster on so small an image.
    shifts = np.stack([np.eye(SIDE, k=offset) for offset in range(-reach, reach + 1)])
    banded = np.einsum("cyx,xwv->yvcw", np.concatenate([wavelets.real, wavelets.imag]), shifts)
    padded = jnp.pad(grey, ((reach, reach), (0, 0)))
    strips = jnp.hstack([padded[row : row + SIDE] for row in range(_WAVELET_SIDE)])
    squares = (strips @ banded.reshape(_WAVELET_SIDE * SIDE, -1)) ** 2
    return jnp.sqrt(sum(jnp.split(squares, 2, axis=1))).reshape(SIDE, count, SIDE)


def _pool(maps: jax.Array, cells: int, blur: float = 0.5) -> jax.Array:
    """Gaussian averages of maps ``(height, channels, width)``, as ``(cells, cells, channels)``."""
    distance = (np.arange(SIDE) + 0.5) * cells / SIDE - (np.arange(cells)[:, None] + 0.5)
    weights = np.exp(-((distance / blur) ** 2) / 2)
    weights /= weights.sum(axis=1, keepdims=True)
    return jnp.einsum("jw,icw->ijc", weights, jnp.einsum("ih,hcw->icw", weights, maps))


def _even_out(cells: jax.Array) -> jax.Array:
    """Square roots, with faint cells raised towards the strong ones, as one unit vector."""
    energy = cells.mean(axis=2, keepdims=True)
    return _unit((jnp.sqrt(cells) * (energy + 0.1 * energy.mean() + 1e-9) ** -0.3).ravel())


def _unit(vector: jax.Array) -> jax.Array:
    return vector / (jnp.linalg.norm(vector) + 1e-9)
