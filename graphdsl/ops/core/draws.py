"""Formulas for random numbers, which give the same bits on every device.

The generator is Philox-4x32-10 (Salmon, Moraes, Dror and Shaw, 2011), which scrambles a counter
under a key, and so has no state. Devices differ in their logarithms, and in whether they fuse a
product with a sum, so distributions are shaped in fixed point: an int64 in which `_ONE` means 1.
"""

import math
from collections.abc import Sequence

import numpy as np

from graphdsl.ir.scalar import Scalar, call, cast, constant, select
from graphdsl.ir.tensor import FLOAT32, FLOAT64, INT32, INT64, UINT32, UINT64, DType, computed_as

_MULTIPLIERS = 0xD251_1F53, 0xCD9E_8D57
_KEY_STEPS = 0x9E37_79B9, 0xBB67_AE85
_ROUNDS = 10
_WORD = 2**32
_ONE = 2**30

# Chebyshev interpolants on [-1, 1], as coefficients of 1, x, x^2 and so on, in fixed point.
_LOG2 = (
    *(628098703, 516360668, -86060123, 19124473, -4780984, 1274924),
    *(-354717, 101360, -28463, 8420, -3504, 1067),
)
"""`log2((x + 3) / 2)`, to within 6e-10."""
_QUANTILE = (
    *(603658678, 841422554, 320666753, 104066268, 25051974),
    *(4441033, 637376, 98697, 14024, 253),
)
"""A quarter of the normal value that is passed with the chance `2 ** -(2 ** (8 * (x + 1) / 3))`."""


def philox(counter: Sequence[Scalar], key: Sequence[Scalar]) -> list[Scalar]:
    """Return four random words for a counter of four and a key of two. A word is a uint32."""
    words = list(counter)
    for round in range(_ROUNDS):
        keys = [x + round * step % _WORD for x, step in zip(key, _KEY_STEPS, strict=True)]
        (low0, high0), (low1, high1) = (
            _halves(cast(x, UINT64) * factor)
            for x, factor in zip(words[::2], _MULTIPLIERS, strict=True)
        )
        words = [
            call("xor", high1, call("xor", words[1], keys[0])),
            low1,
            call("xor", high0, call("xor", words[3], keys[1])),
            low0,
        ]
    return words


def folded(key: Scalar, number: Scalar) -> Scalar:
    """Return a new key that depends on a key and a number. All three are uint64."""
    # The 1 keeps these counters apart from those of `draw`.
    counter = [*_halves(number), constant(0, UINT32), constant(1, UINT32)]
    low, high, *_ = philox(counter, _halves(key))
    return cast(high, UINT64) * _WORD + cast(low, UINT64)


def draw(key: Scalar, place: Scalar) -> list[Scalar]:
    """Return the four words that a uint64 key gives the element at an int64 offset."""
    zero = constant(0, UINT32)
    return philox([*_halves(cast(place, UINT64)), zero, zero], _halves(key))


def uniform(words: Sequence[Scalar], low: float, high: float, dtype: DType) -> Scalar:
    """Return a number from `low` up to `high`, which it never equals unless both are the same."""
    if dtype == FLOAT64:
        unit = cast(cast(words[0], INT64) * 2**21 + cast(words[1] / 2**11, INT64), dtype) * 2.0**-53
    else:
        unit = cast(cast(words[0] / 2**8, INT32), FLOAT32) * 2.0**-24
    least, limit = np.array([low, high]).astype(dtype)
    value = _scaled(unit, float(limit) - float(least), float(least))
    return call("minimum", value, float(np.nextafter(limit, least)))


def normal(words: Sequence[Scalar], mean: float, deviation: float, dtype: DType) -> Scalar:
    """Return a normal number, by the inverse of the distribution function.

    One word gives the chance of a larger size, which is under a half, and another the sign.
    """
    size = _polynomial(_QUANTILE, _log_log(words[0], 34) * 3 / 8 - _ONE)
    signed = cast(select(words[1] < _WORD // 2, size, -size), INT32)
    return _scaled(cast(signed, computed_as(dtype)) * (4 / _ONE), deviation, mean)


def gumbel(words: Sequence[Scalar], dtype: DType) -> Scalar:
    """Return `-log(-log(u))` for a uniform `u`, less a constant."""
    scaled = _log_log(words[0], 33) * -round(math.log(2) * 2**26) / _WORD
    return cast(cast(scaled, INT32), computed_as(dtype)) * 2.0**-24


def _halves(x: Scalar) -> tuple[Scalar, Scalar]:
    """Return the low and the high word of a uint64."""
    return cast(call("and", x, _WORD - 1), UINT32), cast(call("shift_right", x, 32), UINT32)


def _scaled(x: Scalar, factor: float, offset: float) -> Scalar:
    """Return `x * factor + offset`, as a subtraction, with which no device fuses a product."""
    return x if (factor, offset) == (1, 0) else offset - x * -factor


def _log_log(word: Scalar, bits: int) -> Scalar:
    """Return `log2(-log2(u))` in fixed point, where `u` is `(2 * word + 1) / 2**bits`."""
    surprise = bits * _ONE - _log2(cast(word, INT64) * 2 + 1)
    return _log2(call("maximum", surprise, 1)) - 30 * _ONE


def _log2(whole: Scalar) -> Scalar:
    """Return in fixed point the logarithm of an integer from 1 up to 2**40."""
    exponent: Scalar = constant(39 * _ONE, INT64)
    for shift in (32, 16, 8, 4, 2, 1):
        has_room = whole < 2 ** (40 - shift)
        whole = select(has_room, whole * 2**shift, whole)
        exponent = select(has_room, exponent - shift * _ONE, exponent)
    return exponent + _polynomial(_LOG2, whole / 2**8 - 3 * _ONE)


def _polynomial(coefficients: Sequence[int], x: Scalar) -> Scalar:
    value: Scalar = constant(coefficients[-1], INT64)
    for coefficient in coefficients[-2::-1]:
        value = value * x / _ONE + coefficient
    return value
