import pytest

from tests.numpy_api.cases import ANY_SIZE, KNOWN_SIZES
from tests.numpy_api.oracle import assert_follows_numpy


@pytest.mark.parametrize("line", ANY_SIZE)
def test_a_line_follows_numpy_at_known_and_symbolic_sizes(line):
    assert_follows_numpy(line)


@pytest.mark.parametrize("line", KNOWN_SIZES)
def test_a_line_that_needs_known_sizes_follows_numpy(line):
    assert_follows_numpy(line, symbolic=False)
