"""Splits a graph into the work done once when weights are bound, and the work of each run."""

from graphdsl.compiler.passes.simplify import remove_unused
from graphdsl.ir.primitives import Graph, Map, Primitive, TiledContract
from graphdsl.ir.scalar import Load
from graphdsl.ir.shapes import flatten, position
from graphdsl.ir.tensor import Tensor


def split_binding(graph: Graph) -> tuple[Graph, Graph]:
    """Return the binding graph, which depends on stored tensors alone, and the running graph.

    The weights of the first are the weights and then the constants of `graph`. The weights of the
    second are some of those, and the outputs of the first.
    """
    stored = (*graph.weights, *graph.constants)
    early = early_tensors(graph)
    filters = {
        x.tensor for p in graph.primitives if isinstance(p, TiledContract) for x in p.filters
    }
    binding, running = [], []
    for primitive in graph.primitives:
        if is_early := early.issuperset(primitive.outputs):
            binding.append(primitive)
        if not is_early or (_is_free_view(primitive) and primitive.output not in filters):
            running.append(primitive)

    run = remove_unused(Graph(graph.inputs, (), tuple(running), graph.outputs))
    computed = {output for primitive in run.primitives for output in primitive.outputs}
    read = [*(tensor for primitive in run.primitives for tensor in primitive.inputs), *run.outputs]
    weights = tuple(dict.fromkeys(x for x in read if x in early and x not in computed))
    unprepared = set(stored)
    prepared = tuple(tensor for tensor in weights if tensor not in unprepared)
    bind = remove_unused(Graph((), stored, tuple(binding), prepared))
    return bind, Graph(run.inputs, weights, run.primitives, run.outputs, carries=graph.carries)


def early_tensors(graph: Graph) -> set[Tensor]:
    """Return the tensors that are known once weights are bound."""
    early = {*graph.weights, *graph.constants}
    for primitive in graph.primitives:
        if early.issuperset(primitive.inputs) and not primitive.is_symbolic:
            early.update(primitive.outputs)
    return early


def varying_tensors(graph: Graph) -> set[Tensor]:
    """Return the tensors that depend on an input or a symbolic size, and so on each run.

    The rest depend only on weights and constants, and are computed when weights are bound.
    """
    varying = set(graph.inputs)
    for primitive in graph.primitives:
        if primitive.is_symbolic or not varying.isdisjoint(primitive.inputs):
            varying.update(primitive.outputs)
    return varying


def _is_free_view(primitive: Primitive) -> bool:
    """Whether this is a broadcast or a reshape, which is as fast to read through as a copy."""
    if not isinstance(primitive, Map) or not isinstance(load := primitive.value, Load):
        return primitive.is_broadcast
    offset = flatten(position(primitive.axes), primitive.output.shape)
    return primitive.is_broadcast or flatten(load.indices, load.tensor.shape) == offset
