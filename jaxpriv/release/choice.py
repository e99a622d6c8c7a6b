"""Fits codes from the poorest to the richest, and picks one. No test row is looked at."""

import math
from typing import NamedTuple

import numpy as np
from threadpoolctl import threadpool_limits

from jaxpriv.data.splits import TRAIN, VALIDATION
from jaxpriv.errors import JaxprivError
from jaxpriv.release.code import MOST_WORDS, Code
from jaxpriv.release.details import fit_details
from jaxpriv.release.labelling import fit_labellings
from jaxpriv.release.reader import Reader
from jaxpriv.release.scoring import Candidate, Seen, score
from jaxpriv.release.study import Study
from jaxpriv.stats.draws import draw_words
from jaxpriv.stats.look_up import leak_by_luck
from jaxpriv.training.state import Columns

BUDGET = 0.02  # How far above chance the leak may be, where the user sets no limit.

# In accuracy. The labels are balanced on the people who score them, so new people will show more.
_PRICE_OF_LEAK = 0.5
# Bits after the first may take the certificate this far above chance, or BUDGET above the labels'.
_WIDEST_CERTIFICATE = 0.09
_MOST_COINCIDENCE = 1e-5
_FARTHEST = 1e15  # Standard deviations, whose square float32 still holds.
_MOST_BITS = 6
_MOST_COUNTS = 2**24  # Combinations × private classes × words.


class Choice(NamedTuple):
    """The first that was ``tried`` is the best predictions as they are.

    Attributes:
        misses_budget: The chosen code exceeds `BUDGET` by more than luck explains.
    """

    chosen: Candidate
    tried: list[Candidate]
    misses_budget: bool


def check_can_certify(columns: Columns, people_known: bool, max_leak: float | None) -> None:
    """Refuses a limit that nothing could show to be met, and more labels than a code can count."""
    if max_leak is not None and not people_known:
        raise JaxprivError(
            "--max-leak needs a certificate, which counts people. Say who they are with --group, "
            "or pass --one-row-per-person."
        )
    words, secrets = math.prod(columns.targets), math.prod(columns.private)
    if words > MOST_WORDS or words**2 * secrets > _MOST_COUNTS:
        raise JaxprivError(
            f"The targets have {words:,} combinations and the private columns {secrets:,}. A "
            f"certified code takes up to {MOST_WORDS:,} of the first, and {_MOST_COUNTS:,} for "
            "their square times the second. Name fewer columns, or pass --defence both."
        )


@threadpool_limits.wrap(1, "blas")  # Its products are too small to share.
def choose_code(study: Study, reader: Reader, max_leak: float | None, seed: int) -> Choice:
    """The richest code that is expected to meet the budget, or else the nearest to it.

    The targets' accuracy comes first, and bits of detail take what budget is left.
    """
    if len(faulty := np.flatnonzero(~(np.abs(study.features).max(axis=1) < _FARTHEST))):
        raise JaxprivError(f"Row {faulty[0]} is too far from the training rows.")
    rng = np.random.default_rng([seed, 2])
    training, validation = (
        Seen.read(study, reader, study.enough_rows(part, seed)) for part in (TRAIN, VALIDATION)
    )
    rows, cells = validation.rows, study.secrets(validation.rows)[-1]
    luck = leak_by_luck(study.secrets(training.rows)[-1], rng)

    def overshoot(each: Candidate) -> float:
        if max_leak is not None:
            return max(forecast.bound for forecast in each.forecasts) - max_leak
        # Tables from few people miss a small leak over many words, so a code also gets no more
        # bits than the training people can balance.
        leak = max(each.excess, luck * math.sqrt(each.code.bits)) - BUDGET
        if each.code.bits <= 1:
            return leak
        widths = (
            now.bound - max(now.chance + _WIDEST_CERTIFICATE, was.bound + BUDGET)
            for now, was in zip(each.forecasts, labels.forecasts, strict=True)
        )
        return max([leak, *widths])

    no_bits = np.zeros((study.features.shape[1], 0), np.float32), np.zeros((0, 1), np.float32)
    codes = [
        Code(each, *no_bits)
        for each in fit_labellings(validation.logits, study.targets[rows], cells)
    ]
    # Equal inputs share one draw. Where they are common, one key's words are not those that the
    # chances describe, so nothing may be left to chance.
    repeats = study.coincidence(training.rows) > _MOST_COINCIDENCE
    codes = [code.hardened() if repeats else code for code in codes]
    plain = [score(study, code, rows, validation.chances(code), seed) for code in codes]
    nearest = min(map(overshoot, plain))
    # Where no code meets the budget, being a shade nearer is not worth any loss of accuracy.
    tolerated = nearest + BUDGET / 4 if nearest > 0 else 0
    fitting = [each for each in plain if overshoot(each) <= tolerated]
    labels = max(fitting, key=lambda each: each.accuracy - _PRICE_OF_LEAK * each.excess)

    richest = _add_bits(labels.code, study, training, rng)
    richest = richest.hardened()._replace(labelling=richest.labelling) if repeats else richest
    chances, detailed = validation.chances(richest), []
    for code in map(richest.first_bits, range(1, richest.bits + 1)):
        merged = chances.reshape(len(rows), code.words, -1).sum(axis=2)
        detailed.append(score(study, code, rows, merged, seed))
    chosen = [labels, *(each for each in detailed if overshoot(each) <= 0)][-1]
    misses = max_leak is None and chosen.excess > BUDGET + 2 * leak_by_luck(cells, rng)
    return Choice(chosen, plain + detailed, misses)


def _add_bits(code: Code, study: Study, training: Seen, rng: np.random.Generator) -> Code:
    cells = study.secrets(training.rows)[-1]
    most_words = min(MOST_WORDS, _MOST_COUNTS // (code.words * cells.classes))
    bits = min(_MOST_BITS, (most_words // code.words).bit_length() - 1)
    words = draw_words(training.chances(code), rng.random(len(training.rows)))
    found = fit_details(training.features, study.spreads, words, code.words, cells, bits, rng)
    return Code(code.labelling, *found)
