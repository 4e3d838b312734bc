"""Converters for element-wise arithmetic, comparisons and logic."""

import functools
from collections.abc import Callable

from graphdsl.errors import ArgumentTypeError
from graphdsl.graph.arguments import as_choice
from graphdsl.ir.tensor import FLOAT64, is_float
from graphdsl.onnx.importer.node import Node, with_type
from graphdsl.onnx.importer.registry import converter
from graphdsl.ops import library as dml
from graphdsl.ops.core.expression import Expression, tensor_of

_DIRECT: dict[str, Callable[..., Expression]] = {
    "Abs": dml.abs,
    "Acos": dml.acos,
    "Acosh": dml.acosh,
    "Add": dml.add,
    "And": dml.logical_and,
    "Asin": dml.asin,
    "Asinh": dml.asinh,
    "Atan": dml.atan,
    "Atanh": dml.atanh,
    "BitwiseAnd": dml.bit_and,
    "BitwiseNot": dml.bit_not,
    "BitwiseOr": dml.bit_or,
    "BitwiseXor": dml.bit_xor,
    "Ceil": dml.ceil,
    "Cos": dml.cos,
    "Cosh": dml.cosh,
    "Div": dml.divide,
    "Equal": dml.equals,
    "Exp": dml.exp,
    "Expm1": dml.expm1,
    "Floor": dml.floor,
    "Greater": dml.greater_than,
    "GreaterOrEqual": dml.greater_than_or_equal,
    "IsNaN": dml.is_nan,
    "Less": dml.less_than,
    "LessOrEqual": dml.less_than_or_equal,
    "Log1p": dml.log1p,
    "Mul": dml.multiply,
    "Neg": dml.negate,
    "Not": dml.logical_not,
    "Or": dml.logical_or,
    "Reciprocal": dml.recip,
    "Round": dml.round,
    "Sign": dml.sign,
    "Sin": dml.sin,
    "Sinh": dml.sinh,
    "Sqrt": dml.sqrt,
    "Sub": dml.subtract,
    "Tan": dml.tan,
    "Xor": dml.logical_xor,
}

_PAIRWISE: dict[str, Callable[..., Expression]] = {"Max": dml.max, "Min": dml.min, "Sum": dml.add}


@converter(*_DIRECT)
def direct(node: Node) -> Expression:
    return _DIRECT[node.op_type](*node.inputs)


@converter("Where")
def where(node: Node) -> Expression:
    """A 0 or an infinity that is filled in is no parameter, and attention needs to see it."""
    for fill in node.inputs[1:]:
        if tensor_of(fill) in node.translation.fills:
            node.value_of(fill, "a fill")
    return dml.where(*node.inputs)


@converter(*_PAIRWISE)
def pairwise(node: Node) -> Expression:
    return functools.reduce(_PAIRWISE[node.op_type], node.inputs)


@converter("Mean")
def mean(node: Node) -> Expression:
    return functools.reduce(dml.add, node.inputs) / len(node.inputs)


@converter("Erf")
def erf(node: Node) -> Expression:
    return with_type(dml.erf(node.input(0)), node.input(0))


@converter("Pow")
def power(node: Node) -> Expression:
    x, exponent = node.inputs
    if not is_float(x.dtype) and is_float(exponent.dtype):
        # Single precision would round the larger integers.
        return with_type(x.astype(FLOAT64) ** exponent.astype(FLOAT64), x)
    return with_type(x**exponent, x)


@converter("Mod")
def modulus(node: Node) -> Expression:
    return (dml.modulus_truncate if node["fmod"] else dml.modulus_floor)(*node.inputs)


@converter("BitShift")
def bit_shift(node: Node) -> Expression:
    x, count = node.inputs
    left = as_choice(node["direction"], ["LEFT", "RIGHT"], "direction") == "LEFT"
    return x << count if left else x >> count


@converter("BitCast")
def bit_cast(node: Node) -> Expression:
    x, dtype = node.input(0), node.dtype("to")
    if dtype.itemsize != x.dtype.itemsize:
        raise ArgumentTypeError(f"{x.dtype} and {dtype} differ in width")
    # The copy is packed, whatever buffer the input may be a view of.
    return dml.reinterpret(dml.identity(x), dtype, x.shape)


@converter("IsInf")
def is_infinity(node: Node) -> Expression:
    x, positive, negative = node.input(0), node["detect_positive"], node["detect_negative"]
    if positive and negative:
        return dml.is_infinity(x)
    if positive or negative:
        return dml.is_infinity(x, "positive" if positive else "negative")
    return dml.is_infinity(x) & False


@converter("Clip")
def clip(node: Node) -> Expression:
    bounds = (node.get(name, node.optional(name)) for name in ("min", "max"))
    return dml.clip(node.input(0), *bounds)
