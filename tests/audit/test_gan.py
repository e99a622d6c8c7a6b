import jax
import numpy as np
import optax
import pytest
from safetensors.numpy import save_file
from sklearn.datasets import load_digits

from jaxpriv._training.state import new_state
from jaxpriv.audit import audit
from jaxpriv.audit.gan import (
    Discriminator,
    GanAttack,
    Generator,
    load_vgg,
    make_gan_step,
    vgg_features,
)
from jaxpriv.errors import JaxprivError


@pytest.fixture
def vgg(tmp_path):
    kernel = np.random.default_rng(0).normal(0, 0.3, (4, 3, 3, 3)).astype("f4")
    tensors = {"features.0.weight": kernel, "features.0.bias": np.zeros(4, "f4")}
    save_file(tensors, tmp_path / "vgg.safetensors")
    return tmp_path / "vgg.safetensors"


def test_a_step_has_the_papers_terms_and_is_the_same_on_four_devices(vgg):
    rng = np.random.default_rng(0)
    features, images = rng.random((8, 5), "f4"), rng.integers(256, size=(8, 9, 6, 3), dtype="u1")
    models, tx, key = (Generator((9, 6, 3), 4), Discriminator(4)), optax.sgd(0.1), jax.random.key(0)
    params = {
        "generator": jax.jit(models[0].init)(key, features),
        "discriminator": jax.jit(models[1].init)(key, images / 255),
        "vgg": load_vgg(vgg),
    }
    state, batch = new_state(key, params, {}, tx), {"features": features, "images": images}
    after, metrics = jax.jit(make_gan_step(*models, tx))(state, batch)

    real, fake = images / 255, np.asarray(jax.jit(models[0].apply)(params["generator"], features))
    judge, see = jax.jit(models[1].apply), jax.jit(vgg_features)
    on_real, on_fake = (1 / (1 + np.exp(-judge(params["discriminator"], x))) for x in (real, fake))
    content = np.mean((see(params["vgg"], real) - see(params["vgg"], fake)) ** 2)
    loss = 4 * np.mean((real - fake) ** 2) + 0.006 * content - 0.001 * np.log(on_fake).mean()
    assert metrics["loss"] == pytest.approx(float(loss), rel=1e-5)
    assert metrics["discriminator"] == pytest.approx(-np.log(on_real * (1 - on_fake)).mean(), 1e-5)

    mapped = jax.pmap(make_gan_step(*models, tx, "b"), "b", in_axes=(None, 0), out_axes=None)
    split, _ = mapped(state, jax.tree.map(lambda x: x.reshape(4, 2, *x.shape[1:]), batch))
    for one, four in zip(*map(jax.tree.leaves, (after.params, split.params)), strict=True):
        np.testing.assert_allclose(one, four, atol=1e-5)


def test_the_generator_learns_to_redraw_digits(vgg):
    digits = load_digits()
    images = (digits.images[:600] * 15).astype(np.uint8)
    gan = GanAttack(vgg, epochs=25, batch_size=32, width=8)
    result = audit(digits.data[:600], {"s": digits.target[:600] < 5}, images=images, gan=gan)
    found = result.reconstruction
    assert found.decoders["paper"]["ssim"] > found.ssim_floor + 0.1
    assert found.ssim == max(scores["ssim"] for scores in found.decoders.values())


def test_missing_weights_or_images_are_refused_before_any_attack(tmp_path):
    def run(images):
        gan = GanAttack(tmp_path / "absent.safetensors")
        audit(np.eye(4), {"s": [0, 1, 0, 1]}, images=images, gan=gan, progress=pytest.fail)

    with pytest.raises(JaxprivError, match="no weights file"):
        run(np.zeros((4, 8, 8), np.uint8))
    with pytest.raises(JaxprivError, match="needs the images"):
        run(None)
