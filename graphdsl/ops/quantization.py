"""Linear quantisation, and products of quantised integers.

A quantised `q` stands for `(q - zero_point) * scale`. A zero point of None is 0.
"""

from collections.abc import Callable, Sequence
from typing import Any

from graphdsl.errors import ArgumentTypeError
from graphdsl.graph.arguments import as_axis, as_dtype, as_integer
from graphdsl.graph.enums import TensorDataType
from graphdsl.ir.index import Shape, ceil_divide, product
from graphdsl.ir.scalar import Scalar, call, cast, constant
from graphdsl.ir.shapes import describe, volume
from graphdsl.ir.tensor import INT32, DType, Tensor, computed_as, is_float
from graphdsl.ops.convolution import check_filter, convolve_forward
from graphdsl.ops.core.lowering import (
    Indices,
    broadcasts,
    expect_rank,
    expect_to_broadcast,
    map_over,
    read,
    replace_axis,
    require,
    same_size,
)
from graphdsl.ops.core.operator import operator
from graphdsl.ops.core.promotion import float_type
from graphdsl.ops.core.sliding import window_axes
from graphdsl.ops.matrix import matrix_product

Element = Callable[[Indices], Scalar]


@operator
def quantize_linear(
    input: Tensor,
    scale: Tensor,
    zero_point: Tensor | None = None,
    output_data_type: Any = TensorDataType.UINT8,
    axis: int = 1,
    block_size: int = 0,
) -> Tensor:
    """`round(input / scale) + zero_point`, saturated to an integer type. Halves round to even.

    A scale or zero point of rank 1 lies along `axis`, and others broadcast. With a `block_size`
    they have the input's rank, and each serves that many elements along `axis`.
    """
    dtype = float_type(input.dtype, scale.dtype)
    step = _parameter_reader(scale, input.shape, dtype, "scale", axis, block_size)
    zero = _parameter_reader(
        zero_point, input.shape, computed_as(dtype), "zero_point", axis, block_size
    )
    return _quantized(
        input.shape,
        lambda at: cast(read(input, at, dtype) / step(at), dtype),
        zero,
        _as_quantized_type(output_data_type, zero_point),
    )


@operator
def dequantize_linear(
    input: Tensor,
    scale: Tensor,
    zero_point: Tensor | None = None,
    axis: int = 1,
    block_size: int = 0,
) -> Tensor:
    """`(input - zero_point) * scale`, in the type of `scale`.

    `axis` and `block_size` lay out the scale and zero point as in `quantize_linear`.
    """
    _expect_integers(input, "input")
    dtype = float_type(scale.dtype)
    step = _parameter_reader(scale, input.shape, dtype, "scale", axis, block_size)
    wide = computed_as(dtype)  # Half precision cannot hold every 16-bit integer.
    zero = _parameter_reader(zero_point, input.shape, wide, "zero_point", axis, block_size)
    return map_over(input.shape, dtype, lambda at: (read(input, at, wide) - zero(at)) * step(at))


@operator
def convolution_integer(
    input: Tensor,
    input_zero_point: Tensor | None,
    filter: Tensor,
    filter_zero_point: Tensor | None = None,
    strides: Sequence[int] = (),
    dilations: Sequence[int] = (),
    start_padding: Sequence[int] = (),
    end_padding: Sequence[int] = (),
    group_count: int = 1,
) -> Tensor:
    """The exact int32 `convolution` of integers, each less its zero point.

    The filter may have a zero point for each output channel. Padding adds nothing to the sums.
    """
    geometry = strides, dilations, start_padding, end_padding
    return _convolve(input, input_zero_point, filter, filter_zero_point, geometry, group_count)


@operator
def quantized_linear_convolution(
    input: Tensor,
    input_scale: Tensor,
    input_zero_point: Tensor | None,
    filter: Tensor,
    filter_scale: Tensor,
    filter_zero_point: Tensor | None,
    bias: Tensor | None,
    output_scale: Tensor,
    output_zero_point: Tensor | None = None,
    output_data_type: Any = TensorDataType.UINT8,
    strides: Sequence[int] = (),
    dilations: Sequence[int] = (),
    start_padding: Sequence[int] = (),
    end_padding: Sequence[int] = (),
    group_count: int = 1,
) -> Tensor:
    """`convolution_integer`, plus an integer bias, quantised again with the output's scale.

    The filter's scale and zero point, and the bias, may have a value for each output channel.
    """
    geometry = strides, dilations, start_padding, end_padding
    sums = _convolve(input, input_zero_point, filter, filter_zero_point, geometry, group_count)
    same_size(volume(input_scale.shape), 1, "input_scale must be a single number")
    shift = _parameter_reader(bias, sums.shape, INT32, "bias", 1)
    scales = {"input": (input_scale, 1), "filter": (filter_scale, 1), "output": (output_scale, 1)}
    biased = map_over(sums.shape, INT32, lambda at: read(sums, at) + shift(at))
    return _requantized(biased, scales, output_zero_point, output_data_type)


@operator
def matmul_integer(
    a: Tensor, a_zero_point: Tensor | None, b: Tensor, b_zero_point: Tensor | None = None
) -> Tensor:
    """The exact int32 `matmul` of integers, each less its zero point.

    `a` may have a zero point for each row, and `b` one for each column.
    """
    return _multiply(a, a_zero_point, b, b_zero_point)


