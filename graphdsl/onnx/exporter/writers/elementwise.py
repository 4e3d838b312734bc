"""Arithmetic, comparisons, logic and bit operations."""

import math
from collections.abc import Callable

from graphdsl.ir.tensor import BOOL, computed_as, is_float
from graphdsl.onnx.exporter.graph import Value
from graphdsl.onnx.exporter.registry import WRITERS, Result, Writer, writer
from graphdsl.ops.core.promotion import float_type, number_type

_SAME_TYPE = {
    "abs": "Abs",
    "add": "Add",
    "divide": "Div",
    "identity": "Identity",
    "logical_and": "And",
    "logical_not": "Not",
    "logical_or": "Or",
    "logical_xor": "Xor",
    "multiply": "Mul",
    "negate": "Neg",
    "pow": "Pow",
    "recip": "Reciprocal",
    "sign": "Sign",
    "subtract": "Sub",
    "threshold": "Max",
    "true_divide": "Div",
    **{name: name.title() for name in ("exp", "log", "sqrt", "erf")},
    **{name: name.title() for name in ("sin", "cos", "tan", "asin", "acos", "atan")},
    **{name: name.title() for name in ("sinh", "cosh", "tanh", "asinh", "acosh", "atanh")},
}
_COMPARISONS = {
    "equals": "Equal",
    "greater_than": "Greater",
    "greater_than_or_equal": "GreaterOrEqual",
    "less_than": "Less",
    "less_than_or_equal": "LessOrEqual",
}


def _in_result_type(formula: Callable[..., Value]) -> Writer:
    """The writer of an operator whose operands are first brought to its result's type."""
    return lambda result, **operands: formula(*(x.astype(result.dtype) for x in operands.values()))


def _node(kind: str) -> Callable[..., Value]:
    return lambda first, *others: first.apply(kind, *others)


def _comparison(kind: str) -> Callable[..., Value]:
    def compare(result: Result, a: Value, b: Value) -> Value:
        dtype = number_type(a.dtype, b.dtype)
        return a.astype(dtype).apply(kind, b.astype(dtype))

    return compare


def _bitwise(kind: str) -> Callable[..., Value]:
    return lambda x, *others: x.apply(kind if x.dtype == BOOL else f"Bitwise{kind}", *others)


def _to_whole(kind: str) -> Callable[[Value], Value]:
    return lambda x: x.apply(kind) if is_float(x.dtype) else x


def _modulus_truncate(a: Value, b: Value) -> Value:
    # On integers, engines compute this form through floats, which rounds the large ones.
    return a.apply("Mod", b, fmod=1) if is_float(a.dtype) else a - a / b * b


def _modulus_floor(a: Value, b: Value) -> Value:
    if not is_float(a.dtype):
        return a.apply("Mod", b)
    remainder = _modulus_truncate(a, b)
    return (remainder * b.apply("Sign") < 0).apply("Where", remainder + b, remainder)


def _floor_divide(a: Value, b: Value) -> Value:
    remainder = _modulus_floor(a, b)
    if is_float(a.dtype):
        return ((a - remainder) / b).apply("Round")
    # `a - remainder` may not fit in the type. Div rounded up wherever it leaves another remainder.
    quotient = a / b
    return quotient - (a - quotient * b).apply("Equal", remainder).apply("Not").astype(a.dtype)


def _log1p(x: Value) -> Value:
    """Kahan's formula: the quotient undoes the rounding of `1 + x`, which a large `x` needs not."""
    rounded = 1 + x
    logarithm = rounded.apply("Log")
    near_zero = _is(rounded, 1).apply("Where", x, logarithm * (x / (rounded - 1)))
    return (x > 1).apply("Where", logarithm, near_zero)


def _expm1(x: Value) -> Value:
    """Kahan's formula: the quotient undoes the rounding of `exp(x)` near 1."""
    rounded = x.apply("Exp")
    near_zero = _is(rounded, 1).apply("Where", x, (rounded - 1) * (x / rounded.apply("Log")))
    return (x.apply("Abs") > 1).apply("Where", rounded - 1, near_zero)


