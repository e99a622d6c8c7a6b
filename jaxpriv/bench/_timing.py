"""Times the losses and the train steps, and checks a back end against float64."""

import dataclasses
import functools
import itertools
import time
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple, get_args

import jax
import jax.numpy as jnp
import numpy as np

from jaxpriv._distributed import hosts
from jaxpriv._io import first_line
from jaxpriv._training.augment import two_views
from jaxpriv._training.devices import Hardware, run_steps, scale
from jaxpriv._training.stages import Stage, synthetic_stage
from jaxpriv.bench._cases import Case
from jaxpriv.config import Config, PaperDefence, Schedule
from jaxpriv.losses._kernels.tile import contract


class Timing(NamedTuple):
    """Seconds per call: the median of the samples, and the range of their middle half."""

    median: float
    spread: float


def time_calls(
    call: Callable[[], Any],
    wait: Callable[[Any], Any] = jax.block_until_ready,
    seconds: float = 0.5,
    *,
    across_hosts: bool = False,
) -> Timing:
    """Times `call` for about `seconds`, and at least three times, after one call to warm up.

    Quick calls are queued several to a sample, as a training loop would queue them, so that the
    round trip to an accelerator is not what is measured. With `across_hosts`, a sample is the
    slowest host's, so that all of them make the same number of calls.
    """

    def sample(calls: int) -> float:
        start = time.perf_counter()
        for _ in range(calls):
            result = call()
        wait(result)
        taken = (time.perf_counter() - start) / calls
        return max(hosts.exchange(taken)) if across_hosts else taken

    sample(1)
    first = sample(1)
    calls = max(1, min(100, int(seconds / 20 / first)))
    samples = [first] if calls == 1 else []
    while len(samples) < 3 or calls * sum(samples) < seconds:
        samples.append(sample(calls))
    low, median, high = np.percentile(samples, [25, 50, 75])
    return Timing(float(median), float(high - low))


@functools.cache
def product_rate(dtype: str) -> float:
    """The flops per second of a large matrix product, as precise as those of the losses."""
    size = 1536 if jax.default_backend() == "cpu" else 8192
    matrix = jax.random.normal(jax.random.key(0), (size, size)).astype(jnp.dtype(dtype))
    product = jax.jit(lambda a, b: contract(a, b, (1, 1)))
    return 2 * size**3 / time_calls(lambda: product(matrix, matrix)).median


VALUE_TOLERANCE = 1e-4
GRADIENT_TOLERANCE = {"float32": 1e-4, "float16": 2e-3, "bfloat16": 1e-2}
HARD_GRADIENT_TOLERANCE = 1e-3
DENSE_BYTES_ON_A_CPU = 4 * 2**30


@dataclasses.dataclass(frozen=True)
class LossSpeed:
    """The value and gradient of one case on one back end. Times are None if it was not run.

    Attributes:
        product_share: The case's flop floor over the time taken.
        peak_bytes: Inputs, outputs and temporaries, as the compiler laid them out.
        skipped: Why it was not run.
    """

    loss: str
    n: int
    d: int
    dtype: str
    backend: str
    compile_seconds: float | None = None
    median_seconds: float | None = None
    spread_seconds: float | None = None
    pairs_per_second: float | None = None
    product_share: float | None = None
    peak_bytes: int | None = None
    skipped: str | None = None


@dataclasses.dataclass(frozen=True)
class LossCheck:
    """Relative errors of one back end against the dense formula in float64, or its ``failure``."""

    loss: str
    n: int
    dtype: str
    backend: str
    value_error: float | None
    gradient_error: float | None
    passed: bool
    failure: str | None = None
    hard: bool = False


def has_fused_kernel() -> bool:
    device = jax.local_devices()[0]
    is_hopper = getattr(device, "compute_capability", None) == "9.0"
    return device.platform == "tpu" or is_hopper


def time_loss(case: Case, backend: str, seconds: float = 0.5) -> LossSpeed:
    """Times `case` on the first device, with one of the losses' back ends or `"dense"`."""
    try:
        return _time_loss(case, backend, seconds)
    except Exception as error:  # Compilers refuse in many ways, and no case may cost the others.
        return LossSpeed(case.loss, case.n, case.d, case.dtype, backend, skipped=first_line(error))


