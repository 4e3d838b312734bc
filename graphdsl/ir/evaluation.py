"""Evaluates index expressions to integers, given a value for each symbol."""

import math
from collections.abc import Callable, Iterable, Mapping
from typing import Any, TypeAlias

from graphdsl.ir import index as ix
from graphdsl.ir.index import Index, Symbolic

Sizes: TypeAlias = Mapping[Symbolic, int]
"""The value of each symbol in one run."""

_OPERATIONS: dict[type[Symbolic], Callable[..., int]] = {
    ix.Extent: lambda size: size,
    ix.Product: lambda *factors: math.prod(factors),
    ix.Quotient: lambda a, b: b and a // b,
    ix.Remainder: lambda a, b: b and a % b,
    ix.Minimum: min,
    ix.Maximum: max,
}


class Solution(dict[Symbolic, int]):
    """`Sizes` with a memo of every expression that has been evaluated under them.

    A network's sizes share most of their subexpressions, so the memo saves most of the work.
    """

    def __init__(self, sizes: Sizes) -> None:
        super().__init__(sizes)
        self.values_of = _Values(sizes)


def evaluate(size: Index, sizes: Sizes) -> int:
    if isinstance(size, int):
        return size
    return (sizes.values_of if isinstance(sizes, Solution) else _Values(sizes))[size]


class Formulas:
    """A fixed set of size expressions, compiled into one Python function.

    A runner evaluates the same expressions for every new set of input shapes, and this is ten times
    faster than walking them. The generated source holds only numbers and numbered variables, so no
    name that a user chose is ever executed.
    """

    def __init__(self, sizes: Iterable[Index]) -> None:
        self.sizes = list(dict.fromkeys(x for x in sizes if isinstance(x, Symbolic)))
        self._symbols = list(frozenset().union(*map(ix.symbols, self.sizes)))
        names: dict[Index, str] = {x: f"s{number}" for number, x in enumerate(self._symbols)}
        lines = [f"def function({', '.join(names.values())}):"]

        def name(node: Index) -> str:
            if not isinstance(node, int) and node not in names:
                text = _python_text(node, [name(operand) for operand in node.operands])
                names[node] = f"v{len(lines)}"
                lines.append(f" {names[node]} = {text}")
            return names.get(node) or f"({node:d})"

        lines.append(f" return [{', '.join([name(size) for size in self.sizes])}]")
        namespace: dict[str, Any] = {}
        exec("\n".join(lines), namespace)
        self._function = namespace.pop("function")

    def solve(self, sizes: Sizes) -> Solution:
        """Return a `Solution` with these formulas in its memo, if `sizes` has their symbols."""
        return self.solution(sizes, self.values(sizes)) if self.fits(sizes) else Solution(sizes)

    def fits(self, sizes: Sizes) -> bool:
        """Whether `sizes` has every symbol of these formulas."""
        return all(map(sizes.__contains__, self._symbols))

    def values(self, sizes: Sizes) -> list[int]:
        """Return the value of each of `self.sizes`."""
        values: list[int] = self._function(*map(sizes.__getitem__, self._symbols))
        return values

    def solution(self, sizes: Sizes, values: Iterable[int]) -> Solution:
        """Return a `Solution` under which the formulas have these values."""
        solution = Solution(sizes)
        solution.values_of.update(zip(self.sizes, values, strict=True))
        return solution


def _python_text(node: Symbolic, operands: list[str]) -> str:
    match node:
        case ix.Sum():
            terms = (f"{x} * {scale:d}" for x, (_, scale) in zip(operands, node.terms, strict=True))
            return f"{' + '.join(terms)} + {node.constant:d}"
        case ix.Quotient() | ix.Remainder():
            sign = "//" if isinstance(node, ix.Quotient) else "%"
            return f"{operands[1]} and {operands[0]} {sign} {operands[1]}"
        case ix.Minimum() | ix.Maximum():
            return f"{_OPERATIONS[type(node)].__name__}({', '.join(operands)})"
    assert isinstance(node, ix.Product | ix.Extent), f"{node} has no value"
    return " * ".join(operands)


class _Values(dict[Any, int]):
    """Maps an expression to its value, which it computes on first use. Division by 0 gives 0."""

    def __missing__(self, node: Index) -> int:
        if isinstance(node, int):
            return node
        if isinstance(node, ix.Sum):
            value = node.constant
            for term, scale in node.terms:
                value += self[term] * scale
        else:
            assert node.operands, f"{node} has no value"
            value = _OPERATIONS[type(node)](*[self[operand] for operand in node.operands])
        self[node] = value
        return value
