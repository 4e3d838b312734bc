"""Resizing pictures, and sampling them on a grid.

The operators place samples by exact ratios, and PyTorch by rounded floats. That matters in two
places, where a result is rounded down: the size that a scale factor gives, and the choice of a
nearest neighbour. In both, these functions follow PyTorch.
"""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from fractions import Fraction
from typing import Any

import numpy as np

from graphdsl.builder import builder_of
from graphdsl.errors import ArgumentError, ShapeError, UnsupportedError
from graphdsl.functional.adaptive_pools import adaptive_average
from graphdsl.functional.arguments import (
    Sizes,
    arange,
    each_axis,
    expect_rank,
    expect_shape,
    layer,
    require,
)
from graphdsl.graph.arguments import as_choice, as_number, as_shape, is_list
from graphdsl.ir.index import Index, maximum
from graphdsl.ir.shapes import describe, estimate
from graphdsl.ir.tensor import FLOAT32, INT64, computed_as
from graphdsl.ops import library as dml
from graphdsl.ops.core.expression import Expression
from graphdsl.ops.resampling import as_fraction

_NEAREST, _LINEAR, _CUBIC = (
    dml.InterpolationMode.NEAREST_NEIGHBOR,
    dml.InterpolationMode.LINEAR,
    dml.InterpolationMode.CUBIC,
)
_FILTERS = {
    "linear": (_LINEAR, 3),
    "bilinear": (_LINEAR, 4),
    "trilinear": (_LINEAR, 5),
    "bicubic": (_CUBIC, 4),
}
"""The filter of each mode that has one, and the rank of the input that the mode is for."""
_GRID_MODES = {"bilinear": _LINEAR, "nearest": _NEAREST, "bicubic": _CUBIC}
_BORDERS = {
    "zeros": dml.PaddingMode.CONSTANT,
    "border": dml.PaddingMode.EDGE,
    "reflection": dml.PaddingMode.REFLECTION,
}
_LONGEST_AXIS = 1 << 16
"""A symbolic axis is compared with PyTorch's rounding at every size up to this."""


@layer
def interpolate(
    input: Expression,
    size: Sizes | None = None,
    scale_factor: float | Sequence[float] | None = None,
    mode: str = "nearest",
    align_corners: bool | None = None,
    recompute_scale_factor: bool | None = None,
    antialias: bool = False,
) -> Expression:
    """Resize the picture axes of `[N, C, *picture]`, to a `size` or by a `scale_factor`.

    `mode` is "nearest", "nearest-exact", "linear", "bilinear", "trilinear", "bicubic" or "area".
    """
    as_choice(mode, ["nearest", "nearest-exact", *_FILTERS, "area"], "mode")
    ranks = [_FILTERS[mode][1]] if mode in _FILTERS else [3, 4, 5]
    expect_rank(input, f"input of the mode {mode!r}", *ranks)
    if align_corners is not None and mode not in _FILTERS:
        raise ArgumentError(f"align_corners does not apply to the mode {mode!r}")
    if antialias and mode not in ("bilinear", "bicubic"):
        raise ArgumentError(f"antialias does not apply to the mode {mode!r}")
    axes = _resized_axes(input, size, scale_factor, bool(recompute_scale_factor))
    if mode == "area":
        return adaptive_average(input, [axis.count for axis in axes])
    if mode not in _FILTERS:
        return _nearest(input, axes, 0.5 if mode == "nearest-exact" else 0)
    filter = _FILTERS[mode][0]
    if align_corners:
        if antialias:
            raise UnsupportedError("antialias is not supported together with align_corners")
        return _resample(input, axes, filter, alignment="corners")
    if antialias:
        return _filtered(
            input, axes, filter, antialiased=True, exclude_outside=True, cubic_coefficient=-0.5
        )
    return _filtered(input, axes, filter) if filter is _LINEAR else _resample(input, axes, filter)


@layer
def grid_sample(
    input: Expression,
    grid: Expression,
    mode: str = "bilinear",
    padding_mode: str = "zeros",
    align_corners: bool | None = None,
) -> Expression:
    """Sample `[N, C, *picture]` at the places in `grid`, whose coordinates run from -1 to 1."""
    filter = _GRID_MODES[as_choice(mode, _GRID_MODES, "mode")]
    border = _BORDERS[as_choice(padding_mode, _BORDERS, "padding_mode")]
    return dml.grid_sample(input, grid, filter, border, align_corners or False)


@layer
def affine_grid(
    theta: Expression, size: Sequence[Index], align_corners: bool | None = None
) -> Expression:
    """The grid by which `grid_sample` applies each affine matrix, for a result of shape `size`."""
    shape, dtype = as_shape(size, "size"), computed_as(theta.dtype)
    if len(shape) not in (4, 5):
        raise ShapeError(f"size {describe(shape)} must be [N, C, H, W] or [N, C, D, H, W]")
    axes, corners = len(shape) - 2, bool(align_corners)
    expect_shape(theta, "theta", [shape[0], axes, axes + 1])
    columns = theta.reshape(shape[0], *[1] * axes, axes, axes + 1)
    grid = columns[..., axes]
    for column, count in enumerate(shape[:1:-1]):
        places = arange(theta, count, *[1] * (column + 1), step=2, dtype=dtype) - (count - 1)
        grid = grid + columns[..., column] * (places / maximum(count - corners, 1))
    return grid if grid.dtype == theta.dtype else grid.astype(theta.dtype)