@operator
def quantized_linear_matmul(
    a: Tensor,
    a_scale: Tensor,
    a_zero_point: Tensor | None,
    b: Tensor,
    b_scale: Tensor,
    b_zero_point: Tensor | None,
    output_scale: Tensor,
    output_zero_point: Tensor | None = None,
    output_data_type: Any = TensorDataType.UINT8,
) -> Tensor:
    """`matmul_integer` of two matrices or stacks, quantised again with the output's scale.

    `a` and the output may have a scale and a zero point for each row, and `b` for each column.
    """
    expect_rank(a, 2, "matrix a")
    expect_rank(b, 2, "matrix b")
    sums = _multiply(a, a_zero_point, b, b_zero_point)
    scales = {"a": (a_scale, -2), "b": (b_scale, -1), "output": (output_scale, -2)}
    return _requantized(sums, scales, output_zero_point, output_data_type)


def _parameter_reader(
    parameter: Tensor | None, shape: Shape, dtype: DType, what: str, axis: int, block_size: int = 0
) -> Element:
    """Return a function that reads a scale, zero point or bias for an element of `shape`."""
    block = as_integer(block_size, "block_size", 0)
    if parameter is None:
        return lambda _: constant(0, dtype)
    if not is_float(dtype):
        _expect_integers(parameter, what)
    if len(parameter.shape) < 2 and all(map(broadcasts, parameter.shape)):
        require(f"the {what} is empty", product(parameter.shape) - 1)
        return lambda _: read(parameter, [0], dtype)
    if len(parameter.shape) > 1 and not block:
        expect_to_broadcast(parameter, shape, what)
        return lambda at: read(parameter, at, dtype)
    along = as_axis(axis, len(shape))
    if not block:
        message = f"the {what} {describe(parameter.shape)} does not fit axis {along} of "
        same_size(parameter.shape[0], shape[along], message + describe(shape))
        return lambda at: read(parameter, [at[along]], dtype)
    blocks = replace_axis(shape, along, ceil_divide(shape[along], block))
    expect_to_broadcast(parameter, blocks, what)
    return lambda at: read(parameter, replace_axis(at, along, at[along] // block), dtype)


def _centred(input: Tensor, zero_point: Tensor | None, what: str, axis: int) -> Tensor:
    """Subtract the zero point, in int32."""
    _expect_integers(input, what)
    zero = _parameter_reader(zero_point, input.shape, INT32, f"{what}_zero_point", axis)
    return map_over(input.shape, INT32, lambda at: read(input, at, INT32) - zero(at))


def _multiply(a: Tensor, a_zero: Tensor | None, b: Tensor, b_zero: Tensor | None) -> Tensor:
    return matrix_product(_centred(a, a_zero, "a", -2), _centred(b, b_zero, "b", -1))


def _convolve(
    input: Tensor,
    input_zero: Tensor | None,
    filter: Tensor,
    filter_zero: Tensor | None,
    geometry: Sequence[Any],
    group_count: int,
) -> Tensor:
    expect_rank(input, 3)
    groups = as_integer(group_count, "group_count", 1)
    check_filter(input, filter, groups, backward=False)
    input = _centred(input, input_zero, "input", 1)
    filter = _centred(filter, filter_zero, "filter", 0)
    shape, element = convolve_forward(
        input, filter, groups, window_axes(input.shape, filter.shape[2:], *geometry)
    )
    return map_over(shape, INT32, element)


def _requantized(
    sums: Tensor, scales: dict[str, tuple[Tensor, int]], zero_point: Tensor | None, data_type: Any
) -> Tensor:
    """Quantise int32 sums of products with the output's scale and zero point.

    `scales` has the scales of the two factors and then the output's, each with its axis.
    """
    dtype = computed_as(float_type(*(scale.dtype for scale, _ in scales.values())))
    first, second, output = (
        _parameter_reader(scale, sums.shape, dtype, f"{what}_scale", axis)
        for what, (scale, axis) in scales.items()
    )
    return _quantized(
        sums.shape,
        lambda at: read(sums, at, dtype) * (first(at) * second(at) / output(at)),
        _parameter_reader(zero_point, sums.shape, dtype, "output_zero_point", scales["output"][1]),
        # A lone number has taken the type of the factors, and says nothing of the output's.
        _as_quantized_type(data_type, zero_point if zero_point and zero_point.shape else None),
    )


def _quantized(shape: Shape, steps: Element, zero: Element, dtype: DType) -> Tensor:
    return map_over(shape, dtype, lambda at: cast(call("rint", steps(at)) + zero(at), dtype))


def _as_quantized_type(data_type: Any, zero_point: Tensor | None) -> DType:
    dtype = as_dtype(data_type)
    if dtype.kind not in "iu":
        raise ArgumentTypeError(f"output_data_type must be an integer type, not {dtype}")
    # Wider zero points are what lists of Python's integers become, and say nothing of the intent.
    narrow = zero_point and zero_point.dtype.kind in "iu" and zero_point.dtype.itemsize <= 2
    if zero_point and narrow and zero_point.dtype != dtype:
        raise ArgumentTypeError(
            f"the zero point is {zero_point.dtype}, but output_data_type is {dtype}"
        )
    return dtype


def _expect_integers(tensor: Tensor, what: str) -> None:
    if tensor.dtype.kind not in "iu":
        raise ArgumentTypeError(f"the operand {what!r} is {tensor.dtype}, but must hold integers")
