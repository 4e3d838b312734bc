"""Works out which keys a query can see, from the formula for its scores.

A causal mask or a sliding window is a test of positions somewhere in that formula. Each such test
is supposed to fail in turn. If the formula then folds to minus infinity, the test bounds the keys.
"""

import math
from collections.abc import Iterator

import numpy as np

from graphdsl.ir.functions import CONVERSIONS, FUNCTIONS
from graphdsl.ir.index import Index, Variable, maximum, minimum, split_terms, variables
from graphdsl.ir.scalar import (
    Call,
    Constant,
    Guard,
    IndexValue,
    Lookup,
    Scalar,
    as_index,
    constant,
    walk,
)
from graphdsl.ir.shapes import Conditions
from graphdsl.ir.tensor import BOOL


def visible_keys(score: Scalar, row: Variable, j: Variable) -> tuple[Index, Index]:
    """Return the first key whose score may be above minus infinity, and the end of such keys.

    For a causal mask they are 0 and `row + 1`. Neither falls as `row` rises.
    """
    begin: Index = 0
    end = j.extent
    bound = {x.variable for x in walk(score) if isinstance(x, Lookup)}
    for condition, test, failed in _tests(score):
        terms = split_terms(condition)[0]
        step, slope = terms.get(j, 0), terms.get(row, 0)
        rest = condition - step * j
        is_line = variables(rest - slope * row).isdisjoint({row, j, *bound})
        if abs(step) == 1 and is_line and step * slope <= 0 and _hides(score, test, failed):
            if step == 1:
                begin = maximum(begin, -rest)
            else:
                end = minimum(end, rest + 1)
    return begin, end


def hiding_tests(score: Scalar) -> dict[Scalar, tuple[Conditions, Scalar]]:
    """Map each test that can hide a key to its conditions, and to what it is where they hold."""
    found: dict[Scalar, tuple[Conditions, Scalar]] = {}
    for condition, test, failed in (x for x in _tests(score) if _hides(score, *x[1:])):
        if not isinstance(test, Guard):
            found[test] = (condition,), constant(_equals(failed, False), BOOL)
        elif condition in test.indices:
            found[test] = test.indices, test.operands[0]
        else:
            found[test] = (condition,), test.operands[1]
    return found


def _tests(score: Scalar) -> Iterator[tuple[Index, Scalar, Scalar]]:
    """Yield a condition, a node that tests it, and what that node is where the condition fails."""
    for node in walk(score):
        if isinstance(node, Guard):
            inside, outside = node.operands
            yield from ((condition, node, outside) for condition in node.indices)
            if len(node.indices) == 1:
                yield -1 - node.indices[0], node, inside
        elif isinstance(node, Call) and node.function in ("less", "less_equal"):
            low, high = map(_position, node.operands)
            if low is not None and high is not None:
                holds = high - low - (node.function == "less")
                yield holds, node, constant(False, BOOL)
                yield -1 - holds, node, constant(True, BOOL)


def _position(node: Scalar) -> Index | None:
    """Return the index that a signed integer equals. A position is taken to fit in 32 bits."""
    if node.dtype.kind != "i" or node.dtype.itemsize < 4:
        return None
    if isinstance(node, Constant | IndexValue):
        return as_index(node)
    if not isinstance(node, Call):
        return None
    match node.function, [_position(x) for x in node.operands]:
        case _, parts if None in parts:
            return None
        case "cast", [x]:
            return x
        case "add" | "subtract" | "multiply" as name, [a, b] if a is not None and b is not None:
            return a + b if name == "add" else a - b if name == "subtract" else a * b
    return None


def _hides(score: Scalar, test: Scalar, failed: Scalar) -> bool:
    """Whether the score is minus infinity, for any finite product, if `test` gives `failed`."""
    done: dict[Scalar, Scalar] = {}

    def visit(node: Scalar) -> Scalar:
        if node is test:
            return visit(failed)
        if node not in done:
            is_call = isinstance(node, Call)
            done[node] = _folded(node, [*map(visit, node.operands)]) if is_call else node
        return done[node]

    return _equals(visit(score), -math.inf)


def _folded(node: Scalar, operands: list[Scalar]) -> Scalar:
    """Return the constant that a call gives for these operands, or else the call itself."""
    assert isinstance(node, Call)
    name, known = node.function, [x for x in operands if isinstance(x, Constant)]
    if name == "select":
        condition, chosen, otherwise = operands
        if isinstance(condition, Constant):
            return chosen if condition.value else otherwise
        return chosen if chosen is otherwise else node
    if len(known) == len(operands):
        arrays = [np.array(x.value, x.dtype) for x in known]
        with np.errstate(all="ignore"):
            if name in CONVERSIONS:
                return constant(CONVERSIONS[name](arrays[0], node.dtype).item(), node.dtype)
            return constant(FUNCTIONS[name](*arrays).item(), node.dtype)
    decisive = {"and": False, "or": True} if node.dtype == BOOL else {"add": -math.inf}
    return next((x for x in known if _equals(x, decisive.get(name))), node)


def _equals(node: Scalar, value: float | None) -> bool:
    return isinstance(node, Constant) and node.value == value
