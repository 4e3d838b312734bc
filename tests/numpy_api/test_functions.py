import numpy as np
import pytest

from tests.numpy_api.cases import ANY_SIZE, KNOWN_SIZES
from tests.numpy_api.oracle import assert_follows_numpy
from tests.support import build, noise


@pytest.mark.parametrize("line", ANY_SIZE)
def test_a_line_follows_numpy_at_known_and_symbolic_sizes(line):
    assert_follows_numpy(line)


@pytest.mark.parametrize("line", KNOWN_SIZES)
def test_a_line_that_needs_known_sizes_follows_numpy(line):
    assert_follows_numpy(line, symbolic=False)


@pytest.mark.parametrize("size", [256, pytest.param("N", marks=pytest.mark.slow)])
def test_a_long_table_is_searched_as_numpy_searches_it(size):
    def network(table, x):
        numbers = table[:-1]
        found = [np.searchsorted(table, x, side) for side in ("left", "right")]
        return *found, np.digitize(x, numbers[::-1]), np.isin(x, table[::-1])

    x = np.float32([*np.arange(-40, 40) / 8, np.nan, np.inf, -np.inf])
    model = build("cpu", network, [size], x)
    for length in [256] if size == 256 else [1, 3, 15, 16, 17, 255, 256, 1000, 4096]:
        table = np.float32([*np.sort(np.round(noise(length - 1) * 4) / 4), np.nan])
        for result, expected in zip(model(table, x), network(table, x), strict=True):
            np.testing.assert_array_equal(result, expected)


def test_a_table_may_be_empty_in_a_run():
    def network(table, x):
        return np.searchsorted(table, x), np.digitize(x, table), np.isin(x, table)

    x = np.float32([-1, 0, 1, np.nan])
    model = build("reference", network, ["N"], x)
    for table in (x[:0], x[1:2]):
        for result, expected in zip(model(table, x), network(table, x), strict=True):
            np.testing.assert_array_equal(result, expected, strict=True)
