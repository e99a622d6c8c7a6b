"""The paper's reconstruction attack: a generator against a discriminator (its Eq. 10 to 13)."""

import re
from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
from jaxtyping import Array, Float

from jaxpriv._models.apply import map_rows
from jaxpriv._models.pretrained import load_weights
from jaxpriv._models.resnet import Conv, convolve
from jaxpriv._progress import Progress
from jaxpriv._training.devices import fit_batch, run_steps
from jaxpriv._training.stages import Batches, Stage
from jaxpriv._training.state import (
    Batch,
    Metrics,
    State,
    Step,
    descend,
    global_mean,
    make_optimizer,
    new_state,
)
from jaxpriv.audit._reconstruction import Decoder, to_pixels
from jaxpriv.config import Schedule
from jaxpriv.errors import JaxprivError

_SMALLEST_SIDE = 8
_MAX_WIDENING = 8


def _doublings(height: int, width: int) -> int:
    """How often a map of at most 8 by 8 must double to cover the image; at least once."""
    return max(1, ((max(height, width) - 1) // _SMALLEST_SIDE).bit_length())


class Generator(nn.Module):
    """Features to images of ``shape``, meant to lie in [0, 1]. ``width`` is a multiple of 4."""

    shape: tuple[int, ...]
    width: int = 32

    @nn.compact
    def __call__(self, features: Float[Array, "n d"]) -> Float[Array, "n h w c"]:
        height, width, channels = self.shape
        levels = _doublings(height, width)
        widths = [self.width * min(2**level, _MAX_WIDENING) for level in range(levels, -1, -1)]
        start = (-(-height >> levels), -(-width >> levels), widths[0])
        x = nn.leaky_relu(nn.DenseGeneral(start)(features), 0.2)
        for filters in widths[1:]:
            x = jnp.repeat(jnp.repeat(x, 2, axis=1), 2, axis=2)
            # Group norm keeps an image independent of its batch, and needs no running state.
            x = nn.leaky_relu(nn.GroupNorm(4)(Conv(filters)(x)), 0.2)
        return jax.nn.sigmoid(nn.Dense(channels)(x[:, :height, :width]))


class Discriminator(nn.Module):
    """The log-odds that an image is real."""

    width: int = 32

    @nn.compact
    def __call__(self, images: Float[Array, "n h w c"]) -> Float[Array, " n"]:
        x = nn.leaky_relu(Conv(self.width)(2 * images - 1), 0.2)
        for level in range(_doublings(*images.shape[1:3])):
            x = Conv(self.width * min(2 ** (level + 1), _MAX_WIDENING), stride=2)(x)
            x = nn.leaky_relu(nn.GroupNorm(4)(x), 0.2)
        return nn.Dense(1)(x.reshape(len(x), -1))[:, 0]


Blocks = list[list[tuple[jax.Array, jax.Array]]]  # Kernels and biases; pooling parts the blocks.

_MEAN, _DEVIATION = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def load_vgg(source: str | Path) -> Blocks:
    """Reads a VGG without batch norm, as timm and torchvision name its tensors."""
    tensors = load_weights(source)
    found = (re.fullmatch(r"features\.(\d+)\.weight", name) for name in tensors)
    places = sorted(int(match[1]) for match in found if match)
    problem = JaxprivError(f"{source} does not hold the weights of a VGG without batch norm.")
    blocks: Blocks = []
    channels = 3
    for place in places:
        kernel, bias = tensors[f"features.{place}.weight"], tensors.get(f"features.{place}.bias")
        if bias is None or kernel.shape[1:] != (channels, 3, 3):
            raise problem
        # A ReLU takes one place between convolutions, and a pooling one more.
        if place - 2 not in places:
            blocks.append([])
        layer = jnp.asarray(kernel.transpose(2, 3, 1, 0), "float32"), jnp.asarray(bias, "float32")
        blocks[-1].append(layer)
        channels = len(kernel)
    if not blocks:
        raise problem
    return blocks


def vgg_features(blocks: Blocks, images: Float[Array, "n h w c"]) -> Float[Array, "n y x f"]:
    """The last convolution's activations for grey or RGB images in [0, 1], as SRGAN uses them.

    Images too small for every pooling stop at the last block that they reach.
    """
    x = (images - jnp.array(_MEAN)) / jnp.array(_DEVIATION)
    for number, block in enumerate(blocks[: min(images.shape[1:3]).bit_length()]):
        if number:
            x = nn.max_pool(x, (2, 2), (2, 2))
        for kernel, bias in block:
            x = nn.relu(convolve(x, kernel, 1) + bias)
    return x


# SRGAN's weights (Ledig et al., 2017), which the paper follows without stating its own.
_VGG_WEIGHT, _ADVERSARIAL_WEIGHT = 0.006, 0.001
_LEARNING_RATE, _WEIGHT_DECAY = 1e-3, 0.05
_DRAW_ROWS = 64
_STEPS_PER_REPORT = 10


@dataclass(frozen=True)
class GanAttack:
    """Settings of the paper's reconstruction attack.

    Attributes:
        vgg: The perceptual network, as a Hugging Face repository or a safetensors file.
        epochs: Passes over the training images.
        batch_size: Images in a step, over all devices together.
        width: Channels of the finest layers, a multiple of 4.
    """

    vgg: str | Path = "timm/vgg19.tv_in1k"
    epochs: int = 30
    batch_size: int = 64
    width: int = 32

    def __post_init__(self) -> None:
        if min(self.epochs, self.batch_size, self.width) < 1 or self.width % 4:
            raise JaxprivError(f"Sizes must be positive, and the width a multiple of 4: {self}.")

    @cached_property
    def perceptual_weights(self) -> Blocks:
        return load_vgg(self.vgg)


def make_gan_step(
    generator: Generator,
    discriminator: Discriminator,
    tx: optax.GradientTransformation,
    axis_name: str | None = None,
) -> Step:
    """One update of each player. ``params["vgg"]`` rides along in the state and never changes."""

    def step(state: State, batch: Batch) -> tuple[State, Metrics]:
        real = batch["images"] / 255

        def generator_loss(params: dict[str, Any]) -> tuple[jax.Array, Any]:
            fake: Any = generator.apply(params["generator"], batch["features"])
            judged: Any = discriminator.apply(params["discriminator"], fake)
            seen, expected = (vgg_features(params["vgg"], x) for x in (fake, real))
            terms = global_mean(
                {
                    "pixel": jnp.mean((2 * (fake - real)) ** 2),  # On [-1, 1], as in SRGAN.
                    "vgg": jnp.mean((seen - expected) ** 2),
                    "adversarial": jnp.mean(jax.nn.softplus(-judged)),
                },
                axis_name,
            )
            perceptual = _VGG_WEIGHT * terms["vgg"] + _ADVERSARIAL_WEIGHT * terms["adversarial"]
            loss = terms["pixel"] + perceptual
            return loss, (fake, terms | {"loss": loss})

        state, (fake, metrics) = descend(state, ("generator",), generator_loss, tx, axis_name)

        def discriminator_loss(params: dict[str, Any]) -> tuple[jax.Array, jax.Array]:
            judged: Any = discriminator.apply(params["discriminator"], jnp.vstack([real, fake]))
            on_real, on_fake = jnp.split(judged, 2)
            loss = jnp.mean(jax.nn.softplus(-on_real) + jax.nn.softplus(on_fake))
            return (global_mean(loss, axis_name),) * 2

        state, loss = descend(state, ("discriminator",), discriminator_loss, tx, axis_name)
        return state._replace(step=state.step + 1), metrics | {"discriminator": loss}

    return step


def gan_decoder(
    attack: GanAttack,
    features: np.ndarray,
    images: np.ndarray,
    train: np.ndarray,
    seed: int,
    progress: Progress | None,
) -> Decoder:
    """Trains on the rows `train`, and returns the generator."""
    generator, discriminator = (
        Generator(images.shape[1:], attack.width),
        Discriminator(attack.width),
    )
    # CPU devices share the same cores, so splitting a batch over them gains nothing.
    devices = jax.local_devices()[: 1 if jax.default_backend() == "cpu" else None]
    schedule = Schedule(attack.epochs, attack.batch_size, "adamw", _LEARNING_RATE, _WEIGHT_DECAY)
    schedule = fit_batch(schedule, len(train), len(devices))
    steps = schedule.steps(len(train))
    tx = make_optimizer(schedule, steps)

    @jax.jit
    def start(vgg: Blocks) -> State:
        keys = jax.random.split(jax.random.PRNGKey(seed), 3)
        params = {
            "generator": generator.init(keys[0], features[:1]),
            "discriminator": discriminator.init(keys[1], images[:1].astype(np.float32)),
        }
        state = new_state(keys[2], params, {}, tx)
        return state._replace(params=params | {"vgg": vgg})

    stage = Stage(
        "decoder",
        partial(start, attack.perceptual_weights),
        partial(make_gan_step, generator, discriminator, tx),
        Batches({"features": features, "images": images}, train, schedule.batch_size, seed),
        steps,
        scan=False,
    )
    # No checkpoints: the attacker's weights are made from the user's images, and are thrown away.
    for done, state, metrics in run_steps(stage, stage.init(), devices):
        if done % _STEPS_PER_REPORT and done < steps:
            continue
        if not np.isfinite(metrics["loss"]):
            raise JaxprivError(f"The paper's decoder reached a NaN loss by step {done} of {steps}.")
        if progress is not None:
            progress("Training the decoder", done, steps)
        if done == steps:
            weights = jax.device_get(state.params["generator"])
    apply = jax.jit(generator.apply)

    def draw(rows: np.ndarray) -> np.ndarray:
        return to_pixels(255 * map_rows(lambda r: apply(weights, features[r]), rows, _DRAW_ROWS))

    return draw
