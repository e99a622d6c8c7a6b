"""Settings of the whole process that suit training. Commands apply them; imports do not."""

import ctypes
import logging
import platform
import sys
from pathlib import Path
from typing import Any

import jax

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
