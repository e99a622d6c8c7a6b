"""Sets a process up for training and joins it to the other hosts. Commands do; imports do not."""

import ctypes
import logging
import os
import platform
import re
import sys
import threading
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import jax

from jaxpriv.errors import JaxprivError, TransientError

_M_TRIM_THRESHOLD, _M_MMAP_MAX = -1, -4


def keep_compilations(folder: Path) -> None:
    """Turns on JAX's persistent compilation cache, unless the user has placed it already.

    Several GPU hosts go without: only the first would write it, and then skip its share of the
    autotuning, for which the others wait.
    """
    if jax.distributed.is_initialized() and jax.default_backend() == "gpu":
        jax.config.update("jax_enable_compilation_cache", False)
    elif jax.config.values["jax_compilation_cache_dir"] is None:
        jax.config.update("jax_compilation_cache_dir", str(folder))
        jax.config.update("jax_persistent_cache_min_compile_time_secs", 0.2)


def mute_background_failures() -> None:
    """Drops the tracebacks that Orbax's threads print for a save whose error is raised anyway."""
    logging.getLogger("absl").setLevel(logging.CRITICAL)
    usual = sys.unraisablehook

    def unless_of_a_write_given_up(unraisable: Any) -> None:
        if str(unraisable.exc_value) != "Event loop is closed":
            usual(unraisable)

    sys.unraisablehook = unless_of_a_write_given_up


def keep_scratch_memory() -> None:
    """Has glibc reuse XLA's scratch memory on the CPU. Call it before the first computation.

    Otherwise each step's scratch is mapped afresh, and the page faults rival the arithmetic.
    """
    if platform.libc_ver()[0] != "glibc":
        return
    # Only the main thread's heap can hold large blocks, so steps must be launched from it.
    jax.config.update("jax_cpu_enable_async_dispatch", False)
    if jax.default_backend() == "cpu":
        libc = ctypes.CDLL(None)
        libc.mallopt(_M_MMAP_MAX, 0)
        libc.mallopt(_M_TRIM_THRESHOLD, -1)  # Never give the top of the heap back.


# After so long without a sign of life from a host, the runtime ends the others.
_SECONDS_UNTIL_DEAD = 60
_SECONDS_TO_ASSEMBLE = 600


def runtime_options(
    coordinator: str | None, hosts: int | None, host_id: int | None, environment: Mapping[str, str]
) -> dict[str, Any] | None:
    """The arguments of ``jax.distributed.initialize``, or None for a machine that works alone."""
    if hosts == 1 and not host_id:
        return None
    if (coordinator, hosts, host_id) != (None, None, None):
        return _from_flags(coordinator, hosts, host_id)
    # JAX sets this on import where it finds TPU chips, which it does without a network.
    if "TPU_ML_PLATFORM" in environment and environment.get("JAX_PLATFORMS") != "cpu":
        listed = environment.get("TPU_PROCESS_ADDRESSES", environment.get("TPU_WORKER_HOSTNAMES"))
        if (file := environment.get("TPU_PROCESS_ADDRESSES_PATH")) and Path(file).is_file():
            listed = Path(file).read_text()
        if listed is not None:
            return {"cluster_detection_method": "gketpu"} if "," in listed else None
        if "TPU_SKIP_MDS_QUERY" not in environment:
            return {"cluster_detection_method": "gcetpu"}
    # Only srun sets the step's variables. A batch script's own shell is a single process.
    if "SLURM_STEP_NODELIST" in environment and int(environment.get("SLURM_NTASKS", 1)) > 1:
        options: dict[str, Any] = {"cluster_detection_method": "slurm"}
        has_own_node = environment["SLURM_NTASKS"] == environment.get("SLURM_STEP_NUM_NODES")
        # JAX asks for GPU number SLURM_LOCALID, but --gpus-per-task shows each task only its own.
        shown = len(environment.get("CUDA_VISIBLE_DEVICES", "").split(","))
        per_task = environment.get("SLURM_GPUS_PER_TASK", "0").rpartition(":")[2]
        has_own_gpus = shown <= max(int(per_task), "CUDA_VISIBLE_DEVICES" in environment)
        if (has_own_node or has_own_gpus) and "JAX_LOCAL_DEVICE_IDS" not in environment:
            options["local_device_ids"] = []  # All that it sees, where JAX would take one.
        return options
    return None


def join(
    coordinator: str | None,
    hosts: int | None,
    host_id: int | None,
    give_up: Callable[[TransientError], None],
) -> None:
    """Waits for the other hosts, if there are any. Call it before the first computation.

    Args:
        give_up: Ends the process, from another thread, if a host never comes.
    """
    options = runtime_options(coordinator, hosts, host_id, os.environ)
    if options is None or jax.distributed.is_initialized():
        return
    print(f"Waiting up to {_SECONDS_TO_ASSEMBLE} s for the other hosts.", file=sys.stderr)
    # JAX's own handler would swallow SIGTERM wherever no training loop is polling it.
    jax.config.update("jax_enable_preemption_service", False)
    advice = (
        f"The hosts did not all come within {_SECONDS_TO_ASSEMBLE} s. Start the same command on "
        "each, with a --host-id of its own, and check that they reach host 0's address and port."
    )
    # JAX's own time limit aborts the process, and so would host 0's leaving before the others.
    watchdog = threading.Timer(
        _SECONDS_TO_ASSEMBLE * (1 if host_id else 1.2), give_up, [TransientError(advice)]
    )
    watchdog.daemon = True
    watchdog.start()
    try:
        jax.distributed.initialize(
            **options,
            initialization_timeout=2 * _SECONDS_TO_ASSEMBLE + 60,
            heartbeat_timeout_seconds=_SECONDS_UNTIL_DEAD,
        )
    except (ValueError, RuntimeError) as error:
        raise JaxprivError(
            f"The hosts could not find each other: {error} Pass --coordinator, --hosts and "
            "--host-id, or --hosts 1 on a machine that works alone."
        ) from error
    finally:
        watchdog.cancel()


def _from_flags(coordinator: str | None, hosts: int | None, host_id: int | None) -> dict[str, Any]:
    if coordinator is None or hosts is None or host_id is None:
        raise JaxprivError("--coordinator, --hosts and --host-id go together: pass all three.")
    if not 0 <= host_id < hosts:
        raise JaxprivError(f"--host-id counts from 0 to {hosts - 1}; got {host_id}.")
    address = re.fullmatch(r"([\w.-]+|\[[\w:]+\]):(\d+)", coordinator)
    if address is None or not 0 < int(address[2]) < 2**16:
        raise JaxprivError(f"--coordinator is host 0's ADDRESS:PORT; got {coordinator!r}.")
    is_local = address[1] in ("localhost", "127.0.0.1", "[::1]")
    return {
        "coordinator_address": coordinator,
        "num_processes": hosts,
        "process_id": host_id,
        "cluster_detection_method": "deactivate",
        # JAX would listen on every interface.
        "coordinator_bind_address": coordinator if is_local else None,
    }
