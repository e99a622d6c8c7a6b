"""The paper's reconstruction attack: a generator against a discriminator (its Eq. 10 to 13)."""

from dataclasses import dataclass
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

from jaxpriv.audit.chunks import in_chunks
from jaxpriv.audit.decoders import Decoder, to_pixels
from jaxpriv.config import Schedule
from jaxpriv.data.batches import Batches
from jaxpriv.errors import JaxprivError
from jaxpriv.models.decoder import Discriminator, Generator
from jaxpriv.models.vgg import Blocks, load_vgg, vgg_features
from jaxpriv.progress import Progress
from jaxpriv.training.devices import fit_batch, run_steps
from jaxpriv.training.stages import Stage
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
        return to_pixels(255 * in_chunks(lambda r: apply(weights, features[r]), rows, _DRAW_ROWS))

    return draw
