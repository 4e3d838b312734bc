"""Converters for the operators that draw random numbers."""

import numpy as np

from graphdsl.errors import ShapeError
from graphdsl.ir.shapes import describe
from graphdsl.ir.tensor import computed_as
from graphdsl.onnx.importer.node import Node, with_type
from graphdsl.onnx.importer.registry import converter
from graphdsl.ops import library as dml
from graphdsl.ops.core.expression import Expression


@converter("RandomUniform", "RandomUniformLike", "RandomNormal", "RandomNormalLike")
def random(node: Node) -> Expression:
    if node.op_type.endswith("Like"):
        shape, dtype = node.input(0).shape, node.dtype("dtype", node.input(0).dtype)
    else:
        shape, dtype = node["shape"], node.dtype("dtype")
    if node.op_type.startswith("RandomNormal"):
        return dml.random_normal(
            node.builder, shape, _seed(node), node["mean"], node["scale"], dtype
        )
    return dml.random_uniform(node.builder, shape, _seed(node), node["low"], node["high"], dtype)


@converter("Bernoulli")
def bernoulli(node: Node) -> Expression:
    """ONNX's own function for it gives 1 with the opposite chance to what its text says."""
    chances = node.input(0)
    return (_uniform_like(node, chances) < chances).astype(node.dtype("dtype", chances.dtype))


@converter("Multinomial")
def multinomial(node: Node) -> Expression:
    if (logits := node.input(0)).ndim != 2:
        raise ShapeError(f"the input {describe(logits.shape)} must be a matrix")
    indices = dml.random_categorical(logits, _seed(node), node["sample_size"])
    return indices.astype(node.dtype("dtype"))


@converter("Dropout")
def dropout(node: Node) -> tuple[Expression, Expression | None]:
    x = node.input(0)
    if node.number("training_mode", False):
        if (ratio := node.optional("ratio")) is None:
            ratio = node.constant(0.5, "float32")
        kept = _uniform_like(node, x) >= ratio
        return with_type(x * kept / (1 - ratio.astype(computed_as(x.dtype))), x), kept
    if not node.wants(1):
        return x, None
    mask_type = x.dtype if node.opset < 10 else bool
    return x, dml.fill_value_constant(node.builder, x.shape, mask_type, 1)


def _uniform_like(node: Node, x: Expression) -> Expression:
    return dml.random_uniform(node.builder, x.shape, _seed(node), dtype=computed_as(x.dtype))


def _seed(node: Node) -> Expression:
    own = None if node["seed"] is None else int(np.float64(node["seed"]).view(np.int64))
    return node.translation.seeds.for_node(tuple(node.proto.output), own)
