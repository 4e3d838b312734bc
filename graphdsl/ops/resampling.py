"""Resizing, by sampling the input at evenly spaced positions along each axis."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from fractions import Fraction
from functools import partial
from typing import Any

import numpy as np

from graphdsl.errors import ArgumentError, ArgumentTypeError, ShapeError
from graphdsl.graph.arguments import as_choice, as_list, as_member, as_number, as_shape
from graphdsl.graph.descriptions import Size2D
from graphdsl.graph.enums import InterpolationMode
from graphdsl.ir.index import Index, expand, maximum, minimum
from graphdsl.ir.reducers import Smallest, Total
from graphdsl.ir.scalar import Load, Scalar, call, cast, guard, number, select
from graphdsl.ir.shapes import describe, estimate
from graphdsl.ir.tensor import INT64, DType, Tensor, computed_as, is_float
from graphdsl.ops.core.interpolation import InterpolationFilter, summed
from graphdsl.ops.core.lowering import (
    Indices,
    expect_rank,
    look_up,
    map_over,
    read,
    reduce_over,
    replace_axis,
    require,
)
from graphdsl.ops.core.operator import operator
from graphdsl.ops.core.promotion import float_type

_ALIGNMENTS = ("pixels", "centres", "corners", "pixels_or_first")
_ROUNDINGS = ("down", "up", "half_down", "half_up")
_HALF = Fraction(1, 2)
_SMALL = 256
"""Terms up to this size are safe in an index, which may be only 32 bits wide."""


@operator
def resample(
    input: Tensor,
    output_sizes: Sequence[Any],
    mode: InterpolationMode,
    scales: Sequence[float | None] = (),
    input_pixel_offsets: Sequence[float] = (),
    output_pixel_offsets: Sequence[float] = (),
    alignment: str = "pixels",
    rounding: str = "half_up",
    antialiased: bool = False,
    exclude_outside: bool = False,
    cubic_coefficient: float = -0.75,
) -> Tensor:
    """Resize to `output_sizes`. That and the next three lists have a value for every axis.

    Element `i` is sampled at `(i - output_pixel_offset) / scale - input_pixel_offset`. By default
    the scale is the ratio of the sizes, and the offsets make that `(i + 0.5) / scale - 0.5`.

    That is the `alignment` `"pixels"`. `"centres"` shifts the samples to centre the result on the
    input, `"corners"` spreads them from the first element to the last whatever the scale, and
    `"pixels_or_first"` takes the first element where the result has only one.

    `NEAREST_NEIGHBOR` rounds the place `"down"`, `"up"`, `"half_down"` or `"half_up"`. The other
    modes repeat the edges, or with `exclude_outside` give no weight to what lies past them, and
    round an integer result. `antialiased` widens their filter on axes that shrink.
    """
    shape = as_shape(output_sizes, "output_sizes")
    if len(shape) != len(input.shape):
        raise ShapeError(
            f"output_sizes {describe(shape)} needs a size for each axis of {describe(input.shape)}"
        )
    columns = (
        _fractions(scales, "scales", len(shape), None),
        _fractions(input_pixel_offsets, "input_pixel_offsets", len(shape), _HALF),
        _fractions(output_pixel_offsets, "output_pixel_offsets", len(shape), -_HALF),
    )
    as_choice(alignment, _ALIGNMENTS, "alignment")
    as_choice(rounding, _ROUNDINGS, "rounding")
    rows = zip(input.shape, shape, *columns, strict=True)
    transforms = [_axis_transform(alignment, *row) for row in rows]
    as_member(mode, InterpolationMode, "mode")
    if mode is InterpolationMode.NEAREST_NEIGHBOR:
        return _resized(input, transforms, partial(_nearest, rounding=rounding))
    filter = InterpolationFilter(mode, as_number(cubic_coefficient, "cubic_coefficient"))
    along = _antialiased if antialiased else _interpolated
    return _resized(input, transforms, partial(along, filter=filter, exclude=exclude_outside))


@operator
def up_sample_2d(
    input: Tensor, scale_size: Size2D, interpolation_mode: InterpolationMode
) -> Tensor:
    """Enlarge the last two axes by whole factors, sampling at `(i + 0.5) / scale - 0.5`."""
    expect_rank(input, 2)
    if not isinstance(scale_size, Size2D):
        raise ArgumentTypeError(f"scale_size must be a Size2D, not {scale_size!r}")
    factors = [*[1] * (len(input.shape) - 2), int(scale_size.height), int(scale_size.width)]
    transforms = [
        _axis_transform("pixels", size, size * factor, Fraction(factor), _HALF, -_HALF)
        for size, factor in zip(input.shape, factors, strict=True)
    ]
    mode = as_member(interpolation_mode, InterpolationMode, "interpolation_mode")
    if mode is InterpolationMode.NEAREST_NEIGHBOR:
        return _resized(input, transforms, partial(_nearest, rounding="half_up"))
    return _resized(input, transforms, partial(_interpolated, filter=InterpolationFilter(mode)))


def as_fraction(value: Any, what: str) -> Fraction:
    """Return the simple ratio that a float stands for, so that 0.6 is 3/5 in any precision."""
    if not abs(number := as_number(value, what)) < 2**24:
        raise ArgumentError(f"{what} must be finite and below 2**24, not {value}")
    ratios = (Fraction(number).limit_denominator(1 << bits) for bits in range(4, 28, 4))
    fallback = Fraction(number).limit_denominator(1 << 24)
    return next((x for x in ratios if np.float32(float(x)) == np.float32(number)), fallback)


def scaled_size(size: Index, scale: Fraction) -> Index | None:
    """Return `size * scale` as ONNX works it out: in float32, and then rounded down.

    So 100 * 1.05 is 104. A symbolic size gives None if integer arithmetic would give another
    result for some size below 65,536.
    """
    top, bottom, factor = scale.numerator, scale.denominator, np.float32(float(scale))
    if bottom == 1:
        return size * top
    if isinstance(size, int):
        return int(np.float32(size) * factor)
    sizes = np.arange(1 << 16)
    agrees = (np.floor(sizes.astype(np.float32) * factor) == sizes * top // bottom).all()
    return size * top // bottom if agrees else None


@dataclass(frozen=True)
class _AxisTransform:
    """The coordinate transform of one axis, from `count` output elements to `size` input ones.

    Output `i` samples the input at `(i * step + start) / unit`. Integers keep ties exact, so that
    every device picks the same neighbour.
    """

    size: Index
    count: Index
    step: Index
    start: Index
    unit: Index
    scale: Fraction | None
    """None if it is not known until the model runs."""

    @property
    def changes_nothing(self) -> bool:
        in_step = self.step == self.unit or self.count == 1
        return self.size == self.count and self.start == 0 and in_step

    @property
    def fits_an_index(self) -> bool:
        """Whether the terms are small known integers, so that index arithmetic can hold them."""
        return all(
            isinstance(x, int) and abs(x) <= _SMALL for x in (self.step, self.start, self.unit)
        )

    def rounded(self, rounding: str) -> "_AxisTransform":
        """Return the transform whose positions, rounded down, are these rounded as asked."""
        half = self.unit
        shift = {"down": 0, "up": 2 * half - 1, "half_down": half - 1, "half_up": half}[rounding]
        return replace(self, step=2 * self.step, start=2 * self.start + shift, unit=2 * half)

    def locate(self, i: Index) -> tuple[Scalar, Scalar]:
        """Return the floor of output `i`'s position, and the remainder in `1 / unit`s."""
        if self.fits_an_index:
            place = i * self.step + self.start
            return number(place // self.unit, INT64), number(place % self.unit, INT64)
        step, start, unit = (number(x, INT64) for x in (self.step, self.start, self.unit))
        units = number(i, INT64) * step + start
        below = select(units < 0, units - unit + 1, units) / unit
        return below, units - below * unit

    def neighbour(self, i: Index, tap: Index, value: Callable[[Index], Scalar]) -> Scalar:
        """Return `value(index)` for the index `tap` after the floor of `i`'s position, clamped."""
        if not self.fits_an_index:
            return look_up(self.locate(i)[0] + number(tap, INT64), self.size, value)
        index = (i * self.step + self.start) // self.unit + tap
        return value(minimum(maximum(index, 0), self.size - 1))

    def distance(self, i: Index, tap: Scalar) -> Scalar:
        """Return how far the element `tap` after the floor of `i`'s position is from the latter."""
        return tap - cast(self.locate(i)[1], tap.dtype) / number(self.unit, tap.dtype)

    def contains(self, index: Scalar) -> Scalar:
        return call("and", index >= 0, index < number(self.size, INT64))

    def narrowing(self, dtype: DType) -> Scalar | float:
        """Return `min(scale, 1)`, by which an antialiasing filter multiplies distances."""
        if self.scale:
            return min(float(self.scale), 1)
        ratio = number(self.count, dtype) / number(self.size, dtype)
        return guard([self.size - self.count], ratio, 1)

    def widened(self, length: int) -> Index:
        """Return `length` over `min(scale, 1)`, rounded up."""
        if self.scale:
            return math.ceil(length / min(self.scale, Fraction(1)))
        count = maximum(self.count, 1)
        return maximum((length * self.size + count - 1) // count, length)


def _fractions(values: Any, what: str, rank: int, default: Fraction | None) -> list[Any]:
    given = as_list(values, what) or [None] * rank
    if len(given) != rank:
        raise ShapeError(f"{what} {given} needs a value for each of the {rank} axes")
    return [default if value is None else as_fraction(value, what) for value in given]


def _axis_transform(
    alignment: str,
    size: Index,
    count: Index,
    scale: Fraction | None,
    input_offset: Fraction,
    output_offset: Fraction,
) -> _AxisTransform:
    """Work out one axis's transform from the arguments of `resample`."""
    require("an empty axis cannot be resized to hold anything", count, (size - 1) * count)
    if scale is not None and scale <= 0:
        raise ArgumentError(f"a scale must be above 0, not {float(scale)}")
    scale = scale or _known_ratio(count, size)
    grown, given = (scale.numerator, scale.denominator) if scale else (count, size)
    # The place is (i - output_offset) * given / grown - input_offset, over one denominator.
    parts = math.lcm(input_offset.denominator, output_offset.denominator, 2)
    step, unit = given * parts, grown * parts
    start = -int(output_offset * parts) * given - int(input_offset * parts) * grown
    if alignment == "centres":
        start += (size * grown - count * given) * (parts // 2)
    elif alignment == "pixels_or_first" and count != size:
        start *= minimum(count - 1, 1)
    elif alignment == "corners":
        step, start, unit = (1, 0, 1) if count == size else (size - 1, 0, maximum(count - 1, 1))
    if isinstance(step, int) and isinstance(start, int) and isinstance(unit, int):
        common = math.gcd(step, start, unit)
        step, start, unit = step // common, start // common, unit // common
    return _AxisTransform(size, count, step, start, unit, scale)


def _known_ratio(count: Index, size: Index) -> Fraction | None:
    """Return `count / size` if that is the same whatever the symbols are, and else None."""
    if count == 0:
        return Fraction(1)
    ratio = Fraction(estimate(count), estimate(size))
    return ratio if expand(count * ratio.denominator - size * ratio.numerator) == 0 else None


def _resized(
    input: Tensor,
    transforms: Sequence[_AxisTransform],
    along: Callable[[Tensor, int, _AxisTransform], Tensor],
) -> Tensor:
    """Resize one axis after another. Fusion decides which of the steps are worth storing."""
    result = input
    for axis, transform in enumerate(transforms):
        if not transform.changes_nothing:
            result = along(result, axis, transform)

    def finished(at: Indices) -> Scalar:
        value = read(result, at)
        needs_rounding = is_float(value.dtype) and not is_float(input.dtype)
        return cast(call("rint", value), input.dtype) if needs_rounding else value

    return map_over(result.shape, input.dtype, finished)


def _nearest(input: Tensor, axis: int, transform: _AxisTransform, rounding: str) -> Tensor:
    rounded = transform.rounded(rounding)
    return map_over(
        replace_axis(input.shape, axis, transform.count),
        input.dtype,
        lambda at: rounded.neighbour(at[axis], 0, lambda i: Load(input, replace_axis(at, axis, i))),
    )


def _interpolated(
    input: Tensor,
    axis: int,
    transform: _AxisTransform,
    filter: InterpolationFilter,
    exclude: bool = False,
) -> Tensor:
    """Resize one axis with a linear or cubic filter, which blends two or four neighbours."""
    dtype = computed_as(float_type(input.dtype))

    def weight(i: Index, tap: int) -> Scalar:
        index = transform.locate(i)[0] + number(tap, INT64)
        share = filter.weight(transform.distance(i, number(tap, dtype)))
        return select(transform.contains(index), share, 0) if exclude else share

    def term(at: Indices, tap: int) -> Scalar:
        value = transform.neighbour(
            at[axis], tap, lambda i: read(input, replace_axis(at, axis, i), dtype)
        )
        return weight(at[axis], tap) * value

    def blend(at: Indices) -> Scalar:
        value = summed(term(at, tap) for tap in filter.taps)
        return value / summed(weight(at[axis], tap) for tap in filter.taps) if exclude else value

    return map_over(replace_axis(input.shape, axis, transform.count), dtype, blend)


def _antialiased(
    input: Tensor, axis: int, transform: _AxisTransform, filter: InterpolationFilter, exclude: bool
) -> Tensor:
    """Resize one axis with a filter that widens as the axis shrinks.

    Each result is a weighted sum over a window of neighbours. Every line along the axis has the
    same windows and weights, so those are tables, which known sizes turn into constants.
    """
    if transform.scale and transform.scale >= 1:
        return _interpolated(input, axis, transform, filter, exclude)
    dtype = computed_as(float_type(input.dtype))
    starts, weights = _windows(transform, filter, exclude, dtype)
    length = weights.shape[1]

    def term(at: Indices, tap: Indices) -> Scalar:
        value = look_up(
            read(starts, [at[axis]]),
            maximum(transform.size - length, 0) + 1,  # Provably not empty, so it needs no guard.
            lambda start: read(input, replace_axis(at, axis, start + tap[0]), dtype),
        )
        weight = read(weights, [at[axis], *tap])
        # A window may be longer than its filter, and must not spread a NaN that lies in the excess.
        is_real = is_float(input.dtype)
        return weight * (select(call("equal", weight, 0), 0, value) if is_real else value)

    shape = replace_axis(input.shape, axis, transform.count)
    return reduce_over(shape, [length], Total(dtype), term)[0]


def _windows(
    transform: _AxisTransform, filter: InterpolationFilter, exclude: bool, dtype: DType
) -> tuple[Tensor, Tensor]:
    """Return where each output's window starts, `[count]`, and its weights, `[count, length]`.

    A window lies inside the input, so that its taps need no bounds checks, and its weights add up
    to 1. Unless `exclude` drops it, the weight that falls past an edge goes to the edge's element.
    """
    count, last = transform.count, number(transform.size - 1, INT64)
    radius, diameter = (transform.widened(x * filter.radius) for x in (1, 2))
    length = minimum(diameter, transform.size)

    def weight(i: Index, index: Scalar) -> Scalar:
        distance = transform.distance(i, cast(index - transform.locate(i)[0], dtype))
        return filter.weight(distance * transform.narrowing(dtype))

    def nearby(i: Index, tap: Index) -> Scalar:
        return transform.locate(i)[0] + number(tap + 1 - radius, INT64)

    def if_weighted(at: Indices, tap: Indices) -> Scalar:
        index = nearby(at[0], tap[0])
        return select(call("equal", weight(at[0], index), 0), last, index)

    def weight_where(test: Callable[[Scalar], Scalar]) -> Callable[[Indices, Indices], Scalar]:
        return lambda at, tap: select(test(x := nearby(at[0], tap[0])), weight(at[0], x), 0)

    (firsts,) = reduce_over([count], [2 * radius], Smallest(INT64), if_weighted)
    latest = number(transform.size - length, INT64)
    starts = map_over(
        [count], INT64, lambda at: call("minimum", call("maximum", read(firsts, at), 0), latest)
    )
    tests = [transform.contains] + ([] if exclude else [lambda x: x < 0, lambda x: x > last])
    sums = reduce_over([count], [2 * radius], Total(dtype, len(tests)), *map(weight_where, tests))

    def share(at: Indices) -> Scalar:
        i, tap = at
        index, totals = read(starts, [i]) + number(tap, INT64), [read(x, [i]) for x in sums]
        edges = zip((number(0, INT64), last), totals[1:], strict=False)
        overhangs = (select(call("equal", index, edge), x, 0) for edge, x in edges)
        return summed([weight(i, index), *overhangs]) / summed(totals)

    return starts, map_over([count, length], dtype, share)
