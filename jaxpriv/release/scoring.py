"""How a code does on the people who are not kept for the test."""

import math
from typing import NamedTuple, Self

import jax
import numpy as np
from sklearn.linear_model import Ridge
from sklearn.metrics import r2_score

from jaxpriv.data.splits import TEST, TRAIN, VALIDATION
from jaxpriv.models.batching import in_batches, map_batches
from jaxpriv.release.code import Code, chances, codebook
from jaxpriv.release.details import importance
from jaxpriv.release.reader import Reader
from jaxpriv.release.study import Secret, Study
from jaxpriv.stats.certificate import sample_of
from jaxpriv.stats.draws import draw_words
from jaxpriv.stats.forecast import Tables
from jaxpriv.stats.leak import Cells
from jaxpriv.stats.limits import Limits
from jaxpriv.stats.look_up import hindsight_leak, look_up_leak

BUDGET = 0.02  # How far above chance a leak should be, where the user sets no limit.
_PASS_CHANCE = 0.8  # By a cautious forecast. experiments/passing.py counts the real passes.
_BY_LUCK = 3.0  # Standard deviations.
_OF_LIMIT_ON_TRAINING = 0.8  # Leaves room for the luck of one key's draws.
ONE_SIDED_95 = 1.645


class Seen(NamedTuple):
    """Some rows of a study, what the reader makes of them, and their cells for each secret."""

    rows: np.ndarray
    features: np.ndarray
    logits: list[np.ndarray]
    cells: list[Cells]

    @classmethod
    def read(cls, study: Study, reader: Reader, rows: np.ndarray) -> Self:
        population, features = study.population, study.features[rows]
        cells = [population.cells(secret, rows) for secret in population.secrets]
        return cls(rows, features, reader.read(features), cells)

    def chances(self, code: Code) -> np.ndarray:
        def of_batch(places: np.ndarray) -> jax.Array:
            return chances(code, self.features[places], [each[places] for each in self.logits])

        return map_batches(of_batch, in_batches(np.arange(len(self.rows))))


class Chances(NamedTuple):
    """Of one code's words, for each row."""

    training: np.ndarray
    validation: np.ndarray


class Risk(NamedTuple):
    """What a code may give away of one secret, or of the worst of several.

    Attributes:
        excess: The leak above chance, on the validation people.
        overspent: How far it is above `BUDGET`, for the secrets that the user set no limit for.
        is_within_budget: Whether luck explains that.
        fits_training: Whether the training rows' templates meet the limits.
        fits_combinations: Whether no combination of the targets plainly exceeds a limit.
        pass_chance: That the test people will show all limits to be met.
    """

    excess: float
    overspent: float
    is_within_budget: bool
    fits_training: bool
    fits_combinations: bool
    pass_chance: float

    @classmethod
    def of_all(cls, risks: list[Self]) -> Self:
        excess, overspent, within_budget, training, combinations, chances = zip(*risks, strict=True)
        fits = all(within_budget), all(training), all(combinations)
        return cls(float(max(excess)), float(max(overspent)), *fits, math.prod(chances))

    @property
    def is_safe(self) -> bool:
        fits = self.is_within_budget and self.fits_training and self.fits_combinations
        return fits and self.pass_chance >= _PASS_CHANCE


class Candidate(NamedTuple):
    """A code and its scores. ``accuracy`` is the mean over the targets."""

    name: str
    code: Code
    accuracy: float
    risk: Risk


