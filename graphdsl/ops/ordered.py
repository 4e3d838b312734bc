"""Operators that depend on the order of elements: running sums, scatters and top-k."""

import math
from collections.abc import Callable, Iterator, Sequence
from typing import Any, Generic, NamedTuple, TypeVar

from graphdsl.errors import ArgumentTypeError, ShapeError
from graphdsl.graph.arguments import as_axis, as_choice, as_dtype, as_member, as_size
from graphdsl.graph.enums import AxisDirection
from graphdsl.ir.index import Index, ceil_divide, high, maximum, product
from graphdsl.ir.reducers import NOWHERE, Total
from graphdsl.ir.scalar import Assignment, Load, Scalar, call, cast, constant, guard, number, select
from graphdsl.ir.shapes import describe
from graphdsl.ir.tensor import BOOL, INT64, Tensor, computed_as
from graphdsl.ops.core.lowering import (
    Indices,
    expect_offsets_to_fit,
    look_up,
    map_over,
    read,
    reduce_over,
    require,
    same_shape,
    same_size,
    update,
)
from graphdsl.ops.core.operator import operator
from graphdsl.ops.core.outputs import not_a_tensor
from graphdsl.ops.core.promotion import total_type

T = TypeVar("T")

_REDUCTIONS = {"none": "", "add": "add", "multiply": "multiply", "max": "maximum", "min": "minimum"}
_BLOCK = 256
"""Top-k first selects within blocks of at least this many values, which shortens a long axis."""


@not_a_tensor
class TopKOutputs(NamedTuple, Generic[T]):
    values: T
    indices: T


@operator
def cumulative_summation(
    input: Tensor,
    axis: int,
    axis_direction: AxisDirection = AxisDirection.INCREASING,
    has_exclusive_sum: bool = False,
) -> Tensor:
    """The running sum along `axis`. An exclusive one leaves out each element itself.

    Bools and small integers widen, as in `reduce_sum`.
    """
    return _cumulative(input, axis, axis_direction, has_exclusive_sum, "add", 0)


@operator
def cumulative_product(
    input: Tensor,
    axis: int,
    axis_direction: AxisDirection = AxisDirection.INCREASING,
    has_exclusive_product: bool = False,
) -> Tensor:
    """The running product along `axis`. An exclusive one leaves out each element itself.

    Bools and small integers widen, as in `reduce_sum`.
    """
    return _cumulative(input, axis, axis_direction, has_exclusive_product, "multiply", 1)


@operator
def scatter_elements(
    input: Tensor,
    indices: Tensor,
    updates: Tensor,
    axis: int = 0,
    reduction: str = "none",
    out_of_range: str = "raise",
) -> Tensor:
    """A copy of `input` with each update written where its index says along `axis`.

    `reduction` is "none", "add", "multiply", "max" or "min". Updates are made in order, so under
    "none" the last one wins. A negative index counts from the end. One that is still outside is an
    error when the model runs, unless `out_of_range` is "ignore".
    """
    axis = as_axis(axis, len(input.shape))
    message = (
        f"the indices {describe(indices.shape)} and the updates {describe(updates.shape)} must be "
        f"alike, and fit in the input {describe(input.shape)} on every axis but {axis}"
    )
    same_shape(updates.shape, indices.shape, message)
    same_size(len(indices.shape), len(input.shape), message)
    others = zip(_without(input.shape, axis), _without(indices.shape, axis), strict=True)
    require(message, *(limit - size for limit, size in others))
    checked = _is_checked(out_of_range, input.shape[axis], updates)

    def statement(output: Tensor, outer: Indices, step: Indices) -> Scalar:
        source = _with(outer, axis, step[0])
        position = [(read(indices, source), input.shape[axis])]
        value = read(updates, source, input.dtype)
        return _write(
            position, lambda at: Load(output, _with(outer, axis, at[0])), value, reduction, checked
        )

    return update(input, _without(indices.shape, axis), [indices.shape[axis]], statement)


