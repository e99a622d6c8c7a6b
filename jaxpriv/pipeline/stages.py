"""A whole run: encoder, defence, audit."""

import contextlib
import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from jaxpriv.audit import Audit
from jaxpriv.config import Config, Schedule, preset
from jaxpriv.errors import JaxprivError
from jaxpriv.models.batching import fit_scaler, in_batches, standardise
from jaxpriv.pipeline import assessment, certified, pretrained
from jaxpriv.pipeline.claiming import claim
from jaxpriv.pipeline.examples import Examples
from jaxpriv.pipeline.model import Model, encode_pixels
from jaxpriv.progress import Progress
from jaxpriv.release.choice import check_can_certify
from jaxpriv.release.study import Study
from jaxpriv.runs.checkpoints import Checkpoints
from jaxpriv.runs.folder import Run
from jaxpriv.runs.places import staged
from jaxpriv.training import hosts, loop
from jaxpriv.training.devices import Devices, fit_batch
from jaxpriv.training.scaling import BatchSize, Hardware, scale
from jaxpriv.training.stages import defence_stage, encoder_stage
from jaxpriv.training.state import Columns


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
    report_images: bool = True,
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
        JaxprivError: On bad input, a NaN loss, or a folder that holds another run. A code that
            misses its budget is no error here: ``audit.code["failure"]`` says why it did.
    """
    with hosts.together(), contextlib.ExitStack() as held:
        devices = devices or hosts.all_devices()
        labels = examples.labels()
        config = config or preset()
        _check_labels(config, examples, labels.columns)
        rows = len(labels.rows)
        config_for = functools.partial(
            _fit_config, config, examples, rows, batch_size, learning_rate, devices
        )
        run, config = held.enter_context(
            claim(out, examples.name, examples.describe(), config_for, devices)
        )
        fit = functools.partial(
            loop.fit,
            run=run,
            devices=devices,
            progress=progress,
            profile=profile,
            checkpoint_every=checkpoint_every,
        )
        weights: dict[str, Any] = {}
        features = examples.inputs
        if examples.preparation is not None:
            init = config.encoder.init
            start_from = None if init is None else functools.partial(pretrained.start_from, init)
            state = fit(encoder_stage(config, examples.inputs, labels), start_from=start_from)
            variables = {"params": state.params["encoder"], "batch_stats": state.batch_stats}
            features = _encode(config, variables, examples.inputs, devices, progress)
            weights["encoder"] = variables

        scaler = weights["scaler"] = fit_scaler(features[labels.rows])
        scaled = standardise(scaler, features)
        inputs = scaled if examples.preparation is None else examples.inputs
        params = fit(defence_stage(config, scaled, inputs, labels)).params
        weights["defence"] = {name: part for name, part in params.items() if name != "adversary"}

        trained = None
        if hosts.is_leader():
            if config.defence.kind == "certified":
                study = Study(scaled, scaler["scale"], *labels[:3], examples.groups, examples.split)
                reader = weights["defence"]["classifier"]
                certified.fit_once(run, config, study, reader, inputs, examples.private, progress)
            trained = _finish(run, weights, examples, features, report_images, progress)
        hosts.exchange()  # The others wait, since the runtime ends every host when one leaves.
    return trained


def _finish(
    run: Run,
    weights: dict[str, Any],
    examples: Examples,
    features: np.ndarray,
    report_images: bool,
    progress: Progress | None,
) -> Trained:
    """The leading host's part, on one of its own devices: the final model, audit and report."""
    if not run.has_checkpoint("model"):
        with Checkpoints(run.checkpoints("model")) as checkpoints:
            checkpoints.save(0, weights)
    model = Model.of(run, weights)
    with staged(run.folder) as folder:
        code = certified.read_certificate(run)
        result = assessment.assess(model, code, examples, features, folder, report_images, progress)
    return Trained(run.folder, model, result)


def _check_labels(config: Config, examples: Examples, columns: Columns) -> None:
    """Raises before training what the later stages would raise after it."""
    defence = config.defence
    if (defence.hides_attribute or defence.kind == "certified") and not examples.private:
        raise JaxprivError(
            f"--defence {defence.kind} hides an attribute: name one with --private, "
            "or pass --defence reconstruction."
        )
    if defence.kind == "certified":
        check_can_certify(columns, examples.groups is not None, defence.max_leak)
    assessment.check_auditable(config, examples)


def _fit_config(
    config: Config,
    examples: Examples,
    rows: int,
    batch_size: BatchSize,
    learning_rate: float | None,
    devices: Devices,
    hardware: Hardware | None,
) -> Config:
    """Settles what the settings leave to data and hardware, and refuses what cannot work."""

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
    """The features of all images, of which each host encodes its share."""

    def batches(rows: np.ndarray) -> Iterator[np.ndarray]:
        done = 0
        for some in in_batches(rows):
            yield images[some]
            done += len(some)
            if progress is not None:
                progress("Encoding", done, len(rows))

    return hosts.map_rows(
        lambda rows: encode_pixels(config, variables, batches(rows)), len(images), devices
    )
