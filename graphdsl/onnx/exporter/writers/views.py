"""Operators that only move elements."""

import builtins
from collections.abc import Sequence
from dataclasses import replace
from typing import Any

from graphdsl.graph.arguments import as_shape, as_size
from graphdsl.graph.descriptions import packed_strides
from graphdsl.graph.enums import DepthSpaceOrder, PaddingMode
from graphdsl.ir.index import Index, low, maximum, product
from graphdsl.ir.tensor import INT64
from graphdsl.onnx.exporter.graph import Inexpressible, OnnxGraph, Value
from graphdsl.onnx.exporter.registry import Result, writer
from graphdsl.ops.core.subscripts import expand_ellipsis, from_start, resolve_slice
from graphdsl.ops.slicing import uncropped

_PADDING_MODES = {
    PaddingMode.EDGE: "edge",
    PaddingMode.REFLECTION: "reflect",
    PaddingMode.WRAP: "wrap",
}


@writer
def reshape(result: Result, input: Value, shape: Any) -> Value:
    return input.fit(result.shape)


@writer
def reinterpret(
    result: Result, input: Value, new_type: Any, new_size: Any, new_strides: Any
) -> Value:
    strides = as_shape(new_strides or (), "new_strides") or packed_strides(result.shape)
    if result.dtype != input.dtype or product(result.shape) != product(input.shape):
        raise Inexpressible("it changes the type or the number of elements")
    axes = zip(result.shape, strides, packed_strides(result.shape), strict=True)
    if any(size != 1 and stride != packed for size, stride, packed in axes):
        raise Inexpressible("ONNX tensors have no strides")
    return input.fit(result.shape)


@writer
def transpose(result: Result, input: Value, axes: Sequence[int] | None) -> Value:
    return input.apply("Transpose", perm=[axis % input.rank for axis in axes] if axes else None)


@writer
def broadcast_to(result: Result, input: Value, shape: Any) -> Value:
    return input.expand(result.shape)


@writer
def tile(result: Result, input: Value, repeats: Sequence[Any]) -> Value:
    return input.apply("Tile", result.graph.sizes(as_shape(repeats, "repeats")))


@writer
def join(result: Result, input: list[Value], axis: int) -> Value:
    return result.graph.emit("Concat", *(x.astype(result.dtype) for x in input), axis=axis)


@writer
def split(result: Result, input: Value, axis: int, output_axis_sizes: Sequence[Any]) -> list[Value]:
    sizes = result.graph.sizes(as_shape(output_axis_sizes, "output_axis_sizes"))
    return result.graph.emit_several(len(output_axis_sizes), "Split", input, sizes, axis=axis)


@writer
def slice(
    result: Result,
    input: Value,
    input_window_offsets: Sequence[Any],
    input_window_sizes: Sequence[Any],
    input_window_strides: Sequence[int],
) -> Value:
    offsets = as_shape(input_window_offsets, "offsets")
    sizes = as_shape(input_window_sizes, "sizes")
    windows = zip(offsets, sizes, input_window_strides, result.shape, strict=True)
    return _slice(input, [(at if by > 0 else at + size - 1, by, n) for at, size, by, n in windows])


@writer
def subscript(result: Result, input: Value, key: Any) -> Value:
    items = (item for item in expand_ellipsis(key, input.shape) if item is not None)
    runs = [
        resolve_slice(item, size)
        if isinstance(item, builtins.slice)
        else (from_start(item, size), 1, 1)
        for item, size in zip(items, input.shape, strict=True)
    ]
    cut = _slice(input, runs)
    return cut if tuple(count for *_, count in runs) == result.shape else cut.reshape(result.shape)


