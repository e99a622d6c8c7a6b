"""Attacks the columns that name a feature file's rows, which travel with the features."""

from collections.abc import Mapping, Sequence

import numpy as np
import pandas as pd
from sklearn.feature_extraction.text import CountVectorizer
from sklearn.utils.sparsefuncs import mean_variance_axis

from jaxpriv.audit.attackers import all_attackers
from jaxpriv.audit.attribute import combine_labels, measure_leak
from jaxpriv.audit.inputs import Labels
from jaxpriv.audit.results import NameLeak
from jaxpriv.stats.leak import Cells, verdict
from jaxpriv.stats.splits import sample_people

_FRAGMENTS = 192
_MOST_ROWS = 20_000


def attack_names(
    names: Sequence[str],
    private: Mapping[str, Labels],
    targets: Mapping[str, Labels],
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
