"""Pooling over the last axes of a tensor."""

from collections.abc import Sequence
from typing import Any, Generic, NamedTuple, TypeVar

from graphdsl.errors import ShapeError
from graphdsl.graph.arguments import as_shape
from graphdsl.ir.index import maximum, minimum, product
from graphdsl.ir.reducers import NOWHERE, FirstLargest, Largest, Total, lowest
from graphdsl.ir.scalar import Scalar, guard, number
from graphdsl.ir.shapes import describe, flatten, inside
from graphdsl.ir.tensor import INT64, UINT32, Tensor, computed_as
from graphdsl.ops.lowering import Indices, expect_float, map_over, read, reduce_over, require
from graphdsl.ops.operator import operator
from graphdsl.ops.sliding import Slide, expect_to_fit, read_padded, slides

T = TypeVar("T")


class MaxPoolingOutputs(NamedTuple, Generic[T]):
    values: T
    indices: T | None
    """None unless `output_indices` was set."""


@operator
def max_pooling(
    input: Tensor,
    window_sizes: Sequence[Any],
    strides: Sequence[int] = (),
    start_padding: Sequence[int] = (),
    end_padding: Sequence[int] = (),
    dilations: Sequence[int] = (),
    output_indices: bool = False,
) -> MaxPoolingOutputs[Tensor]:
    """The largest value in each window, as `.values`. Strides default to 1.

    `.indices` are uint32 offsets into the whole flattened input; the first of a tie wins.
    """
    pool = _Pool(input, window_sizes, strides, dilations, start_padding, end_padding)
    dtype = computed_as(input.dtype)

    def value(at: Indices, taps: Indices) -> Scalar:
        return pool.read(at, taps, lowest(dtype))

    def offset(at: Indices, taps: Indices) -> Scalar:
        source = (*at[: pool.leading], *pool.source(at, taps))
        within = inside(source, input.shape)
        return guard(within, number(flatten(source, input.shape), INT64), NOWHERE)

    indices = None
    if output_indices:
        largest, places = reduce_over(pool.shape, pool.window, FirstLargest(dtype), value, offset)
        indices = map_over(pool.shape, UINT32, lambda at: read(places, at, UINT32))
    else:
        (largest,) = reduce_over(pool.shape, pool.window, Largest(dtype), value)
    return MaxPoolingOutputs(
        map_over(pool.shape, input.dtype, lambda at: read(largest, at)), indices
    )


@operator
def average_pooling(
    input: Tensor,
    strides: Sequence[int],
    window_sizes: Sequence[Any],
    start_padding: Sequence[int] = (),
    end_padding: Sequence[int] = (),
    include_padding: bool = False,
) -> Tensor:
    """The mean of each window. Padding counts as zeros if `include_padding` is set."""
    expect_float(input)
    pool = _Pool(input, window_sizes, strides, (), start_padding, end_padding)
    dtype = computed_as(input.dtype)
    (sums,) = reduce_over(pool.shape, pool.window, Total(dtype), lambda at, t: pool.read(at, t, 0))

    def mean(at: Indices) -> Scalar:
        counts = [
            axis.window
            if include_padding or axis.before == axis.after == 0
            else minimum(axis.source(step, axis.window), axis.size)
            - maximum(axis.source(step, 0), 0)
            for axis, step in zip(pool.axes, at[pool.leading :], strict=True)
        ]
        return read(sums, at) / number(product(counts), dtype)

    return map_over(pool.shape, input.dtype, mean)


class _Pool:
    def __init__(self, input: Tensor, window_sizes: Any, *geometry: Any) -> None:
        self.input = input
        self.window = as_shape(window_sizes, "window_sizes")
        self.leading = len(input.shape) - len(self.window)
        if self.leading < 0 or not self.window:
            raise ShapeError(
                f"the window {describe(self.window)} must have a size for each picture axis of "
                f"the input {describe(input.shape)}"
            )
        self.axes: list[Slide] = slides(input, self.window, *geometry)
        expect_to_fit(input, self.axes)
        require(
            f"the padding must be smaller than the window {describe(self.window)}, or some "
            "windows would hold nothing",
            *(axis.span - 1 - max(axis.before, axis.after) for axis in self.axes),
        )
        self.shape = (*input.shape[: self.leading], *(axis.steps for axis in self.axes))

    def source(self, at: Indices, taps: Indices) -> Indices:
        steps = zip(self.axes, at[self.leading :], taps, strict=True)
        return tuple(axis.source(step, tap) for axis, step, tap in steps)

    def read(self, at: Indices, taps: Indices, fill: float) -> Scalar:
        leading = at[: self.leading]
        return read_padded(self.input, leading, self.source(at, taps), fill, self.input.dtype)
