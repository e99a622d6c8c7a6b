"""The reconstruction attack: draw the images of new people from their features."""

import numpy as np

from jaxpriv.audit.decoders import Decoder, mean_decoder, quick_decoder
from jaxpriv.audit.gan import GanAttack, gan_decoder
from jaxpriv.audit.lesson import one_hot_targets
from jaxpriv.audit.results import Reconstruction
from jaxpriv.audit.similarity import compare_images, count_scales
from jaxpriv.audit.views import Views
from jaxpriv.progress import Progress
from jaxpriv.stats.intervals import mean_interval
from jaxpriv.stats.splits import sample_people, split_by_person

MIN_DRAWN_PEOPLE = 30
_MAX_SCORED_IMAGES = 1024
_EXAMPLES = 8


def reconstruct(
    views: Views,
    images: np.ndarray,
    person: np.ndarray,
    combination: np.ndarray,
    rng: np.random.Generator,
    gan: GanAttack | None = None,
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
