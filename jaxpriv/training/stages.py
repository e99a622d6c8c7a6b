"""A stage: a first state, a step and its batches, ready for the loop."""

import functools
from collections.abc import Callable
from typing import NamedTuple

import jax
import numpy as np

from jaxpriv.config import Config, Schedule
from jaxpriv.data.batches import Batches
from jaxpriv.training import contrastive, defence
from jaxpriv.training.state import Columns, State, Step, make_optimizer


class Labels(NamedTuple):
    """Class numbers, with a column per label, and the ``rows`` to train on."""

    targets: np.ndarray
    private: np.ndarray
    columns: Columns
    rows: np.ndarray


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
    if config.defence.hides_input:
        arrays["inputs"] = inputs
    if config.defence.hides_attribute:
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
    key = jax.random.fold_in(jax.random.PRNGKey(config.seed), is_defence)
    init = jax.jit(functools.partial(method.init, config=config, columns=labels.columns, tx=tx))
    return Stage(
        name,
        functools.partial(init, key, batches.take(slice(1))),
        functools.partial(method.make_step, config, labels.columns, tx),
        batches,
        steps,
        scan=is_defence,
    )
