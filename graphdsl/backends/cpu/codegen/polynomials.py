"""The maths library, mostly for float32, as plain arithmetic with no branch and no table.

Each states its worst error in ulps (units in the last place), measured with fused multiply-adds
on one in every 61 of all float32. Zeros, infinities and NaN give what they do in C.

Products are added and never subtracted, since only a sum is fused with its product.
"""

import math
from collections.abc import Sequence
from fractions import Fraction

from graphdsl.ir.scalar import Scalar, call, cast, from_bits, select, to_bits
from graphdsl.ir.tensor import FLOAT32, FLOAT64, INT32

_SIGN = 0x8000_0000
_ROUNDER = 1.5 * 2**23
"""Adding this rounds a small float32 to an integer, which is left in the low bits."""
_LOG2 = math.log(2)
_LOG2_HEAD = 0.693359375
"""The first nine bits of log(2): its product with any exponent is exact."""
_EXACT_LOG2 = Fraction("0.69314718055994530941723212145817656807550013436")
_DOUBLE_LOG2_HEAD = round(_LOG2 * 2**32) / 2**32
_ROOT_OF_HALF = 0x3F35_04F3
"""As a float32's bits."""
_PI = Fraction("3.1415926535897932384626433832795028841971693993751058209749445923078164")

# Each series is fitted to minimise the largest relative error of its function.
_EXP_SERIES = (0.499999981, 0.166665432, 0.0416672018, 0.00836658034, 0.00138825099)
"""`(exp(r) - 1 - r) / r**2` within log(2) / 2 of zero."""
_SHORT_EXP_SERIES = (1, 0.999999707, 0.499991492, 0.166676366, 0.0418979761, 0.00829030621)
"""`exp(r)` in the same range, and exactly 1 at zero."""
_LOG_SERIES = (
    -0.499999883,
    0.333333256,
    -0.250015833,
    0.200019766,
    -0.166090777,
    0.141817788,
    -0.13242976,
    0.129046905,
    -0.0762210898,
)
"""`(log(1 + f) - f) / f**2` where `1 + f` is within a factor of sqrt(2) of one."""
_ATAN_SERIES = (
    -0.333331527,
    0.199937728,
    -0.142110552,
    0.106660042,
    -0.0755221317,
    0.0432118465,
    -0.0163679185,
    0.0029206897,
)
"""`(atan(t) - t) / t**3` in `t**2`, on 0..1."""
_ERF_SERIES = (
    1.12837917,
    0.636619382,
    0.102777833,
    -0.0191530718,
    -0.000160381989,
    0.00166701397,
    -0.000632829795,
    0.000117639383,
    -9.25606415e-06,
)
"""`-log(erfc(x)) / x` on 0..4."""


def exp(x: Scalar) -> Scalar:
    """Within 0.9 ulps."""
    # Two factors reach from the denormals to infinity, which one exponent field cannot.
    # At the lower limit both are 0, which spares a masked value the time that an underflow takes.
    both, r = _split(_clamp(x, -176, 89), bias=2 * 127)
    first = both / 2 * 2**23
    second = both * 2**23 - first
    return _series(r, (1, 1, *_EXP_SERIES)) * from_bits(first, FLOAT32) * from_bits(second, FLOAT32)


def double_exp(x: Scalar) -> Scalar:
    """`exp` in float64, by the same steps."""
    rounder, x = 1.5 * 2**52 + 2 * 1023, _clamp(x, -1400, 710)
    rounded = x * (1 / _LOG2) + rounder
    whole, both = rounded - rounder, call("and", to_bits(rounded, FLOAT64), 4095)
    r = x + whole * -_DOUBLE_LOG2_HEAD + whole * float(Fraction(_DOUBLE_LOG2_HEAD) - _EXACT_LOG2)
    first = both / 2 * 2**52
    taylor = _series(r, [1 / math.factorial(k) for k in range(14)])
    return taylor * from_bits(first, FLOAT64) * from_bits(both * 2**52 - first, FLOAT64)


def exp_of_negative(x: Scalar) -> Scalar:
    """A cheaper `exp` for softmax's `x <= 0`: within 1.5e-7, and 0 where `exp` is denormal.

    Its relative error grows slowly as `x` falls, since log(2) is in one part.
    """
    x = call("maximum", x, -88)
    biased, whole = _nearest_power(x, bias=127)
    return _series(x + whole * -_LOG2, _SHORT_EXP_SERIES) * from_bits(biased * 2**23, FLOAT32)


def expm1(x: Scalar) -> Scalar:
    """Within 1.6 ulps."""
    return _with_sign(select(x > 20, exp(x), _small_expm1(_clamp(x, -20, 20))), x)


