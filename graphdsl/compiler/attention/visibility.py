"""Works out which keys a query can see, from the formula for its scores.

A causal mask or a sliding window is a test of positions somewhere in that formula. Each such test
is assumed to fail in turn. If the formula then folds to minus infinity, the test bounds the keys.

Exporters write the lowest finite number in place of minus infinity. That gives a key no weight only
beside a key with an ordinary score, so it bounds the keys only if every row is sure to have one.
"""

import functools
import math
import operator
from collections.abc import Callable, Iterator, Mapping

import numpy as np

from graphdsl.ir.functions import CONVERSIONS, FUNCTIONS
from graphdsl.ir.index import (
    Index,
    Variable,
    maximum,
    minimum,
    never_negative,
    split_terms,
    variables,
)
from graphdsl.ir.scalar import (
    Call,
    Constant,
    Guard,
    IndexValue,
    Load,
    Lookup,
    Scalar,
    as_index,
    at,
    call,
    constant,
    is_call,
    replaced,
    walk,
)
from graphdsl.ir.shapes import Conditions
from graphdsl.ir.tensor import BOOL

_VERY_LOW = -1e30
"""An ordinary score is lost when it is added to this, and has all the weight beside it."""
_LARGEST_OFFSET, _LARGEST_STEP = 2**30, 2**8
"""With larger numbers, a position might wrap round as a scalar, or overflow as an index."""
_ARITHMETIC: dict[str, Callable[..., Index]] = {
    "cast": lambda x: x,
    "negate": operator.neg,
    "add": operator.add,
    "subtract": operator.sub,
    "multiply": operator.mul,
}
_DECISIVE = {("and", "b"): False, ("or", "b"): True, ("multiply", "i"): 0}
"""For a function and a kind of element, the operand that it returns whatever the other one is."""


def visible_keys(score: Scalar, row: Variable, j: Variable) -> tuple[Index, Index]:
    """Return the first key that may have any weight, and the end of such keys.

    For a causal mask they are 0 and `row + 1`. Neither falls as `row` rises.
    """
    begin: Index = 0
    end = j.extent
    floor = _VERY_LOW if _always_sees_a_key(score, row, j) else -math.inf
    bound = {x.variable for x in walk(score) if isinstance(x, Lookup)}
    for condition, test, failed in _tests(score):
        terms = split_terms(condition)[0]
        step, slope = terms.get(j, 0), terms.get(row, 0)
        rest = condition - step * j
        is_line = variables(rest - slope * row).isdisjoint({row, j, *bound}) and _is_modest(rest)
        if abs(step) == 1 and is_line and step * slope <= 0 and _hides(score, test, failed, floor):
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
    for condition, test, failed in (x for x in _tests(score) if _hides(score, *x[1:], _VERY_LOW)):
        if not isinstance(test, Guard):
            found[test] = (condition,), constant(failed is constant(False, BOOL), BOOL)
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


def _always_sees_a_key(score: Scalar, row: Variable, j: Variable) -> bool:
    """Whether every row's first key, or else its own, has a score that no mask lowers."""
    for key in [0, row.index] if never_negative(j.extent - row.extent) else [0]:
        there = at(score, [j], [key])
        outcomes = {test: x for holds, test, x in _tests(there) if never_negative(-1 - holds)}
        if not any(map(_may_mask, walk(_assuming(there, outcomes, -math.inf)))):
            return True
    return False


def _may_mask(node: Scalar) -> bool:
    if isinstance(node, Constant):
        return node.dtype.kind == "f" and not abs(node.value) < math.sqrt(-_VERY_LOW)
    return isinstance(node, Load) and any(size != 1 for size in node.tensor.shape)


def _hides(score: Scalar, test: Scalar, failed: Scalar, floor: float) -> bool:
    """Whether the score is at most `floor`, for any ordinary product, if `test` gives `failed`."""
    return _is_at_most(_assuming(score, {test: failed}, floor), floor)


def _assuming(score: Scalar, outcomes: Mapping[Scalar, Scalar], floor: float) -> Scalar:
    """Fold a score with these outcomes of its tests. A number up to `floor` swallows any other."""

    @functools.cache
    def visit(node: Scalar) -> Scalar:
        if node in outcomes:
            return visit(outcomes[node])
        return (
            _folded(node, [*map(visit, node.operands)], floor) if isinstance(node, Call) else node
        )

    return visit(score)


def _folded(node: Call, operands: list[Scalar], floor: float) -> Scalar:
    """Return a call with these operands, or what it gives if some of them decide that."""
    name, known = node.function, [x for x in operands if isinstance(x, Constant)]
    if name == "select" and isinstance(operands[0], Constant):
        return operands[1] if operands[0].value else operands[2]
    if name == "select" and operands[1] is operands[2]:
        return operands[1]
    if len(known) == len(operands):
        arrays = [np.array(x.value, x.dtype) for x in known]
        with np.errstate(all="ignore"):
            if name in CONVERSIONS:
                return constant(CONVERSIONS[name](arrays[0], node.dtype).item(), node.dtype)
            return constant(FUNCTIONS[name](*arrays).item(), node.dtype)
    for operand in known:
        if operand.value == _DECISIVE.get((name, node.dtype.kind)):
            return operand
        if name in ("add", "subtract"):
            is_taken_away = name == "subtract" and operand is operands[1]
            if (term := -operand.value if is_taken_away else operand.value) <= floor:
                return constant(term, node.dtype)
    return node.rebuild(operands, ())


def _is_at_most(node: Scalar, value: float) -> bool:
    return isinstance(node, Constant) and node.value <= value
