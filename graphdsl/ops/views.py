"""Operators that give the same elements another shape, order or type."""

from collections import Counter
from collections.abc import Sequence
from functools import reduce
from typing import Any

import numpy as np

from graphdsl.errors import ShapeError
from graphdsl.graph.arguments import (
    as_axes,
    as_dtype,
    as_integer,
    as_list,
    as_member,
    as_shape,
    as_size,
)
from graphdsl.graph.descriptions import TensorDesc, as_strides, packed_strides, storage_size
from graphdsl.graph.enums import DepthSpaceOrder
from graphdsl.ir.index import Index, Shape, as_extent, product, substitute, total
from graphdsl.ir.scalar import Load, Scalar, call, cast, constant, from_bits, guard, to_bits
from graphdsl.ir.shapes import describe, flatten, unflatten
from graphdsl.ir.tensor import DType, Tensor
from graphdsl.ops.core.lowering import (
    Indices,
    as_sizes,
    current_lowering,
    expect_to_broadcast,
    map_over,
    read,
    require,
    same_size,
)
from graphdsl.ops.core.operator import operator
from graphdsl.ops.core.subscripts import unclipped


@operator
def reshape(input: Tensor, shape: Sequence[Any]) -> Tensor:
    """The same elements in row-major order. One size may be -1, for whatever is left."""
    sizes = [as_size(size, "shape") for size in as_list(shape, "shape")]
    message = f"the input {describe(input.shape)} cannot be reshaped to {describe(sizes)}"
    if sizes.count(-1) == 1 and 0 not in sizes:
        missing = sizes.index(-1)
        # A slice's `max(H - 1, 0)` cancels a target's `H - 1`, which may not be negative.
        have = Counter(x if (x := unclipped(size)) in sizes else size for size in input.shape)
        rest = Counter(sizes[:missing] + sizes[missing + 1 :])
        sizes[missing] = product((have - rest).elements()) // product((rest - have).elements())
    require(message, *sizes)
    same_size(product(input.shape), product(sizes), message)

    def source(at: Indices) -> Scalar:
        if 0 in input.shape:
            return constant(0, input.dtype)  # There is no element to find.
        runs = _matching_runs(input.shape, tuple(sizes))
        parts = (unflatten(flatten(at[new], sizes[new]), input.shape[old]) for old, new in runs)
        return Load(input, tuple(index for part in parts for index in part))

    return map_over(sizes, input.dtype, source)


@operator
def transpose(input: Tensor, axes: Sequence[int] | None = None) -> Tensor:
    """The axes in a new order, which is the reverse one by default."""
    rank = len(input.shape)
    order = list(reversed(range(rank))) if axes is None else as_axes(axes, rank)
    if len(order) != rank:
        raise ShapeError(f"the order {order} must name every axis of {describe(input.shape)}")
    return map_over(
        [input.shape[axis] for axis in order],
        input.dtype,
        lambda at: Load(input, tuple(at[order.index(axis)] for axis in range(rank))),
    )


@operator
def broadcast_to(input: Tensor, shape: Sequence[Any]) -> Tensor:
    """The input repeated along new leading axes and its axes of size 1, as in NumPy."""
    sizes = as_sizes(shape, "shape")
    expect_to_broadcast(input, sizes, "input")
    return map_over(sizes, input.dtype, lambda at: read(input, at))