def _time_loss(case: Case, backend: str, seconds: float) -> LossSpeed:
    names = (case.loss, case.n, case.d, case.dtype, backend)
    room = (jax.local_devices()[0].memory_stats() or {}).get("bytes_limit", DENSE_BYTES_ON_A_CPU)
    if backend == "dense" and 4 * case.n**2 > room:
        return LossSpeed(*names, skipped="too large")
    inputs = jax.device_put(case.inputs())
    start = time.perf_counter()
    compiled = case.value_and_grad(backend).lower(*inputs).compile()
    compile_seconds = time.perf_counter() - start
    memory: Any = compiled.memory_analysis()
    peak = memory.temp_size_in_bytes + memory.argument_size_in_bytes + memory.output_size_in_bytes
    if backend == "dense" and peak > room:
        return LossSpeed(*names, peak_bytes=peak, skipped="too large")
    median, spread = time_calls(lambda: compiled(*inputs), seconds=seconds)
    share = case.flops / product_rate(case.dtype) / median
    return LossSpeed(*names, compile_seconds, median, spread, case.n**2 / median, share, peak)


def time_split_loss(case: Case, devices: hosts.Devices, seconds: float = 0.5) -> LossSpeed:
    """Times `case` with its rows split over the devices, which may be those of several hosts."""
    whole = 2 * len(devices)  # Each device needs both views of its images.
    case = dataclasses.replace(case, n=case.n + -case.n % whole)
    own = hosts.own(devices)
    on_own = jax.NamedSharding(jax.sharding.Mesh(np.array(own), (hosts.AXIS,)), jax.P(hosts.AXIS))
    parts = [
        jax.device_put(a[hosts.share(len(a), devices)].reshape(len(own), -1, *a.shape[1:]), on_own)
        for a in case.inputs()
    ]
    split = jax.pmap(case.value_and_grad("auto", hosts.AXIS), hosts.AXIS, devices=devices)

    def call() -> Any:
        # CPU devices share threads, so a later call could starve an earlier one's collective.
        return jax.block_until_ready(split(*parts)) if own[0].platform == "cpu" else split(*parts)

    hosts.agree(True, devices)
    start = time.perf_counter()
    with hosts.compiling_alike(devices):
        jax.block_until_ready(call())
    first = time.perf_counter() - start
    median, spread = time_calls(call, seconds=seconds, across_hosts=len(own) < len(devices))
    names = (case.loss, case.n, case.d, case.dtype, "auto")
    return LossSpeed(*names, first, median, spread, case.n**2 / median)


def check_loss(case: Case, backend: str) -> LossCheck:
    """Compares `backend` on the first device with the dense formula in float64 on the host."""
    inputs = case.inputs()
    result = functools.partial(LossCheck, case.loss, case.n, case.dtype, backend, hard=case.hard)
    try:
        got = jax.block_until_ready(case.value_and_grad(backend)(*inputs))
    except Exception as error:
        return result(None, None, False, first_line(error))
    with jax.enable_x64(), jax.default_device(jax.local_devices(backend="cpu")[0]):
        exact = [a if a.ndim == 1 else a.astype(np.float64) for a in inputs]
        wanted = case.value_and_grad("dense")(*exact)
    value, gradient = relative_errors(got, wanted)
    tolerance = max(GRADIENT_TOLERANCE[case.dtype], HARD_GRADIENT_TOLERANCE * case.hard)
    return result(value, gradient, value <= VALUE_TOLERANCE and gradient <= tolerance)


def relative_errors(got: Any, wanted: Any) -> tuple[float, float]:
    """How far one `(value, gradients)` lies from another, in each of the two."""

    def error(mine: Any, theirs: Any) -> float:
        a, b = (np.asarray(jax.device_get(x)).astype(np.float64) for x in (mine, theirs))
        return float(np.linalg.norm(a - b) / np.linalg.norm(b))

    return error(got[0], wanted[0]), error(got[1], wanted[1])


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
