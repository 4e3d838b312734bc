"""Operators that find elements, so that the sizes of their results come from the data."""

import math
from collections.abc import Sequence
from dataclasses import replace
from typing import Generic, NamedTuple, TypeVar

import graphdsl.limits as limits
from graphdsl.compiler.ordering.compaction import select_where
from graphdsl.compiler.ordering.permutations import Keys, key_of, permuted, sorted_places
from graphdsl.graph.arguments import as_axis
from graphdsl.ir.index import Index, Shape, product
from graphdsl.ir.reducers import Total
from graphdsl.ir.scalar import Load, Scalar, call, cast, constant, guard, number
from graphdsl.ir.shapes import describe, unflatten
from graphdsl.ir.tensor import BOOL, INT64, Tensor, is_float
from graphdsl.ops.core.lowering import (
    Indices,
    look_up,
    loop,
    map_over,
    measure,
    reduce_over,
    replace_axis,
    require,
    with_axis,
    without_axis,
)
from graphdsl.ops.core.operator import operator
from graphdsl.ops.core.outputs import not_a_tensor

T = TypeVar("T")


@not_a_tensor
class UniqueOutputs(NamedTuple, Generic[T]):
    values: T
    indices: T
    inverse_indices: T
    counts: T


@operator
def non_zero(input: Tensor) -> Tensor:
    """The int64 coordinates of the elements that are not 0, in row-major order.

    The result has a row for each axis, and a column for each element that is found:

        rows, columns = dml.non_zero(scores > 0.5)
    """
    shape, dtype = input.shape, input.dtype

    def is_set(_: Indices, place: Index) -> Scalar:
        value = _nth(input, place)
        if dtype == BOOL:
            return value
        return _differ(key_of(value, dtype), key_of(constant(0, dtype), dtype))

    found = select_where((), product(shape), is_set)
    count = measure(found.count(()))
    places = found.places(count)

    def coordinate(at: Indices) -> Scalar:
        place = places((), at[1])
        if len(shape) < 2 or 0 in shape:
            return place
        return look_up(place, product(shape), lambda i: coordinate_of(i, shape, at[0]))

    return map_over((len(shape), count), INT64, coordinate)


@operator
def unique(
    input: Tensor, axis: int | None = None, sorted: bool = True, equal_nan: bool = True
) -> UniqueOutputs[Tensor]:
    """The distinct elements, or the distinct slices along `axis`, sorted or in order of appearance.

    `indices` says where each of `values` first appears, and `counts` how often. For each element or
    slice of the input, `inverse_indices` has its place in `values`. All three are int64 vectors.
    -0.0 equals 0.0. NaN comes last, and equals another NaN if `equal_nan`.
    """
    if axis is None:
        flat, axis = input, 0
        input = map_over([product(flat.shape)], flat.dtype, lambda at: _nth(flat, at[0]))
    axis = as_axis(axis, len(input.shape))
    length, rest, dtype = input.shape[axis], without_axis(input.shape, axis), input.dtype
    require(
        f"{describe(input.shape)} is too long to sort: the limit is {limits.SORTED:,}",
        limits.SORTED - length,
    )

    def key(column: Indices, place: Index) -> Scalar:
        if 0 in rest:
            return key_of(constant(0, dtype), dtype)
        return key_of(Load(input, with_axis(unflatten(column[0], rest), axis, place)), dtype)

    nan = key_of(constant(math.nan, dtype), dtype) if is_float(dtype) and not equal_nan else None
    groups = _groups(Keys((product(rest),), length, 8 * dtype.itemsize, key), nan)
    firsts, inverse, counts = groups if sorted else _by_appearance(*groups)

    def value(at: Indices) -> Scalar:
        first = Load(firsts, (at[axis],))
        return look_up(first, length, lambda i: Load(input, replace_axis(at, axis, i)))

    values = map_over(replace_axis(input.shape, axis, firsts.shape[0]), input.dtype, value)
    return UniqueOutputs(values, firsts, inverse, counts)


