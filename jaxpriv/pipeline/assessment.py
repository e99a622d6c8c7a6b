"""The end of every run: new attackers against the templates of rows that training never saw."""

import dataclasses
from pathlib import Path

import numpy as np

from jaxpriv.audit import Audit, audit, write_report
from jaxpriv.audit.inputs import check_columns, check_images
from jaxpriv.data.columns import Column
from jaxpriv.data.images import Progress
from jaxpriv.data.splits import TEST, TRAIN
from jaxpriv.errors import JaxprivError
from jaxpriv.pipeline.examples import Examples
from jaxpriv.pipeline.model import Model


def _values(columns: dict[str, Column], rows: np.ndarray) -> dict[str, np.ndarray]:
    return {name: np.array(c.classes, object)[c.codes[rows]] for name, c in columns.items()}


def check_auditable(examples: Examples) -> None:
    """Raises before training what the audit would raise after it."""
    if not examples.private and examples.preparation is None:
        raise JaxprivError("With features, name at least one column to hide with --private.")
    rows = np.flatnonzero(examples.split != TRAIN)
    if examples.preparation is not None:
        check_images(examples.inputs, len(examples.inputs))
    try:
        check_columns(_values(examples.private, rows), _values(examples.targets, rows), len(rows))
    except JaxprivError as error:
        raise JaxprivError(
            f"The {len(rows):,} validation and test rows cannot be audited. {error}"
        ) from error


def assess(
    model: Model,
    examples: Examples,
    features: np.ndarray,
    folder: Path,
    report_images: bool,
    progress: Progress | None,
) -> Audit:
    """Scores the classifier on the test rows, attacks all held-out rows, and writes the report."""
    config, rows = model.config, np.flatnonzero(examples.split != TRAIN)
    has_images, is_test = examples.preparation is not None, examples.split[rows] == TEST
    templates = model.protect(features[rows])
    truth = _values(examples.targets, rows)
    right = {name: guess == truth[name] for name, guess in model.predict(templates).items()}
    result = audit(
        templates,
        _values(examples.private, rows),
        truth,
        groups=None if examples.groups is None else examples.groups[rows],
        images=examples.inputs[rows] if has_images else None,
        seed=config.seed,
        target_accuracy={name: hits[is_test].mean() for name, hits in right.items()},
        progress=progress,
    )
    notes = [*examples.notes, *result.notes]
    if not has_images or config.encoder.init is not None:
        notes.append("The audit assumes that no earlier training has seen the held-out people.")
    result = dataclasses.replace(result, notes=notes)
    facts = {
        "Data": examples.name,
        "Defence": config.defence.kind,
        "Encoder": f"{config.encoder.architecture}, {config.encoder.loss}"
        if has_images
        else "none",
        "Training rows": len(examples.split) - len(rows),
        "Test rows": int(is_test.sum()),
        "Seed": config.seed,
    }
    if not is_test.all():
        for name, hits in right.items():
            facts[f"Validation accuracy of {name}"] = round(float(hits[~is_test].mean()), 4)
    write_report(result, folder, facts=facts, show_images=report_images)
    return result
