"""Inclusive scans: the running totals of terms along one axis, under "add" or "multiply".

Each takes a function from an element's indices to its term, and returns the tensor of the totals
up to and including each term.
"""

from collections.abc import Callable
from typing import TypeAlias

from graphdsl.ir.building import (
    Indices,
    map_over,
    reduce_over,
    replace_axis,
    update,
    with_axis,
    without_axis,
)
from graphdsl.ir.index import Shape, ceil_divide, high, maximum, minimum
from graphdsl.ir.primitives import previous
from graphdsl.ir.reducers import Product, Total
from graphdsl.ir.scalar import Assignment, Load, Scalar, call, cast, guard
from graphdsl.ir.tensor import FLOAT64, Tensor, is_float

Elements: TypeAlias = Callable[[Indices], Scalar]

_BLOCK = 1024
"""How many terms one thread totals. It is fixed, so rounding cannot depend on the threads."""


def serial_scan(shape: Shape, axis: int, function: str, term: Elements) -> Tensor:
    """Scan each row from its start to its end. Only separate rows run in parallel."""

    def statement(output: Tensor, outer: Indices, step: Indices) -> Scalar:
        at = with_axis(outer, axis, step[0])
        return _step(Load(output, at), function, term(at), step)

    dtype = term((0,) * len(shape)).dtype
    return update((shape, dtype), without_axis(shape, axis), [shape[axis]], statement)


def parallel_scan(shape: Shape, axis: int, function: str, term: Elements) -> Tensor:
    """Scan blocks of each row in parallel, and then give each the total of those before it.

    A block's last result is exactly what the next starts from, so a sum of terms that are not
    negative never falls.
    """
    length = shape[axis]
    if high(length) <= _BLOCK:
        return serial_scan(shape, axis, function, term)
    blocks = replace_axis(shape, axis, ceil_divide(length, _BLOCK))
    dtype = term((0,) * len(shape)).dtype
    if not is_float(dtype):
        return _reduce_then_scan(shape, axis, function, term)

    def statement(output: Tensor, block: Indices, step: Indices) -> Scalar:
        at = replace_axis(block, axis, block[axis] * _BLOCK + step[0])
        assignment = _step(Load(output, at), function, term(at), step)
        return guard([length - 1 - at[axis]], assignment, 0)

    within = update((shape, dtype), blocks, [minimum(length, _BLOCK)], statement)

    def previous_total(block: Indices) -> Scalar:
        """In float64, so that no error grows with the length."""
        last = block[axis] * _BLOCK - 1
        identity = -0.0 if function == "add" else 1  # Adding 0.0 would turn -0.0 into 0.0.
        return guard([last], cast(Load(within, replace_axis(block, axis, last)), FLOAT64), identity)

    carries = serial_scan(blocks, axis, function, previous_total)

    def total(at: Indices) -> Scalar:
        before = Load(carries, replace_axis(at, axis, at[axis] // _BLOCK))
        return cast(call(function, before, cast(Load(within, at), FLOAT64)), dtype)

    return map_over(shape, dtype, total)


def _reduce_then_scan(shape: Shape, axis: int, function: str, term: Elements) -> Tensor:
    """Total the blocks first, so that each result is stored once. Only integers total exactly."""
    length, dtype = shape[axis], term((0,) * len(shape)).dtype
    count, reducer = ceil_divide(length, _BLOCK), (Total if function == "add" else Product)(dtype)
    earlier = replace_axis(shape, axis, maximum(count - 1, 0))

    def element(block: Indices, step: Indices) -> Indices:
        return replace_axis(block, axis, block[axis] * _BLOCK + step[0])

    (totals,) = reduce_over(earlier, [_BLOCK], reducer, lambda *at: term(element(*at)))
    carries = serial_scan(earlier, axis, function, lambda at: Load(totals, at))

    def statement(output: Tensor, block: Indices, step: Indices) -> Scalar:
        at, before = element(block, step), replace_axis(block, axis, block[axis] - 1)
        carry = guard([before[axis]], Load(carries, before), reducer.start()[0])
        total = call(function, guard([step[0] - 1], previous(dtype), carry), term(at))
        return guard([length - 1 - at[axis]], Assignment(Load(output, at), total), 0)

    blocks = replace_axis(shape, axis, count)
    return update((shape, dtype), blocks, [minimum(length, _BLOCK)], statement)


def _step(target: Load, function: str, term: Scalar, step: Indices) -> Scalar:
    """Return the assignment of `term`, combined after the first step with the total so far."""
    total = call(function, previous(term.dtype), term)
    return Assignment(target, guard([step[0] - 1], total, term))