@operator
def depth_to_space(
    input: Tensor, block_size: int, order: DepthSpaceOrder = DepthSpaceOrder.DEPTH_COLUMN_ROW
) -> Tensor:
    """Move channels of `[N, C, H, W]` into square blocks of pixels.

    With `DEPTH_COLUMN_ROW` the channels are read as `[row, column, channel]`. With
    `COLUMN_ROW_DEPTH` they are `[channel, row, column]`, which is PyTorch's pixel shuffle.
    """
    images, depth, height, width = _pictures(input)
    block = as_integer(block_size, "block_size", 1)
    same_size(depth % block**2, 0, f"{depth} channels do not make blocks of {block} by {block}")
    channels = depth // block**2

    def source(at: Indices) -> Scalar:
        image, channel, y, x = at
        pixel = y % block * block + x % block
        if _channels_first(order):
            return Load(input, (image, channel * block**2 + pixel, y // block, x // block))
        return Load(input, (image, pixel * channels + channel, y // block, x // block))

    return map_over((images, channels, height * block, width * block), input.dtype, source)


@operator
def space_to_depth(
    input: Tensor, block_size: int, order: DepthSpaceOrder = DepthSpaceOrder.DEPTH_COLUMN_ROW
) -> Tensor:
    """Move square blocks of pixels of `[N, C, H, W]` into channels: `depth_to_space` undone."""
    images, channels, height, width = _pictures(input)
    block = as_integer(block_size, "block_size", 1)
    for size in (height, width):
        same_size(size % block, 0, f"{height} by {width} pixels do not make blocks of {block}")

    def source(at: Indices) -> Scalar:
        image, depth, y, x = at
        if _channels_first(order):
            channel, row, column = unflatten(depth, (channels, block, block))
        else:
            row, column, channel = unflatten(depth, (block, block, channels))
        return Load(input, (image, channel, y * block + row, x * block + column))

    shape = (images, channels * block**2, height // block, width // block)
    return map_over(shape, input.dtype, source)


@operator
def reinterpret(
    input: Tensor, new_type: Any, new_size: Sequence[Any], new_strides: Sequence[Any] | None = None
) -> Tensor:
    """View the packed buffer under `input` with other sizes, strides and type, bit for bit.

    The buffer under a strided input is the one bound to it, and the buffer under a reinterpreted
    tensor is the original.
    """
    lowering = current_lowering()
    buffer, _ = lowering.graph.view_of(input)
    dtype, shape = as_dtype(new_type), as_shape(new_size, "new_size")
    strides = as_strides(new_strides, shape)
    needed = storage_size(shape, strides) * dtype.itemsize
    held = product(buffer.shape) * buffer.dtype.itemsize
    require(
        f"the view {describe(shape)} reaches {needed} bytes, but the buffer under the input "
        f"{describe(input.shape)} has {held}",
        held - needed,
    )
    require(f"the view {describe(shape)} has a negative size or stride", *shape, *strides or ())

    def source(at: Indices) -> Scalar:
        if strides is None or strides == packed_strides(shape):
            return _element(buffer, flatten(at, shape), dtype)
        offset = total(i * as_extent(stride) for i, stride in zip(at, strides, strict=True))
        return _element(buffer, offset, dtype)

    result = map_over(shape, dtype, source)
    lowering.views[result] = buffer, TensorDesc(dtype, shape, strides)
    return result


def _pictures(input: Tensor) -> Shape:
    same_size(len(input.shape), 4, f"the input {describe(input.shape)} must be [N, C, H, W]")
    return input.shape


def _channels_first(order: DepthSpaceOrder) -> bool:
    return as_member(order, DepthSpaceOrder, "order") is DepthSpaceOrder.COLUMN_ROW_DEPTH


def _element(buffer: Tensor, offset: Index, dtype: DType) -> Scalar:
    """Load the element at `offset` of `buffer`, whose bytes are read as little-endian `dtype`."""

    def load(index: Index) -> Scalar:
        return Load(buffer, unflatten(index, buffer.shape))

    if 0 in buffer.shape:
        return constant(0, dtype)  # The view is empty too.
    if dtype == buffer.dtype:
        return load(offset)
    old, new = buffer.dtype.itemsize, dtype.itemsize
    word = np.dtype(f"u{new}")
    if new > old:
        count = new // old
        pieces = (cast(to_bits(load(offset * count + i), buffer.dtype), word) for i in range(count))
        shifted = (piece * 256 ** (old * i) for i, piece in enumerate(pieces))
        return from_bits(reduce(lambda a, b: call("or", a, b), shifted), dtype)
    count = old // new
    bits = piece = to_bits(load(offset // count), buffer.dtype)
    for i in range(1, count):
        piece = guard([offset % count - i], bits / 256 ** (new * i), piece)
    return from_bits(cast(piece, word), dtype)


def _matching_runs(old: Shape, new: Shape) -> list[tuple[slice, slice]]:
    """Pair up the groups of axes that hold equally many elements before and after a reshape.

    `[2, 3, 4]` to `[2, 12]` pairs `[2]` with `[2]`, and `[3, 4]` with `[12]`. Axes that the reshape
    leaves alone then get plain indices, with no division. Only a tensor that has elements is read,
    so no axis is taken to be empty.
    """
    plain = {size: x for size in (*old, *new) if (x := unclipped(size)) != size}
    old, new = (tuple(substitute(size, plain) for size in shape) for shape in (old, new))

    def is_boundary(i: int, j: int) -> bool:
        return product(old[:i]) == product(new[:j]) or product(old[i:]) == product(new[j:])

    runs, start = [], (0, 0)
    for i in range(1, len(old)):
        ends = (j for j in range(start[1] + 1, len(new)) if is_boundary(i, j))
        if (j := next(ends, None)) is not None:
            runs.append((slice(start[0], i), slice(start[1], j)))
            start = i, j
    return [*runs, (slice(start[0], None), slice(start[1], None))]
