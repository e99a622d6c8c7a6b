"""A whole run: encoder, defence, audit."""

import contextlib
import dataclasses
import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxpriv.audit import Audit
from jaxpriv.config import Config, Schedule, preset
from jaxpriv.data.splits import TRAIN
from jaxpriv.errors import JaxprivError
from jaxpriv.models.batching import fit_scaler, in_batches, standardise
from jaxpriv.pipeline import assessment, certified, pretrained
from jaxpriv.pipeline.claiming import FURTHER_TEST_PEOPLE, claim
from jaxpriv.pipeline.examples import Examples
from jaxpriv.pipeline.model import Model, encode_pixels, load_model, read_weights
from jaxpriv.pipeline.publishing import forget_other_results, publish, stop_if_hopeless
from jaxpriv.progress import Progress
from jaxpriv.release import outlook
from jaxpriv.release.study import Population, Study
from jaxpriv.runs.checkpoints import Checkpoints
from jaxpriv.stats.limits import Limits
from jaxpriv.training import hosts, loop
from jaxpriv.training.devices import Devices, fit_batch
from jaxpriv.training.scaling import BatchSize, Hardware, scale
from jaxpriv.training.stages import Stage, defence_stage, encoder_stage
from jaxpriv.training.state import State


class Trained(NamedTuple):
    folder: Path
    model: Model
    audit: Audit


def train(
    examples: Examples,
    config: Config | None = None,
    out: str | Path | None = None,
    *,
    batch_size: BatchSize = None,
    learning_rate: float | None = None,
    devices: Devices | None = None,
    checkpoint_every: float = loop.SECONDS_PER_CHECKPOINT,
    report_images: bool = False,
    profile: bool = False,
    progress: Progress | None = None,
) -> Trained | None:
    """Trains an encoder and a defence, then audits the templates of the rows held out.

    After ``jax.distributed.initialize``, call it on every host. All but the leader get None.

    Args:
        examples: From `load_images` or `load_features`. Features need no encoder.
        config: By default, the quick preset with the certified defence.
        out: The run folder, local or ``gs://``; an unfinished run in it resumes. By default, a
            folder under ``runs/`` that is named after the data and the settings.
        batch_size: Replaces the stages' batch sizes, and scales their learning rates to match.
            ``"auto"`` grows them with the number of accelerators.
        learning_rate: Of the first stage, whatever its batch size.
        devices: The devices that share each batch. By default, all of every host's.
        checkpoint_every: Seconds between saves.
        report_images: Whether the report shows a few images and their reconstructions.
        profile: Write a trace of each stage into ``out/profile``.
        progress: Called with a task's name, how much is done and the total.

    Raises:
        JaxprivError: On bad input, a NaN loss, or a folder that holds another run.
        LimitNotMetError: Before training, if the held-out people are too few for any run to pass.
            A run that ends without passing is no error here: see ``audit.passed``.
    """
    with hosts.together(), contextlib.ExitStack() as held:
        devices, config = devices or hosts.all_devices(), config or preset()
        as_loaded = Population(examples.targets, examples.private, examples.groups, examples.split)
        limits, is_code = _limits(config, as_loaded), config.defence.kind == "certified"
        further = 0
        if limits and is_code and examples.test_is_drawn:
            further = outlook.further_test_people(as_loaded, limits, config.seed)
        config_for = functools.partial(
            _fit_config, config, examples, as_loaded, batch_size, learning_rate, devices
        )
        run, config = held.enter_context(
            claim(out, examples.name, examples.describe(), config_for, further, devices)
        )
        further = run.record[FURTHER_TEST_PEOPLE]
        population = outlook.with_test_people(as_loaded, further, config.seed)
        if further:
            unit = "rows" if examples.groups is None else "people"
            note = f"Tested on {further:,} of the training {unit} as well, to narrow the result."
            examples = dataclasses.replace(examples, notes=(*examples.notes, note))
        unseen = assessment.unseen_rows(config, population)
        if limits:
            stop_if_hopeless(run, outlook.look_ahead(population, unseen, limits, is_code), limits)
        assessment.check_auditable(config, examples, unseen)
        hosts.from_leader(lambda: forget_other_results(run))

        fit = functools.partial(
            loop.fit,
            run=run,
            devices=devices,
            progress=progress,
            profile=profile,
            checkpoint_every=checkpoint_every,
        )
        is_finished = hosts.from_leader(lambda: run.has_checkpoint("model"))
        weights = read_weights(run) if is_finished else {}
        features, labels = examples.inputs, population.labels
        if examples.preparation is not None:
            if not is_finished:
                stage = encoder_stage(config, examples.inputs, labels)
                weights["encoder"] = _train_encoder(config, stage, fit)
            features = _encode(config, weights["encoder"], examples.inputs, devices, progress)
        if not is_finished:
            weights["scaler"] = fit_scaler(features[labels.rows])
        scaled = standardise(weights["scaler"], features)
        inputs = scaled if examples.preparation is None else examples.inputs
        if not is_finished:
            params = fit(defence_stage(config, scaled, inputs, labels)).params
            weights["defence"] = {name: p for name, p in params.items() if name != "adversary"}

        trained = None
        if hosts.is_leader():  # The rest is on one of its own devices.
            certificate = None
            if is_code:
                study = Study(population, scaled, weights["scaler"]["scale"])
                certificate = certified.fit_once(run, config, study, weights, inputs, progress)
            if not is_finished:
                with Checkpoints(run.checkpoints("model")) as checkpoints:
                    checkpoints.save(0, weights)
            model = load_model(run.folder)  # What is audited is what was stored.
            result, facts = assessment.assess(
                model, certificate, examples, population, features, progress
            )
            publish(run, result, facts, report_images)
            model = dataclasses.replace(model, decision=result.decision)
            trained = Trained(run.folder, model, result)
        hosts.exchange()  # The others wait, since the runtime ends every host when one leaves.
    return trained


