"""NumPy's functions that join, split, repeat and pad."""

import functools
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from graphdsl.errors import ArgumentError, ArgumentTypeError, ShapeError
from graphdsl.graph.arguments import as_array, as_axis, as_choice, as_integer, as_size, is_list
from graphdsl.graph.enums import PaddingMode
from graphdsl.ir.index import Index, maximum
from graphdsl.ir.shapes import describe
from graphdsl.ir.tensor import INT64
from graphdsl.numpy_api.bounds import as_offset
from graphdsl.numpy_api.dispatch import implements
from graphdsl.numpy_api.operands import (
    along,
    as_array_operand,
    as_indices,
    as_type,
    axes_of,
    filled,
    listed,
    requiring,
    sliced,
    window,
)
from graphdsl.numpy_api.selection import repeated_places
from graphdsl.numpy_api.views import as_volume, expand_dims, moveaxis, with_leading_ones
from graphdsl.ops import library as ops
from graphdsl.ops.core.expression import Expression, one_integer
from graphdsl.ops.core.lowering import replace_axis
from graphdsl.ops.core.subscripts import from_start

_COPYING_MODES = {
    "edge": PaddingMode.EDGE,
    "reflect": PaddingMode.REFLECTION,
    "symmetric": PaddingMode.SYMMETRIC,
    "wrap": PaddingMode.WRAP,
}
_STATISTIC_MODES = {"maximum": Expression.max, "minimum": Expression.min, "mean": Expression.mean}


@implements("concatenate")
def _concatenate(
    arrays: Sequence[Expression], axis: Any = 0, out: None = None, *, dtype: Any = None
) -> Expression:
    parts = [as_type(x.ravel() if axis is None else x, dtype) for x in arrays]
    return ops.join(parts, 0 if axis is None else axis)


@implements("append")
def _append(arr: Expression, values: Expression, axis: Any = None) -> Expression:
    return _concatenate([arr, values], axis)


@implements("stack")
def _stack(
    arrays: Sequence[Expression], axis: int = 0, out: None = None, *, dtype: Any = None
) -> Expression:
    return _concatenate([expand_dims(x, axis) for x in arrays], axis, dtype=dtype)


@implements("vstack")
def _vstack(tup: Sequence[Expression], *, dtype: Any = None) -> Expression:
    return _concatenate([with_leading_ones(x, 2) for x in tup], 0, dtype=dtype)


@implements("hstack")
def _hstack(tup: Sequence[Expression], *, dtype: Any = None) -> Expression:
    return _concatenate([with_leading_ones(x, 1) for x in tup], int(tup[0].ndim > 1), dtype=dtype)


@implements("dstack")
def _dstack(tup: Sequence[Expression]) -> Expression:
    return _concatenate([as_volume(x) for x in tup], 2)


@implements("column_stack")
def _column_stack(tup: Sequence[Expression]) -> Expression:
    return _concatenate([x if x.ndim > 1 else x.reshape(x.size, 1) for x in tup], 1)


@implements("block")
def _block(arrays: Any, *, like: Expression) -> Expression:
    """The innermost lists are joined along the last axis, and each outer one an axis sooner."""

    def joined(item: Any, rank: int) -> tuple[Expression, int]:
        """Return a block with at least `rank` axes, and the depth of its lists."""
        if not isinstance(item, list):
            return with_leading_ones(as_array_operand(item, [like]), rank), 0
        blocks = [joined(part, rank + 1) for part in item]
        if len(depths := {depth + 1 for _, depth in blocks}) != 1:
            raise ShapeError("the lists must all be nested equally deeply, and none may be empty")
        most, (depth,) = max(x.ndim for x, _ in blocks), depths
        return ops.join([with_leading_ones(x, most) for x, _ in blocks], -depth), depth

    return joined(arrays, 0)[0]


@implements("insert")
def _insert(arr: Expression, obj: Any, values: Expression, axis: Any = None) -> Expression:
    x, axis = along(arr, axis)
    if isinstance(obj, Expression):
        obj = as_type(one_integer(obj, "obj"), INT64)
        obj = ops.where(obj < 0, obj + x.shape[axis], obj)
    place = from_start(as_size(obj, "obj"), x.shape[axis])
    new = moveaxis(with_leading_ones(as_type(values, x.dtype), x.ndim), 0, axis)
    new = ops.broadcast_to(new, replace_axis(x.shape, axis, new.shape[axis]))
    before, after = window(x, axis, 0, place), window(x, axis, place, x.shape[axis] - place)
    return ops.join([before, new, after], axis)


