"""Attribute inference: cross-fits the attackers, blends them, and checks them with controls."""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pandas as pd
from scipy import optimize, special
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.utils.sparsefuncs import mean_variance_axis

from jaxpriv._labelled import Column
from jaxpriv._stats import leak
from jaxpriv._stats.leak import Cells, estimate_leak, verdict
from jaxpriv._stats.splits import (
    FOLDS,
    Rows,
    Split,
    combine,
    first_rows,
    number_rows,
    sample_people,
    split_by_person,
)
from jaxpriv.audit._attackers import (
    Attacker,
    Attackers,
    Fold,
    Views,
    all_attackers,
    make_views,
    quick_attackers,
)
from jaxpriv.audit._inputs import MAX_CLASSES
from jaxpriv.audit._results import (
    AttributeLeak,
    Combination,
    Control,
    NameLeak,
    Question,
    TargetScore,
    Untested,
)
from jaxpriv.audit._threads import in_parallel, single_threaded

_MIN_WEIGHT = 1e-3  # With no evidence for any attacker, the blend still guesses from all of them.
# Strong shrinkage steadies the mix on few rows; a second, freer fit restores its confidence.
_MIX_SHRINKAGE, _SCALE_SHRINKAGE = 40.0, 0.1


class Guesses(NamedTuple):
    """For every test row, from attackers that saw nothing of its person."""

    log_odds: np.ndarray  # Of the blend, as if the classes were equally common.
    by_attacker: dict[str, np.ndarray]
    counts: np.ndarray  # How common each class is among known rows with the same targets.
    rarity: np.ndarray  # Those counts as a share of the class's rows.

    @property
    def likeliest(self) -> np.ndarray:
        """The guesses that are right most often."""
        return np.argmax(self.log_odds + np.log(self.counts + 1e-9), axis=1)


def cross_fit(
    attackers: Mapping[str, Attacker],
    cells: Cells,
    splits: Sequence[Split],
    rng: np.random.Generator,
    tick: Callable[[], None],
    feature_bytes: int = 0,
) -> Guesses:
    """Guesses for the test rows of each split. `tick` is called once per split."""
    log_odds, counts, rarity = np.zeros((3, len(cells.secret), cells.classes))
    by_attacker = {name: np.zeros(len(cells.secret), np.int64) for name in attackers}
    for split in splits:
        known = cells.count(np.concatenate([split.train, split.validation]))
        counts[split.test] = known[cells.combination[split.test]]
        rarity[split.test] = counts[split.test] / np.maximum(known.sum(axis=0), 1)
        fold = Fold.of(cells, split, int(rng.integers(2**31)))
        if len(np.unique(fold.secret)) > 1 and len(fold.validation) and len(split.test):
            attacks = [functools.partial(attack, fold) for attack in attackers.values()]
            found = in_parallel(attacks, feature_bytes + log_odds.nbytes)
            scores = np.stack(found, dtype=np.float64)
            del found
            scores -= scores.mean(axis=2, keepdims=True)
            held_out = scores[:, len(fold.validation) :]
            blended = _blend(_blend(scores, fold, _MIX_SHRINKAGE)[None], fold, _SCALE_SHRINKAGE)
            log_odds[split.test] = blended[len(fold.validation) :]
            for guesses, own in zip(by_attacker.values(), held_out, strict=True):
                guesses[split.test] = cells.guess(own, split.test)
        tick()
    return Guesses(special.log_softmax(log_odds, axis=1), by_attacker, counts, rarity)


@single_threaded()
def _blend(all_scores: np.ndarray, fold: Fold, shrinkage: float) -> np.ndarray:
    """The best positive mix of attackers. It can be one alone, and is often better than any."""
    scores = all_scores[:, : len(fold.validation)]
    truth = np.eye(fold.classes)[fold.validation_secret]
    penalty = shrinkage * np.sum(fold.validation_weight**2)

    def objective(weights: np.ndarray) -> tuple[float, np.ndarray]:
        blended = np.tensordot(weights, scores, axes=1)
        error = np.exp(fold.validation_log_odds(blended)) - truth
        gradient = np.tensordot(scores, error * fold.validation_weight[:, None], axes=2)
        return fold.validation_loss(
            blended
        ) + penalty * weights @ weights / 2, gradient + penalty * weights

    start = np.full(len(scores), 1 / len(scores))
    fitted = optimize.minimize(
        objective, start, jac=True, bounds=optimize.Bounds(_MIN_WEIGHT, np.inf)
    )
    return np.tensordot(fitted.x, all_scores, axes=1)