def coordinate_of(place: Index, shape: Shape, axis: Index) -> Scalar:
    """Return the coordinate on `axis` of the element that has this place in row-major order."""
    value: Scalar = constant(0, INT64)
    for each, index in enumerate(unflatten(place, shape)):
        value = guard([axis - each], number(index, INT64), value)
    return value


def _sorted_slices(keys: Keys) -> Tensor:
    """Return the places of the slices in lexicographic order. Each row of keys is one column.

    A stable sort by each column in turn, from the last, leaves them so.
    """
    (width,), length = keys.rows, keys.length
    if width == 1:
        places = sorted_places(replace(keys, rows=(), at=lambda _, i: keys.at((0,), i)))
        return map_over([length], INT64, lambda at: places((), at[0]))

    def sort_by_column(step: Index, before: Sequence[Tensor]) -> list[Tensor]:
        def key(_: Indices, i: Index) -> Scalar:
            return keys.at_place((width - 1 - step,), Load(before[0], (i,)))

        places = sorted_places(replace(keys, rows=(), at=key))
        return [map_over([length], INT64, lambda at: _taken(before[0], places((), at[0])))]

    start = map_over([length], INT64, lambda at: number(at[0], INT64))
    (history,) = loop(width, [start], sort_by_column)
    return map_over([length], INT64, lambda at: Load(history, (width, *at)))


def _groups(keys: Keys, unequal: Scalar | None) -> tuple[Tensor, Tensor, Tensor]:
    """Return `unique`'s three vectors, in sorted order. The key `unequal` differs from itself."""
    order, length = _sorted_slices(keys), keys.length

    def differs(at: Indices, column: Indices) -> Scalar:
        mine, earlier = (keys.at_place(column, Load(order, (at[0] - x,))) for x in (0, 1))
        is_new = _differ(mine, earlier)
        is_new = is_new if unequal is None else call("or", is_new, call("equal", mine, unequal))
        return guard([at[0] - 1], cast(is_new, INT64), 0)

    (changes,) = reduce_over([length], keys.rows, Total(INT64), differs)
    heads = select_where((), length, lambda _, i: guard([i - 1], Load(changes, (i,)) > 0, True))
    count = measure(heads.count(()))
    starts = heads.places(count)

    def size(at: Indices) -> Scalar:
        end = guard([count - 2 - at[0]], starts((), at[0] + 1), number(length, INT64))
        return end - starts((), at[0])

    def group(_: Indices, i: Index) -> Scalar:
        return guard([length - 2 - i], heads.before((), i + 1), number(count, INT64)) - 1

    inverse = permuted((), length, INT64, lambda _, i: Load(order, (i,)), group)
    return (
        map_over([count], INT64, lambda at: _taken(order, starts((), at[0]))),
        map_over([length], INT64, lambda at: inverse((), at[0])),
        map_over([count], INT64, size),
    )


def _by_appearance(
    firsts: Tensor, inverse: Tensor, counts: Tensor
) -> tuple[Tensor, Tensor, Tensor]:
    """Renumber the groups in the order of their first members."""
    (length,), (count,) = inverse.shape, firsts.shape

    def first_like(i: Index) -> Scalar:
        return _taken(firsts, Load(inverse, (i,)))

    heads = select_where((), length, lambda _, i: call("equal", first_like(i), number(i, INT64)))
    places = heads.places(count)
    return (
        map_over([count], INT64, lambda at: places((), at[0])),
        map_over(
            [length],
            INT64,
            lambda at: look_up(first_like(at[0]), length, lambda i: heads.before((), i)),
        ),
        map_over([count], INT64, lambda at: _taken(counts, _taken(inverse, places((), at[0])))),
    )


def _nth(tensor: Tensor, place: Index) -> Scalar:
    """Return the element that has this place in row-major order."""
    if 0 in tensor.shape:
        return constant(0, tensor.dtype)
    return Load(tensor, unflatten(place, tensor.shape))


def _taken(vector: Tensor, place: Scalar) -> Scalar:
    return look_up(place, vector.shape[0], lambda i: Load(vector, (i,)))


def _differ(a: Scalar, b: Scalar) -> Scalar:
    return call("xor", a, b) > 0
