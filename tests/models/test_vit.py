import re

import numpy as np
import pytest
import safetensors.numpy
from PIL import Image

from jaxpriv._models.pretrained import resnet_variables
from jaxpriv._models.pretrained_vit import resized_positions
from jaxpriv.config import preset
from jaxpriv.errors import JaxprivError
from jaxpriv.pipeline._encoder import first_variables, image_size, read_encoder, starting_from
from jaxpriv.pipeline._model import encode_pixels
from tests.models import tiny_vit

IMAGES = np.random.default_rng(0).integers(256, size=(3, 12, 12, 3), dtype=np.uint8)


def encoded(source):
    config = starting_from(preset(), str(source))
    assert config.encoder.is_frozen
    return encode_pixels(config, first_variables(config.encoder, IMAGES.shape[1:]), [IMAGES])


@pytest.mark.parametrize(("kind", "file"), [("dinov2", ""), ("vit", "model.safetensors")])
def test_features_are_those_of_the_formulas(kind, file, tmp_path):
    tensors = tiny_vit.save(tmp_path, kind)
    wanted = [tiny_vit.features(tensors, kind, image) for image in IMAGES]
    np.testing.assert_allclose(encoded(tmp_path / file), wanted, atol=2e-5)


def test_timms_names(tmp_path):
    tensors, names = tiny_vit.save(tmp_path, "dinov2"), {}
    wanted = encoded(tmp_path)
    theirs = {
        "encoder.layer": "blocks",
        "embeddings.patch_embeddings.projection": "patch_embed.proj",
        "embeddings.position_embeddings": "pos_embed",
        "embeddings.": "",
        "layernorm": "norm",
        "attention.output.dense": "attn.proj",
        "layer_scale": "ls",
        "lambda1": "gamma",
    }
    for name, tensor in tensors.items():
        name = re.sub("|".join(map(re.escape, theirs)), lambda found: theirs[found[0]], name)
        names.setdefault(re.sub(r"attention\.attention\.\w+", "attn.qkv", name), []).append(tensor)
    joined = {name: np.concatenate(parts) for name, parts in names.items()}
    safetensors.numpy.save_file(joined, tmp_path / "model.safetensors")
    np.testing.assert_array_equal(encoded(tmp_path), wanted)


def test_positions_are_resized_bicubically():
    grid = np.random.default_rng(0).normal(size=(7, 7)).astype(np.float32)
    smoothed = np.asarray(Image.fromarray(grid).resize((3, 3), Image.Resampling.BICUBIC))
    got = resized_positions(grid.reshape(-1, 1), 3, antialias=True)
    np.testing.assert_allclose(got.reshape(3, 3), smoothed, atol=1e-6)
    # Half way between two places, the cubic with a = -0.75 weighs its four by these.
    halfway, grid = np.array([-3, 19, 19, -3]) / 32, grid[:6, :6]
    got = resized_positions(grid.reshape(-1, 1), 3, antialias=False)
    np.testing.assert_allclose(got[4, 0], halfway @ grid[1:5, 1:5] @ halfway, atol=1e-6)


def test_a_size_that_the_patches_do_not_divide(tmp_path):
    tiny_vit.save(tmp_path, "vit")
    encoder = starting_from(preset(), str(tmp_path)).encoder
    assert (image_size(encoder, None, None), image_size(encoder, None, 21)) == (112, 20)
    with pytest.raises(JaxprivError, match=r"patches of 4 pixels.*size=20"):
        image_size(encoder, 21, None)


def test_weights_that_cannot_be_used_say_what_they_look_like(tmp_path):
    tensors = tiny_vit.save(tmp_path, "vit")
    safetensors.numpy.save_file(tensors | {"norm_pre.bias": np.ones(8)}, tmp_path / "w.safetensors")
    with pytest.raises(JaxprivError, match="norm_pre/bias is"):
        encoded(tmp_path / "w.safetensors")
    (tmp_path / "config.json").unlink()
    with pytest.raises(JaxprivError, match=r"number of heads.*config\.json"):
        read_encoder(str(tmp_path))
    (tmp_path / "config.json").write_text('{"model_type": "bert"}')
    words = {"embeddings.word_embeddings.weight": np.ones((5, 3))}
    safetensors.numpy.save_file(words, tmp_path / "model.safetensors")
    with pytest.raises(JaxprivError, match=r"'bert', with 15 weights in embeddings\.word_embed"):
        read_encoder(str(tmp_path))


def test_a_resnet_under_the_names_of_transformers():
    block = "resnet.encoder.stages.1.layers.0."
    names = ["resnet.embedder.embedder.normalization.bias", "classifier.1.bias"]
    names += [f"{block}layer.2.normalization.bias", f"{block}shortcut.normalization.bias"]
    assert resnet_variables(dict.fromkeys(names, np.ones(())))["params"] == {
        "bn1": {"bias": 1},
        "layer2_0": {"bn3": {"bias": 1}, "downsample_1": {"bias": 1}},
    }
