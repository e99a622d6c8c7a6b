"""The chosen code's one meeting with the test people."""

import numpy as np

from jaxpriv.data.splits import TEST, TRAIN, VALIDATION
from jaxpriv.release.certificate import Bound
from jaxpriv.release.coder import Coder
from jaxpriv.release.scoring import ONE_SIDED_95
from jaxpriv.release.several import leak_of_several
from jaxpriv.release.study import Study
from jaxpriv.stats.certificate import certify, people_needed, sample_of
from jaxpriv.stats.limits import Limits
from jaxpriv.stats.look_up import hindsight_leak
from jaxpriv.stats.splits import number_rows

_ROWS_OF_ONE_PERSON = 5


def certify_code(study: Study, coder: Coder, limits: Limits, seed: int) -> list[Bound]:
    """A bound for each of the population's secrets, or none if people are not known.

    It rests on the words' chances, and so does not depend on the key.
    """
    population = study.population
    if population.groups is None:
        return []
    rng = np.random.default_rng([seed, 4])
    test, validation = population.rows(TEST), population.enough_rows(VALIDATION, seed)
    others = population.rows(TRAIN, VALIDATION)
    own = study.without_copies(np.arange(len(population.split)))
    chances = coder.all_chances(study.features[np.append(test, validation)])
    tested, piloting = np.split(chances, [len(test)])
    # Equal rows may be stock that many people have, and leaving those people out would bias the
    # sample. Or they are one person under many names, who is not new. The bound holds either way.
    is_own = np.isin(test, own)
    samples = [(np.ones(len(test), bool), others)]
    samples += [(is_own, np.intersect1d(others, own))] * (not is_own.all())
    people = population.count_people(test)
    copied = people - population.count_people(test[is_own])
    truth, value = population.labels.targets[test], number_rows(study.features[test])

    bounds = []
    for secret in population.secrets:
        pilot = sample_of(piloting, population.cells(secret, validation), rng)
        limit = secret.limit(limits)
        found = [
            certify(
                sample_of(tested[some], population.cells(secret, test[some]), rng),
                pilot,
                population.counts(secret, usual) + 1e-3,  # Nobody else may be without copies.
            )
            for some, usual in samples
            if some.any()
        ]
        cells = population.cells(secret, test)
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
