"""Shares the cores among whole tasks, and not within their small matrix products.

The threads of BLAS and OpenMP spin while they wait for each other. On a busy machine one of them
is often not running, and the others then burn their turns.
"""

import contextlib
import functools
import warnings
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor

import joblib
from sklearn.exceptions import ConvergenceWarning
from threadpoolctl import ThreadpoolController

_BYTES_AT_ONCE = 2**29  # Of the tasks' inputs, of which each makes a few copies.
_libraries = functools.cache(ThreadpoolController)  # Finding them takes milliseconds.


@contextlib.contextmanager
def single_threaded() -> Iterator[None]:
    with _libraries().limit(limits=1):
        yield


def in_parallel[Result](
    tasks: Sequence[Callable[[], Result]], input_bytes: int = 0
) -> list[Result]:
    """The tasks' results. Those too large to run side by side have all the cores in turn."""

    def run(task: Callable[[], Result]) -> Result:
        with single_threaded():  # OpenMP's limit is each thread's own.
            return task()

    # The filters belong to the process, so they are set here. Attackers stop early on purpose.
    with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
        if (room := _BYTES_AT_ONCE // max(input_bytes, 1)) < 2:
            return [task() for task in tasks]
        with single_threaded(), ThreadPoolExecutor(min(room, joblib.cpu_count())) as pool:
            return list(pool.map(run, tasks))
