"""Fits a stage's batch and learning rate to the devices and the data."""

import math
from typing import Literal, NamedTuple, Self

from jaxpriv.config import Schedule
from jaxpriv.training.hosts import Devices

# The encoder needs many rows to keep a chip busy. The defence's work grows with the square of the
# batch, so it gets few.
ROWS_PER_ACCELERATOR = {"encoder": 128, "defence": 8}
_FEWEST_BATCHES_PER_EPOCH = 8
_STEPS_KEPT = 1000
_LEAST_WARMUP = 0.05

BatchSize = int | Literal["auto"] | None


class Hardware(NamedTuple):
    """What a run's batches were sized for. It keeps them wherever it is resumed."""

    devices: int
    accelerators: bool

    @classmethod
    def of(cls, devices: Devices) -> Self:
        return cls(len(devices), devices[0].platform != "cpu")


def scale(
    stage: str, schedule: Schedule, batch_size: BatchSize, rows: int, hardware: Hardware
) -> Schedule:
    """The schedule at another batch size, with the learning rate times the ratio's square root.

    Args:
        batch_size: None keeps the schedule's, and ``"auto"`` grows it with the accelerators.
    """
    devices = hardware.devices
    if batch_size == "auto":
        size = schedule.batch_size
        if hardware.accelerators and devices > 1:
            available = rows // _FEWEST_BATCHES_PER_EPOCH // devices
            size = max(size, devices * min(ROWS_PER_ACCELERATOR[stage], available))
        size += -size % devices
    else:
        size = schedule.batch_size if batch_size is None else batch_size
    # Neither batch can be larger than the data.
    most = rows - rows % devices or rows
    tuned = schedule.replace(batch_size=min(schedule.batch_size, most))
    ratio = min(size, most) / tuned.batch_size
    scaled = schedule.replace(
        batch_size=min(size, most), learning_rate=schedule.learning_rate * math.sqrt(ratio)
    )
    if ratio <= 1:
        return scaled
    if batch_size == "auto" and schedule.min_steps:
        # More devices must not leave a short run with too few steps to learn in.
        kept = min(tuned.steps(rows), _STEPS_KEPT)
        scaled = scaled.replace(min_steps=max(schedule.min_steps, kept))
    return scaled.replace(warmup=max(schedule.warmup, _LEAST_WARMUP))
