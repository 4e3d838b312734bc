"""Converters that make a tensor from attributes and sizes."""

import math
from typing import Any

import numpy as np

from graphdsl.errors import ArgumentError, ShapeError
from graphdsl.ir.index import ceil_divide, maximum, product
from graphdsl.ir.shapes import describe
from graphdsl.ir.tensor import FLOAT64, INT64, is_float
from graphdsl.onnx.importer.folding import NotKnownError
from graphdsl.onnx.importer.node import Node
from graphdsl.onnx.importer.reading import is_nibbles
from graphdsl.onnx.importer.registry import converter
from graphdsl.ops import library as dml
from graphdsl.ops.core.expression import Expression


@converter("Constant")
def constant(node: Node) -> Expression:
    if len(node.proto.attribute) != 1:
        raise ArgumentError("it must have exactly one attribute")
    name = node.proto.attribute[0].name
    if name.startswith("value_string"):
        node.refuse("the element type string is not supported")
    dtype = {"value_float": np.float32, "value_int": np.int64}.get(name.removesuffix("s"))
    return node.constant(node[name], dtype)


@converter("ConstantOfShape")
def constant_of_shape(node: Node) -> Expression:
    value = node.get("value", np.zeros(1, np.float32))
    if value.size != 1:
        raise ArgumentError(f"its value must be one number, but has {value.size}")
    filled = dml.broadcast_to(node.constant(value.reshape(())), node.sizes(0))
    return node.translation.as_nibbles(filled) if is_nibbles(value) else filled


@converter("Shape")
def shape(node: Node) -> Expression:
    x, axes = node.input(0), slice(node["start"], node["end"])
    if all(isinstance(size, int) for size in x.shape[axes]):
        return node.constant(x.shape[axes], np.int64)
    return dml.shape_of(x) if x.shape[axes] == x.shape else dml.shape_of(x)[axes]


@converter("Size")
def size(node: Node) -> Expression:
    return dml.fill_value_constant(node.builder, [], np.int64, product(node.input(0).shape))


@converter("Range")
def range_(node: Node) -> Expression:
    dtype, delta = node.input(0).dtype, _number_if_known(node, "delta")
    if any(x.shape not in ((), (1,)) for x in node.inputs) or delta == 0:
        raise ArgumentError("it needs three single numbers, and a delta that is not 0")
    if delta is None:
        return _range_of_tensors(node)
    if is_float(dtype):
        return _range_of_floats(node, delta)
    start, limit = node.element("start"), node.element("limit")
    if isinstance(start, Expression) or (
        isinstance(limit, Expression) and (start, delta) != (0, 1)
    ):
        return _range_of_tensors(node)
    if isinstance(limit, Expression):
        count = node.as_size(limit, clamped=True)
    else:
        count = maximum(ceil_divide(limit - start if delta > 0 else start - limit, abs(delta)), 0)
    return dml.fill_value_sequence(node.builder, [count], dtype, start, delta)


@converter("EyeLike")
def eye_like(node: Node) -> Expression:
    x = node.input(0)
    if x.ndim != 2:
        raise ShapeError(f"the input {describe(x.shape)} must be a matrix")
    return dml.diagonal_matrix(node.builder, x.shape, node.dtype("dtype", x.dtype), node["k"])


def _number_if_known(node: Node, name: str) -> Any:
    try:
        return node.number(name)
    except NotKnownError:
        return None


def _range_of_tensors(node: Node) -> Expression:
    """A range whose ends or whose step only a run knows. A step of 0 gives no elements."""
    first, last, step = (x.reshape(()) for x in node.inputs)
    if is_float(first.dtype):
        length = dml.ceil((last.astype(FLOAT64) - first.astype(FLOAT64)) / step.astype(FLOAT64))
        length = dml.where(step == 0, 0, length).astype(INT64)
    else:
        length = -((first.astype(INT64) - last.astype(INT64)) // step.astype(INT64))
    count = node.as_size(length, clamped=True)
    return first + dml.fill_value_sequence(node.builder, [count], first.dtype, 0, 1) * step


def _range_of_floats(node: Node, delta: float) -> Expression:
    first, last, _ = node.inputs
    start, limit = _number_if_known(node, "start"), _number_if_known(node, "limit")
    if start is None or limit is None:
        # The ends may be made from symbolic sizes, as in PyTorch's `arange(width, dtype=float)`.
        span = last - first if delta > 0 else first - last
        length = dml.ceil(span / abs(delta)).astype(INT64)
        (size,) = node.translation.sizes.integers(length, "its length")
        if isinstance(size, Expression):
            return _range_of_tensors(node)
        return first + dml.fill_value_sequence(
            node.builder, [maximum(size, 0)], first.dtype, 0, delta
        )
    if not math.isfinite(steps := (limit - start) / delta):
        raise ArgumentError(f"the range from {start} to {limit} by {delta} has no length")
    count = max(math.ceil(steps), 0)
    return dml.fill_value_sequence(node.builder, [count], first.dtype, start, delta)
