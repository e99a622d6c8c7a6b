"""Fits codes from the poorest to the richest, and picks one. No test row is looked at."""

import math
from typing import NamedTuple

import numpy as np

from jaxpriv.release.code import MOST_COUNTS, MOST_WORDS, Code
from jaxpriv.release.details import fit_details
from jaxpriv.release.labelling import LOOSENING, TIGHTENING, Path, fit_labellings
from jaxpriv.release.scoring import BUDGET, Candidate, Chances, Scorer
from jaxpriv.reporting.wording import contents
from jaxpriv.stats.draws import draw_words
from jaxpriv.stats.limits import Limits
from jaxpriv.stats.look_up import leak_by_luck

# In accuracy. The labels are balanced on the people who score them, so new people will show more.
_PRICE_OF_LEAK, _PRICE_OVER_BUDGET = 0.5, 3.0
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
    # Equal inputs share one draw. Where they are common, one key's words are not those that the
    # chances describe, so nothing may be left to chance.
    repeats = scorer.study.coincidence(scorer.training.rows) > _MOST_COINCIDENCE
    labels, tried = _choose_labels(scorer, repeats)
    if labels.code.constant is not None:
        return Choice(labels, tried)

    richest = _add_bits(labels.code, scorer, rng)
    richest = richest.hardened()._replace(labelling=labels.code.labelling) if repeats else richest
    chances, chosen = scorer.chances(richest), labels
    # Tables from few people miss a small leak over many words, so by default a code gets no more
    # bits than the training people can balance.
    coins = np.random.default_rng([seed, 6])  # Its own, so that the labels alone decide this.
    luck = 0 if limits.given else leak_by_luck(scorer.training.cells[-1], coins)
    for code in map(richest.first_bits, range(1, richest.bits + 1)):
        merged = Chances(*(each.reshape(len(each), code.words, -1).sum(axis=2) for each in chances))
        tried.append(each := scorer.score_chances(contents(code.bits).capitalize(), code, merged))
        is_balanced = luck * math.sqrt(code.bits) <= BUDGET and not each.risk.overspent
        chosen = each if is_balanced and each.risk.is_safe else chosen
    return Choice(chosen, tried)


def _choose_labels(scorer: Scorer, repeats: bool) -> tuple[Candidate, list[Candidate]]:
    tried = _balanced_labels(scorer, TIGHTENING, repeats)
    enough = tried[0].accuracy - SMALL_LOSS
    if not (repeats or any(each.risk.is_safe and each.accuracy >= enough for each in tried)):
        # The reader is surer of the rows that it learnt, so they may need a balance of their own.
        is_memorised = not all(
            each.risk.fits_training for each in tried if each.risk.is_within_budget
        )
        tried += _balanced_labels(scorer, LOOSENING, repeats, with_training=is_memorised)
    commonest = np.zeros(scorer.study.population.label_words, np.float32)
    truth, classes = scorer.study.population.labels.targets, tried[0].code.classes
    modes = [np.bincount(column).argmax() for column in truth[scorer.training.rows].T]
    commonest[np.ravel_multi_index(modes, classes)] = 1

    def diluted(base: Candidate, share: float) -> Candidate:
        name = f"{base.name}, {share:.0%} constant" if share < 1 else "A constant"
        code = base.code._replace(constant=share * commonest)
        return scorer.score(name, code)

    constant = diluted(tried[0], 1.0)

    def worth(each: Candidate) -> float:
        gain = each.accuracy - constant.accuracy
        price = _PRICE_OF_LEAK * each.risk.excess + _PRICE_OVER_BUDGET * each.risk.overspent
        return gain * each.risk.pass_chance - price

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
    truth = scorer.study.population.labels.targets
    labellings = fit_labellings(path, [(p.logits, truth[p.rows], p.cells[-1]) for p in parts])
    no_bits = np.zeros((scorer.study.features.shape[1], 0), "f4"), np.zeros((0, 1), "f4")
    found = []
    for penalty, labelling in zip(path.penalties, labellings, strict=True):
        code = Code(labelling, *no_bits).hardened() if repeats else Code(labelling, *no_bits)
        name = f"{'Blurred' if path is LOOSENING else 'Balanced'} labels, penalty {penalty:g}"
        name = name if penalty else "The predicted labels"
        found.append(scorer.score(name, code))
    return found


def _add_bits(code: Code, scorer: Scorer, rng: np.random.Generator) -> Code:
    training, spreads = scorer.training, scorer.study.spreads
    cells = training.cells[-1]
    most_words = min(MOST_WORDS, MOST_COUNTS // (code.words * cells.classes))
    bits = min(_MOST_BITS, (most_words // code.words).bit_length() - 1)
    words = draw_words(training.chances(code), rng.random(len(training.rows)))
    found = fit_details(training.features, spreads, words, code.words, cells, bits, rng)
    return Code(code.labelling, *found)
