"""The attribute attack on private columns, and how well the features give a target."""

import dataclasses
from collections.abc import Callable, Mapping

import numpy as np

from jaxpriv.audit import questions
from jaxpriv.audit.attackers import Attackers, quick_attackers
from jaxpriv.audit.controls import CONTROLS, run_controls
from jaxpriv.audit.crossfit import Guesses, cross_fit
from jaxpriv.audit.inputs import MAX_CLASSES, Coded, Labels
from jaxpriv.audit.results import AttributeLeak, Combination, TargetScore, Untested
from jaxpriv.audit.views import Views, make_views
from jaxpriv.stats import leak
from jaxpriv.stats.splits import FOLDS, Rows, combine, first_rows, number_rows, split_by_person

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


def joint_labels(columns: Mapping[str, Labels], rows: int) -> Labels:
    """The combinations that occur, as the classes of one column."""
    codes = combine_labels(columns, rows)
    parts = ([each.classes[k] for k in each.codes[first_rows(codes)]] for each in columns.values())
    return Labels(codes, [" and ".join(values) for values in zip(*parts, strict=True)])


@dataclasses.dataclass(frozen=True)
class Attack:
    """Some attackers against one set of features. ``tick`` is called after each fold or control."""

    features: np.ndarray
    views: Views
    rows: Rows
    targets: Mapping[str, Labels]
    attackers: Attackers
    tick: Callable[[], None] = lambda: None

    def on(
        self,
        private: Labels,
        rng: np.random.Generator,
        *,
        numbers: np.ndarray | None = None,
        with_controls: bool = True,
    ) -> AttributeLeak:
        """Cross-fits every attacker. ``numbers`` are the values behind a column of bins."""
        secret, chance = private.codes, 1 / len(private.classes)
        cells, guesses = self._guess(secret, len(private.classes), rng)
        guess = cells.guess(guesses.log_odds)
        estimate = leak.estimate_leak(cells, guess)

        measured, controls = bool(cells.tested.any()), {}
        if measured and with_controls:
            controls = run_controls(self.features, cells, self.rows, self.attackers, rng, self.tick)
        warnings = [_FAILED_CONTROL[name] for name, each in controls.items() if not each.passed]
        if leak.is_below_chance(estimate, chance):
            warnings.append(_BELOW_CHANCE)
        if warnings:
            estimate = estimate._replace(high=1.0)

        threshold = None
        if numbers is not None:
            edges = questions.thresholds(numbers, secret)
            finer = self._guess(np.digitize(numbers, edges), len(edges) + 1, rng)
            threshold = questions.worst_threshold(*finer, edges)
        tested, untested = _by_combination(cells, guess, private, self.targets)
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
            combinations=tested,
            worst_class=questions.worst_class(cells, guesses, private.classes),
            worst_threshold=threshold,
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

    def on_all(
        self, private: Mapping[str, Labels], rng: np.random.Generator
    ) -> AttributeLeak | None:
        """On the combinations of several columns, unless they are too many."""
        joint = joint_labels(private, len(self.features)) if len(private) > 1 else None
        if joint is None or len(joint.classes) > MAX_CLASSES:
            return None
        return self.on(joint, rng, with_controls=False)  # Each column's have tried the attackers.

    def _guess(
        self, secret: np.ndarray, classes: int, rng: np.random.Generator
    ) -> tuple[leak.Cells, Guesses]:
        combination = combine_labels(self.targets, len(secret))
        cells = leak.Cells(secret, combination, self.rows.person, classes)
        splits = split_by_person(cells.person, cells.cell, rng)
        attackers = self.attackers(self.views, self.rows.value)
        return cells, cross_fit(attackers, cells, splits, rng, self.tick)

    def read_target(self, target: Labels, rng: np.random.Generator) -> tuple[np.ndarray, bool]:
        """Where a new, simple classifier is right, and whether it beats chance beyond doubt."""
        blind = dataclasses.replace(self, targets={}, attackers=quick_attackers)
        cells, guesses = blind._guess(target.codes, len(target.classes), rng)
        low = leak.estimate_leak(cells, cells.guess(guesses.log_odds)).low
        return guesses.likeliest == target.codes, low > 1 / cells.classes


def measure_leak(
    features: np.ndarray,
    cells: leak.Cells,
    rng: np.random.Generator,
    attackers: Attackers = quick_attackers,
) -> leak.Estimate:
    """The leak alone, with no controls. Equal rows are taken for words of a code."""
    cells = dataclasses.replace(
        cells, combination=combine(cells.combination), person=combine(cells.person)
    )
    ready = attackers(make_views(features), number_rows(features))
    splits = split_by_person(cells.person, cells.cell, rng)
    guesses = cross_fit(ready, cells, splits, rng, lambda: None)
    return leak.estimate_leak(cells, cells.guess(guesses.log_odds))


def score_target(right: np.ndarray, target: Coded, private: Mapping[str, Coded]) -> TargetScore:
    """From whether each row's prediction is ``right``."""
    by_class = {
        name: {each.classes[k]: float(right[each.codes == k].mean()) for k in np.unique(each.codes)}
        for name, each in private.items()
    }
    return TargetScore(float(right.mean()), majority_share(target), by_class)


def majority_share(labels: Coded) -> float:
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
