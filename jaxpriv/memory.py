"""Refuses work that cannot fit memory. Past a container's limit, the kernel would just kill it."""

import contextlib
from pathlib import Path

import psutil

from jaxpriv.errors import JaxprivError


def memory_limit() -> int:
    """The least of the machine's memory, its container's limit and the process's own."""
    limits = [psutil.virtual_memory().total + psutil.swap_memory().total]
    with contextlib.suppress(OSError, ValueError):  # It reads "max" where there is none.
        limits.append(int(Path("/sys/fs/cgroup/memory.max").read_text()))
    if hasattr(psutil, "RLIMIT_AS"):
        limits.append(psutil.Process().rlimit(psutil.RLIMIT_AS)[0])
    return min(limit for limit in limits if limit > 0)


def require_memory(least: int, work: str) -> None:
    if least > (limit := memory_limit()):
        raise JaxprivError(
            f"Out of memory: {work} needs at least {least / 1e9:.1f} GB, and the limit here is "
            f"{limit / 1e9:.1f} GB. Use fewer rows or columns."
        )