@implements("array_split")
def _array_split(ary: Expression, indices_or_sections: Any, axis: int = 0) -> list[Expression]:
    axis = as_axis(axis, ary.ndim)
    if is_list(indices_or_sections):
        starts, stops = [None, *indices_or_sections], [*indices_or_sections, None]
        return [sliced(ary, axis, *bounds) for bounds in zip(starts, stops, strict=True)]
    count = as_integer(indices_or_sections, "the number of sections", 1)
    return ops.split(ary, axis, [(ary.shape[axis] + i) // count for i in reversed(range(count))])


@implements("split")
def _split(ary: Expression, indices_or_sections: Any, axis: int = 0) -> list[Expression]:
    if is_list(indices_or_sections):
        return _array_split(ary, indices_or_sections, axis)
    count = as_integer(indices_or_sections, "the number of sections", 1)
    return ops.split(ary, axis, [ary.shape[as_axis(axis, ary.ndim)] // count] * count)


@implements("vsplit")
def _vsplit(ary: Expression, indices_or_sections: Any) -> list[Expression]:
    return _split(ary, indices_or_sections, 0)


@implements("hsplit")
def _hsplit(ary: Expression, indices_or_sections: Any) -> list[Expression]:
    return _split(ary, indices_or_sections, int(ary.ndim > 1))


@implements("dsplit")
def _dsplit(ary: Expression, indices_or_sections: Any) -> list[Expression]:
    return _split(ary, indices_or_sections, 2)


@implements("unstack")
def _unstack(x: Expression, *, axis: int = 0) -> tuple[Expression, ...]:
    before = [slice(None)] * as_axis(axis, x.ndim)
    return tuple(x[(*before, place)] for place in range(_known_size(x, len(before))))


@implements("delete")
def _delete(arr: Expression, obj: Any, axis: Any = None) -> Expression:
    x, axis = along(arr, axis)
    if isinstance(obj, Expression):
        if obj.dtype.kind != "b":
            nothing = filled(x, [x.shape[axis]], bool, False)
            obj = ops.scatter_elements(nothing, obj.ravel(), filled(x, [obj.size], bool, True))
        return x[(*[slice(None)] * axis, ~obj)]
    try:
        kept = np.delete(np.arange(_known_size(x, axis)), obj)
    except (IndexError, ValueError) as error:
        raise ArgumentError(str(error)) from None
    return ops.take(x, kept, axis)


@implements("tile")
def _tile(A: Expression, reps: Any) -> Expression:
    counts = listed(reps)
    return ops.tile(with_leading_ones(A, len(counts)), [1] * (A.ndim - len(counts)) + counts)


@implements("repeat")
def _repeat(a: Expression, repeats: Any, axis: Any = None) -> Expression:
    x, axis = along(a, axis)
    if is_list(repeats) and len(repeats) > 1 and any(isinstance(y, Expression) for y in repeats):
        repeats = as_indices(list(repeats), x)
    if isinstance(repeats, Expression) and repeats.size != 1:
        if repeats.ndim != 1:
            raise ShapeError(f"repeats {describe(repeats.shape)} must be a number or a vector")
        result, spare = ops.take(x, repeated_places(repeats), axis), repeats.size - x.shape[axis]
        message = f"there are {repeats.size} repeats for {x.shape[axis]} elements"
        return requiring(result, message, spare, -spare)
    counts = listed(repeats)
    if len(counts) != 1:
        counts = [as_integer(count, "each of repeats", 0) for count in counts]
        if len(counts) != _known_size(x, axis):
            raise ShapeError(f"there are {len(counts)} repeats for {x.shape[axis]} elements")
        return ops.take(x, np.repeat(np.arange(len(counts)), counts), axis)
    count, single = as_size(counts[0], "repeats"), expand_dims(x, axis + 1)
    copies = ops.broadcast_to(single, replace_axis(single.shape, axis + 1, count))
    return copies.reshape(replace_axis(x.shape, axis, x.shape[axis] * count))


@implements("roll")
def _roll(a: Expression, shift: Any, axis: Any = None) -> Expression:
    if axis is None:
        return _roll(a.ravel(), shift, 0).reshape(a.shape)
    shifts = listed(shift)
    count = max(len(shifts), len(listed(axis)))
    for amount, each in zip(_spread(shifts, count), _spread(listed(axis), count), strict=True):
        rolled = as_axis(each, a.ndim)
        size = a.shape[rolled]
        if (moved := as_offset(amount, "shift") % maximum(size, 1)) != 0:
            parts = [window(a, rolled, size - moved, moved), window(a, rolled, 0, size - moved)]
            a = ops.join(parts, rolled)
    return a


@implements("pad")
def _pad(
    array: Expression, pad_width: Any, mode: str = "constant", *, constant_values: Any = None
) -> Expression:
    if isinstance(pad_width, Mapping):
        named = dict(zip(axes_of(list(pad_width), array.ndim), pad_width.values(), strict=True))
        pad_width = [_spread(listed(named.get(axis, 0)), 2) for axis in range(array.ndim)]
    pairs = _pairs(_as_widths(pad_width), array.ndim, "pad_width")
    before, after = ([as_size(x, "pad_width") for x in pairs[:, side]] for side in (0, 1))
    mode = as_choice(mode, ["constant", *_COPYING_MODES, *_STATISTIC_MODES], "mode")
    if mode == "constant":
        values = _pairs(0 if constant_values is None else constant_values, array.ndim, "the values")
        result = _pad_with_values(array, before, after, values)
    elif constant_values is not None:
        raise ArgumentError(f"constant_values= does not apply to the mode {mode!r}")
    elif mode in _COPYING_MODES:
        result = ops.padding(array, _COPYING_MODES[mode], 0, before, after)
    else:
        pad_axis = functools.partial(_pad_with_statistic, mode, before, after)
        result = functools.reduce(pad_axis, range(array.ndim), array)
    return requiring(result, "pad_width must not be negative", *before, *after)


def _as_widths(value: Any) -> Any:
    """Return nested lists of widths, with sizes in place of their expressions."""
    if is_list(value) or (isinstance(value, Expression) and value.ndim):
        return [_as_widths(x) for x in value]
    return as_size(value, "pad_width") if isinstance(value, Expression) else value


def _pad_with_values(
    x: Expression, before: list[Index], after: list[Index], values: Any
) -> Expression:
    """Pad each end of each axis with its own value. In a corner, the later axis wins."""
    with np.errstate(invalid="ignore"):
        fills = as_array(values.tolist(), "constant_values").astype(x.dtype).reshape(-1).tolist()
    if len(set(map(repr, fills))) == 1:
        return ops.padding(x, PaddingMode.CONSTANT, fills[0], before, after)
    nothing = [0] * x.ndim
    for axis in range(x.ndim):
        start, end = (replace_axis(nothing, axis, side[axis]) for side in (before, after))
        x = ops.padding(x, PaddingMode.CONSTANT, fills[2 * axis], start, nothing)
        x = ops.padding(x, PaddingMode.CONSTANT, fills[2 * axis + 1], nothing, end)
    return x


def _pad_with_statistic(
    mode: str, before: list[Index], after: list[Index], x: Expression, axis: int
) -> Expression:
    if before[axis] == after[axis] == 0:
        return x
    value = _STATISTIC_MODES[mode](x, axis, keepdims=True)
    value = as_type(ops.round(value) if x.dtype.kind in "iu" else value, x.dtype)
    start, end = (
        ops.broadcast_to(value, replace_axis(x.shape, axis, side[axis])) for side in (before, after)
    )
    padded = ops.join([start, x, end], axis)
    return requiring(padded, f"an empty axis has no {mode} to pad with", x.shape[axis] - 1)


def _pairs(values: Any, rank: int, what: str) -> Any:
    """Return a `[rank, 2]` array of objects, from one value, one pair or a pair for each axis."""
    try:
        return np.broadcast_to(np.array(_known(values, what), object), (rank, 2))
    except ValueError:
        raise ShapeError(f"{what} {values} must be a number, a pair, or {rank} pairs") from None


def _spread(values: list[Any], count: int) -> list[Any]:
    if len(values) not in (1, count):
        raise ShapeError(f"{values} must be one value or {count}")
    return values * count if len(values) == 1 else values


def _known(value: Any, what: str) -> Any:
    if isinstance(value, Expression):
        raise ArgumentTypeError(f"{what} must be known when it is declared, but is {value!r}")
    return value


def _known_size(x: Expression, axis: int) -> int:
    if not isinstance(size := x.shape[axis], int):
        raise ArgumentTypeError(f"it needs a known size, but axis {axis} has the size {size}")
    return size
