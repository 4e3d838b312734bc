"""What the operator tests share."""

import itertools
import re

import numpy as np
import pytest

import graphdsl as dml
from tests.support import run

FLOATS = ["float16", "float32", "float64"]
INTEGERS = [f"{sign}int{bits}" for sign in ("", "u") for bits in (8, 16, 32, 64)]


def declare(*shapes, dtype="float32"):
    """Inputs of these shapes on a new builder: one expression, or a list of several."""
    builder = dml.GraphBuilder("reference")
    inputs = [builder.input(f"x{i}", shape, dtype) for i, shape in enumerate(shapes)]
    return inputs[0] if len(inputs) == 1 else inputs


def every_pair(values, dtype):
    return np.array(list(itertools.product(values, repeat=2)), dtype).T


def run_stacked(device, network, *arrays):
    """The element-wise results of `network` as the rows of one array, to need only one kernel."""

    def stacked(*inputs):
        stack, *others = network(*inputs)
        rows = np.arange(1 + len(others)).reshape(-1, *[1] * stack.ndim)
        for row, result in enumerate(others, 1):
            stack = dml.where(rows == row, result, stack)
        return stack

    return run(device, stacked, *arrays)


def assert_same(result, expected):
    """Equal in shape, type and every value, with NaN equal to itself."""
    np.testing.assert_array_equal(result, expected, strict=True)


def refused(kind, *phrases):
    """Expect an error of this kind, whose message has these phrases in this order."""
    return pytest.raises(kind, match="(?s)" + ".*".join(map(re.escape, phrases)))
