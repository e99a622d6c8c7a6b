"""From a trained reader to a certified code: the one way to one, for every caller."""

import dataclasses
from typing import Any, NamedTuple

import numpy as np
from threadpoolctl import threadpool_limits

from jaxpriv.audit.results import Audit
from jaxpriv.data.splits import TRAIN
from jaxpriv.errors import JaxprivError
from jaxpriv.release.certificate import Certificate, Point
from jaxpriv.release.certification import certify_code
from jaxpriv.release.choice import SMALL_LOSS, Choice, choose_code
from jaxpriv.release.coder import Coder
from jaxpriv.release.reader import Reader
from jaxpriv.release.scoring import Scorer
from jaxpriv.release.study import Study
from jaxpriv.reporting.wording import percent
from jaxpriv.stats.certificate import CONFIDENCE
from jaxpriv.stats.limits import Limits
from jaxpriv.stats.look_up import hindsight_leak

_FARTHEST = 1e15  # Standard deviations, whose square float32 still holds.
_NO_PEOPLE = "A certificate counts people, so it needs --group or --one-row-per-person."


class Fitted(NamedTuple):
    coder: Coder
    certificate: Certificate


@threadpool_limits.wrap(1, "blas")  # Its products are too small to share.
def fit_code(study: Study, reader_params: Any, limits: Limits, seed: int) -> Fitted:
    """Chooses a code without the test people, and then certifies it on them."""
    if len(faulty := np.flatnonzero(~(np.abs(study.features).max(axis=1) < _FARTHEST))):
        raise JaxprivError(f"Row {faulty[0]} is too far from the training rows.")
    population = study.population
    reader = Reader(reader_params, sum(population.labels.columns, ()))
    scorer = Scorer(study, reader, limits, seed)
    choice = choose_code(scorer, limits, seed)
    coder = Coder(reader, choice.chosen.code)
    found = make_certificate(study, coder, limits, seed)
    notes = found.notes + _cost_of_hiding(choice, limits)
    return Fitted(coder, dataclasses.replace(found, trade_off=_points(choice, scorer), notes=notes))


@threadpool_limits.wrap(1, "blas")
def make_certificate(study: Study, coder: Coder, limits: Limits, seed: int) -> Certificate:
    """Of a code that was chosen without the test people."""
    population, code = study.population, coder.code
    bounds, training = certify_code(study, coder, limits, seed), population.enough_rows(TRAIN, seed)
    learnt = coder.all_chances(study.features[training])
    return Certificate(
        code.words,
        code.bits,
        CONFIDENCE,
        dict(zip(population.private, bounds, strict=False)),
        bounds[-1] if len(bounds) > 1 else None,
        [],
        [_NO_PEOPLE] * (not bounds),
        [hindsight_leak(learnt, population.cells(s, training))[0] for s in population.secrets],
        code.constant_share,
    )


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
        note += " By default the leak is held near chance; --max-leak lets it reach the limit."
    return [note]


def _points(choice: Choice, scorer: Scorer) -> list[Point]:
    return [
        Point(
            each.name,
            "chosen" if each is choice.chosen else "code" if place else "labels",
            each.accuracy,
            each.risk.excess,
            scorer.kept(each.code),
        )
        for place, each in enumerate(choice.tried)
    ]
