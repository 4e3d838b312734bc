"""Works out the values that decide shapes, from the primitives that compute them.

Converters therefore know nothing of folding: whatever an operator lowers to can be evaluated. A
value is an ordinary array, or an array of objects if some elements are symbolic sizes.
"""

from collections.abc import Iterable

from graphdsl.errors import UnsupportedError
from graphdsl.graph.operator_graph import OperatorGraph
from graphdsl.graph.records import Source
from graphdsl.ir.interpreter import compute
from graphdsl.ir.primitives import Loop, Primitive
from graphdsl.ir.tensor import Array, Tensor
from graphdsl.onnx.symbolic import compute_symbolically, is_sizes
from graphdsl.ops.expression import Expression, tensor_of


class NotKnownError(UnsupportedError):
    """Something that must be known at build is not."""

    def __init__(self, message: str, inputs: Iterable[str] = ()) -> None:
        super().__init__(message)
        self.inputs = frozenset(inputs)
        """The model's inputs whose values would settle it."""


class Folder:
    """Evaluates on demand, so that nothing is spent on the tensors that only a run needs."""

    def __init__(self, graph: OperatorGraph) -> None:
        self._graph = graph
        self._arrays: dict[Tensor, Array] = {}
        self._producers: dict[Tensor, Primitive] = {}
        self.initializers: set[Tensor] = set()
        """The weights that may be read, at the price of becoming constants."""

    def value(self, expression: Expression) -> Array:
        primitives, sources = self._trace(tensor_of(expression))
        open_sources = [x for x in sources if x.role != "constant"]
        if varying := [x for x in open_sources if x.buffer not in self.initializers]:
            names = sorted(source.name for source in varying)
            raise NotKnownError(
                f"depends on the data of {', '.join(map(repr, names))}; an input that only decides "
                "shapes can be fixed with values=",
                names,
            )
        for source in open_sources:
            self._graph.freeze(source.buffer)
        array = self._evaluate(tensor_of(expression), primitives, sources)
        if array is None or (array.dtype == object and not is_sizes(array)):
            raise NotKnownError(
                "cannot be worked out while sizes are symbolic; fix them with shapes="
            )
        return array

    def is_constant(self, expression: Expression) -> bool:
        primitives, sources = self._trace(tensor_of(expression))
        if any(source.role != "constant" for source in sources):
            return False
        array = self._evaluate(tensor_of(expression), primitives, sources)
        return array is not None and array.dtype != object

    def varies(self, expression: Expression) -> bool:
        """Whether the data of an input reaches it."""
        return any(source.role == "input" for source in self._trace(tensor_of(expression))[1])

    def _evaluate(
        self, tensor: Tensor, primitives: list[Primitive], sources: list[Source]
    ) -> Array | None:
        if any(isinstance(primitive, Loop) for primitive in primitives):
            return None
        arrays = self._arrays
        arrays.update({x.buffer: x.array for x in sources if x.array is not None})
        for primitive in primitives:
            if primitive.is_symbolic or any(arrays[x].dtype == object for x in primitive.inputs):
                if (result := compute_symbolically(primitive, arrays)) is None:
                    return None
                arrays.update(zip(primitive.outputs, result, strict=True))
            else:
                arrays.update(zip(primitive.outputs, compute(primitive, arrays, {}), strict=True))
        return arrays[tensor]

    def _trace(self, root: Tensor) -> tuple[list[Primitive], list[Source]]:
        """What `root` needs and is not yet evaluated: primitives in order, and sources."""
        ordered: list[Primitive] = []
        sources: list[Source] = []
        seen: set[Tensor] = set()
        pending: list[Tensor | Primitive] = [root]
        while pending:
            item = pending.pop()
            if isinstance(item, Primitive):
                ordered.append(item)
            elif item not in seen and item not in self._arrays:
                origin = self._origin(item)
                if isinstance(origin, Source):
                    seen.add(item)
                    sources.append(origin)
                else:
                    seen.update(origin.outputs)
                    pending += [origin, *origin.inputs]
        return ordered, sources

    def _origin(self, tensor: Tensor) -> Source | Primitive:
        if tensor not in self._producers:
            declaration = self._graph.declaration_of(tensor)
            if isinstance(declaration.subject, Source):
                return declaration.subject
            self._producers.update({x: p for p in declaration.primitives for x in p.outputs})
        return self._producers[tensor]
