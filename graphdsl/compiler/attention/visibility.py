"""Works out which keys a query can see, from the formula for its scores.

A causal mask or a sliding window is a test of positions somewhere in that formula. Each such test
is assumed to fail in turn. If the formula then folds to minus infinity, the test bounds the keys.
"""

import math
import operator
from collections.abc import Callable, Iterator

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
    call,
    constant,
    is_call,
    replaced,
    walk,
)
from graphdsl.ir.shapes import Conditions
from graphdsl.ir.tensor import BOOL

_LARGEST_OFFSET, _LARGEST_STEP = 2**30, 2**8
"""With larger numbers, a position might wrap round as a scalar, or overflow as an index."""
_ARITHMETIC: dict[str, Callable[..., Index]] = {
    "cast": lambda x: x,
    "negate": operator.neg,
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
}
_DECISIVE: dict[str, dict[str, float]] = {
    "b": {"and": False, "or": True},
    "i": {"multiply": 0},
    "f": {"add": -math.inf, "minimum": -math.inf},
}
"""For each kind of element, the operand that a function returns whatever the other one is."""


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
        is_line = variables(rest - slope * row).isdisjoint({row, j, *bound}) and _is_modest(rest)
        if abs(step) == 1 and is_line and step * slope <= 0 and _hides(score, test, failed):
            if step == 1:
                begin = maximum(begin, -rest)
            else:
                end = minimum(end, rest + 1)
    return begin, end


def with_plain_tests(score: Scalar) -> Scalar:
    """Return `score` with each `abs(distance) < width` of positions as two tests, one a side."""
    sides: dict[Scalar, Scalar] = {}
    for node in (x for x in walk(score) if is_call(x, "less", "less_equal")):
        low, high = node.operands
        size = low if is_call(low, "abs") else high
        if is_call(size, "abs") and _position(distance := size.operands[0], {}) is not None:
            tests = (replaced(node, {size: x}) for x in (distance, -distance))
            sides[node] = call("and" if size is low else "or", *tests)
    return replaced(score, sides)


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
    positions: dict[Scalar, Index | None] = {}
    for node in walk(score):
        if isinstance(node, Guard):
            inside, outside = node.operands
            yield from ((condition, node, outside) for condition in node.indices)
            if len(node.indices) == 1:
                yield -1 - node.indices[0], node, inside
        elif is_call(node, "less", "less_equal"):
            low, high = (_position(x, positions) for x in node.operands)
            if low is not None and high is not None:
                holds = high - low - (node.function == "less")
                yield holds, node, constant(False, BOOL)
                yield -1 - holds, node, constant(True, BOOL)


def _position(node: Scalar, done: dict[Scalar, Index | None]) -> Index | None:
    """Return the index that a signed integer equals, or None. `done` remembers the answers."""
    if node in done or node.dtype.kind != "i" or node.dtype.itemsize < 4:
        return done.get(node)
    index = as_index(node) if isinstance(node, Constant | IndexValue) else None
    if isinstance(node, Call) and node.function in _ARITHMETIC:
        parts = [_position(x, done) for x in node.operands]
        index = None if None in parts else _ARITHMETIC[node.function](*parts)
    done[node] = index if index is not None and _is_modest(index) else None
    return done[node]


def _is_modest(index: Index) -> bool:
    steps, offset = split_terms(index)
    return abs(offset) < _LARGEST_OFFSET and all(abs(x) < _LARGEST_STEP for x in steps.values())


def _hides(score: Scalar, test: Scalar, failed: Scalar) -> bool:
    """Whether the score is minus infinity, for any finite product, if `test` gives `failed`."""
    done: dict[Scalar, Scalar] = {}

    def visit(node: Scalar) -> Scalar:
        if node is test:
            return visit(failed)
        if node not in done:
            may_fold = isinstance(node, Call)
            done[node] = _folded(node, [*map(visit, node.operands)]) if may_fold else node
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
    if name == "subtract" and (_equals(operands[0], -math.inf) or _equals(operands[1], math.inf)):
        return constant(-math.inf, node.dtype)
    decisive = _DECISIVE.get(node.dtype.kind, {}).get(name)
    return next((x for x in known if _equals(x, decisive)), node)


def _equals(node: Scalar, value: float | None) -> bool:
    return isinstance(node, Constant) and node.value == value
