"""Which loop of a reduction is innermost, and so has the vectors or the neighbouring threads."""

import pytest

import graphdsl as dml
from graphdsl.ir.shapes import extents
from tests.support import TARGETS, planned_kernels


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize(
    ("shape", "result"), [([3, 50, 90], [3, 50, 60]), ([50, 90, 3], [50, 60, 3])]
)
def test_windows_that_start_where_a_table_says_are_visited_in_memory_order(target, shape, result):
    builder = dml.GraphBuilder("reference")
    x = builder.input("x", shape)
    builder.output("y", dml.resample(x, result, dml.InterpolationMode.CUBIC, antialiased=True))
    (kernel,) = planned_kernels(builder, TARGETS[target])
    assert list(extents(kernel.axes)) == result
    assert not kernel.along_reduction
