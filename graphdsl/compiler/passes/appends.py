"""Finds the states that a run only appends to, so that their elements can stay where they are.

The update of such a state is a `Concat` whose first part is the state, or is such a `Concat` in
turn. Exporters and common subexpression elimination may put plain copies in between.
"""

from collections.abc import Mapping
from dataclasses import replace

from graphdsl.compiler.passes.simplify import remove_unused
from graphdsl.ir.primitives import Concat, Graph, Map, Primitive, each_element
from graphdsl.ir.tensor import Tensor

Producers = Mapping[Tensor, Primitive]


def producers_of(graph: Graph) -> Producers:
    return {output: primitive for primitive in graph.primitives for output in primitive.outputs}


def appending_joins(producers: Producers, state: Tensor, update: Tensor) -> list[Concat] | None:
    """Return the joins that make `update` from `state`, the last first, or None if others do.

    The list is empty if the update is the state itself.
    """
    joins: list[Concat] = []
    while (update := _original(producers, update)) is not state:
        join = producers.get(update)
        if not isinstance(join, Concat) or (joins and join.axis != joins[0].axis):
            return None
        joins.append(join)
        update = join.parts[0]
    return joins


def expose_appends(graph: Graph) -> Graph:
    """Return the graph with no copy between a state that stays in place and its update."""
    if not graph.carries:
        return graph
    producers, updates = producers_of(graph), []
    direct: dict[Primitive, Primitive] = {}
    for state, update, carry in graph.states:
        if carry.is_in_place:
            joins = appending_joins(producers, state, update)
            assert joins is not None, f"a pass has hidden that {state.name} is appended to"
            update, *firsts = *(join.output for join in joins), state
            for join, first in zip(joins, firsts, strict=True):
                direct[join] = replace(join, values=(each_element(first), *join.values[1:]))
        updates.append(update)
    primitives = tuple(direct.get(x, x) for x in graph.primitives)
    outputs = (*graph.outputs[: -len(updates)], *updates)
    return remove_unused(replace(graph, primitives=primitives, outputs=outputs))


def _original(producers: Producers, tensor: Tensor) -> Tensor:
    """Return the tensor that this one is a plain copy of, or else this one."""
    while isinstance(copy := producers.get(tensor), Map) and copy.is_view:
        source = copy.inputs[0]
        is_alike = (source.shape, source.dtype) == (tensor.shape, tensor.dtype)
        if not is_alike or copy.value is not each_element(source):
            break
        tensor = source
    return tensor
