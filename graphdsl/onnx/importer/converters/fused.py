"""The normalisations, activations and products that ONNX Runtime's optimiser fuses.

Each is written out again, and the compiler's own passes fuse it. Attention is in `attention.py`.
"""

from collections.abc import Callable, Sequence

from onnx.defs import OpSchema

from graphdsl.errors import ArgumentError, ShapeError
from graphdsl.graph.arguments import as_axis
from graphdsl.ir.shapes import describe
from graphdsl.onnx.importer.converters.matrix import gemm
from graphdsl.onnx.importer.converters.windows import convolution
from graphdsl.onnx.importer.node import Node, with_type
from graphdsl.onnx.importer.registry import microsoft
from graphdsl.ops import library as dml
from graphdsl.ops.core.expression import Expression

_TYPE = OpSchema.AttrType
_SKIP_OUTPUTS = "output mean? inv_std_var? input_skip_bias_sum?"

# Each activation that a product may end in, and the names of its parameters.
_ACTIVATIONS: dict[str, tuple[Callable[..., Expression], list[str]]] = {
    "Clip": (dml.clip, ["min", "max"]),
    "Elu": (dml.activation_elu, ["alpha"]),
    "HardSigmoid": (dml.activation_hard_sigmoid, ["alpha", "beta"]),
    "LeakyRelu": (dml.activation_leaky_relu, ["alpha"]),
    "ParametricSoftplus": (dml.activation_parametric_softplus, ["alpha", "beta"]),
    "Relu": (dml.activation_relu, []),
    "ScaledTanh": (dml.activation_scaled_tanh, ["alpha", "beta"]),
    "Selu": (dml.activation_scaled_elu, ["alpha", "gamma"]),
    "Sigmoid": (dml.activation_sigmoid, []),
    "Softplus": (dml.activation_softplus, []),
    "Softsign": (dml.activation_softsign, []),
    "Tanh": (dml.activation_tanh, []),
    "ThresholdedRelu": (dml.activation_thresholded_relu, ["alpha"]),
}


def plus(x: Expression, *others: Expression | None) -> Expression:
    """Add those of `others` that are present."""
    return sum((other for other in others if other is not None), x)


@microsoft("Gelu", "X")
@microsoft("BiasGelu", "A B")
@microsoft("FastGelu", "X bias?")
def gelu(node: Node) -> Expression:
    return dml.activation_gelu(plus(node.input(0), node.optional(1)), node.op_type == "FastGelu")


@microsoft("QuickGelu", "X", alpha=1.702)
def quick_gelu(node: Node) -> Expression:
    return dml.activation_swish(node.input(0), node["alpha"])


@microsoft(
    "SimplifiedLayerNormalization",
    "X scale",
    "Y inv_std_var?",
    domain="",
    axis=-1,
    epsilon=1e-5,
    stash_type=1,
)
def rms_normalization(node: Node) -> tuple[Expression, ...]:
    (x, scale), epsilon = node.inputs, node["epsilon"]
    result = with_type(dml.rms_normalization(x, scale, node["axis"], epsilon), scale)
    if not node.wants(1):
        return (result,)
    wide, axes = x.astype(node.dtype("stash_type")), range(as_axis(node["axis"], x.ndim), x.ndim)
    return result, dml.recip(dml.sqrt(dml.reduce_mean(wide * wide, axes, keepdims=True) + epsilon))


@microsoft("SkipLayerNormalization", "input skip gamma beta? bias?", _SKIP_OUTPUTS, epsilon=1e-12)
@microsoft(
    "SkipSimplifiedLayerNormalization", "input skip gamma bias?", _SKIP_OUTPUTS, epsilon=1e-12
)
def skip_normalization(node: Node) -> tuple[Expression | None, ...]:
    node.refuse_any("mean", "inv_std_var")
    total = plus(node.input("input"), node.optional("bias"), node.input("skip"))
    scale, epsilon = node.input("gamma"), node["epsilon"]
    if node.op_type == "SkipLayerNormalization":
        result = dml.layer_normalization(total, scale, node.optional("beta"), -1, epsilon)
    else:
        result = dml.rms_normalization(total, scale, -1, epsilon)
    return with_type(result, total), None, None, total


