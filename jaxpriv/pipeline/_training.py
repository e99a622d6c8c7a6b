"""A whole run: encoder, mechanism, audit and report."""

import contextlib
import dataclasses
import functools
from pathlib import Path
from typing import Any, NamedTuple, Unpack

from jaxpriv import config as settings
from jaxpriv._checkpoints import Checkpoints
from jaxpriv._distributed import hosts
from jaxpriv._io import reaching, remove
from jaxpriv._labelled import TRAIN, FeatureSet, LabelledSet, for_defence
from jaxpriv._models.apply import fit_scaler, standardise
from jaxpriv._progress import Progress, collect_notes, log
from jaxpriv._runs import AUDIT, REPORT, Run, open_run
from jaxpriv._stats.limits import Limits
from jaxpriv._training import loop
from jaxpriv._training.devices import BatchSize, Devices, Hardware, scale
from jaxpriv._training.stages import defence_stage
from jaxpriv.audit import Audit
from jaxpriv.audit._files import report_files
from jaxpriv.config import Config, Defence, Options, Preset, Schedule
from jaxpriv.errors import JaxprivError
from jaxpriv.pipeline import _certified as certified
from jaxpriv.pipeline._audit import assess, check_auditable, unseen_rows
from jaxpriv.pipeline._encoder import all_features, image_size, starting_from, train_encoder
from jaxpriv.pipeline._erased import train_flow, tune_once
from jaxpriv.pipeline._examples import Examples
from jaxpriv.pipeline._model import Model, load_model, read_weights, stored_decision
from jaxpriv.pipeline._resume import FURTHER_TEST_PEOPLE, is_as_saved, start_or_resume
from jaxpriv.release._erasure import reader_noise
from jaxpriv.release._forecast import (
    Outlook,
    check_countable,
    further_test_people,
    look_ahead,
    with_test_people,
)


def stop_if_hopeless(run: Run, ahead: Outlook, limits: Limits) -> None:
    """Says what to expect, and ends a run that cannot pass. Earlier work in its folder stays."""
    if not ahead.obstacles:
        for prospect in ahead.prospects if hosts.is_leader() else ():
            log.info("%s", prospect)
        return
    result = Audit(obstacles=ahead.obstacles).judged(limits)

    def record() -> None:
        if not run.has_checkpoint():
            publish(run, result, {}, False)
        elif stored_decision(open_run(run.folder)).passed is not False:
            # Status 1 would say that the folder may not be used.
            raise JaxprivError(f"{run.folder} keeps its earlier result. {' '.join(result.reasons)}")

    hosts.from_leader(record)
    result.decision.require("Stopped before training. ")


def forget_other_results(run: Run) -> None:
    """An audit of other weights or limits must not stand beside these, even for a while."""
    if not is_as_saved(run):
        run.write_record()
        with reaching(run.folder):
            for name in (AUDIT, REPORT):
                remove(run.folder / name)


def publish(run: Run, result: Audit, facts: dict[str, Any], report_images: bool) -> None:
    """The decision comes last, so that a run passes only once all else is stored."""
    if result.code is not None:
        certified.write_certificate(run, result.code)
    for name, content in report_files(result, facts, report_images).items():
        run.write_file(name, content)
    run.write_record(result.decision._asdict())


class Trained(NamedTuple):
    folder: Path
    model: Model
    audit: Audit