def tanh(x: Scalar) -> Scalar:
    """Within 2.5 ulps."""
    grown = _small_expm1(call("minimum", abs(x + x), 20))
    return _with_sign(grown / (grown + 2), x)


def cosh(x: Scalar) -> Scalar:
    """Within 3 ulps."""
    # `exp` overflows a little before `cosh` does, so there it is the square of its root.
    is_large = abs(x) > 80
    grown = exp(select(is_large, abs(x) * 0.5, abs(x)))
    return select(is_large, grown * 0.5 * grown, grown * 0.5 + 0.5 / grown)


def sinh(x: Scalar) -> Scalar:
    """Within 3 ulps."""
    grown = _small_expm1(call("minimum", abs(x), 20))
    return _with_sign(select(abs(x) > 20, cosh(x), (grown + grown / (grown + 1)) * 0.5), x)


def atan(x: Scalar) -> Scalar:
    """Within 2 ulps."""
    is_steep = abs(x) > 1
    return _with_sign(_first_quadrant(select(is_steep, 1 / abs(x), abs(x)), is_steep), x)


def atan2(y: Scalar, x: Scalar) -> Scalar:
    """Within 2.5 ulps."""
    is_steep = abs(y) > abs(x)
    slope = select(is_steep, abs(x), abs(y)) / select(is_steep, abs(y), abs(x))
    # Two zeros have the slope 0 and two infinities the slope 1, where dividing gives NaN.
    slope = select(call("equal", abs(y), abs(x)), select(abs(y) > 0, 1, abs(y)), slope)
    angle, is_left = _first_quadrant(slope, is_steep), to_bits(x, FLOAT32) >= _SIGN
    return _with_sign(select(is_left, math.pi - angle, angle), y)


def erf(x: Scalar) -> Scalar:
    """Within 3.1 ulps, and exactly 1 from 4 on, so that GELU's tail is exactly 0."""
    size = call("minimum", abs(x), 4)
    exponent = _series(size, [-c for c in _ERF_SERIES]) * size
    # The larger the exponent, the less its last bits matter, so log(2) need not be in two parts.
    biased, whole = _nearest_power(exponent, bias=127)
    r = exponent + whole * -_LOG2
    return _with_sign(_scaled_expm1(biased, r), x)


def log(x: Scalar) -> Scalar:
    """Within 0.9 ulps."""
    return _or_special_log(_log_plus(x, None), x)


def log1p(x: Scalar) -> Scalar:
    """Within 0.9 ulps."""
    rounded = x + 1
    lost = (x - (rounded - 1)) / rounded
    return select(call("equal", rounded, 1), x, _or_special_log(_log_plus(rounded, lost), rounded))


def power(x: Scalar, y: Scalar) -> Scalar:
    """Within 0.5 ulps, with an exponent at random for each base. An exact result is exact.

    It is worked in float64, as the exponential multiplies the logarithm's error by up to 100.
    """
    size = abs(x)
    exponent, f = (cast(part, FLOAT64) for part in _factor(size))
    s = f / (f + 2)
    logarithm = s * _series(s * s, [2 / _LOG2 / (2 * k + 1) for k in range(7)]) + exponent
    logarithm = _or_special_log(logarithm, size)
    result = cast(_double_exp2(_clamp(logarithm * cast(y, FLOAT64), -200, 200)), FLOAT32)
    is_one = call("and", call("equal", size, 1), call("equal", abs(y), math.inf))
    is_one = call("or", is_one, call("or", call("equal", x, 1), call("equal", y, 0)))

    whole, half = call("rint", y), y * 0.5
    is_odd = call("and", call("equal", whole, y), abs(half - call("rint", half)) > 0)
    is_complex = call("and", call("and", x < 0, x > -math.inf), abs(y - whole) > 0)
    result = select(is_odd, _with_sign(result, x), select(is_complex, math.nan, result))
    return select(is_one, 1, result)


def sin(x: Scalar) -> Scalar:
    """Within 0.5 ulps, however large `x` is."""
    return select(call("equal", x, 0), x, _sine(x, 0))


def cos(x: Scalar) -> Scalar:
    """Within 0.5 ulps, however large `x` is."""
    return _sine(x, 0.25)


def _series(x: Scalar, coefficients: Sequence[float]) -> Scalar:
    """Evaluate a polynomial by Horner's rule. The constant term comes first."""
    *rest, second, last = coefficients
    total = x * last + second
    for coefficient in reversed(rest):
        total = total * x + coefficient
    return total


