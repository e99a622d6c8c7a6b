"""The attackers. Each maps a matrix of all rows and a lesson to log-odds for the asked rows."""

import copy
import warnings
from collections.abc import Callable
from functools import partial

import numpy as np
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.exceptions import ConvergenceWarning
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import NearestNeighbors
from threadpoolctl import ThreadpoolController

from jaxpriv.audit.lesson import Lesson
from jaxpriv.audit.network import network
from jaxpriv.audit.screening import screen
from jaxpriv.audit.views import Views
from jaxpriv.stats.splits import combine

Attacker = Callable[[Lesson], np.ndarray]
Attackers = Callable[[Views, np.ndarray], dict[str, Attacker]]

_INVERSE_PENALTIES = (3e-4, 2e-3, 1e-2, 1e-1, 1e1)
_MAX_TREES = 120
_MAX_REFERENCE_ROWS = 4096  # Keeps the search linear in the rows.
_NEIGHBOURS = (1, 5, 25)
_DISTANCE_COLUMNS = 48
_THREADS = ThreadpoolController()


def all_attackers(views: Views, value: np.ndarray) -> dict[str, Attacker]:
    """Every attacker, by name. `value` numbers the distinct feature rows."""
    # Whitening lifts the smallest components, so those are the ones that it adds to the search.
    half = _DISTANCE_COLUMNS // 2
    extremes = np.hstack([views.whitened[:, :half], views.whitened[:, half:][:, -half:]])
    return {
        **quick_attackers(views, value),
        "linear, whitened": partial(linear, views.whitened),
        "MLP, raw": partial(network, views.raw),
        "MLP, whitened": partial(network, views.whitened),
        "boosted trees, raw": partial(trees, views.raw),
        "boosted trees, whitened": partial(trees, views.whitened),
        "nearest neighbours, whitened": partial(neighbours, extremes),
    }


def quick_attackers(views: Views, value: np.ndarray) -> dict[str, Attacker]:
    """The cheap ones, which also read the targets."""
    attackers: dict[str, Attacker] = {
        "linear, raw": partial(linear, views.raw),
        "nearest neighbours, raw": partial(neighbours, views.leading(_DISTANCE_COLUMNS)),
    }
    if value.max() + 1 < len(value):
        attackers["table look-up"] = partial(look_up, value)
    return attackers


def linear(view: np.ndarray, lesson: Lesson) -> np.ndarray:
    """Logistic regression, with the penalty relaxed for as long as the validation rows gain.

    The test rows are answered after a last fit that includes the validation rows.
    """
    rows = np.concatenate([lesson.train, lesson.asked])
    x = np.hstack([view[rows], lesson.targets[rows]])
    train, known = len(lesson.train), len(lesson.train) + len(lesson.validation)
    secret = np.concatenate([lesson.secret, lesson.validation_secret])
    weight = np.concatenate([lesson.weight, lesson.validation_weight * len(lesson.validation)])

    def fit(model: LogisticRegression, stop: int, inverse_penalty: float) -> LogisticRegression:
        # The penalty goes through the weights, since its parameter's name differs between versions
        # of scikit-learn. Classes that the warm start has not seen get no weight.
        usable = inverse_penalty * weight[:stop] * np.isin(secret[:stop], lesson.secret)
        with warnings.catch_warnings(action="ignore", category=ConvergenceWarning):
            return model.fit(x[:stop], np.where(usable, secret[:stop], secret[0]), usable)

    model = LogisticRegression(warm_start=True, max_iter=40, tol=1e-3)
    best_loss = np.inf
    for inverse_penalty in _INVERSE_PENALTIES:
        trial = fit(copy.deepcopy(model), train, inverse_penalty)
        scores = _log_odds(trial, x[train:known], lesson.classes)
        if (loss := lesson.validation_loss(scores)) > best_loss:
            break
        model, best_loss, best_scores, chosen = trial, loss, scores, inverse_penalty
    model = fit(model, known, chosen)
    return np.vstack([best_scores, _log_odds(model, x[known:], lesson.classes)])


def trees(view: np.ndarray, lesson: Lesson) -> np.ndarray:
    """Gradient boosting on screened columns, stopped on the validation rows."""
    x = np.hstack([screen(view, lesson), lesson.targets])
    learnt = np.isin(lesson.validation_secret, lesson.secret)
    if not learnt.any():
        return np.zeros((len(lesson.asked), lesson.classes))
    trees_per_round = 1 if lesson.classes == 2 else lesson.classes
    model = HistGradientBoostingClassifier(
        learning_rate=0.25,
        max_iter=max(2, _MAX_TREES // trees_per_round),
        max_leaf_nodes=12,
        l2_regularization=1.0,
        max_bins=63,
        early_stopping=True,
        n_iter_no_change=4,
        tol=1e-3,
        random_state=lesson.seed,
    )
    # Quantiles are coded here because the model's own weighted binning costs more than its trees.
    edges = np.quantile(x[lesson.train], np.linspace(0, 1, 64)[1:-1], axis=0)
    x = np.stack([np.searchsorted(*pair) for pair in zip(edges.T, x.T, strict=True)], axis=1)
    with _THREADS.limit(limits=1, user_api="openmp"):  # Trees this small only wait on threads.
        model.fit(
            x[lesson.train],
            lesson.secret,
            lesson.weight,
            X_val=x[lesson.validation[learnt]],
            y_val=lesson.validation_secret[learnt],
            sample_weight_val=lesson.validation_weight[learnt],
        )
        return _log_odds(model, x[lesson.asked], lesson.classes)


def neighbours(view: np.ndarray, lesson: Lesson) -> np.ndarray:
    """Weighted votes of the nearest rows with the same targets, averaged over three counts."""
    known = np.random.default_rng(lesson.seed).permutation(len(lesson.train))[:_MAX_REFERENCE_ROWS]
    x = np.hstack([view, lesson.targets * 2 * np.sqrt(view.var(axis=0).sum())])
    index = NearestNeighbors(n_neighbors=min(_NEIGHBOURS[-1], len(known)), algorithm="brute")
    index.fit(x[lesson.train[known]])
    nearest = known[index.kneighbors(x[lesson.asked], return_distance=False)]
    say = sum((np.arange(nearest.shape[1]) < count) / count for count in _NEIGHBOURS)
    votes = np.zeros((len(nearest), lesson.classes))
    voter = np.arange(len(nearest))[:, None], lesson.secret[nearest]
    np.add.at(votes, voter, lesson.weight[nearest] * say)
    return np.log(votes + 1 / lesson.classes)


def look_up(value: np.ndarray, lesson: Lesson) -> np.ndarray:
    """Counts the classes of each distinct row and targets: the best attack on a finite code."""
    key = combine(value, lesson.combination)
    counts = np.zeros((key.max() + 1, lesson.classes))
    np.add.at(counts, (key[lesson.train], lesson.secret), lesson.weight)
    held_out = counts[key[lesson.validation]]
    weight = lesson.validation_weight * len(held_out)
    np.add.at(counts, (key[lesson.validation], lesson.validation_secret), weight)
    return np.log(np.vstack([held_out, counts[key[lesson.asked[len(held_out) :]]]]) + 1)


def _log_odds(
    model: LogisticRegression | HistGradientBoostingClassifier, x: np.ndarray, classes: int
) -> np.ndarray:
    """One column for every class, whichever classes the model has seen."""
    chances = np.zeros((len(x), classes))
    chances[:, model.classes_] = model.predict_proba(x)
    return np.log(chances + 1e-6)
