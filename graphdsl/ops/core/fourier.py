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
from graphdsl.ir.tensor import FLOAT64, INT64, DType, Tensor
from graphdsl.ops.core.lowering import Indices, contract, map_over

_LARGEST_RADIX = 128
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
    matrix = map_over(
        (given, radix, parts, kept),
        dtype,
        lambda at: _rotation(number(sign * at[1] * at[3], INT64), radix, at[0], at[2], dtype),
    )
    twiddles = (
        _roots((radix, done), lambda at: number(sign * at[0] * at[1], INT64), done * radix, dtype)
        if done > 1
        else None
    )

    def element(outer: Indices, pixel: Indices, k: Index) -> Scalar:
        part, term = k // radix, k % radix
        place = (term * count + outer[-1]) * done + pixel[0]
        if twiddles is None:
            return signals.read(outer[:-1], place, part)
        return _times(signals, outer[:-1], place, twiddles, (term, pixel[0]), part)

    sums = contract(
        (*signals.rows, count, done, parts * kept),
        dtype,
        lambda _: [Window()],
        given * radix,
        element,
        lambda _, __, k, n: Load(matrix, (k // radix, k % radix, n // kept, n % kept)),
    )

    def merged(row: Indices, place: Index, part: Index) -> Scalar:
        which, bin = place // (done * kept), place % (done * kept)
        return Load(sums, (*row, which, bin % done, part * kept + bin // done))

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
        return value * number(1 - 2 * part, dtype) / size

    kernel = transform(Signals((), size, 2, dtype, conjugate), -1, size)
    response = map_over((2, size), dtype, lambda at: kernel.read((), at[1], at[0]))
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
    value = signals.read(row, place, 0) * Load(factors, (part, *at))
    if signals.parts == 1:
        return value
    other = Load(factors, (1 - part, *at)) * number(2 * part - 1, signals.dtype)
    return value + signals.read(row, place, 1) * other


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
