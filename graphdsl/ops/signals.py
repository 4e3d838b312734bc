"""Fourier transforms, whose complex numbers are a last axis of 2, and mel filters."""

import math
from typing import Any

from graphdsl.errors import ArgumentError, ShapeError, UnsupportedError
from graphdsl.graph.arguments import as_axis, as_dtype, as_integer, as_number, as_size
from graphdsl.ir.index import Index
from graphdsl.ir.scalar import Load, Scalar, call, cast, guard, number, select
from graphdsl.ir.shapes import describe
from graphdsl.ir.tensor import FLOAT64, Tensor, computed_as
from graphdsl.ops.core.fourier import Signals, transform
from graphdsl.ops.core.lowering import (
    BuilderBase,
    Indices,
    expect_float,
    expect_rank,
    map_over,
    read,
    require,
    same_shape,
    with_axis,
    without_axis,
)
from graphdsl.ops.core.operator import operator

_LONGEST = 2**31
"""The square of a position must fit in 64 bits."""


@operator
def dft(
    input: Tensor,
    length: int | None = None,
    axis: int = -2,
    inverse: bool = False,
    onesided: bool = False,
) -> Tensor:
    """The discrete Fourier transform along `axis`, in O(n log n) steps at any length.

    The input's last axis is 1 for real numbers, or 2 for real and imaginary parts. The result's
    is 2. The signal is cropped or padded with zeros to `length`, which must be given if the axis is
    symbolic. The `inverse` divides by the length.

    With `onesided`, real numbers give only the first `length // 2 + 1` bins, as in `np.fft.rfft`.
    The inverse then takes those, and gives real numbers with a last axis of 1. Its `length`
    defaults to `2 * (bins - 1)`.
    """
    parts, dtype = _parts_of(input, onesided and not inverse), computed_as(input.dtype)
    if (axis := as_axis(axis, len(input.shape))) == len(input.shape) - 1:
        raise ShapeError("the last axis holds real and imaginary parts, so it cannot be the axis")
    size, is_mirrored = input.shape[axis], inverse and onesided
    count = _as_length(
        (2 * (size - 1) if is_mirrored else size) if length is None else length, "length"
    )

    def padded(row: Indices, place: Index, part: Index) -> Scalar:
        return guard([size - 1 - place], Load(input, (*with_axis(row, axis, place), part)), 0)

    def mirrored(row: Indices, place: Index, part: Index) -> Scalar:
        conjugate = padded(row, count - place, part) * number(1 - 2 * part, dtype)
        return guard([count // 2 - place], padded(row, place, part), conjugate)

    rows = without_axis(input.shape[:-1], axis)
    signals = Signals(rows, count, parts, dtype, mirrored if is_mirrored else padded)
    bins = count // 2 + 1 if onesided and not inverse else count
    sums = transform(signals, 1 if inverse else -1, bins, 1 if is_mirrored else 2)

    def element(at: Indices) -> Scalar:
        value = sums.read(without_axis(at[:-1], axis), at[axis], at[-1])
        return value / count if inverse else value

    return map_over((*with_axis(rows, axis, bins), sums.parts), input.dtype, element)


@operator
def stft(
    input: Tensor,
    frame_step: Any,
    window: Tensor | None = None,
    frame_length: int | None = None,
    onesided: bool = True,
) -> Tensor:
    """The short-time Fourier transform: the `dft` of frames that start `frame_step` apart.

    `input` is `[..., samples, 1 or 2]`, and the result is `[..., frames, bins, 2]`. Nothing is
    padded, so there are `(samples - frame_length) // frame_step + 1` frames. Each is multiplied by
    `window`, a vector whose length is the default for `frame_length`. That must not be symbolic.
    """
    parts, dtype = _parts_of(input, onesided), computed_as(input.dtype)
    *batch, samples, _ = input.shape
    if window:
        expect_rank(window, 1, "window")
    default = window.shape[0] if window else samples
    count = _as_length(default if frame_length is None else frame_length, "frame_length")
    if window:
        message = f"the window {describe(window.shape)} must be a vector of {count} elements"
        same_shape(window.shape, [count], message)
    step = as_size(frame_step, "frame_step")
    require(f"frame_step must be at least 1, not {step}", step - 1)
    require(
        f"the input {describe(input.shape)} is shorter than a frame of {count}", samples - count
    )

    def framed(row: Indices, place: Index, part: Index) -> Scalar:
        value = Load(input, (*row[:-1], row[-1] * step + place, part))
        return value * read(window, [place], dtype) if window else value

    rows, bins = (*batch, (samples - count) // step + 1), count // 2 + 1 if onesided else count
    sums = transform(Signals(rows, count, parts, dtype, framed), -1, bins)
    return map_over((*rows, bins, 2), input.dtype, lambda at: sums.read(at[:-2], at[-2], at[-1]))


@operator
def mel_weight_matrix(
    builder: BuilderBase,
    bands: int,
    dft_length: int,
    sample_rate: float,
    lower_hertz: float,
    upper_hertz: float,
    dtype: Any = "float32",
) -> Tensor:
    """The `[dft_length // 2 + 1, bands]` matrix that takes a one-sided spectrum to mel bands.

    It is ONNX's: triangles of height 1, whose corners are evenly spaced on the mel scale and then
    rounded down to whole bins. Other libraries' differ, so give a model the one it was trained on.
    """
    bands, length = as_integer(bands, "bands", 1), as_integer(dft_length, "dft_length", 1)
    rate = as_number(sample_rate, "sample_rate")
    lower, upper = as_number(lower_hertz, "lower_hertz"), as_number(upper_hertz, "upper_hertz")
    if not (0 <= lower < upper <= rate / 2 < math.inf):
        raise ArgumentError(
            f"the edges of {lower:g} and {upper:g} Hz must rise, from 0 or more to at most half "
            f"the sample rate of {rate:g}"
        )
    growth = math.log((700 + upper) / (700 + lower)) / (bands + 2)

    def corner(at: Indices) -> Scalar:
        hertz = call("expm1", number(at[0], FLOAT64) * growth) * (700 + lower) + lower
        return call("floor", hertz * (length + 1) / rate)

    corners = map_over([bands + 2], FLOAT64, corner)

    def weight(at: Indices) -> Scalar:
        bin = number(at[0], FLOAT64)
        left, peak, right = (Load(corners, (at[1] + x,)) for x in range(3))
        end = select(bin < peak, left, right)
        slope = select(call("equal", end, peak), 0, call("maximum", (bin - end) / (peak - end), 0))
        return cast(select(call("equal", bin, peak), 1, slope), kind)

    kind = as_dtype(dtype)
    return map_over([length // 2 + 1, bands], kind, weight)


def _parts_of(input: Tensor, must_be_real: bool) -> int:
    expect_float(input)
    if len(input.shape) < 2 or not isinstance(parts := input.shape[-1], int) or parts not in (1, 2):
        raise ShapeError(
            f"the input {describe(input.shape)} needs a last axis of 1 for real numbers, or of 2 "
            "for complex ones, after that of its samples; try input[..., None]"
        )
    if must_be_real and parts == 2:
        raise ArgumentError("a complex input has no one-sided transform; pass onesided=False")
    return parts


def _as_length(value: Any, what: str) -> int:
    if not isinstance(length := as_size(value, what), int):
        raise UnsupportedError(
            f"a transform cannot have the symbolic length {length}, since its steps follow from "
            f"the length's factors; fix that size, or give a number as {what}"
        )
    if not 1 <= length <= _LONGEST:
        raise ShapeError(f"{what} must be from 1 to {_LONGEST:,}, but is {length}")
    return length