def _limits(config: Config, population: Population) -> Limits | None:
    """Raises now what the later stages would raise after training."""
    defence = config.defence
    if (defence.hides_attribute or defence.kind == "certified") and not population.private:
        raise JaxprivError(
            f"--defence {defence.kind} hides an attribute: name one with --private, "
            "or pass --defence reconstruction."
        )
    if not defence.has_limits:
        return None
    if not population.private:
        raise JaxprivError("--max-leak limits the leak of a column: name one with --private.")
    outlook.check_countable(population)
    return population.limits(defence.max_leak)


def _train_encoder(config: Config, stage: Stage, fit: Callable[..., State]) -> dict[str, Any]:
    init = config.encoder.init
    start_from = None if init is None else functools.partial(pretrained.start_from, init)
    state = fit(stage, start_from=start_from)
    return {"params": state.params["encoder"], "batch_stats": state.batch_stats}


def _fit_config(
    config: Config,
    examples: Examples,
    population: Population,
    batch_size: BatchSize,
    learning_rate: float | None,
    devices: Devices,
    hardware: Hardware | None,
    further_test_people: int,
) -> Config:
    """Settles what the settings leave to data and hardware, and refuses what cannot work."""
    rows = len(outlook.with_test_people(population, further_test_people, config.seed).rows(TRAIN))

    def fitted(stage: str, schedule: Schedule) -> Schedule:
        if hardware is None:  # A run from before batches scaled anything.
            size = None if batch_size == "auto" else batch_size
            schedule = fit_batch(schedule.replace(batch_size=size), rows, len(devices))
        else:
            schedule = scale(stage, schedule, batch_size, rows, hardware)
        is_first = stage == "encoder" or examples.preparation is None
        return schedule.replace(learning_rate=learning_rate) if is_first else schedule

    encoder, defence = config.encoder, config.defence
    defence = defence.replace(schedule=fitted("defence", defence.schedule))
    if not defence.schedule.steps(rows):
        raise JaxprivError("The defence needs at least one epoch.")
    if examples.preparation is None:
        # Unlike an encoder's, these columns need not be redundant, so noise could drown a label.
        return config.replace(defence=defence.replace(feature_noise=0.0))
    if config.backend == "pallas" and devices[0].platform == "cpu":
        raise JaxprivError("--backend pallas needs a Hopper GPU or a TPU, and this is a CPU.")
    if encoder.image_size not in (None, examples.preparation.size):
        raise JaxprivError(
            f"The settings ask for images of {encoder.image_size} pixels, but they were loaded at "
            f"{examples.preparation.size}. Pass size={encoder.image_size} to load_images."
        )
    flip = encoder.augmentation.flip
    encoder = encoder.replace(
        image_size=examples.preparation.size,
        augmentation=encoder.augmentation.replace(
            flip=examples.are_faces if flip is None else flip
        ),
        schedule=fitted("encoder", encoder.schedule),
    )
    return config.replace(encoder=encoder, defence=defence)


def _encode(
    config: Config, variables: Any, images: np.ndarray, devices: Devices, progress: Progress | None
) -> np.ndarray:
    """The features of all images, of which each device encodes its share."""

    def batches(rows: np.ndarray) -> Iterator[np.ndarray]:
        done = 0
        for some in in_batches(rows):
            yield images[some]
            done += len(some)
            if progress is not None:
                progress("Encoding", done, len(rows))

    return hosts.map_rows(
        lambda rows: encode_pixels(config, variables, batches(rows), hosts.own(devices)),
        len(images),
        devices,
    )
