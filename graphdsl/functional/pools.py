"""Pooling with windows of a given size."""

import math
from collections.abc import Sequence
from typing import Any

from graphdsl.builder import builder_of
from graphdsl.errors import ArgumentError, ShapeError
from graphdsl.functional.arguments import (
    Sizes,
    each_axis,
    expect_rank,
    expect_shape,
    layer,
    require,
)
from graphdsl.functional.lookups import never_negative
from graphdsl.graph.arguments import as_integer, as_number, as_shape, is_list
from graphdsl.ir.index import Index, Symbolic, minimum, product
from graphdsl.ir.shapes import describe
from graphdsl.ir.tensor import INT64
from graphdsl.ops import library as dml
from graphdsl.ops.core.expression import Expression

_Window = dict[str, Any]
"""The keywords that the pooling operators share."""


@layer
def avg_pool1d(
    input: Expression,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
) -> Expression:
    """The mean of each window of `[N, C, L]`."""
    window = _window(1, input, kernel_size, stride, padding, 1, ceil_mode)
    return _average(input, window, count_include_pad, None)


@layer
def avg_pool2d(
    input: Expression,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Expression:
    """The mean of each window of `[N, C, H, W]`."""
    window = _window(2, input, kernel_size, stride, padding, 1, ceil_mode)
    return _average(input, window, count_include_pad, divisor_override)


@layer
def avg_pool3d(
    input: Expression,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    ceil_mode: bool = False,
    count_include_pad: bool = True,
    divisor_override: int | None = None,
) -> Expression:
    """The mean of each window of `[N, C, D, H, W]`."""
    window = _window(3, input, kernel_size, stride, padding, 1, ceil_mode)
    return _average(input, window, count_include_pad, divisor_override)


@layer
def max_pool1d(
    input: Expression,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    """The largest value in each window of `[N, C, L]`. `return_indices` adds their places."""
    window = _window(1, input, kernel_size, stride, padding, dilation, ceil_mode)
    return _largest(input, window, return_indices)


@layer
def max_pool2d(
    input: Expression,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    """The largest value in each window of `[N, C, H, W]`. `return_indices` adds their places."""
    window = _window(2, input, kernel_size, stride, padding, dilation, ceil_mode)
    return _largest(input, window, return_indices)


@layer
def max_pool3d(
    input: Expression,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    dilation: Sizes = 1,
    ceil_mode: bool = False,
    return_indices: bool = False,
) -> Any:
    """The largest value in each window of `[N, C, D, H, W]`. `return_indices` adds their places."""
    window = _window(3, input, kernel_size, stride, padding, dilation, ceil_mode)
    return _largest(input, window, return_indices)


@layer
def max_unpool1d(
    input: Expression,
    indices: Expression,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    output_size: Sequence[Index] | None = None,
) -> Expression:
    """Put the results of `max_pool1d` back in their places, among zeros."""
    window = _window(1, input, kernel_size, stride, padding, 1, False)
    return _unpooled(input, indices, window, output_size)


@layer
def max_unpool2d(
    input: Expression,
    indices: Expression,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    output_size: Sequence[Index] | None = None,
) -> Expression:
    """Put the results of `max_pool2d` back in their places, among zeros."""
    window = _window(2, input, kernel_size, stride, padding, 1, False)
    return _unpooled(input, indices, window, output_size)


@layer
def max_unpool3d(
    input: Expression,
    indices: Expression,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    padding: Sizes = 0,
    output_size: Sequence[Index] | None = None,
) -> Expression:
    """Put the results of `max_pool3d` back in their places, among zeros."""
    window = _window(3, input, kernel_size, stride, padding, 1, False)
    return _unpooled(input, indices, window, output_size)


@layer
def lp_pool1d(
    input: Expression,
    norm_type: float,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    ceil_mode: bool = False,
) -> Expression:
    """`sum(x ** norm_type) ** (1 / norm_type)` over each window of `[N, C, L]`."""
    return _power_sum(input, _window(1, input, kernel_size, stride, 0, 1, ceil_mode), norm_type)


@layer
def lp_pool2d(
    input: Expression,
    norm_type: float,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    ceil_mode: bool = False,
) -> Expression:
    """`sum(x ** norm_type) ** (1 / norm_type)` over each window of `[N, C, H, W]`."""
    return _power_sum(input, _window(2, input, kernel_size, stride, 0, 1, ceil_mode), norm_type)


@layer
def lp_pool3d(
    input: Expression,
    norm_type: float,
    kernel_size: Sizes,
    stride: Sizes | None = None,
    ceil_mode: bool = False,
) -> Expression:
    """`sum(x ** norm_type) ** (1 / norm_type)` over each window of `[N, C, D, H, W]`."""
    return _power_sum(input, _window(3, input, kernel_size, stride, 0, 1, ceil_mode), norm_type)


def _window(
    axes: int,
    input: Expression,
    kernel_size: Any,
    stride: Any,
    padding: Any,
    dilation: Any,
    ceil_mode: bool,
) -> _Window:
    expect_rank(input, "input", axes + 1, axes + 2)
    sizes, sides = each_axis(kernel_size, "kernel_size", axes), each_axis(padding, "padding", axes)
    if stride is None or (is_list(stride) and not len(stride)):
        # A stride must be known, but that of a window as long as its axis does not matter.
        rows = zip(sizes, input.shape[-axes:], sides, strict=True)
        stride = [
            1 if isinstance(x, Symbolic) and (x, 0) == (n, side) else x for x, n, side in rows
        ]
    message = f"padding {describe(sides)} must be at most half of kernel_size {describe(sizes)}"
    require(message, *(x - 2 * side for x, side in zip(sizes, sides, strict=True)))
    return {
        "window_sizes": sizes,
        "strides": each_axis(stride, "stride", axes),
        "start_padding": sides,
        "end_padding": sides,
        "dilations": each_axis(dilation, "dilation", axes),
        "ceil_mode": ceil_mode,
    }


def _average(
    input: Expression, window: _Window, count_include_pad: bool, divisor: int | None
) -> Expression:
    if divisor is None:
        return dml.average_pooling(input, include_padding=count_include_pad, **window)
    if as_integer(divisor, "divisor_override") == 0:
        raise ArgumentError("divisor_override must not be 0")
    if window["ceil_mode"]:
        # With the overhang as padding, every mean is over a whole window.
        rows = zip(window["end_padding"], window["strides"], window["window_sizes"], strict=True)
        ends = [minimum(side + stride - 1, size - 1) for side, stride, size in rows]
        window = window | {"end_padding": ends, "ceil_mode": False}
    means = dml.average_pooling(input, include_padding=True, **window)
    return means / divisor * product(window["window_sizes"])


def _largest(input: Expression, window: _Window, return_indices: bool) -> Any:
    values, offsets = dml.max_pooling(input, output_indices=return_indices, **window)
    if offsets is None:
        return values
    # The operator counts through the whole tensor, and PyTorch through each channel.
    return values, offsets.astype(INT64) % product(input.shape[-len(window["strides"]) :])


def _unpooled(
    input: Expression, indices: Expression, window: _Window, output_size: Any
) -> Expression:
    expect_shape(indices, "indices", input.shape)
    axes = len(window["strides"])
    leading, pooled = input.shape[:-axes], input.shape[-axes:]
    if output_size is None:
        rows = zip(
            pooled, window["strides"], window["window_sizes"], window["start_padding"], strict=True
        )
        output_size = [(count - 1) * stride + size - 2 * side for count, stride, size, side in rows]
    sizes = as_shape(output_size, "output_size")
    if len(sizes) not in (axes, input.ndim):
        raise ShapeError(f"output_size {describe(sizes)} must have {axes} or {input.ndim} sizes")
    area = product(sizes[-axes:])
    zeros = dml.fill_value_constant(builder_of(input), [*leading, area], input.dtype, 0)
    places, values = (x.reshape(*leading, product(pooled)) for x in (indices, input))
    filled = dml.scatter_elements(zeros, never_negative(places, area), values, -1)
    return filled.reshape(*leading, *sizes[-axes:])


def _power_sum(input: Expression, window: _Window, norm_type: float) -> Expression:
    """Unlike `lp_pooling`, PyTorch keeps signs, and scales up a window that overhangs the end."""
    if (p := as_number(norm_type, "norm_type")) == 0:
        raise ArgumentError("norm_type must not be 0")
    if math.isinf(p):
        sign = math.copysign(1, p)
        largest: Expression = dml.max_pooling(abs(input) * sign, **window).values
        return largest * sign
    return (dml.average_pooling(input**p, **window) * product(window["window_sizes"])) ** (1 / p)
