"""How the hosts of a run agree, share out rows, and stop or fail together.

Decisions travel through the store of JAX's distributed runtime and not through the devices, whose
collectives have time limits and cannot be interrupted.
"""

import contextlib
import dataclasses
import json
import math
import signal
import threading
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import jax
import numpy as np

from jaxpriv import errors
from jaxpriv._io import first_line
from jaxpriv.errors import DeviceMemoryError, JaxprivError, TransientError


class Stopped(KeyboardInterrupt):
    """A run was asked to stop, and can go on from what it has saved."""

    def __init__(self, signal_number: int, message: str) -> None:
        super().__init__(message)
        self.signal_number = signal_number


@contextlib.contextmanager
def on_first_signal(react: Callable[[int], None]) -> Iterator[None]:
    """Hands the first SIGINT or SIGTERM to ``react``. A second one acts as it did before."""
    can_handle = threading.current_thread() is threading.main_thread()
    numbers = (signal.SIGINT, signal.SIGTERM) if can_handle else ()

    def restore() -> None:
        for number, handler in usual.items():
            signal.signal(number, signal.SIG_DFL if handler is None else handler)

    def handle(number: int, frame: Any) -> None:
        restore()
        react(number)

    usual = {number: signal.signal(number, handle) for number in numbers}
    try:
        yield
    finally:
        restore()


def stop_now(number: int) -> None:
    """Unwinds the program, which frees its locks and tells the other hosts."""
    raise Stopped(number, "Stopped. Run the same command to go on.")


def explain(error: BaseException) -> JaxprivError | None:
    """The error that a user should see, or None for a fault of jaxpriv's own."""
    if isinstance(error, JaxprivError):
        return error
    line = first_line(error)
    is_out_of_memory = "RESOURCE_EXHAUSTED" in line or "out of memory" in line.lower()
    is_one_cpu = is_out_of_memory and jax.process_count() == 1 and jax.default_backend() == "cpu"
    if isinstance(error, MemoryError) or is_one_cpu:
        return JaxprivError(f"Out of memory. Use fewer rows or columns. {line}")
    if is_out_of_memory:
        return DeviceMemoryError(
            f"A device is out of memory. Use a smaller `batch_size` or `size`. {line}"
        )
    if isinstance(error, OSError):
        return JaxprivError(str(error))
    # A broken collective comes as either kind.
    is_from_xla = isinstance(error, jax.errors.JaxRuntimeError) or "Gloo" in str(error)
    will_recur = line.startswith(("INVALID_ARGUMENT", "UNIMPLEMENTED")) or "Mosaic" in line
    if is_from_xla and not will_recur and jax.distributed.is_initialized():
        return TransientError(
            f"The devices' shared work failed, as it does when another host dies: {line}\n"
            "Run the same command on every host to go on."
        )
    return None


AXIS = "batch"
_LONGEST_PAUSE = 0.2
_BYTES_PER_GATHER = 2**28

Devices = Sequence[Any]


@dataclasses.dataclass
class _Count:
    """Each outermost `together` is a job of its own, which no earlier failure reaches."""

    job: int = 0
    exchanges: int = 0
    depth: int = 0

    def key(self, name: object) -> str:
        return f"jaxpriv/{self.job}/{name}"


_count = _Count()


def _store() -> Any:
    """The key-value store of JAX's distributed runtime, which has no public name."""
    try:
        from jax._src.distributed import global_state

        store: Any = global_state.client
        _ = store.key_value_set, store.key_value_dir_get, store.key_value_delete
    except (ImportError, AttributeError) as error:
        raise JaxprivError(
            f"A run on several hosts needs a part of JAX that jax {jax.__version__} has moved "
            f"({error}). Install jax 0.12 or earlier, or a later jaxpriv."
        ) from error
    return store


def is_leader() -> bool:
    """Whether this is the one host that logs, saves and reports."""
    return jax.process_index() == 0


def all_devices() -> Devices:
    """Every host's devices, one host after another."""
    if jax.process_count() == 1:
        return jax.local_devices()
    devices = sorted(jax.devices(), key=lambda device: device.process_index)
    counts = np.bincount([device.process_index for device in devices]).tolist()
    if len(set(counts)) > 1:
        raise JaxprivError(f"Every host needs as many devices as the others; they have {counts}.")
    return devices


def own(devices: Devices) -> Devices:
    return [device for device in devices if device.process_index == jax.process_index()]


def place_among(devices: Devices) -> tuple[int, int]:
    """This host's number among those that the devices belong to, and their count."""
    hosts = len(devices) // len(own(devices))
    return (jax.process_index() if hosts > 1 else 0), hosts


