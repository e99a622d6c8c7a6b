"""Fits an `Eraser`, picks its strength on the validation people, and probes what it leaves."""

import dataclasses
import functools
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
from sklearn.decomposition import PCA

from jaxpriv._labelled import TEST, TRAIN, VALIDATION, FeatureSet, LabelledSet, Secret
from jaxpriv._models.apply import finite_templates, map_rows
from jaxpriv._stats.leak import Cells, Estimate
from jaxpriv._stats.limits import Limits
from jaxpriv._stats.order import are_nominal
from jaxpriv._stats.splits import combine, first_rows
from jaxpriv._training import flow
from jaxpriv._training.stages import Stage
from jaxpriv.audit._attackers import all_attackers
from jaxpriv.audit._attribute import measure_leak
from jaxpriv.audit._threads import single_threaded
from jaxpriv.config import Schedule
from jaxpriv.errors import JaxprivError
from jaxpriv.release._selection import Scorer, choose_labels
from jaxpriv.release.coder import Coder
from jaxpriv.release.eraser import Basis, Eraser, Strength, posterior
from jaxpriv.release.reader import Reader
from jaxpriv.release.standalone import KEY_BYTES, keyed_draws

NOISES = (flow.LEAST_NOISE, 0.35, 0.5, 0.6, 0.75, 1.0, 1.4, 2.0, 3.0, 6.0)
# A few validation people miss what an attacker with more would find, so the default starts here.
_LEAST_DEFAULT_NOISE = 0.5
_AIM = 0.03  # Above chance, where the user sets no limit.
_MOST_CONTEXT = 64
_MOST_ROWS_OF_BASIS, _MOST_ATTACKED_ROWS = 50_000, 6000
_FARTHEST = 1e6  # Standard deviations.
_ROWS_OF_ONE_PERSON, _FEWEST_PEOPLE, _COPIES = 5, 50, 16


def reader_noise(rows: int, columns: int) -> float:
    """The noise on standardised features that keeps a classifier from learning its rows by heart.

    The flow learns on those rows, so their posteriors must be like new people's.
    """
    return min(1.5, math.sqrt(20 * columns / rows))


def prepare_flow(
    dataset: FeatureSet, reader: Reader, size: int, schedule: Schedule, seed: int
) -> tuple[Basis, Stage]:
    """The linear part, and the stage that learns the rest."""
    labelled, training = dataset.labelled, dataset.labelled.rows(TRAIN)
    if len(faulty := np.flatnonzero(~(np.abs(dataset.features).max(axis=1) < _FARTHEST))):
        raise JaxprivError(f"Row {faulty[0]} is too far from the training rows.")
    _refuse_class_numbers(dataset, seed)
    some = dataset.features[labelled.enough_rows(TRAIN, seed, _MOST_ROWS_OF_BASIS)]
    trends = _trends(labelled, np.hstack(reader.read(some)))
    believe = functools.partial(posterior, reader, len(labelled.targets), trends)
    basis = _fit_basis(some, map_rows(believe, some), trends, size, seed)

    def split(rows: np.ndarray) -> np.ndarray:
        return np.hstack(
            basis.split(features := dataset.features[rows], np.asarray(believe(features)))
        )

    rest, context = np.split(map_rows(split, training, 1024), [len(basis.variances)], axis=1)
    return basis, flow.flow_stage(rest, context, basis.variances, schedule, seed)


def _refuse_class_numbers(dataset: FeatureSet, seed: int) -> None:
    """Hiding the ranges of class numbers would leave the classes within each range to be read."""
    rows = dataset.labelled.enough_rows(TRAIN, seed)
    rows = rows[first_rows(dataset.labelled.people(rows))]
    for name, column in dataset.labelled.private.items():
        if not column.is_continuous or column.numbers is None:
            continue
        if are_nominal(column.numbers[rows], dataset.features[rows], np.random.default_rng(seed)):
            raise JaxprivError(
                f"{name!r} was read as a quantity, but neighbouring numbers have unlike features, "
                "so they seem to name classes. Write them as words, and merge the rare ones."
            )


