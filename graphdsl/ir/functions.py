"""The scalar functions that every back end provides, each defined by its NumPy meaning.

Operands have one type, apart from the condition of `select`. Integers wrap round, and NaN passes
through `maximum` and `minimum`. A shift by a count outside the width shifts every bit out.
"""

import math
from collections.abc import Callable

import numpy as np

from graphdsl.ir.tensor import FLOAT32, Array, DType, is_bfloat16, is_float, is_narrow_float


def _divide(a: Array, b: Array) -> Array:
    """Integers truncate, and give 0 for a divisor of 0."""
    return a / b if is_float(a.dtype) else np.floor_divide(a - np.fmod(a, b), b)


def _cast(x: Array, dtype: DType) -> Array:
    """A float saturates on its way to an integer, and NaN becomes 0."""
    if not is_float(x.dtype) or dtype.kind not in "iu":
        return x.astype(dtype)
    limits = np.iinfo(dtype)
    below, above = x <= float(limits.min), x >= float(limits.max)
    inner = np.where(below | above | np.isnan(x), 0, x).astype(dtype)
    return np.where(below, dtype.type(limits.min), np.where(above, dtype.type(limits.max), inner))


MATHS: dict[str, Callable[..., Array]] = {
    "acos": np.arccos,
    "acosh": np.arccosh,
    "asin": np.arcsin,
    "asinh": np.arcsinh,
    "atan": np.arctan,
    "atan2": np.arctan2,
    "atanh": np.arctanh,
    "cos": np.cos,
    "cosh": np.cosh,
    "erf": np.vectorize(math.erf, [np.float64]),
    "exp": np.exp,
    "expm1": np.expm1,
    "log": np.log,
    "log1p": np.log1p,
    "pow": np.power,
    "sin": np.sin,
    "sinh": np.sinh,
    "tan": np.tan,
    "tanh": np.tanh,
}
"""Functions of floats that C's maths library has under the same names."""

ROUNDINGS: dict[str, Callable[..., Array]] = {
    "ceil": np.ceil,
    "floor": np.floor,
    "rint": np.rint,
    "trunc": np.trunc,
}
"""These are in C's library too, but processors have an instruction for them."""

COMPARISONS: dict[str, Callable[..., Array]] = {
    "equal": np.equal,
    "less": np.less,
    "less_equal": np.less_equal,
}


def converted(x: Array, dtype: DType) -> Array:
    """Return `x` as `dtype`, with each NaN's bits carried between a narrow float and float32.

    ml_dtypes drops a NaN's payload, and on Arm NumPy quiets a signalling one. Either would spoil a
    bit cast.
    """
    result = np.asarray(x, dtype)
    narrow, wide = sorted((x.dtype, dtype), key=lambda each: each.itemsize)
    if not is_narrow_float(narrow) or wide != FLOAT32 or not (is_nan := np.isnan(x)).any():
        return result
    bits = x.view(f"u{x.itemsize}").astype(np.uint32)
    if is_bfloat16(narrow):
        upper = bits >> 16
        nans = bits << 16 if dtype == wide else np.where(upper & 0x7F, upper, upper | 0x40)
    elif dtype == wide:
        nans = (bits & 0x8000) << 16 | 0x7F80_0000 | (bits & 0x3FF) << 13
    else:
        nans = bits >> 16 & 0x8000 | 0x7C00 | np.maximum(bits >> 13 & 0x3FF, 1)
    return np.where(is_nan, nans.astype(f"u{dtype.itemsize}").view(dtype), result)


CONVERSIONS: dict[str, Callable[[Array, DType], Array]] = {
    "cast": _cast,
    "bit_cast": lambda x, dtype: x.view(dtype),
    "to_half_bits": lambda x, dtype: converted(x, np.dtype(np.float16)).view(dtype),
    "from_half_bits": lambda x, dtype: converted(x.view(np.float16), dtype),
}
"""Functions that are told the type of their result."""

FUNCTIONS: dict[str, Callable[..., Array]] = {
    "add": np.add,
    "subtract": np.subtract,
    "multiply": np.multiply,
    "divide": _divide,
    "remainder": np.fmod,
    "negate": np.negative,
    "abs": np.abs,
    "sqrt": np.sqrt,
    "maximum": np.maximum,
    "minimum": np.minimum,
    "and": np.bitwise_and,
    "or": np.bitwise_or,
    "xor": np.bitwise_xor,
    "shift_left": np.left_shift,
    "shift_right": np.right_shift,
    "select": np.where,
    **ROUNDINGS,
    **MATHS,
    **COMPARISONS,
}
