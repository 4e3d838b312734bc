"""Bounds inference: the pass that computes only the part of a tensor that is read.

In `relu(x @ w)[-1]`, the slice reads one row. So the ReLU is cropped to that row, and then the
product. An axis of symbolic size is left whole.
"""

import math
from dataclasses import replace

from graphdsl.ir.index import Index, Symbolic, high, low, substitute
from graphdsl.ir.primitives import Contract, Graph, Map, Primitive, Reduce
from graphdsl.ir.scalar import Load, Scalar, loads, rewrite
from graphdsl.ir.shapes import estimate, unproven
from graphdsl.ir.tensor import Tensor

_MOST_KEPT = 7 / 8
"""A smaller saving is not worth giving up sizes that the author may have chosen to be round."""

Box = list[tuple[float, float]]
"""The least and the greatest index that is read on each axis."""


def crop_unread(graph: Graph) -> Graph:
    """Return the graph with its primitives cropped, or as it is if no contraction would shrink."""
    boxes = {x: _whole(x) for x in graph.outputs}
    crops: dict[Tensor, tuple[Tensor, list[int]]] = {}
    primitives: list[Primitive] = []
    for primitive in reversed(graph.primitives):
        if not isinstance(primitive, Map | Reduce | Contract):
            boxes |= {x: _whole(x) for x in primitive.inputs}
            primitives.append(primitive)
            continue
        box = _union([boxes[x] for x in primitive.outputs if x in boxes])
        origin, shape = _fit(box, primitive.outputs[0])
        if estimate(*shape) <= _MOST_KEPT * estimate(*primitive.outputs[0].shape):
            whole, primitive = primitive, _cropped(primitive, origin, shape)
            pairs = zip(whole.outputs, primitive.outputs, strict=True)
            crops |= {old: (new, origin) for old, new in pairs}
        for load in loads(*primitive.values):
            read = [(low(index), high(index)) for index in load.indices]
            boxes[load.tensor] = _union([read, boxes.get(load.tensor, read)])
        primitives.append(primitive)
    if not any(isinstance(x, Contract) and x.output in crops for x in graph.primitives):
        return graph

    def redirect(load: Load) -> Scalar:
        if load.tensor not in crops:
            return load
        tensor, origin = crops[load.tensor]
        return Load(tensor, tuple(x - first for x, first in zip(load.indices, origin, strict=True)))

    return replace(graph, primitives=tuple(x.with_loads(redirect) for x in reversed(primitives)))


def _whole(tensor: Tensor) -> Box:
    return [(-math.inf, math.inf)] * len(tensor.shape)


def _union(boxes: list[Box]) -> Box:
    return [(min(x[0] for x in axis), max(x[1] for x in axis)) for axis in zip(*boxes, strict=True)]


def _fit(box: Box, tensor: Tensor) -> tuple[list[int], list[Index]]:
    """Return the origin and the shape of the part of `tensor` that lies in `box`."""
    origin, shape = [0] * len(tensor.shape), list(tensor.shape)
    for axis, (least, most) in enumerate(box):
        size = shape[axis]
        if isinstance(size, int) and (first := max(least, 0)) <= (last := min(most, size - 1)):
            origin[axis], shape[axis] = int(first), int(last - first) + 1
    return origin, shape


def _cropped(
    old: Map | Reduce | Contract, origin: list[int], shape: list[Index]
) -> Map | Reduce | Contract:
    """Return the primitive that computes `shape` elements of `old`, from `origin` on."""
    new = replace(old, outputs=tuple(replace(x, shape=tuple(shape)) for x in old.outputs))
    steps = list(zip(old.axes, new.axes, origin, strict=True))
    if isinstance(old, Contract) and isinstance(new, Contract):
        starts = zip(origin[len(old.outer) : -1], old.windows, strict=True)
        firsts = [first * window.stride for first, window in starts]
        steps += zip(old.positions, new.positions, firsts, strict=True)
    moved: dict[Symbolic, Index] = {was: now.index + first for was, now, first in steps}
    values = tuple(rewrite(value, indices=moved) for value in old.values)
    match new:
        case Map():
            return replace(new, values=values)
        case Reduce():
            where = unproven(substitute(condition, moved) for condition in new.where)
            return replace(new, values=values, where=where)
        case Contract():
            input, filter = values
            windows = tuple(
                x if x.used is None else replace(x, used=substitute(x.used, moved))
                for x in new.windows
            )
            return replace(new, values=(input, filter), windows=windows)
