"""Compiles and runs one operator of a network by itself, to time it or check it without fusion."""

import itertools
from collections.abc import Mapping
from typing import NamedTuple

import numpy as np

from graphdsl.backends.interface import Call
from graphdsl.graph.operator_graph import Network
from graphdsl.ir.evaluation import Sizes
from graphdsl.ir.primitives import Graph, Primitive
from graphdsl.ir.specialization import specialize
from graphdsl.ir.tensor import Array, Tensor
from graphdsl.runtime.device import backend_of
from graphdsl.runtime.engine import Engine


class OperatorWork(NamedTuple):
    """What a stage does of one operator. A strided source's view has no name."""

    name: str
    primitives: tuple[Primitive, ...]
    operands: tuple[Tensor, ...]
    results: tuple[Tensor, ...]


def work_by_operator(stage: Graph, network: Network) -> list[OperatorWork]:
    """Divide a stage's primitives among their operators, in order."""
    parts = []
    for name, found in itertools.groupby(stage.primitives, lambda x: x.operator):
        primitives = tuple(found)
        made = dict.fromkeys(x for each in primitives for x in each.outputs)
        read = dict.fromkeys(x for each in primitives for x in each.inputs if x not in made)
        parts.append(OperatorWork(name, primitives, tuple(read), tuple(made)))
    # An operator that finds a size is cut in two, and its first part gives no declared result.
    kept = {*stage.outputs, *(y for x in network.declarations for y in x.results.values())}
    kept.update(x for part in parts for x in part.operands)
    return [x._replace(results=tuple(y for y in x.results if y in kept)) for x in parts]


class SingleOperator:
    """One operator, compiled for `engine`'s device at fixed `sizes`, and run once into `results`.

    Its operands' values come from `arrays`. Those that are not in `varying` are bound as weights.
    """

    def __init__(
        self,
        engine: Engine,
        work: OperatorWork,
        arrays: Mapping[Tensor, Array],
        varying: set[Tensor],
        sizes: Sizes,
    ) -> None:
        _, primitives, operands, results = work
        inputs = tuple(x for x in operands if x in varying)
        weights = tuple(x for x in operands if x not in varying)
        graph = specialize(Graph(inputs, weights, primitives, results), sizes)
        backend = backend_of(engine.device)
        program = backend.compile(graph, engine.precision)
        values = [np.asarray(arrays[x], order="C") for x in weights]
        (self._weights,) = backend.prepare([program], values)
        self._inputs = [np.asarray(arrays[x], order="C") for x in inputs]
        self._call = Call({}, tuple((x.shape, x.dtype) for x in graph.outputs))  # type: ignore[misc]
        self._runner = program.create_runner()
        outputs = [np.empty(*output) for output in self._call.outputs]
        self.results = dict(zip(results, outputs, strict=True))
        self.bytes = sum(array.nbytes for array in (*(arrays[x] for x in operands), *outputs))
        self.run()
        self.probe = program.probe({}, self._weights, self._inputs)

    def run(self) -> None:
        self._runner.run(self._call, self._weights, self._inputs, list(self.results.values()))
