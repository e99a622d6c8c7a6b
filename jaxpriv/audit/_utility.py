"""What templates are worth: how much they keep of the features that they were made from."""

from collections.abc import Mapping

import numpy as np
import pandas as pd
from numpy.typing import ArrayLike
from scipy import stats
from sklearn.linear_model import RidgeCV
from sklearn.neighbors import NearestNeighbors
from sklearn.preprocessing import StandardScaler

from jaxpriv._stats.splits import sample_people, split_by_person
from jaxpriv.audit._results import Gain, Utility
from jaxpriv.audit._threads import single_threaded

NEIGHBOURS = 10
_MOST_ROWS, _MOST_SEARCHED = 5000, 2000
_MOST_COLUMNS, _MOST_CLASSES = 200, 20
_FEWEST_OF_A_SIDE = 10
_LEAST_GAIN = 0.02  # Of AUC. A share of less is luck.


@single_threaded()
def measure_utility(
    templates: np.ndarray,
    originals: np.ndarray | None,
    others: Mapping[str, ArrayLike],
    cell: np.ndarray,
    person: np.ndarray,
    rng: np.random.Generator,
) -> Utility | None:
    """``cell`` numbers the rows that are alike in every target and secret."""
    rows, recall = sample_people(person, _MOST_ROWS, rng), None
    if originals is not None and len(rows) > 2 * NEIGHBOURS:
        searched = sample_people(person, _MOST_SEARCHED, rng)
        recall = neighbour_recall(templates[searched], originals[searched])
    questions = {title: _questions(np.asarray(cells)[rows]) for title, cells in others.items()}
    questions = dict([each for each in questions.items() if each[1].size][:_MOST_COLUMNS])
    gains = {}
    if questions and len(np.unique(person[rows])) >= 5 * _FEWEST_OF_A_SIDE:
        answers, (cell, person) = (
            np.hstack(list(questions.values())),
            _renumbered(rows, cell, person),
        )
        splits = split_by_person(person, cell, rng)
        ours, theirs = (
            np.full(answers.shape[1], np.nan)
            if x is None
            else _gains(x[rows], answers, cell, splits)
            for x in (templates, originals)
        )
        ends = np.cumsum([each.shape[1] for each in questions.values()])[:-1]
        for title, own, whole in zip(
            questions, np.split(ours, ends), np.split(theirs, ends), strict=True
        ):
            if (known := np.isfinite(own)).any():
                of_originals = None if originals is None else float(whole[known].mean())
                gains[title] = Gain(float(own[known].mean()), of_originals)
    if recall is None and not gains:
        return None
    in_all = sum(each.of_originals or 0 for each in gains.values())
    is_clear = gains and in_all > _LEAST_GAIN * len(gains)
    return Utility(
        recall, sum(each.gain for each in gains.values()) / in_all if is_clear else None, gains
    )


def neighbour_recall(templates: np.ndarray, originals: np.ndarray) -> float:
    """The share of a row's nearest neighbours among the originals that its template finds too."""
    ours, theirs = (
        NearestNeighbors(n_neighbors=NEIGHBOURS, algorithm="brute").fit(x - x[0]).kneighbors()[1]
        for x in (templates, originals)
    )
    return float((ours[:, :, None] == theirs[:, None]).any(axis=2).mean())


def _renumbered(rows: np.ndarray, *numbers: np.ndarray) -> list[np.ndarray]:
    return [np.unique(each[rows], return_inverse=True)[1] for each in numbers]


def _questions(cells: np.ndarray) -> np.ndarray:
    """Answers of 0 or 1, and NaN for empty cells: to each class, or to a number's upper half."""
    values = pd.Series(cells).replace("", None)
    if values.nunique() > _MOST_CLASSES:
        numbers = pd.to_numeric(values.astype(str).str.replace(",", "."), errors="coerce")
        values = (numbers > numbers.median()).where(numbers.notna())
    codes, classes = pd.factorize(values)
    answers = np.where(codes[:, None] < 0, np.nan, codes[:, None] == np.arange(len(classes)))
    return answers[:, 1:] if len(classes) <= 2 else answers


def _gains(x: np.ndarray, answers: np.ndarray, cell: np.ndarray, splits: list) -> np.ndarray:
    """For each question, the AUC above a half of ridge probes, within the cells."""
    x = _within(StandardScaler().fit_transform(x.astype(np.float64)), cell)
    centred, scores = np.nan_to_num(_within(answers, cell)), np.zeros(answers.shape)
    for split in splits:
        known = np.concatenate([split.train, split.validation])
        ridge = RidgeCV(len(known) * np.logspace(-2.5, 0.5, 4)).fit(x[known], centred[known])
        scores[split.test] = ridge.predict(x[split.test]).reshape(len(split.test), -1)
    total, weight = np.zeros((2, answers.shape[1]))
    for number in np.flatnonzero(np.bincount(cell) >= 2 * _FEWEST_OF_A_SIDE):
        truth = answers[cell == number]
        found = np.where(np.isnan(truth), np.nan, scores[cell == number])
        ranks = stats.rankdata(found, axis=0, nan_policy="omit")
        yes, no = (truth == 1).sum(axis=0), (truth == 0).sum(axis=0)
        area = (np.nansum(ranks * truth, axis=0) - yes * (yes + 1) / 2) / np.maximum(yes * no, 1)
        rows = (yes + no) * (np.minimum(yes, no) >= _FEWEST_OF_A_SIDE)
        total, weight = total + rows * (area - 0.5), weight + rows
    return total / np.where(weight > 0, weight, np.nan)


def _within(values: np.ndarray, cell: np.ndarray) -> np.ndarray:
    return values - pd.DataFrame(values).groupby(cell).transform("mean").to_numpy()
