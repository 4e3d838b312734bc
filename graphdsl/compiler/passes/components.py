"""Splits a graph into parts that share no tensor, and joins their plans into one again.

The work on one layer's weights is such a part of the binding graph. It can be planned alone, so
the plan cache serves it to a layer of the same shape, or to the same layer in an edited network.
"""

from collections import defaultdict
from collections.abc import Sequence
from itertools import chain

from graphdsl.compiler.plan import Plan
from graphdsl.ir.primitives import Graph, Primitive
from graphdsl.ir.shapes import estimate
from graphdsl.ir.tensor import Tensor


def split_components(graph: Graph) -> list[Graph]:
    """Return the connected components of a graph with no inputs and no constants.

    The weights that nothing reads make one more part, which has no primitives. The largest come
    first, so that a weight is beside its packed copy while little else has been loaded.
    """
    parents: dict[Tensor, Tensor] = {}

    def root(tensor: Tensor) -> Tensor:
        while (parent := parents.setdefault(tensor, tensor)) is not tensor:
            parents[tensor], tensor = parents[parent], parent
        return tensor

    for primitive in graph.primitives:
        for tensor in (*primitive.inputs, *primitive.outputs):
            parents[root(tensor)] = root(primitive.outputs[0])

    primitives: dict[Tensor | None, list[Primitive]] = {None: []}
    weights, outputs = (defaultdict[Tensor | None, list[Tensor]](list) for _ in range(2))
    for primitive in graph.primitives:
        primitives.setdefault(root(primitive.outputs[0]), []).append(primitive)
    for groups, tensors in ((weights, graph.weights), (outputs, graph.outputs)):
        for tensor in tensors:
            groups[root(tensor) if tensor in parents else None].append(tensor)
    parts = (
        Graph((), tuple(weights[part]), tuple(members), tuple(outputs[part]))
        for part, members in primitives.items()
    )
    return sorted(parts, key=lambda part: -sum(estimate(*x.shape) for x in part.weights))


def join_plans(graph: Graph, parts: Sequence[Graph], plans: Sequence[Plan]) -> Plan:
    """Return a plan for `graph` that runs the plan of each of its `parts` in turn."""
    buffers: dict[Tensor, Tensor] = {}
    for part, plan in zip(parts, plans, strict=True):
        buffers.update(zip(part.weights + part.outputs, plan.weights + plan.outputs, strict=True))
    return Plan(
        inputs=(),
        weights=tuple(buffers[tensor] for tensor in graph.weights),
        outputs=tuple(buffers[tensor] for tensor in graph.outputs),
        kernels=tuple(chain(*(plan.kernels for plan in plans))),
        layouts=dict(chain(*(plan.layouts.items() for plan in plans))),
        missed_fusions=tuple(chain(*(plan.missed_fusions for plan in plans))),
        results=tuple(chain(*(plan.results for plan in plans))),
        fingerprints=tuple(chain(*(plan.fingerprints for plan in plans))),
    )