CONTROLS = 2
_MAX_ROWS = 2000
_ROWS_PER_CELL = 30
_PLANTED_SIZE = 1e-6


@single_threaded()
def run_controls(
    features: np.ndarray,
    cells: Cells,
    rows: Rows,
    attackers: Attackers,
    rng: np.random.Generator,
    tick: Callable[[], None],
) -> dict[str, Control]:
    """Attacks a shuffled secret, which must stay hidden, then plants it, and must find it.

    Both use one split of a sample with about equally many rows from every testable cell.
    """
    records = first_rows(rows.record)
    records = records[cells.tested[records]]
    urgency = rng.exponential(size=len(records)) * cells.count(records).ravel()[cells.cell[records]]
    sample = records[np.argsort(urgency)[: max(_MAX_ROWS, _ROWS_PER_CELL * cells.testable.sum())]]
    features, rows, combination = features[sample], rows.take(sample), cells.combination[sample]
    secret = cells.secret[sample]
    for members in (np.flatnonzero(combination == value) for value in np.unique(combination)):
        secret[members] = rng.permutation(secret[members])
    shuffled = replace(cells, secret=secret, combination=combination, person=rows.person)
    split = split_by_person(rows.person, shuffled.cell, rng, folds=3)[0]

    def attack(features: np.ndarray, value: np.ndarray) -> tuple[float, float, float]:
        guesses = cross_fit(attackers(make_views(features), value), shuffled, [split], rng, tick)
        return estimate_leak(shuffled, shuffled.guess(guesses.log_odds), split.test)

    chance = 1 / cells.classes
    leak, low, high = attack(features, rows.value)
    # Twice the interval's half-width, so that luck alone almost never fails the control.
    hidden = Control(leak, (low, high), leak - chance <= 2 * (leak - low))
    bits = secret[:, None] >> np.arange((cells.classes - 1).bit_length()) & 1
    mark = (_PLANTED_SIZE * bits).astype(features.dtype)
    leak, low, high = attack(np.hstack([features, mark]), combine(rows.value, secret))
    return {"shuffled": hidden, "planted": Control(leak, (low, high), low > chance)}


_MOST_CLASSES = 32
_SHARES = (0.025, 0.05, *np.linspace(0.1, 0.9, 9), 0.95, 0.975)


def worst_class(cells: Cells, guesses: Guesses, names: Sequence[str]) -> Question | None:
    """The class that is best told from the rest, among those that attackers are surest of."""
    if cells.classes == 2:
        return None
    sureness = np.exp(guesses.log_odds[np.arange(len(cells.secret)), cells.secret])
    by_class = np.bincount(cells.secret, sureness) / np.bincount(cells.secret)
    asked = np.argsort(-by_class, kind="stable")[:_MOST_CLASSES]
    return _worst(cells, guesses, {names[k]: np.arange(cells.classes) == k for k in asked})


def thresholds(numbers: np.ndarray, bins: np.ndarray) -> np.ndarray:
    """The edges of the user's bins, and quantiles that lie within them."""
    edges = [numbers[bins == each].min() for each in np.unique(bins)]
    found = np.unique([*edges, *np.quantile(numbers, _SHARES, method="higher")])
    return found[found > numbers.min()]


def worst_threshold(cells: Cells, guesses: Guesses, edges: np.ndarray) -> Question | None:
    """The best read of "is it under this?". The classes of ``cells`` lie between the ``edges``."""
    below = {f"under {edge:g}": np.arange(cells.classes) <= k for k, edge in enumerate(edges)}
    return _worst(cells, guesses, below)


def _worst(cells: Cells, guesses: Guesses, questions: Mapping[str, np.ndarray]) -> Question | None:
    """Each question is a mask of the classes for which the answer is yes."""
    prior = guesses.counts * cells.testable[cells.combination]
    posterior = np.exp(guesses.log_odds) * prior
    found = []
    for name, yes in questions.items():
        # A balanced accuracy is highest where the side with the greater likelihood is named.
        inside, outside = (posterior @ side / (prior @ side + 1e-12) for side in (yes, ~yes))
        sides = Cells(yes[cells.secret].astype(np.int64), cells.combination, cells.person, 2)
        if sides.tested.any():
            leak, low, high = estimate_leak(sides, (inside > outside).astype(np.int64))
            found.append(Question(name, leak, (low, high)))
    # By the interval's lower end, or the luck of a rare class would always win.
    return max(found, key=lambda each: each.interval[0], default=None)


ATTRIBUTE_STEPS = FOLDS + CONTROLS

