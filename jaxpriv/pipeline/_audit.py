"""The end of every run: new attackers against the templates of rows that training never saw."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxpriv._labelled import TEST, TRAIN, VALIDATION, Column, FeatureSet, LabelledSet, values_of
from jaxpriv._models.apply import standardise
from jaxpriv._progress import Progress
from jaxpriv._stats.leak import Cells, estimate_leak
from jaxpriv.audit import Audit, audit
from jaxpriv.audit._attackers import all_attackers
from jaxpriv.audit._attribute import measure_leak, score_target
from jaxpriv.audit._inputs import check_columns, check_images, check_size
from jaxpriv.config import Config
from jaxpriv.errors import JaxprivError
from jaxpriv.pipeline._examples import Examples
from jaxpriv.pipeline._model import Model
from jaxpriv.release._erasure import probe
from jaxpriv.release._fitting import training_leaks, with_certificate
from jaxpriv.release.certificate import Certificate
from jaxpriv.release.eraser import Eraser

_WIDEST_ENCODER = 2048


def unseen_rows(config: Config, labelled: LabelledSet) -> np.ndarray:
    """The validation rows cannot judge a mechanism that was tuned on them."""
    return labelled.rows(TEST, *[VALIDATION] * (not config.defence.traits.is_tuned))


def check_auditable(config: Config, examples: Examples, rows: np.ndarray) -> None:
    """Raises before training what the audit of these rows would raise after it."""
    if not examples.private and examples.preparation is None:
        raise JaxprivError("With features, name at least one column to hide with `private`.")
    if examples.preparation is not None:
        check_images(examples.inputs, len(examples.inputs))
    try:
        private, targets = (values_of(each, rows) for each in (examples.private, examples.targets))
        private_columns, _ = check_columns(private, targets, len(rows))
        check_size(private_columns, {}, _widest_template(config, examples))
    except JaxprivError as error:
        raise JaxprivError(f"The {len(rows):,} held-out rows cannot be audited. {error}") from error


def _widest_template(config: Config, examples: Examples) -> int:
    if not (config.defence.obfuscates or config.defence.traits.is_tuned):
        return _WIDEST_ENCODER if examples.preparation else examples.inputs.shape[1]
    return config.defence.template_size + sum(len(c.classes) for c in examples.targets.values())


def assess(
    model: Model,
    certificate: Certificate | None,
    erasure: dict[str, Any] | None,
    examples: Examples,
    features: np.ndarray,
    progress: Progress | None,
) -> tuple[Audit, dict[str, Any]]:
    """Scores the classifier on the test rows, attacks the unseen rows, and judges the run.

    Also returns the facts about it that the report lists.
    """
    config, rows = model.config, unseen_rows(model.config, examples)
    limits = examples.limits(config.defence.max_leak) if config.defence.has_limits else None
    has_images, is_test = examples.preparation is not None, examples.split[rows] == TEST
    templates = model._protect(features[rows], model._draws(inputs := examples.inputs[rows]))
    truth, predicted = values_of(examples.targets, rows), model.predict(templates)
    right = {name: guess == truth[name] for name, guess in predicted.items()}
    binned = {name: column.take(rows).numbers for name, column in examples.private.items()}
    result = audit(
        templates,
        values_of(examples.private, rows),
        truth,
        groups=None if examples.groups is None else examples.groups[rows],
        images=inputs if has_images else None,
        max_leak=limits and limits.columns,
        numbers={name: numbers for name, numbers in binned.items() if numbers is not None},
        in_step=examples.in_step or _shown_in_step(examples, rows, predicted, features),
        originals=features[rows],
        others={title: cells[rows] for title, cells in examples.others.items()},
        seed=config.seed,
        target_accuracy={name: hits[is_test].mean() for name, hits in right.items()},
        progress=progress,
    )
    private_columns = {
        name: column.take(rows[is_test]) for name, column in examples.private.items()
    }
    scores = {
        name: score_target(
            hits[is_test], examples.targets[name].take(rows[is_test]), private_columns
        )
        for name, hits in right.items()
    }
    notes = [*examples.notes, *result.notes]
    if not has_images or config.encoder.init is not None:
        notes.append("The audit assumes that no earlier training has seen the held-out people.")
    result = dataclasses.replace(result, target=scores, notes=notes)
    if certificate is not None:
        result = with_certificate(result, certificate)
    elif limits is not None:
        result = result.with_training_leaks(_training_leaks(model, examples, features))
    if erasure is not None and isinstance(model.mechanism, Eraser):
        scaler = model.weights["scaler"]
        dataset = FeatureSet(examples, standardise(scaler, features), scaler["scale"])
        probed = probe(model.mechanism, dataset, templates, config.seed)
        result = dataclasses.replace(result, erasure=erasure | {"private": probed})
    training = "frozen" if config.encoder.is_frozen else config.encoder.loss
    facts = {
        "Data": examples.name,
        "Defence": config.defence.kind,
        "Encoder": f"{config.encoder.architecture}, {training}" if has_images else "none",
        "Training rows": len(examples.rows(TRAIN)),
        "Test rows": int(is_test.sum()),
        "Seed": config.seed,
    }
    if not is_test.all():
        for name, hits in right.items():
            facts[f"Validation accuracy of {name}"] = round(float(hits[~is_test].mean()), 4)
    return result.judged(limits), facts


def _shown_in_step(
    labelled: LabelledSet,
    rows: np.ndarray,
    predicted: Mapping[str, np.ndarray],
    features: np.ndarray,
) -> bool:
    """Whether the run's classifier, or else a new one, reads any column from these rows."""

    def cells_of(column: Column) -> Cells:
        codes = column.codes[rows]
        return Cells(codes, np.zeros_like(codes), labelled.people(rows), len(column.classes))

    for name, column in labelled.targets.items():
        guess = np.array([*map({c: k for k, c in enumerate(column.classes)}.get, predicted[name])])
        if estimate_leak(cells_of(column), guess).low > 1 / len(column.classes):
            return True
    return any(
        measure_leak(features[rows], cells_of(column), np.random.default_rng(0), all_attackers).low
        > 1 / len(column.classes)
        for column in [*labelled.targets.values(), *labelled.private.values()]
    )


def _training_leaks(model: Model, examples: Examples, features: np.ndarray) -> list[float]:
    def templates(rows: np.ndarray) -> np.ndarray:
        return model._protect(features[rows], model._draws(examples.inputs[rows]))

    return training_leaks(templates, examples, model.config.seed)
