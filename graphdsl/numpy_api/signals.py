"""NumPy's functions of sampled signals: differences, windows, convolution and interpolation."""

from typing import Any

import numpy as np

import graphdsl.limits as limits
from graphdsl.errors import ArgumentError, ArgumentTypeError, ShapeError
from graphdsl.graph.arguments import as_axis, as_choice, as_integer, as_size
from graphdsl.ir.index import Index, high, maximum, minimum
from graphdsl.ir.shapes import describe
from graphdsl.ir.tensor import INT64
from graphdsl.numpy_api.dispatch import implements
from graphdsl.numpy_api.operands import (
    as_floats,
    as_type,
    axes_of,
    counting,
    filled,
    joint_type,
    listed,
    requiring,
    sliced,
    window,
)
from graphdsl.numpy_api.views import expand_dims, moveaxis, with_leading_ones
from graphdsl.ops import library as ops
from graphdsl.ops.core.expression import Expression
from graphdsl.ops.core.lowering import replace_axis

SHORT_TABLE = 128
"""A value is compared with each entry of a table this short, which is faster than a search."""

_TIER_BITS = 4
"""How many steps of a binary search are taken or left out together."""


@implements("diff")
def _diff(
    a: Expression,
    n: int = 1,
    axis: int = -1,
    prepend: Expression | None = None,
    append: Expression | None = None,
) -> Expression:
    axis = as_axis(axis, a.ndim)
    if as_integer(n, "n", 0) and (prepend is not None or append is not None):
        edge = replace_axis(a.shape, axis, 1)
        parts = [x for x in (prepend, a, append) if x is not None]
        a = ops.join([x if x.ndim else ops.broadcast_to(x, edge) for x in parts], axis)
    for _ in range(n):
        later, earlier = sliced(a, axis, 1, None), sliced(a, axis, None, -1)
        a = later != earlier if a.dtype.kind == "b" else later - earlier
    return a


@implements("gradient")
def _gradient(f: Expression, *varargs: Any, axis: Any = None, edge_order: int = 1) -> Any:
    axes = axes_of(axis, f.ndim)
    if edge_order != 1:
        raise ArgumentTypeError(f"edge_order={edge_order} is not supported on expressions")
    if len(varargs) not in (0, 1, len(axes)) or any(map(np.ndim, varargs)):
        raise ArgumentTypeError("the spacing must be one number, or one for each axis")
    steps = list(varargs) if len(varargs) > 1 else list(varargs or [1]) * len(axes)
    dtype, (x,) = as_floats(f)
    slopes = [as_type(_slope(x, *each), dtype) for each in zip(axes, steps, strict=True)]
    return slopes[0] if len(slopes) == 1 else tuple(slopes)


def _slope(x: Expression, axis: int, step: Any) -> Expression:
    """Central differences, and one-sided ones at the ends."""
    size = x.shape[axis]
    if isinstance(size, int) and size < 2:
        raise ShapeError(f"axis {axis} of {describe(x.shape)} needs at least 2 elements")

    def difference(start: Index, gap: int, count: Index) -> Expression:
        rise = window(x, axis, start + gap, count) - window(x, axis, start, count)
        return ops.true_divide(rise, gap * step)

    return ops.join(
        [difference(0, 1, 1), difference(0, 2, size - 2), difference(size - 2, 1, 1)], axis
    )


@implements("trapezoid")
def _trapezoid(
    y: Expression, x: Expression | None = None, dx: Any = 1.0, axis: int = -1
) -> Expression:
    axis = as_axis(axis, y.ndim)
    if x is not None and x.ndim == 1:
        dx = expand_dims(_diff(x), [other for other in range(y.ndim) if other != axis])
    elif x is not None:
        dx = _diff(x, axis=axis - y.ndim)
    dtype, (y, *_) = as_floats(y, *[] if x is None else [x])
    return as_type(
        ((sliced(y, axis, 1, None) + sliced(y, axis, None, -1)) * dx / 2).sum(axis), dtype
    )


@implements("lib.stride_tricks.sliding_window_view")
def _sliding_window_view(x: Expression, window_shape: Any, axis: Any = None) -> Expression:
    widths = [as_size(width, "window_shape") for width in listed(window_shape)]
    axes = range(x.ndim) if axis is None else [as_axis(each, x.ndim) for each in listed(axis)]
    if len(widths) != len(axes):
        raise ShapeError(
            f"window_shape {describe(widths)} needs a size for each of {len(axes)} axes"
        )
    for each, width in zip(axes, widths, strict=True):
        message = f"a window of {width} does not fit axis {each} of {describe(x.shape)}"
        spare = x.shape[each] - width
        if isinstance(spare, int) and spare < 0:
            raise ShapeError(message)
        places = counting(x, spare + 1)[:, None] + counting(x, width)
        windows = requiring(ops.take(x, places, each, out_of_range="clamp"), message, spare)
        x = moveaxis(windows, each + 1, -1)
    return x


@implements("convolve")
def _convolve(a: Expression, v: Expression, mode: str = "full") -> Expression:
    return _sliding_products(a, v, mode, is_correlation=False)


