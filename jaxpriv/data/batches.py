"""Training batches. Which rows a batch holds depends only on the seed and the step."""

import functools
import math
from collections.abc import Iterator, Mapping
from dataclasses import dataclass

import numpy as np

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
        import grain

        steps = grain.MapDataset.range(start, stop)
        batches = steps.map(lambda step: self.take(self.positions(step, host, hosts)))
        options = grain.ReadOptions(_BATCHES_AHEAD, _BATCHES_AHEAD)
        return iter(batches.to_iter_dataset(options))
