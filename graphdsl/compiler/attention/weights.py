"""Writes the sum of a row's weights times its values in terms of an online softmax's state.

The kernel sums `exp(score - largest) * value` before it knows the total. So whatever else a weight
is made of, such as the division by that total, has to be the same for all the keys of its row.
"""

import functools
import math
from dataclasses import dataclass

from graphdsl.ir.scalar import (
    Constant,
    Load,
    Scalar,
    Slot,
    call,
    cast,
    constant,
    is_call,
    replaced,
    select,
    walk,
)
from graphdsl.ir.tensor import BOOL, FLOAT16, FLOAT32, bfloat16

STATE = LARGEST, TOTAL, SUM = tuple(Slot(x, FLOAT32) for x in ("largest", "total", "sum"))
"""Stand for the outputs of an `Attention`, at one row and column."""

_TRUE_LARGEST = select(call("equal", TOTAL, 0), -math.inf, LARGEST)
"""`LARGEST` itself is never less than the lowest finite number."""
_NEVER = constant(False, BOOL)


@dataclass(frozen=True)
class Softmax:
    """A softmax's parts. If it is an operator, and not written by hand, it has no pivot."""

    exponential: Scalar
    """`exp(score - pivot)`."""
    total: Load
    score: Scalar
    largest: Scalar | None = None
    pivot: Scalar | None = None
    """An expression of `largest`, such as its maximum with a sink's score."""

    def statistics(self) -> dict[Scalar, Scalar]:
        """Return the loads of the total and the largest score, in terms of `STATE`."""
        largest = {} if self.largest is None else {self.largest: _TRUE_LARGEST}
        return {self.total: self.rescaled(TOTAL), **largest}

    def rescaled(self, sum: Scalar) -> Scalar:
        """Turn a sum of `exp(score - LARGEST)` into one of `exp(score - pivot)`.

        In a row that sees no key, that may subtract minus infinity from itself, and so give NaN.
        """
        if self.largest is None or self.pivot is None:
            return sum
        pivot = replaced(self.pivot, {self.largest: _TRUE_LARGEST})
        return sum * call("exp", _TRUE_LARGEST - pivot)


def weighted_sum(weight: Scalar, softmax: Softmax) -> Scalar | None:
    """Return the sum over the keys of `weight * value`, if `weight` is linear in the exponential.

    So `exponential / total` gives `SUM / TOTAL`. A cast of the weights to 16 bits is dropped, as
    they are normalised only after they have been multiplied.
    """
    exponential, known = (
        softmax.exponential,
        softmax.statistics() | _tests_of_shares(weight, softmax),
    )

    @functools.cache
    def linear(node: Scalar) -> Scalar | None:
        node = _unrounded(node)
        if node is exponential or (isinstance(node, Constant) and node.value == 0):
            return softmax.rescaled(SUM) if node is exponential else node
        if is_call(node, "select"):
            if known.get(node.operands[0]) is _NEVER:
                return linear(node.operands[2])
            is_linear = [False, True, True]
        elif is_call(node, "divide", "multiply"):
            is_swapped = is_call(node, "multiply") and exponential not in walk(node.operands[0])
            is_linear = [not is_swapped, is_swapped]
        else:
            return None
        pairs = zip(node.operands, is_linear, strict=True)
        parts = [linear(x) if is_term else replaced(x, known) for x, is_term in pairs]
        found = [x for x in parts if x is not None]
        return node.rebuild(found, ()) if len(found) == len(parts) else None

    return linear(weight)


def _tests_of_shares(weight: Scalar, softmax: Softmax) -> dict[Scalar, Scalar]:
    """Return the outcome of each test of the softmax for NaN or infinity, as `nan_to_num` makes.

    It is never infinite. It is NaN throughout a row whose total is NaN or 0, and nowhere else.
    """
    exponential, total = softmax.exponential, softmax.total
    is_plain = softmax.pivot is softmax.largest
    shares = {exponential / total, exponential * (1 / total)} if is_plain else set()
    outcomes: dict[Scalar, Scalar] = {}
    for test in (x for x in walk(weight) if is_call(x, "equal")):
        left, right = map(_unrounded, test.operands)
        size = _unrounded(left.operands[0]) if is_call(left, "abs", "negate") else left
        if left is right and left in shares:
            outcomes[test] = TOTAL > 0
        elif size in shares and isinstance(right, Constant) and math.isinf(right.value):
            outcomes[test] = _NEVER
    return outcomes


def _unrounded(node: Scalar) -> Scalar:
    """Return `x` for a cast of `x` to a 16-bit float, and any other node as it is."""
    is_from_bits = [x.dtype.kind for x in node.operands] == ["u"]
    for x in (x for x in walk(node) if is_from_bits and x.dtype == FLOAT32):
        if any(cast(x, dtype) is node for dtype in (FLOAT16, bfloat16())):
            return _unrounded(x)
    return node