@implements("correlate")
def _correlate(a: Expression, v: Expression, mode: str = "valid") -> Expression:
    return _sliding_products(a, with_leading_ones(v, 1)[::-1], mode, is_correlation=True)


def _sliding_products(a: Expression, v: Expression, mode: str, is_correlation: bool) -> Expression:
    """Return the part of the full convolution of two vectors that `mode` names."""
    a, v = with_leading_ones(a, 1), with_leading_ones(v, 1)
    if a.ndim > 1 or v.ndim > 1:
        raise ShapeError(f"it takes vectors, not {describe(a.shape)} and {describe(v.shape)}")
    (n,), (m,) = a.shape, v.shape
    shorter, longer = minimum(n, m), maximum(n, m)
    start: Index
    match as_choice(mode, ["full", "same", "valid"], "mode"):
        case "full":
            start, count = 0, n + m - 1
        case "valid":
            start, count = shorter - 1, longer - shorter + 1
        case _:  # NumPy swaps the vectors if `v` is longer, which mirrors a correlation's centre.
            is_mirrored = minimum(longer - n, 1) if is_correlation else 0
            start, count = (shorter - 1 + is_mirrored) // 2, longer
    if isinstance(n, int) and (not isinstance(m, int) or m > n):
        a, v, n, m = v, a, m, n  # Each result sums over the vector that is likely to be shorter.
    places = counting(a, maximum(count, 0))[:, None] + start - counting(a, m)
    # Products past the ends are left out, since zeros there would turn an infinity into NaN.
    products = ops.take(a, places, out_of_range="clamp") * v
    result = products.sum(-1, joint_type(a, v), where=(places >= 0) & (places < n))
    return requiring(result, "neither vector may be empty", n - 1, m - 1)


@implements("searchsorted")
def searchsorted(a: Expression, v: Expression, side: str = "left") -> Expression:
    """Count the elements of `a` that come before each value. NaN comes after every number."""
    if a.ndim != 1:
        raise ShapeError(f"the sorted values {describe(a.shape)} must be a vector")
    is_left = as_choice(side, ["left", "right"], "side") == "left"

    def comes_before(entries: Expression, values: Expression) -> Expression:
        if is_left:
            return (entries < values) | ops.is_nan(values) & ~ops.is_nan(entries)
        return (entries <= values) | ops.is_nan(values)

    (length,) = a.shape
    if high(length) <= SHORT_TABLE:
        return comes_before(a, v[..., None]).sum(-1)
    # A binary search. Past the end it finds the last entry again, so the count is clipped.
    count, a, flat = filled(v, [0], INT64, 0), never_empty(a), v.reshape([v.size])
    bits = int(min(high(length), limits.ELEMENTS)).bit_length()
    for lowest in reversed(range(0, bits, _TIER_BITS)):
        # The tiers that a symbolic table is too short for are given no values, and so no work.
        size = v.size * minimum(length // 2**lowest, 1) if lowest else v.size
        values = flat[:size]
        count = ops.padding(count, ops.PaddingMode.CONSTANT, 0, [0], [values.size - count.size])
        for bit in reversed(range(lowest, min(lowest + _TIER_BITS, bits))):
            entries = ops.take(a, count + (2**bit - 1), out_of_range="clamp")
            count = ops.where(comes_before(entries, values), count + 2**bit, count)
    return ops.minimum(count, length).reshape(v.shape)


def never_empty(table: Expression) -> Expression:
    """Return a vector as it is, or one zero in a run where it is empty, so it can be indexed."""
    missing = maximum(1 - table.shape[0], 0)
    return (
        table if missing == 0 else ops.padding(table, ops.PaddingMode.CONSTANT, 0, [0], [missing])
    )


@implements("digitize")
def _digitize(x: Expression, bins: Expression, right: bool = False) -> Expression:
    rises = (bins[:1] <= bins[-1:]).all()
    below = searchsorted(ops.where(rises, bins, bins[::-1]), x, "left" if right else "right")
    return ops.where(rises, below, bins.shape[0] - below)


@implements("interp")
def _interp(
    x: Expression, xp: Expression, fp: Expression, left: Any = None, right: Any = None
) -> Expression:
    if xp.ndim != 1 or fp.ndim != 1:
        raise ArgumentError("xp and fp must be vectors")
    dtype, (x, xp, fp) = as_floats(x, xp, fp)
    after = searchsorted(xp, x, "right")
    before = ops.maximum(after - 1, 0)
    x0, x1, y0, y1 = (
        ops.take(points, place, out_of_range="clamp")
        for points in (xp, fp)
        for place in (before, after)
    )
    result = ops.where((x == x0) | (y0 == y1), y0, (y1 - y0) / (x1 - x0) * (x - x0) + y0)
    if left is not None:
        result = ops.where(x < xp[0], left, result)
    if right is not None:
        result = ops.where(x > xp[-1], right, result)
    result, spare = ops.where(ops.is_nan(x), x, result), xp.size - fp.size
    return requiring(as_type(result, dtype), "xp and fp must be equally long", spare, -spare)
