"""Fast Fourier transforms, as a few matrix products.

A length is split into factors, each of which is one step of Cooley and Tukey's method, in
Stockham's order, which needs no final permutation. A length with a large prime factor becomes a
convolution of a smoother length, by Bluestein's method.

There is no complex type. Part 0 of a number is real, and part 1 imaginary.
"""

import functools
import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass, replace

from graphdsl.ir.index import Index, Shape
from graphdsl.ir.primitives import Window
from graphdsl.ir.scalar import Load, Scalar, call, cast, guard, number, select
from graphdsl.ir.shapes import unflatten
from graphdsl.ir.tensor import FLOAT64, INT64, DType, Tensor
from graphdsl.ops.core.lowering import Indices, contract, map_over

_LARGEST_RADIX = 128
_MOST_COEFFICIENTS = 2**18
"""The most that one step's matrices hold together, so that they stay in cache."""
_STEP_COST = 24
"""What a step costs beside its product, as the radix whose product takes as long."""


@dataclass(frozen=True)
class Signals:
    """Sequences that need not be stored. `read(row, place, part)` gives an element of one."""

    rows: Shape
    length: int
    parts: int
    dtype: DType
    read: Callable[[Indices, Index, Index], Scalar]


def transform(signals: Signals, sign: int, bins: int, parts: int = 2) -> Signals:
    """Return the sums of `x[j] * exp(sign * 2j * pi * j * k / length)` for each `k` below `bins`.

    With one part, only their real parts are computed.
    """
    _, radices = _best_radices(signals.length)
    if not radices:
        return _as_convolution(signals, sign, bins, parts)
    done = 1
    for radix in radices[:-1]:
        signals = _step(signals, sign, done, radix, radix, 2)
        done *= radix
    last = _step(signals, sign, done, radices[-1], -(-bins // done), parts)
    return replace(last, length=bins)


@functools.cache
def _best_radices(length: int) -> tuple[float, tuple[int, ...]]:
    """Return the least cost of an element and the factors that give it, or none if none can."""
    options: list[tuple[float, tuple[int, ...]]] = [(math.inf, ())]
    if length <= _LARGEST_RADIX:
        options.append((length + _STEP_COST, (length,)))
    for radix in range(2, min(_LARGEST_RADIX, length // 2) + 1):
        if length % radix == 0 and (rest := _best_radices(length // radix))[1]:
            options.append((rest[0] + radix + _STEP_COST, (radix, *rest[1])))
    return min(options, key=lambda x: (x[0], [-radix for radix in x[1]]))


def _step(signals: Signals, sign: int, done: int, radix: int, kept: int, parts: int) -> Signals:
    """Merge transforms of length `done`, `radix` at a time, and keep `done * kept` bins of each.

    Before and after, the transforms lie end to end. Of `count`, number `j` is that of the samples
    `j`, `j + count` and so on.
    """
    count, dtype, given = signals.length // (done * radix), signals.dtype, signals.parts
    # Twiddle factors cost nothing if each bin that is done has a matrix that includes them.
    matrices = done if done * (2 * radix) ** 2 <= _MOST_COEFFICIENTS else 1

    def coefficient(at: Indices) -> Scalar:
        bin, k, n = at
        power = number(k // given, INT64) * number(bin + n // parts * matrices, INT64) * sign
        return _rotation(power, matrices * radix, k % given, n % parts, dtype)

    def twiddle(at: Indices) -> Scalar:
        return number(sign * at[0] * at[1], INT64)

    coefficients = map_over((matrices, radix * given, kept * parts), dtype, coefficient)
    twiddles = _roots((done, radix), twiddle, done * radix, dtype) if matrices < done else None

    def element(outer: Indices, pixel: Indices, k: Index) -> Scalar:
        row, bin, (term, part) = outer[:-1], outer[-1], unflatten(k, [radix, given])
        place = (term * count + pixel[0]) * done + bin
        if twiddles is None:
            return signals.read(row, place, part)
        return _times(signals, row, place, twiddles, (bin, term), part)

    sums = contract(
        (*signals.rows, done, count, kept * parts),
        dtype,
        lambda _: [Window()],
        radix * given,
        element,
        lambda outer, _, k, n: Load(coefficients, (outer[-1] % matrices, k, n)),
    )

    def merged(row: Indices, place: Index, part: Index) -> Scalar:
        which, high, low = unflatten(place, [count, kept, done])
        return Load(sums, (*row, low, which, high * parts + part))

    return Signals(signals.rows, count * done * kept, parts, dtype, merged)


def _as_convolution(signals: Signals, sign: int, bins: int, parts: int) -> Signals:
    """Transform by `2 * j * k == j**2 + k**2 - (k - j)**2`, whose last term is a convolution."""
    length, dtype = signals.length, signals.dtype
    size = min(_smooth_lengths(length + bins - 1), key=lambda x: x * _best_radices(x)[0])

    def square(at: Indices) -> Scalar:
        return number(at[0], INT64) * number(at[0], INT64) * sign

    chirp = _roots((length,), square, 2 * length, dtype)

    def padded(row: Indices, place: Index, part: Index) -> Scalar:
        return guard([length - 1 - place], _times(signals, row, place, chirp, (place,), part), 0)

    def conjugate(_: Indices, place: Index, part: Index) -> Scalar:
        before = guard([length - 1 - size + place], Load(chirp, (part, size - place)), 0)
        value = guard([bins - 1 - place], Load(chirp, (part, place)), before)
        return value * number(1 - 2 * part, dtype)

    kernel = transform(Signals((), size, 2, dtype, conjugate), -1, size)
    response = map_over((2, size), dtype, lambda at: kernel.read((), at[1], at[0]) / size)
    spectra = transform(Signals(signals.rows, size, 2, dtype, padded), -1, size)
    sums = transform(_multiplied(spectra, response), 1, bins)
    return replace(_multiplied(sums, chirp), parts=parts)


def _smooth_lengths(least: int) -> Iterator[int]:
    """Yield lengths from `least` up to twice that, whose only factors are 2, 3 and 5."""
    for odd in (3**x * 5**y for x in range(4) for y in range(3)):
        yield odd << ((least - 1) // odd).bit_length()


def _multiplied(signals: Signals, factors: Tensor) -> Signals:
    def product(row: Indices, place: Index, part: Index) -> Scalar:
        return _times(signals, row, place, factors, (place,), part)

    return replace(signals, parts=2, read=product)


def _times(
    signals: Signals, row: Indices, place: Index, factors: Tensor, at: Indices, part: Index
) -> Scalar:
    """Return one part of an element times a factor. The first axis of `factors` is their parts."""
    if signals.parts == 1:
        return signals.read(row, place, 0) * Load(factors, (part, *at))
    other = signals.read(row, place, 1 - part) * number(2 * part - 1, signals.dtype)
    return signals.read(row, place, part) * Load(factors, (0, *at)) + other * Load(
        factors, (1, *at)
    )


def _roots(shape: Shape, power: Callable[[Indices], Scalar], order: int, dtype: DType) -> Tensor:
    """Return a table of `exp(2j * pi * power / order)`, with a new first axis for the parts."""
    return map_over((2, *shape), dtype, lambda at: _rotation(power(at[1:]), order, 0, at[0], dtype))


def _rotation(power: Scalar, order: int, source: Index, target: Index, dtype: DType) -> Scalar:
    """Return what one part of a number adds to one of its product with a root of unity.

    The angle is reduced in integers, so that a value is exact where it is 0 or 1, and those that
    should cancel are equal.
    """
    # A turn is `4 * order`, and the sine of a quarter more is the cosine.
    angle = call("remainder", power, order) * 4 + number((9 + source - target) * order, INT64)
    half = call("remainder", angle, 2 * order)
    acute = cast(call("minimum", half, 2 * order - half), FLOAT64)
    size = call("sin", acute * (math.pi / (2 * order)))
    return cast(select(call("remainder", angle, 4 * order) > 2 * order, -size, size), dtype)
