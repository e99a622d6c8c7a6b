"""A whole run: encoder, defence, audit."""

import dataclasses
import functools
from collections.abc import Iterator
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np
from sklearn.preprocessing import StandardScaler

from jaxpriv.audit import Audit
from jaxpriv.config import Config, preset
from jaxpriv.data.cache import digest
from jaxpriv.data.columns import Column
from jaxpriv.data.images import Progress
from jaxpriv.data.splits import TRAIN
from jaxpriv.errors import JaxprivError
from jaxpriv.pipeline import assessment, pretrained
from jaxpriv.pipeline.examples import Examples
from jaxpriv.pipeline.model import Model, encode_pixels, in_batches, standardise
from jaxpriv.runs.checkpoints import Checkpoints
from jaxpriv.runs.folder import claim_run
from jaxpriv.training import loop
from jaxpriv.training.devices import Devices, fit_batch
from jaxpriv.training.stages import Labels, defence_stage, encoder_stage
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
    devices: Devices | None = None,
    report_images: bool = True,
    profile: bool = False,
    progress: Progress | None = None,
) -> Trained:
    """Trains an encoder and a defence, then audits the templates of the rows held out.

    Args:
        examples: From `load_images` or `load_features`. Features need no encoder.
        config: By default, the quick preset with both defences.
        out: The run folder; an unfinished run in it resumes. By default, a folder under ``runs/``
            that is named after the data and the settings.
        devices: The devices that share each batch. By default, all of this machine's.
        report_images: Whether the report shows a few images and their reconstructions.
        profile: Write a trace of each stage into ``out/profile``.
        progress: Called with a task's name, how much is done and the total.

    Raises:
        JaxprivError: On bad input, a NaN loss, or a folder that holds another run.
    """
    devices = devices or jax.local_devices()
    labels = _labels(examples)
    assessment.check_auditable(examples)
    config = _fit_config(config or preset(), examples, len(labels.rows), devices)
    record = {"config": dataclasses.asdict(config), "data": examples.describe()}
    folder = Path("runs", f"{examples.name}-{digest([record])[:8]}") if out is None else Path(out)

    with claim_run(folder, record) as run:
        fit = functools.partial(
            loop.fit, run=run, devices=devices, progress=progress, profile=profile
        )
        weights: dict[str, Any] = {}
        features = examples.inputs
        if examples.preparation is not None:
            init = config.encoder.init
            start_from = None if init is None else functools.partial(pretrained.start_from, init)
            state = fit(encoder_stage(config, examples.inputs, labels), start_from=start_from)
            variables = {"params": state.params["encoder"], "batch_stats": state.batch_stats}
            features = encode_pixels(config, variables, _counted(examples.inputs, progress))
            weights["encoder"] = variables

        scaler = StandardScaler().fit(features[labels.rows])
        weights["scaler"] = {"mean": scaler.mean_, "scale": scaler.scale_}
        scaled = standardise(weights["scaler"], features)
        inputs = scaled if examples.preparation is None else examples.inputs
        params = fit(defence_stage(config, scaled, inputs, labels)).params
        weights["defence"] = {name: part for name, part in params.items() if name != "adversary"}
        if not run.has_checkpoint("model"):
            with Checkpoints(run.checkpoints("model")) as checkpoints:
                checkpoints.save(0, weights)

        model = Model.of(run, weights)
        result = assessment.assess(model, examples, features, folder, report_images, progress)
    return Trained(folder, model, result)


def _labels(examples: Examples) -> Labels:
    def codes(columns: dict[str, Column]) -> np.ndarray:
        stacked = np.array([column.codes for column in columns.values()], np.int32)
        return stacked.reshape(len(columns), len(examples.inputs)).T

    def classes(columns: dict[str, Column]) -> tuple[int, ...]:
        return tuple(len(column.classes) for column in columns.values())

    columns = Columns(classes(examples.targets), classes(examples.private))
    rows = np.flatnonzero(examples.split == TRAIN)
    return Labels(codes(examples.targets), codes(examples.private), columns, rows)


def _fit_config(config: Config, examples: Examples, rows: int, devices: Devices) -> Config:
    """Settles what the settings leave to the data, and refuses what cannot work."""
    encoder, defence = config.encoder, config.defence
    if defence.hides_attribute and not examples.private:
        raise JaxprivError(
            f"--defence {defence.kind} hides an attribute: name one with --private, "
            "or pass --defence reconstruction."
        )
    defence = defence.replace(schedule=fit_batch(defence.schedule, rows, len(devices)))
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
        schedule=fit_batch(encoder.schedule, rows, len(devices)),
    )
    return config.replace(encoder=encoder, defence=defence)


def _counted(images: np.ndarray, progress: Progress | None) -> Iterator[np.ndarray]:
    done = 0
    for batch in in_batches(images):
        yield batch
        done += len(batch)
        if progress is not None:
            progress("Encoding", done, len(images))
