"""The paper's reconstruction attack: a generator against a discriminator (its Eq. 10 to 13)."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import cached_property
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxpriv.audit.chunks import in_chunks
from jaxpriv.audit.decoders import Decoder, to_pixels
from jaxpriv.config import Schedule
from jaxpriv.errors import JaxprivError
from jaxpriv.models.decoder import Discriminator, Generator
from jaxpriv.models.vgg import Blocks, load_vgg, vgg_features
from jaxpriv.training.state import (
    Batch,
    Metrics,
    State,
    Step,
    descend,
    global_mean,
    make_optimizer,
    new_state,
)

# SRGAN's weights (Ledig et al., 2017), which the paper follows without stating its own.
_VGG_WEIGHT, _ADVERSARIAL_WEIGHT = 0.006, 0.001
_LEARNING_RATE, _WEIGHT_DECAY = 1e-3, 0.05
_DRAW_ROWS = 64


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
    progress: Callable[[str, int, int], None] | None,
) -> Decoder:
    """Trains on the rows `train`, and returns the generator."""
    generator, discriminator = (
        Generator(images.shape[1:], attack.width),
        Discriminator(attack.width),
    )
    batch_size = min(attack.batch_size, len(train))
    schedule = Schedule(attack.epochs, batch_size, "adamw", _LEARNING_RATE, _WEIGHT_DECAY)
    steps = schedule.steps(len(train))
    tx = make_optimizer(schedule, steps)

    @jax.jit
    def start(key: jax.Array) -> State:
        keys = jax.random.split(key, 3)
        params = {
            "generator": generator.init(keys[0], features[:1]),
            "discriminator": discriminator.init(keys[1], images[:1].astype(np.float32)),
        }
        return new_state(keys[2], params, {}, tx)

    state = start(jax.random.PRNGKey(seed))
    state = state._replace(params=state.params | {"vgg": attack.perceptual_weights})
    step = jax.jit(make_gan_step(generator, discriminator, tx))
    rng = np.random.default_rng(seed)
    for number in range(steps):
        rows = rng.choice(train, batch_size, replace=False)
        state, _ = step(state, {"features": features[rows], "images": images[rows]})
    apply = jax.jit(generator.apply)

    def draw(rows: np.ndarray) -> np.ndarray:
        weights = state.params["generator"]
        return to_pixels(255 * in_chunks(lambda r: apply(weights, features[r]), rows, _DRAW_ROWS))

    return draw
