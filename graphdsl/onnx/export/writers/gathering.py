"""Operators that read, write or order elements by indices."""

from collections.abc import Sequence
from typing import Any

from graphdsl.graph.arguments import as_size
from graphdsl.graph.enums import AxisDirection
from graphdsl.ir.index import product
from graphdsl.ir.tensor import INT64
from graphdsl.onnx.export.draft import Value
from graphdsl.onnx.export.registry import Result, writer


@writer
def take(result: Result, input: Value, indices: Value, axis: int) -> Value:
    return input.apply("Gather", indices.astype(INT64), axis=axis)


@writer
def gather(result: Result, input: Value, indices: Value, axis: int, index_dimensions: int) -> Value:
    return take(result, input, indices, axis).reshape(result.shape)


@writer
def gather_elements(result: Result, input: Value, indices: Value, axis: int) -> Value:
    return input.apply("GatherElements", indices.astype(INT64), axis=axis)


@writer
def gather_nd(
    result: Result,
    input: Value,
    indices: Value,
    input_dimension_count: int | None,
    indices_dimension_count: int | None,
    batch_dimension_count: int,
) -> Value:
    input = with_rank(input, input_dimension_count or input.rank)
    indices = with_rank(indices, indices_dimension_count or indices.rank).astype(INT64)
    slices = input.apply("GatherND", indices, batch_dims=batch_dimension_count)
    has_counts = input_dimension_count or indices_dimension_count
    return slices.reshape(result.shape) if has_counts else slices


def with_rank(value: Value, rank: int) -> Value:
    """`value` with leading 1s dropped or added."""
    return value.fit(((1,) * rank + value.shape)[-rank:])


@writer
def one_hot(result: Result, indices: Value, values: Value, output_length: Any, axis: int) -> Value:
    """A comparison, since engines have OneHot for only a few combinations of types."""
    draft, length = result.draft, result.shape[axis]
    places = draft.emit("Range", *(draft.number(x, INT64) for x in (0, length, 1)))
    places = places.reshape([length, *[1] * (indices.rank - 1 - axis % indices.rank)])
    wanted = indices.astype(INT64)
    wanted = (wanted < 0).apply("Where", wanted + length, wanted)
    return values.fit([2]).apply("Gather", wanted.apply("Equal", places).astype(INT64))


@writer
def reverse_subsequences(result: Result, input: Value, sequence_lengths: Value, axis: int) -> Value:
    order = [*range(input.rank)]
    order.append(order.pop(axis))
    *lanes, size = (input.shape[x] for x in order)
    lengths = sequence_lengths.astype(INT64).apply("Min", result.draft.number(size, INT64))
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
    result: Result, input: Value, indices: Value, updates: Value, axis: int, reduction: str
) -> Value:
    return _scatter("ScatterElements", result, input, indices, updates, reduction, axis=axis)


@writer
def scatter_nd(
    result: Result, input: Value, indices: Value, updates: Value, reduction: str
) -> Value:
    return _scatter("ScatterND", result, input, indices, updates, reduction)


def _scatter(
    kind: str, result: Result, input: Value, indices: Value, updates: Value, how: str, **axis: int
) -> Value:
    operands = indices.astype(INT64), updates.astype(result.dtype)
    reduction = "mul" if how == "multiply" else how
    return input.astype(result.dtype).apply(kind, *operands, reduction=reduction, **axis)


@writer
def top_k(
    result: Result, input: Value, axis: int, k: Any, axis_direction: AxisDirection, index_type: Any
) -> list[Value]:
    count, largest = result.draft.size(as_size(k, "k")), axis_direction is AxisDirection.DECREASING
    return result.draft.emit_several(2, "TopK", input, count, axis=axis, largest=int(largest))
