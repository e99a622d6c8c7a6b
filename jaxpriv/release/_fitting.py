"""From a trained classifier to a certified code and its report: the one way, for every caller."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from scipy import sparse

from jaxpriv._labelled import TEST, TRAIN, VALIDATION, FeatureSet, LabelledSet
from jaxpriv._models.apply import map_rows
from jaxpriv._report.wording import percent
from jaxpriv._stats.certificate import (
    CONFIDENCE,
    certify,
    draw_codewords,
    hindsight_leak,
    people_needed,
    sample_of,
)
from jaxpriv._stats.leak import MIN_PEOPLE_TO_PASS, Cells, estimate_leak
from jaxpriv._stats.limits import Limits
from jaxpriv._stats.splits import FOLDS, combine, number_rows, split_by_person
from jaxpriv._training import defence
from jaxpriv._training.devices import fit_batch
from jaxpriv._training.stages import defence_stage
from jaxpriv.audit._attackers import all_attackers
from jaxpriv.audit._attribute import measure_leak
from jaxpriv.audit._results import Audit
from jaxpriv.audit._threads import single_threaded
from jaxpriv.config import Config, Defence, preset
from jaxpriv.errors import JaxprivError
from jaxpriv.release._selection import (
    ONE_SIDED_95,
    SMALL_LOSS,
    Choice,
    Scorer,
    choose_code,
    variance_kept,
)
from jaxpriv.release.certificate import Bound, Certificate, Point
from jaxpriv.release.code import Code, codebook
from jaxpriv.release.coder import Coder
from jaxpriv.release.reader import Reader, train_alone

_REPEATS = 4
_PRIOR_ROWS = 20  # Draws a small cell towards the codewords of its whole combination.


def leak_of_several(
    code: Code,
    probabilities: np.ndarray,
    truth: np.ndarray,
    value: np.ndarray,
    cells: Cells,
    rows_each: int,
    rng: np.random.Generator,
) -> float | None:
    """The greater of two attackers' leaks. None unless enough people have so many rows.

    One multiplies the likelihoods of a person's codewords. The other learns from their set, and
    so sees how far they agree.

    Args:
        truth: Each row's class of every target.
        value: Equal for equal rows, which share their draw.
    """
    owner = combine(cells.person, cells.secret)
    firsts = np.cumsum(sizes := np.bincount(owner)) - sizes
    if len(firsts := firsts[sizes >= rows_each]) < MIN_PEOPLE_TO_PASS:
        return None
    albums, codewords = [], []
    for _ in range(_REPEATS):
        shuffled = rng.permutation(len(owner))
        by_owner = shuffled[np.argsort(owner[shuffled], kind="stable")]
        albums.append(by_owner[firsts[:, None] + np.arange(rows_each)])
        codewords.append(
            draw_codewords(probabilities, rng.random(value.max() + 1)[value])[albums[-1]]
        )
    rows, drawn = np.concatenate(albums), np.concatenate(codewords)

    def cells_of(some: np.ndarray) -> Cells:
        return Cells(cells.secret[some], cells.combination[some], cells.person[some], cells.classes)

    scored = cells_of(rows.ravel())
    evidence = _evidence(probabilities, cells, rows, drawn, rng).repeat(rows_each, axis=0)
    multiplied = estimate_leak(scored, scored.guess(evidence))
    learnt = measure_leak(_describe_sets(code, drawn, truth[rows]), cells_of(rows[:, 0]), rng)
    return max(multiplied.leak, learnt.leak)


def _evidence(
    probabilities: np.ndarray,
    cells: Cells,
    rows: np.ndarray,
    codewords: np.ndarray,
    rng: np.random.Generator,
) -> np.ndarray:
    """Each set's cross-fitted log-likelihood of every class, if its codewords were independent."""
    evidence = np.zeros((len(rows), cells.classes))
    for split in split_by_person(cells.person, cells.cell, rng, FOLDS):
        asked, known = np.isin(rows[:, 0], split.test), np.append(split.train, split.validation)
        members = sparse.csr_array(
            (np.ones(len(known)), (cells.cell[known], known)),
            (cells.people.size, len(probabilities)),
        )
        counts = (members @ probabilities).reshape(*cells.people.shape, -1)
        usual = counts.sum(axis=1, keepdims=True) + 1e-9
        counts += _PRIOR_ROWS * usual / usual.sum(axis=2, keepdims=True)
        likelihood = np.log(counts / counts.sum(axis=2, keepdims=True))
        evidence[asked] = likelihood[cells.combination[rows[asked]], :, codewords[asked]].sum(
            axis=1
        )
    return evidence


