"""The trigonometric functions and the remainder, written as those in `polynomials.py` are."""

import math
from collections.abc import Callable
from fractions import Fraction
from typing import NamedTuple, TypeAlias

from graphdsl.backends.cpu.codegen.coefficients import FORMATS
from graphdsl.backends.cpu.codegen.polynomials import nearest_whole, series, sign_bit, with_sign
from graphdsl.ir.scalar import Scalar, call, cast, from_bits, select, to_bits
from graphdsl.ir.tensor import FLOAT32, FLOAT64

_PI = Fraction("3.1415926535897932384626433832795028841971693993751058209749445923078164")
_LARGE_ANGLE = 2.0**20

_Sine: TypeAlias = Callable[[Scalar, float], Scalar]
"""Gives `sin(x + pi * phase)` in float64, from `x` and `phase`."""


class Shortcut(NamedTuple):
    """A formula that holds except in rare cases, which take a slower way."""

    usual: Scalar
    is_rare: Scalar
    rare: Scalar | None
    """The formula for those cases, or None for the C library's function."""


def sin(x: Scalar) -> Shortcut:
    """Within 0.6 ulps in float32 and 3 in float64, however large `x` is. So is `cos`."""
    return _from_sines(x, lambda sine: select(call("equal", x, 0), cast(x, FLOAT64), sine(x, 0)))


def cos(x: Scalar) -> Shortcut:
    return _from_sines(x, lambda sine: sine(x, 0.5))


def tan(x: Scalar) -> Shortcut:
    """Within 0.6 ulps in float32 and 5 in float64."""
    is_zero = call("equal", x, 0)
    return _from_sines(x, lambda sine: select(is_zero, cast(x, FLOAT64), sine(x, 0) / sine(x, 0.5)))


def asin(x: Scalar) -> Scalar:
    """Within 4 ulps. So is `acos`."""
    return with_sign(_first_quadrant(abs(x), _other_side(x)), x)


def acos(x: Scalar) -> Scalar:
    angle = _first_quadrant(_other_side(x), abs(x))
    return select(x < 0, math.pi - angle, angle)


def atan(x: Scalar) -> Scalar:
    """Within 2 ulps."""
    is_steep = abs(x) > 1
    return with_sign(_angle_of(select(is_steep, 1 / abs(x), abs(x)), is_steep), x)


def atan2(y: Scalar, x: Scalar) -> Scalar:
    """Within 2.5 ulps."""
    slope, is_steep = _slope(abs(y), abs(x))
    # Two zeros have the slope 0 and two infinities the slope 1, where dividing gives NaN.
    slope = select(call("equal", abs(y), abs(x)), select(abs(y) > 0, 1, abs(y)), slope)
    angle = _angle_of(slope, is_steep)
    return with_sign(select(sign_bit(x) > 0, math.pi - angle, angle), y)


def remainder(x: Scalar, y: Scalar) -> Shortcut:
    """C's `fmod`, exactly. It is worked in float64, where each product below is exact."""
    a, b = abs(cast(x, FLOAT64)), abs(cast(y, FLOAT64))
    whole = call("trunc", a / b)
    head = from_bits(call("and", to_bits(b, FLOAT64), 2**64 - 2**27), FLOAT64)
    rest = a - whole * head
    rest = rest - whole * (b - head) if x.dtype == FLOAT64 else rest
    rest = select(rest < 0, rest + b, rest)  # The quotient was rounded up to a whole number.
    is_rare = call("or", whole >= 2.0**25, call("or", a >= 2.0**1023, b >= 2.0**1023))
    return Shortcut(with_sign(cast(rest, x.dtype), x), is_rare, None)


def _other_side(x: Scalar) -> Scalar:
    return call("sqrt", (1 - x) * (1 + x))


def _slope(y: Scalar, x: Scalar) -> tuple[Scalar, Scalar]:
    """Return the lesser of two sizes over the greater, and whether that is `y`."""
    is_steep = y > x
    return select(is_steep, x, y) / select(is_steep, y, x), is_steep


def _first_quadrant(y: Scalar, x: Scalar) -> Scalar:
    return _angle_of(*_slope(y, x))


def _angle_of(slope: Scalar, is_steep: Scalar) -> Scalar:
    """Return the angle of a slope of at most 1, or that of its reciprocal if `is_steep`."""
    angle = series(slope * slope, FORMATS[slope.dtype].atan) * (slope * slope * slope) + slope
    return select(is_steep, math.pi / 2 - angle, angle)


def _from_sines(x: Scalar, formula: Callable[[_Sine], Scalar]) -> Shortcut:
    rare = cast(formula(_sine_of_any), FLOAT32) if x.dtype == FLOAT32 else None
    return Shortcut(cast(formula(_sine), x.dtype), abs(x) > _LARGE_ANGLE, rare)


def _pieces(number: Fraction, bits: int, count: int) -> list[float]:
    """Return parts that add up to `number`. All but the last have about `bits` bits."""
    pieces = []
    for place in range(1, count):
        piece = Fraction(round(number * 2 ** (bits * place)), 2 ** (bits * place))
        pieces.append(float(piece))
        number -= piece
    return [*pieces, float(number)]


def _sine(x: Scalar, phase: float) -> Scalar:
    """Take multiples of pi from an `x` that is not large, piece by piece (Cody-Waite reduction)."""
    r = cast(x, FLOAT64)
    bits, whole = nearest_whole(r * (1 / math.pi) + phase if phase else r * (1 / math.pi))
    for piece in _pieces(_PI, 30, 2 if x.dtype == FLOAT32 else 4):
        r += (whole - phase) * -piece
    rising = series(r * r, FORMATS[x.dtype].sin) * (r * r * r) + r
    return from_bits(call("xor", to_bits(rising, FLOAT64), bits * 2**63), FLOAT64)


def _sine_of_any(x: Scalar, phase: float) -> Scalar:
    """Drop whole turns from a float32 exactly (Payne-Hanek reduction)."""
    products = [cast(x, FLOAT64) * piece for piece in _pieces(1 / (2 * _PI), 26, 9)[:-1]]
    first, *others = (product - call("rint", product) for product in products)
    nearest_zero = call("rint", (sum(others, first) + phase / 2) * 2) * 0.5
    # With the zero taken away first, the large pieces cancel before the small ones are added.
    r = sum(others, first + (phase / 2 - nearest_zero)) * math.tau
    rising = series(r * r, FORMATS[FLOAT32].sin) * (r * r * r) + r
    return select(call("equal", call("rint", nearest_zero), nearest_zero), rising, -rising)
