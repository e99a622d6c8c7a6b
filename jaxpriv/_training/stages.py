"""A stage: a first state, a step, and batches that depend only on the seed and the step."""

import collections
import functools
import math
from collections.abc import Callable, Iterator, Mapping
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass
from typing import Literal, NamedTuple

import jax
import numpy as np

from jaxpriv._labelled import Columns, Labels
from jaxpriv._training import contrastive, defence
from jaxpriv._training.state import Batch, State, Step, initialiser, make_optimizer
from jaxpriv.config import Config, Schedule

_BATCHES_AHEAD = 4


@functools.lru_cache(maxsize=2)
def _shuffled(rows: int, seed: int, epoch: int) -> np.ndarray:
    return np.random.default_rng([seed, epoch]).permutation(rows)


@dataclass(frozen=True)
class Batches:
    """Whole batches of ``rows`` of some arrays, which may be memory maps, shuffled each epoch.

    The rows left over at the end of an epoch are different ones each time.
    """

    arrays: Mapping[str, np.ndarray]
    rows: np.ndarray
    size: int
    seed: int

    @property
    def per_epoch(self) -> int:
        return len(self.rows) // self.size

    @property
    def nbytes(self) -> int:
        """The memory that all the rows take."""
        row_bytes = sum(math.prod(a.shape[1:]) * a.itemsize for a in self.arrays.values())
        return len(self.rows) * row_bytes

    def positions(self, step: int, host: int = 0, hosts: int = 1) -> np.ndarray:
        """Where in ``rows`` the step's batch lies, or one host's share of it."""
        epoch, batch = divmod(step, self.per_epoch)
        order = _shuffled(len(self.rows), self.seed, epoch)
        whole = order[batch * self.size : (batch + 1) * self.size]
        return np.split(whole, hosts)[host].astype(np.int32)

    def take(self, positions: np.ndarray | slice) -> dict[str, np.ndarray]:
        rows = self.rows[positions]
        return {name: np.asarray(array[rows]) for name, array in self.arrays.items()}

    def stream(
        self, start: int, stop: int, host: int = 0, hosts: int = 1
    ) -> Iterator[dict[str, np.ndarray]]:
        """One host's share of the batches of these steps, read ahead on other threads."""
        with ThreadPoolExecutor(_BATCHES_AHEAD) as pool:
            reading: collections.deque[Future] = collections.deque()
            for step in range(start, stop):
                reading.append(pool.submit(self.take, self.positions(step, host, hosts)))
                if len(reading) > _BATCHES_AHEAD:
                    yield reading.popleft().result()
            yield from (batch.result() for batch in reading)


class Stage(NamedTuple):
    """What the loop runs.

    Attributes:
        make_step: Takes the name of the mapped axis, or None on one device.
        scan: Run a whole epoch per call. Not for convolutions, which are many times slower
            inside a loop on XLA's CPU back end.
    """

    name: str
    init: Callable[[], State]
    make_step: Callable[[str | None], Step]
    batches: Batches
    steps: int
    scan: bool


def encoder_stage(config: Config, images: np.ndarray, labels: Labels) -> Stage:
    return _stage("encoder", config, config.encoder.schedule, {"inputs": images}, labels)


def defence_stage(
    config: Config, features: np.ndarray, inputs: np.ndarray, labels: Labels
) -> Stage:
    """``features`` are standardised, and ``inputs`` are what they were made from."""
    arrays = {"features": features}
    if config.defence.traits.hides_input:
        arrays["inputs"] = inputs
    if config.defence.traits.hides_attribute:
        arrays["blind_losses"] = np.zeros(labels.private.shape, np.float32)
        arrays["blind_losses"][labels.rows] = defence.blind_losses(
            config.defence, labels.targets[labels.rows], labels.private[labels.rows]
        )
    return _stage("defence", config, config.defence.schedule, arrays, labels)


def _stage(
    name: str, config: Config, schedule: Schedule, arrays: dict[str, np.ndarray], labels: Labels
) -> Stage:
    is_defence = name == "defence"
    method = defence if is_defence else contrastive
    arrays = arrays | {"targets": labels.targets, "private": labels.private}
    batches = Batches(arrays, labels.rows, schedule.batch_size, config.seed)
    steps = schedule.steps(len(labels.rows))
    tx = make_optimizer(schedule, steps)

    def init(seed: jax.Array, batch: Batch) -> State:
        key = jax.random.fold_in(jax.random.PRNGKey(seed), is_defence)
        return method.init(key, batch, config, labels.columns, tx)

    return Stage(
        name,
        initialiser(init, np.uint32(config.seed), batches.take(slice(1))),
        functools.partial(method.make_step, config, labels.columns, tx),
        batches,
        steps,
        scan=is_defence,
    )


_BINARY = Columns(targets=(2,), private=(2,))


def synthetic_stage(
    name: Literal["encoder", "defence"],
    config: Config,
    rows: int,
    *,
    feature_size: int = 512,
    columns: Columns = _BINARY,
) -> Stage:
    """A stage on ``rows`` RGB images of ``config.encoder.image_size`` pixels a side (or 64)."""
    rng, side = np.random.default_rng(0), config.encoder.image_size or 64
    images = rng.integers(256, size=(rows, side, side, 3), dtype=np.uint8)
    targets, private = (rng.integers(c, size=(rows, len(c)), dtype=np.int32) for c in columns)
    labels = Labels(targets, private, columns, np.arange(rows))
    if name == "encoder":
        return encoder_stage(config, images, labels)
    features = rng.standard_normal((rows, feature_size), np.float32)
    return defence_stage(config, features, images, labels)