def _describe_sets(code: Code, codewords: np.ndarray, truth: np.ndarray) -> np.ndarray:
    """Counts of mistakes and bits, and of the pairs that agree in them.

    Right labels are left out, since they are the targets, which the leak does not count.
    """
    labels = np.stack(np.unravel_index(codewords >> code.bits, code.classes), axis=2)
    bits = codebook(code)[codewords, sum(code.classes) :] > 0
    parts = np.concatenate([np.where(labels == truth, 0, labels + 1), bits], axis=2)
    agree = parts[:, :, None] == parts[:, None]
    counts = (parts > 0).sum(axis=1), agree.sum(axis=(1, 2)), agree.all(axis=3).sum(axis=(1, 2))
    return np.column_stack(counts).astype(np.float32)


_ROWS_OF_ONE_PERSON = 5


def certify_code(dataset: FeatureSet, coder: Coder, limits: Limits, seed: int) -> list[Bound]:
    """A bound for each of the secrets, or none if people are not known.

    It rests on the codewords' probabilities, and so does not depend on the key.
    """
    labelled = dataset.labelled
    if labelled.groups is None:
        return []
    rng = np.random.default_rng([seed, 4])
    test, validation = labelled.rows(TEST), labelled.enough_rows(VALIDATION, seed)
    others = labelled.rows(TRAIN, VALIDATION)
    own = dataset.without_copies(np.arange(len(labelled.split)))
    probabilities = coder.all_probabilities(dataset.features[np.append(test, validation)])
    tested, piloting = np.split(probabilities, [len(test)])
    # Equal rows may be stock that many people have, and leaving those people out would bias the
    # sample. Or they are one person under many names, who is not new. The bound holds either way.
    is_own = np.isin(test, own)
    samples = [(np.ones(len(test), bool), others)]
    samples += [(is_own, np.intersect1d(others, own))] * (not is_own.all())
    people = labelled.count_people(test)
    copied = people - labelled.count_people(test[is_own])
    truth, value = labelled.labels.targets[test], number_rows(dataset.features[test])

    bounds = []
    for secret in labelled.secrets:
        pilot = sample_of(piloting, labelled.cells(secret, validation), rng)
        limit = secret.limit(limits)
        found = [
            certify(
                sample_of(tested[some], labelled.cells(secret, test[some]), rng),
                pilot,
                labelled.counts(secret, usual) + 1e-3,  # Nobody else may be without copies.
            )
            for some, usual in samples
            if some.any()
        ]
        cells = labelled.cells(secret, test)
        # People count equally there, but those with many rows may leak more than the rest.
        by_rows, error = hindsight_leak(tested, cells)
        bound = max(by_rows + ONE_SIDED_95 * error, *(each.bound or 1 for each in found))
        bounds.append(
            Bound(
                secret.chance,
                bound if bound < 1 and is_own.any() else None,
                people,
                copied,
                max(each.untested_share for each in found),
                limit,
                people_needed(pilot, limit),
                leak_of_several(coder.code, tested, truth, value, cells, _ROWS_OF_ONE_PERSON, rng),
            )
        )
    return bounds


_FARTHEST = 1e15  # Standard deviations, whose square float32 still holds.
_NO_PEOPLE = "A certificate counts people, so it needs `group` or `one_row_per_person`."


class Fitted(NamedTuple):
    coder: Coder
    certificate: Certificate


@single_threaded()
def fit_code(dataset: FeatureSet, reader_params: Any, limits: Limits, seed: int) -> Fitted:
    """Chooses a code without the test people, and then certifies it on them."""
    if len(faulty := np.flatnonzero(~(np.abs(dataset.features).max(axis=1) < _FARTHEST))):
        raise JaxprivError(f"Row {faulty[0]} is too far from the training rows.")
    labelled = dataset.labelled
    reader = Reader.of(labelled, reader_params)
    scorer = Scorer(dataset, reader, limits, seed)
    choice = choose_code(scorer, limits, seed)
    coder = Coder(reader, choice.chosen.code)
    found = make_certificate(dataset, coder, limits, seed)
    notes = found.notes + _cost_of_hiding(choice, limits)
    return Fitted(coder, dataclasses.replace(found, trade_off=_points(choice, scorer), notes=notes))


