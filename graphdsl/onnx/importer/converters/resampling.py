"""Converters for operators that interpolate."""

import math
from collections.abc import Sequence
from fractions import Fraction
from typing import Any

import numpy as np

from graphdsl.errors import ArgumentError, ShapeError
from graphdsl.graph.arguments import as_axes, as_choice
from graphdsl.ir.index import Index
from graphdsl.ir.tensor import FLOAT32, INT64, is_float
from graphdsl.onnx.importer.folding import NotKnownError
from graphdsl.onnx.importer.node import Node
from graphdsl.onnx.importer.registry import converter
from graphdsl.ops import library as dml
from graphdsl.ops.core.expression import Expression
from graphdsl.ops.resampling import as_fraction, scaled_size

_MODES = {
    "nearest": dml.InterpolationMode.NEAREST_NEIGHBOR,
    "linear": dml.InterpolationMode.LINEAR,
    "bilinear": dml.InterpolationMode.LINEAR,
    "cubic": dml.InterpolationMode.CUBIC,
    "bicubic": dml.InterpolationMode.CUBIC,
}
_ROUNDINGS = {
    "round_prefer_floor": "half_down",
    "round_prefer_ceil": "half_up",
    "floor": "down",
    "ceil": "up",
}
_TRANSFORMATIONS = {
    "half_pixel": ("pixels", 0.5, -0.5),
    "half_pixel_symmetric": ("centres", 0.5, -0.5),
    "pytorch_half_pixel": ("pixels_or_first", 0.5, -0.5),
    "align_corners": ("corners", 0.0, 0.0),
    "asymmetric": ("pixels", 0.0, 0.0),
    "tf_half_pixel_for_nn": ("pixels", 0.0, -0.5),
}
"""The alignment, the input's pixel offset and the output's."""
_BORDERS = {
    "zeros": dml.PaddingMode.CONSTANT,
    "border": dml.PaddingMode.EDGE,
    "reflection": dml.PaddingMode.REFLECTION,
}


@converter("Resize", "Upsample")
def resize(node: Node) -> Expression:
    x, mode = node.input(0), _chosen(node, "mode", _MODES)
    axes = as_axes(node.get("axes", range(x.ndim)), x.ndim)
    try:
        sizes, scales = _target(node, x, axes)
    except NotKnownError:
        if not _can_take_any_scales(node, mode, len(axes)):
            raise
        return _by_scales_from_data(node, mode, axes)
    if node.op_type == "Upsample" or node.opset < 11:
        return _early_resize(x, sizes, mode, scales)
    options = {
        "rounding": _chosen(node, "nearest_mode", _ROUNDINGS),
        "antialiased": bool(node["antialias"]),
        "exclude_outside": bool(node["exclude_outside"]),
        "cubic_coefficient": node["cubic_coeff_a"],
    }
    if node["coordinate_transformation_mode"] == "tf_crop_and_resize":
        return _crop_and_resize(node, axes, sizes, options)
    alignment, *offsets = _chosen(node, "coordinate_transformation_mode", _TRANSFORMATIONS)
    each_axis = [[offset] * x.ndim for offset in offsets]
    return dml.resample(x, sizes, mode, scales, *each_axis, alignment, **options)


@converter("GridSample")
def grid_sample(node: Node) -> Expression:
    mode, border = _chosen(node, "mode", _MODES), _chosen(node, "padding_mode", _BORDERS)
    return dml.grid_sample(node.input(0), node.input(1), mode, border, bool(node["align_corners"]))


@converter("RoiAlign")
def roi_align(node: Node) -> Expression:
    offsets = {"half_pixel": 0.5, "output_half_pixel": 0.0}
    offset = _chosen(node, "coordinate_transformation_mode", offsets) if node.opset >= 16 else 0.0
    functions = {"avg": dml.ReduceFunction.AVERAGE, "max": dml.ReduceFunction.MAX}
    regions, samples = node.input(1), max(node["sampling_ratio"], 0)
    regions = regions.astype(np.promote_types(regions.dtype, "float32")) * node["spatial_scale"]
    if not offset:  # In this older form a region is at least one pixel each way.
        start, end = regions[:, :2], regions[:, 2:]
        regions = dml.join([start, dml.where(end < start + 1, start + 1, end)], 1)
    return dml.roi_align(
        node.input(0),
        regions,
        node.input(2),
        _chosen(node, "mode", functions),
        input_pixel_offset=offset,
        minimum_samples_per_output=samples,
        maximum_samples_per_output=samples or None,
        output_height=node["output_height"],
        output_width=node["output_width"],
        largest_term=node["mode"] == "max",
    )


