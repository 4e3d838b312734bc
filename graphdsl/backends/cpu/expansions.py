"""Scalar functions rewritten as plain arithmetic, so that they stay in vector registers.

LLVM would call the C library once for each lane, or, for half precision on some processors, a
helper that the process does not have. The polynomials are within 4 units in the last place.
"""

import math
from collections.abc import Callable

import numpy as np

from graphdsl.ir.scalar import Call, Scalar, call, cast, from_bits, select, to_bits
from graphdsl.ir.tensor import FLOAT32, INT32, UINT32

_ROUNDER = 1.5 * 2**23
"""Adding this rounds a small float32 to an integer, which is left in the low bits."""
_LOG2_HEAD = 0.693359375
"""The first nine bits of log(2): its product with any exponent is exact."""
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
"""`-log(erfc(x)) / x` on 0..4, fitted to minimise the largest relative error of `erf`."""
_SIGN, _INFINITY = 0x8000_0000, 0x7F80_0000


def expand(node: Call) -> Scalar | None:
    expansion = _EXPANSIONS.get(node.function)
    is_double = node.operands[0].dtype.itemsize == 8
    return expansion(*node.operands) if expansion and not is_double else None


def _clamp(x: Scalar, least: float, most: float) -> Scalar:
    return call("minimum", call("maximum", x, least), most)


def _split(x: Scalar) -> tuple[Scalar, Scalar]:
    """`(n, p)` with `exp(x) = 2**n * (1 + p)`, from the Taylor series within log(2) / 2 of zero."""
    rounded = x * (1 / math.log(2)) + _ROUNDER
    whole = rounded - _ROUNDER
    r = x - whole * _LOG2_HEAD - whole * (math.log(2) - _LOG2_HEAD)
    series = r * (1 / math.factorial(7))
    for order in range(6, 1, -1):
        series = (series + 1 / math.factorial(order)) * r
    exponent = cast(to_bits(rounded, FLOAT32), INT32) - int(np.float32(_ROUNDER).view(np.int32))
    return exponent, series * r + r


def _power_of_two(n: Scalar) -> Scalar:
    return from_bits(cast((n + 127) * 2**23, UINT32), FLOAT32)


def _exp(x: Scalar) -> Scalar:
    # Two factors reach from the denormals to infinity, which one exponent field cannot.
    n, p = _split(_clamp(x, -105, 89))
    return (p + 1) * _power_of_two(n / 2) * _power_of_two(n - n / 2)


def _small_expm1(x: Scalar) -> Scalar:
    n, p = _split(_clamp(x, -20, 20))
    return _power_of_two(n) * p + (_power_of_two(n) - 1)


def _tanh(x: Scalar) -> Scalar:
    grown = _small_expm1(x + x)
    return grown / (grown + 2)


def _erf(x: Scalar) -> Scalar:
    size = call("minimum", abs(x), 4)
    exponent = size * _ERF_SERIES[-1]
    for coefficient in reversed(_ERF_SERIES[:-1]):
        exponent = (exponent + coefficient) * size
    negated = _small_expm1(-exponent)
    return select(x < 0, negated, -negated)


def _from_half_bits(half: Scalar) -> Scalar:
    bits = cast(half, UINT32)
    shifted = call("and", bits, 0x7FFF) * 2**13
    finite = to_bits(from_bits(shifted, FLOAT32) * 2.0**112, FLOAT32)
    magnitude = select(shifted >= 0x7C00 * 2**13, call("or", shifted, _INFINITY), finite)
    return from_bits(call("or", magnitude, call("and", bits * 2**16, _SIGN)), FLOAT32)


def _to_half_bits(x: Scalar) -> Scalar:
    """Rounds to the nearest half, and to the even one of a tie."""
    bits = to_bits(abs(x), FLOAT32)
    normal = (bits - (112 * 2**23 - 0xFFF) + call("and", bits / 2**13, 1)) / 2**13
    # Beside 0.5, a float32 has just the spacing of half's denormals.
    denormal = to_bits(abs(x) + 0.5, FLOAT32) - 0x3F00_0000
    magnitude = select(abs(x) < 2.0**-14, denormal, call("minimum", normal, 0x7C00))
    payload = call("maximum", call("and", bits / 2**13, 0x3FF), 1)
    magnitude = select(bits > _INFINITY, payload + 0x7C00, magnitude)
    sign = call("and", to_bits(x, FLOAT32), _SIGN) / 2**16
    return cast(call("or", magnitude, sign), np.dtype(np.uint16))


_EXPANSIONS: dict[str, Callable[..., Scalar]] = {
    "erf": _erf,
    "exp": _exp,
    "expm1": lambda x: select(x > 20, _exp(x), _small_expm1(x)),
    "tanh": _tanh,
    "from_half_bits": _from_half_bits,
    "to_half_bits": _to_half_bits,
}
