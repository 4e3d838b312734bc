"""Operators that depend on the order of elements: running sums and scatters."""

from collections.abc import Callable, Sequence

from graphdsl.compiler.ordering.scans import parallel_scan, serial_scan
from graphdsl.errors import ArgumentTypeError, ShapeError
from graphdsl.graph.arguments import as_axis, as_choice, as_member
from graphdsl.graph.enums import AxisDirection
from graphdsl.ir.index import Index, product
from graphdsl.ir.reducers import NOWHERE
from graphdsl.ir.scalar import Assignment, Load, Scalar, call, cast, constant, guard, number, select
from graphdsl.ir.shapes import describe
from graphdsl.ir.tensor import BOOL, INT64, Tensor, is_float
from graphdsl.ops.core.lowering import (
    Indices,
    look_up,
    map_over,
    read,
    replace_axis,
    require,
    same_shape,
    same_size,
    update,
    with_axis,
    without_axis,
)
from graphdsl.ops.core.operator import operator
from graphdsl.ops.core.promotion import total_type

_REDUCTIONS = {"none": "", "add": "add", "multiply": "multiply", "max": "maximum", "min": "minimum"}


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
    others = zip(without_axis(input.shape, axis), without_axis(indices.shape, axis), strict=True)
    require(message, *(limit - size for limit, size in others))
    checked = _is_checked(out_of_range, input.shape[axis], updates)

    def statement(output: Tensor, outer: Indices, step: Indices) -> Scalar:
        source = with_axis(outer, axis, step[0])
        position = [(read(indices, source), input.shape[axis])]
        value = read(updates, source, input.dtype)
        return _write(
            position,
            lambda at: Load(output, with_axis(outer, axis, at[0])),
            value,
            reduction,
            checked,
        )

    return update(input, without_axis(indices.shape, axis), [indices.shape[axis]], statement)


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


def _cumulative(
    input: Tensor, axis: int, direction: AxisDirection, exclusive: bool, function: str, empty: int
) -> Tensor:
    """Scan along `axis` with the binary `function`, whose identity is `empty`."""
    axis, dtype = as_axis(axis, len(input.shape)), total_type(input.dtype)
    ascending = as_member(direction, AxisDirection, "axis_direction").name == "INCREASING"

    def in_order(at: Indices) -> Indices:
        return at if ascending else replace_axis(at, axis, input.shape[axis] - 1 - at[axis])

    def term(at: Indices) -> Scalar:
        step = at[axis] - exclusive
        return guard([step], read(input, in_order(replace_axis(at, axis, step)), dtype), empty)

    # A block's own product of floats may overflow where the running one is tiny or 0.
    scan = serial_scan if function == "multiply" and is_float(dtype) else parallel_scan
    totals = scan(input.shape, axis, function, term)
    if ascending and totals.dtype == dtype:
        return totals
    return map_over(input.shape, dtype, lambda at: Load(totals, in_order(at)))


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
    range makes the run fail if `checked`, and else leaves the tensor unchanged.
    """
    function = _REDUCTIONS[as_choice(reduction, _REDUCTIONS, "reduction")]
    if value.dtype == BOOL:
        function = {"add": "or", "multiply": "and"}.get(function, function)

    def descend(found: Indices, is_valid: Scalar) -> Scalar:
        if len(found) == len(position):
            old = element(found)
            new = call(function, old, value) if function else value
            return Assignment(old, new if checked else select(is_valid, new, old))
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
