"""NumPy's universal functions: `np.exp(x)`, and also `array * x`, which NumPy routes here."""

import math
from collections.abc import Callable, Mapping
from typing import Any

import numpy as np

from graphdsl.errors import ArgumentTypeError
from graphdsl.graph.arguments import as_dtype
from graphdsl.ir.tensor import BOOL, FLOAT64, is_float
from graphdsl.numpy_api.dispatch import call, honoured, refuse_function, reporting
from graphdsl.numpy_api.operands import as_floats, as_operand, as_type, keeping_bools
from graphdsl.ops import library as ops
from graphdsl.ops.core.expression import Expression

Formula = Callable[..., Expression]


def call_ufunc(
    ufunc: np.ufunc, method: str, like: Expression, inputs: Any, keywords: Mapping[str, Any]
) -> Any:
    """Answer `__array_ufunc__`."""
    name = ufunc.__name__
    if getattr(np, name, None) is not ufunc:  # It is another library's, such as SciPy's.
        with reporting(name):
            refuse_function(name)
    if name not in UFUNCS or method not in ("__call__", "outer"):
        return call(name if method == "__call__" else f"{name}.{method}", like, inputs, keywords)
    if name in _OPERATORS and method == "__call__" and inputs[0] is not like and not keywords:
        return _OPERATORS[name](*inputs)  # `array + x` is the same as `x + array`, even for bools.
    with reporting(f"np.{name}"):
        given = [x for x in inputs if isinstance(x, Expression)] or [like]
        operands = [as_operand(x, given) for x in inputs]
        dtype = honoured(keywords, ["dtype"]).get("dtype")
        if method == "outer":
            operands[0] = operands[0][(..., *[None] * operands[1].ndim)]
        return UFUNCS[name](*operands) if dtype is None else _in_type(name, operands, dtype)


def _in_type(name: str, operands: list[Expression], dtype: Any) -> Any:
    """Apply a ufunc with `dtype=`, which is the type of its operands and of its result."""
    if all(np.can_cast(x.dtype, as_dtype(dtype), "same_kind") for x in operands):
        result = UFUNCS[name](*(as_type(x, dtype) for x in operands))
        if isinstance(result, Expression) and result.dtype == as_dtype(dtype) != BOOL:
            return result
    raise ArgumentTypeError(f"dtype={as_dtype(dtype)} does not suit it; cast with .astype instead")


def _real(formula: Formula) -> Formula:
    """Apply a formula of several steps to floats, with no rounding to float16 between the steps."""

    def apply(*operands: Expression) -> Expression:
        dtype, floats = as_floats(*operands)
        return as_type(formula(*floats), dtype)

    return apply


def _rounded_once(formula: Formula) -> Formula:
    """Apply a formula in float64, so that whole results, such as `log10(1000)`, come out whole."""
    return _real(lambda x: formula(x.astype(FLOAT64)))


def _logical(operator: Formula) -> Formula:
    return lambda *operands: keeping_bools(operator(*operands), *operands)


def _is_negative(x: Expression) -> Expression:
    """The sign bit of a number. The reciprocal tells -0.0 from 0.0."""
    return (x < 0) | (ops.recip(x) < 0) if is_float(x.dtype) else x < 0


def _hypot(a: Expression, b: Expression) -> Expression:
    """Scale by the larger side, so that no square overflows."""
    larger, smaller = ops.maximum(abs(a), abs(b)), ops.minimum(abs(a), abs(b))
    length = ops.where(larger == 0, 0, larger * ops.sqrt(1 + (smaller / larger) ** 2))
    return ops.where(ops.is_infinity(a) | ops.is_infinity(b), math.inf, length)


def _log_add_exp(a: Expression, b: Expression, scale: float = 1) -> Expression:
    """`log(exp(a) + exp(b))`, in the base whose natural logarithm is `scale`."""
    gap = ops.where(a == b, 0, abs(a - b))  # Equal infinities have no difference.
    return ops.maximum(a, b) + ops.log1p(ops.exp(gap * -scale)) / scale


def _ignoring_nan(choose: Formula) -> Formula:
    return lambda a, b: ops.where(ops.is_nan(a), b, ops.where(ops.is_nan(b), a, choose(a, b)))


