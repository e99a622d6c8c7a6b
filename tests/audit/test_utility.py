import numpy as np
import pytest

from jaxpriv._labelled import Column
from jaxpriv.audit import audit
from jaxpriv.audit._utility import measure_utility, neighbour_recall

RNG = np.random.default_rng(0)
X = RNG.normal(size=(1500, 4))
EVERYONE = np.arange(len(X))


def test_neighbour_recall_by_its_definition():
    x, blurred = X[:200], X[:200] + RNG.normal(0, 0.3, (200, 4))
    ours, theirs = (np.linalg.norm(v[:, None] - v, axis=2).argsort()[:, 1:11] for v in (blurred, x))
    shared = np.mean([len(set(a) & set(b)) for a, b in zip(ours, theirs, strict=True)])
    assert neighbour_recall(blurred, x) == pytest.approx(shared / 10)


def test_the_gain_counts_only_what_the_cells_do_not_tell():
    cell = (X[:, 3] > 0).astype(int)
    others = {
        "kept": np.where(X[:, 0] > 0, "yes", "no"),
        "lost": X[:, 1].astype(str),
        "told": np.where(RNG.random(len(X)) < 0.1 + 0.8 * cell, "a", "b"),
        "names": [f"p{row}" for row in EVERYONE],
    }
    found = measure_utility(X[:, [0, 3]], X, others, cell, EVERYONE, RNG)
    gains = {name: (each.gain, each.of_originals) for name, each in found.columns.items()}
    assert list(gains) == ["kept", "lost", "told"]
    np.testing.assert_allclose(list(gains.values()), [(0.5, 0.5), (0, 0.5), (0, 0)], atol=0.07)
    assert found.kept == pytest.approx(0.5, abs=0.07)


@pytest.mark.slow
def test_a_continuous_secret_is_measured_by_its_ranges():
    found = audit(X, {"height": X[:, 0]}).private["height"]
    assert found.chance == 1 / 6 and found.leak > 0.9 and found.worst_threshold.leak > 0.95


@pytest.mark.parametrize("zeros", [0.8, 0.9])
def test_a_quantity_that_is_mostly_zero_has_a_range_for_that(zeros):
    gain = np.maximum(X[:, 0] - np.quantile(X[:, 0], zeros), 0)
    np.testing.assert_array_equal(Column.continuous("gain", gain).codes == 0, gain == 0)
