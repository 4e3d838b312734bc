"""Reductions whose threads take a few elements each."""

import numpy as np
import pytest

import graphdsl as dml
from tests.support import assert_close, build, deferred, noise


@pytest.mark.parametrize("width", deferred(pytest.mark.slow, [5, 100, 768], keep=[768]))
def test_a_short_row_is_normalised_in_one_run_whatever_its_mean(cuda_device, width):
    x = noise(4, width)
    x[1] += 100
    x[2, 0], x[3] = 1e4, x[3] * 1e17
    model = build(cuda_device, dml.layer_normalization, x)
    assert "accumulate(Index item, Index step, Run& run)" in model.kernels[0].source
    centered = x - x.mean(axis=1, keepdims=True, dtype=np.float64)
    expected = centered / np.sqrt(centered.var(axis=1, keepdims=True) + 1e-5)
    for pair in zip(model(x), expected, strict=True):
        assert_close(*pair)
