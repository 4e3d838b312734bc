"""The reference back end, which interprets the primitives as declared, with no compiler pass."""

import math
from collections.abc import Sequence
from typing import Any

import numpy as np

from graphdsl.backends.host_storage import HostStorage
from graphdsl.backends.interface import Block, Call, KernelInfo, Program, Release
from graphdsl.compiler.target import Choices
from graphdsl.ir.carry import Carry
from graphdsl.ir.evaluation import Sizes, evaluate
from graphdsl.ir.interpreter import interpret
from graphdsl.ir.primitives import Graph, Precision
from graphdsl.ir.size_limits import expect_graph_in_limits
from graphdsl.ir.tensor import Array, Tensor
from graphdsl.limits import reporting_exhaustion


class ReferenceBackend:
    description = "NumPy, unfused"
    gpu_array_type = None
    clock = "the CPU's clock"

    def rates(self, precision: Precision) -> None:
        """Return None, since no roofline describes an interpreter."""

    def create_storage(self) -> HostStorage:
        return HostStorage()

    def compile(
        self, graph: Graph, precision: Precision, choices: Choices | None = None
    ) -> "ReferenceProgram":
        return ReferenceProgram(graph)

    def prepare(
        self, programs: Sequence[Program], weights: Sequence[Array], release: Release | None = None
    ) -> list[tuple[Array, ...]]:
        return [tuple(weights)] * len(programs)


class ReferenceProgram:
    """A graph to interpret. It keeps nothing between runs, so it is also its own `Runner`."""

    compiled = None

    def __init__(self, graph: Graph) -> None:
        self._graph = graph

    @property
    def kernels(self) -> tuple[KernelInfo, ...]:
        return tuple(
            KernelInfo(
                f"{type(x).__name__.lower()}_{number}", (x.operator,) * bool(x.operator), x.__str__
            )
            for number, x in enumerate(self._graph.primitives)
        )

    def create_runner(self) -> "ReferenceProgram":
        return self

    def probe(self, sizes: Sizes, weights: Sequence[Array], inputs: Sequence[Array]) -> None:
        """Return None, since there are no kernel launches to step through."""

    def reserve(self, largest: Sizes) -> None:
        """Do nothing, since NumPy allocates each result as it is computed."""

    def synchronize(self) -> None:
        """Do nothing, since a run has finished by the time it returns."""

    @reporting_exhaustion("run the model")
    def run(
        self,
        call: Call,
        weights: Sequence[Array],
        inputs: Sequence[Array],
        outputs: Sequence[Array],
        stream: None = None,
    ) -> Sequence[Array]:
        graph = self._graph
        expect_graph_in_limits(graph, call.sizes)  # NumPy has other errors for sizes past 64 bits.
        given, targets = list(inputs), list(outputs)
        blocks = call.state.blocks if call.state else ()
        for place, (state, update, carry) in enumerate(graph.states):
            given.append(_view(blocks[place], state, carry, call.sizes))
            targets.append(_view(blocks[place + len(graph.carries)], update, carry, call.sizes))
        sources = dict(zip(graph.inputs + graph.weights, [*given, *weights], strict=True))
        for target, result in zip(targets, interpret(graph, sources, call.sizes), strict=True):
            target[...] = result
        return outputs


def _view(block: Block, tensor: Tensor, carry: Carry, sizes: Sizes) -> Array:
    """Return a state or its update as an array over its block."""
    stored = [evaluate(size, sizes) for size in carry.stored_shape(tensor.shape)]
    array: Array = block.bytes.view(tensor.dtype)[: math.prod(stored)].reshape(stored)
    within: Any = (*(slice(evaluate(size, sizes)) for size in tensor.shape), ...)
    return np.asarray(array[within])
