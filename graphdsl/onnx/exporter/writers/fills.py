"""Operators that make a tensor from sizes and numbers."""

from typing import Any

from graphdsl.graph.arguments import as_size
from graphdsl.ir.index import product
from graphdsl.ir.tensor import INT64, computed_as, is_float
from graphdsl.onnx.exporter.graph import Value
from graphdsl.onnx.exporter.registry import Result, writer


@writer
def shape_of(result: Result, input: Value) -> Value:
    return input.apply("Shape")


@writer
def size_from(result: Result, input: Value) -> Value:
    size = input.astype(INT64).fit(())
    result.graph.define(result.sizes[0], size)
    return size


@writer
def fill_value_constant(result: Result, value: Any, **_: Any) -> Value:
    return result.graph.number(value, result.dtype).expand(result.shape)


@writer
def fill_value_sequence(result: Result, value_start: Any, value_delta: Any, **_: Any) -> Value:
    graph = result.graph
    places = graph.emit("Range", *(graph.number(x, INT64) for x in (0, product(result.shape), 1)))
    dtype = computed_as(result.dtype) if is_float(result.dtype) else INT64
    values: Value = places.astype(dtype) * value_delta + value_start
    return values.reshape(result.shape)


@writer
def diagonal_matrix(result: Result, offset: Any, value: Any, **_: Any) -> Value:
    shift = result.graph.number(as_size(offset, "offset"), INT64)
    filled = fill_value_constant(result, value)
    return filled.apply("Trilu", shift, upper=1).apply("Trilu", shift, upper=0)
