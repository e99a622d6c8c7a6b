import io

import numpy as np
import pytest
from PIL import Image

from jaxpriv.data import _pixels as preparation
from jaxpriv.data._pixels import Preparation, prepare_images

# 8 wide and 6 high, with a different grey at every place.
GREYS = np.arange(48, dtype=np.uint8).reshape(6, 8) * 5
CENTRE = np.repeat(GREYS[:, 1:7, None], 3, axis=2)


def prepare_image(stored, how):
    return prepare_images([stored], how)[0]


def saved(image, kind, **options):
    file = io.BytesIO()
    image.save(file, kind, **options)
    return file.getvalue()


@pytest.mark.parametrize(
    ("mode", "kind"),
    [
        *((mode, "PNG") for mode in ("L", "LA", "P", "RGB", "RGBA")),
        *((mode, "TIFF") for mode in ("CMYK", "I", "F")),
        ("P", "GIF"),
        ("RGB", "BMP"),
    ],
)
def test_every_mode_gives_the_central_square_in_rgb(mode, kind):
    content = saved(Image.fromarray(GREYS).convert(mode), kind)
    np.testing.assert_array_equal(prepare_image(content, Preparation(6)), CENTRE)


@pytest.mark.parametrize("kind", ["JPEG", "PNG", "WEBP", "TIFF"])
def test_a_rotation_tag_turns_the_picture_upright(kind):
    exif = Image.Exif()
    exif[0x0112] = 6  # To be shown turned a quarter clockwise.
    sideways = Image.fromarray(np.rot90(GREYS)).convert("RGB")
    options = {"JPEG": {"quality": 100}, "WEBP": {"lossless": True}}.get(kind, {})
    pixels = prepare_image(saved(sideways, kind, exif=exif, **options), Preparation(6))
    np.testing.assert_allclose(pixels, CENTRE, atol=2)


@pytest.mark.parametrize(
    ("values", "kind"),
    [
        *((GREYS.astype(np.uint16) * 257, kind) for kind in ("PNG", "TIFF", "PPM")),
        (GREYS.astype(np.int32) * 257, "TIFF"),
        (GREYS.astype(np.float32) / 255, "TIFF"),
    ],
)
def test_deep_pixels_are_scaled_and_not_clipped(values, kind):
    content = saved(Image.fromarray(values), kind)
    np.testing.assert_array_equal(prepare_image(content, Preparation(6)), CENTRE)


def test_transparent_pixels_are_white_whatever_they_hide():
    content = saved(Image.new("RGBA", (4, 4), (9, 99, 0, 0)), "PNG")
    assert (prepare_image(content, Preparation(2)) == 255).all()


@pytest.mark.parametrize("size", [16, 64, 128])
def test_an_aligned_face_is_cropped_to_178_and_resized(picture, size):
    content = picture(size=(178, 218), kind="JPEG")
    crop = Image.open(io.BytesIO(content)).crop((0, 20, 178, 198))
    expected = np.asarray(crop.resize((size, size), Image.Resampling.BILINEAR), float)
    assert np.abs(prepare_image(content, Preparation(size)) - expected).mean() < 3


def test_small_jpegs_resized_together_get_the_pixels_that_pillow_gives_each(picture, monkeypatch):
    random = np.random.default_rng(0)
    for seed in range(30):
        shapes, asked = random.integers(64, 300, (2, 2)).tolist(), int(random.integers(1, 140))
        options = {"subsampling": seed % 3, "progressive": seed % 2}
        files = [picture(seed + i, shapes[i % 2], "JPEG", **options) for i in range(5)]
        assert all(preparation._plain_jpeg(file, Preparation(asked)) is not None for file in files)
        together = prepare_images(files, Preparation(asked))
        alone = [prepare_image(file, Preparation(asked)) for file in files]
        np.testing.assert_array_equal(together, alone)
        with monkeypatch.context() as patch:
            patch.setattr(preparation, "_plain_jpeg", lambda *_: None)
            by_pillow = np.array(prepare_images(files, Preparation(asked)), int)
        np.testing.assert_allclose(together, by_pillow, atol=1)  # It may resize columns first.


def test_a_rotation_tag_is_not_lost_on_the_quick_path(picture):
    exif = Image.Exif()
    exif[0x0112] = 3
    plain = prepare_image(picture(size=(64, 64), kind="JPEG"), Preparation(64))
    tagged = prepare_image(picture(size=(64, 64), kind="JPEG", exif=exif), Preparation(64))
    np.testing.assert_array_equal(tagged, plain[::-1, ::-1])


def test_what_cannot_be_read_says_why(picture, monkeypatch):
    assert "DICOM is not supported" in prepare_image(bytes(128) + b"DICM", Preparation(4))
    assert "truncated" in prepare_image(picture(0, (99, 99), "JPEG")[:-200], Preparation(4))
    monkeypatch.setattr("jaxpriv.data.photos.MAX_PIXELS", 100)
    assert prepare_image(picture(), Preparation(4)) == "more than 100 pixels"