def _first_quadrant(slope: Scalar, is_steep: Scalar) -> Scalar:
    """Return the angle of a slope of at most 1, or that of its reciprocal if `is_steep`."""
    angle = _series(slope * slope, _ATAN_SERIES) * (slope * slope * slope) + slope
    return select(is_steep, math.pi / 2 - angle, angle)


def _clamp(x: Scalar, least: float, most: float) -> Scalar:
    return call("minimum", call("maximum", x, least), most)


def _with_sign(size: Scalar, x: Scalar) -> Scalar:
    sign = call("and", to_bits(x, FLOAT32), _SIGN)
    return from_bits(call("or", to_bits(abs(size), FLOAT32), sign), FLOAT32)


def _nearest_power(x: Scalar, bias: int) -> tuple[Scalar, Scalar]:
    """Return `n = round(x / log(2))`, both as low bits with `bias` added and as a float."""
    rounded = x * (1 / _LOG2) + (_ROUNDER + bias)
    return to_bits(rounded, FLOAT32), rounded - (_ROUNDER + bias)


def _split(x: Scalar, bias: int) -> tuple[Scalar, Scalar]:
    """Reduce the range: return `n` as biased bits, and `r`, with `exp(x) = 2**n * exp(r)`."""
    biased, whole = _nearest_power(x, bias)
    return biased, x + whole * -_LOG2_HEAD + whole * (_LOG2_HEAD - _LOG2)


def _small_expm1(x: Scalar) -> Scalar:
    return _scaled_expm1(*_split(x, bias=127))


def _scaled_expm1(biased: Scalar, r: Scalar) -> Scalar:
    """Return `2**n * exp(r) - 1`, given `n` as biased bits."""
    scale = from_bits(biased * 2**23, FLOAT32)
    return scale * (_series(r, _EXP_SERIES) * (r * r) + r) + (scale - 1)


def _double_exp2(x: Scalar) -> Scalar:
    rounder = 1.5 * 2**52 + 1023
    rounded = x + rounder
    taylor = [_LOG2**k / math.factorial(k) for k in range(10)]
    scale = from_bits(to_bits(rounded, FLOAT64) * 2**52, FLOAT64)
    return _series(x - (rounded - rounder), taylor) * scale


def _factor(x: Scalar) -> tuple[Scalar, Scalar]:
    """Return `(n, f)` with `x = 2**n * (1 + f)` and `f` nearest 0, for a positive, finite `x`."""
    is_denormal = x < 2.0**-126
    bits = to_bits(select(is_denormal, x * 2.0**23, x), FLOAT32) + (127 * 2**23 - _ROOT_OF_HALF)
    biased = cast(cast(bits / 2**23, INT32), FLOAT32)
    mantissa = from_bits(call("and", bits, 2**23 - 1) + _ROOT_OF_HALF, FLOAT32)
    return select(is_denormal, biased - (127 + 23), biased - 127), mantissa - 1


def _log_plus(x: Scalar, small: Scalar | None) -> Scalar:
    n, f = _factor(x)
    tail = n * (_LOG2 - _LOG2_HEAD)
    tail = _series(f, _LOG_SERIES) * (f * f) + (tail if small is None else tail + small)
    return n * _LOG2_HEAD + (f + tail)


def _or_special_log(logarithm: Scalar, x: Scalar) -> Scalar:
    finite = select(x < math.inf, logarithm, cast(x, logarithm.dtype))
    return select(call("equal", x, 0), -math.inf, select(x < 0, math.nan, finite))


def _turns_per_radian() -> list[float]:
    """Return 1 / (2 pi) as a sum of parts whose products with a float32 are exact in float64."""
    pieces, rest = [], 1 / (2 * _PI)
    for number in range(1, 9):
        piece = Fraction(round(rest * 2 ** (26 * number)), 2 ** (26 * number))
        pieces.append(float(piece))
        rest -= piece
    return pieces


def _sine(x: Scalar, phase: float) -> Scalar:
    """Return `sin(x + 2 pi phase)`. Whole turns are dropped exactly (Payne-Hanek reduction)."""
    products = [cast(x, FLOAT64) * piece for piece in _turns_per_radian()]
    first, *others = (product - call("rint", product) for product in products)
    nearest_zero = call("rint", (sum(others, first) + phase) * 2) * 0.5
    # With the zero taken away first, the large pieces cancel before the small ones are added.
    r = sum(others, first + (phase - nearest_zero))
    taylor = [(-1) ** k * math.tau ** (2 * k + 1) / math.factorial(2 * k + 1) for k in range(8)]
    rising = r * _series(r * r, taylor)
    is_rising = call("equal", call("rint", nearest_zero), nearest_zero)
    return cast(select(is_rising, rising, -rising), FLOAT32)
