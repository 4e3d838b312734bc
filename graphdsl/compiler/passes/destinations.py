"""The pass that inserts a copy wherever a tensor would have to be in two places.

Three kinds of tensor have a fixed destination, which their producer writes directly: a graph's
output, a part of a `Concat`, and the initial value of an `Update`. A tensor can have only one, so
each further use gets a copy. Most copies are later fused into an epilogue.

These are the only cases in which tensors share memory, and only an update overwrites. So its
initial value must have no other reader that could run after it. A copy is not such a reader,
because it is scheduled as soon as its source is ready. An update in a loop needs a new
initial value at each step.

A state that is appended to is in its destination from the start, as the first part of its update.
"""

import math
from collections import Counter
from dataclasses import replace

from graphdsl.compiler.passes.appends import appending_joins, producers_of
from graphdsl.ir.index import Step
from graphdsl.ir.primitives import Concat, Graph, Map, Primitive, Update, each_element
from graphdsl.ir.scalar import loads, number, select
from graphdsl.ir.tensor import INT64, Tensor


def claim_destinations(graph: Graph, *, reads_outputs: bool) -> Graph:
    """Return the graph with the copies that it needs.

    A run's output has the caller's layout, which would slow any kernel that read it back, so it is
    a copy if it has readers. Binding `reads_outputs`: a packed filter is what others start from.
    The update of a state that stays in place is never a copy, as that would move the whole state.
    """
    producers = producers_of(graph)
    readers = Counter(tensor for primitive in graph.primitives for tensor in primitive.inputs)
    appends = {
        join.output
        for state, update, carry in graph.states
        if carry.is_in_place
        for join in appending_joins(producers, state, update) or ()
    }
    unclaimed = set(producers) - appends
    primitives: list[Primitive] = []

    def claim(tensor: Tensor, operator: str, most_readers: float) -> Tensor:
        if tensor in unclaimed and readers[tensor] <= most_readers:
            unclaimed.remove(tensor)
            return tensor
        copy = Tensor(tensor.name, tensor.shape, tensor.dtype)
        primitives.append(Map(operator, (copy,), (each_element(tensor),)))
        return copy

    def renewed(tensor: Tensor, operator: str, step: Step) -> Tensor:
        """Return a copy that each step makes. The choice changes nothing, but reads the step."""
        copy, value = Tensor(tensor.name, tensor.shape, tensor.dtype), each_element(tensor)
        primitives.append(Map(operator, (copy,), (select(number(step, INT64) < 0, value, value),)))
        return copy

    for primitive in graph.primitives:
        if isinstance(primitive, Concat):
            parts = list(primitive.parts[: primitive.output in appends])
            parts += [claim(x, primitive.operator, math.inf) for x in primitive.parts[len(parts) :]]
            primitive = replace(primitive, values=tuple(map(each_element, parts)))
        elif isinstance(primitive, Update) and primitive.initial:
            # It is about to be overwritten, so not even the update itself may read the old values.
            # A join is never overwritten, since its parts may have readers of their own.
            is_read = any(load.tensor is primitive.initial for load in loads(*primitive.values))
            is_shared = is_read or isinstance(producers.get(primitive.initial), Concat)
            step = graph.loop_steps.get(primitive.output)
            if step is not None and primitive.initial not in graph.loop_steps:
                initial = renewed(primitive.initial, primitive.operator, step)
            else:
                initial = claim(primitive.initial, primitive.operator, 0 if is_shared else 1)
            primitive = replace(primitive, initial=initial)
        primitives.append(primitive)
    stays = [False] * (len(graph.outputs) - len(graph.carries))
    stays += [carry.is_in_place for carry in graph.carries]
    outputs = [
        output if is_in_place else claim(output, "", math.inf if reads_outputs else 0)
        for output, is_in_place in zip(graph.outputs, stays, strict=True)
    ]
    return replace(graph, primitives=tuple(primitives), outputs=tuple(outputs))


def copies(graph: Graph) -> dict[Tensor, Tensor]:
    """Return a mapping from each copy that `claim_destinations` added to its original."""
    views = (x for x in graph.primitives if isinstance(x, Map) and x.is_view)
    pairs = ((view, view.inputs[0]) for view in views)
    return {
        view.output: source
        for view, source in pairs
        if (source.name, source.shape) == (view.output.name, view.output.shape)
        and view.value is each_element(source)
    }
