"""The maths library, as plain arithmetic with no branch and no table. Angles are in `angles.py`.

Each function takes float32 or float64 unless it says otherwise, and states its worst error in ulps
(units in the last place). Zeros, infinities and NaN give what they do in C.

Products are added and never subtracted, since only a sum is fused with its product.
"""

import math
from collections.abc import Sequence
from fractions import Fraction

import numpy as np

from graphdsl.backends.cpu.codegen.coefficients import FORMATS, SHORT_EXP
from graphdsl.ir.scalar import Scalar, call, cast, from_bits, select, to_bits
from graphdsl.ir.tensor import FLOAT32, FLOAT64, INT32

_LOG2 = math.log(2)
_EXACT_LOG2 = Fraction("0.69314718055994530941723212145817656807550013436")


def exp(x: Scalar) -> Scalar:
    """Within 1.5 ulps."""
    # Two factors reach from the denormals to infinity, which one exponent field cannot.
    # At the lower limit both are 0, which spares a masked value the time that an underflow takes.
    format = FORMATS[x.dtype]
    both, r = _split(_clamp(x, *format.exp_range), 2 * format.bias)
    first = both / 2 * format.unit
    second = both * format.unit - first
    return series(r, (1, 1, *format.exp)) * from_bits(first, x.dtype) * from_bits(second, x.dtype)


def exp_of_negative(x: Scalar) -> Scalar:
    """A cheaper float32 `exp` for softmax's `x <= 0`: within 1.5e-7, and 0 where it is denormal.

    Its relative error grows slowly as `x` falls, since log(2) is in one part.
    """
    x = call("maximum", x, -88)
    biased, whole = nearest_whole(x * (1 / _LOG2), bias=127)
    return series(x + whole * -_LOG2, SHORT_EXP) * from_bits(biased * 2**23, FLOAT32)


def expm1(x: Scalar) -> Scalar:
    """Within 2 ulps."""
    end = FORMATS[x.dtype].saturation
    return with_sign(select(x > end, exp(x), _small_expm1(_clamp(x, -end, end))), x)


def tanh(x: Scalar) -> Scalar:
    """Within 3 ulps."""
    grown = _small_expm1(call("minimum", abs(x + x), FORMATS[x.dtype].saturation))
    return with_sign(grown / (grown + 2), x)


def cosh(x: Scalar) -> Scalar:
    """Within 3 ulps."""
    # `exp` overflows a little before `cosh` does, so there it is the square of its root.
    is_large = abs(x) > FORMATS[x.dtype].exp_range[1] - 9
    grown = exp(select(is_large, abs(x) * 0.5, abs(x)))
    return select(is_large, grown * 0.5 * grown, grown * 0.5 + 0.5 / grown)


def sinh(x: Scalar) -> Scalar:
    """Within 3 ulps."""
    grown = _small_expm1(call("minimum", abs(x), 20))
    return with_sign(select(abs(x) > 20, cosh(x), (grown + grown / (grown + 1)) * 0.5), x)


def asinh(x: Scalar) -> Scalar:
    """Within 3 ulps."""
    size, square = abs(x), x * x
    return with_sign(_log_of_about_twice(size, size + square / (call("sqrt", square + 1) + 1)), x)


def acosh(x: Scalar) -> Scalar:
    """Within 3 ulps."""
    less = x - 1
    return select(x < 1, math.nan, _log_of_about_twice(x, less + call("sqrt", less * (x + 1))))


def atanh(x: Scalar) -> Scalar:
    """Within 3 ulps."""
    size = abs(x)
    return with_sign(select(size > 1, math.nan, log1p((size + size) / (1 - size)) * 0.5), x)


def erf(x: Scalar) -> Scalar:
    """Within 4 ulps, and exactly 1 from `erf_end` on, so that GELU's tail is exactly 0."""
    format = FORMATS[x.dtype]
    size = call("minimum", abs(x), format.erf_end)
    exponent = series(size, [-c for c in format.erf]) * size
    # The larger the exponent, the less its last bits matter, so log(2) need not be in two parts.
    biased, whole = nearest_whole(exponent * (1 / _LOG2), format.bias)
    return with_sign(_scaled_expm1(biased, exponent + whole * -_LOG2), x)


def log(x: Scalar) -> Scalar:
    """Within 1 ulp."""
    return _or_special_log(_log_plus(x, None), x)


def log1p(x: Scalar) -> Scalar:
    """Within 1.5 ulps."""
    rounded = x + 1
    lost = (x - (rounded - 1)) / rounded
    return select(call("equal", rounded, 1), x, _or_special_log(_log_plus(rounded, lost), rounded))