@operator
def scatter_nd(
    input: Tensor,
    indices: Tensor,
    updates: Tensor,
    reduction: str = "none",
    out_of_range: str = "raise",
) -> Tensor:
    """A copy of `input` with slices replaced. The last axis of `indices` holds each one's place.

    `reduction`, repeated places and places outside are as in `scatter_elements`.
    """
    depth = indices.shape[-1] if indices.shape else None
    if not isinstance(depth, int) or depth > len(input.shape):
        raise ShapeError(
            f"the last axis of the indices {describe(indices.shape)} must have a known size, of at "
            f"most the rank of the input {describe(input.shape)}"
        )
    expected = (*indices.shape[:-1], *input.shape[depth:])
    message = f"the updates {describe(updates.shape)} must be {describe(expected)}"
    same_shape(updates.shape, expected, message)
    checked = _is_checked(out_of_range, product(input.shape[:depth]), updates)

    def statement(output: Tensor, inner: Indices, step: Indices) -> Scalar:
        position = [(read(indices, (*step, axis)), input.shape[axis]) for axis in range(depth)]
        value = read(updates, (*step, *inner), input.dtype)
        return _write(position, lambda at: Load(output, (*at, *inner)), value, reduction, checked)

    return update(input, input.shape[depth:], indices.shape[:-1], statement)


@operator
def top_k(
    input: Tensor,
    axis: int,
    k: Any,
    axis_direction: AxisDirection = AxisDirection.DECREASING,
    index_type: Any = "uint32",
) -> TopKOutputs[Tensor]:
    """The `k` largest values along `axis` in order, or the smallest, with their `indices`.

    NaN counts as largest, and the first of a tie comes first. The work for each value grows with
    `k`, up to the length of the axis, so this is not the way to sort a long one.
    """
    axis, count = as_axis(axis, len(input.shape)), as_size(k, "k")
    length, outer, dtype = input.shape[axis], _without(input.shape, axis), as_dtype(index_type)
    require(f"axis {axis} of {describe(input.shape)} has no {count} values", count, length - count)
    if dtype.kind not in "iu":
        raise ArgumentTypeError(f"index_type must be an integer type, not {dtype}")
    expect_offsets_to_fit([length], dtype)
    descending = as_member(axis_direction, AxisDirection, "axis_direction").name == "DECREASING"

    def value(row: Indices, place: Scalar) -> Scalar:
        return look_up(place, length, lambda i: read(input, _with(row, axis, i)))

    def values_at(places: Tensor) -> Tensor:
        return map_over(places.shape, input.dtype, lambda at: value(at[:-1], read(places, at)))

    # Each round keeps the positions of each block's best values. Padding has the place NOWHERE.
    places = map_over((*outer, length), INT64, lambda at: number(at[-1], INT64))
    values = map_over(
        places.shape, input.dtype, lambda at: read(input, _with(at[:-1], axis, at[-1]))
    )
    for block in _block_sizes(length, count):
        places = _select_best(values, places, block, count, descending)
        values = values_at(places)
    best = _select_best(values, places, None, count, descending)

    def place(at: Indices) -> Scalar:
        return read(best, (*_without(at, axis), at[axis]))

    shape = _with(outer, axis, count)
    return TopKOutputs(
        map_over(shape, input.dtype, lambda at: value(_without(at, axis), place(at))),
        map_over(shape, dtype, lambda at: cast(place(at), dtype)),
    )


def _block_sizes(length: Index, count: Index) -> Iterator[int]:
    """Yield the block size of each round before the last. A length with no bound gets two."""
    if isinstance(count, int):
        block, longest = max(_BLOCK, 4 * count), high(length)
        if math.isinf(longest):
            yield from (block, block)
        while block < longest < math.inf:
            yield block
            longest = math.ceil(longest / block) * count


