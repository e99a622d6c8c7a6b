"""Speed of each kind of train step, and of the input that feeds it."""

import dataclasses
import itertools
import time
from collections.abc import Iterator
from typing import get_args

import jax

from jaxpriv.bench.timing import time_calls
from jaxpriv.config import Config, PaperDefence, Schedule
from jaxpriv.data.augment import two_views
from jaxpriv.training import hosts
from jaxpriv.training.devices import run_steps
from jaxpriv.training.scaling import Hardware, scale
from jaxpriv.training.stages import Stage
from jaxpriv.training.synthetic import synthetic_stage

BATCHES = 16
ENDLESS = 10**7
_MOST_ROWS = 2**15  # Or one batch: a pod's sixteen would not fit a device.


@dataclasses.dataclass(frozen=True)
class StepSpeed:
    """One kind of step on random data. An encoder makes two views of each row."""

    name: str
    batch_size: int
    first_call_seconds: float
    median_seconds: float
    spread_seconds: float
    rows_per_second: float


def time_stage(name: str, stage: Stage, *, resident: bool = True, seconds: float = 2) -> StepSpeed:
    """Times the steps as training runs them, on all of every host's devices."""
    calls = run_steps(
        stage._replace(steps=ENDLESS), stage.init(), hosts.all_devices(), resident=resident
    )
    steps_per_call = stage.batches.per_epoch if stage.scan and resident else 1
    metrics = (metrics for _, _, metrics in calls)
    return _time(name, metrics, stage.batches.size, steps_per_call, seconds)


def time_training(config: Config, seconds: float = 2) -> Iterator[StepSpeed]:
    """Yields the encoder's step, the parts of its input, and the step of each defence.

    The batches are those that `jaxpriv train` takes on these devices, given enough data.
    """
    devices = hosts.all_devices()

    def sized(name: str, schedule: Schedule) -> tuple[Schedule, int]:
        schedule = scale(name, schedule, "auto", ENDLESS, Hardware.of(devices))
        size = schedule.batch_size
        return schedule, size * max(1, min(BATCHES, _MOST_ROWS // size))

    schedule, rows = sized("encoder", config.encoder.schedule)
    config = config.replace(encoder=config.encoder.replace(schedule=schedule))
    encoder = synthetic_stage("encoder", config, rows)
    name, batches = config.encoder.architecture, encoder.batches
    yield time_stage(f"{name}, data on the device", encoder, seconds=seconds)
    yield time_stage(f"{name}, data streamed", encoder, resident=False, seconds=seconds)

    streamed = map(jax.device_put, batches.stream(0, ENDLESS, *hosts.place_among(devices)))
    yield _time("streaming alone", streamed, batches.size, 1, seconds)
    of_one_device = batches.take(batches.positions(0, 0, len(devices)))
    images, key = jax.device_put(of_one_device["inputs"]), jax.random.key(0)
    augment = jax.jit(lambda key, images: two_views(key, images, config.encoder.augmentation))
    views = (augment(key, images) for _ in itertools.count())
    yield _time("augmentation alone", views, batches.size, 1, seconds)

    schedule, rows = sized("defence", config.defence.schedule)
    for kind in get_args(PaperDefence):
        defended = config.replace(defence=config.defence.replace(kind=kind, schedule=schedule))
        stage = synthetic_stage("defence", defended, rows)
        yield time_stage(f"defence {kind}", stage, seconds=seconds)


def _time(name: str, calls: Iterator, size: int, steps_per_call: int, seconds: float) -> StepSpeed:
    start = time.perf_counter()
    jax.block_until_ready(next(calls))
    first = time.perf_counter() - start
    timing = time_calls(lambda: next(calls), seconds=seconds, across_hosts=True)
    median, spread = (t / steps_per_call for t in timing)
    return StepSpeed(name, size, first, median, spread, size / median)