def _chosen(node: Node, attribute: str, meanings: dict[str, Any]) -> Any:
    """Look a string attribute up in `meanings`, and refuse any other string."""
    return meanings[as_choice(node[attribute], meanings, attribute)]


def _target(node: Node, x: Expression, axes: Sequence[int]) -> tuple[list[Index], list[Any]]:
    """Return the size and the scale of every axis. A scale is None where the sizes imply it."""
    wanted, factors = node.sizes("sizes", []), []
    if not wanted and (array := node.known("scales")) is not None:
        factors = [as_fraction(float(factor), "a scale") for factor in array.flat]
    if len(wanted or factors) != len(axes):
        raise ShapeError(f"it needs either sizes or scales, for each of {len(axes)} axes")
    policies = {"stretch": None, "not_larger": min, "not_smaller": max}
    policy = node.opset >= 18 and _chosen(node, "keep_aspect_ratio_policy", policies)
    if factors:
        pairs = zip(axes, factors, strict=True)
        wanted = [_scaled(node, x.shape[axis], scale) for axis, scale in pairs]
    elif policy:
        given = _known_sizes(node, [x.shape[axis] for axis in axes])
        factors = [policy(map(Fraction, _known_sizes(node, wanted), given))] * len(axes)
        wanted = [math.floor(factors[0] * size + Fraction(1, 2)) for size in given]
    sizes, scales = dict(zip(axes, wanted, strict=True)), dict(zip(axes, factors, strict=False))
    return (
        [sizes.get(axis, size) for axis, size in enumerate(x.shape)],
        [scales.get(axis) for axis in range(x.ndim)],
    )


def _scaled(node: Node, size: Index, scale: Fraction) -> Index:
    """Return a size times a scale. The host works it out if no formula rounds as ONNX does."""
    if (formula := scaled_size(size, scale)) is not None:
        return formula
    scaled = node.as_tensor(size).astype(FLOAT32) * node.constant(float(scale), FLOAT32)
    return dml.size_from(scaled.astype(INT64))


def _can_take_any_scales(node: Node, mode: dml.InterpolationMode, count: int) -> bool:
    scales = node.optional("scales")
    is_plain = not (node["antialias"] or node["exclude_outside"])
    blends_floats = mode is dml.InterpolationMode.LINEAR and is_float(node.input(0).dtype)
    return (
        scales is not None
        and scales.shape == (count,)
        and node["coordinate_transformation_mode"] != "tf_crop_and_resize"
        and (mode is dml.InterpolationMode.NEAREST_NEIGHBOR or (blends_floats and is_plain))
    )


def _by_scales_from_data(
    node: Node, mode: dml.InterpolationMode, axes: Sequence[int]
) -> Expression:
    """Resize by scales that only a run knows. Sizes and places are float32, as the scales are."""
    x, scales = node.input(0), node.input("scales")
    known = node.translation.folder.elements(scales, "its 'scales'").tolist()
    for place, axis in enumerate(axes):
        if known[place] == 1:
            continue
        scale, size = scales[place], node.as_tensor(x.shape[axis]).astype(FLOAT32)
        count = node.as_size((size * scale).astype(INT64))
        places = _places(node, size, count, scale)
        if mode is dml.InterpolationMode.NEAREST_NEIGHBOR:
            x = _clamped_take(x, _nearest(node, places, scale), axis)
        else:
            below = dml.floor(places)
            share = (places - below).reshape(count, *[1] * (x.ndim - 1 - axis))
            left, right = (_clamped_take(x, below + tap, axis) for tap in (0, 1))
            x = dml.where(share == 0, left, (left * (1 - share) + right * share).astype(x.dtype))
    return x


