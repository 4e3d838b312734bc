"""The pass that moves the dequantisation of a weight into the products and gathers that read it.

Binding would otherwise store the floats. A back end may then pack the integers as they are
(`quantized_filters.py`), and a gather dequantises only the rows that it takes.
"""

from dataclasses import replace

from graphdsl.compiler.contraction.quantized_filters import is_dequantized
from graphdsl.compiler.passes.binding_time import early_tensors
from graphdsl.compiler.passes.simplify import remove_unused
from graphdsl.compiler.passes.unpacking import tables_of
from graphdsl.ir.index import Index
from graphdsl.ir.primitives import Concat, Contract, Graph, Map, Primitive
from graphdsl.ir.scalar import Load, Lookup, Scalar, at, guard, rewrite, walk
from graphdsl.ir.size_limits import is_large
from graphdsl.ir.tensor import Tensor, is_byte, is_narrow_float

_MOST_NODES = 64
"""A tensor whose formula is longer than this is stored, which keeps the pass linear."""


def inline_dequantization(graph: Graph) -> Graph:
    """Return the graph with each large dequantised filter or table written as its formula."""
    early = early_tensors(graph)
    if not any(is_byte(x.dtype) for x in early):
        return graph
    formulas: dict[Tensor, Map] = {}

    def inlined(load: Load) -> Scalar:
        formula = formulas.get(load.tensor)
        return at(formula.value, formula.axes, load.indices) if formula else load

    def dequantized(load: Load) -> Scalar:
        is_worth = is_large(*load.tensor.shape) and is_dequantized(value := inlined(load))
        return value if is_worth else load

    primitives: list[Primitive] = []
    for primitive in graph.primitives:
        if early.issuperset(primitive.outputs):
            if formula := _as_formula(primitive):
                formula = formula.with_loads(inlined)
                nodes = list(walk(formula.value))
                if len(nodes) <= _MOST_NODES and not any(isinstance(x, Lookup) for x in nodes):
                    formulas[formula.output] = formula
        elif isinstance(primitive, Contract):
            filter = rewrite(primitive.filter, dequantized)
            primitive = replace(primitive, values=(primitive.input, filter))
        elif isinstance(primitive, Map) and tables_of(primitive) & early:
            primitive = primitive.with_loads(dequantized)
        primitives.append(primitive)
    return remove_unused(replace(graph, primitives=tuple(primitives)))


def _as_formula(primitive: Primitive) -> Map | None:
    """Return a map whose value is just what a load of the primitive's output gives, or None."""
    if isinstance(primitive, Map):
        value, dtype = primitive.value, primitive.output.dtype
        is_moved = isinstance(value, Load) and value.tensor.dtype == dtype
        return primitive if is_moved or not is_narrow_float(dtype) else None
    if not isinstance(primitive, Concat) or len(primitive.parts) != 2:
        return None
    # This is how the halves of bytes are put side by side.
    (first, second), axis = primitive.parts, primitive.axis
    place: list[Index] = [x.index for x in primitive.axes]
    later = (*place[:axis], place[axis] - first.shape[axis], *place[axis + 1 :])
    value = guard([-1 - later[axis]], Load(first, tuple(place)), Load(second, later))
    return Map(primitive.operator, primitive.outputs, (value,))
