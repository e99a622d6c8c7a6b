import jax
import numpy as np
import pytest
import safetensors.numpy
from scipy.signal import correlate

from jaxpriv._models.pretrained import check_variables, load_weights, resnet_variables
from jaxpriv._models.resnet import ResNet, convolve
from jaxpriv.errors import JaxprivError


def shapes(architecture, side=64, channels=3):
    pixels = np.zeros((1, side, side, channels), np.uint8)
    return jax.eval_shape(ResNet(architecture).init_with_output, jax.random.key(0), pixels)


@pytest.mark.parametrize(
    ("architecture", "width", "published"),  # torchvision's counts, with its classifier.
    [("resnet18", 512, 11_689_512), ("resnet34", 512, 21_797_672), ("resnet50", 2048, 25_557_032)],
)
def test_resnets_have_the_published_size(architecture, width, published):
    features, variables = shapes(architecture)
    assert features.shape == (1, width)
    assert sum(x.size for x in jax.tree.leaves(variables["params"])) == published - 1000 * (
        width + 1
    )


@pytest.mark.parametrize(("side", "channels"), [(3, 1), (28, 1), (50, 3)])
def test_the_small_encoder_takes_any_size(side, channels):
    assert shapes("small", side, channels)[0].shape == shapes("small")[0].shape


@pytest.mark.parametrize(("side", "size", "stride"), [(2, 3, 1), (5, 3, 2), (6, 1, 2), (8, 7, 2)])
def test_convolution_matches_scipy(side, size, stride):
    rng = np.random.default_rng(0)
    x, kernel = rng.normal(size=(side, side, 3)), rng.normal(size=(size, size, 3, 2))
    padded = np.pad(x, [(size // 2,) * 2] * 2 + [(0, 0)])
    maps = [correlate(padded, kernel[..., f], "valid")[::stride, ::stride, 0] for f in range(2)]
    got = convolve(x[None].astype(np.float32), kernel.astype(np.float32), stride)
    np.testing.assert_allclose(got[0], np.stack(maps, -1), atol=1e-4)


def test_pytorch_names_and_layouts_are_translated(tmp_path):
    kernel = np.arange(24, dtype=np.float16).reshape(4, 3, 2, 1)
    tensors = {
        "layer2.0.downsample.0.weight": kernel,
        "layer2.0.downsample.1.running_var": np.full(4, 7.0),
        "bn1.weight": np.ones(4),
        "bn1.num_batches_tracked": np.array([3]),
        "fc.weight": np.ones((2, 2)),
    }
    safetensors.numpy.save_file(tensors, tmp_path / "w.safetensors")
    variables = resnet_variables(load_weights(tmp_path / "w.safetensors"))
    assert len(jax.tree.leaves(variables)) == 3
    assert (
        variables["params"]["layer2_0"]["downsample_0"]["kernel"][1, 0, 2, 3] == kernel[3, 2, 1, 0]
    )
    assert variables["batch_stats"]["layer2_0"]["downsample_1"]["var"][0] == 7
    with pytest.raises(JaxprivError, match="absent there"):
        check_variables(variables, shapes("resnet18")[1], "No fit")


def test_bad_weights_are_named(tmp_path):
    (tmp_path / "page.safetensors").write_text("<html>")
    with pytest.raises(JaxprivError, match=r"page\.safetensors is not a safetensors"):
        load_weights(tmp_path / "page.safetensors")
    with pytest.raises(JaxprivError, match=r"no weights file .*gone"):
        load_weights(tmp_path / "gone.safetensors")
