"""The work that every implementation of a loss is timed on."""

import dataclasses
import functools

import jax
import jax.numpy as jnp
import numpy as np

from jaxpriv import losses
from jaxpriv.bench import _dense as dense

CONTRASTIVE = ("nt_xent", "supcon", "unicon", "private_supcon", "private_unicon")
TWO_TOWERS = ("info_nce", "clip", "siglip")
DEPENDENCE = ("squared_distance_correlation", "hsic")
LOSSES = (*CONTRASTIVE, *TWO_TOWERS, *DEPENDENCE)


@dataclasses.dataclass(frozen=True)
class Case:
    """A loss on `n` rows of `d` values, which for `nt_xent` are two views of `n / 2` images.

    With `image_shape`, a dependence measure compares uint8 images with the rows. With `queue`,
    `info_nce` has that many further keys, and no key gets a gradient. `hard` rows lie in eight
    tight clusters, and for a contrastive loss their lengths differ a hundredfold.
    """

    loss: str
    n: int
    d: int = 128
    dtype: str = "float32"
    image_shape: tuple[int, ...] | None = None
    queue: int = 0
    hard: bool = False

    def inputs(self) -> tuple[np.ndarray, ...]:
        random = np.random.default_rng(0)
        rows = random.standard_normal((self.n, self.d), np.float32)
        dtype = jnp.dtype(self.dtype)
        if self.hard:
            centres = random.standard_normal((8, self.d))[random.integers(0, 8, self.n)]
            lengths = 10 ** random.uniform(-1, 1, (self.n, 1))
            rows = (
                rows + 700 * centres if self.loss in DEPENDENCE else (rows + 8 * centres) * lengths
            )
        if self.loss == "nt_xent":
            view, noise = rows[: self.n // 2], rows[-(self.n // 2) :]
            return view.astype(dtype), (view + noise).astype(dtype)
        if self.loss in TWO_TOWERS:
            other = rows + 3 * random.standard_normal(rows.shape, np.float32)
            queue = random.standard_normal((self.queue, self.d), np.float32)
            return rows.astype(dtype), np.concatenate([other, queue]).astype(dtype)
        if self.loss in CONTRASTIVE:
            order = random.permutation(self.n).astype(np.int32)
            columns = (order % 10, order // 10 % 2)
            return rows.astype(dtype), *columns[: 2 if self.loss.startswith("private") else 1]
        if self.image_shape is None:
            other = rows + random.standard_normal(rows.shape, np.float32)
            return other.astype(dtype), rows.astype(dtype)
        images = random.integers(0, 128, (self.n, *self.image_shape), np.uint8)
        images[rows[:, 0] > 0] += 127
        return images, rows.astype(dtype)

    @property
    def differentiated(self) -> tuple[int, ...]:
        """The embeddings of a contrastive loss, and the second input of a dependence measure."""
        if self.loss in ("nt_xent", *TWO_TOWERS):
            return (0,) if self.queue else (0, 1)
        return (0,) if self.loss in CONTRASTIVE else (1,)

    @property
    def flops(self) -> float:
        """The least that the matrix products take: half of each Gram matrix, and one gradient."""
        if self.loss in TWO_TOWERS:  # A whole matrix, and each gradient.
            return 2.0 * (1 + len(self.differentiated)) * self.n * (self.n + self.queue) * self.d
        other = self.d if self.image_shape is None else np.prod(self.image_shape)
        return float(self.n**2 * (3 * self.d + (0 if self.loss in CONTRASTIVE else int(other))))

    def value_and_grad(self, backend: str, axis_name: str | None = None) -> jax.stages.Wrapped:
        """The jitted work, on one of the losses' back ends or on `"dense"`."""
        if backend == "dense":
            loss = getattr(dense, self.loss)
        else:
            loss = functools.partial(
                getattr(losses, self.loss), backend=backend, axis_name=axis_name
            )
        return jax.jit(jax.value_and_grad(lambda *inputs: loss(*inputs), self.differentiated))
