"""Spells types, numbers and scalar functions in CUDA C++."""

import math
from collections.abc import Sequence

import numpy as np

from graphdsl.ir.functions import MATHS, ROUNDINGS
from graphdsl.ir.scalar import Call
from graphdsl.ir.tensor import FLOAT16, DType, is_narrow_float

_TYPES = {
    "bool": "bool",
    "bfloat16": "BFloat",
    "float16": "Half",
    "float32": "float",
    "float64": "double",
    "int8": "signed char",
    "int16": "short",
    "int32": "int",
    "int64": "long long",
    "uint8": "unsigned char",
    "uint16": "unsigned short",
    "uint32": "unsigned",
    "uint64": "unsigned long long",
}
_CONVERSIONS = {"float16": ("to_float", "to_half"), "bfloat16": ("from_bfloat", "to_bfloat")}
"""The functions that widen and narrow each storage format."""
_ARITHMETIC = {"add": "+", "subtract": "-", "multiply": "*"}
_INFIX = {"equal": "==", "less": "<", "less_equal": "<=", "and": "&", "or": "|", "xor": "^"}
_LIBRARY = {x: x for x in MATHS | ROUNDINGS} | {"sqrt": "sqrt", "abs": "fabs", "remainder": "fmod"}


def type_name(dtype: DType) -> str:
    return _TYPES[dtype.name]


def literal(value: float, dtype: DType) -> str:
    if dtype.kind == "b":
        return str(bool(value)).lower()
    if dtype.kind != "f":
        if dtype.name == "int32" and abs(value) < 2**31:
            return f"({value})" if value < 0 else str(value)
        return f"static_cast<{type_name(dtype)}>({'-' * (value < 0)}{abs(value)}ull)"
    if not math.isfinite(value):
        bits = np.array(value, dtype).view(f"u{dtype.itemsize}").item()
        return f"bit_cast<{type_name(dtype)}>({bits:#x}{'u' if dtype.itemsize == 4 else 'ull'})"
    text = f"{dtype.type(value)!s}{'f' * (dtype.itemsize == 4)}"
    return f"({text})" if text.startswith("-") else text


def widened(element: str, dtype: DType) -> str:
    """Return C++ that converts a stored element to the type that it is computed in."""
    return f"{_CONVERSIONS[dtype.name][0]}({element})" if is_narrow_float(dtype) else element


def narrowed(value: str, dtype: DType) -> str:
    """Return C++ that converts a value to its stored type.

    A value that was only widened is unwrapped instead, so that it keeps its bits even as a NaN.
    """
    if not is_narrow_float(dtype):
        return value
    widen, narrow = _CONVERSIONS[dtype.name]
    return value.removeprefix(widen) if value.startswith(f"{widen}(") else f"{narrow}({value})"


def call(node: Call, operands: Sequence[str]) -> str:
    """Return C++ for a call. It is not parenthesised, and must be assigned to the node's type."""
    name, source, listed = node.function, node.operands[-1].dtype, ", ".join(operands)
    if name in _INFIX:
        return f" {_INFIX[name]} ".join(operands)
    if name in ("maximum", "minimum"):
        return f"{name}({listed})"
    if name == "select":
        return "{} ? {} : {}".format(*operands)
    if name == "cast" and source.kind == "f" and node.dtype.kind in "iu":
        limits = np.iinfo(node.dtype)
        least, most = (literal(x, node.dtype) for x in (limits.min, limits.max))
        return f"saturate({listed}, {least}, {most})"
    conversions = {
        "cast": f"static_cast<{type_name(node.dtype)}>({listed})",
        "bit_cast": f"bit_cast<{type_name(node.dtype)}>({listed})",
        "to_half_bits": f"{narrowed(listed, FLOAT16)}.bits",
        "from_half_bits": f"Half{{{listed}}}",
    }
    if name in conversions:
        return conversions[name]
    return (_on_floats if source.kind == "f" else _on_integers)(name, operands, source)


def _on_floats(name: str, operands: Sequence[str], dtype: DType) -> str:
    if name == "subtract":
        # Never fused with a product: `x * s - largest` must be 0 for the largest `x * s`.
        return f"__{'f' if dtype.itemsize == 4 else 'd'}sub_rn({', '.join(operands)})"
    if name in _LIBRARY:
        return f"{_LIBRARY[name]}{'f' * (dtype.itemsize == 4)}({', '.join(operands)})"
    if name == "negate":
        return f"-{operands[0]}"
    return f" {'/' if name == 'divide' else _ARITHMETIC[name]} ".join(operands)


def _on_integers(name: str, operands: Sequence[str], dtype: DType) -> str:
    """Return C++ for an integer function, done unsigned because signed overflow is undefined."""
    word = "unsigned long long" if dtype.itemsize == 8 else "unsigned"
    unsigned = [f"static_cast<{word}>({operand})" for operand in operands]
    if name in _ARITHMETIC:
        return f" {_ARITHMETIC[name]} ".join(unsigned)
    if name == "negate":
        return f"-{unsigned[0]}"
    if name == "abs":
        return f"{operands[0]} < 1 ? -{unsigned[0]} : {unsigned[0]}"
    return f"safe_{name}({', '.join(operands)})"
