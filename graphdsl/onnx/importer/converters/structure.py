"""Converters that rearrange a tensor's elements, or pass them on."""

import functools
import operator
from typing import Any

from graphdsl.errors import ShapeError
from graphdsl.graph.arguments import as_axes, as_axis
from graphdsl.ir.index import Index, ceil_divide, high, low, maximum, minimum, product
from graphdsl.ir.shapes import describe
from graphdsl.ir.tensor import DType, is_float
from graphdsl.onnx.importer.node import Node
from graphdsl.onnx.importer.reading import NIBBLES, holding_type
from graphdsl.onnx.importer.registry import converter
from graphdsl.onnx.importer.sizes import Integer
from graphdsl.ops import library as dml
from graphdsl.ops.core.expression import Expression

_ENDLESS = 2**31 - 1
"""Exporters write this, or more, for a slice that runs to the end of its axis."""


@converter("Identity")
def identity(node: Node) -> Any:
    return node.values[0]


@converter("Cast")
def cast(node: Node) -> Expression:
    return _cast(node, holding_type(node["to"] or 0), node["to"] in NIBBLES)


@converter("CastLike")
def cast_like(node: Node) -> Expression:
    return _cast(node, node.input(1).dtype, node.translation.has_nibbles(node.input(1)))


def _cast(node: Node, dtype: DType, to_nibbles: bool) -> Expression:
    x = node.input(0)
    if not to_nibbles:
        return x if x.dtype == dtype and not node.translation.has_nibbles(x) else x.astype(dtype)
    whole, least = x.astype("int32"), -8 if dtype.kind == "i" else 0
    kept = ((whole - least) & 15) + least
    # An integer wraps round. A float that does not fit is undefined, and ONNX's reference gives 0.
    kept = dml.where(kept == whole, kept, 0) if is_float(x.dtype) else kept
    return node.translation.as_nibbles(kept.astype(dtype))


@converter("Transpose")
def transpose(node: Node) -> Expression:
    return dml.transpose(node.input(0), node["perm"])


@converter("Concat")
def concat(node: Node) -> Expression:
    return dml.join(node.inputs, node["axis"])


@converter("Reshape")
def reshape(node: Node) -> Expression:
    x, target = node.input(0), node.elements("shape")
    if not node["allowzero"]:
        if any(_is(size, 0) for size in target[x.ndim :]):
            raise ShapeError(f"{describe(target)} copies an axis that {describe(x.shape)} lacks")
        pairs = zip(target, x.shape, strict=False)
        target[: x.ndim] = [_replaced(node, size, 0, own) for size, own in pairs]
    is_from_data = any(isinstance(size, Expression) for size in target)
    if is_from_data and not any(_is(size, -1) for size in target):
        others = -functools.reduce(operator.mul, map(node.as_tensor, target))
        rest = node.as_tensor(x.size) // dml.where(others == 0, 1, others)
        target = [_replaced(node, size, -1, rest) for size in target]
    sizes = list(map(node.as_size, target))
    return x.reshape(node.translation.batches.adapt(x, sizes, is_from_data=is_from_data))


@converter("Flatten")
def flatten(node: Node) -> Expression:
    x = node.input(0)
    axis = x.ndim if node["axis"] == x.ndim else as_axis(node["axis"], x.ndim)
    return x.reshape(product(x.shape[:axis]), product(x.shape[axis:]))


@converter("Squeeze")
def squeeze(node: Node) -> Expression:
    """With no axes, a symbolic size is taken not to be 1, unless it can be no more than that."""
    x, axes = node.input(0), node.integers("axes") or None
    ones = [axis for axis, size in enumerate(x.shape) if high(size) == 1]
    dropped = as_axes(ones if axes is None else axes, x.ndim)
    result = x.reshape([size for axis, size in enumerate(x.shape) if axis not in dropped])
    if axes is None:
        message = (
            f"it names no axes, so it was built to make {describe(x.shape)} into "
            f"{describe(result.shape)}, and these sizes need another number of axes"
        )
        node.require(result, message, [maximum(size - 2, -size) for size in result.shape])
        node.require(result, message, [x.shape[axis] - 1 for axis in dropped])
    return result


