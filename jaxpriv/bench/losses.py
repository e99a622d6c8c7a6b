"""Speed and memory of the losses, and whether a back end is right on this hardware."""

import dataclasses
import time
from typing import Any

import jax
import numpy as np

from jaxpriv.bench.cases import Case
from jaxpriv.bench.timing import product_rate, time_calls
from jaxpriv.runs.places import first_line
from jaxpriv.training import hosts

VALUE_TOLERANCE = 1e-4
GRADIENT_TOLERANCE = {"float32": 1e-4, "float16": 2e-3, "bfloat16": 1e-2}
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


def has_fused_kernel() -> bool:
    device = jax.local_devices()[0]
    is_hopper = getattr(device, "compute_capability", None) == "9.0"
    return device.platform == "tpu" or (is_hopper and jax.__version_info__ >= (0, 11, 2))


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
    try:
        got = jax.block_until_ready(case.value_and_grad(backend)(*inputs))
    except Exception as error:
        return LossCheck(
            case.loss, case.n, case.dtype, backend, None, None, False, first_line(error)
        )
    with jax.enable_x64(), jax.default_device(jax.local_devices(backend="cpu")[0]):
        exact = [a if a.ndim == 1 else a.astype(np.float64) for a in inputs]
        wanted = case.value_and_grad("dense")(*exact)
    value, gradient = relative_errors(got, wanted)
    passed = value <= VALUE_TOLERANCE and gradient <= GRADIENT_TOLERANCE[case.dtype]
    return LossCheck(case.loss, case.n, case.dtype, backend, value, gradient, passed)


def relative_errors(got: Any, wanted: Any) -> tuple[float, float]:
    """How far one `(value, gradients)` lies from another, in each of the two."""

    def error(mine: Any, theirs: Any) -> float:
        a, b = (np.asarray(jax.device_get(x)).astype(np.float64) for x in (mine, theirs))
        return float(np.linalg.norm(a - b) / np.linalg.norm(b))

    return error(got[0], wanted[0]), error(got[1], wanted[1])
