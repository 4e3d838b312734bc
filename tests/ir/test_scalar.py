import numpy as np

from tests.support import run


def test_a_double_is_rounded_to_half_only_once(device):
    tie = 1 + 2**-11
    x = np.array([tie + 2**-30, tie, tie - 2**-30, 1e300, -1e-300, np.nan, -np.inf, 65520 - 1e-8])
    expected = np.float16([1 + 2**-10, 1, 1, np.inf, 0, np.nan, -np.inf, 65504])
    np.testing.assert_array_equal(run(device, lambda x: x.astype("float16"), x), expected)