def _modf(x: Expression) -> tuple[Expression, Expression]:
    dtype, (x,) = as_floats(x)
    whole = ops.round(x, "toward_zero")
    return as_type(ops.where(ops.is_infinity(x), 0, x - whole), dtype), as_type(whole, dtype)


_OPERATORS: dict[str, Formula] = {
    "add": ops.add,
    "bitwise_and": ops.bit_and,
    "bitwise_or": ops.bit_or,
    "bitwise_xor": ops.bit_xor,
    "divide": ops.true_divide,
    "equal": ops.equals,
    "floor_divide": ops.floor_divide,
    "greater": ops.greater_than,
    "greater_equal": ops.greater_than_or_equal,
    "left_shift": ops.bit_shift_left,
    "less": ops.less_than,
    "less_equal": ops.less_than_or_equal,
    "matmul": ops.matmul,
    "multiply": ops.multiply,
    "not_equal": ops.not_equals,
    "power": ops.pow,
    "remainder": ops.modulus_floor,
    "right_shift": ops.bit_shift_right,
    "subtract": ops.subtract,
}
"""The ufuncs behind Python's binary operators."""

UFUNCS: dict[str, Callable[..., Any]] = _OPERATORS | {
    "absolute": _logical(ops.abs),
    "add": _logical(ops.add),
    "arccos": ops.acos,
    "arccosh": ops.acosh,
    "arcsin": ops.asin,
    "arcsinh": ops.asinh,
    "arctan": ops.atan,
    "arctan2": ops.atan2,
    "arctanh": ops.atanh,
    "bitwise_count": lambda x: ops.bit_count(abs(x)).astype("uint8"),
    "cbrt": _rounded_once(lambda x: ops.sign(x) * abs(x) ** (1 / 3)),
    "ceil": _logical(ops.ceil),
    "conjugate": ops.identity,
    "copysign": _real(lambda a, b: ops.where(_is_negative(b), -abs(a), abs(a))),
    "cos": ops.cos,
    "cosh": ops.cosh,
    "deg2rad": _real(lambda x: x * (math.pi / 180)),
    "degrees": _real(lambda x: x * (180 / math.pi)),
    "divmod": lambda a, b: (a // b, a % b),
    "exp": ops.exp,
    "exp2": _real(lambda x: 2**x),
    "expm1": ops.expm1,
    "fabs": _real(ops.abs),
    "float_power": _real(ops.pow),
    "floor": _logical(ops.floor),
    "fmax": _ignoring_nan(ops.maximum),
    "fmin": _ignoring_nan(ops.minimum),
    "fmod": ops.modulus_truncate,
    "heaviside": _real(lambda x, at_zero: ops.where(x == 0, at_zero, ops.maximum(ops.sign(x), 0))),
    "hypot": _real(_hypot),
    "invert": ops.bit_not,
    "isfinite": lambda x: ~(ops.is_nan(x) | ops.is_infinity(x)),
    "isinf": ops.is_infinity,
    "isnan": ops.is_nan,
    "log": ops.log,
    "log10": _rounded_once(lambda x: ops.log(x) / math.log(10)),
    "log1p": ops.log1p,
    "log2": _rounded_once(lambda x: ops.log(x) / math.log(2)),
    "logaddexp": _real(_log_add_exp),
    "logaddexp2": _real(lambda a, b: _log_add_exp(a, b, math.log(2))),
    "logical_and": ops.logical_and,
    "logical_not": ops.logical_not,
    "logical_or": ops.logical_or,
    "logical_xor": ops.logical_xor,
    "matmul": _logical(ops.matmul),
    "maximum": ops.maximum,
    "minimum": ops.minimum,
    "modf": _modf,
    "multiply": _logical(ops.multiply),
    "negative": ops.negate,
    "positive": ops.identity,
    "rad2deg": _real(lambda x: x * (180 / math.pi)),
    "radians": _real(lambda x: x * (math.pi / 180)),
    "reciprocal": lambda x: ops.divide(1, x),
    "rint": _real(ops.round),
    "sign": ops.sign,
    "signbit": _is_negative,
    "sin": ops.sin,
    "sinh": ops.sinh,
    "sqrt": ops.sqrt,
    "square": lambda x: x * x,
    "tan": ops.tan,
    "tanh": ops.tanh,
    "trunc": _logical(lambda x: ops.round(x, "toward_zero")),
}
"""The ufuncs that take only operands. `vecdot` and methods like `add.reduce` are in `FUNCTIONS`."""