def _atan2(y: Value, x: Value) -> Value:
    """Find the angle in the first quadrant, and mirror it by the two sign bits."""
    rise, run = y.apply("Abs"), x.apply("Abs")
    # Two zeros have the slope 0 and two infinities the slope 1, where dividing would give NaN.
    slope = _is(rise, run).apply("Where", (rise > 0).astype(y.dtype), rise / run)
    angle = slope.apply("Atan")
    angle = _has_sign_bit(x).apply("Where", math.pi - angle, angle)
    return angle * (1 - 2 * _has_sign_bit(y).astype(y.dtype))


def _has_sign_bit(x: Value) -> Value:
    return x + 1 / x < 0  # The reciprocal tells -0.0 from 0.0.


def _is(x: Value, other: Value | float) -> Value:
    return x.apply("Equal", x.graph.number(other, x.dtype))


def _unrounded(formula: Callable[..., Value]) -> Callable[..., Value]:
    """Apply a formula of several steps with no rounding to float16 between them."""
    return lambda *operands: formula(*(x.astype(computed_as(x.dtype)) for x in operands))


def _extreme(kind: str, of_bools: str) -> Callable[[Value, Value], Value]:
    return lambda a, b: a.apply(of_bools if a.dtype == BOOL else kind, b)


_maximum, _minimum = _extreme("Max", "Or"), _extreme("Min", "And")

_FORMULAS: dict[str, Callable[..., Value]] = {
    **{name: _node(kind) for name, kind in _SAME_TYPE.items()},
    **{f"bit_{name}": _bitwise(name.title()) for name in ("and", "or", "xor", "not")},
    "atan_yx": _unrounded(_atan2),
    "bit_shift_left": lambda a, b: a.apply("BitShift", b, direction="LEFT"),
    "bit_shift_right": lambda a, b: a.apply("BitShift", b, direction="RIGHT"),
    "ceil": _to_whole("Ceil"),
    "difference_square": lambda a, b: (difference := a - b) * difference,
    "expm1": _unrounded(_expm1),
    "floor": _to_whole("Floor"),
    "floor_divide": _floor_divide,
    "log1p": _unrounded(_log1p),
    "max": _maximum,
    "mean": lambda a, b: (a + b) / 2,
    "min": _minimum,
    "modulus_floor": _modulus_floor,
    "modulus_truncate": _modulus_truncate,
}
WRITERS.update({name: _in_result_type(formula) for name, formula in _FORMULAS.items()})
WRITERS.update({name: _comparison(kind) for name, kind in _COMPARISONS.items()})


@writer
def not_equals(result: Result, a: Value, b: Value) -> Value:
    return _comparison("Equal")(result, a, b).apply("Not")


@writer
def where(result: Result, condition: Value, a: Value, b: Value) -> Value:
    chosen, a, b = condition.astype(BOOL), a.astype(result.dtype), b.astype(result.dtype)
    if result.dtype == BOOL:  # ONNX Runtime has no Where for bools.
        return chosen.apply("And", a).apply("Or", chosen.apply("Not").apply("And", b))
    return chosen.apply("Where", a, b)


@writer
def cast(result: Result, input: Value, dtype: object) -> Value:
    return input.astype(result.dtype)


@writer
def is_nan(result: Result, input: Value) -> Value:
    return input.astype(float_type(input.dtype)).apply("IsNaN")


@writer
def is_infinity(result: Result, input: Value, infinity_mode: str) -> Value:
    negative, positive = (int(infinity_mode != other) for other in ("positive", "negative"))
    x = input.astype(float_type(input.dtype))
    return x.apply("IsInf", detect_negative=negative, detect_positive=positive)


@writer
def round(result: Result, input: Value, rounding_mode: str) -> Value:
    if rounding_mode == "halves_to_nearest_even" or not is_float(input.dtype):
        return _to_whole("Round")(input)
    size = input.apply("Abs")
    whole = size.apply("Floor")
    if rounding_mode == "halves_away_from_zero":
        half = result.graph.number(0.5, input.dtype)
        whole += (size - whole).apply("GreaterOrEqual", half).astype(input.dtype)
    return whole * input.apply("Sign")


@writer
def clip(result: Result, input: Value, min: Value | None, max: Value | None) -> Value:
    x = input.astype(result.dtype)
    low, high = (bound and bound.astype(result.dtype) for bound in (min, max))
    if not any(bound and bound.shape for bound in (low, high)):
        return x.apply("Clip", low, high)
    x = _maximum(x, low) if low else x
    return _minimum(x, high) if high else x
