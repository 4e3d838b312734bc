import numpy as np
import pytest

import graphdsl as dml
from graphdsl.backends.cpu.expansions import expand
from graphdsl.ir.functions import MATHS
from graphdsl.ir.interpreter import compute
from graphdsl.ir.primitives import Map, each_element
from graphdsl.ir.scalar import call
from graphdsl.ir.tensor import FLOAT32, Tensor
from tests.support import run


@pytest.mark.parametrize("name", ["erf", "exp", "expm1", "tanh"])
def test_polynomials_are_within_four_units_in_the_last_place(name):
    tiny = np.geomspace(1e-30, 1, 5000)
    x = np.concatenate([np.linspace(-110, 88.7, 200_001), tiny, -tiny]).astype(np.float32)
    source = Tensor("x", x.shape, FLOAT32)
    formula = expand(call(name, each_element(source)))
    (result,) = compute(Map("", (Tensor("y", x.shape, FLOAT32),), (formula,)), {source: x}, {})
    exact = MATHS[name](x.astype(np.float64))
    assert np.max(abs(result - exact) / np.spacing(abs(exact).astype(np.float32))) <= 4


def test_polynomials_carry_nan_and_infinity():
    x = np.float32([np.nan, np.inf, -np.inf, 1e30, -1e30])
    tanh, sigmoid = run("cpu", lambda x: (dml.activation_tanh(x), dml.activation_sigmoid(x)), x)
    np.testing.assert_array_equal(tanh, [np.nan, 1, -1, 1, -1])
    np.testing.assert_array_equal(sigmoid, [np.nan, 1, 0, 1, 0])


def test_every_half_widens_exactly():
    halves = np.arange(2**16, dtype=np.uint16).view(np.float16)
    with np.errstate(invalid="ignore"):
        np.testing.assert_array_equal(run("cpu", lambda x: x.astype("float32"), halves), halves)


def test_rounding_to_half_is_numpys_at_every_tie_and_beside_it():
    halves = np.arange(0x7C00, dtype=np.uint16).view(np.float16).astype(np.float32)
    ties = (halves + np.append(halves[1:], np.float32(65536))) / 2
    x = np.concatenate(
        [ties, np.nextafter(ties, 0), np.nextafter(ties, np.inf), [np.inf, np.nan, 1e9]]
    )
    x = np.concatenate([x, -x]).astype(np.float32)
    with np.errstate(over="ignore"):
        np.testing.assert_array_equal(
            run("cpu", lambda x: x.astype("float16"), x), x.astype(np.float16)
        )
