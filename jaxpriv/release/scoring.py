"""How a code does on the validation people."""

import math
from typing import NamedTuple, Self

import jax
import numpy as np
from sklearn.linear_model import Ridge
from sklearn.metrics import r2_score

from jaxpriv.data.splits import TEST
from jaxpriv.models.batching import in_batches, map_batches
from jaxpriv.release.code import Code, chances, codebook
from jaxpriv.release.details import importance
from jaxpriv.release.reader import Reader
from jaxpriv.release.study import Study
from jaxpriv.stats.certificate import certify, sample_of
from jaxpriv.stats.draws import draw_words
from jaxpriv.stats.look_up import hindsight_leak, look_up_leak

_MARGIN = 0.5  # Of the slack, for what people who did not shape or pick the code will add.


class Seen(NamedTuple):
    """Some rows of a study, and what the reader makes of them."""

    rows: np.ndarray
    features: np.ndarray
    logits: list[np.ndarray]

    @classmethod
    def read(cls, study: Study, reader: Reader, rows: np.ndarray) -> Self:
        features = study.features[rows]
        return cls(rows, features, reader.read(features))

    def chances(self, code: Code) -> np.ndarray:
        def of_batch(places: np.ndarray) -> jax.Array:
            return chances(code, self.features[places], [each[places] for each in self.logits])

        return map_batches(of_batch, in_batches(np.arange(len(self.rows))))


class Forecast(NamedTuple):
    """A cautious guess at a certificate."""

    chance: float
    bound: float


class Candidate(NamedTuple):
    """A code and its scores.

    Attributes:
        accuracy: The mean over the targets.
        excess: The most by which the leak of one of `Study.secrets` lies above chance.
        kept: The share of the features' variance that the templates explain.
        forecasts: For each of those secrets. Empty if people are not known.
    """

    code: Code
    accuracy: float
    excess: float
    kept: float
    forecasts: list[Forecast]


def score(study: Study, code: Code, rows: np.ndarray, chances: np.ndarray, seed: int) -> Candidate:
    """``chances`` are those of the code's words for the validation ``rows``."""
    rng = np.random.default_rng([seed, 3])  # The same for every code, so luck does not rank them.
    secrets, book = study.secrets(rows), codebook(code)
    right_columns = np.cumsum([0, *code.classes[:-1]]) + study.targets[rows]
    forecasts, test_people = [], study.people(study.rows(TEST)).max() + 1
    for cells in secrets if study.groups is not None else ():
        sample, chance = sample_of(chances, cells, rng), 1 / cells.classes
        rehearsal = certify(sample, pilot=sample)
        # More test people narrow only the slack, since this sample's luck may be a real leak.
        scale = math.sqrt(rehearsal.people / test_people)
        shown = max(0.0, (rehearsal.bound or 1.0) - rehearsal.slack - chance)
        bound = chance + shown * max(scale, 1) + rehearsal.slack * scale * (1 + _MARGIN)
        bound = max(bound, hindsight_leak(chances, cells)) if rehearsal.bound else 1.0
        forecasts.append(Forecast(chance, bound))
    return Candidate(
        code,
        float(np.take_along_axis(chances @ book, right_columns, axis=1).mean()),
        max(look_up_leak(chances, cells, rng) - 1 / cells.classes for cells in secrets),
        variance_kept(study, rows, book[draw_words(chances, rng.random(len(rows)))]),
        forecasts,
    )


def variance_kept(study: Study, rows: np.ndarray, templates: np.ndarray) -> float:
    """R² of the features on their templates, learnt on half the people and scored on the rest."""
    truth, asked = study.features[rows] * importance(study.spreads), study.people(rows) % 2 == 1
    if asked.sum() < 2:
        return 0.0
    model = Ridge().fit(templates[~asked].astype(float), truth[~asked])
    guess = model.predict(templates[asked])
    return float(r2_score(truth[asked], guess, multioutput="variance_weighted"))
