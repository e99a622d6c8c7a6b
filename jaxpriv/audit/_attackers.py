"""The attackers. Each maps a view of all rows and a fold to log-odds for the asked rows."""

import contextlib
import copy
import functools
import itertools
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import cached_property, partial
from typing import NamedTuple

import jax
import numpy as np
import optax
from scipy import special
from sklearn.ensemble import HistGradientBoostingClassifier
from sklearn.linear_model import LogisticRegression
from sklearn.neighbors import NearestNeighbors

from jaxpriv._models.apply import map_rows
from jaxpriv._stats.leak import Cells
from jaxpriv._stats.splits import Split, combine
from jaxpriv.audit._inputs import require_memory
from jaxpriv.audit._threads import single_threaded

_CHUNK = 2048
_BLOCK_VALUES = 2**23
_TAIL = 0.002
_LARGEST_UNSHARED = 1024  # The side of a matrix that one core decomposes in a moment.
# Variances below this share of the largest are the rounding of float64, not directions of the data.
_RANK_TOLERANCE = 4e-15

Blocks = Callable[[], Iterator[np.ndarray]]


class Views(NamedTuple):
    raw: np.ndarray  # The user's columns, each scaled to unit variance.
    whitened: np.ndarray  # Principal components, largest first, each scaled to unit variance.
    spread: np.ndarray  # The components' standard deviations before that scaling.

    def leading(self, count: int) -> np.ndarray:
        """The largest components at their own scale: distances between raw rows, but cheaper."""
        return self.whitened[:, :count] * self.spread[:count]


