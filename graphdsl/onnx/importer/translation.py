"""The state that lasts for the import of one ONNX model."""

import math
from collections.abc import Container
from pathlib import Path
from typing import Any

from onnx import ModelProto

from graphdsl.builder import GraphBuilder, graph_of
from graphdsl.errors import GraphDSLError
from graphdsl.ir.tensor import FLOAT64, Array, Tensor, is_float
from graphdsl.onnx.importer import functions, validation
from graphdsl.onnx.importer.batches import BatchSizes
from graphdsl.onnx.importer.budget import Budget, expect_few_nodes, expect_small_expansion
from graphdsl.onnx.importer.folding import ConstantFolder
from graphdsl.onnx.importer.reading import read_tensor
from graphdsl.onnx.importer.refusals import Refusal, RefusedModelError
from graphdsl.onnx.scopes import FileScopes
from graphdsl.ops.core.expression import Expression, tensor_of


class Translation:
    """The builder that is being filled, the weights read so far, and what has been refused.

    `origin` locates the model's external data, and `prefix` goes before each of its names.
    `weight_names` are the initializers that become weights: by default, those that hold floats.
    """

    def __init__(
        self,
        model: ModelProto,
        origin: Path | None,
        builder: GraphBuilder,
        prefix: str,
        weight_names: Container[str] | None = None,
    ) -> None:
        expect_few_nodes(len(model.graph.node))
        validation.expect_text(model)
        self.builder, self.origin, self.graph = builder, origin, graph_of(builder)
        self.prefix = prefix = self.graph.qualified(prefix)
        self.scopes = FileScopes(model.graph, model.producer_name)
        self.folder = ConstantFolder(self.graph)
        self.batches = BatchSizes(self.folder)
        self.functions = {(functions.domain_of(x), x.name, x.overload): x for x in model.functions}
        expect_small_expansion(model.graph.node, self.functions)
        self.budget, self._weight_names = Budget(), weight_names
        self.refusals: list[Refusal] = []
        self.weights: dict[str, tuple[Any, Expression]] = {}
        self.fills: set[Tensor] = set()
        """The weights that are a lone 0 or infinity. One that `Where` takes becomes a constant."""
        graph = model.graph
        names = [x.name for x in (*graph.input, *graph.initializer)]
        self.names = {prefix + x for x in names + [y for node in graph.node for y in node.output]}

    def read(self, tensor: Any) -> Array:
        self.budget.add_tensor(tensor)
        return read_tensor(tensor, self.origin)

    def constant(self, array: Array) -> Expression:
        return _typed(self.builder.constant(array))

    def initializer(self, name: str, tensor: Any) -> Expression:
        """Declare an initializer: as a weight or as a constant.

        A loop's body declares its own in every round, and gets the same weight each time.
        """
        earlier, expression = self.weights.get(name, (None, None))
        if expression is not None and earlier == tensor:
            return expression
        array = self.read(tensor)
        chosen = self._weight_names
        is_weight = is_float(array.dtype) if chosen is None else name in chosen
        # Two branches may each have a tensor of one name, and only one can be the weight.
        if not is_weight or expression is not None:
            return self.constant(array)
        weight = self.builder.weight(self.prefix + name, array)
        self.folder.initializers.add(tensor_of(weight))
        if chosen is None and array.ndim == 0 and abs(float(array)) in (0, math.inf):
            self.fills.add(tensor_of(weight))
        self.weights[name] = tensor, _typed(weight)
        return self.weights[name][1]

    def refuse(self, subject: str, error: GraphDSLError) -> None:
        self.refusals.append(Refusal(subject, error))

    def raise_refusals(self) -> None:
        if self.refusals:
            raise RefusedModelError(self.refusals)


def _typed(stored: Expression) -> Expression:
    """Keep a float64 constant float64. Operators would give it their other operands' type."""
    return stored.astype(FLOAT64) if stored.dtype == FLOAT64 else stored
