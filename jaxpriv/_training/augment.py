"""Random views of images, made on the device from two matrix products and one colour map."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jaxtyping import Array, Float, PRNGKeyArray, UInt8

from jaxpriv.config import Augmentation

_LUMA = (0.299, 0.587, 0.114)
_MAX_ASPECT = 4 / 3
_MID_GREY = 127.5


def draw_rows(
    sampler: Callable[..., Array], key: PRNGKeyArray, shape: tuple[int, ...], axis_name: str | None
) -> Array:
    """This device's rows of one random array for the whole batch."""
    if axis_name is None:
        return sampler(key, shape)
    return sampler(key, (jax.lax.axis_size(axis_name), *shape))[jax.lax.axis_index(axis_name)]


def two_views(
    key: PRNGKeyArray,
    images: UInt8[Array, "n h w c"],
    settings: Augmentation,
    *,
    dtype: Any = jnp.float32,
    axis_name: str | None = None,
) -> Float[Array, "2*n h w c"]:
    """The first view of every image, then the second, as pixels in 0..255.

    A view depends on the key and on the image's row in the whole batch, not on how that batch
    is split over ``axis_name``.
    """
    n = len(images)
    draws = draw_rows(jax.random.uniform, key, (n, 2, 11), axis_name)

    def view(draw: Float[Array, "11"], planes: Float[Array, "c h w"]) -> Float[Array, "c h w"]:
        planes = _recolour(draw[5:9], _crop(draw[:5], planes, settings), settings)
        return _erase(draw[9:], planes, settings.erase) if settings.erase else planes

    # Channels go first, so that both products run along whole rows of pixels.
    planes = jnp.tile(images.transpose(0, 3, 1, 2), (2, 1, 1, 1)).astype(dtype)
    views = jax.vmap(view)(draws.swapaxes(0, 1).reshape(2 * n, -1), planes)
    return views.transpose(0, 2, 3, 1).astype(dtype)


def _resampling(size: int, extent: Array, place: Array, mirror: Array | bool) -> Array:
    """The matrix that stretches a share ``extent`` of an axis over all of it, bilinearly."""
    index = jnp.arange(size)
    centres = jnp.where(mirror, size - 1 - index, index) + 0.5
    source = jnp.clip(place * (1 - extent) * size + centres * extent - 0.5, 0, size - 1)
    return jnp.maximum(0, 1 - jnp.abs(source[:, None] - index))


def _crop(draw: Array, planes: Float[Array, "c h w"], settings: Augmentation) -> Array:
    area = settings.min_area + (1 - settings.min_area) * draw[0]
    # The aspect ratio is drawn from those at which a crop of this area fits the image.
    aspect = jnp.minimum(_MAX_ASPECT, 1 / area) ** (2 * draw[1] - 1)
    mirror = bool(settings.flip) & (draw[4] < 0.5)
    rows = _resampling(planes.shape[1], jnp.sqrt(area / aspect), draw[2], False)
    columns = _resampling(planes.shape[2], jnp.sqrt(area * aspect), draw[3], mirror)
    planes = jnp.einsum("chw,xw->chx", planes, columns.astype(planes.dtype))
    return jnp.einsum("yh,chx->cyx", rows.astype(planes.dtype), planes)


def _recolour(draw: Array, planes: Float[Array, "c h w"], settings: Augmentation) -> Array:
    brightness, contrast, saturation = 1 + settings.colour * (2 * draw[:3] - 1)
    planes = planes.astype(jnp.float32)
    if len(planes) == len(_LUMA):
        grey = sum(weight * plane for weight, plane in zip(_LUMA, planes, strict=True))
        planes = grey + jnp.where(draw[3] < settings.grey, 0, saturation) * (planes - grey)
    # Contrast turns about mid-grey and not the view's mean, which would take a pass of its own.
    return jnp.clip(brightness * (_MID_GREY + contrast * (planes - _MID_GREY)), 0, 255)


def _erase(draw: Array, planes: Float[Array, "c h w"], side: float) -> Array:
    rows, columns = (
        jnp.abs((jnp.arange(size) + 0.5) / size - centre) < side / 2
        for size, centre in zip(planes.shape[1:], draw, strict=True)
    )
    return jnp.where(rows[:, None] & columns, _MID_GREY, planes)