def _trends(labelled: LabelledSet, logits: np.ndarray) -> np.ndarray:
    """The slope of the logits over a number's bins, which goes on where probabilities level off."""
    columns, start = [*labelled.targets.values(), *labelled.private.values()], 0
    trends = np.zeros((logits.shape[1], len(columns)), np.float32)
    for place, column in enumerate(columns):
        count = len(column.classes)
        if column.numbers is not None and place >= len(labelled.targets):
            trends[start : start + count, place] = np.arange(count) - (count - 1) / 2
        start += count
    return trends / (3 * (logits @ trends).std(axis=0) + 1e-6)


def _fit_basis(
    features: np.ndarray, posteriors: np.ndarray, trends: np.ndarray, size: int, seed: int
) -> Basis:
    centre = posteriors.mean(axis=0)
    centred = (posteriors - centre).astype(np.float64)
    spread, axes = np.linalg.eigh(centred.T @ centred / len(centred))
    spread, axes = spread[::-1].clip(0), axes[:, ::-1]
    floor = 1e-3 * spread[0] + 1e-9  # What hardly varies is not blown up.
    whitening = axes / np.sqrt(spread + floor)
    means = whitening @ ((centred @ whitening).T.astype(np.float32) @ features) / len(features)
    rest = features - centred.astype(np.float32) @ means.astype(np.float32)
    pca = PCA(min(size, *rest.shape), random_state=seed).fit(rest)
    deviations = np.sqrt(pca.explained_variance_.clip(0))
    unit = deviations.mean() + 1e-6
    components = pca.components_.T / unit
    count = int(np.clip(np.sum(spread > floor), 1, _MOST_CONTEXT))
    variances = np.maximum(deviations / unit, 1e-3) ** 2
    arrays = trends, centre, whitening[:, :count], means @ components, components, variances
    return Basis(*(np.ascontiguousarray(each, np.float32) for each in arrays))


def at_strength(eraser: Eraser, dataset: FeatureSet, noise: float, seed: int) -> Eraser:
    """With this much noise, and the means evened out on the training rows."""
    size, rng = eraser.vector_size, np.random.default_rng([seed, 7])
    eraser = dataclasses.replace(eraser, strength=Strength(np.float32(noise), None))
    rows = dataset.labelled.enough_rows(TRAIN, seed)

    def both_ways(rows: np.ndarray) -> np.ndarray:
        """Opposite noises, whose luck cancels."""
        draws = rng.random((len(rows), size + 1), np.float32)
        ends = (eraser.flow_ends(dataset.features[rows], d) for d in (draws, 1 - draws.clip(1e-7)))
        return np.stack([np.hstack(each) for each in ends], axis=1)

    ends, context = np.split(np.concatenate(map_rows(both_ways, rows, 512)), [size], axis=1)
    gram = context.T @ context + 1e-2 * len(context) * np.eye(context.shape[1])
    shifts = np.linalg.solve(gram, context.T @ ends)
    strength = Strength(np.float32(noise), shifts.astype(np.float32))
    return dataclasses.replace(eraser, strength=strength)


class Tuned(NamedTuple):
    """``tried`` has each noise that the validation people met, with its greatest excess leak."""

    eraser: Eraser
    tried: list[dict[str, float]]