@microsoft(
    "EmbedLayerNormalization",
    "input_ids segment_ids? word_embedding position_embedding segment_embedding? gamma beta mask? "
    "position_ids?",
    "output mask_index? embedding_sum?",
    epsilon=1e-12,
    mask_index_type=_TYPE.INT,
)
def embedding(node: Node) -> tuple[Expression, ...]:
    """`mask_index_type` only tells shape inference whether there is a second output."""
    if (words := node.input("input_ids")).ndim != 2:
        raise ShapeError(f"its 'input_ids' are {describe(words.shape)}, but must be a matrix")
    if (positions := node.optional("position_ids")) is None:
        positions = dml.fill_value_sequence(node.builder, words.shape[1:], "int32")
    total = dml.take(node.input("word_embedding"), words, 0)
    total += dml.take(node.input("position_embedding"), positions, 0)
    if any(node.optional(x) is not None for x in ("segment_ids", "segment_embedding")):
        total += dml.take(node.input("segment_embedding"), node.input("segment_ids"), 0)
    if (mask := node.optional("mask")) is None:
        lengths = dml.fill_value_constant(node.builder, words.shape[:1], "int32", 0)
    else:
        lengths = dml.reduce_sum(dml.equals(mask, 1).astype("int32"), [1])
    scale, bias = node.input("gamma"), node.input("beta")
    return dml.layer_normalization(total, scale, bias, -1, node["epsilon"]), lengths, total


@microsoft(
    "FusedConv",
    "X W B? Z?",
    activation=_TYPE.STRING,
    activation_params=_TYPE.FLOATS,
    auto_pad="NOTSET",
    dilations=_TYPE.INTS,
    group=1,
    kernel_shape=_TYPE.INTS,
    pads=_TYPE.INTS,
    strides=_TYPE.INTS,
)
def fused_convolution(node: Node) -> Expression:
    sums = plus(convolution(node), node.optional("Z"))
    return _activated(node, sums, node.get("activation_params", []))


@microsoft(
    "FusedGemm",
    "A B C?",
    activation=_TYPE.STRING,
    activation_alpha=_TYPE.FLOAT,
    activation_beta=_TYPE.FLOAT,
    activation_gamma=_TYPE.FLOAT,
    alpha=1.0,
    beta=1.0,
    transA=0,
    transB=0,
)
def fused_gemm(node: Node) -> Expression:
    _, names = _ACTIVATIONS.get(node["activation"], (None, []))
    given = [x for x in ("alpha", "beta", "gamma") if node[f"activation_{x}"] is not None]
    node.refuse_any(*(f"activation_{x}" for x in given if names and x not in names))
    return _activated(node, gemm(node), [node[f"activation_{x}"] for x in given])


@microsoft("FusedMatMul", "A B", alpha=1.0, transA=0, transB=0, transBatchA=0, transBatchB=0)
def fused_matmul(node: Node) -> Expression:
    def operand(name: str) -> Expression:
        x = node.input(name)
        if node[f"transBatch{name}"] and x.ndim > 2:
            x = x.transpose(*range(1, x.ndim - 1), 0, -1)
        return x.swapaxes(-1, -2) if node[f"trans{name}"] and x.ndim > 1 else x

    product = operand("A") @ operand("B")
    return product if node["alpha"] == 1 else product * node["alpha"]


def _activated(node: Node, x: Expression, parameters: Sequence[float]) -> Expression:
    if (name := node["activation"]) is None:
        return x
    if name not in _ACTIVATIONS:
        node.refuse(f"the activation {name!r} is not supported")
    activate, names = _ACTIVATIONS[name]
    if len(parameters) != len(names):
        raise ArgumentError(f"its {name} takes the parameters {names}, but has {list(parameters)}")
    return activate(x, *parameters)
