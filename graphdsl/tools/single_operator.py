"""Compiles and runs one operator of a network by itself, to time it or check it without fusion."""

from collections.abc import Mapping

import numpy as np

from graphdsl.backends.interface import Call
from graphdsl.graph.records import Declaration
from graphdsl.ir.evaluation import Sizes
from graphdsl.ir.primitives import Graph
from graphdsl.ir.specialization import specialize
from graphdsl.ir.tensor import Array, Tensor
from graphdsl.runtime.device import backend_of
from graphdsl.runtime.engine import Engine


class SingleOperator:
    """One operator, compiled for `engine`'s device at fixed `sizes`, and run once into `results`.

    Its operands' values come from `arrays`. Those that are not in `varying` are bound as weights.
    """

    def __init__(
        self,
        engine: Engine,
        declaration: Declaration,
        arrays: Mapping[Tensor, Array],
        varying: set[Tensor],
        sizes: Sizes,
    ) -> None:
        results = tuple(declaration.results.values())
        produced = {x for primitive in declaration.primitives for x in primitive.outputs}
        read = [x for primitive in declaration.primitives for x in primitive.inputs]
        operands = [x for x in dict.fromkeys([*read, *results]) if x not in produced]
        inputs = tuple(x for x in operands if x in varying)
        weights = tuple(x for x in operands if x not in varying)
        graph = specialize(Graph(inputs, weights, declaration.primitives, results), sizes)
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
