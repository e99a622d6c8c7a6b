"""Speed of each kind of train step, and of the input that feeds it."""

import dataclasses
import itertools
import time
from collections.abc import Iterator
from typing import get_args

import jax

from jaxpriv.bench.timing import time_calls
from jaxpriv.config import Config, Defence
from jaxpriv.data.augment import two_views
from jaxpriv.training.devices import run_steps
from jaxpriv.training.stages import Stage
from jaxpriv.training.synthetic import synthetic_stage

BATCHES = 16
ENDLESS = 10**7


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
    """Times the steps as training runs them, on all of this host's devices."""
    calls = run_steps(
        stage._replace(steps=ENDLESS), stage.init(), jax.local_devices(), resident=resident
    )
    steps_per_call = stage.batches.per_epoch if stage.scan and resident else 1
    metrics = (metrics for _, _, metrics in calls)
    return _time(name, metrics, stage.batches.size, steps_per_call, seconds)


def time_training(config: Config, seconds: float = 2) -> Iterator[StepSpeed]:
    """Yields the encoder's step, the parts of its input, and the step of each defence."""
    encoder = synthetic_stage("encoder", config, BATCHES * config.encoder.schedule.batch_size)
    name, batches = config.encoder.architecture, encoder.batches
    yield time_stage(f"{name}, data on the device", encoder, seconds=seconds)
    yield time_stage(f"{name}, data streamed", encoder, resident=False, seconds=seconds)

    streamed = map(jax.device_put, batches.stream(0, ENDLESS))
    yield _time("streaming alone", streamed, batches.size, 1, seconds)
    images, key = jax.device_put(batches.take(batches.positions(0))["inputs"]), jax.random.key(0)
    augment = jax.jit(lambda key, images: two_views(key, images, config.encoder.augmentation))
    views = (augment(key, images) for _ in itertools.count())
    yield _time("augmentation alone", views, batches.size, 1, seconds)

    for kind in get_args(Defence):
        defended = config.replace(defence=config.defence.replace(kind=kind))
        stage = synthetic_stage("defence", defended, BATCHES * config.defence.schedule.batch_size)
        yield time_stage(f"defence {kind}", stage, seconds=seconds)


def _time(name: str, calls: Iterator, size: int, steps_per_call: int, seconds: float) -> StepSpeed:
    start = time.perf_counter()
    jax.block_until_ready(next(calls))
    first = time.perf_counter() - start
    median, spread = (t / steps_per_call for t in time_calls(lambda: next(calls), seconds=seconds))
    return StepSpeed(name, size, first, median, spread, size / median)
