"""The classifier whose beliefs about the targets and the secrets a code is drawn from."""

import collections
import functools
from dataclasses import dataclass, field
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jaxtyping import Array, Float

from jaxpriv._labelled import LabelledSet
from jaxpriv._models.apply import in_float32, map_rows
from jaxpriv._training.defence import classifier
from jaxpriv._training.devices import run_steps
from jaxpriv._training.stages import Stage
from jaxpriv.config import DefenceConfig


@jax.tree_util.register_dataclass
@dataclass(frozen=True)
class Reader:
    """What a certified run's second stage trains. ``classes`` count the targets', then the rest."""

    params: Any
    classes: tuple[int, ...] = field(metadata={"static": True})

    @classmethod
    def of(cls, labelled: LabelledSet, params: Any) -> "Reader":
        return cls(params, sum(labelled.labels.columns, ()))

    @in_float32
    def logits(self, features: Float[Array, "n d"]) -> list[Array]:
        model = classifier(DefenceConfig("certified"), self.classes)
        return model.apply({"params": self.params}, features)  # type: ignore[return-value]

    def read(self, features: np.ndarray) -> list[np.ndarray]:
        """`logits` of any number of rows."""
        joined = map_rows(functools.partial(_joined, self), features)
        return np.split(joined, np.cumsum(self.classes[:-1]), axis=1)


@jax.jit
def _joined(reader: Reader, features: Array) -> Array:
    return jnp.concatenate(reader.logits(features), axis=1)


def train_alone(stage: Stage) -> Any:
    """The weights at the end of a short stage, from one device and with no run folder."""
    steps = run_steps(stage, stage.init(), jax.local_devices()[:1])
    _, state, _ = collections.deque(steps, maxlen=1).pop()
    return jax.device_get(state.params)
