"""Fits a stage's batch to the devices, and runs its steps on them under ``jit`` or ``pmap``.

The devices may be those of several hosts, each of which then makes the same calls.
"""

import itertools
import math
from collections.abc import Callable, Iterator
from typing import Any, Literal, NamedTuple, Self

import jax
import numpy as np

from jaxpriv._distributed import hosts
from jaxpriv._distributed.hosts import AXIS, Devices
from jaxpriv._training.stages import Stage
from jaxpriv._training.state import Batch, Metrics, State
from jaxpriv.config import Schedule
from jaxpriv.errors import JaxprivError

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


_RESIDENT_SHARE = 0.3
_RESIDENT_BYTES_ON_CPU = 2**30
_FEWEST_ROWS = 4  # The unbiased measures of dependence need as many.


def fit_batch(schedule: Schedule, rows: int, devices: int) -> Schedule:
    """Refuses a batch that the devices cannot share, and shrinks one larger than the data."""
    size = schedule.batch_size
    if size % devices:
        raise JaxprivError(
            f"A batch of {size} rows cannot be split evenly over {devices} devices. "
            f"Pass a multiple of {devices}, such as `batch_size={size + -size % devices}`."
        )
    size = min(size, rows - rows % devices)
    if size < _FEWEST_ROWS:
        raise JaxprivError(
            f"A batch needs at least {max(_FEWEST_ROWS, devices)} rows, but the batch size is "
            f"{schedule.batch_size} and there are {rows} training rows."
        )
    return schedule.replace(batch_size=size)


def resident_limit(device: Any) -> int:
    """The bytes of data to keep on a device. Free memory plays no part, so a rerun picks alike."""
    memory = (device.memory_stats() or {}).get("bytes_limit")
    return int(_RESIDENT_SHARE * memory) if memory else _RESIDENT_BYTES_ON_CPU


def run_steps(
    stage: Stage, state: State, devices: Devices, *, resident: bool | None = None
) -> Iterator[tuple[int, State, Metrics]]:
    """Yields the steps done, the state and the metrics after each call, without waiting for them.

    A state is donated to the next call, so it is valid only until the iterator moves on.

    Args:
        resident: Keep the data on the devices, and not stream it. By default, if it fits.
    """
    batches, start = stage.batches, int(state.step)
    if start >= stage.steps:
        return
    own, (host, host_count) = hosts.own(devices), hosts.place_among(devices)
    if resident is None:
        resident = batches.nbytes <= resident_limit(own[0])
    resident = hosts.agree(resident, devices)
    step = stage.make_step(AXIS if len(devices) > 1 else None)
    state = _replicate(state, own)
    if not resident:
        call = _compile(lambda state, _, batch: step(state, batch), devices)
        streamed = batches.stream(start, stage.steps, host, host_count)
        for done, batch in enumerate(_sent_ahead(streamed, devices), start + 1):
            state, metrics = call(state, None, batch)
            yield done, state, metrics
        return

    # Flat rows, because accelerators pad a last axis of three channels.
    shapes = {name: array.shape[1:] for name, array in batches.arrays.items()}
    spread: Callable[[np.ndarray, Devices], jax.Array]
    if host_count == 1:
        rows, spread = batches.take(slice(None)), _replicate
    else:  # Each host reads a share, and the interconnect brings the rest.
        rows, spread = batches.take(hosts.share(len(batches.rows), devices)), hosts.gather
    data = {
        name: spread(array.reshape(len(array), math.prod(shapes[name])), devices)
        for name, array in rows.items()
    }
    del rows

    def one_step(state: State, data: Batch, positions: jax.Array) -> tuple[State, Metrics]:
        batch = {k: v[positions].reshape(len(positions), *shapes[k]) for k, v in data.items()}
        return step(state, batch)

    def one_epoch(state: State, data: Batch, positions: jax.Array) -> tuple[State, Metrics]:
        state, metrics = jax.lax.scan(lambda s, p: one_step(s, data, p), state, positions.T)
        return state, {name: values.mean() for name, values in metrics.items()}

    call = _compile(one_epoch if stage.scan else one_step, devices)
    length = batches.per_epoch if stage.scan else 1
    for first in range(start, stage.steps, length):
        # A run that streamed its data on other devices may have stopped within an epoch.
        steps = range(first, min(first + length, stage.steps))
        positions = np.column_stack([batches.positions(i, host, host_count) for i in steps])
        state, metrics = call(
            state, data, _split(positions if stage.scan else positions[:, 0], devices)
        )
        yield steps.stop, state, metrics


def _split(rows: Any, devices: Devices) -> Any:
    """With a leading axis for this host's devices, if there are several in all."""
    own = len(hosts.own(devices))
    if len(devices) == 1:
        return rows
    return jax.tree.map(lambda a: a.reshape(own, len(a) // own, *a.shape[1:]), rows)


def _sent_ahead(batches: Iterator[Any], devices: Devices) -> Iterator[Any]:
    """Each batch starts for its devices before the step of the one before it is launched."""
    own = hosts.own(devices)
    by_device = jax.NamedSharding(jax.sharding.Mesh(np.array(own), (AXIS,)), jax.P(AXIS))
    place = by_device if len(devices) > 1 else own[0]
    sent = (jax.device_put(_split(batch, devices), place) for batch in batches)
    return (batch for batch, _ in itertools.pairwise(itertools.chain(sent, [None])))


def _replicate(tree: Any, devices: Devices) -> Any:
    everywhere = jax.NamedSharding(jax.sharding.Mesh(np.array(devices), (AXIS,)), jax.P())
    return jax.device_put(tree, everywhere if len(devices) > 1 else devices[0])


def _compile(function: Callable, devices: Devices) -> Callable:
    """For ``function(state, shared, rows)``: each device gets its part of ``rows``, split."""
    on_cpu = devices[0].platform == "cpu"
    if len(devices) == 1:
        # On a CPU a step's time lies in library calls, and LLVM's further passes only delay it.
        options = {"xla_backend_optimization_level": 1} if on_cpu else {}
        return jax.jit(function, donate_argnums=0, compiler_options=options)
    mapped = jax.pmap(
        function, AXIS, in_axes=(None, None, 0), out_axes=None, devices=devices, donate_argnums=0
    )

    def call(state: State, shared: Any, parts: Any) -> tuple[State, Metrics]:
        # CPU devices share threads, so a later step could starve an earlier one's collective.
        state = jax.block_until_ready(state) if on_cpu else state
        with hosts.compiling_alike(devices):
            return mapped(state, shared, parts)

    return call
