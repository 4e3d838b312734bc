"""The pass that gives each output, and each part of a join, a tensor of its own.

Whatever computes such a tensor writes it straight into the caller's array or the join's buffer. A
tensor can be in only one place, so a copy is added for the rest. Most copies then join an epilogue.
"""

from collections import Counter
from dataclasses import replace

from graphdsl.ir.primitives import Concat, Graph, Map, Primitive, each_element
from graphdsl.ir.tensor import Tensor


def claim_destinations(graph: Graph) -> Graph:
    producers = {
        output: primitive for primitive in graph.primitives for output in primitive.outputs
    }
    readers = Counter(tensor for primitive in graph.primitives for tensor in primitive.inputs)
    unclaimed = set(producers)
    primitives: list[Primitive] = []

    def claim(tensor: Tensor, operator: str, *, shareable: bool) -> Tensor:
        if tensor in unclaimed and (shareable or not readers[tensor]):
            unclaimed.remove(tensor)
            return tensor
        copy = Tensor(tensor.name, tensor.shape, tensor.dtype)
        primitives.append(Map(operator, (copy,), (each_element(tensor),)))
        return copy

    for primitive in graph.primitives:
        if isinstance(primitive, Concat):
            parts = [claim(part, primitive.operator, shareable=True) for part in primitive.parts]
            primitive = replace(primitive, values=tuple(map(each_element, parts)))
        primitives.append(primitive)
    # An output has the caller's layout, which would slow any kernel that read it back.
    outputs = [claim(output, "", shareable=False) for output in graph.outputs]
    return replace(graph, primitives=tuple(primitives), outputs=tuple(outputs))
