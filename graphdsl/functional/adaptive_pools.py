"""Pooling to a given size.

Along an axis of `size` elements, window `i` of `count` runs from `floor(i * size / count)` to
`ceil((i + 1) * size / count)`. Where `count` divides `size`, that is an ordinary pooling. Otherwise
the windows differ in length, and their elements are gathered.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from graphdsl.errors import ShapeError
from graphdsl.functional.arguments import arange, each_axis, expect_rank, layer, require
from graphdsl.graph.arguments import is_list
from graphdsl.ir.index import Index, ceil_divide, maximum, product
from graphdsl.ir.shapes import describe
from graphdsl.ir.tensor import computed_as
from graphdsl.ops import library as dml
from graphdsl.ops.core.expression import Expression
from graphdsl.ops.core.promotion import float_type

OutputSize = Index | Sequence[Index | None]
"""None keeps the size of its axis."""


@layer
def adaptive_avg_pool1d(input: Expression, output_size: OutputSize) -> Expression:
    """Average `[N, C, L]` in windows that are chosen to give `output_size`."""
    return adaptive_average(input, _counts(1, input, output_size))


@layer
def adaptive_avg_pool2d(input: Expression, output_size: OutputSize) -> Expression:
    """Average `[N, C, H, W]` in windows that are chosen to give `output_size`."""
    return adaptive_average(input, _counts(2, input, output_size))


@layer
def adaptive_avg_pool3d(input: Expression, output_size: OutputSize) -> Expression:
    """Average `[N, C, D, H, W]` in windows that are chosen to give `output_size`."""
    return adaptive_average(input, _counts(3, input, output_size))


@layer
def adaptive_max_pool1d(
    input: Expression, output_size: OutputSize, return_indices: bool = False
) -> Any:
    """Like `adaptive_avg_pool1d`, with the largest values, or a pair of those and their places."""
    return _adaptive_largest(input, _counts(1, input, output_size), return_indices)


@layer
def adaptive_max_pool2d(
    input: Expression, output_size: OutputSize, return_indices: bool = False
) -> Any:
    """Like `adaptive_avg_pool2d`, with the largest values, or a pair of those and their places."""
    return _adaptive_largest(input, _counts(2, input, output_size), return_indices)


@layer
def adaptive_max_pool3d(
    input: Expression, output_size: OutputSize, return_indices: bool = False
) -> Any:
    """Like `adaptive_avg_pool3d`, with the largest values, or a pair of those and their places."""
    return _adaptive_largest(input, _counts(3, input, output_size), return_indices)


def adaptive_average(input: Expression, counts: Sequence[Index]) -> Expression:
    """Average the last axes of `input` down to `counts` elements each."""
    if window := _even_window(input, counts):
        return dml.average_pooling(input, **window)
    dtype = float_type(input.dtype)
    means = input.astype(computed_as(dtype))
    # One axis at a time, so that the largest sum takes whole rows.
    for axis, count in enumerate(counts, -len(counts)):
        taps, (windows,) = _gathered(means, [count], later_axes=-1 - axis)
        means = (
            dml.reduce_sum(dml.where(windows.taps < windows.lengths, taps, 0), axis, keepdims=True)
            / windows.lengths
        )
        means = means.reshape(*means.shape[:axis], *means.shape[len(means.shape) + axis + 1 :])
    return means.astype(dtype)


@dataclass(frozen=True)
class _Windows:
    """The windows along one axis, in shapes that broadcast with the elements that they gather."""

    starts: Expression
    lengths: Expression
    taps: Expression
    """0, 1, 2 and so on, up to the length of the longest window."""


def _counts(axes: int, input: Expression, output_size: Any) -> list[Index]:
    expect_rank(input, "input", axes + 1, axes + 2)
    picture = input.shape[-axes:]
    if is_list(output_size):
        if len(given := list(output_size)) != axes:
            raise ShapeError(f"output_size {given} must be one size, or have {axes}")
        output_size = [size if x is None else x for x, size in zip(given, picture, strict=True)]
    return each_axis(output_size, "output_size", axes)


def _even_window(input: Expression, counts: Sequence[Index]) -> dict[str, Any] | None:
    """Return the keywords of an ordinary pooling that gives `counts`, or None if there is none."""
    picture = input.shape[-len(counts) :]
    message = f"cannot pool {describe(picture)} to {describe(counts)}: one of them is empty"
    require(message, *(size - 1 for size in (*picture, *counts)))
    if all(count == 1 for count in counts):
        return {"window_sizes": picture, "strides": []}
    lengths = [1 if x == count else x // count for x, count in zip(picture, counts, strict=True)]
    rows = zip(lengths, counts, picture, strict=True)
    if all(isinstance(length, int) and length * count == size for length, count, size in rows):
        return {"window_sizes": lengths, "strides": lengths}
    return None


def _gathered(
    input: Expression, counts: Sequence[Index], later_axes: int = 0
) -> tuple[Expression, list[_Windows]]:
    """Replace each of the axes before the last `later_axes` by two: its windows, and their taps.

    A short window repeats its last element, which changes neither its largest nor its first.
    """
    windows = []
    for place, count in enumerate(counts):
        later = [1, 1] * (len(counts) - 1 - place) + [1] * later_axes
        axis = place - len(counts) - later_axes
        size = input.shape[axis]
        edges = arange(input, count, 1, step=size)
        starts = edges // count
        lengths = (edges + (size + count - 1)) // count - starts
        taps = arange(input, ceil_divide(size + count - 1, maximum(count, 1)))
        input = dml.take(input, starts + dml.minimum(taps, lengths - 1), axis, "clamp")
        windows.append(_Windows(*(x.reshape(*x.shape, *later) for x in (starts, lengths, taps))))
    return input, windows


def _tap_axes(counts: Sequence[Index]) -> list[int]:
    return list(range(1 - 2 * len(counts), 0, 2))


def _adaptive_largest(input: Expression, counts: Sequence[Index], return_indices: bool) -> Any:
    if (window := _even_window(input, counts)) and not return_indices:
        return dml.max_pooling(input, **window).values
    taps, windows = _gathered(input, counts)
    values = dml.reduce_max(taps, _tap_axes(counts))
    if not return_indices:
        return values
    chosen = dml.argmax(taps, _tap_axes(counts), keepdims=True)
    longest = [axis.taps.shape[0] for axis in windows]
    offsets: Any = 0
    for place, (axis, size) in enumerate(zip(windows, input.shape[-len(counts) :], strict=True)):
        tap = chosen // product(longest[place + 1 :]) % longest[place]
        offsets = axis.starts + tap + offsets * size
    return values, offsets.reshape(values.shape)
