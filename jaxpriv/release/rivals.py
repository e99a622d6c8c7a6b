"""The paper's defences on a certified run's features, as points on its trade-off."""

import functools

import numpy as np

from jaxpriv.audit.attribute import measure_leak
from jaxpriv.config import Config, Defence, preset
from jaxpriv.data.splits import TRAIN, VALIDATION
from jaxpriv.models.batching import in_batches, map_batches
from jaxpriv.release.certificate import Point
from jaxpriv.release.reader import train_alone
from jaxpriv.release.scoring import variance_kept
from jaxpriv.release.study import Study
from jaxpriv.training import defence
from jaxpriv.training.devices import fit_batch
from jaxpriv.training.stages import defence_stage

RIVALS: dict[Defence, str] = {"attribute": "Algorithm 1", "reconstruction": "Distance correlation"}


def score_rival(kind: Defence, study: Study, inputs: np.ndarray, config: Config) -> Point:
    """Trains a defence for the quick preset's fewest steps. ``inputs`` lie behind the features."""
    population = study.population
    training, rows = (population.enough_rows(part, config.seed) for part in (TRAIN, VALIDATION))
    settings = preset("quick", kind).defence
    schedule = fit_batch(settings.schedule.replace(epochs=1), len(training), 1)
    settings = settings.replace(schedule=schedule, feature_noise=config.defence.feature_noise)
    labels = population.labels._replace(rows=training)
    stage = defence_stage(config.replace(defence=settings), study.features, inputs, labels)
    params = train_alone(stage)

    protect = functools.partial(defence.obfuscate, settings, params)
    templates = map_batches(protect, in_batches(study.features[rows]))
    read = functools.partial(defence.best_classes, settings, labels.columns.targets, params)
    right = map_batches(read, in_batches(templates)) == labels.targets[rows]
    rng = np.random.default_rng([config.seed, 5])
    excess = max(
        measure_leak(templates, population.cells(secret, rows), rng).leak - secret.chance
        for secret in population.secrets
    )
    kept = variance_kept(study, rows, templates)
    return Point(RIVALS[kind], "paper", float(right.mean()), max(excess, 0.0), kept)