_FAILED_CONTROL = {
    "shuffled": "The attackers scored above chance on shuffled labels, so this result is suspect.",
    "planted": "The attackers missed a leak that was planted on purpose, so this cannot be a pass.",
}
_BELOW_CHANCE = (
    "The attackers scored far below chance. Reversing their answers would beat it, so this is a "
    "leak or a fault, and not a pass."
)


def combine_labels(columns: Mapping[str, Column], rows: int) -> np.ndarray:
    """A number for each row's combination of the columns' values."""
    return combine(np.zeros(rows, np.int64), *(labels.codes for labels in columns.values()))


def joint_labels(columns: Mapping[str, Column], rows: int) -> Column:
    """The combinations that occur, as the classes of one column."""
    codes = combine_labels(columns, rows)
    parts = ([each.classes[k] for k in each.codes[first_rows(codes)]] for each in columns.values())
    return Column(codes, tuple(map(" and ".join, zip(*parts, strict=True))))


@dataclasses.dataclass(frozen=True)
class Attack:
    """Some attackers against one set of features. ``tick`` is called after each fold or control."""

    features: np.ndarray
    views: Views
    rows: Rows
    targets: Mapping[str, Column]
    attackers: Attackers
    tick: Callable[[], None] = lambda: None

    def on(
        self,
        private: Column,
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
            edges = thresholds(numbers, secret)
            finer = self._guess(np.digitize(numbers, edges), len(edges) + 1, rng)
            threshold = worst_threshold(*finer, edges)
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
            worst_class=worst_class(cells, guesses, private.classes),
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
        self, private: Mapping[str, Column], rng: np.random.Generator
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
        return cells, cross_fit(attackers, cells, splits, rng, self.tick, self.views.raw.nbytes)

    def read_target(self, target: Column, rng: np.random.Generator) -> tuple[np.ndarray, bool]:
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
    """The leak alone, with no controls. Equal rows are taken for codewords of a code."""
    cells = dataclasses.replace(
        cells, combination=combine(cells.combination), person=combine(cells.person)
    )
    ready = attackers(make_views(features), number_rows(features))
    splits = split_by_person(cells.person, cells.cell, rng)
    guesses = cross_fit(ready, cells, splits, rng, lambda: None, 4 * features.size)
    return leak.estimate_leak(cells, cells.guess(guesses.log_odds))


def score_target(right: np.ndarray, target: Column, private: Mapping[str, Column]) -> TargetScore:
    """From whether each row's prediction is ``right``."""
    by_class = {
        name: {each.classes[k]: float(right[each.codes == k].mean()) for k in np.unique(each.codes)}
        for name, each in private.items()
    }
    return TargetScore(float(right.mean()), majority_share(target), by_class)


def majority_share(labels: Column) -> float:
    return float(np.bincount(labels.codes).max() / len(labels.codes))


def _by_combination(
    cells: leak.Cells, guess: np.ndarray, private: Column, targets: Mapping[str, Column]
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


_FRAGMENTS = 192
_MOST_ROWS = 20_000


def attack_names(
    names: Sequence[str],
    private: Mapping[str, Column],
    targets: Mapping[str, Column],
    person: np.ndarray,
    rng: np.random.Generator,
) -> dict[str, NameLeak]:
    """The leak of each private column from these names alone."""
    rows = sample_people(person, _MOST_ROWS, rng)
    described = _describe(pd.Series(names, dtype=object).iloc[rows])
    combination, found = combine_labels(targets, len(names))[rows], {}
    for title, secret in private.items():
        cells = Cells(secret.codes[rows], combination, person[rows], len(secret.classes))
        leak, low, high = estimate = measure_leak(described, cells, rng, all_attackers)
        found[title] = NameLeak(leak, (low, high), verdict(estimate, 1 / cells.classes))
    return found


def _describe(names: pd.Series) -> np.ndarray:
    """Counts of the fragments that vary most, and each name's place when sorted in three ways."""
    counter = CountVectorizer(analyzer="char", ngram_range=(1, 3), lowercase=False, dtype=float)
    counts = counter.fit_transform("^" + names + "$")
    # Not the commonest, which are those of a folder that all the names share.
    variances = mean_variance_axis(counts, axis=0)[1]
    fragments = counts[:, np.argsort(-variances, kind="stable")[:_FRAGMENTS]].toarray()
    number = pd.to_numeric(names.str.extract(r"(-?\d+\.?\d*)")[0], errors="coerce").fillna(0)
    places = [each.rank() for each in (names, names.str[::-1], number)]
    return np.column_stack([fragments, *places, names.str.len()]).astype(np.float32)
