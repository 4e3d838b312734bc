import itertools

import numpy as np
import pytest

import graphdsl as dml
from tests.onnx.support import assert_matches, parse
from tests.support import noise

NODES = [
    "a = Neg(x)",
    "b = Exp(a)",
    """c = If(yes) <
        then_branch = one () => (float[3] d) { d = Mul(b, x) },
        else_branch = other () => (float[3] e) { e = Abs(x) }>""",
    "y = Add(c, a)",
]


def test_nodes_may_be_listed_in_any_order():
    x = noise(3)
    for nodes in itertools.permutations(NODES):
        model = parse(f"g (float[3] x) => (float[3] y) {{ {' '.join(nodes)} }}", yes=True)
        result = dml.from_onnx(model, "reference").build()(x)
        np.testing.assert_allclose(result, np.exp(-x) * x - x, 1e-5)


def test_a_name_inside_a_branch_may_be_used_again_after_it():
    text = f"g (float[3] x) => (float[3] d) {{ {' '.join(NODES)} d = Neg(y) }}"
    assert_matches(parse(text, yes=True), "reference", {"x": noise(3)})


def test_a_cycle_is_refused():
    model = parse("g (float[3] x) => (float[3] y) { a = Add(x, y) y = Neg(a) }")
    with pytest.raises(dml.UnsupportedError, match=r"no input.* gives the value 'y'.*Add 'a'"):
        dml.from_onnx(model, "reference")
