"""The state that lasts for the import of one ONNX model."""

import math
from collections.abc import Callable, Container
from pathlib import Path
from typing import Any

from onnx import ModelProto

from graphdsl.builder import GraphBuilder, graph_of
from graphdsl.errors import GraphDSLError
from graphdsl.ir.tensor import FLOAT64, Array, Tensor, is_float
from graphdsl.onnx.importer import functions, validation
from graphdsl.onnx.importer.batches import BatchSizes
from graphdsl.onnx.importer.budget import Budget, expect_few_nodes, expect_small_expansion
from graphdsl.onnx.importer.codes import find_codes
from graphdsl.onnx.importer.folding import ConstantFolder
from graphdsl.onnx.importer.reading import as_bytes, is_nibbles, read_tensor
from graphdsl.onnx.importer.refusals import Refusal, RefusedModelError
from graphdsl.onnx.importer.seeds import Seeds
from graphdsl.onnx.importer.sizes import SizeFinder
from graphdsl.onnx.nibbles import pack_nibbles, unpack_nibbles
from graphdsl.onnx.scopes import FileScopes
from graphdsl.ops.core.expression import Expression, tensor_of


class Translation:
    """The builder that is being filled, the weights read so far, and what has been refused.

    `origin` locates the model's external data, and `prefix` goes before each of its names.
    `weight_names` are the initializers that become weights: by default, floats and codes.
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
        self.sizes = SizeFinder(self.folder)
        self.batches = BatchSizes(self.folder)
        self.functions = {(functions.domain_of(x), x.name, x.overload): x for x in model.functions}
        expect_small_expansion(model.graph.node, self.functions)
        self.budget, self._weight_names = Budget(), weight_names
        self.refusals: list[Refusal] = []
        self.weights: dict[str, tuple[Any, Expression]] = {}
        self.fills: set[Tensor] = set()
        """The weights that are a lone 0 or infinity. One that `Where` takes becomes a constant."""
        self.nibbles: set[Tensor] = set()
        """The 8-bit tensors that have a 4-bit type in the file."""
        graph = model.graph
        self._codes = find_codes(graph)
        names = [x.name for x in (*graph.input, *graph.initializer)]
        self.names = {prefix + x for x in names + [y for node in graph.node for y in node.output]}
        self.seeds = Seeds(builder, prefix, self.names)

    def read(self, tensor: Any) -> Array:
        self.budget.add_tensor(tensor)
        return read_tensor(tensor, self.origin)

    def constant(self, array: Array) -> Expression:
        return self._declare(array, self.builder.constant)

    def as_nibbles(self, x: Expression) -> Expression:
        """Note that `x` has a 4-bit type in the file, and return it."""
        self.nibbles.add(tensor_of(x))
        return x

    def has_nibbles(self, value: object) -> bool:
        return isinstance(value, Expression) and tensor_of(value) in self.nibbles

    def initializer(self, name: str, tensor: Any) -> Expression:
        """Declare an initializer: as a weight or as a constant.

        A loop's body declares its own in every round, and gets the same weight each time.
        """
        earlier, expression = self.weights.get(name, (None, None))
        if expression is not None and earlier == tensor:
            return expression
        array = self.read(tensor)
        chosen = self._weight_names
        is_learnt = is_float(array.dtype) or name in self._codes
        is_weight = is_learnt if chosen is None else name in chosen
        # Two branches may each have a tensor of one name, and only one can be the weight.
        if not is_weight or expression is not None:
            return self.constant(array)

        def as_weight(stored: Array) -> Expression:
            weight = self.builder.weight(self.prefix + name, stored)
            self.folder.initializers.add(tensor_of(weight))
            if chosen is None and stored.ndim == 0 and abs(float(stored)) in (0, math.inf):
                self.fills.add(tensor_of(weight))
            return weight

        self.weights[name] = tensor, self._declare(array, as_weight, self._codes.get(name))
        return self.weights[name][1]

    def _declare(
        self, array: Array, store: Callable[[Array], Expression], axis: int | None = None
    ) -> Expression:
        """Declare an array with `store`. 4-bit numbers are stored in pairs along any `axis`."""
        if not is_nibbles(array):
            return _typed(store(array))
        if axis is None or array.ndim <= axis or array.size == 0:
            return self.as_nibbles(store(as_bytes(array)))
        # A signed number is stored plus 8, which is the form that the compiler recognises.
        numbers = as_bytes(array)
        is_signed = numbers.dtype.kind == "i"
        pairs = store(pack_nibbles(numbers + 8 if is_signed else numbers, axis))
        codes = unpack_nibbles(pairs, axis, array.shape[axis])
        return self.as_nibbles(codes.astype("int8") - 8 if is_signed else codes)

    def refuse(self, subject: str, error: GraphDSLError) -> None:
        self.refusals.append(Refusal(subject, error))

    def raise_refusals(self) -> None:
        if self.refusals:
            raise RefusedModelError(self.refusals)


def _typed(stored: Expression) -> Expression:
    """Keep a float64 constant float64. Operators would give it their other operands' type."""
    return stored.astype(FLOAT64) if stored.dtype == FLOAT64 else stored
