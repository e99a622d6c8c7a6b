"""Scores candidate codes on the validation people, and picks one that is likely to pass."""

import math
from typing import NamedTuple, Self

import jax
import numpy as np
from sklearn.linear_model import Ridge
from sklearn.metrics import r2_score

from jaxpriv._labelled import TEST, TRAIN, VALIDATION, FeatureSet, Secret
from jaxpriv._models.apply import in_batches, map_batches
from jaxpriv._report.wording import contents
from jaxpriv._stats.certificate import (
    draw_codewords,
    hindsight_leak,
    leak_by_luck,
    look_up_leak,
    sample_of,
)
from jaxpriv._stats.forecast import Tables
from jaxpriv._stats.leak import Cells
from jaxpriv._stats.limits import Limits
from jaxpriv.release._balancing import (
    LOOSENING,
    TIGHTENING,
    Path,
    fit_equalized_odds,
    fit_residual_bits,
    importance,
)
from jaxpriv.release.code import MOST_CODEWORDS, MOST_COUNTS, Code, codebook, probabilities
from jaxpriv.release.reader import Reader

BUDGET = 0.02  # How far above chance a leak should be, where the user sets no limit.
_PASS_CHANCE = 0.8  # By a cautious forecast. experiments/passing.py counts the real passes.
_BY_LUCK = 3.0  # Standard deviations.
_OF_LIMIT_ON_TRAINING = 0.8  # Leaves room for the luck of one key's draws.
ONE_SIDED_95 = 1.645


class Seen(NamedTuple):
    """Some rows, what the reader makes of them, and their cells for each secret."""

    rows: np.ndarray
    features: np.ndarray
    logits: list[np.ndarray]
    cells: list[Cells]

    @classmethod
    def read(cls, dataset: FeatureSet, reader: Reader, rows: np.ndarray) -> Self:
        labelled, features = dataset.labelled, dataset.features[rows]
        cells = [labelled.cells(secret, rows) for secret in labelled.secrets]
        return cls(rows, features, reader.read(features), cells)

    def probabilities(self, code: Code) -> np.ndarray:
        def of_batch(places: np.ndarray) -> jax.Array:
            return probabilities(
                code, self.features[places], [each[places] for each in self.logits]
            )

        return map_batches(of_batch, in_batches(np.arange(len(self.rows))))


class Probabilities(NamedTuple):
    """Of one code's codewords, for each row."""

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
        excess, overspent, within_budget, training, combinations, probabilities = zip(
            *risks, strict=True
        )
        fits = all(within_budget), all(training), all(combinations)
        return cls(float(max(excess)), float(max(overspent)), *fits, math.prod(probabilities))

    @property
    def is_safe(self) -> bool:
        fits = self.is_within_budget and self.fits_training and self.fits_combinations
        return fits and self.pass_chance >= _PASS_CHANCE


class Candidate(NamedTuple):
    """A code and its scores. ``accuracy`` is the mean over the targets.

    Attributes:
        drawn: One draw of the validation rows' codewords.
    """

    name: str
    code: Code
    accuracy: float
    risk: Risk
    drawn: np.ndarray


