import json
import math

import numpy as np
import pytest

import graphdsl as dml
from tests.ops.checks import assert_same, declare, refused
from tests.support import assert_close, build, noise, run


def bump(x, y):
    gap = x - y
    return dml.where((gap > 0) & (y < 1), dml.exp(-gap * gap), gap // 1 + 2)


def test_a_formula_is_applied_to_broadcast_elements(device):
    def in_python(x, y):
        return math.exp(-((x - y) ** 2)) if x > y and y < 1 else (x - y) // 1 + 2

    x, y = noise(4, 1), noise(9)
    result = run(device, lambda x, y: dml.elementwise(bump, x, y), x, y)
    assert_close(result, np.vectorize(in_python)(x, y))


def test_a_formula_joins_the_kernel_before_it(compiling_device):
    def network(x, y):
        return dml.elementwise(bump, x @ noise(8, 16), y)

    assert len(build(compiling_device, network, [5, 8], [16]).kernels) == 1


def test_a_formula_is_recorded_as_plain_operators():
    builder = dml.GraphBuilder("reference")
    result = dml.elementwise(lambda x: dml.sin(x) * 2, builder.input("x", [3]), name="wave")
    assert builder.tensor("wave").name == result.name == "wave"
    assert [x.kind for x in builder.operators] == ["sin", "multiply", "identity"]
    json.dumps([x.attributes for x in builder.operators])


def test_numbers_and_arrays_are_operands_too():
    x = declare([2], dtype="float16")
    result = dml.elementwise(lambda x, y, z: x * dml.sqrt(y) + z, x, 4, np.ones((3, 1)))
    assert_same(result.eval([1, 2]), np.float16([[3, 5]] * 3))


def test_an_ignored_operand_still_shapes_the_result():
    x = declare([2, 3])
    assert_same(dml.elementwise(lambda _: 1.5, x).eval(noise(2, 3)), np.full((2, 3), 1.5, "f4"))


@pytest.mark.parametrize(
    ("fn", "phrase"),
    [
        (lambda x: x - dml.reduce_mean(x), "reduce_mean"),
        (lambda x: x + x.transpose(), "not element-wise"),
        (lambda x: x - x[:1], "not element-wise"),
        (lambda x: x if x > 0 else -x, "dml.where"),
        (lambda x: math.exp(x + 1), "dml.exp"),
        (lambda x, y: x + y, "1 expressions"),
        (lambda x: (x, -x), "one value"),
        ("x + 1", "takes a function"),
    ],
)
def test_what_is_no_formula_is_refused_and_leaves_nothing(fn, phrase):
    builder = dml.GraphBuilder("reference")
    with refused(dml.GraphDSLError, phrase):
        dml.elementwise(fn, builder.input("x", [3, 3]))
    assert not builder.operators