def power(x: Scalar, y: Scalar) -> Scalar:
    """For float32 alone: within 0.6 ulps, and exact if the result can be.

    It is worked in float64, as the exponential multiplies the logarithm's error by up to 100.
    """
    size = abs(x)
    exponent, f = (cast(part, FLOAT64) for part in _factor(size))
    s = f / (f + 2)
    logarithm = s * series(s * s, [2 / _LOG2 / (2 * k + 1) for k in range(7)]) + exponent
    logarithm = _or_special_log(logarithm, size)
    result = cast(_double_exp2(_clamp(logarithm * cast(y, FLOAT64), -200, 200)), FLOAT32)
    is_one = call("and", call("equal", size, 1), call("equal", abs(y), math.inf))
    is_one = call("or", is_one, call("or", call("equal", x, 1), call("equal", y, 0)))

    whole, half = call("rint", y), y * 0.5
    is_odd = call("and", call("equal", whole, y), abs(half - call("rint", half)) > 0)
    is_complex = call("and", call("and", x < 0, x > -math.inf), abs(y - whole) > 0)
    result = select(is_odd, with_sign(result, x), select(is_complex, math.nan, result))
    return select(is_one, 1, result)


def series(x: Scalar, coefficients: Sequence[float]) -> Scalar:
    """Evaluate a polynomial by Horner's rule. The constant term comes first."""
    *rest, second, last = coefficients
    total = x * last + second
    for coefficient in reversed(rest):
        total = total * x + coefficient
    return total


def sign_bit(x: Scalar) -> Scalar:
    return call("and", to_bits(x, x.dtype), 1 << (8 * x.dtype.itemsize - 1))


def with_sign(size: Scalar, x: Scalar) -> Scalar:
    return from_bits(call("or", to_bits(abs(size), x.dtype), sign_bit(x)), x.dtype)


def nearest_whole(x: Scalar, bias: int = 0) -> tuple[Scalar, Scalar]:
    """Round a small `x`, and return that both as low bits with `bias` added and as a float."""
    rounder = 1.5 * FORMATS[x.dtype].unit + bias
    rounded = x + rounder
    return to_bits(rounded, x.dtype), rounded - rounder


def _clamp(x: Scalar, least: float, most: float) -> Scalar:
    return call("minimum", call("maximum", x, least), most)


def _log2_in_parts(x: Scalar) -> tuple[float, float]:
    head = FORMATS[x.dtype].log2_head
    return head, float(_EXACT_LOG2 - Fraction(head))


def _split(x: Scalar, bias: int) -> tuple[Scalar, Scalar]:
    """Reduce the range: return `n` as biased bits, and `r`, with `exp(x) = 2**n * exp(r)`."""
    (biased, whole), (head, tail) = nearest_whole(x * (1 / _LOG2), bias), _log2_in_parts(x)
    return biased, x + whole * -head + whole * -tail


def _small_expm1(x: Scalar) -> Scalar:
    return _scaled_expm1(*_split(x, FORMATS[x.dtype].bias))


def _scaled_expm1(biased: Scalar, r: Scalar) -> Scalar:
    """Return `2**n * exp(r) - 1`, given `n` as biased bits."""
    format = FORMATS[r.dtype]
    scale = from_bits(biased * format.unit, r.dtype)
    return scale * (series(r, format.exp) * (r * r) + r) + (scale - 1)


def _double_exp2(x: Scalar) -> Scalar:
    biased, whole = nearest_whole(x, bias=1023)
    taylor = [_LOG2**k / math.factorial(k) for k in range(10)]
    return series(x - whole, taylor) * from_bits(biased * 2**52, FLOAT64)


def _factor(x: Scalar) -> tuple[Scalar, Scalar]:
    """Return `(n, f)` with `x = 2**n * (1 + f)` and `f` nearest 0, for a positive, finite `x`."""
    dtype, format = x.dtype, FORMATS[x.dtype]
    root_of_half = np.array(math.sqrt(0.5), dtype).view(f"u{dtype.itemsize}").item()
    is_denormal = x < 2.0 ** (1 - format.bias)
    bits = to_bits(select(is_denormal, x * format.unit, x), dtype)
    bits += format.bias * format.unit - root_of_half
    n = cast(cast(bits / format.unit, INT32), dtype)
    mantissa = from_bits(call("and", bits, format.unit - 1) + root_of_half, dtype)
    lowered = n - (format.bias + format.fraction_bits)
    return select(is_denormal, lowered, n - format.bias), mantissa - 1


def _log_plus(x: Scalar, small: Scalar | None) -> Scalar:
    (n, f), (head, tail) = _factor(x), _log2_in_parts(x)
    rest = series(f, FORMATS[x.dtype].log) * (f * f) + (
        n * tail if small is None else n * tail + small
    )
    return n * head + (f + rest)


def _log_of_about_twice(x: Scalar, less_one: Scalar) -> Scalar:
    """Return `log1p(less_one)`, which tends to `log(2 * x)`, even where `less_one` overflows."""
    is_large = x > 2.0**60
    logarithm = log1p(select(is_large, x, less_one))
    return select(is_large, logarithm + _LOG2, logarithm)


def _or_special_log(logarithm: Scalar, x: Scalar) -> Scalar:
    finite = select(x < math.inf, logarithm, cast(x, logarithm.dtype))
    return select(call("equal", x, 0), -math.inf, select(x < 0, math.nan, finite))
