import numpy as np

import graphdsl as dml
from tests.ops.checks import assert_same, refused


def test_fills_follow_symbolic_sizes(device):
    builder = dml.GraphBuilder(device)
    (size,) = builder.input("x", ["N"]).shape
    fills = [
        dml.fill_value_constant(builder, [size, 2], "int64", 2**62 + 1),
        dml.fill_value_sequence(builder, [2, size], dml.TensorDataType.FLOAT16, size, -0.5),
        dml.diagonal_matrix(builder, [2, size, 4], "bool", 1),
    ]
    constant, sequence, diagonal = builder.build(outputs=fills)(np.zeros(3, np.float32))
    assert_same(constant, np.full((3, 2), 2**62 + 1))
    assert_same(sequence, np.float16([[3, 2.5, 2], [1.5, 1, 0.5]]))
    assert_same(diagonal, np.stack([np.eye(3, 4, 1, bool)] * 2))


def test_a_value_that_the_type_cannot_hold_is_refused():
    builder = dml.GraphBuilder("reference")
    with refused(dml.ArgumentTypeError, "value", "uint8 cannot hold"):
        dml.fill_value_constant(builder, [2], "uint8", 256)
    with refused(dml.ArgumentTypeError, "value_delta", "int32 cannot hold"):
        dml.fill_value_sequence(builder, [2], "int32", 0, 0.5)
    with refused(dml.ArgumentTypeError, "must be a number"):
        dml.fill_value_constant(builder, [2], "float32", [1, 2])


def test_a_value_may_be_an_array_with_no_axes():
    fill = dml.fill_value_constant(dml.GraphBuilder("reference"), [2], "int8", np.array(3))
    assert_same(fill.eval(), np.int8([3, 3]))
