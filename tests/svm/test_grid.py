import numpy as np
import pytest

from jaxpriv.svm import _mechanism as grid


def exact(array):
    assert (array == np.rint(array)).all()
    return array.astype(np.int64).astype(object)


@pytest.mark.parametrize("order", [1, 2])
@pytest.mark.parametrize("width", [1, 2, 50, 1000])
def test_no_row_is_rounded_past_its_limit(order, width):
    rng = np.random.default_rng(width)
    limits = rng.integers(0, 20_000, 200)
    values = rng.normal(size=(200, width)) * 10 ** rng.uniform(-1, 4.5, (200, 1))
    clipped = grid.clip_rows(values, limits, order)
    assert ((np.abs(exact(clipped)) ** order).sum(axis=1) <= limits**order).all()
    inside = np.linalg.norm(np.rint(values), order, axis=1) <= limits - 1
    np.testing.assert_array_equal(clipped[inside], np.rint(values[inside]))


def test_directions_keep_the_direction_at_any_size():
    rows = np.array([[3, -4], [3e-20, -4e-20], [3e20, -4e20], [0, 0]], np.float32)
    assert grid.directions(rows).tolist() == [[1228, -1638]] * 3 + [[0, 0]]


def test_float32_products_are_exact_even_for_parallel_vectors():
    values = np.random.default_rng(0).uniform(0.5, 1, (30, 700))
    rows, (columns, unit) = grid.directions(values), grid.round_columns(values.T)
    product = rows.astype(np.float32) @ columns
    assert product.max() > 0.98 * 2**24
    np.testing.assert_array_equal(exact(product), exact(rows) @ exact(columns))
    np.testing.assert_allclose(columns * unit, values.T, atol=2 * unit)
