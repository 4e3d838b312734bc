"""Operators that cut tensors, extend them and put them side by side."""

import builtins
import itertools
from collections.abc import Sequence
from typing import Any, Literal, TypeAlias, assert_never

from graphdsl.errors import ShapeError
from graphdsl.graph.arguments import as_array, as_axis, as_list, as_member, as_number, as_size
from graphdsl.graph.enums import PaddingMode
from graphdsl.ir.index import Index, ceil_divide, high, maximum, minimum, total
from graphdsl.ir.scalar import Load, Scalar, guard
from graphdsl.ir.shapes import describe
from graphdsl.ir.tensor import Tensor
from graphdsl.ops.core.lowering import (
    Indices,
    as_sizes,
    concatenate,
    expect_rank,
    map_over,
    read,
    replace_axis,
    require,
    same_size,
)
from graphdsl.ops.core.operator import operator
from graphdsl.ops.core.promotion import common_type
from graphdsl.ops.core.sliding import read_padded
from graphdsl.ops.core.subscripts import as_step, expand_ellipsis, from_start, resolve_slice

_CopyingMode: TypeAlias = Literal[
    PaddingMode.EDGE, PaddingMode.REFLECTION, PaddingMode.SYMMETRIC, PaddingMode.WRAP
]


@operator
def slice(
    input: Tensor,
    input_window_offsets: Sequence[Any],
    input_window_sizes: Sequence[Any],
    input_window_strides: Sequence[int],
) -> Tensor:
    """Every `stride`-th element of a window. A negative stride starts from the window's end."""
    offsets = _each_axis(input, as_sizes(input_window_offsets, "offsets"), "input_window_offsets")
    sizes = _each_axis(input, as_sizes(input_window_sizes, "sizes"), "input_window_sizes")
    strides = [as_step(x) for x in _each_axis(input, input_window_strides, "input_window_strides")]
    windows = list(zip(offsets, sizes, strides, strict=True))
    require(
        f"a window of {describe(sizes)} at {describe(offsets)} reaches outside the input "
        f"{describe(input.shape)}",
        *(
            limit - offset - size
            for limit, (offset, size, _) in zip(input.shape, windows, strict=True)
        ),
    )
    starts = [offset if stride > 0 else offset + size - 1 for offset, size, stride in windows]

    def source(at: Indices) -> Scalar:
        return Load(input, tuple(a + i * b for a, i, b in zip(starts, at, strides, strict=True)))

    shape = [ceil_divide(size, abs(stride)) for _, size, stride in windows]
    return map_over(shape, input.dtype, source)


@operator
def _subscript(input: Tensor, key: Any) -> Tensor:
    """`input[key]`: NumPy's integers, slices, `None` and `...`. Slices clip, as Python's do."""
    shape: list[Index] = []
    picks: list[tuple[Index, int, int]] = []  # For each input axis: start, step and result axis.
    for item in expand_ellipsis(key, input.shape):
        if item is None:
            shape.append(1)
            continue
        size = input.shape[len(picks)]
        if isinstance(item, builtins.slice):
            start, step, count = resolve_slice(item, size)
            picks.append((start, step, len(shape)))
            shape.append(count)
        else:
            index = from_start(item, size)
            message = f"{item!r} reaches outside axis {len(picks)} of {describe(input.shape)}"
            require(message, index, size - 1 - index)
            picks.append((index, 0, 0))

    def source(at: Indices) -> Scalar:
        return Load(input, tuple(start + (step and step * at[axis]) for start, step, axis in picks))

    return map_over(shape, input.dtype, source)


@operator
def padding(
    input: Tensor,
    padding_mode: PaddingMode,
    padding_value: float,
    start_padding: Sequence[Any],
    end_padding: Sequence[Any],
) -> Tensor:
    """Extend every axis. By mode, `[1, 2, 3]` with two more at its end becomes:

    `CONSTANT` `[1, 2, 3, v, v]` for the `padding_value` v, `EDGE` `[1, 2, 3, 3, 3]`, `REFLECTION`
    `[1, 2, 3, 2, 1]`, `SYMMETRIC` `[1, 2, 3, 3, 2]` and `WRAP` `[1, 2, 3, 1, 2]`.

    A negative amount crops that end, and a symbolic one may change sign between runs. The modes
    that copy elements copy from what the cropping leaves.
    """
    mode = as_member(padding_mode, PaddingMode, "padding_mode")
    before, after = (
        [as_size(amount, what) for amount in _each_axis(input, amounts, what)]
        for amounts, what in [(start_padding, "start_padding"), (end_padding, "end_padding")]
    )
    axes = list(zip(input.shape, before, after, strict=True))
    shape = [total(axis) for axis in axes]
    require(
        f"padding by {describe(before)} and {describe(after)} crops more than the input "
        f"{describe(input.shape)} has",
        *(shape if mode is PaddingMode.CONSTANT else (uncropped(*axis)[1] for axis in axes)),
    )
    as_number(padding_value, "padding_value")

    def source(at: Indices) -> Scalar:
        shifted = [index - start for index, start in zip(at, before, strict=True)]
        if mode is PaddingMode.CONSTANT:
            fill = as_array(padding_value, "padding_value", input.dtype).item()
            return read_padded(input, (), shifted, fill, input.dtype)
        return read(input, [_source(i, *axis, mode) for i, axis in zip(shifted, axes, strict=True)])

    return map_over(shape, input.dtype, source)


