"""Constant folding at import, for the tensors that decide shapes and attributes.

It evaluates the primitives that operators have lowered to, so converters need no folding rules. A
value is an ordinary array, or an array of objects if some elements are symbolic sizes or unknown.
"""

import math
from collections.abc import Callable, Iterable, Iterator
from typing import Any, TypeAlias

import graphdsl.limits as limits
from graphdsl.errors import UnsupportedError
from graphdsl.graph.operator_graph import OperatorGraph
from graphdsl.graph.records import Declaration, Source
from graphdsl.ir.index import Symbol
from graphdsl.ir.interpreter import compute
from graphdsl.ir.primitives import Loop, Primitive
from graphdsl.ir.shapes import symbols_in
from graphdsl.ir.size_limits import interpreter_cost
from graphdsl.ir.tensor import Array, Tensor
from graphdsl.onnx.importer.symbolic import compute_symbolically, elements_of, is_small
from graphdsl.ops.core.expression import Expression, tensor_of

Step: TypeAlias = Source | Primitive | Declaration
"""What gives a tensor. It is a declaration for a branch or a loop, which has no primitives."""

_LONGEST_SHAPE = 2 * limits.RANK
"""The most elements that shape arithmetic has in a tensor, as in the amounts of a `Pad`."""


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
        self._partial: dict[Tensor, Array] = {}
        """The small tensors that `elements` has met, some of whose elements only a run knows."""
        self._from_data: dict[Tensor, bool] = {}
        self._producers: dict[Tensor, Primitive] = {}
        self._allowance = limits.FOLDING
        self.initializers: set[Tensor] = set()
        """The model's own weights. Folding may read them, which makes them constants."""

    def value(self, expression: Expression, what: str) -> Array:
        """Return the expression's value, or raise `NotKnownError` if that may differ between runs.

        Any initializer that it reads becomes a constant.
        """
        tensor = tensor_of(expression)
        array = None if self._reads_data(tensor) else self._fold(tensor, what)
        if array is None or array.dtype == object:
            raise self.not_known(what, [tensor])
        return array

    def elements(self, expression: Expression, what: str) -> Array:
        """Return what is known of each element: a number, a symbolic size or an `Unknown`.

        The expression's own shape must be known. If it reads no data, any initializer that it reads
        becomes a constant.
        """
        root = tensor_of(expression)
        if not self._reads_data(root) and (array := self._fold(root, what)) is not None:
            return array

        def is_leaf(tensor: Tensor) -> bool:
            if tensor not in self._partial and (array := self._folded_part(tensor)) is not None:
                self._partial[tensor] = array
            return tensor in self._partial or not is_small(self._origin(tensor), _LONGEST_SHAPE)

        for step in filter(is_small, self._trace(root, is_leaf)):
            results = compute_symbolically(step, self._partial)
            self._partial.update(zip(step.outputs, results, strict=True))
        return elements_of(root, self._partial)

    def not_known(self, what: str, values: Iterable[Tensor | Symbol]) -> NotKnownError:
        """Return the error for something that depends on these tensors or sizes, with a remedy."""
        sources, symbols = self._causes(values)
        start, names = f"{what} must be known at build, but", sorted(x.name for x in sources)
        if names:
            message = f"{start} depends on the data of {', '.join(map(repr, names))}"
            can_be_fixed = all(x.role == "input" and _is_short(x.buffer) for x in sources)
            return NotKnownError(message + can_be_fixed * ", which values= can fix", names)
        if symbols:
            sizes = " and ".join(sorted(map(str, symbols)))
            return NotKnownError(f"{start} varies with {sizes}, which shapes= can fix")
        return NotKnownError(f"{start} only a run can work it out")

    def is_constant(self, expression: Expression) -> bool:
        array = self._constant(tensor_of(expression))
        return array is not None and array.dtype != object

    def varies(self, expression: Expression) -> bool:
        """Whether the expression depends on the data of an input, or on a branch or a loop."""
        steps = self._trace(tensor_of(expression))
        return any(x.varies if isinstance(x, Source) else isinstance(x, Declaration) for x in steps)

    def _fold(self, tensor: Tensor, what: str) -> Array | None:
        """Evaluate a tensor that reads no data, and make constants of the weights that it reads."""
        steps = list(self._trace(tensor))
        for source in (x for x in steps if isinstance(x, Source) and _is_open(x)):
            self._graph.freeze(source.buffer)
        if _effort(steps) > self._allowance:
            raise NotKnownError(
                f"{what} must be known at build, but working it out passes the limit of "
                f"{limits.FOLDING:,} elements"
            )
        return self._evaluate(tensor, steps)

    def _folded_part(self, tensor: Tensor) -> Array | None:
        """Return the value of an operand of arithmetic on data, if it has one.

        Floats may belong to the network itself, so only integers make constants of weights.
        """
        if self._reads_data(tensor) or not _is_short(tensor):
            return None
        is_size = tensor.dtype.kind == "i" and tensor.dtype.itemsize >= 4
        return self._fold(tensor, "a size") if is_size else self._constant(tensor)

    def _constant(self, tensor: Tensor) -> Array | None:
        if any(map(_is_open, self._trace(tensor))):
            return None
        steps = list(self._trace(tensor))
        return None if _effort(steps) > self._allowance else self._evaluate(tensor, steps)

    def _reads_data(self, root: Tensor) -> bool:
        """Whether a tensor depends on anything but sizes, constants and the model's own weights."""
        known = self._from_data
        for step in self._trace(root, known.__contains__):
            if isinstance(step, Primitive):
                reads = any(known.get(x, True) for x in step.inputs)
                known |= dict.fromkeys(step.outputs, reads)
            elif isinstance(step, Source):
                known[step.buffer] = _is_open(step) and step.buffer not in self.initializers
        return known.get(root, True)

    def _causes(self, values: Iterable[Tensor | Symbol]) -> tuple[set[Source], set[Symbol]]:
        """Return the data and the inputs' sizes that some tensors or sizes depend on."""
        sources, symbols, pending, seen = set[Source](), set[Symbol](), list(values), set[Any]()
        definer_of = self._graph.definer_of
        while pending:
            if (value := pending.pop()) in seen:
                continue
            seen.add(value)
            step = self._origin(value) if isinstance(value, Tensor) else definer_of(value)
            if isinstance(step, Primitive):
                pending += [*step.inputs, *step.symbols]
            elif isinstance(step, Declaration):
                pending += [*step.operands, *step.symbols]
            elif isinstance(value, Symbol):
                symbols.add(value)
            elif step and _is_open(step) and step.buffer not in self.initializers:
                sources.add(step)
        return sources, symbols

    def _evaluate(self, tensor: Tensor, steps: list[Step]) -> Array | None:
        if any(isinstance(step, Loop) for step in steps):
            return None
        arrays = self._arrays
        for step in steps:
            assert not isinstance(step, Declaration)
            if isinstance(step, Source):
                value = self._graph.value_of(step)
                assert value is not None
                arrays[step.buffer] = value
                continue
            self._allowance -= interpreter_cost(step)
            if not (step.is_symbolic or any(arrays[x].dtype == object for x in step.inputs)):
                results = compute(step, arrays, {})
            elif is_small(step):
                results = compute_symbolically(step, arrays)
            else:
                return None
            arrays.update(zip(step.outputs, results, strict=True))
        return arrays[tensor]

    def _trace(
        self, root: Tensor, is_leaf: Callable[[Tensor], bool] | None = None
    ) -> Iterator[Step]:
        """Yield the steps that `root` needs, in topological order.

        It stops at the tensors for which `is_leaf` holds: by default, those already evaluated.
        """
        is_leaf = is_leaf or self._arrays.__contains__
        seen: set[Tensor] = set()
        pending: list[Tensor | Primitive] = [root]
        while pending:
            item = pending.pop()
            if isinstance(item, Primitive):
                yield item
            elif item not in seen and not is_leaf(item):
                origin = self._origin(item)
                if isinstance(origin, Primitive):
                    seen.update(origin.outputs)
                    pending += [origin, *origin.inputs]
                else:
                    seen.add(item)
                    yield origin

    def _origin(self, tensor: Tensor) -> Step:
        if tensor not in self._producers:
            declaration = self._graph.declaration_of(tensor)
            if isinstance(declaration.subject, Source):
                return declaration.subject
            self._producers.update({x: p for p in declaration.primitives for x in p.outputs})
            return self._producers.get(tensor, declaration)
        return self._producers[tensor]


def _effort(steps: Iterable[Step]) -> int:
    return sum(interpreter_cost(step) for step in steps if isinstance(step, Primitive))


def _is_short(tensor: Tensor) -> bool:
    shape: Any = tensor.shape
    return not symbols_in(shape) and math.prod(shape) <= _LONGEST_SHAPE


def _is_open(step: Step) -> bool:
    """Whether this gives data that can change after the build."""
    return step.role != "constant" if isinstance(step, Source) else isinstance(step, Declaration)
