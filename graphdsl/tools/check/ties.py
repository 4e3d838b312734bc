"""Allows for rounding to whole numbers, as in quantisation, which can magnify a tiny error.

A number that is within the tolerance of a tie may round either way. So the reference is computed
twice more, with what it rounds made that much smaller and that much larger.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import TypeVar

import numpy as np

from graphdsl.ir.primitives import BasePrimitive, Graph
from graphdsl.ir.scalar import Scalar, call, is_call, walk
from graphdsl.ir.tensor import Array
from graphdsl.runtime.accuracy import relative_error

_Primitive = TypeVar("_Primitive", bound=BasePrimitive)


def nudges(graph: Graph, tolerance: float) -> tuple[float, ...]:
    """Return the factors to try on what the graph rounds, or none if it rounds nothing."""
    rounds = any(is_call(node, "rint") for x in graph.primitives for node in walk(*x.values))
    return (1 - tolerance, 1 + tolerance) if rounds else ()


def nudged(graph: Graph, factor: float) -> Graph:
    """Return the graph with each number multiplied by `factor` before it is rounded."""
    done: dict[Scalar, Scalar] = {}

    def visit(node: Scalar) -> Scalar:
        if node not in done:
            new = node.rebuild([visit(x) for x in node.operands], node.indices)
            done[node] = call("rint", new.operands[0] * factor) if is_call(new, "rint") else new
        return done[node]

    def changed(primitive: _Primitive) -> _Primitive:
        return replace(primitive, values=tuple(map(visit, primitive.values)))

    return replace(graph, primitives=tuple(changed(x) for x in graph.primitives))


def error_beyond_ties(found: Array, expected: Array, others: Sequence[Array]) -> float:
    """Return the relative error, less whatever the nudged results explain in each element."""
    ours, exact = found.astype(np.float64), expected.astype(np.float64)
    slack = sum(np.nan_to_num(np.abs(x.astype(np.float64) - exact), posinf=0) for x in others)
    nearest = np.clip(ours, exact - slack, exact + slack)
    return relative_error(ours, np.where(np.isfinite(nearest), nearest, exact))
