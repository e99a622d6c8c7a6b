"""SSIM, MS-SSIM and PSNR of pairs of images, from dm-pix."""

from functools import partial

import jax
import jax.numpy as jnp
import numpy as np

from jaxpriv.audit.chunks import in_chunks

MEASURES = ("ssim", "ms_ssim", "psnr")

_WINDOW = 11
_SCALE_WEIGHTS = np.array([0.0448, 0.2856, 0.3001, 0.2363, 0.1333])  # Wang et al., 2003.
_MAX_PSNR = 100.0  # Equal images would give infinity, which JSON cannot hold.
_BATCH = 32


def count_scales(height: int, width: int) -> int:
    """How many of MS-SSIM's five scales hold a whole window. Images are never padded."""
    return int(np.clip((min(height, width) // _WINDOW).bit_length(), 1, len(_SCALE_WEIGHTS)))


def compare_images(
    first: np.ndarray, second: np.ndarray, *, value_range: tuple[float, float]
) -> dict[str, np.ndarray]:
    """Each measure for each pair of images, shape (n, h, w, c), whose range the caller states."""
    low, high = value_range

    def compare(rows: np.ndarray) -> jax.Array:
        return _compare(*((x[rows].astype("f4") - low) / (high - low) for x in (first, second)))

    scores = in_chunks(compare, np.arange(len(first)), _BATCH).astype(float)
    return dict(zip(MEASURES, scores.T, strict=True))


@jax.jit
def _compare(first: jax.Array, second: jax.Array) -> jax.Array:
    import dm_pix  # Only audits with images need it.

    side = min(first.shape[1:3])
    ssim = partial(dm_pix.ssim, filter_size=min(_WINDOW, side - 1 + side % 2))
    single, psnr = ssim(first, second), jnp.minimum(dm_pix.psnr(first, second), _MAX_PSNR)
    weights = _SCALE_WEIGHTS[: count_scales(*first.shape[1:3])]
    terms = []
    for _ in weights[:-1]:
        # A huge k1 sets SSIM's luminance factor to 1, leaving contrast and structure.
        terms.append(ssim(first, second, k1=1e4))
        first, second = _halve(first), _halve(second)
    terms.append(ssim(first, second))
    multiscale = jnp.prod(jnp.maximum(jnp.stack(terms, 1), 0) ** (weights / weights.sum()), axis=1)
    return jnp.stack([single, multiscale, psnr], axis=1)


def _halve(images: jax.Array) -> jax.Array:
    n, height, width, channels = images.shape
    even = images[:, : height // 2 * 2, : width // 2 * 2]
    return even.reshape(n, height // 2, 2, width // 2, 2, channels).mean(axis=(2, 4))