@single_threaded()
def make_certificate(dataset: FeatureSet, coder: Coder, limits: Limits, seed: int) -> Certificate:
    """Of a code that was chosen without the test people."""
    labelled, code = dataset.labelled, coder.code
    bounds, training = certify_code(dataset, coder, limits, seed), labelled.enough_rows(TRAIN, seed)
    learnt = coder.all_probabilities(dataset.features[training])
    return Certificate(
        code.codewords,
        code.bits,
        CONFIDENCE,
        dict(zip(labelled.private, bounds, strict=False)),
        bounds[-1] if len(bounds) > 1 else None,
        [],
        [_NO_PEOPLE] * (not bounds),
        [hindsight_leak(learnt, labelled.cells(s, training))[0] for s in labelled.secrets],
        code.constant_share,
    )


def training_leaks(templates: Callable, labelled: LabelledSet, seed: int) -> list[float]:
    """The upper end of each secret's leak from ``templates(rows)`` of the training rows."""
    rows, rng = labelled.enough_rows(TRAIN, seed), np.random.default_rng(seed)
    found = templates(rows)
    cells = (labelled.cells(secret, rows) for secret in labelled.secrets)
    return [measure_leak(found, each, rng, all_attackers).high for each in cells]


def with_certificate(result: Audit, certificate: Certificate) -> Audit:
    """An audit of the code's test people, together with what its fit found. It is not judged."""
    bounds = {name: each.bound for name, each in certificate.private.items()}
    private = {n: dataclasses.replace(p, bound=bounds.get(n)) for n, p in result.private.items()}
    joint = result.joint
    if joint and certificate.joint:
        joint = dataclasses.replace(joint, bound=certificate.joint.bound)
    notes, code = result.notes + certificate.notes, certificate.to_dict()
    result = dataclasses.replace(result, private=private, joint=joint, code=code, notes=notes)
    return result.with_training_leaks(certificate.training_leaks)


def _cost_of_hiding(choice: Choice, limits: Limits) -> list[str]:
    before, after = choice.tried[0].accuracy, choice.chosen.accuracy
    if before - after <= SMALL_LOSS:
        return []
    note = (
        f"The predicted labels were not safe as they are. Making them so took their accuracy on "
        f"the validation people from {percent(before)} to {percent(after)}."
    )
    if len(limits.given) < len(limits.columns):
        note += " By default the leak is held near chance; `max_leak` lets it reach the limit."
    return [note]


def _points(choice: Choice, scorer: Scorer) -> list[Point]:
    return [
        Point(
            each.name,
            "chosen" if each is choice.chosen else "code" if place else "labels",
            each.accuracy,
            each.risk.excess,
            scorer.kept(each),
        )
        for place, each in enumerate(choice.tried)
    ]


RIVALS: dict[Defence, str] = {"attribute": "Algorithm 1", "reconstruction": "Distance correlation"}


def score_rival(kind: Defence, dataset: FeatureSet, inputs: np.ndarray, config: Config) -> Point:
    """Trains a defence for the quick preset's fewest steps. ``inputs`` lie behind the features."""
    labelled = dataset.labelled
    training, rows = (labelled.enough_rows(part, config.seed) for part in (TRAIN, VALIDATION))
    settings = preset("quick", kind).defence
    schedule = fit_batch(settings.schedule.replace(epochs=1), len(training), 1)
    settings = settings.replace(schedule=schedule, feature_noise=config.defence.feature_noise)
    labels = labelled.labels._replace(rows=training)
    stage = defence_stage(config.replace(defence=settings), dataset.features, inputs, labels)
    params = train_alone(stage)

    protect = functools.partial(defence.obfuscate, settings, params)
    templates = map_rows(protect, dataset.features[rows])
    read = functools.partial(defence.best_classes, settings, labels.columns.targets, params)
    right = map_rows(read, templates) == labels.targets[rows]
    rng = np.random.default_rng([config.seed, 5])
    excess = max(
        measure_leak(templates, labelled.cells(secret, rows), rng).leak - secret.chance
        for secret in labelled.secrets
    )
    kept = variance_kept(dataset, rows, templates)
    return Point(RIVALS[kind], "paper", float(right.mean()), max(excess, 0.0), kept)
