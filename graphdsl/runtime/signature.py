"""Solves a model's symbols from the shapes of its inputs, and checks the conditions on them."""

from collections.abc import Mapping, Sequence, Set
from itertools import zip_longest

from graphdsl.errors import ArgumentError, ShapeError
from graphdsl.graph.arguments import as_integer
from graphdsl.graph.descriptions import TensorDesc
from graphdsl.graph.operator_graph import Network
from graphdsl.graph.records import Source
from graphdsl.graph.schedule import Schedule
from graphdsl.ir.evaluation import Sizes, Solution, evaluate
from graphdsl.ir.index import Index, Shape, Step, Symbol, Symbolic, split_terms, substitute, symbols
from graphdsl.ir.shapes import describe, symbols_in
from graphdsl.ir.tensor import DType
from graphdsl.runtime.size_checks import SizeChecks

Shapes = Mapping[str, Sequence[int | None]]
"""Shapes of inputs and states, by name. None stands for a size that the others decide."""

_ADDRESSABLE = 2**59
"""Offsets into a tensor with more elements could overflow, even if it is never stored."""


class Signature:
    """A model's inputs and outputs. `fixed` has the symbols that `Model.specialize` gave values."""

    def __init__(self, network: Network, schedule: Schedule, fixed: Sizes) -> None:
        if found := sorted(map(str, schedule.sizes_from_data.intersection(fixed))):
            raise ArgumentError(f"the size {found[0]} comes from data, so it cannot be fixed")
        self.fixed = fixed
        self.sources = _needed_inputs(network, schedule.sizes_from_data)
        self.inputs = {x.name: self._described(x.desc) for x in self.sources}
        self.outputs = {
            name: self._described(TensorDesc(x.dtype, x.shape))
            for name, x in network.outputs.items()
        }
        self._outputs = [
            (tuple(desc.sizes), x.dtype)
            for desc, x in zip(self.outputs.values(), network.outputs.values(), strict=True)
            if not schedule.prelude
        ]
        states = tuple(state.source for state in network.states)
        self.states = {x.name: self._described(x.desc) for x in states}
        self.buffers = {x.name: self.with_fixed(x.buffer.shape) for x in self.sources + states}
        """The shape of each input's array, which is flat if it has strides, and of each state."""
        self._axes = {
            name: [(size, _linear(size), symbols(size)) for size in shape]
            for name, shape in self.buffers.items()
        }
        self.symbols = tuple(dict.fromkeys(s for x in self.buffers.values() for s in _solved_by(x)))
        self.given_by_inputs = {s for name in self.inputs for s in _solved_by(self.buffers[name])}
        self.check = SizeChecks(schedule.first, _ADDRESSABLE, "is too large to address")
        """Raises for the first condition that some sizes fail."""

    def solve(self, shapes: Shapes) -> Solution:
        """Return the symbols' values that some or all shapes imply, or raise if none fit."""
        sizes: dict[Symbolic, int] = {}
        solved_from: dict[Symbolic, str] = {}

        def given(name: str) -> str:
            shown = (
                x if y is None else y for x, y in zip_longest(self.buffers[name], shapes[name])
            )
            return f"{name!r} is {describe(list(shown)[: len(shapes[name])])}"

        def refusal(name: str, why: str = "") -> ShapeError:
            declared = describe(self.buffers[name])
            role = "state" if name in self.states else "input"
            return ShapeError(f"the {role} {given(name)}, but must be {declared}{why}")

        for name, shape in shapes.items():
            if len(shape) != len(self.buffers[name]):
                raise refusal(name)
            for (_, found, _), actual in zip(self._axes[name], shape, strict=True):
                if found and found[0] not in sizes and actual is not None:
                    symbol, scale, offset = found
                    sizes[symbol], solved_from[symbol] = max((actual - offset) // scale, 0), name
        solution = Solution({**sizes, **self.fixed})
        for name, shape in shapes.items():
            for (declared, _, used), actual in zip(self._axes[name], shape, strict=True):
                if declared == actual or actual is None:
                    continue
                if sizes.keys() >= used and solution.values_of[declared] != actual:
                    others = sorted((x for x in used if solved_from[x] != name), key=str)
                    reasons = (
                        f", with {x} = {sizes[x]} since {given(solved_from[x])}" for x in others
                    )
                    raise refusal(name, "".join(reasons))
        return solution

    def outputs_at(self, sizes: Sizes) -> tuple[tuple[tuple[int, ...], DType], ...]:
        """Return the shape and the type of each output, unless a prelude has yet to find them."""
        return tuple(
            [(tuple([evaluate(x, sizes) for x in shape]), dtype) for shape, dtype in self._outputs]
        )

    def as_buffers(self, shapes: Mapping[str, Sequence[int]]) -> Mapping[str, Sequence[int]]:
        """Prepare tensor shapes for `solve`. Strided inputs are static, so are only checked."""
        descs = self.inputs | self.states
        for name, shape in shapes.items():
            if (desc := descs[name]).strides is not None and list(shape) != desc.sizes:
                raise ShapeError(f"the input {name!r} is {desc.sizes}, not {describe(shape)}")
        return {name: x for name, x in shapes.items() if descs[name].strides is None}

    def named(self, values: Mapping[str, object], *others: Symbol) -> dict[Symbolic, int]:
        """Check keywords such as `N=8` against its symbols and `others`, and key them by those."""
        known = [symbol.name for symbol in (*self.symbols, *others)]
        if unknown := [name for name in values if name not in known]:
            raise ArgumentError(f"the model's symbols are {known}, and not {unknown}")
        return {Symbol(name): as_integer(value, name, 0) for name, value in values.items()}

    def with_fixed(self, shape: Sequence[Index]) -> Shape:
        return tuple(substitute(size, self.fixed) for size in shape)

    def __str__(self) -> str:
        sides = (
            ", ".join(f"{name}{describe(desc.sizes)}" for name, desc in side.items())
            for side in (self.inputs, self.outputs)
        )
        count = len(self.states)
        return " -> ".join(sides) + f", with {count} state{'s' * (count > 1)}" * (count > 0)

    def _described(self, desc: TensorDesc) -> TensorDesc:
        if symbols_in(desc.sizes).isdisjoint(self.fixed):
            return desc
        # A size comes out negative only where a condition fails, which `check` then reports.
        sizes = [max(x, 0) if isinstance(x, int) else x for x in self.with_fixed(desc.sizes)]
        return TensorDesc(desc.data_type, sizes)


def _needed_inputs(network: Network, from_data: Set[Symbol]) -> tuple[Source, ...]:
    """Return the inputs that a run reads, and any others that are needed to solve a symbol."""
    graph = network.graph
    sizes = [
        *(
            x
            for each in network.declarations
            if each.primitives or each.controls
            for x in each.symbols
        ),
        *(size for tensor in graph.inputs for size in tensor.shape),
        *(x for requirement in network.requirements for x in requirement.conditions),
    ]
    read = set(graph.inputs)
    needed = {source for source in network.inputs if source.buffer in read}
    unsolved = {x for x in symbols_in(sizes) - from_data if not isinstance(x, Step)}
    for source in sorted(network.inputs, key=lambda source: source not in needed):
        if solved := unsolved.intersection(_solved_by(source.buffer.shape)):
            needed.add(source)
            unsolved -= solved
    unsolved -= {x for state in network.states for x in _solved_by(state.source.buffer.shape)}
    if unsolved:
        names = ", ".join(sorted(symbol.name for symbol in unsolved))
        raise ShapeError(
            f"no input gives the size {names}: a symbol S must appear as S or a*S + b in an axis "
            "of an input" + " or a state" * bool(network.states)
        )
    return tuple(source for source in network.inputs if source in needed)


def _solved_by(shape: Shape) -> list[Symbol]:
    return [found[0] for size in shape if (found := _linear(size))]


def _linear(size: Index) -> tuple[Symbol, int, int] | None:
    """Return `(S, a, b)` if `size` is `a * S + b`, or else None."""
    terms, constant = split_terms(size)
    if len(terms) == 1 and isinstance(symbol := next(iter(terms)), Symbol):
        return symbol, terms[symbol], constant
    return None