def _places(node: Node, size: Expression, count: Index, scale: Expression) -> Expression:
    """Return where along the input each of `count` results is sampled."""
    alignment, input_offset, output_offset = _TRANSFORMATIONS["asymmetric"]
    if node["coordinate_transformation_mode"]:
        transformation = _chosen(node, "coordinate_transformation_mode", _TRANSFORMATIONS)
        alignment, input_offset, output_offset = transformation
    steps = dml.fill_value_sequence(node.builder, [count], FLOAT32, 0, 1)
    length = node.as_tensor(count).astype(FLOAT32)
    if alignment == "corners":
        return steps * (size - 1) / dml.maximum(length - 1, 1)
    places = (steps - output_offset) / scale - input_offset
    if alignment == "centres":
        return places + (size - length / scale) / 2
    return dml.where(length > 1, places, 0) if alignment == "pixels_or_first" else places


def _nearest(node: Node, places: Expression, scale: Expression) -> Expression:
    if not node["nearest_mode"]:  # The rule of `_early_resize`.
        return dml.where(scale < 1, dml.ceil(places), dml.floor(places))
    rounding = _chosen(node, "nearest_mode", _ROUNDINGS)
    if rounding.startswith("half"):
        return dml.floor(places + 0.5) if rounding == "half_up" else dml.ceil(places - 0.5)
    return dml.ceil(places) if rounding == "up" else dml.floor(places)


def _clamped_take(x: Expression, places: Expression, axis: int) -> Expression:
    return dml.take(x, dml.maximum(places, 0).astype(INT64), axis, "clamp")


def _early_resize(
    x: Expression, sizes: Sequence[Index], mode: dml.InterpolationMode, scales: Sequence[Fraction]
) -> Expression:
    """Before opset 11 nearest places round up on axes that shrink, and down on the others."""
    zeros = [0] * x.ndim
    if any(scale < 1 for scale in scales):
        shrunk = [new if s < 1 else old for old, new, s in zip(x.shape, sizes, scales, strict=True)]
        x = dml.resample(x, shrunk, mode, [min(s, 1) for s in scales], zeros, zeros, rounding="up")
    return dml.resample(x, sizes, mode, [max(s, 1) for s in scales], zeros, zeros, rounding="down")


def _crop_and_resize(
    node: Node, axes: Sequence[int], sizes: Sequence[Index], options: dict[str, Any]
) -> Expression:
    """Spread the samples from one end of a region to the other, and fill those outside."""
    x, roi = node.input(0), node.known("roi")
    if roi is None or roi.size != 2 * len(axes):
        raise ArgumentError(f"its 'roi' must have two values for each of {len(axes)} axes")
    scales, offsets = [Fraction(1)] * x.ndim, [Fraction(0)] * x.ndim
    masks = []
    for axis, ends in zip(axes, roi.reshape(2, -1).T.tolist(), strict=True):
        if ends == [0, 1] and sizes[axis] == x.shape[axis]:
            continue
        size, count = _known_sizes(node, [x.shape[axis], sizes[axis]])
        first, last = (as_fraction(end, "roi") * (size - 1) for end in ends)
        if count == 1 or size == 1:
            first, step = (first + last) / 2, Fraction(0)
        elif first < last:
            step = (last - first) / (count - 1)
        else:
            node.refuse("its 'roi' is empty or reversed")
        scales[axis], offsets[axis] = 1 / (step or Fraction(1)), -first
        if step:
            least, most = math.ceil(-first / step), math.floor((size - 1 - first) / step)
        else:
            least, most = 0, count if 0 <= first <= size - 1 else -1
        shape = [count, *[1] * (x.ndim - 1 - axis)]
        places = dml.fill_value_sequence(node.builder, shape, "int64", 0, 1)
        least, most = (min(max(end, -1), count) for end in (least, most))
        masks.append(dml.logical_and(places >= least, places <= most))
    mode = _chosen(node, "mode", _MODES)
    result = dml.resample(x, sizes, mode, scales, offsets, [0] * x.ndim, **options)
    for mask in masks:
        fill = node.constant(node["extrapolation_value"], "float32").astype(x.dtype)
        result = dml.where(mask, result, fill)
    return result


def _known_sizes(node: Node, sizes: Sequence[Index]) -> list[int]:
    known = [node.known_size(size, "a size in this form") for size in sizes]
    if min(known, default=1) <= 0:
        node.refuse(f"this form needs sizes above 0, not {known}")
    return known
