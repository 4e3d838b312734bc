"""Constants that are written as formulas keep every bit, and others stay in memory."""

import numpy as np
import pytest

from graphdsl.compiler.passes.patterns import formula_for
from graphdsl.ir.interpreter import compute
from graphdsl.ir.primitives import Map, each_element
from graphdsl.ir.tensor import Tensor


def below(diagonal):
    return np.tri(33, 40, diagonal, dtype=bool)


def spoiled(array):
    array = array.copy()
    array[(7,) * array.ndim] = 5
    return array


def rebuilt(array):
    tensor = Tensor("pattern", array.shape, array.dtype)
    formula = formula_for(array, each_element(tensor))
    return None if formula is None else compute(Map("map", (tensor,), (formula,)), {}, {})[0]


@pytest.mark.parametrize(
    "array",
    [
        np.arange(-3, 40, dtype=np.int32)[:, None],
        below(-32),
        below(38)[None],
        below(2).T,
        below(3) & ~below(-5),
        np.where(below(0), 0.0, -0.0),
        np.where(below(-4), np.nan, np.where(below(9), 2, -np.inf)).astype(np.float16),
        np.eye(40, dtype=np.uint8),
    ],
)
def test_ramps_and_bands_become_formulas(array):
    assert rebuilt(array).tobytes() == array.tobytes()


@pytest.mark.parametrize(
    "array",
    [
        spoiled(np.arange(40)),
        spoiled(below(0) * 1),
        below(0)[::-1],
        below(0) ^ np.eye(33, 40, -9, bool),
    ],
)
def test_near_misses_do_not(array):
    assert rebuilt(array) is None
