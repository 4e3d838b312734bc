"""The compiler's part of zero skipping: finding sparse inputs, and checking the filter.

About half of a ReLU's results are 0, and a contraction need not multiply those. Skipping one
changes no sum, unless the weight that it meets is infinite or NaN.
"""

from collections.abc import Set
from dataclasses import replace

from graphdsl.ir.primitives import Concat, Contract, Graph, Map, Primitive, Reduce, each_element
from graphdsl.ir.reducers import Largest, Total
from graphdsl.ir.scalar import Call, Constant, Guard, Load, Scalar
from graphdsl.ir.shapes import axes_over, estimate, extents, position
from graphdsl.ir.tensor import FLOAT32, Tensor


def mark_sparse_inputs(graph: Graph) -> Graph:
    """Return the graph with `is_sparse` set on each contraction whose input is rectified."""
    rectified = set[Tensor]()
    primitives: list[Primitive] = []
    for primitive in graph.primitives:
        if isinstance(primitive, Contract) and _is_rectified(primitive.input, rectified):
            primitive = replace(primitive, is_sparse=True)
        elif _keeps_zeros(primitive) and all(_is_rectified(x, rectified) for x in primitive.values):
            rectified.add(primitive.output)
        primitives.append(primitive)
    return replace(graph, primitives=tuple(primitives))


def _keeps_zeros(primitive: Primitive) -> bool:
    """Whether many zeros survive a primitive. Few survive a pooling larger than 2x2."""
    if isinstance(primitive, Reduce) and isinstance(primitive.reducer, Largest):
        return estimate(*extents(primitive.over)) <= 4
    return isinstance(primitive, Map | Concat)


def _is_rectified(value: Scalar, rectified: Set[Tensor]) -> bool:
    """Whether `value` comes from `max(x, 0)` through steps that keep its zeros, as ReLU6's does."""
    match value:
        case Load():
            return value.tensor in rectified
        case Guard() | Call(function="minimum"):
            return _is_rectified(value.operands[0], rectified)
        case Call(function="maximum"):
            return any(isinstance(x, Constant) and x.value == 0 for x in value.operands)
        case Call(function="multiply" | "cast"):
            return any(_is_rectified(x, rectified) for x in value.operands)
    return False


def skippable_value(original: Contract, packed: Tensor) -> tuple[Reduce, Load]:
    """Return the reduction that finds which input a kernel may skip, and the load of its result.

    That is 0 if the `packed` filter is finite. Otherwise it is NaN, which no input equals.
    """
    over = axes_over(packed.shape, "r")
    weight, result = Load(packed, position(over)), Tensor(f"{packed.name}.skips", (), FLOAT32)
    check = Reduce(original.operator, (result,), (weight - weight,), over, Total(FLOAT32))
    return check, each_element(result)
