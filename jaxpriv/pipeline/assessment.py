"""The end of every run: new attackers against the templates of rows that training never saw."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from jaxpriv.audit import Audit, audit
from jaxpriv.audit.attackers import all_attackers
from jaxpriv.audit.attribute import measure_leak, score_target
from jaxpriv.audit.inputs import check_columns, check_images, check_size
from jaxpriv.config import Config
from jaxpriv.data.columns import Column
from jaxpriv.data.splits import TEST, TRAIN, VALIDATION
from jaxpriv.errors import JaxprivError
from jaxpriv.pipeline.examples import Examples
from jaxpriv.pipeline.model import Model
from jaxpriv.progress import Progress
from jaxpriv.release.certificate import Certificate
from jaxpriv.release.fitting import with_certificate
from jaxpriv.release.study import Population
from jaxpriv.stats.leak import Cells, estimate_leak

_WIDEST_ENCODER = 2048


def _values(columns: Mapping[str, Column], rows: np.ndarray) -> dict[str, np.ndarray]:
    return {name: column.take(rows).values() for name, column in columns.items()}


def unseen_rows(config: Config, population: Population) -> np.ndarray:
    """A certified code is balanced and chosen on the validation rows, so they cannot judge it."""
    return population.rows(TEST, *[VALIDATION] * (config.defence.kind != "certified"))


def check_auditable(config: Config, examples: Examples, rows: np.ndarray) -> None:
    """Raises before training what the audit of these rows would raise after it."""
    if not examples.private and examples.preparation is None:
        raise JaxprivError("With features, name at least one column to hide with --private.")
    if examples.preparation is not None:
        check_images(examples.inputs, len(examples.inputs))
    try:
        private, targets = (_values(each, rows) for each in (examples.private, examples.targets))
        hidden, _ = check_columns(private, targets, len(rows))
        check_size(hidden, {}, _widest_template(config, examples))
    except JaxprivError as error:
        raise JaxprivError(f"The {len(rows):,} held-out rows cannot be audited. {error}") from error


def _widest_template(config: Config, examples: Examples) -> int:
    if config.defence.kind == "none":
        return _WIDEST_ENCODER if examples.preparation else examples.inputs.shape[1]
    return config.defence.template_size + sum(len(c.classes) for c in examples.targets.values())


def assess(
    model: Model,
    certificate: Certificate | None,
    examples: Examples,
    population: Population,
    features: np.ndarray,
    progress: Progress | None,
) -> tuple[Audit, dict[str, Any]]:
    """Scores the classifier on the test rows, attacks the unseen rows, and judges the run.

    Also returns the facts about it that the report lists.
    """
    config, rows = model.config, unseen_rows(model.config, population)
    limits = population.limits(config.defence.max_leak) if config.defence.has_limits else None
    has_images, is_test = examples.preparation is not None, population.split[rows] == TEST
    templates = model.protect(features[rows], model.draws(inputs := examples.inputs[rows]))
    truth, predicted = _values(examples.targets, rows), model.predict(templates)
    right = {name: guess == truth[name] for name, guess in predicted.items()}
    binned = {name: column.take(rows).numbers for name, column in examples.private.items()}
    result = audit(
        templates,
        _values(examples.private, rows),
        truth,
        groups=None if examples.groups is None else examples.groups[rows],
        images=inputs if has_images else None,
        max_leak=limits and limits.columns,
        numbers={name: numbers for name, numbers in binned.items() if numbers is not None},
        in_step=examples.in_step or _shown_in_step(population, rows, predicted, features),
        seed=config.seed,
        target_accuracy={name: hits[is_test].mean() for name, hits in right.items()},
        progress=progress,
    )
    hidden = {name: column.take(rows[is_test]) for name, column in examples.private.items()}
    scores = {
        name: score_target(hits[is_test], examples.targets[name].take(rows[is_test]), hidden)
        for name, hits in right.items()
    }
    notes = [*examples.notes, *result.notes]
    if not has_images or config.encoder.init is not None:
        notes.append("The audit assumes that no earlier training has seen the held-out people.")
    result = dataclasses.replace(result, target=scores, notes=notes)
    if certificate is not None:
        result = with_certificate(result, certificate)
    elif limits is not None:
        result = result.with_training_leaks(_training_leaks(model, population, features))
    facts = {
        "Data": examples.name,
        "Defence": config.defence.kind,
        "Encoder": f"{config.encoder.architecture}, {config.encoder.loss}"
        if has_images
        else "none",
        "Training rows": len(population.rows(TRAIN)),
        "Test rows": int(is_test.sum()),
        "Seed": config.seed,
    }
    if not is_test.all():
        for name, hits in right.items():
            facts[f"Validation accuracy of {name}"] = round(float(hits[~is_test].mean()), 4)
    return result.judged(limits), facts


def _shown_in_step(
    population: Population,
    rows: np.ndarray,
    predicted: Mapping[str, np.ndarray],
    features: np.ndarray,
) -> bool:
    """Whether the run's classifier, or else a new one, reads any column from these rows."""

    def cells_of(column: Column) -> Cells:
        codes = column.codes[rows]
        return Cells(codes, np.zeros_like(codes), population.people(rows), len(column.classes))

    for name, column in population.targets.items():
        guess = np.array([*map({c: k for k, c in enumerate(column.classes)}.get, predicted[name])])
        if estimate_leak(cells_of(column), guess).low > 1 / len(column.classes):
            return True
    return any(
        measure_leak(features[rows], cells_of(column), np.random.default_rng(0), all_attackers).low
        > 1 / len(column.classes)
        for column in [*population.targets.values(), *population.private.values()]
    )


def _training_leaks(model: Model, population: Population, features: np.ndarray) -> list[float]:
    """The upper end of each secret's leak from the templates of the training rows."""
    rows = population.enough_rows(TRAIN, seed := model.config.seed)
    templates, rng = model.protect(features[rows], np.zeros(len(rows))), np.random.default_rng(seed)
    return [
        measure_leak(templates, population.cells(secret, rows), rng, all_attackers).high
        for secret in population.secrets
    ]
