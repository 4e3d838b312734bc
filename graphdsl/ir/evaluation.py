"""The values of sizes, once the symbols are known."""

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
    """Sizes that remember what was evaluated with them. A network's sizes share most parts."""

    def __init__(self, sizes: Sizes) -> None:
        super().__init__(sizes)
        self.values_of = _Values(sizes)


def evaluate(size: Index, sizes: Sizes) -> int:
    if isinstance(size, int):
        return size
    return (sizes.values_of if isinstance(sizes, Solution) else _Values(sizes))[size]


class Formulas:
    """Sizes that are evaluated together for every new set of shapes, as one Python function.

    That is ten times faster than walking them. Its text has only numbers and numbered variables.
    """

    def __init__(self, sizes: Iterable[Index]) -> None:
        self._sizes = list(dict.fromkeys(x for x in sizes if isinstance(x, Symbolic)))
        self._symbols = list(frozenset().union(*map(ix.symbols, self._sizes)))
        names: dict[Index, str] = {x: f"s{number}" for number, x in enumerate(self._symbols)}
        lines = [f"def function({', '.join(names.values())}):"]

        def name(node: Index) -> str:
            if not isinstance(node, int) and node not in names:
                text = _python_text(node, [name(operand) for operand in node.operands])
                names[node] = f"v{len(lines)}"
                lines.append(f" {names[node]} = {text}")
            return names.get(node) or f"({node:d})"

        lines.append(f" return [{', '.join([name(size) for size in self._sizes])}]")
        namespace: dict[str, Any] = {}
        exec("\n".join(lines), namespace)
        self._function = namespace.pop("function")

    def solve(self, sizes: Sizes) -> Solution:
        """A solution that knows these formulas' values already, if `sizes` decides them all."""
        solution = Solution(sizes)
        if all(symbol in sizes for symbol in self._symbols):
            values = self._function(*[sizes[symbol] for symbol in self._symbols])
            solution.values_of.update(zip(self._sizes, values, strict=True))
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