@converter("Unsqueeze")
def unsqueeze(node: Node) -> Expression:
    x, axes = node.input(0), node.integers("axes")
    shape = list(x.shape)
    for axis in sorted(as_axes(axes, x.ndim + len(axes))):
        shape.insert(axis, 1)
    return x.reshape(shape)


@converter("Expand")
def expand(node: Node) -> Expression:
    x, target = node.input(0), node.elements("shape")
    shape = [1] * (x.ndim - len(target)) + target
    for axis in range(-x.ndim, 0):
        if x.shape[axis] != 1:
            shape[axis] = _replaced(node, shape[axis], 1, x.shape[axis])
    sizes = list(map(node.as_size, shape))
    result = dml.broadcast_to(x, sizes)
    # An axis that was not stretched keeps its own size, where the data gave it another name.
    kept = [
        own if isinstance(given, Expression) and high(own) != 1 else size
        for given, size, own in zip(shape[::-1], sizes[::-1], x.shape[::-1], strict=False)
    ]
    final = sizes[: len(sizes) - x.ndim] + kept[::-1]
    return result if final == sizes else result.reshape(final)


@converter("Slice")
def slice_(node: Node) -> Expression:
    x, starts, ends = node.input(0), node.elements("starts"), node.elements("ends")
    axes = as_axes(node.integers("axes", range(len(starts))), x.ndim)
    steps = node.integers("steps", [1] * len(starts))
    if not len(starts) == len(ends) == len(axes) == len(steps):
        raise ShapeError("starts, ends, axes and steps must be equally long")
    offsets: list[Index] = [0] * x.ndim
    sizes, strides = list(x.shape), [1] * x.ndim
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        size = x.shape[axis]
        if step > 0:
            first, last = _bound(node, start, size, 0), _bound(node, end, size, 0)
        else:
            first, last = _bound(node, end, size, -1) + 1, _bound(node, start, size, -1) + 1
            # A start before the axis takes its first element, if it has one.
            last = last if last == size else minimum(maximum(last, 1), size)
        offsets[axis], sizes[axis] = first, maximum(last - first, 0)
        if step > 0 and isinstance(start, Expression) and isinstance(end, Expression):
            # So `x[i : i + 1]` is known to have at most one element, and can broadcast.
            (most,) = node.translation.sizes.integers(end - start, "its length")
            if isinstance(most, int) and most > 0:
                sizes[axis] = minimum(sizes[axis], most)
        strides[axis] = max(-_ENDLESS, min(step, _ENDLESS))
    return dml.slice(x, offsets, sizes, strides)


@converter("Split")
def split(node: Node) -> tuple[Expression, ...]:
    x, sizes, count = node.input(0), node.sizes("split"), node.output_count
    axis = as_axis(node["axis"], x.ndim)
    if not sizes:
        whole = x.shape[axis]
        # Only since version 18 may the last part be short. Before it, `split` finds a remainder.
        part = ceil_divide(whole, count) if node["num_outputs"] else whole // count
        sizes = [part] * (count - 1) + [whole - part * (count - 1) if node["num_outputs"] else part]
    if not len(sizes) == count == node.get("num_outputs", count):
        raise ShapeError(f"it has {count} outputs, but is asked for another number of parts")
    return tuple(dml.split(x, axis, sizes))


def _is(value: Integer, number: int) -> bool:
    return isinstance(value, int) and value == number


def _replaced(node: Node, value: Integer, special: int, meaning: Integer) -> Integer:
    """Return `meaning` if `value` is the number `special`, and else `value`."""
    if isinstance(value, Expression):
        return dml.where(value == special, node.as_tensor(meaning), value)
    return meaning if _is(value, special) else value


def _bound(node: Node, index: Integer, size: Index, least: int) -> Index:
    """Return a slice's bound, counted from the start and clamped to `least..size + least`."""
    if isinstance(index, Expression):
        length = node.as_tensor(size)
        place = dml.minimum(dml.where(index < 0, index + length, index), length + least)
        return node.as_size(place - least if least else place, clamped=True) + least
    if low(index) >= _ENDLESS or high(index) <= -_ENDLESS:
        return size + least if low(index) > 0 else least
    is_negative = minimum(maximum(-index, 0), 1)
    return minimum(maximum(index + size * is_negative, least), size + least)
