"""Applies a compiled model to any number of rows, in float32 on every platform."""

import collections
import functools
from collections.abc import Callable, Iterable, Iterator
from concurrent.futures import Future
from typing import Any, cast

import jax
import numpy as np

from jaxpriv._models.resnet import ResNet
from jaxpriv._models.vit import Vit
from jaxpriv.config import EncoderConfig
from jaxpriv.errors import JaxprivError


def encoder_of(
    settings: EncoderConfig, dtype: Any = np.float32, axis_name: str | None = None
) -> Any:
    if settings.architecture == "vit":
        return Vit(settings.vit, dtype)
    return ResNet(settings.architecture, dtype, axis_name)


def in_float32[Function: Callable](function: Function) -> Function:
    """Without this, an accelerator rounds the factors of its products to TF32 or bfloat16."""

    @functools.wraps(function)
    def exact(*arguments: Any, **options: Any) -> Any:
        with jax.default_matmul_precision("highest"):
            return function(*arguments, **options)

    return cast(Function, exact)


BATCH_SIZE = 128


def in_batches(rows: np.ndarray, size: int = BATCH_SIZE) -> Iterator[np.ndarray]:
    return (rows[start : start + size] for start in range(0, len(rows), size))


def map_rows(function: Callable, rows: np.ndarray, size: int = BATCH_SIZE) -> np.ndarray:
    """`map_batches` over an array."""
    return map_batches(function, in_batches(rows, size), size=size)


def map_batches(
    function: Callable, batches: Iterable[np.ndarray], ahead: int = 1, size: int = BATCH_SIZE
) -> np.ndarray:
    """Applies a compiled function, of which ``ahead`` calls run while the next batch is read.

    Short batches are padded, so one program serves every row whatever its neighbours. The
    function may return a future.
    """
    results: list[np.ndarray] = []
    running: collections.deque[tuple[Any, int]] = collections.deque()

    def collect() -> None:
        result, rows = running.popleft()
        results.append(np.asarray(result.result() if isinstance(result, Future) else result)[:rows])

    for batch in batches:
        padding = [(0, size - len(batch))] + [(0, 0)] * (batch.ndim - 1)
        running.append((function(np.pad(batch, padding)), len(batch)))
        if len(running) > ahead:
            collect()
    while running:
        collect()
    return np.concatenate(results)


def fit_scaler(features: np.ndarray) -> dict[str, np.ndarray]:
    from sklearn.preprocessing import StandardScaler  # Slow to load, and only training needs it.

    scaler = StandardScaler().fit(features)
    return {"mean": scaler.mean_, "scale": scaler.scale_}


def standardise(scaler: dict[str, np.ndarray], features: np.ndarray) -> np.ndarray:
    scaled = np.empty(features.shape, np.float32)
    with np.errstate(over="ignore"):
        for rows, out in zip(in_batches(features), in_batches(scaled), strict=True):
            out[:] = (rows - scaler["mean"]) / scaler["scale"]
    return scaled


def finite_templates(release: Callable, scaled: np.ndarray, draws: np.ndarray) -> np.ndarray:
    """``release(scaled, draws)`` of all the rows, none of which may overflow."""
    templates = map_rows(lambda rows: release(scaled[rows], draws[rows]), np.arange(len(scaled)))
    if len(faulty := np.flatnonzero(~np.isfinite(templates).all(axis=1))):
        raise JaxprivError(f"Row {faulty[0]} is NaN, or too far from the training rows.")
    return templates


def require_rows(what: str, array: np.ndarray, shape: tuple[int, ...]) -> None:
    if array.shape[1:] != shape or not len(array):
        wanted = ", ".join(map(str, shape))
        raise JaxprivError(f"This run takes {what} of shape (n, {wanted}); got {array.shape}.")