class Scorer:
    """Scores codes of one reader. Of the test people, it knows only how many there are."""

    def __init__(self, study: Study, reader: Reader, limits: Limits, seed: int) -> None:
        population = study.population
        self.study, self._limits, self._seed = study, limits, seed
        self.training, self.validation = (
            Seen.read(study, reader, population.enough_rows(part, seed))
            for part in (TRAIN, VALIDATION)
        )
        others = population.rows(TRAIN, VALIDATION)
        scale = population.count_people(population.rows(TEST)) / population.count_people(others)
        # A certificate must hold with and without the people who have copies of others' rows.
        samples = [others]
        self._certified = population.groups is not None
        if self._certified and len(own := study.without_copies(others)) < len(others):
            samples.append(own)
        self._samples = [
            (
                np.flatnonzero(np.isin(self.validation.rows, rows)),
                [scale * population.counts(secret, rows) for secret in population.secrets],
            )
            for rows in samples
        ]

    def chances(self, code: Code) -> Chances:
        return Chances(self.training.chances(code), self.validation.chances(code))

    def accuracy(self, code: Code, validation: np.ndarray) -> float:
        truth = self.study.population.labels.targets[self.validation.rows]
        right_columns = np.cumsum([0, *code.classes[:-1]]) + truth
        return float(np.take_along_axis(validation @ codebook(code), right_columns, axis=1).mean())

    def score(self, name: str, code: Code) -> Candidate:
        return self.score_chances(name, code, self.chances(code))

    def score_chances(self, name: str, code: Code, chances: Chances) -> Candidate:
        secrets = enumerate(self.study.population.secrets)
        risks = [self._risk(place, secret, chances) for place, secret in secrets]
        return Candidate(name, code, self.accuracy(code, chances.validation), Risk.of_all(risks))

    def _risk(self, place: int, secret: Secret, chances: Chances) -> Risk:
        rng = np.random.default_rng([self._seed, 3])  # The same for all, so luck ranks no code.
        limits, cells = self._limits, self.validation.cells[place]
        limit, learnt = secret.limit(limits), self.training.cells[place]
        tables = self._tables(chances.validation, cells, rng)
        excess = look_up_leak(chances.validation, cells, rng) - secret.chance
        is_joint = secret.name not in limits.columns
        has_budget = not (limits.given if is_joint else secret.name in limits.given)
        overspent = has_budget * max(excess - BUDGET, 0)
        on_training = hindsight_leak(chances.training, learnt)[0] - secret.chance
        of_both = tables, self._tables(chances.training, learnt, rng)
        return Risk(
            excess,
            overspent,
            overspent <= _BY_LUCK * tables.noise_of_leak(),
            limit >= 1 or on_training <= _OF_LIMIT_ON_TRAINING * (limit - secret.chance) + 1e-6,
            not any(each.exceed_somewhere(limit) for each in of_both),
            self._pass_chance(place, secret, chances.validation, rng),
        )

    def _pass_chance(
        self, place: int, secret: Secret, chances: np.ndarray, rng: np.random.Generator
    ) -> float:
        population, limit, found = self.study.population, secret.limit(self._limits), []
        for some, expected in self._samples:
            if not len(some):
                return float(limit >= 1)
            tables = self._tables(
                chances[some], population.cells(secret, self.validation.rows[some]), rng
            )
            found.append(tables.forecast(expected[place], self._certified, rng) <= limit)
        cells, by_rows = self.validation.cells[place], 0.0
        if np.ptp(np.bincount(cells.person)):  # The certificate is then at least the rows' leak.
            leak, error = hindsight_leak(chances, cells)
            scale = np.sqrt((cells.person.max() + 1) / self._samples[0][1][place].sum())
            by_rows = min(leak + ONE_SIDED_95 * error * scale, 1)
        return float(np.mean(found, axis=1).min()) * (by_rows <= limit)

    def _tables(self, chances: np.ndarray, cells: Cells, rng: np.random.Generator) -> Tables:
        return Tables.of(sample_of(chances, cells, rng), self.study.population.combinations)

    def kept(self, code: Code) -> float:
        """`variance_kept` by one draw of the validation rows' templates."""
        rows, rng = self.validation.rows, np.random.default_rng([self._seed, 3])
        words = draw_words(self.validation.chances(code), rng.random(len(rows)))
        return variance_kept(self.study, rows, codebook(code)[words])


def variance_kept(study: Study, rows: np.ndarray, templates: np.ndarray) -> float:
    """R² of the features on their templates, learnt on half the people and scored on the rest."""
    truth = study.features[rows] * importance(study.spreads)
    asked = study.population.people(rows) % 2 == 1
    if asked.sum() < 2:
        return 0.0
    model = Ridge().fit(templates[~asked].astype(float), truth[~asked])
    guess = model.predict(templates[asked])
    return float(r2_score(truth[asked], guess, multioutput="variance_weighted"))