@operator
def join(input: Sequence[Tensor], axis: int) -> Tensor:
    """Put tensors side by side along `axis`."""
    shape = list(input[0].shape)
    axis = as_axis(axis, len(shape))
    shapes = ", ".join(describe(part.shape) for part in input)
    message = f"the shapes {shapes} must agree on every axis but {axis}"
    for part in input:
        same_size(len(part.shape), len(shape), message)
        for other in set(range(len(shape))) - {axis}:
            shape[other] = same_size(shape[other], part.shape[other], message)
    shape[axis] = total(part.shape[axis] for part in input)
    dtype = common_type(*(part.dtype for part in input))

    def converted(part: Tensor) -> Tensor:
        return map_over(part.shape, dtype, lambda at: read(part, at, dtype))

    return concatenate([x if x.dtype == dtype else converted(x) for x in input], axis, shape)


@operator
def split(input: Tensor, axis: int, output_axis_sizes: Sequence[Any]) -> list[Tensor]:
    """Cut `axis` into consecutive parts of these sizes, which gives a list."""
    axis = as_axis(axis, len(input.shape))
    sizes = as_sizes(output_axis_sizes, "output_axis_sizes")
    message = f"the sizes {describe(sizes)} must add up to axis {axis} of {describe(input.shape)}"
    require(message, len(sizes) - 1)
    same_size(total(sizes), input.shape[axis], message)

    def part(start: Index, size: Index) -> Tensor:
        return map_over(
            replace_axis(input.shape, axis, size),
            input.dtype,
            lambda at: Load(input, replace_axis(at, axis, start + at[axis])),
        )

    return list(map(part, itertools.accumulate(sizes, initial=0), sizes))


@operator
def tile(input: Tensor, repeats: Sequence[Any]) -> Tensor:
    """Repeat the whole input along each axis, as many times as `repeats` says."""
    counts = _each_axis(input, as_sizes(repeats, "repeats"), "repeats")

    def source(at: Indices) -> Scalar:
        return Load(input, tuple(i % size for i, size in zip(at, input.shape, strict=True)))

    shape = [size * count for size, count in zip(input.shape, counts, strict=True)]
    return map_over(shape, input.dtype, source)


@operator
def upper_triangle(input: Tensor, offset: Any = 0) -> Tensor:
    """The matrices in the last two axes, kept where `column - row >= offset` and else 0."""
    return _triangle(input, offset, 1)


@operator
def lower_triangle(input: Tensor, offset: Any = 0) -> Tensor:
    """The matrices in the last two axes, kept where `column - row <= offset` and else 0."""
    return _triangle(input, offset, -1)


def _triangle(input: Tensor, offset: Any, side: int) -> Tensor:
    expect_rank(input, 2)
    shift = as_size(offset, "offset")
    return map_over(
        input.shape,
        input.dtype,
        lambda at: guard([side * (at[-1] - at[-2] - shift)], Load(input, at), 0),
    )


def _each_axis(input: Tensor, values: Any, what: str) -> list[Any]:
    given = as_list(values, what)
    if len(given) != len(input.shape):
        raise ShapeError(f"{what} {given} needs a value for each axis of {describe(input.shape)}")
    return given


def uncropped(size: Index, before: Index, after: Index) -> tuple[Index, Index]:
    """Return the start and the length of what is left of an axis after negative padding."""
    start = maximum(-before, 0)
    return start, size - start - maximum(-after, 0)


def _source(index: Index, size: Index, before: Index, after: Index, mode: _CopyingMode) -> Index:
    """Return the input index that a padded element copies, for padding of either sign."""
    start, length = uncropped(size, before, after)
    return start + _fold(index - start, length, maximum(before, 0), maximum(after, 0), mode)


def _fold(index: Index, size: Index, before: Index, after: Index, mode: _CopyingMode) -> Index:
    """Map an index that may lie in the padding to the index of the element that it copies."""
    if before == after == 0:
        return index
    edge = minimum(before + after, 1)  # A run that adds nothing needs no element to copy.
    require("an empty axis has no edge to pad with", size - edge)
    match PaddingMode.EDGE if size == 1 else mode:
        case PaddingMode.EDGE:
            return minimum(maximum(index, 0), size - 1)
        case PaddingMode.WRAP:
            return index % size
        case PaddingMode.SYMMETRIC:
            return minimum(index % (2 * size), 2 * size - 1 - index % (2 * size))
        case PaddingMode.REFLECTION:
            return _reflect(index, size, before, after)
        case unknown:
            assert_never(unknown)


def _reflect(index: Index, size: Index, before: Index, after: Index) -> Index:
    period = 2 * (size - 1)
    if isinstance(size, int) and max(high(before), high(after)) >= size:
        return minimum(index % period, period - index % period)
    require(
        f"reflecting by {before} and {after} needs a longer axis than {size}",
        *(size - minimum(before + after, 1) - amount for amount in (before, after)),
    )
    return minimum(maximum(index, -index), period - index)
