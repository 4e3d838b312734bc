"""Sorting and top-k. Both are stable, count NaN as the largest value, and take -0.0 as 0.0."""

from typing import Any, Generic, NamedTuple, TypeVar

import graphdsl.limits as limits
from graphdsl.compiler.ordering.permutations import Keys, key_of, smallest_places, sorted_places
from graphdsl.errors import ArgumentTypeError
from graphdsl.graph.arguments import as_axis, as_dtype, as_member, as_size
from graphdsl.graph.enums import AxisDirection
from graphdsl.ir.index import Index
from graphdsl.ir.scalar import Load, Scalar, cast
from graphdsl.ir.shapes import describe
from graphdsl.ir.tensor import INT64, DType, Tensor
from graphdsl.ops.core.lowering import (
    Indices,
    expect_offsets_to_fit,
    look_up,
    map_over,
    replace_axis,
    require,
    with_axis,
    without_axis,
)
from graphdsl.ops.core.operator import operator
from graphdsl.ops.core.outputs import not_a_tensor

T = TypeVar("T")


@not_a_tensor
class TopKOutputs(NamedTuple, Generic[T]):
    values: T
    indices: T


@operator
def sort(
    input: Tensor, axis: int = -1, axis_direction: AxisDirection = AxisDirection.INCREASING
) -> Tensor:
    """The values along `axis` in order. NaN counts as largest."""
    return _ordered(input, axis, None, axis_direction, INT64).values


@operator
def argsort(
    input: Tensor,
    axis: int = -1,
    axis_direction: AxisDirection = AxisDirection.INCREASING,
    index_type: Any = "int64",
) -> Tensor:
    """The indices that put the values along `axis` in order.

    NaN counts as largest, and the first of a tie comes first in either direction.
    """
    return _ordered(input, axis, None, axis_direction, as_dtype(index_type)).indices


@operator
def top_k(
    input: Tensor,
    axis: int,
    k: Any,
    axis_direction: AxisDirection = AxisDirection.DECREASING,
    index_type: Any = "uint32",
) -> TopKOutputs[Tensor]:
    """The `k` largest values along `axis` in order, or the smallest, with their `indices`.

    NaN counts as largest, and the first of a tie comes first.
    """
    return _ordered(input, axis, as_size(k, "k"), axis_direction, as_dtype(index_type))


def _ordered(
    input: Tensor, axis: int, k: Index | None, direction: AxisDirection, index_type: DType
) -> TopKOutputs[Tensor]:
    """Return the first `k` values along `axis` in order, or else all, with their indices."""
    axis = as_axis(axis, len(input.shape))
    length, named = input.shape[axis], f"axis {axis} of {describe(input.shape)}"
    count = length if k is None else k
    require(f"{named} has no {count} values", count, length - count)
    require(f"{named} is too long to sort: the limit is {limits.SORTED:,}", limits.SORTED - length)
    if index_type.kind not in "iu":
        raise ArgumentTypeError(f"index_type must be an integer type, not {index_type}")
    expect_offsets_to_fit([length], index_type)
    descending = as_member(direction, AxisDirection, "axis_direction").name == "DECREASING"

    def key(row: Indices, i: Index) -> Scalar:
        return key_of(Load(input, with_axis(row, axis, i)), input.dtype, descending)

    keys = Keys(without_axis(input.shape, axis), length, 8 * input.dtype.itemsize, key)
    places = sorted_places(keys) if count == length else smallest_places(keys, count)

    def place(at: Indices) -> Scalar:
        return places(without_axis(at, axis), at[axis])

    def value(at: Indices) -> Scalar:
        return look_up(place(at), length, lambda i: Load(input, replace_axis(at, axis, i)))

    shape = replace_axis(input.shape, axis, count)
    return TopKOutputs(
        map_over(shape, input.dtype, value),
        map_over(shape, index_type, lambda at: cast(place(at), index_type)),
    )