@dataclass(frozen=True)
class _Axis:
    """A picture axis that is resized from `size` elements to `count`."""

    number: int
    size: Index
    count: Index
    scale: float | None
    """What places the samples, or None if the ratio of the sizes does."""


def _resized_axes(input: Expression, size: Any, scale_factor: Any, recompute: bool) -> list[_Axis]:
    picture = input.shape[2:]
    if (size is None) == (scale_factor is None):
        raise ArgumentError("give either size or scale_factor")
    if size is not None and recompute:
        raise ArgumentError("recompute_scale_factor needs a scale_factor, and not a size")
    what, given = ("scale_factor", scale_factor) if size is None else ("size", size)
    values = list(given) if is_list(given) else [given] * len(picture)
    if len(values) != len(picture):
        raise ShapeError(f"{what} {values} needs a value for each axis of {describe(picture)}")
    scales: list[Any] = [None] * len(picture)
    if size is None:
        factors = [as_number(value, what) for value in values]
        counts = [*map(_scaled, picture, factors)]
        scales = scales if recompute else factors
    else:
        counts = each_axis(values, what, len(picture))
    message = f"cannot resize {describe(picture)} to {describe(counts)}: one of them is empty"
    require(message, *(x - 1 for x in (*picture, *counts)))
    return list(map(_Axis, range(2, input.ndim), picture, counts, scales))


def _scaled(size: Index, factor: float) -> Index:
    """Return `floor(size * factor)` in float64, by which 90 * 0.7 gives 62.

    A symbolic size can only be multiplied by a ratio, so the runs where the two differ are refused.
    """
    if not 0 < factor < _LONGEST_AXIS:
        raise ArgumentError(f"scale_factor must be above 0 and below {_LONGEST_AXIS}, not {factor}")
    if isinstance(size, int):
        return math.floor(size * factor)
    ratio, sizes = as_fraction(factor, "scale_factor"), np.arange(_LONGEST_AXIS)
    differing = sizes[np.floor(sizes * factor) != sizes * ratio.numerator // ratio.denominator]
    if differing.size:
        first, common = int(differing[0]), int(np.gcd.reduce(differing))
        message = (
            f"PyTorch may round {size} * {factor} otherwise, at multiples of {common} from {first} "
            "up; give interpolate a size, or give the input known sizes"
        )
        require(message, maximum(first - 1 - size, size % common - 1))
    return size * ratio.numerator // ratio.denominator


def _resample(
    input: Expression, axes: Sequence[_Axis], filter: dml.InterpolationMode, **options: Any
) -> Expression:
    """Resize some axes of `input` with one operator."""
    shape: list[Index] = list(input.shape)
    scales: list[float | None] = [None] * input.ndim
    for axis in axes:
        shape[axis.number], scales[axis.number] = axis.count, axis.scale
    return dml.resample(input, shape, filter, scales, **options)


def _filtered(
    input: Expression, axes: Sequence[_Axis], filter: dml.InterpolationMode, **options: Any
) -> Expression:
    """Like `_resample`, but copy an axis whose scale is too near 1 to change its length."""
    plain = []
    for axis in (x for x in axes if x.count != x.size):
        if isinstance(axis.size, int) or not 1 < (axis.scale or 1) < 1.5:
            plain.append(axis)
            continue
        ends = [(axis.count - axis.size) * (axis.number == x) for x in range(input.ndim)]
        copied = dml.padding(input, dml.PaddingMode.CONSTANT, 0, [0] * input.ndim, ends)
        is_longer = dml.fill_value_constant(builder_of(input), [], INT64, ends[axis.number])
        input = dml.where(is_longer, _resample(input, [axis], filter, **options), copied)
    return _resample(input, plain, filter, **options)


def _nearest(input: Expression, axes: Sequence[_Axis], offset: float) -> Expression:
    """Take element `floor((i + offset) / scale)`, as that comes out in float32."""
    exact = [axis for axis in axes if _rounds_exactly(axis, offset)]
    for axis in (x for x in axes if x not in exact):
        size = dml.fill_value_constant(builder_of(input), [], FLOAT32, axis.size)
        step = 1 / axis.scale if axis.scale else size / axis.count
        places = (arange(input, axis.count, dtype=FLOAT32) + offset) * step
        input = dml.take(input, places.astype(INT64), axis.number, "clamp")
    if not exact:
        return input
    offsets = {
        "input_pixel_offsets": [0] * input.ndim,
        "output_pixel_offsets": [-offset] * input.ndim,
    }
    return _resample(input, exact, _NEAREST, rounding="down", **offsets)


def _rounds_exactly(axis: _Axis, offset: float) -> bool:
    """Whether float32 picks the neighbours that the exact ratio does, and so needs no gather."""
    if axis.scale:
        ratio, step = as_fraction(axis.scale, "scale_factor"), np.float32(1 / axis.scale)
    else:
        ratio = Fraction(estimate(axis.count), estimate(axis.size))
        if axis.count * ratio.denominator != axis.size * ratio.numerator:
            return False
        step = np.float32(ratio.denominator) / np.float32(ratio.numerator)
    places = np.arange(axis.count if isinstance(axis.count, int) else _LONGEST_AXIS) + offset
    exact = (2 * places).astype(INT64) * ratio.denominator // (2 * ratio.numerator)
    return np.array_equal((places.astype(FLOAT32) * step).astype(INT64), exact)
