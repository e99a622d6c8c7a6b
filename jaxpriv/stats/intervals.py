"""95% intervals for means over rows, when the rows of one person are not independent."""

import numpy as np
from scipy import special

_QUANTILE = 0.975


def effective_count(weight: np.ndarray) -> float:
    """How many equally weighted draws are as informative as these (Kish, 1965)."""
    return float(weight.sum() ** 2 / np.sum(weight**2))


def effective_rows(residual: np.ndarray, weight: np.ndarray, person: np.ndarray) -> float:
    """How many independent rows a weighted mean is worth, given how alike a person's rows are."""
    people = effective_count(np.bincount(person, weight))
    by_row = np.sum((weight * residual) ** 2)
    if by_row == 0:  # Nothing shows that a person's second row adds anything.
        return people
    by_person = np.sum(np.bincount(person, weight * residual) ** 2)
    return max(people, effective_count(weight) / max(1.0, by_person / by_row))


def wilson(share: float, draws: float, people: int) -> tuple[float, float]:
    """Wilson's (1927) interval, with Student's quantile because the variance comes from people."""
    pull = special.stdtrit(max(people - 1, 1), _QUANTILE) ** 2 / draws
    centre = (share + pull / 2) / (1 + pull)
    half = np.sqrt(max(pull * share * (1 - share), 0) + pull**2 / 4) / (1 + pull)
    return float(np.clip(centre - half, 0, share)), float(np.clip(centre + half, share, 1))


def mean_interval(values: np.ndarray, person: np.ndarray) -> tuple[float, float]:
    """Student's interval for the mean of `values`, with the variance taken over people."""
    people = len(np.unique(person))
    sums = np.bincount(person, values - values.mean()) / len(values)
    freedom = max(people - 1, 1)
    half = special.stdtrit(freedom, _QUANTILE) * np.sqrt(np.sum(sums**2) * people / freedom)
    return float(values.mean() - half), float(values.mean() + half)
