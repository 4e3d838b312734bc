"""Converters for linear quantisation, and for products of quantised integers."""

from typing import Any

import numpy as np

from graphdsl.ir.tensor import is_float
from graphdsl.onnx.importer.converters.windows import window_options
from graphdsl.onnx.importer.node import Node
from graphdsl.onnx.importer.reading import NIBBLES, holding_type
from graphdsl.onnx.importer.registry import converter, microsoft
from graphdsl.ops import library as dml
from graphdsl.ops.core.expression import Expression


@converter("QuantizeLinear")
@microsoft("QuantizeLinear", "x y_scale y_zero_point?", axis=1)
def quantize_linear(node: Node) -> Expression:
    x, scale, zero_point = node.input(0), node.input(1), node.optional(2)
    code, default = node["output_dtype"], "uint8" if zero_point is None else zero_point.dtype
    dtype = holding_type(code) if code else np.dtype(default)
    if node["precision"] or (is_float(scale.dtype) and x.dtype != scale.dtype):
        precision = node.dtype("precision", scale.dtype)
        x, scale = x.astype(precision), scale.astype(precision)
    codes = dml.quantize_linear(x, scale, zero_point, dtype, **_layout(node))
    if code in NIBBLES or node.translation.has_nibbles(zero_point):
        least = -8 if dtype.kind == "i" else 0
        return node.translation.as_nibbles(dml.clip(codes, least, least + 15))
    return codes


@converter("DequantizeLinear")
@microsoft("DequantizeLinear", "x x_scale x_zero_point?", axis=1)
def dequantize_linear(node: Node) -> Expression:
    scale = node.input(1)
    if node["output_dtype"]:
        scale = scale.astype(node.dtype("output_dtype"))
    return dml.dequantize_linear(node.input(0), scale, node.optional(2), **_layout(node))


@converter("MatMulInteger")
def matmul_integer(node: Node) -> Expression:
    return dml.matmul_integer(node.input(0), node.optional(2), node.input(1), node.optional(3))


@converter("QLinearMatMul")
def quantized_linear_matmul(node: Node) -> Expression:
    """As in `matmul`, a vector is a row on the left and a column on the right."""
    inputs, a, b = list(node.inputs), node.input("a"), node.input("b")
    inputs[0], inputs[3] = a[None] if a.ndim == 1 else a, b[:, None] if b.ndim == 1 else b
    result = dml.quantized_linear_matmul(*inputs, node.input("y_zero_point").dtype)
    result = result[..., 0, :] if a.ndim == 1 else result
    return result[..., 0] if b.ndim == 1 else result


@converter("ConvInteger")
def convolution_integer(node: Node) -> Expression:
    x, filter = node.input(0), node.input(1)
    options = _geometry(node, x, filter)
    return dml.convolution_integer(x, node.optional(2), filter, node.optional(3), **options)


@converter("QLinearConv")
def quantized_linear_convolution(node: Node) -> Expression:
    *factors, scale, zero_point = (node.input(place) for place in range(8))
    options = _geometry(node, node.input("x"), node.input("w"))
    return dml.quantized_linear_convolution(
        *factors, node.optional("B"), scale, zero_point, zero_point.dtype, **options
    )


def _layout(node: Node) -> dict[str, int]:
    return {"axis": node.get("axis", 1), "block_size": node.get("block_size", 0)}


def _geometry(node: Node, x: Expression, filter: Expression) -> dict[str, Any]:
    return {"group_count": node["group"], **window_options(node, x.shape[2:], filter.shape[2:])}