def tune(
    dataset: FeatureSet, reader: Reader, basis: Basis, params: Any, limits: Limits, seed: int
) -> Tuned:
    """Balances the labels, and takes the least noise that is expected to pass, or else the most."""
    labelled, coder = dataset.labelled, None
    if labelled.targets:
        with single_threaded():
            scorer = Scorer(dataset, reader, limits, seed, certified=False)
            coder = Coder(reader, choose_labels(scorer)[0].code)
    eraser = Eraser(reader, basis, params, Strength(None, None), coder, len(labelled.targets))
    rows = labelled.enough_rows(VALIDATION, seed, _MOST_ATTACKED_ROWS)
    features, rng = dataset.features[rows], np.random.default_rng([seed, 8])
    # Under a key of its own, so that equal rows share their noise here too.
    draws = keyed_draws(rng.bytes(KEY_BYTES), features, shape=eraser.draw_shape)
    width = math.sqrt(labelled.count_people(rows) / labelled.count_people(labelled.rows(TEST)))

    def is_safe(secret: Secret, found: Estimate) -> bool:
        is_given = secret.name in limits.given or (
            secret.name not in limits.columns and limits.given
        )
        leak = max(found.leak, secret.chance)
        # The test people's interval, and room for the luck of these people and of those.
        likely_end = leak + (found.high - leak) * (width + math.hypot(1, width) / 2)
        return min(likely_end, 1) <= secret.limit(limits) and bool(
            is_given or leak <= secret.chance + _AIM
        )

    tried = []
    for noise in (each for each in NOISES if limits.given or each >= _LEAST_DEFAULT_NOISE):
        eraser = at_strength(eraser, dataset, noise, seed)
        templates = finite_templates(eraser.templates, features, draws)
        leaks = [(s, attack(templates, labelled.cells(s, rows), seed)) for s in labelled.secrets]
        tried.append({"noise": noise, "excess": max(found.leak - s.chance for s, found in leaks)})
        # More noise cannot help once the vector gives nothing away.
        if all(is_safe(*each) for each in leaks) or (noise >= 1 and tried[-1]["excess"] <= 0):
            break
    return Tuned(eraser, tried)


def attack(templates: np.ndarray, cells: Cells, seed: int) -> Estimate:
    return measure_leak(templates, cells, np.random.default_rng([seed, 9]), all_attackers)


def probe(eraser: Eraser, dataset: FeatureSet, templates: np.ndarray, seed: int) -> dict[str, Any]:
    """How each secret's leak moves, from the test rows' ``templates``, where no bound holds it."""
    labelled, rng = dataset.labelled, np.random.default_rng([seed, 10])
    test = labelled.rows(TEST)
    rows = labelled.enough_rows(TEST, seed, _MOST_ATTACKED_ROWS)
    templates, person = templates[np.searchsorted(test, rows)], labelled.people(rows)
    features = dataset.features[rows]

    def copy() -> np.ndarray:
        draws = rng.random((len(rows), *eraser.draw_shape), np.float32)
        return finite_templates(eraser.templates, features, draws)

    averaged = np.mean([copy() for _ in range(_COPIES)], axis=0)
    luck, found = rng.random(person.max() + 1)[person], {}
    for secret in labelled.secrets[: len(labelled.private)]:

        def leak(values: np.ndarray, places: np.ndarray, secret: Secret = secret) -> dict[str, Any]:
            leak, low, high = attack(values, labelled.cells(secret, rows[places]), seed)
            return {"rows": len(places), "leak": leak, "interval": [low, high]}

        parts = (np.flatnonzero(luck < share) for share in (0.25, 0.5))
        found[secret.name] = {
            "with_fewer_rows": [leak(templates[p], p) for p in parts if len(p) >= _FEWEST_PEOPLE],
            "from_several_rows": _of_sets(templates, labelled.cells(secret, rows), leak),
            "with_noise_averaged": leak(averaged, np.arange(len(rows))),
        }
    return found


def _of_sets(templates: np.ndarray, cells: Cells, leak: Callable) -> dict[str, Any] | None:
    """From the mean and the spread of up to five templates of a person, with the same labels."""
    group = combine(cells.person, cells.cell)
    order = np.argsort(group, kind="stable")
    sets = np.split(order, first_rows(group[order])[1:])
    sets = [each[:_ROWS_OF_ONE_PERSON] for each in sets if len(each) > 1]
    if len(sets) < _FEWEST_PEOPLE:
        return None
    described = [
        np.hstack([templates[each].mean(axis=0), templates[each].std(axis=0).mean()])
        for each in sets
    ]
    found = leak(np.array(described), np.array([each[0] for each in sets]))
    return found | {"mean_rows": float(np.mean(list(map(len, sets))))}