def make_views(features: np.ndarray) -> Views:
    """Works in float64, where a direction a millionth the size of the others survives."""
    n, d = features.shape
    # The features, both views, and the square that is decomposed with its work space.
    least = features.nbytes + 4 * n * (d + min(n, d)) + 32 * min(n, d) ** 2
    require_memory(least, f"an audit of {n:,} × {d:,} features")
    sample = features[:: -(-len(features) // _CHUNK)]
    low, high = np.quantile(sample, [_TAIL, 1 - _TAIL], axis=0).astype(features.dtype)
    rare = low == high
    # Without clipping, one wild row would squash the rest of its column to nothing.
    clipped = np.clip(features, np.where(rare, -np.inf, low), np.where(rare, np.inf, high))
    raw = np.concatenate([block.astype(np.float32) for block in _standardiser(clipped)()])
    del clipped
    return Views(raw, *_whiten(_standardiser(features), n, d))


def _standardiser(features: np.ndarray) -> Blocks:
    """A few rows at a time, since all of them in float64 would take twice the features' memory."""
    size = np.maximum(features.max(axis=0), -features.min(axis=0)).astype(np.float64).clip(1e-300)

    def blocks(mean: np.ndarray | float, deviation: np.ndarray | float) -> Iterator[np.ndarray]:
        rows = max(1, _BLOCK_VALUES // features.shape[1])
        for start in range(0, len(features), rows):
            block = features[start : start + rows] / size  # Keeps the squares in range.
            block -= features[0] / size  # Makes a constant column exactly zero.
            block -= mean
            block /= deviation
            yield block

    mean = sum(block.sum(axis=0) for block in blocks(0, 1)) / len(features)
    variance = sum(np.einsum("ij,ij->j", each, each) for each in blocks(mean, 1)) / len(features)
    return functools.partial(blocks, mean, np.where(variance > 0, np.sqrt(variance), 1))


def _whiten(blocks: Blocks, n: int, d: int) -> tuple[np.ndarray, np.ndarray]:
    if d <= n:
        products = sum(block.T @ block for block in blocks())
    else:
        products = (columns := np.concatenate(list(blocks()))) @ columns.T
        del columns
    with single_threaded() if min(n, d) <= _LARGEST_UNSHARED else contextlib.nullcontext():
        variance, axes = np.linalg.eigh(products / n)
    keep = np.flatnonzero(variance > _RANK_TOLERANCE * variance[-1])[::-1]
    if len(keep) == 0:
        return np.zeros((n, 1), np.float32), np.ones(1, np.float32)
    spread, axes = np.sqrt(variance[keep]), axes[:, keep]
    if d <= n:
        whitened = np.concatenate([(b @ (axes / spread)).astype(np.float32) for b in blocks()])
    else:
        whitened = np.ascontiguousarray(axes * np.sqrt(n), np.float32)
    return whitened, spread.astype(np.float32)


_MAX_KNOWN_COMBINATIONS = 32


def one_hot_targets(combination: np.ndarray) -> np.ndarray:
    """Every row's combination of targets, one-hot over the most common ones."""
    common = np.argsort(-np.bincount(combination), kind="stable")
    return (combination[:, None] == common[:_MAX_KNOWN_COMBINATIONS]).astype(np.float32)


@dataclass(frozen=True)
class Fold:
    """An attacker learns from `train` and returns log-odds for `asked`: validation, then test."""

    train: np.ndarray
    secret: np.ndarray
    weight: np.ndarray  # Mean 1.
    asked: np.ndarray
    validation_secret: np.ndarray
    validation_weight: np.ndarray  # Sum 1.
    combination: np.ndarray  # Of every row: the attacker knows the true targets.
    testable: np.ndarray
    seed: int

    @classmethod
    def of(cls, cells: Cells, split: Split, seed: int) -> "Fold":
        train, validation = (rows[cells.tested[rows]] for rows in split[:2])
        return cls(
            train,
            cells.secret[train],
            cells.weights(train) * len(train),
            np.concatenate([validation, split.test]),
            cells.secret[validation],
            cells.weights(validation),
            cells.combination,
            cells.testable,
            seed,
        )

    @property
    def classes(self) -> int:
        return self.testable.shape[1]

    @property
    def validation(self) -> np.ndarray:
        return self.asked[: len(self.validation_secret)]

    @cached_property
    def targets(self) -> np.ndarray:
        return one_hot_targets(self.combination)

    def validation_log_odds(self, scores: np.ndarray) -> np.ndarray:
        """Log-probabilities of the validation rows, over the classes that their targets allow."""
        allowed = self.testable[self.combination[self.validation]]
        return special.log_softmax(np.where(allowed, scores[: len(allowed)], -np.inf), axis=1)

    def validation_loss(self, scores: np.ndarray) -> float:
        chosen = np.arange(len(self.validation_secret)), self.validation_secret
        return float(-self.validation_weight @ self.validation_log_odds(scores)[chosen])


Layers = list[tuple[jax.Array, jax.Array]]

_WIDTHS = (128, 64)
_BATCH, _STEPS = 128, 24  # One call trains on this many batches.
_PREDICT_ROWS = 512
_WIDTH_STEP = 32
_MAX_ROUNDS, _PATIENCE, _MIN_GAIN = 40, 3, 1e-3
_MIN_EFFORT = 1024  # Calls times columns. Narrow features can afford to sit out a long plateau.
_OPTIMISER = optax.adamw(2e-3, weight_decay=0.1)
_AVERAGING = 0.05
_SOFTENINGS = (1, 0.5, 0.2, 0.05)


@jax.jit
def _forward(layers: Layers, x: jax.Array) -> jax.Array:
    for kernel, bias in layers[:-1]:
        x = jax.nn.relu(x @ kernel + bias)
    return x @ layers[-1][0] + layers[-1][1]


@jax.jit
def _start(layers: Layers) -> tuple:
    return layers, layers, _OPTIMISER.init(layers)


@jax.jit
def _train(state: tuple, x: jax.Array, secret: jax.Array) -> tuple:
    def loss(layers: Layers, x: jax.Array, secret: jax.Array) -> jax.Array:
        return optax.softmax_cross_entropy_with_integer_labels(_forward(layers, x), secret).mean()

    def step(state: tuple, batch: tuple) -> tuple[tuple, None]:
        layers, average, moments = state
        updates, moments = _OPTIMISER.update(jax.grad(loss)(layers, *batch), moments, layers)
        layers = optax.apply_updates(layers, updates)
        return (layers, optax.incremental_update(layers, average, _AVERAGING), moments), None

    return jax.lax.scan(step, state, (x, secret))[0]


def network(view: np.ndarray, fold: Fold) -> np.ndarray:
    """A three-layer MLP with averaged weights, stopped when the validation rows stop gaining."""
    rng = np.random.default_rng(fold.seed)
    width = view.shape[1] + fold.targets.shape[1]
    padding = np.zeros((len(view), -width % _WIDTH_STEP), np.float32)
    x = np.hstack([view, fold.targets, padding])
    sizes = (x.shape[1], *_WIDTHS, fold.classes)
    scales = (0.5 / np.sqrt(width), *np.sqrt(1 / np.array(_WIDTHS)))
    state = _start(
        [
            (np.float32(scale) * rng.standard_normal(shape, np.float32), np.zeros(shape[1], "f4"))
            for scale, shape in zip(scales, itertools.pairwise(sizes), strict=True)
        ]
    )
    # A round is about half a pass over the rows. Drawing rows by weight balances the classes.
    calls = -(-len(fold.train) // (2 * _STEPS * _BATCH))
    best, best_loss, last_gain = state[1], np.inf, 0
    for round_ in range(_MAX_ROUNDS):
        shape, probabilities = (calls, _STEPS, _BATCH), fold.weight / fold.weight.sum()
        for drawn in rng.choice(len(fold.train), shape, p=probabilities):
            state = _train(state, x[fold.train[drawn]], fold.secret[drawn].astype(np.int32))
        # An overconfident network can still be the better one, and the blend will soften it.
        scores = _predict(state[1], x, fold.validation)
        loss = min(fold.validation_loss(scores * softening) for softening in _SOFTENINGS)
        if loss < best_loss - _MIN_GAIN:
            last_gain = round_
        if loss < best_loss:
            best, best_loss = state[1], loss
        if round_ - last_gain >= _PATIENCE and (round_ + 1) * calls * x.shape[1] >= _MIN_EFFORT:
            break
    return _predict(best, x, fold.asked)


def _predict(layers: Layers, x: np.ndarray, rows: np.ndarray) -> np.ndarray:
    return map_rows(lambda chunk: _forward(layers, x[chunk]), rows, _PREDICT_ROWS)


_BINS = 16
_MAX_ROWS = 8192
_MAX_PAIR_COLUMNS = 2048
_MAX_PAIR_CLASSES = 8
_COLUMNS, _PAIRS, _DIRECTIONS = 64, 4, 4
_POWER_STEPS = 12


def screen(view: np.ndarray, fold: Fold) -> np.ndarray:
    """A narrow matrix for all rows, chosen on training rows only.

    It holds the columns whose histograms differ most between classes, and what differs most
    between the classes' second moments: products of two columns, and directions. Greedy trees do
    not find an XOR of two columns among hundreds; its product stands out at once.
    """
    # Heavy rows first, so that a cap on the rows costs a rare class nothing.
    rng = np.random.default_rng(fold.seed)
    picked = np.argsort(rng.exponential(size=len(fold.train)) / fold.weight)[:_MAX_ROWS]
    x, secret = view[fold.train[picked]], fold.secret[picked]
    cell = fold.combination[fold.train[picked]] * fold.classes + secret
    cell_weight = np.bincount(
        fold.combination[fold.train] * fold.classes + fold.secret, fold.weight
    )
    weight = cell_weight[cell] / np.bincount(cell)[cell]

    ranked = np.argsort(-_histogram_differences(x, secret, weight), kind="stable")
    paired = np.sort(ranked[:_MAX_PAIR_COLUMNS])
    pairs, directions = _moment_differences(x.take(paired, axis=1), secret, weight, rng)
    first, second = paired[pairs]
    axes = np.zeros((view.shape[1], directions.shape[1]), np.float32)
    axes[paired] = directions
    columns = np.unique(np.concatenate([ranked[:_COLUMNS], first, second]))
    return np.hstack([view[:, columns], view[:, first] * view[:, second], view @ axes])


def _histogram_differences(x: np.ndarray, secret: np.ndarray, weight: np.ndarray) -> np.ndarray:
    """Pearson's χ² between the class and each column's quantile."""
    edges = np.sort(x[:512], axis=0)
    bins = np.zeros(x.shape, np.uint8)
    for edge in edges[np.arange(1, _BINS) * len(edges) // _BINS]:
        bins += x >= edge
    classes = secret.max() + 1
    counts = np.stack(
        [np.bincount(secret * _BINS + column, weight, classes * _BINS) for column in bins.T]
    ).reshape(-1, classes, _BINS)
    expected = counts.sum(1, keepdims=True) * counts.sum(2, keepdims=True) / weight.sum()
    return np.sum((counts - expected) ** 2 / np.maximum(expected, 1e-12), axis=(1, 2))


def _moment_differences(
    x: np.ndarray, secret: np.ndarray, weight: np.ndarray, rng: np.random.Generator
) -> tuple[np.ndarray, np.ndarray]:
    """Pairs of columns, shape (2, pairs), and directions whose products depend on the class."""
    pooled = secret % _MAX_PAIR_CLASSES
    moments = []
    for rows in (pooled == value for value in np.unique(pooled)):
        scaled = x[rows] * np.sqrt(weight[rows] / weight[rows].sum()).astype(np.float32)[:, None]
        moments.append(scaled.T @ scaled)
    differences = np.stack(moments) - np.mean(moments, axis=0)
    strength = np.triu(np.sum(differences**2, axis=0), k=1).ravel()
    count = min(_PAIRS, len(strength))
    pairs = np.unravel_index(np.argpartition(-strength, count - 1)[:count], differences.shape[1:])

    directions = rng.standard_normal((x.shape[1], _DIRECTIONS), np.float32)
    for _ in range(_POWER_STEPS):
        directions = np.linalg.qr((differences @ (differences @ directions)).sum(axis=0))[0]
    return np.stack(pairs), directions


Attacker = Callable[[Fold], np.ndarray]
Attackers = Callable[[Views, np.ndarray], dict[str, Attacker]]

_INVERSE_PENALTIES = (3e-4, 2e-3, 1e-2, 1e-1, 1e1)
_MAX_TREES = 120
_MAX_REFERENCE_ROWS = 4096  # Keeps the search linear in the rows.
_NEIGHBOURS = (1, 5, 25)
_DISTANCE_COLUMNS = 48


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


def linear(view: np.ndarray, fold: Fold) -> np.ndarray:
    """Logistic regression, with the penalty relaxed for as long as the validation rows gain.

    The test rows are answered after a last fit that includes the validation rows.
    """
    rows = np.concatenate([fold.train, fold.asked])
    x = np.hstack([view[rows], fold.targets[rows]])
    train, known = len(fold.train), len(fold.train) + len(fold.validation)
    secret = np.concatenate([fold.secret, fold.validation_secret])
    weight = np.concatenate([fold.weight, fold.validation_weight * len(fold.validation)])

    def fit(model: LogisticRegression, stop: int, inverse_penalty: float) -> LogisticRegression:
        # The penalty goes through the weights, since its parameter's name differs between versions
        # of scikit-learn. Classes that the warm start has not seen get no weight.
        usable = inverse_penalty * weight[:stop] * np.isin(secret[:stop], fold.secret)
        return model.fit(x[:stop], np.where(usable, secret[:stop], secret[0]), usable)

    model = LogisticRegression(warm_start=True, max_iter=40, tol=1e-3)
    best_loss = np.inf
    for inverse_penalty in _INVERSE_PENALTIES:
        trial = fit(copy.deepcopy(model), train, inverse_penalty)
        scores = _log_odds(trial, x[train:known], fold.classes)
        if (loss := fold.validation_loss(scores)) > best_loss:
            break
        model, best_loss, best_scores, chosen = trial, loss, scores, inverse_penalty
    model = fit(model, known, chosen)
    return np.vstack([best_scores, _log_odds(model, x[known:], fold.classes)])


def trees(view: np.ndarray, fold: Fold) -> np.ndarray:
    """Gradient boosting on screened columns, stopped on the validation rows."""
    x = np.hstack([screen(view, fold), fold.targets])
    learnt = np.isin(fold.validation_secret, fold.secret)
    if not learnt.any():
        return np.zeros((len(fold.asked), fold.classes))
    trees_per_round = 1 if fold.classes == 2 else fold.classes
    model = HistGradientBoostingClassifier(
        learning_rate=0.25,
        max_iter=max(2, _MAX_TREES // trees_per_round),
        max_leaf_nodes=12,
        l2_regularization=1.0,
        max_bins=63,
        early_stopping=True,
        n_iter_no_change=4,
        tol=1e-3,
        random_state=fold.seed,
    )
    # Quantiles are coded here because the model's own weighted binning costs more than its trees.
    edges = np.quantile(x[fold.train], np.linspace(0, 1, 64)[1:-1], axis=0)
    x = np.stack([np.searchsorted(*pair) for pair in zip(edges.T, x.T, strict=True)], axis=1)
    with single_threaded():  # Trees this small only wait on threads.
        model.fit(
            x[fold.train],
            fold.secret,
            fold.weight,
            X_val=x[fold.validation[learnt]],
            y_val=fold.validation_secret[learnt],
            sample_weight_val=fold.validation_weight[learnt],
        )
        return _log_odds(model, x[fold.asked], fold.classes)


def neighbours(view: np.ndarray, fold: Fold) -> np.ndarray:
    """Weighted votes of the nearest rows with the same targets, averaged over three counts."""
    known = np.random.default_rng(fold.seed).permutation(len(fold.train))[:_MAX_REFERENCE_ROWS]
    x = np.hstack([view, fold.targets * 2 * np.sqrt(view.var(axis=0).sum())])
    index = NearestNeighbors(n_neighbors=min(_NEIGHBOURS[-1], len(known)), algorithm="brute")
    index.fit(x[fold.train[known]])
    nearest = known[index.kneighbors(x[fold.asked], return_distance=False)]
    weights = sum((np.arange(nearest.shape[1]) < count) / count for count in _NEIGHBOURS)
    votes = np.zeros((len(nearest), fold.classes))
    voter = np.arange(len(nearest))[:, None], fold.secret[nearest]
    np.add.at(votes, voter, fold.weight[nearest] * weights)
    return np.log(votes + 1 / fold.classes)


def look_up(value: np.ndarray, fold: Fold) -> np.ndarray:
    """Counts the classes of each distinct row and targets: the best attack on a finite code."""
    key = combine(value, fold.combination)
    counts = np.zeros((key.max() + 1, fold.classes))
    np.add.at(counts, (key[fold.train], fold.secret), fold.weight)
    held_out = counts[key[fold.validation]]
    weight = fold.validation_weight * len(held_out)
    np.add.at(counts, (key[fold.validation], fold.validation_secret), weight)
    return np.log(np.vstack([held_out, counts[key[fold.asked[len(held_out) :]]]]) + 1)


def _log_odds(
    model: LogisticRegression | HistGradientBoostingClassifier, x: np.ndarray, classes: int
) -> np.ndarray:
    """One column for every class, whichever classes the model has seen."""
    probabilities = np.zeros((len(x), classes))
    probabilities[:, model.classes_] = model.predict_proba(x)
    return np.log(probabilities + 1e-6)
