"""Converters that rearrange a tensor's elements, or pass them on."""

import graphdsl as dml
from graphdsl.graph.arguments import as_axes
from graphdsl.ir.index import product
from graphdsl.onnx.node import Node
from graphdsl.onnx.registry import converter
from graphdsl.ops.expression import Expression


@converter("Transpose")
def transpose(node: Node) -> Expression:
    return dml.transpose(node.input(0), node["perm"])


@converter("Concat")
def concat(node: Node) -> Expression:
    return dml.join(node.inputs, node["axis"])


@converter("Flatten")
def flatten(node: Node) -> Expression:
    x, axis = node.input(0), node["axis"]
    return x.reshape(product(x.shape[:axis]), product(x.shape[axis:]))


@converter("Unsqueeze")
def unsqueeze(node: Node) -> Expression:
    x, axes = node.input(0), node.integers("axes")
    shape = list(x.shape)
    for axis in sorted(as_axes(axes, x.ndim + len(axes))):
        shape.insert(axis, 1)
    return x.reshape(shape)


@converter("Cast")
def cast(node: Node) -> Expression:
    return node.input(0).astype(node.dtype("to"))
