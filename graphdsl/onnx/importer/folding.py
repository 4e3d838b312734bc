"""Constant folding at import, for the tensors that decide shapes and attributes.

It evaluates the primitives that operators have lowered to, so converters need no folding rules. A
value is an ordinary array, or an array of objects if some elements are symbolic sizes.
"""

from collections.abc import Iterable, Iterator
from typing import TypeGuard

import graphdsl.limits as limits
from graphdsl.errors import UnsupportedError
from graphdsl.graph.operator_graph import OperatorGraph
from graphdsl.graph.records import Source
from graphdsl.ir.interpreter import compute
from graphdsl.ir.primitives import Loop, Primitive
from graphdsl.ir.size_limits import interpreter_cost
from graphdsl.ir.tensor import Array, Tensor
from graphdsl.onnx.importer.symbolic import compute_symbolically, is_sizes
from graphdsl.ops.core.expression import Expression, tensor_of

VARIES = "varies with symbolic sizes; fix them with shapes="


class NotKnownError(UnsupportedError):
    """Something that must be known at build is not."""

    def __init__(self, message: str, inputs: Iterable[str] = ()) -> None:
        super().__init__(message)
        self.inputs = frozenset(inputs)
        """The model's inputs whose values would settle it."""


class ConstantFolder:
    """Evaluates tensors on demand, so that nothing is spent on those that only a run needs."""

    def __init__(self, graph: OperatorGraph) -> None:
        self._graph = graph
        self._arrays: dict[Tensor, Array] = {}
        self._producers: dict[Tensor, Primitive] = {}
        self._allowance = limits.FOLDING
        self.initializers: set[Tensor] = set()
        """The model's own weights. Folding may read them, which makes them constants."""

    def value(self, expression: Expression, symbolic: bool) -> Array:
        """Return the expression's value, which may hold symbolic sizes if `symbolic` is set.

        Any initializer that it reads becomes a constant. Raises `NotKnownError` if it depends on an
        input.
        """
        steps = list(self._trace(tensor_of(expression)))
        open_sources = list(filter(_is_open, steps))
        if names := sorted(x.name for x in open_sources if x.buffer not in self.initializers):
            raise NotKnownError(
                f"depends on the data of {', '.join(map(repr, names))}; an input that only decides "
                "shapes can be fixed with values=",
                names,
            )
        for source in open_sources:
            self._graph.freeze(source.buffer)
        if _effort(steps) > self._allowance:
            raise NotKnownError(f"working it out passes the limit of {limits.FOLDING:,} elements")
        array = self._evaluate(tensor_of(expression), steps)
        if array is None or (array.dtype == object and not (symbolic and is_sizes(array))):
            raise NotKnownError(VARIES)
        return array

    def is_constant(self, expression: Expression) -> bool:
        tensor = tensor_of(expression)
        if any(map(_is_open, self._trace(tensor))):
            return False
        if _effort(steps := list(self._trace(tensor))) > self._allowance:
            return False
        array = self._evaluate(tensor, steps)
        return array is not None and array.dtype != object

    def varies(self, expression: Expression) -> bool:
        """Whether the expression depends on the data of an input."""
        steps = self._trace(tensor_of(expression))
        return any(isinstance(step, Source) and step.varies for step in steps)

    def _evaluate(self, tensor: Tensor, steps: list[Source | Primitive]) -> Array | None:
        if any(isinstance(step, Loop) for step in steps):
            return None
        arrays = self._arrays
        for step in steps:
            if isinstance(step, Source):
                value = self._graph.value_of(step)
                assert value is not None
                arrays[step.buffer] = value
                continue
            self._allowance -= interpreter_cost(step)
            symbolic = step.is_symbolic or any(arrays[x].dtype == object for x in step.inputs)
            results = compute_symbolically(step, arrays) if symbolic else compute(step, arrays, {})
            if results is None:
                return None
            arrays.update(zip(step.outputs, results, strict=True))
        return arrays[tensor]

    def _trace(self, root: Tensor) -> Iterator[Source | Primitive]:
        """Yield the sources and primitives that `root` still needs, in topological order."""
        seen: set[Tensor] = set()
        pending: list[Tensor | Primitive] = [root]
        while pending:
            item = pending.pop()
            if isinstance(item, Primitive):
                yield item
            elif item not in seen and item not in self._arrays:
                origin = self._origin(item)
                if isinstance(origin, Source):
                    seen.add(item)
                    yield origin
                else:
                    seen.update(origin.outputs)
                    pending += [origin, *origin.inputs]

    def _origin(self, tensor: Tensor) -> Source | Primitive:
        if tensor not in self._producers:
            declaration = self._graph.declaration_of(tensor)
            if isinstance(declaration.subject, Source):
                return declaration.subject
            self._producers.update({x: p for p in declaration.primitives for x in p.outputs})
        return self._producers[tensor]


def _effort(steps: Iterable[Source | Primitive]) -> int:
    return sum(interpreter_cost(step) for step in steps if isinstance(step, Primitive))


def _is_open(step: Source | Primitive) -> TypeGuard[Source]:
    """Whether this is data that can change after the build."""
    return isinstance(step, Source) and step.role != "constant"