def _slice(input: Value, runs: Sequence[tuple[Index, int, Index]]) -> Value:
    """Slice `input` by a start, a step and a count for each axis."""
    forwards, reversed_axes = [], []
    for axis, (start, step, count) in enumerate(runs):
        # Slice reads a negative end from the back, so a backward run is cut forwards and reversed.
        if step < 0:
            start = 0 if count == 0 else start + step * (count - 1)
            reversed_axes.append(axis)
        if (start, abs(step), count) != (0, 1, input.shape[axis]):
            forwards.append((start, start + abs(step) * count, axis, abs(step)))
    backwards = [(-1, -(2**63), axis, -1) for axis in reversed_axes]
    for rows in (forwards, backwards):
        if rows:
            input = input.apply("Slice", *map(input.graph.sizes, zip(*rows, strict=True)))
    return input


@writer
def padding(
    result: Result,
    input: Value,
    padding_mode: PaddingMode,
    padding_value: float,
    start_padding: Sequence[Any],
    end_padding: Sequence[Any],
) -> Value:
    before, after = ([as_size(x, "padding") for x in side] for side in (start_padding, end_padding))
    pads = [maximum(x, 0) for x in before + after]
    # ONNX does not say how negative pads meet positive ones, so cropping is a Slice of its own.
    if padding_mode is PaddingMode.CONSTANT:
        fill = result.graph.number(padding_value, input.dtype)
        whole = input.apply("Pad", result.graph.sizes(pads), fill, mode="constant")
        shape = tuple(size + sum(pads[axis :: input.rank]) for axis, size in enumerate(input.shape))
        runs = [(maximum(-x, 0), 1, size) for x, size in zip(before, result.shape, strict=True)]
        return _slice(replace(whole, shape=shape), runs)
    kept = list(map(uncropped, input.shape, before, after))
    x, lengths = _slice(input, [(start, 1, n) for start, n in kept]), [n for _, n in kept]
    # Pad has no symmetric mode, and engines reflect only by less than the length of an axis.
    is_long = any(low(pad - n) >= 0 and pad != 0 for pad, n in zip(pads, lengths * 2, strict=True))
    repeats_edge = padding_mode is PaddingMode.SYMMETRIC
    if not repeats_edge and not (padding_mode is PaddingMode.REFLECTION and is_long):
        return x.apply("Pad", result.graph.sizes(pads), mode=_PADDING_MODES[padding_mode])
    for axis, length in enumerate(lengths):
        if (sides := pads[axis :: input.rank]) != [0, 0]:
            x = x.apply("Gather", _mirrored(result.graph, length, sides, repeats_edge), axis=axis)
    return x


def _mirrored(graph: OnnxGraph, length: Index, sides: Sequence[Index], repeats_edge: bool) -> Value:
    """Return the index that each element of a padded axis copies."""
    bounds = -sides[0], length + sides[1], 1
    period = graph.number(maximum(2 * (length - (not repeats_edge)), 1), INT64)
    places = graph.emit("Range", *(graph.number(x, INT64) for x in bounds)).apply("Mod", period)
    return places.apply("Min", period - int(repeats_edge) - places)


@writer
def depth_to_space(result: Result, input: Value, block_size: int, order: DepthSpaceOrder) -> Value:
    mode = "DCR" if order is DepthSpaceOrder.DEPTH_COLUMN_ROW else "CRD"
    return input.apply("DepthToSpace", blocksize=block_size, mode=mode)


@writer
def space_to_depth(result: Result, input: Value, block_size: int, order: DepthSpaceOrder) -> Value:
    if order is DepthSpaceOrder.DEPTH_COLUMN_ROW:
        return input.apply("SpaceToDepth", blocksize=block_size)
    height, width = result.shape[2:]
    blocks = input.reshape((*input.shape[:2], height, block_size, width, block_size))
    return blocks.apply("Transpose", perm=[0, 1, 3, 5, 2, 4]).reshape(result.shape)


@writer
def upper_triangle(result: Result, input: Value, offset: Any) -> Value:
    return input.apply("Trilu", result.graph.number(as_size(offset, "offset"), INT64), upper=1)


@writer
def lower_triangle(result: Result, input: Value, offset: Any) -> Value:
    return input.apply("Trilu", result.graph.number(as_size(offset, "offset"), INT64), upper=0)