def train(
    examples: Examples,
    config: Config | None = None,
    out: str | Path | None = None,
    *,
    defence: Defence | None = None,
    preset: Preset | None = None,
    batch_size: BatchSize = None,
    learning_rate: float | None = None,
    devices: Devices | None = None,
    checkpoint_every: float = loop.SECONDS_PER_CHECKPOINT,
    report_images: bool = False,
    profile: bool = False,
    progress: Progress | None = None,
    **options: Unpack[Options],
) -> Trained | None:
    """Trains an encoder and a defence, then audits the templates of the rows held out.

    After ``jax.distributed.initialize``, call it on every host. All but the leader get None.

    Args:
        examples: From `load_images` or `load_features`. Features need no encoder.
        config: All the settings. By default those of the ``preset`` and the ``defence``.
        out: The run folder, local or ``gs://``; an unfinished run in it resumes. By default, a
            folder under ``runs/`` that is named after the data and the settings.
        defence: By default ``"certified"``, or ``"erase"`` if there is no target.
        preset: By default, ``"quick"``.
        batch_size: Replaces the stages' batch sizes, and scales their learning rates to match.
            ``"auto"`` grows them with the number of accelerators.
        learning_rate: Of the first stage, whatever its batch size.
        devices: The devices that share each batch. By default, all of every host's.
        checkpoint_every: Seconds between saves.
        report_images: Whether the report shows a few images and their reconstructions.
        profile: Write a trace of each stage into ``out/profile``.
        progress: Called with a task's name, how much is done and the total.
        **options: Single settings, such as ``epochs``, ``max_leak`` and ``init``: see `Options`.

    Raises:
        JaxprivError: On bad input, a NaN loss, or a folder that holds another run.
        LimitNotMetError: Before training, if the held-out people are too few for any run to pass.
            A run that ends without passing is no error here: see ``audit.passed``.
    """
    with hosts.together(), contextlib.ExitStack() as held:
        devices = devices or hosts.all_devices()
        config = _asked_for(examples, config, preset, defence, options)
        examples = _with_quantities(config, examples)
        limits, traits, further = _limits(config, examples), config.defence.traits, 0
        if limits and traits.is_tuned and examples.test_is_drawn:
            further = further_test_people(examples, limits, config.seed)
        config_for = functools.partial(
            _fit_config, config, examples, batch_size, learning_rate, devices
        )
        is_default = config.encoder.architecture == Config().encoder.architecture
        names_encoder = bool(not is_default or options.get("encoder") or config.encoder.init)
        data = examples.describe()
        run, config = held.enter_context(
            start_or_resume(out, examples.name, data, config_for, further, devices, names_encoder)
        )
        further = run.record[FURTHER_TEST_PEOPLE]
        examples = with_test_people(examples, further, config.seed)
        if further:
            unit = "rows" if examples.groups is None else "people"
            note = f"Tested on {further:,} of the training {unit} as well, to narrow the result."
            examples = dataclasses.replace(examples, notes=(*examples.notes, note))
        unseen = unseen_rows(config, examples)
        if limits:
            ahead = look_ahead(examples, unseen, limits, traits.has_bound)
            stop_if_hopeless(run, ahead, limits)
        check_auditable(config, examples, unseen)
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
        features, labels = examples.inputs, examples.labels
        if examples.preparation is not None:
            if not is_finished:
                weights["encoder"] = train_encoder(config, examples.inputs, labels, fit)
            features = all_features(config, weights["encoder"], examples.inputs, devices, progress)
        if not is_finished:
            weights["scaler"] = fit_scaler(features[labels.rows])
        scaled = standardise(weights["scaler"], features)
        inputs = scaled if examples.preparation is None else examples.inputs
        dataset = FeatureSet(examples, scaled, weights["scaler"]["scale"])
        if not is_finished:
            params = fit(defence_stage(config, scaled, inputs, labels)).params
            weights["defence"] = {name: p for name, p in params.items() if name != "adversary"}
            if traits.erases:
                weights |= train_flow(run, config, dataset, weights, fit)

        trained = None
        if hosts.is_leader():  # The rest is on one of its own devices.
            certificate = None
            erasure = tune_once(run, config, dataset, weights, progress) if traits.erases else None
            if traits.has_bound:
                certificate = certified.fit_once(run, config, dataset, weights, inputs, progress)
            if not is_finished:
                with Checkpoints(run.checkpoints("model")) as checkpoints:
                    checkpoints.save(0, weights)
            model = load_model(run.folder)  # What is audited is what was stored.
            result, facts = assess(model, certificate, erasure, examples, features, progress)
            publish(run, result, facts, report_images)
            model = dataclasses.replace(model, decision=result.decision)
            trained = Trained(run.folder, model, result)
        hosts.exchange()  # The others wait, since the runtime ends every host when one leaves.
    return trained


