"""An empirical audit of PrivateSVC: a lower bound on ε from planted records.

python experiments/svm_audit.py [--fits N]

Each fit plants each of many records by a coin flip. The attacker knows them all, sees only the
fitted model, and says that a record was present if its margin passes a threshold. The threshold is
chosen on half of the fits and scored on the rest. The variants, with too little noise, must be
caught.

Each record has a column to itself, so nothing else hides it, and it pulls one way at every step.
The interval treats the records of one fit as independent trials, as their columns' noise is.
"""

import argparse
import contextlib
from collections.abc import Iterator
from unittest import mock

import numpy as np
from scipy import stats

from jaxpriv.svm import PrivateSVC
from jaxpriv.svm._mechanism import Mechanism

CONFIDENCE = 0.99


@contextlib.contextmanager
def weakened(factor: float) -> Iterator[None]:
    """Divides all noise by a factor, and leaves the claimed ε as it is."""
    draw = Mechanism._draw
    with mock.patch.object(
        Mechanism,
        "_draw",
        lambda self, shape, scale, count: draw(self, shape, round(scale / factor), count),
    ):
        yield


def margins(model: PrivateSVC, fits: int, count: int) -> tuple[np.ndarray, np.ndarray]:
    """Each planted record's margin in each fit, and whether it was there."""
    rng = np.random.default_rng(0)
    planted = np.eye(count)
    # Rows at the origin keep the mean and the intercept still, whichever records are planted.
    others, other_labels = np.zeros((2_000, count)), np.arange(2_000) % 2
    present = rng.random((fits, count)) < 0.5
    found = []
    for chosen in present:
        labels = np.concatenate([other_labels, np.ones(chosen.sum(), int)])
        model.fit(np.vstack([others, planted[chosen]]), labels)
        found.append(model.coef_[1] - model.coef_[0])
    return np.array(found), present


def bounds_on_epsilon(
    scores: np.ndarray, present: np.ndarray, thresholds: np.ndarray, delta: float, level: float
) -> np.ndarray:
    """Privacy means hits <= exp(ε) false alarms + δ. Both rates get Clopper-Pearson bounds."""
    inside, outside, tail = scores[present], scores[~present], (1 - level) / 2
    hits, alarms = ((side[:, None] > thresholds).sum(axis=0) for side in (inside, outside))
    least_hits = np.nan_to_num(stats.beta.ppf(tail, hits, len(inside) - hits + 1))
    most_alarms = np.nan_to_num(stats.beta.isf(tail, alarms + 1, len(outside) - alarms), nan=1)
    return np.log(np.maximum((least_hits - delta) / most_alarms, 1))


def audit(
    epsilon: float, delta: float, fits: int, factor: float = 1, seed: int | None = None
) -> float:
    """A lower bound on the true ε, at the stated confidence."""
    state = None if seed is None else np.random.RandomState(seed)
    model = PrivateSVC(epsilon, delta, classes=(0, 1), bounds=(-1, 1), random_state=state)
    with weakened(factor):
        scores, present = margins(model, fits, 64 if delta else 4)  # L1 clipping favours few.
    first, second = slice(fits // 2), slice(fits // 2, None)
    candidates = np.quantile(scores[first], 1 - np.geomspace(0.8, 1e-3, 60))
    tried = bounds_on_epsilon(scores[first], present[first], candidates, delta, 0.9999)
    best = candidates[[tried.argmax()]]
    return bounds_on_epsilon(scores[second], present[second], best, delta, CONFIDENCE).item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fits", type=int, default=400)
    fits = parser.parse_args().fits
    for epsilon, delta in (1.0, 1e-5), (3.0, 1e-5), (1.0, 0.0):
        for factor in 1, 2, 4, 10:
            found = audit(epsilon, delta, fits if delta else 4 * fits, factor)
            verdict = "caught" if found > epsilon else "within the claim"
            print(
                f"claimed ε = {epsilon:g}, δ = {delta:g}, noise / {factor}: "
                f"ε ≥ {found:.2f}, {verdict}",
                flush=True,
            )


if __name__ == "__main__":
    main()
