"""One sweep's data and settings, and the folder that lets it resume."""

import dataclasses
import functools
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

from jaxpriv._distributed.hosts import Devices
from jaxpriv._labelled import TEST, TRAIN, VALIDATION, LabelledSet, Labels
from jaxpriv._progress import Progress
from jaxpriv._runs import lock_run
from jaxpriv._stats.splits import Split
from jaxpriv._training import loop
from jaxpriv._training.stages import Stage
from jaxpriv._training.state import State
from jaxpriv.audit.gan import GanAttack
from jaxpriv.config import Config
from jaxpriv.data._decoding import digest
from jaxpriv.pipeline._examples import Examples

Arrays = dict[str, Any]


@dataclasses.dataclass(frozen=True)
class Study:
    """What all rows have in common.

    Attributes:
        config: The settings that the paper's rows start from.
        gan: The paper's decoder, or None for the quick one in its place.
    """

    examples: Examples
    config: Config
    gan: GanAttack | None
    out: Path
    devices: Devices
    progress: Progress

    @functools.cached_property
    def folder(self) -> Path:
        """Named after the data and the settings, so that no sweep reads another's results."""
        settings = [self.examples.describe(), self.config]
        return self.out / f"{self.examples.name}-{digest(settings)[:8]}"

    @functools.cached_property
    def split(self) -> Split:
        parts = (TRAIN, VALIDATION, TEST)
        return Split(*(np.flatnonzero(self.examples.split == part) for part in parts))

    @functools.cached_property
    def population(self) -> LabelledSet:
        rows = self.examples
        return LabelledSet(rows.targets, rows.private, rows.groups, rows.split)

    @property
    def labels(self) -> Labels:
        return self.population.labels

    def fit(self, stage: Stage, name: str) -> State:
        """Trains a stage, or goes on from its last checkpoint."""
        with lock_run(self.folder / "training" / name, {}) as run:

            def report(_: str, done: int, total: int) -> None:
                self.progress(f"Training {name}", done, total)

            return loop.fit(stage, run, self.devices, progress=report)


def kept(compute: Callable[..., Arrays]) -> Callable[..., Arrays]:
    """Keeps the result of ``compute(study, *names)`` in the study's folder, and reuses it."""

    @functools.wraps(compute)
    def load(study: Study, *names: object) -> Arrays:
        path = study.folder / compute.__name__ / f"{'-'.join(map(str, names))}.npz"
        if not path.exists():
            arrays = compute(study, *names)
            path.parent.mkdir(parents=True, exist_ok=True)
            draft = path.with_suffix(".draft.npz")
            np.savez(draft, **arrays)
            draft.replace(path)
        with np.load(path) as file:
            return dict(file)

    return load