def _asked_for(
    examples: Examples,
    config: Config | None,
    preset: Preset | None,
    defence: Defence | None,
    options: Options,
) -> Config:
    if config is not None and (preset or defence):
        raise JaxprivError("A config has its preset and its defence. Pass it, or those.")
    config = config or settings.preset(
        preset or "quick", defence or settings.default_defence(bool(examples.targets))
    )
    on_images = examples.preparation is not None
    if on_images and (init := options.get("init")):
        config, options = starting_from(config, str(init)), options | {"init": str(init)}
    return settings.with_options(config, options, on_images=on_images)


def _with_quantities(config: Config, examples: Examples) -> Examples:
    if not (examples.targets or config.defence.traits.erases):
        raise JaxprivError("Name the label to keep with `targets`, or pass `defence='erase'`.")
    with collect_notes() as notes:
        private = for_defence(examples.private, config.defence.traits.erases)
    return dataclasses.replace(examples, private=private, notes=(*examples.notes, *notes))


def _limits(config: Config, labelled: LabelledSet) -> Limits | None:
    """Raises now what the later stages would raise after training."""
    defence = config.defence
    if (defence.traits.hides_attribute or defence.traits.is_tuned) and not labelled.private:
        raise JaxprivError(
            f"`defence={defence.kind!r}` hides an attribute: name one with `private`, "
            "or pass `defence='reconstruction'`."
        )
    if not defence.has_limits:
        return None
    if not labelled.private:
        raise JaxprivError("`max_leak` limits the leak of a column: name one with `private`.")
    check_countable(labelled)
    return labelled.limits(defence.max_leak)


def _fit_config(
    config: Config,
    examples: Examples,
    batch_size: BatchSize,
    learning_rate: float | None,
    devices: Devices,
    hardware: Hardware,
    further_test_people: int,
) -> Config:
    """Settles what the settings leave to data and hardware, and refuses what cannot work."""
    rows = len(with_test_people(examples, further_test_people, config.seed).rows(TRAIN))

    def fitted(stage: str, schedule: Schedule) -> Schedule:
        schedule = scale(stage, schedule, batch_size, rows, hardware)
        is_first = stage == "encoder" or examples.preparation is None
        return schedule.replace(learning_rate=learning_rate) if is_first else schedule

    encoder, defence = config.encoder, config.defence
    defence = defence.replace(schedule=fitted("defence", defence.schedule))
    if not defence.schedule.steps(rows):
        raise JaxprivError("The defence needs at least one epoch.")
    if examples.preparation is None:
        # Unlike an encoder's, these columns need not be redundant, so noise could drown a label.
        noise = reader_noise(rows, examples.inputs.shape[1]) * defence.traits.erases
        return config.replace(defence=defence.replace(feature_noise=noise))
    if config.backend == "pallas" and devices[0].platform == "cpu":
        raise JaxprivError("`backend='pallas'` needs a Hopper GPU or a TPU, and this is a CPU.")
    if encoder.image_size not in (None, examples.preparation.size):
        raise JaxprivError(
            f"The settings ask for images of {encoder.image_size} pixels, but they were loaded at "
            f"{examples.preparation.size}. Pass size={encoder.image_size} to load_images."
        )
    image_size(encoder, examples.preparation.size, None)
    if encoder.architecture == "vit" and encoder.is_frozen and defence.traits.erases:
        defence = defence.replace(feature_noise=reader_noise(rows, 2 * encoder.vit.width))
    flip = encoder.augmentation.flip
    encoder = encoder.replace(
        image_size=examples.preparation.size,
        loss=encoder.loss if examples.targets else "nt_xent",  # Or it would learn the secret alone.
        augmentation=encoder.augmentation.replace(
            flip=examples.are_faces if flip is None else flip
        ),
        schedule=fitted("encoder", encoder.schedule),
    )
    return config.replace(encoder=encoder, defence=defence)
