"""The attribute attack on one private column, and how well the features give a target."""

import dataclasses
from collections.abc import Callable, Mapping

import numpy as np

from jaxpriv.audit.attackers import all_attackers, quick_attackers
from jaxpriv.audit.controls import CONTROLS, run_controls
from jaxpriv.audit.crossfit import cross_fit
from jaxpriv.audit.inputs import Labels
from jaxpriv.audit.results import AttributeLeak, Combination, Untested
from jaxpriv.audit.views import Views, make_views
from jaxpriv.stats import leak
from jaxpriv.stats.splits import FOLDS, Rows, combine, split_by_person

ATTRIBUTE_STEPS = FOLDS + CONTROLS

_FAILED_CONTROL = {
    "shuffled": "The attackers scored above chance on shuffled labels, so this result is suspect.",
    "planted": "The attackers missed a leak that was planted on purpose, so this cannot be a pass.",
}
_BELOW_CHANCE = (
    "The attackers scored far below chance. Reversing their answers would beat it, so this is a "
    "leak or a fault, and not a pass."
)


def combine_labels(columns: Mapping[str, Labels], rows: int) -> np.ndarray:
    """A number for each row's combination of the columns' values."""
    return combine(np.zeros(rows, np.int64), *(labels.codes for labels in columns.values()))


def attack_attribute(
    features: np.ndarray,
    views: Views,
    rows: Rows,
    private: Labels,
    targets: Mapping[str, Labels],
    rng: np.random.Generator,
    tick: Callable[[], None],
) -> AttributeLeak:
    """Cross-fits every attacker and the controls. Calls `tick` at most `ATTRIBUTE_STEPS` times."""
    secret, chance = private.codes, 1 / len(private.classes)
    combination = combine_labels(targets, len(secret))
    cells = leak.Cells(secret, combination, rows.person, len(private.classes))
    splits = split_by_person(rows.person, cells.cell, rng)
    guesses = cross_fit(all_attackers(views, rows.value), cells, splits, rng, tick)
    guess = cells.guess(guesses.log_odds)
    estimate = leak.estimate_leak(cells, guess)

    measured = bool(cells.tested.any())
    controls = run_controls(features, cells, rows, rng, tick) if measured else {}
    warnings = [_FAILED_CONTROL[name] for name, control in controls.items() if not control.passed]
    if leak.is_below_chance(estimate, chance):
        warnings.append(_BELOW_CHANCE)
    if warnings:
        estimate = estimate._replace(high=1.0)

    tested, untested = _by_combination(cells, guess, private, targets)
    with_targets = guesses.log_odds + np.log(guesses.rarity + 1e-9)
    return AttributeLeak(
        leak=estimate.leak,
        interval=(estimate.low, estimate.high),
        chance=chance,
        bound=None,
        verdict=leak.verdict(estimate, chance),
        auc=leak.area_under_curve(cells, guesses.log_odds),
        accuracy=float(np.mean(guesses.likeliest == secret)),
        majority_share=majority_share(private),
        total=leak.balanced_accuracy(secret, with_targets.argmax(axis=1)),
        targets_alone=leak.balanced_accuracy(secret, guesses.rarity.argmax(axis=1)),
        worst_combination=max(tested, key=lambda each: each.leak, default=None),
        untested=untested,
        untested_share=float(np.mean(~cells.tested)),
        attackers={
            name: leak.estimate_leak(cells, own).leak
            for name, own in guesses.by_attacker.items()
            if measured
        },
        controls=controls,
        warnings=warnings,
    )


def target_accuracy(
    views: Views, rows: Rows, target: Labels, rng: np.random.Generator, tick: Callable[[], None]
) -> float:
    """The cross-fitted accuracy of a new, simple classifier. Calls `tick` once per fold."""
    cells = leak.Cells(target.codes, np.zeros_like(target.codes), rows.person, len(target.classes))
    splits = split_by_person(rows.person, cells.cell, rng)
    guesses = cross_fit(quick_attackers(views, rows.value), cells, splits, rng, tick)
    return float(np.mean(guesses.likeliest == target.codes))


def quick_leak(features: np.ndarray, cells: leak.Cells, rng: np.random.Generator) -> float:
    """The leak to the cheap attackers alone, with no interval and no controls."""
    cells = dataclasses.replace(cells, combination=combine(cells.combination))
    attackers = quick_attackers(make_views(features), np.arange(len(features)))
    splits = split_by_person(cells.person, cells.cell, rng)
    guesses = cross_fit(attackers, cells, splits, rng, lambda: None)
    return leak.estimate_leak(cells, cells.guess(guesses.log_odds)).leak


def majority_share(labels: Labels) -> float:
    return float(np.bincount(labels.codes).max() / len(labels.codes))


def _by_combination(
    cells: leak.Cells, guess: np.ndarray, private: Labels, targets: Mapping[str, Labels]
) -> tuple[list[Combination], list[Untested]]:
    tested, untested = [], []
    counts = cells.count()
    order = np.argsort(cells.combination, kind="stable")
    for number, members in enumerate(np.split(order, np.cumsum(counts.sum(axis=1))[:-1])):
        values = {name: each.classes[each.codes[members[0]]] for name, each in targets.items()}
        if cells.testable[number].any():
            score, low, high = leak.estimate_leak(cells, guess, members)
            tested.append(Combination(values, len(members), score, (low, high)))
        left_out = np.flatnonzero((counts[number] > 0) & ~cells.testable[number])
        if len(left_out):
            names = [private.classes[code] for code in left_out]
            untested.append(Untested(values, names, int(counts[number, left_out].sum())))
    return tested, untested
