import numpy as np
import pytest

import graphdsl as dml
from tests.support import build, noise


def test_shape_of_gives_the_sizes_of_each_run(device):
    model = build(device, lambda x: dml.shape_of(x[:, 1:]), ["N", "M", 3])
    assert model(noise(2, 5, 3)).tolist() == [2, 4, 3]
    assert model(noise(0, 1, 3)).tolist() == [0, 0, 3]


def test_a_scalar_has_an_empty_shape(device):
    sizes = build(device, dml.shape_of, [])(noise())
    assert (sizes.shape, sizes.dtype) == ((0,), "int64")


@pytest.mark.parametrize(
    "make",
    [
        lambda builder, size: dml.fill_value_constant(builder, [size], "float32", 1),
        lambda builder, size: dml.fill_value_sequence(builder, [size], "float32"),
        lambda builder, size: dml.diagonal_matrix(builder, [size, size], "float32"),
        lambda builder, size: dml.one_hot(builder.constant([0]), [0, 1], size, 0),
        lambda builder, size: dml.broadcast_to(builder.constant(1.0), [size]),
        lambda builder, size: dml.tile(builder.constant([1.0]), [size]),
    ],
)
def test_a_size_that_turns_out_negative_is_refused(make):
    builder = dml.GraphBuilder("reference")
    (length,) = builder.input("x", ["N"]).shape
    total = dml.reduce_sum(make(builder, length - 3))
    with pytest.raises(dml.ShapeError, match=r"(?s)N - 3\] must not be negative.*N = 2"):
        total.eval(np.zeros(2, np.float32))
