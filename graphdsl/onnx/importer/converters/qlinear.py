"""ONNX Runtime's operators on quantised tensors, which its quantiser and its optimiser write.

Each is a float operator between a dequantisation and a quantisation, and fusion makes one kernel of
the three. The products are written in integers.
"""

from onnx.defs import OpSchema

from graphdsl.errors import ArgumentError
from graphdsl.graph.arguments import as_axis
from graphdsl.ir.index import product
from graphdsl.onnx.importer.converters.windows import (
    average_of_whole_windows,
    average_pool,
    global_average_pool,
)
from graphdsl.onnx.importer.node import Node
from graphdsl.onnx.importer.registry import microsoft
from graphdsl.ops import library as dml
from graphdsl.ops.core.expression import Expression

_INT, _INTS = OpSchema.AttrType.INT, OpSchema.AttrType.INTS
_UNARY = "X X_scale X_zero_point? Y_scale Y_zero_point?"
_BINARY = "A A_scale A_zero_point? B B_scale B_zero_point? C_scale C_zero_point?"


def _dequantized(node: Node, first: int = 0) -> Expression:
    """Return the floats that an input stands for, with the scale and zero point that follow it."""
    return dml.dequantize_linear(node.input(first), node.input(first + 1), node.optional(first + 2))


def _quantized(node: Node, result: Expression, scale: int, like: int = 0) -> Expression:
    """Quantise with the inputs at `scale` and after it, to the type of the one at `like`."""
    dtype = node.input(like).dtype
    return dml.quantize_linear(result, node.input(scale), node.optional(scale + 1), dtype)


@microsoft("QLinearAdd", _BINARY)
@microsoft("QLinearMul", _BINARY)
def arithmetic(node: Node) -> Expression:
    a, b = _dequantized(node), _dequantized(node, 3)
    return _quantized(node, a + b if node.op_type == "QLinearAdd" else a * b, 6)


@microsoft("QLinearSigmoid", _UNARY)
def sigmoid(node: Node) -> Expression:
    return _quantized(node, dml.activation_sigmoid(_dequantized(node)), 3)


@microsoft("QLinearLeakyRelu", _UNARY, alpha=0.01)
def leaky_relu(node: Node) -> Expression:
    return _quantized(node, dml.activation_leaky_relu(_dequantized(node), node["alpha"]), 3)


@microsoft("QLinearSoftmax", _UNARY, axis=-1, opset=13)
def softmax(node: Node) -> Expression:
    x = _dequantized(node)
    axis = as_axis(node["axis"], x.ndim)
    # Before opset 13, a softmax covers every axis from its own on.
    rows = x if node["opset"] >= 13 else x.reshape(*x.shape[:axis], product(x.shape[axis:]))
    return _quantized(node, dml.activation_soft_max(rows, axis).reshape(x.shape), 3)


@microsoft("QLinearReduceMean", _UNARY, axes=_INTS, keepdims=1)
def reduce_mean(node: Node) -> Expression:
    mean = dml.reduce_mean(_dequantized(node), node["axes"] or None, bool(node["keepdims"]))
    return _quantized(node, mean, 3)


@microsoft("QLinearGlobalAveragePool", _UNARY, channels_last=0)
@microsoft(
    "QLinearAveragePool",
    _UNARY,
    auto_pad="NOTSET",
    ceil_mode=0,
    channels_last=0,
    count_include_pad=0,
    kernel_shape=_INTS,
    pads=_INTS,
    strides=_INTS,
)
def pool(node: Node) -> Expression:
    convert = average_pool if node.op_type == "QLinearAveragePool" else global_average_pool
    if node["ceil_mode"] and node["count_include_pad"]:  # Unlike ONNX Runtime's float operator.
        convert = average_of_whole_windows
    x = _dequantized(node)
    if node["channels_last"]:
        x = convert(node.with_inputs(x.transpose(0, -1, *range(1, x.ndim - 1))))
        return _quantized(node, x.transpose(0, *range(2, x.ndim), 1), 3)
    return _quantized(node, convert(node.with_inputs(x)), 3)


@microsoft("QLinearConcat", "Y_scale Y_zero_point inputs*", axis=_INT)
def concatenate(node: Node) -> Expression:
    if len(node.values) % 3 != 2:
        raise ArgumentError("each of its tensors must have a scale and a zero point")
    firsts = range(2, len(node.values), 3)
    parts = [_quantized(node, _dequantized(node, first), 0, like=2) for first in firsts]
    return dml.join(parts, node["axis"])


@microsoft(
    "QLinearWhere", "condition X x_scale x_zero_point Y y_scale y_zero_point z_scale z_zero_point"
)
def where(node: Node) -> Expression:
    chosen = dml.where(node.input(0), _dequantized(node, 1), _dequantized(node, 4))
    return _quantized(node, chosen, 7, like=1)


@microsoft(
    "QGemm",
    "A a_scale a_zero_point B b_scale b_zero_point C? y_scale? y_zero_point?",
    alpha=1.0,
    transA=0,
    transB=0,
)
def gemm(node: Node) -> Expression:
    a, b = (node.input(x).T if node[f"trans{x}"] else node.input(x) for x in "AB")
    sums = dml.matmul_integer(a, node.input("a_zero_point"), b, node.input("b_zero_point"))
    if (bias := node.optional("C")) is not None:
        sums = sums + bias
    scale = node.input("a_scale") * node.input("b_scale") * node["alpha"]
    result = sums.astype(scale.dtype) * scale
    return result if node.optional("y_scale") is None else _quantized(node, result, 7)


@microsoft("MatMulIntegerToFloat", "A B a_scale b_scale a_zero_point? b_zero_point? bias?")
def product_as_floats(node: Node) -> Expression:
    return _product(node, node.input("A"), node.input("a_scale"), node.optional("a_zero_point"))


@microsoft("DynamicQuantizeMatMul", "A B b_scale b_zero_point? bias?")
def dynamic_product(node: Node) -> Expression:
    """Quantise to bytes whose range is that of the input, widened to take in 0."""
    a = node.input("A")
    least, most = dml.minimum(dml.reduce_min(a), 0.0), dml.maximum(dml.reduce_max(a), 0.0)
    scale = dml.where(most > least, (most - least) / 255, 1.0)
    zero_point = dml.quantize_linear(-least, scale)
    return _product(node, dml.quantize_linear(a, scale, zero_point), scale, zero_point)


def _product(node: Node, a: Expression, scale: Expression, zero: Expression | None) -> Expression:
    sums = dml.matmul_integer(a, zero, node.input("B"), node.optional("b_zero_point"))
    result = sums.astype("float32") * (scale * node.input("b_scale")).astype("float32")
    bias = node.optional("bias")
    return (result if bias is None else result + bias).astype(scale.dtype)
