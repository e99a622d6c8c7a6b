"""The reconstruction attack: draws new people's images from their features, and scores them."""

from collections.abc import Callable
from functools import partial
from typing import TYPE_CHECKING

import jax
import jax.numpy as jnp
import numpy as np
from scipy import sparse

from jaxpriv._models.apply import map_rows
from jaxpriv._progress import Progress
from jaxpriv._stats.leak import mean_interval
from jaxpriv._stats.splits import Split, sample_people, split_by_person
from jaxpriv.audit._attackers import Views, one_hot_targets
from jaxpriv.audit._results import Reconstruction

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

    scores = map_rows(compare, np.arange(len(first)), _BATCH).astype(float)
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


if TYPE_CHECKING:
    from jaxpriv.audit.gan import GanAttack

MIN_DRAWN_PEOPLE = 30
_MAX_SCORED_IMAGES = 1024
_EXAMPLES = 8


def reconstruct(
    views: Views,
    images: np.ndarray,
    person: np.ndarray,
    combination: np.ndarray,
    rng: np.random.Generator,
    gan: "GanAttack | None" = None,
    progress: Progress | None = None,
) -> tuple[Reconstruction, np.ndarray]:
    """The scores, and pictures of the first few test rows: originals, reconstructions, floors."""
    split = split_by_person(person, combination, rng)[0]
    floor = mean_decoder(images, combination, split.train)
    decoders = {"quick": quick_decoder(views, images, floor, split, rng)}

    def score(decoder: Decoder, rows: np.ndarray) -> dict[str, np.ndarray]:
        return compare_images(images[rows], decoder(rows), value_range=(0, 255))

    validation, test = (
        rows[sample_people(person[rows], _MAX_SCORED_IMAGES, rng)] for rows in split[1:]
    )
    best = "quick"
    if gan is not None:
        from jaxpriv.audit.gan import gan_decoder

        x = np.hstack([views.whitened, one_hot_targets(combination)])
        seed = int(rng.integers(2**31))
        decoders["paper"] = gan_decoder(gan, x, images, split.train, seed, progress)
        best = max(decoders, key=lambda name: score(decoders[name], validation)["ssim"].mean())
    scores = {name: score(decoder, test) for name, decoder in decoders.items()}
    means = {name: {key: float(x.mean()) for key, x in own.items()} for name, own in scores.items()}
    floors = score(floor, test)
    shown = test[sample_people(person[test], _EXAMPLES, rng)]
    result = Reconstruction(
        ssim=means[best]["ssim"],
        ssim_floor=float(floors["ssim"].mean()),
        ssim_gain_interval=mean_interval(scores[best]["ssim"] - floors["ssim"], person[test]),
        ms_ssim=means[best]["ms_ssim"],
        ms_ssim_floor=float(floors["ms_ssim"].mean()),
        ms_ssim_scales=count_scales(*images.shape[1:3]),
        psnr=means[best]["psnr"],
        psnr_floor=float(floors["psnr"].mean()),
        decoder=best,
        decoders=means,
        images=len(test),
        size=images.shape[1:3],
    )
    return result, np.stack([images[shown], decoders[best](shown), floor(shown)])
