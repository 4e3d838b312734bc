"""Checks tensors and primitives against the size limits in `graphdsl.limits`.

A symbolic size counts at its lower bound, so a check fails only if every run would break the limit.
"""

import math
from collections.abc import Iterable, Sequence

import graphdsl.limits as limits
from graphdsl.errors import ShapeError
from graphdsl.ir.evaluation import Sizes
from graphdsl.ir.index import Index, depth, high, length, low, substitute
from graphdsl.ir.primitives import Contraction, Graph, Primitive, Update
from graphdsl.ir.scalar import walk
from graphdsl.ir.shapes import describe, estimate, extents

_FEWEST_ELEMENTS = 1 << 14

_PYTHON_STEP = 1000
"""About how many elements NumPy computes while the interpreter goes once round a loop."""


def expect_formula_in_limits(size: Index) -> None:
    if length(size) > limits.FORMULA or depth(size) > limits.FORMULA_DEPTH:
        raise ShapeError(
            f"the formula for a symbolic size passes the limit of {limits.FORMULA:,} parts or "
            f"{limits.FORMULA_DEPTH} levels; give the inputs known sizes"
        )


def expect_shape_in_limits(shape: Sequence[Index]) -> None:
    if len(shape) > limits.RANK:
        raise ShapeError(f"a tensor has {len(shape):,} axes, but the limit is {limits.RANK}")
    for size in shape:
        expect_formula_in_limits(size)
    if _count(shape) > limits.ELEMENTS:
        raise ShapeError(
            f"a tensor {describe(shape)} passes the limit of {limits.ELEMENTS:,} elements"
        )


def expect_loops_in_limits(primitive: Primitive, sizes: Sizes | None = None) -> None:
    def known(shape: Sequence[Index]) -> Sequence[Index]:
        return [substitute(size, sizes) for size in shape] if sizes else shape

    for output in primitive.outputs:
        expect_shape_in_limits(known(output.shape))
    if isinstance(primitive, Contraction):
        expect_shape_in_limits(known(extents(primitive.positions)))
    if _count(loops := known(extents(primitive.loops()))) > limits.STEPS:
        raise ShapeError(f"loops over {describe(loops)} pass the limit of {limits.STEPS:,} steps")


def expect_indices_to_fit(primitive: Primitive) -> None:
    """Raise if an index could overflow 64 bits, as it may even when each argument fits."""
    for index in (index for node in walk(*primitive.values) for index in node.indices):
        if any(2**63 <= abs(end) < math.inf for end in (low(index), high(index))):
            raise ShapeError("a position passes 64 bits: a stride, dilation or offset is too large")


def expect_graph_in_limits(graph: Graph, sizes: Sizes) -> None:
    """Repeat the checks made at declaration, with the symbols' values for one run."""
    for primitive in graph.primitives if sizes else ():
        expect_loops_in_limits(primitive, sizes)


def interpreter_cost(primitive: Primitive) -> int:
    """Return roughly how long the interpreter takes on a primitive, in elements computed."""
    elements = _count(extents(primitive.loops()))
    if isinstance(primitive, Contraction):
        read = _count(extents((*primitive.outer, *primitive.positions, primitive.k)))
        return elements + read + _PYTHON_STEP * _count(extents(primitive.taps))
    if isinstance(primitive, Update):
        copied = _count(primitive.output.shape)
        return elements + copied + _PYTHON_STEP * _count(extents(primitive.over))
    return elements


def _count(sizes: Iterable[Index]) -> int:
    """Return the least product of `sizes`, with an empty axis as 1: the rest still make strides."""
    return math.prod(int(max(low(size), 1)) for size in sizes)


def is_large(*sizes: Index) -> bool:
    """Whether a weight of these sizes is large enough for its bytes to matter."""
    return estimate(*sizes) >= _FEWEST_ELEMENTS