class Scorer:
    """Scores codes of one reader. Of the test people, it knows only how many there are."""

    def __init__(
        self,
        dataset: FeatureSet,
        reader: Reader,
        limits: Limits,
        seed: int,
        *,
        certified: bool = True,
    ) -> None:
        labelled = dataset.labelled
        self.dataset, self._limits, self._seed = dataset, limits, seed
        self.training, self.validation = (
            Seen.read(dataset, reader, labelled.enough_rows(part, seed))
            for part in (TRAIN, VALIDATION)
        )
        # Equal inputs share one draw. Where they are common, one key's codewords are not those that
        # the probabilities describe, so nothing may be left to chance.
        self.has_repeats = dataset.coincidence(self.training.rows) > _MOST_COINCIDENCE
        others = labelled.rows(TRAIN, VALIDATION)
        scale = labelled.count_people(labelled.rows(TEST)) / labelled.count_people(others)
        # A certificate must hold with and without the people who have copies of others' rows.
        samples = [others]
        self._certified = certified and labelled.groups is not None
        if self._certified and len(own := dataset.without_copies(others)) < len(others):
            samples.append(own)
        self._samples = [
            (
                np.flatnonzero(np.isin(self.validation.rows, rows)),
                [scale * labelled.counts(secret, rows) for secret in labelled.secrets],
            )
            for rows in samples
        ]

    def probabilities(self, code: Code) -> Probabilities:
        return Probabilities(self.training.probabilities(code), self.validation.probabilities(code))

    def accuracy(self, code: Code, validation: np.ndarray) -> float:
        truth = self.dataset.labelled.labels.targets[self.validation.rows]
        right_columns = np.cumsum([0, *code.classes[:-1]]) + truth
        return float(np.take_along_axis(validation @ codebook(code), right_columns, axis=1).mean())

    def score(self, name: str, code: Code) -> Candidate:
        return self.score_probabilities(name, code, self.probabilities(code))

    def score_probabilities(self, name: str, code: Code, probabilities: Probabilities) -> Candidate:
        secrets = enumerate(self.dataset.labelled.secrets)
        risks = [self._risk(place, secret, probabilities) for place, secret in secrets]
        validation, rng = probabilities.validation, np.random.default_rng([self._seed, 3])
        drawn = np.asarray(draw_codewords(validation, rng.random(len(validation))))
        return Candidate(name, code, self.accuracy(code, validation), Risk.of_all(risks), drawn)

    def _risk(self, place: int, secret: Secret, probabilities: Probabilities) -> Risk:
        rng = np.random.default_rng([self._seed, 3])  # The same for all, so luck ranks no code.
        limits, cells = self._limits, self.validation.cells[place]
        limit, learnt = secret.limit(limits), self.training.cells[place]
        tables = self._tables(probabilities.validation, cells, rng)
        excess = look_up_leak(probabilities.validation, cells, rng) - secret.chance
        is_joint = secret.name not in limits.columns
        has_budget = not (limits.given if is_joint else secret.name in limits.given)
        overspent = has_budget * max(excess - BUDGET, 0)
        on_training = hindsight_leak(probabilities.training, learnt)[0] - secret.chance
        of_both = tables, self._tables(probabilities.training, learnt, rng)
        return Risk(
            excess,
            overspent,
            overspent <= _BY_LUCK * tables.noise_of_leak(),
            limit >= 1 or on_training <= _OF_LIMIT_ON_TRAINING * (limit - secret.chance) + 1e-6,
            not any(each.exceed_somewhere(limit) for each in of_both),
            self._pass_chance(place, secret, probabilities.validation, rng),
        )

    def _pass_chance(
        self, place: int, secret: Secret, probabilities: np.ndarray, rng: np.random.Generator
    ) -> float:
        labelled, limit, found = self.dataset.labelled, secret.limit(self._limits), []
        for some, expected in self._samples:
            if not len(some):
                return float(limit >= 1)
            tables = self._tables(
                probabilities[some], labelled.cells(secret, self.validation.rows[some]), rng
            )
            found.append(tables.forecast(expected[place], self._certified, rng) <= limit)
        cells, by_rows = self.validation.cells[place], 0.0
        if np.ptp(np.bincount(cells.person)):  # The certificate is then at least the rows' leak.
            leak, error = hindsight_leak(probabilities, cells)
            scale = np.sqrt((cells.person.max() + 1) / self._samples[0][1][place].sum())
            by_rows = min(leak + ONE_SIDED_95 * error * scale, 1)
        return float(np.mean(found, axis=1).min()) * (by_rows <= limit)

    def _tables(self, probabilities: np.ndarray, cells: Cells, rng: np.random.Generator) -> Tables:
        return Tables.of(sample_of(probabilities, cells, rng), self.dataset.labelled.combinations)

    def kept(self, candidate: Candidate) -> float:
        templates = codebook(candidate.code)[candidate.drawn]
        return variance_kept(self.dataset, self.validation.rows, templates)


def variance_kept(dataset: FeatureSet, rows: np.ndarray, templates: np.ndarray) -> float:
    """R² of the features on their templates, learnt on half the people and scored on the rest."""
    truth = dataset.features[rows] * importance(dataset.deviations)
    asked = dataset.labelled.people(rows) % 2 == 1
    if asked.sum() < 2:
        return 0.0
    model = Ridge().fit(templates[~asked].astype(float), truth[~asked])
    guess = model.predict(templates[asked])
    return float(r2_score(truth[asked], guess, multioutput="variance_weighted"))


# In accuracy. The labels are balanced on the people who score them, so new people will show more.
_WEIGHT_OF_LEAK, _WEIGHT_OVER_BUDGET = 0.5, 3.0
SMALL_LOSS = 0.05  # Of accuracy.
_CONSTANT_SHARES = (0.1, 0.2, 0.35, 0.5, 0.65, 0.8, 0.9)
_MOST_COINCIDENCE = 1e-5
_MOST_BITS = 6


class Choice(NamedTuple):
    """The first that was ``tried`` is the best predictions as they are."""

    chosen: Candidate
    tried: list[Candidate]