def _select_best(
    values: Tensor, places: Tensor, block: int | None, count: Index, descending: bool
) -> Tensor:
    """Return the input positions of the best `count` values in each block, or else in the row.

    `places` holds each value's position in the input. A value's rank is the number of others in its
    block that beat it, and its position is scattered to that rank.
    """
    *outer, length = places.shape
    blocks, size = (ceil_divide(length, block), block) if block else (1, length)

    def candidate(at: Indices, member: Index) -> tuple[Scalar, Scalar]:
        index = at[len(outer)] * size + member
        source, within = (*at[: len(outer)], index), [length - 1 - index]
        return guard(within, Load(values, source), 0), guard(within, Load(places, source), NOWHERE)

    def is_beaten(at: Indices, rival: Indices) -> Scalar:
        (x, x_place), (y, y_place) = candidate(at, at[-1]), candidate(at, rival[0])
        above, below = _exceeds(y, x), _exceeds(x, y)
        wins, loses = (above, below) if descending else (below, above)
        ahead = select(wins, constant(True, BOOL), select(loses, False, y_place < x_place))
        return cast(call("and", ahead, y_place < NOWHERE), INT64)

    (ranks,) = reduce_over((*outer, blocks, size), [size], Total(INT64), is_beaten)

    def statement(output: Tensor, at: Indices, step: Indices) -> Scalar:
        place = candidate(at, step[0])[1]
        rank = select(place < NOWHERE, read(ranks, (*at, step[0])), NOWHERE)
        row, first = at[:-1], at[-1] * count
        return _write([(rank, count)], lambda i: Load(output, (*row, first + i[0])), place, "none")

    empty = map_over((*outer, blocks * count), INT64, lambda _: constant(NOWHERE, INT64))
    return update(empty, (*outer, blocks), [size], statement)


def _exceeds(a: Scalar, b: Scalar) -> Scalar:
    """`a > b`, in an order that puts NaN above every number."""
    return call("and", call("equal", b, b), call("xor", a <= b, True))


def _cumulative(
    input: Tensor, axis: int, direction: AxisDirection, exclusive: bool, function: str, empty: int
) -> Tensor:
    """Scan along `axis` with the binary `function`, whose identity is `empty`."""
    axis, dtype = as_axis(axis, len(input.shape)), total_type(input.dtype)
    ascending = as_member(direction, AxisDirection, "axis_direction").name == "INCREASING"
    length = input.shape[axis]

    def place(outer: Indices, step: Index) -> Indices:
        return _with(outer, axis, step if ascending else length - 1 - step)

    def term(at: Indices) -> Scalar:
        step = (at[axis] if ascending else length - 1 - at[axis]) - exclusive
        return guard([step], read(input, place(_without(at, axis), step), dtype), empty)

    def statement(output: Tensor, outer: Indices, step: Indices) -> Scalar:
        before, here = (Load(output, place(outer, step[0] + shift)) for shift in (0, 1))
        return Assignment(here, call(function, before, here))

    terms = map_over(input.shape, computed_as(dtype), term)
    totals = update(terms, _without(input.shape, axis), [maximum(length - 1, 0)], statement)
    return map_over(input.shape, dtype, lambda at: read(totals, at))


def _is_checked(out_of_range: str, places: Index, updates: Tensor) -> bool:
    """Whether a scatter reports indices out of range. If so, it needs a place to write to."""
    if checked := as_choice(out_of_range, ("raise", "ignore"), "out_of_range") == "raise":
        require("nothing can be written to an empty axis", (places - 1) * product(updates.shape))
    return checked


def _write(
    position: Sequence[tuple[Scalar, Index]],
    element: Callable[[Indices], Load],
    value: Scalar,
    reduction: str,
    checked: bool = False,
) -> Scalar:
    """Return the assignment that combines `value` into `element(indices)` by `reduction`.

    `position` has an index from data, and a size, for each axis that is addressed. An index out of
    range leaves the tensor unchanged, and makes the run fail if `checked`.
    """
    function = _REDUCTIONS[as_choice(reduction, _REDUCTIONS, "reduction")]
    if value.dtype == BOOL:
        function = {"add": "or", "multiply": "and"}.get(function, function)

    def descend(found: Indices, is_valid: Scalar) -> Scalar:
        if len(found) == len(position):
            old = element(found)
            return Assignment(
                old, select(is_valid, call(function, old, value) if function else value, old)
            )
        index, size = position[len(found)]
        if index.dtype.kind not in "iu":
            raise ArgumentTypeError(f"the indices must be integers, not {index.dtype}")
        index = cast(
            call("minimum", index, NOWHERE) if index.dtype.name == "uint64" else index, INT64
        )
        index = select(index < 0, index + number(size, INT64), index)
        is_valid = call("and", is_valid, call("and", index >= 0, index < number(size, INT64)))
        return look_up(index, size, lambda i: descend((*found, i), is_valid), checked=checked)

    return descend((), constant(True, BOOL))


def _without(values: Sequence[Index], axis: int) -> Indices:
    return (*values[:axis], *values[axis + 1 :])


def _with(values: Sequence[Index], axis: int, value: Index) -> Indices:
    return (*values[:axis], value, *values[axis:])
