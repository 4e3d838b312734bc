"""Converters that rearrange a tensor's elements, or pass them on."""

from typing import Any

from graphdsl.errors import ShapeError
from graphdsl.graph.arguments import as_axes, as_axis
from graphdsl.ir.index import Index, ceil_divide, high, low, maximum, minimum, product
from graphdsl.ir.shapes import describe
from graphdsl.ir.tensor import DType, is_float
from graphdsl.onnx.importer.folding import NotKnownError
from graphdsl.onnx.importer.node import Node
from graphdsl.onnx.importer.reading import NIBBLES, holding_type
from graphdsl.onnx.importer.registry import converter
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
    x, target = node.input(0), node.sizes("shape")
    if not node["allowzero"]:
        if 0 in target[x.ndim :]:
            raise ShapeError(f"{describe(target)} copies an axis that {describe(x.shape)} lacks")
        target = [x.shape[axis] if size == 0 else size for axis, size in enumerate(target)]
    return x.reshape(node.translation.batches.adapt(x, target))


@converter("Flatten")
def flatten(node: Node) -> Expression:
    x = node.input(0)
    axis = x.ndim if node["axis"] == x.ndim else as_axis(node["axis"], x.ndim)
    return x.reshape(product(x.shape[:axis]), product(x.shape[axis:]))


@converter("Squeeze")
def squeeze(node: Node) -> Expression:
    x, axes = node.input(0), node.integers("axes")
    if axes is None:
        if not all(isinstance(size, int) for size in x.shape):
            raise NotKnownError(
                f"it names no axes, so its rank depends on which of {describe(x.shape)} are 1; "
                "fix them with shapes="
            )
        axes = [axis for axis, size in enumerate(x.shape) if size == 1]
    dropped = as_axes(axes, x.ndim)
    return x.reshape([size for axis, size in enumerate(x.shape) if axis not in dropped])


@converter("Unsqueeze")
def unsqueeze(node: Node) -> Expression:
    x, axes = node.input(0), node.integers("axes")
    shape = list(x.shape)
    for axis in sorted(as_axes(axes, x.ndim + len(axes))):
        shape.insert(axis, 1)
    return x.reshape(shape)


@converter("Expand")
def expand(node: Node) -> Expression:
    x, target = node.input(0), node.sizes("shape")
    shape = [1] * (x.ndim - len(target)) + target
    for axis in range(-x.ndim, 0):
        if shape[axis] == 1:
            shape[axis] = x.shape[axis]
    return dml.broadcast_to(x, shape)


@converter("Slice")
def slice_(node: Node) -> Expression:
    x, starts, ends = node.input(0), node.sizes("starts"), node.sizes("ends")
    axes = as_axes(node.integers("axes", range(len(starts))), x.ndim)
    steps = node.integers("steps", [1] * len(starts))
    if not len(starts) == len(ends) == len(axes) == len(steps):
        raise ShapeError("starts, ends, axes and steps must be equally long")
    offsets: list[Index] = [0] * x.ndim
    sizes, strides = list(x.shape), [1] * x.ndim
    for axis, start, end, step in zip(axes, starts, ends, steps, strict=True):
        size = x.shape[axis]
        if step > 0:
            first, last = _bound(start, size, 0), _bound(end, size, 0)
        else:
            first, last = _bound(end, size, -1) + 1, _bound(start, size, -1) + 1
            # A start before the axis takes its first element, if it has one.
            last = last if last == size else minimum(maximum(last, 1), size)
        offsets[axis], sizes[axis] = first, maximum(last - first, 0)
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


def _bound(index: Index, size: Index, least: int) -> Index:
    """Return a slice's bound, counted from the start and clamped to `least..size + least`."""
    if low(index) >= _ENDLESS or high(index) <= -_ENDLESS:
        return size + least if low(index) > 0 else least
    is_negative = minimum(maximum(-index, 0), 1)
    return minimum(maximum(index + size * is_negative, least), size + least)