def choose_code(scorer: Scorer, limits: Limits, seed: int) -> Choice:
    """The most accurate labels that are expected to pass, and then as many bits as are.

    If no labels are, the code is a constant.
    """
    rng = np.random.default_rng([seed, 2])
    labels, tried = choose_labels(scorer)
    if labels.code.constant is not None:
        return Choice(labels, tried)

    richest = _add_bits(labels.code, scorer, rng)
    richest = (
        richest.hardened()._replace(equalized_odds=labels.code.equalized_odds)
        if scorer.has_repeats
        else richest
    )
    probabilities, chosen = scorer.probabilities(richest), labels
    # Tables from few people miss a small leak over many codewords, so by default there are no more
    # bits than the training people can balance.
    coins = np.random.default_rng([seed, 6])  # Its own, so that the labels alone decide this.
    luck = 0 if limits.given else leak_by_luck(scorer.training.cells[-1], coins)
    for code in map(richest.first_bits, range(1, richest.bits + 1)):
        merged = Probabilities(
            *(each.reshape(len(each), code.codewords, -1).sum(axis=2) for each in probabilities)
        )
        tried.append(
            each := scorer.score_probabilities(contents(code.bits).capitalize(), code, merged)
        )
        is_balanced = luck * math.sqrt(code.bits) <= BUDGET and not each.risk.overspent
        chosen = each if is_balanced and each.risk.is_safe else chosen
    return Choice(chosen, tried)


def choose_labels(scorer: Scorer) -> tuple[Candidate, list[Candidate]]:
    """The best code without bits, and all that were tried."""
    repeats = scorer.has_repeats
    tried = _balanced_labels(scorer, TIGHTENING, repeats)
    enough = tried[0].accuracy - SMALL_LOSS
    if not (repeats or any(each.risk.is_safe and each.accuracy >= enough for each in tried)):
        # The reader is surer of the rows that it learnt, so they may need a balance of their own.
        is_memorised = not all(
            each.risk.fits_training for each in tried if each.risk.is_within_budget
        )
        tried += _balanced_labels(scorer, LOOSENING, repeats, with_training=is_memorised)
    commonest = np.zeros(scorer.dataset.labelled.label_words, np.float32)
    truth, classes = scorer.dataset.labelled.labels.targets, tried[0].code.classes
    modes = [np.bincount(column).argmax() for column in truth[scorer.training.rows].T]
    commonest[np.ravel_multi_index(modes, classes)] = 1

    def diluted(base: Candidate, share: float) -> Candidate:
        name = f"{base.name}, {share:.0%} constant" if share < 1 else "A constant"
        code = base.code._replace(constant=share * commonest)
        return scorer.score(name, code)

    constant = diluted(tried[0], 1.0)

    def worth(each: Candidate) -> float:
        gain = each.accuracy - constant.accuracy
        penalty = _WEIGHT_OF_LEAK * each.risk.excess + _WEIGHT_OVER_BUDGET * each.risk.overspent
        return gain * each.risk.pass_chance - penalty

    safe = [each for each in tried if each.risk.is_safe]
    best = max(safe, key=worth, default=constant)
    # Giving the constant to a share of the rows takes that share off every leak.
    for base in [] if repeats else tried:
        for share in _CONSTANT_SHARES:
            if (1 - share) * (base.accuracy - constant.accuracy) <= max(worth(best), 0):
                break
            if (each := diluted(base, share)).risk.is_safe:
                best = max(best, each, key=worth)
                break
    return best, tried + [best] * (best.code.constant is not None)


def _balanced_labels(
    scorer: Scorer, path: Path, repeats: bool, *, with_training: bool = False
) -> list[Candidate]:
    """Labels at each penalty, balanced on the validation people."""
    parts = [scorer.validation] + [scorer.training] * with_training
    truth = scorer.dataset.labelled.labels.targets
    candidates_of_odds = fit_equalized_odds(
        path, [(p.logits, truth[p.rows], p.cells[-1]) for p in parts]
    )
    no_bits = np.zeros((scorer.dataset.features.shape[1], 0), "f4"), np.zeros((0, 1), "f4")
    found = []
    for penalty, equalized_odds in zip(path.penalties, candidates_of_odds, strict=True):
        code = (
            Code(equalized_odds, *no_bits).hardened() if repeats else Code(equalized_odds, *no_bits)
        )
        name = f"{'Blurred' if path is LOOSENING else 'Balanced'} labels, penalty {penalty:g}"
        name = name if penalty else "The predicted labels"
        found.append(scorer.score(name, code))
    return found


def _add_bits(code: Code, scorer: Scorer, rng: np.random.Generator) -> Code:
    training, deviations = scorer.training, scorer.dataset.deviations
    cells = training.cells[-1]
    most_codewords = min(MOST_CODEWORDS, MOST_COUNTS // (code.codewords * cells.classes))
    bits = min(_MOST_BITS, (most_codewords // code.codewords).bit_length() - 1)
    codewords = draw_codewords(training.probabilities(code), rng.random(len(training.rows)))
    found = fit_residual_bits(
        training.features, deviations, codewords, code.codewords, cells, bits, rng
    )
    return Code(code.equalized_odds, *found)
