import numpy as np

import graphdsl as dml
from tests.ops.checks import assert_same, declare, refused


def test_an_expression_has_no_truth_value():
    with refused(dml.ArgumentTypeError, "dml.where"):
        bool(declare([]) > 0)


def test_an_expression_cannot_be_unpacked():
    with refused(dml.ArgumentTypeError, "index it"):
        list(declare(["N"]))


def test_expressions_are_keys_by_identity():
    a, b = declare([2], [2])
    assert {a: "a", b: "b"}[b] == "b"
    assert a not in [None, "x0"]


def test_symbolic_sizes_simplify():
    x = declare(["N", 3, "H"])
    n, _, h = x.shape
    assert dml.join([x, x], 2).reshape(n, -1).shape == (n, 6 * h)
    assert repr(x[:, 0, 1:]) == "<Expression 'subscript_2' float32[N, max(H - 1, 0)]>"


def test_eval_needs_only_the_inputs_that_the_value_depends_on():
    a, b = declare([2], [2])
    assert_same((b * 2).eval([1, 2]), np.float32([2, 4]))
    assert_same((a - b).eval({"x1": [1, 2], "x0": [5, 5]}), np.float32([4, 3]))
    with refused(dml.ArgumentError, "no data for the inputs ['x0']"):
        (a - b).eval({"x1": [1, 2]})


def test_a_graph_of_constants_needs_no_input(device):
    builder = dml.GraphBuilder(device)
    value = builder.constant([1, 2], "int32") * builder.weight("w", np.int32(3))
    assert_same(value.eval(), np.int32([3, 6]))
