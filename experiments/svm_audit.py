"""An empirical audit of PrivateSVC: a lower bound on ε from planted records.

python experiments/svm_audit.py [--fits N]

Each fit plants records by coin flips. The attacker knows them all, sees only the fitted model, and
says that a record was absent if its coefficient is below a threshold. That is chosen on a
third of the fits and scored on the rest. The variants, with too little noise, must be caught.

With δ > 0 each of many records has a column to itself, where it pulls one way at every step. The
interval treats the records of one fit as independent trials, as their columns' noise is. The claim
that is tested is the one that `Budget` relies on, that the fit is a Gaussian mechanism, so the
bound is on its μ and is stated as that mechanism's ε. With δ = 0 the bound is on ε itself, and
there is one record in one column, which L1 clipping favours.
"""

import argparse
import contextlib
from collections.abc import Iterator
from unittest import mock

import numpy as np
from scipy import stats

from jaxpriv.svm import PrivateSVC
from jaxpriv.svm._mechanism import Mechanism, gaussian_epsilon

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
    """Each planted record's coefficient in each fit, and whether it was there."""
    planted = np.eye(count)
    others, other_labels = np.zeros((2, count)), np.arange(2)
    present = np.random.default_rng(0).random((fits, count)) < 0.5
    found = []
    for chosen in present:
        labels = np.concatenate([other_labels, np.ones(chosen.sum(), int)])
        model.fit(np.vstack([others, planted[chosen]]), labels)
        found.append(model.coef_[1] - model.coef_[0])
    return np.array(found), present


def bounds_on_epsilon(
    scores: np.ndarray, present: np.ndarray, thresholds: np.ndarray, delta: float
) -> np.ndarray:
    """From Clopper-Pearson bounds on the rates of hits and of false alarms."""
    inside, outside, tail = scores[present], scores[~present], (1 - CONFIDENCE) / 2
    hits, alarms = ((side[:, None] > thresholds).sum(axis=0) for side in (inside, outside))
    least_hits = np.nan_to_num(stats.beta.ppf(tail, hits, len(inside) - hits + 1))
    most_alarms = np.nan_to_num(stats.beta.isf(tail, alarms + 1, len(outside) - alarms), nan=1)
    if not delta:
        return np.log(np.maximum(least_hits / most_alarms, 1))
    mus = stats.norm.ppf(least_hits) - stats.norm.ppf(most_alarms)
    return np.array([gaussian_epsilon(mu, delta) if mu > 0 else 0 for mu in mus])


def audit(
    epsilon: float, delta: float, fits: int, factor: float = 1, seed: int | None = None
) -> float:
    """A lower bound on the true ε, at the stated confidence."""
    state = None if seed is None else np.random.RandomState(seed)
    model = PrivateSVC(epsilon, delta, classes=(0, 1), bounds=(-1, 1), random_state=state)
    model.set_params(n_samples=10**6)  # Keeps the mean and the intercept still.
    with weakened(factor):
        scores, present = margins(model, fits, 64 if delta else 1)
    # A record pulls hardest on a coefficient that is low, so absence is the easier to prove.
    scores, present = -scores, ~present
    first, second = slice(fits // 3), slice(fits // 3, None)
    candidates = np.quantile(scores[first], 1 - np.geomspace(0.8, 1e-3, 60))
    tried = bounds_on_epsilon(scores[first], present[first], candidates, delta)
    best = candidates[[tried.argmax()]]
    return bounds_on_epsilon(scores[second], present[second], best, delta).item()


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--fits", type=int, default=400, help="20 times as many for pure ε.")
    fits = parser.parse_args().fits
    for epsilon, delta in (1.0, 1e-5), (3.0, 1e-5), (1.0, 0.0):
        for factor in 1, 2:
            found = audit(epsilon, delta, fits if delta else 20 * fits, factor)
            verdict = "caught" if found > epsilon else "within the claim"
            print(
                f"claimed ε = {epsilon:g}, δ = {delta:g}, noise / {factor}: "
                f"ε ≥ {found:.2f}, {verdict}",
                flush=True,
            )


if __name__ == "__main__":
    main()
