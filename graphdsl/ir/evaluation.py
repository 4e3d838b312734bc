"""The values of sizes, once the symbols are known."""

import math
from collections.abc import Callable, Mapping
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
