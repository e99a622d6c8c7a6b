"""Forecasts against the certificates and intervals that they are of."""

import numpy as np
import pytest

from jaxpriv._stats.certificate import Sample, certify
from jaxpriv._stats.forecast import Tables, lowest_limit
from jaxpriv._stats.leak import Cells, estimate_leak
from tests.stats.test_certificate import coins

SHARES = np.array([0.4, 0.1, 0.2, 0.3])


@pytest.mark.parametrize("heads", [(0.1,) * 4, (0.5,) * 4, (0.3, 0.6, 0.5, 0.5)])
def test_a_forecast_is_near_the_certificate_and_errs_on_the_safe_side(heads):
    rng, errors = np.random.default_rng(0), []
    for _ in range(40):
        pilot, tested = (coins(people, heads, rng, SHARES) for people in (900, 2000))
        drawn = Tables.of(pilot, 2).forecast(2000 * SHARES.reshape(2, 2), True, rng)
        errors.append(np.quantile(drawn, 0.8) - certify(tested, pilot, SHARES).bound)
    assert 0 < np.mean(errors) < 0.03 and np.mean(np.array(errors) > 0) > 0.7


@pytest.mark.parametrize("counts", [[[300, 40], [200, 200]], [[300, 200, 3], [90, 80, 70]]])
def test_the_lowest_limit_is_what_a_constant_gets(counts):
    counts = np.array(counts)
    cell, classes = np.repeat(np.arange(counts.size), counts.ravel()), counts.shape[1]
    cells = Cells(cell % classes, cell // classes, np.arange(len(cell)), classes)
    high = estimate_leak(cells, np.zeros_like(cell)).high
    assert lowest_limit(counts, certified=False) == pytest.approx(high, abs=0.002)
    constant = Sample(cell, np.ones((len(cell), 1)), classes)
    assert -1e-6 < certify(constant, constant).bound - lowest_limit(counts, certified=True) < 0.01


def test_a_rare_combination_is_suspected_for_a_leak_and_not_for_luck():
    rng, shares = np.random.default_rng(0), (0.485, 0.485, 0.015, 0.015)

    def alarms(heads):
        tables = (Tables.of(coins(1500, heads, rng, shares), 2) for _ in range(40))
        return sum(each.exceed_somewhere(0.6) for each in tables)

    assert alarms((0.5,) * 4) <= 1 and alarms((0.02,) * 4) <= 1 and alarms((0, 0, 0, 1)) == 40
