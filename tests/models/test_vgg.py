import numpy as np
import pytest
from safetensors.numpy import save_file
from scipy.signal import correlate

from jaxpriv.audit.gan import load_vgg, vgg_features
from jaxpriv.errors import JaxprivError

PLACES = {
    (2, 2, 3, 3, 3): (0, 2, 5, 7, 10, 12, 14, 17, 19, 21, 24, 26, 28),
    (2, 2, 4, 4, 4): (0, 2, 5, 7, 10, 12, 14, 16, 19, 21, 23, 25, 28, 30, 32, 34),
}


@pytest.mark.parametrize("depths", PLACES, ids=["vgg16", "vgg19"])
def test_a_narrow_vgg_matches_its_definition(tmp_path, depths):
    rng = np.random.default_rng(0)
    tensors = {}
    for place in PLACES[depths]:
        tensors[f"features.{place}.weight"] = rng.normal(0.02, 0.2, (3, 3, 3, 3)).astype("f4")
        tensors[f"features.{place}.bias"] = rng.uniform(0, 1, 3).astype("f4")
    save_file(tensors, tmp_path / "vgg.safetensors")
    image = rng.random((32, 16, 3))

    x = ((image - [0.485, 0.456, 0.406]) / [0.229, 0.224, 0.225]).transpose(2, 0, 1)
    for number, place in enumerate(PLACES[depths]):
        if number in np.cumsum(depths):
            x = x.reshape(3, x.shape[1] // 2, 2, -1, 2).max(axis=(2, 4))
        padded = np.pad(x, ((0, 0), (1, 1), (1, 1)))
        x = np.vstack([correlate(padded, k, "valid") for k in tensors[f"features.{place}.weight"]])
        x = np.maximum(x + tensors[f"features.{place}.bias"][:, None, None], 0)

    got = vgg_features(load_vgg(tmp_path / "vgg.safetensors"), image[None])
    assert x.max() > 0
    np.testing.assert_allclose(got[0], x.transpose(1, 2, 0), rtol=1e-4, atol=1e-5)


def test_other_weights_are_refused(tmp_path):
    save_file({"conv1.weight": np.zeros((4, 3, 7, 7), "f4")}, tmp_path / "other.safetensors")
    with pytest.raises(JaxprivError, match="does not hold the weights of a VGG"):
        load_vgg(tmp_path / "other.safetensors")
