"""Converters that make a tensor from attributes and sizes."""

import math

import numpy as np

from graphdsl.errors import ArgumentError, ShapeError
from graphdsl.ir.index import ceil_divide, maximum, product
from graphdsl.ir.shapes import describe
from graphdsl.ir.tensor import is_float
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
    dtype, delta = node.input(0).dtype, node.number("delta")
    if any(x.shape not in ((), (1,)) for x in node.inputs) or delta == 0:
        raise ArgumentError("it needs three single numbers, and a delta that is not 0")
    if is_float(dtype):
        return _range_of_floats(node, delta)
    start, limit = node.size("start"), node.size("limit")
    count = maximum(ceil_divide(limit - start if delta > 0 else start - limit, abs(delta)), 0)
    return dml.fill_value_sequence(node.builder, [count], dtype, start, delta)


@converter("EyeLike")
def eye_like(node: Node) -> Expression:
    x = node.input(0)
    if x.ndim != 2:
        raise ShapeError(f"the input {describe(x.shape)} must be a matrix")
    return dml.diagonal_matrix(node.builder, x.shape, node.dtype("dtype", x.dtype), node["k"])


def _range_of_floats(node: Node, delta: float) -> Expression:
    first, last, _ = node.inputs
    try:
        start, limit = node.number("start"), node.number("limit")
    except NotKnownError:
        # The ends may be made from symbolic sizes, as in PyTorch's `arange(width, dtype=float)`.
        span = last - first if delta > 0 else first - last
        length = dml.ceil(span / abs(delta)).astype("int64")
        count = maximum(node.value_of(length, "its length", symbolic=True).item(), 0)
        return first + dml.fill_value_sequence(node.builder, [count], first.dtype, 0, delta)
    if not math.isfinite(steps := (limit - start) / delta):
        raise ArgumentError(f"the range from {start} to {limit} by {delta} has no length")
    count = max(math.ceil(steps), 0)
    return dml.fill_value_sequence(node.builder, [count], first.dtype, start, delta)
