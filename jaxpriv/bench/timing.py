"""Clocks."""

import functools
import time
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

from jaxpriv.kernels.tile import contract
from jaxpriv.training import hosts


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
