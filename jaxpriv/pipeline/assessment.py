"""The end of every run: new attackers against the templates of rows that training never saw."""

import dataclasses
from pathlib import Path
from typing import Any

import numpy as np

from jaxpriv.audit import Audit, audit, write_report
from jaxpriv.audit.inputs import check_columns, check_images
from jaxpriv.config import Config
from jaxpriv.data.columns import Column
from jaxpriv.data.splits import TEST, TRAIN
from jaxpriv.errors import JaxprivError
from jaxpriv.pipeline.examples import Examples
from jaxpriv.pipeline.model import Model
from jaxpriv.progress import Progress


def _values(columns: dict[str, Column], rows: np.ndarray) -> dict[str, np.ndarray]:
    return {name: np.array(c.classes, object)[c.codes[rows]] for name, c in columns.items()}


def _unseen_rows(config: Config, examples: Examples) -> np.ndarray:
    """A certified code is balanced and chosen on the validation rows, so they cannot judge it."""
    is_certified = config.defence.kind == "certified"
    return np.flatnonzero(examples.split == TEST if is_certified else examples.split != TRAIN)


def check_auditable(config: Config, examples: Examples) -> None:
    """Raises before training what the audit would raise after it."""
    if not examples.private and examples.preparation is None:
        raise JaxprivError("With features, name at least one column to hide with --private.")
    rows = _unseen_rows(config, examples)
    if examples.preparation is not None:
        check_images(examples.inputs, len(examples.inputs))
    try:
        check_columns(_values(examples.private, rows), _values(examples.targets, rows), len(rows))
    except JaxprivError as error:
        raise JaxprivError(f"The {len(rows):,} held-out rows cannot be audited. {error}") from error


def assess(
    model: Model,
    code: dict[str, Any] | None,
    examples: Examples,
    features: np.ndarray,
    folder: Path,
    report_images: bool,
    progress: Progress | None,
) -> Audit:
    """Scores the classifier on the test rows, attacks the unseen rows, and writes the report.

    ``code`` is a certified run's certificate.
    """
    config, rows = model.config, _unseen_rows(model.config, examples)
    has_images, is_test = examples.preparation is not None, examples.split[rows] == TEST
    templates = model.protect(features[rows], model.draws(inputs := examples.inputs[rows]))
    truth = _values(examples.targets, rows)
    right = {name: guess == truth[name] for name, guess in model.predict(templates).items()}
    result = audit(
        templates,
        _values(examples.private, rows),
        truth,
        groups=None if examples.groups is None else examples.groups[rows],
        images=inputs if has_images else None,
        seed=config.seed,
        target_accuracy={name: hits[is_test].mean() for name, hits in right.items()},
        progress=progress,
    )
    notes = [*examples.notes, *result.notes]
    if not has_images or config.encoder.init is not None:
        notes.append("The audit assumes that no earlier training has seen the held-out people.")
    if code is not None:
        bounds = {name: found["bound"] for name, found in code["private"].items()}
        private = {
            n: dataclasses.replace(p, bound=bounds.get(n)) for n, p in result.private.items()
        }
        result = dataclasses.replace(result, private=private, code=code)
        notes += code["notes"]
    result = dataclasses.replace(result, notes=notes)
    facts = {
        "Data": examples.name,
        "Defence": config.defence.kind,
        "Encoder": f"{config.encoder.architecture}, {config.encoder.loss}"
        if has_images
        else "none",
        "Training rows": int(np.sum(examples.split == TRAIN)),
        "Test rows": int(is_test.sum()),
        "Seed": config.seed,
    }
    if not is_test.all():
        for name, hits in right.items():
            facts[f"Validation accuracy of {name}"] = round(float(hits[~is_test].mean()), 4)
    write_report(result, folder, facts=facts, show_images=report_images)
    return result
