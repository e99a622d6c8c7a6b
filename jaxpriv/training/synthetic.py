"""Stages on random data, for benchmarks and tests.

``stage.batches.take(stage.batches.positions(0))`` is a batch for ``stage.make_step(None)``, and
``devices.run_steps(stage, stage.init(), jax.devices())`` runs the steps as training does.
"""

from typing import Literal

import numpy as np

from jaxpriv.config import Config
from jaxpriv.training.stages import Labels, Stage, defence_stage, encoder_stage
from jaxpriv.training.state import Columns

_BINARY = Columns(targets=(2,), private=(2,))


def synthetic_stage(
    name: Literal["encoder", "defence"],
    config: Config,
    rows: int,
    *,
    feature_size: int = 512,
    columns: Columns = _BINARY,
) -> Stage:
    """A stage on ``rows`` RGB images of ``config.encoder.image_size`` pixels a side (or 64)."""
    rng, side = np.random.default_rng(0), config.encoder.image_size or 64
    images = rng.integers(256, size=(rows, side, side, 3), dtype=np.uint8)
    targets, private = (rng.integers(c, size=(rows, len(c)), dtype=np.int32) for c in columns)
    labels = Labels(targets, private, columns, np.arange(rows))
    if name == "encoder":
        return encoder_stage(config, images, labels)
    features = rng.standard_normal((rows, feature_size), np.float32)
    return defence_stage(config, features, images, labels)
