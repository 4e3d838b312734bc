"""Resizing, and sampling at places that a tensor gives."""

from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from graphdsl.graph.descriptions import Size2D
from graphdsl.graph.enums import InterpolationMode, PaddingMode, ReduceFunction
from graphdsl.ir.index import Index
from graphdsl.ir.tensor import INT64, is_float
from graphdsl.onnx.exporter.graph import Inexpressible, Value
from graphdsl.onnx.exporter.registry import Result, writer
from graphdsl.onnx.exporter.writers.gathering import with_rank
from graphdsl.ops.resampling import as_fraction, scaled_size

_MODES = {
    InterpolationMode.NEAREST_NEIGHBOR: "nearest",
    InterpolationMode.LINEAR: "linear",
    InterpolationMode.CUBIC: "cubic",
}
_ROUNDINGS = {
    "down": "floor",
    "up": "ceil",
    "half_down": "round_prefer_floor",
    "half_up": "round_prefer_ceil",
}
# By alignment, input pixel offset and output pixel offset.
_TRANSFORMATIONS = {
    ("pixels", 0.5, -0.5): "half_pixel",
    ("pixels", 0, 0): "asymmetric",
    ("centres", 0.5, -0.5): "half_pixel_symmetric",
    ("corners", 0.5, -0.5): "align_corners",
    ("pixels_or_first", 0.5, -0.5): "pytorch_half_pixel",
}
_BORDERS = {
    PaddingMode.CONSTANT: "zeros",
    PaddingMode.EDGE: "border",
    PaddingMode.REFLECTION: "reflection",
}


@writer
def resample(
    result: Result,
    input: Value,
    output_sizes: Any,
    mode: InterpolationMode,
    scales: Sequence[float | None],
    input_pixel_offsets: Sequence[float | None],
    output_pixel_offsets: Sequence[float | None],
    alignment: str,
    rounding: str,
    antialiased: bool,
    exclude_outside: bool,
    cubic_coefficient: float,
) -> Value:
    if alignment == "corners":  # The sizes alone then place the samples.
        scales = input_pixel_offsets = output_pixel_offsets = ()
    offsets = (
        [default if x is None else x for x in given or [None] * input.rank]
        for given, default in ((input_pixel_offsets, 0.5), (output_pixel_offsets, -0.5))
    )
    factors = _factors(input, result, scales)
    is_resized = [
        before != after or scale not in (None, 1)
        for before, after, scale in zip(
            input.shape, result.shape, scales or [None] * input.rank, strict=True
        )
    ]
    rules = {
        _TRANSFORMATIONS.get((alignment, inner, outer))
        for inner, outer, resized in zip(*offsets, is_resized, strict=True)
        if resized or inner != -outer
    } or {"half_pixel"}
    if len(rules) > 1 or None in rules:
        raise Inexpressible("ONNX's Resize has no such pixel offsets")
    blends = mode is not InterpolationMode.NEAREST_NEIGHBOR
    if blends and exclude_outside and mode is InterpolationMode.LINEAR and not antialiased:
        exclude_outside = False  # With two taps, that is the same as repeating the edge.
    return _resize(
        input,
        mode,
        factors,
        None if factors else result.graph.sizes(result.shape),
        coordinate_transformation_mode=rules.pop(),
        nearest_mode=_ROUNDINGS[rounding],
        antialias=int(blends and antialiased),
        exclude_outside=int(blends and exclude_outside),
        cubic_coeff_a=float(cubic_coefficient),
    )


def _factors(input: Value, result: Result, scales: Sequence[float | None]) -> Value | None:
    """Return the `scales` input of Resize, or None if its `sizes` input implies the same scales."""
    factors, is_implied = [], True
    for before, after, scale in zip(input.shape, result.shape, scales, strict=False):
        ratio = Fraction(1) if scale is None else as_fraction(scale, "scales")
        is_implied &= scale is None or before * ratio.numerator == after * ratio.denominator
        factors.append(_factor(before, after, ratio))
    if is_implied:
        return None
    if None in factors:
        raise Inexpressible("ONNX's Resize takes either sizes or the scales that give them")
    return result.graph.store(np.array(factors, np.float32))


def _factor(before: Index, after: Index, ratio: Fraction) -> np.float32 | None:
    """Return a float32 for `ratio` with which ONNX makes one size into the other, or else None."""
    nearest = np.float32(float(ratio))
    if scaled_size(before, ratio) == after:
        return nearest
    # The float32 nearest to 1.3 is less than it, so 90 times that rounds down to 116.
    is_exact = before * ratio.numerator // ratio.denominator == after
    return (
        np.nextafter(nearest, np.float32(np.inf)) if is_exact and ratio > float(nearest) else None
    )


@writer
def up_sample_2d(
    result: Result, input: Value, scale_size: Size2D, interpolation_mode: InterpolationMode
) -> Value:
    factors = [*[1] * (input.rank - 2), scale_size.height, scale_size.width]
    return _resize(input, interpolation_mode, input.graph.store(np.array(factors, np.float32)))


def _resize(input: Value, mode: InterpolationMode, *target: Value | None, **options: Any) -> Value:
    if is_float(input.dtype) or mode is InterpolationMode.NEAREST_NEIGHBOR:
        return input.apply("Resize", None, *target, mode=_MODES[mode], **options)
    raise Inexpressible("ONNX does not say how blended integers are rounded")


@writer
def grid_sample(
    result: Result,
    input: Value,
    grid: Value,
    mode: InterpolationMode,
    padding_mode: PaddingMode,
    align_corners: bool,
    in_pixels: bool,
) -> Value:
    if in_pixels:
        raise Inexpressible("ONNX's GridSample takes coordinates in -1..1")
    return input.apply(
        "GridSample",
        grid.astype(input.dtype),
        mode=_MODES[mode],
        padding_mode=_BORDERS[padding_mode],
        align_corners=int(align_corners),
    )


@writer
def roi_align(
    result: Result,
    input: Value,
    roi: Value,
    batch_indices: Value,
    reduction_function: ReduceFunction,
    spatial_scale_x: float,
    spatial_scale_y: float,
    input_pixel_offset: float,
    minimum_samples_per_output: int,
    maximum_samples_per_output: int | None,
    output_height: int,
    output_width: int,
    out_of_range: str,
    **others: Any,
) -> Value:
    is_max = reduction_function is ReduceFunction.MAX
    fixed = {
        "interpolation_mode": InterpolationMode.LINEAR,
        "output_pixel_offset": -0.5,
        "out_of_bounds_input_value": 0,
        "align_regions_to_corners": False,
        "largest_term": is_max,
    }
    if needs := [f"{name}={value}" for name, value in fixed.items() if others[name] != value]:
        raise Inexpressible(f"ONNX's RoiAlign needs {' and '.join(needs)}")
    least, most = minimum_samples_per_output, maximum_samples_per_output
    if (least > 1) if most is None else (least != most):
        raise Inexpressible("ONNX's RoiAlign takes a fixed number of samples, or has no limits")
    scales = result.graph.store(np.array([spatial_scale_x, spatial_scale_y] * 2, input.dtype))
    corners = with_rank(roi, 2).astype(input.dtype) * scales + (0.5 - input_pixel_offset)
    images = with_rank(batch_indices, 1).astype(INT64)
    if out_of_range == "clamp":
        ends = (result.graph.number(x, INT64) for x in (0, input.shape[0] - 1))
        images = images.apply("Clip", *ends)
    return input.apply(
        "RoiAlign",
        corners,
        images,
        mode="max" if is_max else "avg",
        output_height=output_height,
        output_width=output_width,
        sampling_ratio=most or 0,
    )
