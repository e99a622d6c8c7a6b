import numpy as np
import pytest

from jaxpriv._stats.order import are_nominal


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize("width", [2, 200])
def test_only_numbers_whose_order_says_nothing_are_nominal(seed, width):
    rng = np.random.default_rng(seed)
    age, noise = rng.normal(40, 10, 4000).round().astype(int), rng.normal(size=(4000, width))

    def with_signal(signal):
        return are_nominal(age, noise + np.pad(signal[:, None], [(0, 0), (0, width - 1)]), rng)

    assert with_signal(2 * rng.normal(size=100)[age])
    for signal in (0 * age, age / 100, age * 10.0, np.sin(age / 5), 5.0 * (age > 45)):
        assert not with_signal(signal)
