"""Operators that read, write or order elements by indices."""

from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import numpy as np

from graphdsl.graph.arguments import as_size
from graphdsl.graph.enums import AxisDirection
from graphdsl.ir.index import Index, product
from graphdsl.ir.shapes import estimate
from graphdsl.ir.tensor import BOOL, INT32, INT64
from graphdsl.onnx.exporter.graph import Value
from graphdsl.onnx.exporter.registry import Result, writer


@writer
def take(result: Result, input: Value, indices: Value, axis: int, out_of_range: str) -> Value:
    size = result.graph.number(input.shape[axis], INT64)
    return input.apply("Gather", _gathered(indices, size, out_of_range), axis=axis)


@writer
def gather(
    result: Result,
    input: Value,
    indices: Value,
    axis: int,
    index_dimensions: int,
    out_of_range: str,
) -> Value:
    return take(result, input, indices, axis, out_of_range).reshape(result.shape)


@writer
def gather_elements(
    result: Result, input: Value, indices: Value, axis: int, out_of_range: str
) -> Value:
    size = result.graph.number(input.shape[axis], INT64)
    return input.apply("GatherElements", _gathered(indices, size, out_of_range), axis=axis)


def _gathered(indices: Value, sizes: Value, out_of_range: str) -> Value:
    """Return int64 indices, clamped if that is asked for, since ONNX's gathers do not clamp."""
    return _clamped(indices, sizes) if out_of_range == "clamp" else indices.astype(INT64)


def _clamped(indices: Value, sizes: Value) -> Value:
    if indices.dtype == np.uint64:
        indices = indices.apply("Min", sizes.astype(indices.dtype))
    return indices.astype(INT64).apply("Max", sizes * -1).apply("Min", sizes - 1)


@writer
def gather_nd(
    result: Result,
    input: Value,
    indices: Value,
    input_dimension_count: int | None,
    indices_dimension_count: int | None,
    batch_dimension_count: int,
    out_of_range: str,
) -> Value:
    input = with_rank(input, input_dimension_count or input.rank)
    indices = with_rank(indices, indices_dimension_count or indices.rank)
    sizes = result.graph.sizes(input.shape[batch_dimension_count:][: estimate(indices.shape[-1])])
    indices = _gathered(indices, sizes, out_of_range)
    slices = input.apply("GatherND", indices, batch_dims=batch_dimension_count)
    has_counts = input_dimension_count or indices_dimension_count
    return slices.reshape(result.shape) if has_counts else slices


def with_rank(value: Value, rank: int) -> Value:
    """Return `value` with leading axes of size 1 dropped or added, to give it this rank."""
    return value.fit(((1,) * rank + value.shape)[-rank:])


@writer
def one_hot(result: Result, indices: Value, values: Value, output_length: Any, axis: int) -> Value:
    """Write a comparison, since engines have OneHot for only a few combinations of types."""
    graph, length = result.graph, result.shape[axis]
    places = graph.emit("Range", *(graph.number(x, INT64) for x in (0, length, 1)))
    places = places.reshape([length, *[1] * (indices.rank - 1 - axis % indices.rank)])
    wanted = indices.astype(INT64)
    wanted = (wanted < 0).apply("Where", wanted + length, wanted)
    return values.fit([2]).apply("Gather", wanted.apply("Equal", places).astype(INT64))


@writer
def reverse_subsequences(result: Result, input: Value, sequence_lengths: Value, axis: int) -> Value:
    order = [*range(input.rank)]
    order.append(order.pop(axis))
    *lanes, size = (input.shape[x] for x in order)
    lengths = sequence_lengths.astype(INT64).apply("Min", result.graph.number(size, INT64))
    lengths = lengths.expand(1 if x == order[-1] else n for x, n in enumerate(input.shape))
    rows = input.apply("Transpose", perm=order).reshape([product(lanes), size])
    rows = rows.apply(
        "ReverseSequence", lengths.reshape([product(lanes)]), batch_axis=0, time_axis=1
    )
    return rows.reshape([*lanes, size]).apply("Transpose", perm=_inverse(order))


def _inverse(order: Sequence[int]) -> list[int]:
    return [order.index(axis) for axis in range(len(order))]


@writer
def scatter_elements(
    result: Result,
    input: Value,
    indices: Value,
    updates: Value,
    axis: int,
    reduction: str,
    out_of_range: str,
) -> Value:
    if out_of_range == "ignore":
        size = result.graph.number(input.shape[axis], INT64)
        indices = _is_inside(indices, size).apply("Where", _from_start(indices, size), size)
    scatter = partial(_scatter, "ScatterElements", result, indices, updates, reduction, axis=axis)
    return _with_spare(input, axis, scatter) if out_of_range == "ignore" else scatter(input)


@writer
def scatter_nd(
    result: Result, input: Value, indices: Value, updates: Value, reduction: str, out_of_range: str
) -> Value:
    graph, depth = result.graph, indices.shape[-1]
    if is_ignoring := out_of_range == "ignore" and depth != 0:
        assert isinstance(depth, int)
        sizes, spare = (
            graph.sizes(x) for x in (input.shape[:depth], [input.shape[0], *[0] * (depth - 1)])
        )
        inside = _is_inside(indices, sizes).astype(INT64).apply("ReduceMin", graph.sizes([-1]))
        indices = (inside > 0).apply("Where", _from_start(indices, sizes), spare)
    scatter = partial(_scatter, "ScatterND", result, indices, updates, reduction)
    return _with_spare(input, 0, scatter) if is_ignoring else scatter(input)


def _scatter(
    kind: str, result: Result, indices: Value, updates: Value, how: str, input: Value, **axis: int
) -> Value:
    operands = indices.astype(INT64), updates.astype(result.dtype)
    reduction = "mul" if how == "multiply" else how
    return input.astype(result.dtype).apply(kind, *operands, reduction=reduction, **axis)


def _is_inside(indices: Value, sizes: Value) -> Value:
    return _clamped(indices, sizes).apply("Equal", indices.astype(INT64))


def _from_start(indices: Value, sizes: Value) -> Value:
    return indices.astype(INT64).apply("Mod", sizes)


def _with_spare(input: Value, axis: int, scatter: Callable[[Value], Value]) -> Value:
    """Scatter with one more slice along `axis`, which takes the updates that are to be ignored."""

    def first(value: Value, count: Index) -> Value:
        return value.apply("Slice", *(input.graph.sizes([x]) for x in (0, count, axis)))

    return first(scatter(input.apply("Concat", first(input, 1), axis=axis)), input.shape[axis])


@writer
def top_k(
    result: Result, input: Value, axis: int, k: Any, axis_direction: AxisDirection, index_type: Any
) -> list[Value]:
    return _first_in_order(input, axis, as_size(k, "k"), axis_direction)


@writer
def sort(result: Result, input: Value, axis: int, axis_direction: AxisDirection) -> Value:
    return _first_in_order(input, axis, input.shape[axis], axis_direction)[0]


@writer
def argsort(
    result: Result, input: Value, axis: int, axis_direction: AxisDirection, index_type: Any
) -> Value:
    return _first_in_order(input, axis, input.shape[axis], axis_direction)[1]


def _first_in_order(input: Value, axis: int, count: Index, direction: AxisDirection) -> list[Value]:
    graph, largest = input.graph, int(direction is AxisDirection.DECREASING)
    numbers = input.astype(INT32) if input.dtype == BOOL else input
    return graph.emit_several(2, "TopK", numbers, graph.size(count), axis=axis, largest=largest)
