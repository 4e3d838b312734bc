"""Converters for operators that find elements, whose results have sizes from data."""

import numpy as np

from graphdsl.errors import ArgumentError
from graphdsl.graph.arguments import as_axis, as_bool
from graphdsl.ir.index import high
from graphdsl.ir.tensor import INT64
from graphdsl.onnx.importer.node import Node
from graphdsl.onnx.importer.registry import converter
from graphdsl.ops import library as dml
from graphdsl.ops.core.expression import Expression


@converter("NonZero")
def non_zero(node: Node) -> Expression:
    """That of a constant is a constant, since exporters write some ranges of indices so."""
    if node.is_known(0):
        return node.constant(np.argwhere(node.value_of(node.input(0), "its input")).T, INT64)
    return dml.non_zero(node.input(0))


@converter("Compress")
def compress(node: Node) -> Expression:
    """Any of the condition that lies past the end of the axis is ignored, as in ONNX Runtime."""
    x, condition, axis = node.input(0), node.input(1), node["axis"]
    x, axis = (x.reshape(x.size), 0) if axis is None else (x, as_axis(axis, x.ndim))
    if not node.is_known(1):
        places = dml.non_zero(condition.reshape(condition.size)[: x.shape[axis]])
        return dml.take(x, places[0], axis, "clamp")
    kept = np.flatnonzero(node.value_of(condition, "its 'condition'"))
    kept = kept[kept < high(x.shape[axis])]
    result = dml.take(x, node.constant(kept), axis)
    needed = int(kept.max(initial=-1)) + 1
    node.require(result, "the condition is true past the end of the axis", [x.shape[axis] - needed])
    return result


@converter("Unique")
def unique(node: Node) -> tuple[Expression, ...]:
    return tuple(dml.unique(node.input(0), node["axis"], as_bool(node["sorted"], "sorted")))


@converter("NonMaxSuppression")
def non_max_suppression(node: Node) -> Expression:
    limit, overlap, least = (node.optional(place) for place in (2, 3, 4))
    if node.is_known(3) and not 0 <= node.number(3) <= 1:
        raise ArgumentError(f"its 'iou_threshold' must be from 0 to 1, not {node.number(3)}")
    is_centred = as_bool(node["center_point_box"], "center_point_box")
    return dml.non_max_suppression(
        node.input(0), node.input(1), 0 if limit is None else limit, overlap, least, is_centred
    )
