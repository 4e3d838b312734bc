"""Solves a model's symbols from the shapes of its inputs, and checks what depends on them."""

from collections.abc import Sequence

from graphdsl.backends.interface import Call
from graphdsl.errors import ShapeError
from graphdsl.graph.operator_graph import Network
from graphdsl.graph.records import Source
from graphdsl.ir.index import Index, Step, Symbol, Symbolic, split_terms
from graphdsl.ir.shapes import describe, evaluate, symbols_in


def needed_inputs(network: Network) -> tuple[Source, ...]:
    """The inputs that a run reads, and any others that alone give the value of a symbol."""
    graph = network.graph
    sizes = [
        *(symbol for primitive in graph.primitives for symbol in primitive.symbols),
        *(size for tensor in graph.inputs for size in tensor.shape),
        *(x for requirement in network.requirements for x in requirement.conditions),
    ]
    needed = {source for source in network.inputs if source.buffer in graph.inputs}
    unsolved = {x for x in symbols_in(sizes) if not isinstance(x, Step)}
    for source in sorted(network.inputs, key=lambda source: source not in needed):
        if solved := unsolved & {found[0] for x in source.buffer.shape if (found := _linear(x))}:
            needed.add(source)
            unsolved -= solved
    if unsolved:
        names = ", ".join(sorted(symbol.name for symbol in unsolved))
        raise ShapeError(f"no input gives the size {names}: a symbol must be an axis of an input")
    return tuple(source for source in network.inputs if source in needed)


def solve(network: Network, inputs: Sequence[Source], shapes: Sequence[tuple[int, ...]]) -> Call:
    sizes: dict[Symbolic, int] = {}
    givers: dict[Symbolic, str] = {}
    given = [f"{x.name!r} is {describe(shape)}" for x, shape in zip(inputs, shapes, strict=True)]
    for source, shape, text in zip(inputs, shapes, given, strict=True):
        if len(shape) != len(source.buffer.shape):
            raise ShapeError(f"the input {text}, but must be {describe(source.buffer.shape)}")
        for declared, actual in zip(source.buffer.shape, shape, strict=True):
            if (found := _linear(declared)) and found[0] not in sizes:
                symbol, scale, offset = found
                sizes[symbol], givers[symbol] = max((actual - offset) // scale, 0), text
    for source, shape, text in zip(inputs, shapes, given, strict=True):
        for declared, actual in zip(source.buffer.shape, shape, strict=True):
            if symbols_in([declared]) <= sizes.keys() and evaluate(declared, sizes) != actual:
                others = [x for x in symbols_in([declared]) if givers[x] != text]
                why = "".join(f", with {x} = {sizes[x]} since {givers[x]}" for x in others)
                raise ShapeError(
                    f"the input {text}, but must be {describe(source.buffer.shape)}{why}"
                )
    for requirement in network.requirements:
        if any(evaluate(condition, sizes) < 0 for condition in requirement.conditions):
            values = ", ".join(f"{symbol} = {size}" for symbol, size in sizes.items())
            raise ShapeError(f"{requirement.complaint}, when {values}")
    outputs = network.graph.outputs
    return Call(
        sizes, tuple((tuple(evaluate(n, sizes) for n in x.shape), x.dtype) for x in outputs)
    )


def _linear(size: Index) -> tuple[Symbol, int, int] | None:
    """`(S, a, b)` if `size` is `a * S + b`."""
    terms, constant = split_terms(size)
    if len(terms) == 1 and isinstance(symbol := next(iter(terms)), Symbol):
        return symbol, terms[symbol], constant
    return None