def exchange(value: Any = None) -> list[Any]:
    """Every host's ``value``, as JSON carries it. Waits for them however long they take.

    Raises:
        JaxprivError, Stopped: If that ended another host, inside `together`.
    """
    if jax.process_count() == 1:
        return [value]
    store, host, number = _store(), jax.process_index(), _count.exchanges
    _count.exchanges += 1
    store.key_value_set(_count.key(f"{number}/{host:06}"), json.dumps(value))
    began = time.monotonic()
    while True:
        # In this order, so that a failure that follows this exchange does not cut it short.
        failures = store.key_value_dir_get(_count.key("failures"))
        if len(found := store.key_value_dir_get(_count.key(number))) == jax.process_count():
            break
        for _, failure in failures:
            kind, message = json.loads(failure)
            raise (
                Stopped(kind, message) if isinstance(kind, int) else getattr(errors, kind)(message)
            )
        time.sleep(min(_LONGEST_PAUSE, 1e-3 + (time.monotonic() - began) / 10))
    store.key_value_delete(_count.key(f"{number - 1}/{host:06}"))  # All have read it by now.
    return [json.loads(text) for _, text in sorted(found)]


def from_leader(compute: Callable[[], Any]) -> Any:
    """What ``compute`` returns on the leading host, which alone calls it."""
    return exchange(compute() if is_leader() else None)[0]


@contextlib.contextmanager
def together() -> Iterator[None]:
    """Passes whatever ends this host on to the others, which raise it in their next `exchange`."""
    _count.depth += 1
    try:
        yield
    except BaseException as error:
        if jax.process_count() > 1:
            _tell_others(error)
        raise
    finally:
        _count.depth -= 1
        if not _count.depth:
            _count.job, _count.exchanges = _count.job + 1, 0


def _tell_others(error: BaseException) -> None:
    failure: tuple[int | str, str]
    if isinstance(error, Stopped):
        failure = error.signal_number, str(error)
    else:
        known = explain(error) or JaxprivError(first_line(error))
        failure = type(known).__name__, f"Host {jax.process_index()} failed: {known}"
    # The first to fail keeps the entry, and a dead leader may have taken the store along.
    with contextlib.suppress(jax.errors.JaxRuntimeError):
        _store().key_value_set(_count.key("failures/first"), json.dumps(failure))


@contextlib.contextmanager
def compiling_alike(devices: Devices) -> Iterator[None]:
    """Keeps programs that span CPU or GPU hosts out of JAX's persistent cache.

    Only the first host would find them there. On a GPU it would then skip its share of the
    autotuning, for which the others wait. A CPU program that was loaded orders its collectives
    otherwise than one just compiled, and between hosts they are matched by order alone.
    """
    if devices[0].platform == "tpu" or place_among(devices)[1] == 1:
        yield
        return
    setting = "jax_persistent_cache_min_compile_time_secs"
    usual = jax.config.values[setting]
    jax.config.update(setting, math.inf)
    try:
        yield
    finally:
        jax.config.update(setting, usual)


def share(rows: int, devices: Devices) -> np.ndarray:
    """This host's part of so many rows, for `gather`. The last row is repeated to fill it."""
    host, hosts = place_among(devices)
    length = -(-rows // len(devices)) * len(devices) // hosts
    return np.minimum(np.arange(host * length, (host + 1) * length), rows - 1)


def gather(part: np.ndarray, devices: Devices) -> jax.Array:
    """The hosts' parts one after another, on each of this host's devices."""
    exchange()  # The first collective fails if a host is late for it.
    joined = jax.pmap(
        lambda rows: jax.lax.all_gather(rows, AXIS, tiled=True),
        AXIS,
        out_axes=None,
        devices=devices,
    )
    count = len(own(devices))
    with compiling_alike(devices):
        whole = joined(part.reshape(count, len(part) // count, *part.shape[1:]))
    return jax.block_until_ready(whole)


def agree(wish: bool, devices: Devices) -> bool:
    """Whether the hosts of all these devices wish it.

    This also connects the devices, which the first step could not if one host compiled it late.
    """
    if place_among(devices)[1] == 1:
        return wish
    return bool(np.asarray(gather(np.full(len(own(devices)), wish, np.int32), devices)).all())


def map_rows(
    function: Callable[[np.ndarray], np.ndarray], rows: int, devices: Devices
) -> np.ndarray:
    """``function(np.arange(rows))`` on every host, each having computed its own share."""
    hosts = place_among(devices)[1]
    if hosts == 1:
        return function(np.arange(rows))
    part = function(share(rows, devices))
    whole = np.empty((hosts, *part.shape), part.dtype)
    # In pieces, since the whole need not fit a device.
    length = len(own(devices)) * max(1, _BYTES_PER_GATHER // (part[0].nbytes * len(devices)))
    for start in range(0, len(part), length):
        piece = np.asarray(gather(part[start : start + length], devices))
        whole[:, start : start + length] = piece.reshape(hosts, -1, *part.shape[1:])
    return whole.reshape(-1, *part.shape[1:])[:rows]


class AllHosts:
    """What decoding needs to be shared, since it lies below this module."""

    def exchange(self, value: Any) -> list[Any]:
        return exchange(value)

    def map_rows(self, function: Callable[[np.ndarray], np.ndarray], rows: int) -> np.ndarray:
        return map_rows(function, rows, all_devices())
