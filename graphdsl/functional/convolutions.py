"""Convolutions, transposed convolutions, and the sliding windows that they are made of."""

from typing import Any

from graphdsl.errors import ArgumentError
from graphdsl.functional.arguments import (
    Sizes,
    arange,
    each_axis,
    expect_rank,
    expect_shape,
    layer,
    require,
    with_batch,
)
from graphdsl.graph.arguments import as_choice, as_integer
from graphdsl.ir.index import maximum, product
from graphdsl.ir.shapes import describe
from graphdsl.ops import library as dml
from graphdsl.ops.core.expression import Expression
from graphdsl.ops.core.sliding import window_axes


@layer
def conv1d(
    input: Expression,
    weight: Expression,
    bias: Expression | None = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Expression:
    """Convolve `[N, C, L]`. `padding` may also be "valid" or "same"."""
    return _convolve(1, input, weight, bias, stride, padding, dilation, groups)


@layer
def conv2d(
    input: Expression,
    weight: Expression,
    bias: Expression | None = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Expression:
    """Convolve `[N, C, H, W]`. `padding` may also be "valid" or "same"."""
    return _convolve(2, input, weight, bias, stride, padding, dilation, groups)


@layer
def conv3d(
    input: Expression,
    weight: Expression,
    bias: Expression | None = None,
    stride: Sizes = 1,
    padding: Sizes | str = 0,
    dilation: Sizes = 1,
    groups: int = 1,
) -> Expression:
    """Convolve `[N, C, D, H, W]`. `padding` may also be "valid" or "same"."""
    return _convolve(3, input, weight, bias, stride, padding, dilation, groups)


@layer
def conv_transpose1d(
    input: Expression,
    weight: Expression,
    bias: Expression | None = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
) -> Expression:
    """The transposed convolution of `[N, C, L]`."""
    return _transposed(1, input, weight, bias, stride, padding, output_padding, groups, dilation)


@layer
def conv_transpose2d(
    input: Expression,
    weight: Expression,
    bias: Expression | None = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
) -> Expression:
    """The transposed convolution of `[N, C, H, W]`."""
    return _transposed(2, input, weight, bias, stride, padding, output_padding, groups, dilation)


@layer
def conv_transpose3d(
    input: Expression,
    weight: Expression,
    bias: Expression | None = None,
    stride: Sizes = 1,
    padding: Sizes = 0,
    output_padding: Sizes = 0,
    groups: int = 1,
    dilation: Sizes = 1,
) -> Expression:
    """The transposed convolution of `[N, C, D, H, W]`."""
    return _transposed(3, input, weight, bias, stride, padding, output_padding, groups, dilation)


@layer
def unfold(
    input: Expression,
    kernel_size: Sizes,
    dilation: Sizes = 1,
    padding: Sizes = 0,
    stride: Sizes = 1,
) -> Expression:
    """Make a column of each window of `[N, C, H, W]`, which gives `[N, C * taps, windows]`."""
    window = each_axis(kernel_size, "kernel_size", 2)
    geometry = _geometry(2, stride, padding, dilation)

    def columns(x: Expression) -> Expression:
        axes = window_axes(x.shape, window, *geometry.values())
        message = f"the window {describe(window)} does not fit in the input {describe(x.shape)}"
        require(message, *(axis.slack for axis in axes))
        sides = [0, 0, *geometry["start_padding"]]
        x = dml.padding(x, dml.PaddingMode.CONSTANT, 0, sides, sides)
        for place, axis in zip((2, 4), axes, strict=True):
            taps = arange(x, axis.window, 1, step=axis.dilation)
            x = dml.take(x, taps + arange(x, axis.steps, step=axis.stride), place, "clamp")
        x = x.transpose(0, 1, 2, 4, 3, 5)
        return x.reshape(x.shape[0], product(x.shape[1:4]), product(x.shape[4:]))

    return with_batch(input, 2, columns)


@layer
def fold(
    input: Expression,
    output_size: Sizes,
    kernel_size: Sizes,
    dilation: Sizes = 1,
    padding: Sizes = 0,
    stride: Sizes = 1,
) -> Expression:
    """Lay the columns that `unfold` makes back on their picture, adding where they overlap."""
    picture = each_axis(output_size, "output_size", 2)
    window = each_axis(kernel_size, "kernel_size", 2)
    geometry = _geometry(2, stride, padding, dilation)
    return with_batch(input, 1, lambda x: dml.fold(x, picture, window, **geometry))


def _geometry(axes: int, stride: Any, padding: Any, dilation: Any) -> dict[str, Any]:
    """Return keywords for an operator that slides a window, in the order of `window_axes`."""
    return {
        "strides": each_axis(stride, "stride", axes),
        "dilations": each_axis(dilation, "dilation", axes),
        "start_padding": each_axis(padding, "padding", axes),
        "end_padding": each_axis(padding, "padding", axes),
    }


def _convolve(
    axes: int,
    input: Expression,
    weight: Expression,
    bias: Expression | None,
    stride: Any,
    padding: Any,
    dilation: Any,
    groups: int,
) -> Expression:
    expect_rank(weight, "weight", axes + 2)
    if bias is not None:
        expect_shape(bias, "bias", weight.shape[:1])
    is_named = isinstance(padding, str)
    geometry = _geometry(axes, stride, 0 if is_named else padding, dilation)
    if is_named and as_choice(padding, ("valid", "same"), "padding") == "same":
        if set(geometry["strides"]) != {1}:
            raise ArgumentError(f'padding="same" needs a stride of 1, not {stride}')
        totals = [(x - 1) * y for x, y in zip(weight.shape[2:], geometry["dilations"], strict=True)]
        geometry["start_padding"] = [total // 2 for total in totals]
        geometry["end_padding"] = [(total + 1) // 2 for total in totals]
    return with_batch(
        input, axes, lambda x: dml.convolution(x, weight, bias, group_count=groups, **geometry)
    )


def _transposed(
    axes: int,
    input: Expression,
    weight: Expression,
    bias: Expression | None,
    stride: Any,
    padding: Any,
    output_padding: Any,
    groups: int,
    dilation: Any,
) -> Expression:
    expect_rank(weight, "weight", axes + 2)
    if bias is not None:
        expect_shape(bias, "bias", [weight.shape[1] * as_integer(groups, "groups", 1)])
    geometry = _geometry(axes, stride, padding, dilation)
    extra = each_axis(output_padding, "output_padding", axes)
    limits = map(maximum, geometry["strides"], geometry["dilations"])
    message = f"output_padding {describe(extra)} must be less than the stride or the dilation"
    require(message, *(limit - 1 - x for limit, x in zip(limits, extra, strict=True)))
    geometry |= {"direction": dml.ConvolutionDirection.BACKWARD, "output_padding": extra}
    return with_batch(
        input, axes, lambda x: dml.convolution(x, weight, bias, group_count=groups, **geometry)
    )
