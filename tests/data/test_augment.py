import jax
import numpy as np
from PIL import Image

from jaxpriv._training.augment import _resampling, two_views
from jaxpriv.config import Augmentation

IMAGES = np.random.default_rng(0).integers(256, size=(16, 12, 12, 3), dtype=np.uint8)
NOTHING = Augmentation(min_area=1.0, flip=False, colour=0.0, grey=0.0, erase=0.0)


def views(settings):
    return np.asarray(jax.jit(lambda x: two_views(jax.random.key(0), x, settings))(IMAGES))


def test_a_flip_alone_gives_each_image_or_its_mirror():
    got, twice = views(NOTHING.replace(flip=True)), np.tile(IMAGES, (2, 1, 1, 1))
    same, mirrored = (
        np.abs(got - x).max(axis=(1, 2, 3)) < 1e-2 for x in (twice, twice[:, :, ::-1])
    )
    assert (same ^ mirrored).all() and 8 < same.sum() < 24
    assert (same[:16] != same[16:]).any()


def test_grey_views_match_pillow():
    grey = Image.fromarray(IMAGES[0]).convert("L").convert("RGB")
    np.testing.assert_allclose(views(NOTHING.replace(grey=1.0))[0], np.asarray(grey), atol=0.51)


def test_a_crop_matches_pillow():
    plane = IMAGES[0, :, :, 0].astype(np.float32)
    got = _resampling(12, 0.5, 0.25, False) @ plane @ _resampling(12, 0.75, 1.0, False).T
    wanted = Image.fromarray(plane).resize((12, 12), Image.Resampling.BILINEAR, (3, 1.5, 12, 7.5))
    np.testing.assert_allclose(got, np.asarray(wanted), atol=1e-2)


def test_erasing_blanks_at_most_its_square():
    blanked = (views(NOTHING.replace(erase=0.25)) == 127.5).all(axis=3).sum(axis=(1, 2))
    assert blanked.min() > 0 and blanked.max() == 9
