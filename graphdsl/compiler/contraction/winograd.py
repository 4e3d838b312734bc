"""The compiler's part of Winograd's method: its matrices, and the preparation of the filter.

F(m, 3) computes a patch of m x m results of a 3x3 filter from (m + 2)^2 products:

    results = A [(G filter G^T) * (B input B^T)] A^T

The matrices evaluate and interpolate polynomials at m + 1 points and at infinity. A larger filter
is cut into 3x3 pieces. With m = 3 those lie a patch apart, and so share their transformed inputs.
"""

import functools
import math
from collections.abc import Callable
from dataclasses import dataclass

import numpy as np

from graphdsl.ir.index import Index, Shape
from graphdsl.ir.primitives import Contract, Form, Map, Reduce, Tile
from graphdsl.ir.reducers import Total
from graphdsl.ir.scalar import Load, Scalar, Value, call, constant, guard, select
from graphdsl.ir.shapes import axes_over, estimate, inside, position
from graphdsl.ir.tensor import FLOAT32, Tensor

Matrix = tuple[tuple[float, ...], ...]

PIECE = 3
_POINTS = {2: (1, -1, 0), 3: (0.75, -0.75, 0, 2), 4: (0.625, -0.625, 1.5, -1.5, 0)}
"""The interpolation points for each m, with opposite pairs first.

Those for 3 and 4 give less rounding error than the usual 1 and 2.
"""
_LEAST_WEIGHT = 1e-15
"""Added to each weight, so that the range test sees a huge input even in an unused channel."""


@dataclass(frozen=True)
class Transforms:
    """The matrices G (`filter`) and A (`output`). B is applied in factors, from `points`."""

    points: tuple[float, ...]
    filter: Matrix
    output: Matrix
    pairs: int
    """How many pairs of opposite points there are, which halve the work of a transform."""


@functools.cache
def transforms(size: int) -> Transforms:
    points = _POINTS[size]
    others = [[x for x in points if x != point] for point in points]
    filter = [
        [point**power / np.prod([point - x for x in roots]) for power in range(PIECE)]
        for point, roots in zip(points, others, strict=True)
    ] + [[0, 0, 1]]
    output = [[*(x**power for x in points), power == size - 1] for power in range(size)]
    filter_rows, output_rows = (
        tuple(tuple(map(float, row)) for row in matrix) for matrix in (filter, output)
    )
    return Transforms(points, filter_rows, output_rows, sum(x < 0 for x in points))


def pieces(form: Form) -> tuple[int, int]:
    """Return how many 3x3 pieces cover the filter, down and across."""
    down, across = (-(-estimate(window.size) // PIECE) for window in form.windows)
    return down, across


def block_sizes(form: Form) -> tuple[int, ...]:
    """Return the values of m for which F(m, 3) can compute a form, if any."""
    if any(x.stride != 1 or x.dilation != 1 or x.used is not None for x in form.windows):
        return ()
    if any(estimate(window.size) < PIECE for window in form.windows):
        return ()
    return (4, 3, 2) if pieces(form) == (1, 1) else (PIECE,)


def transformed_filter(original: Contract, form: Form, tile: Tile, first: Load) -> tuple[Map, Load]:
    """Return the map that applies G to a packed filter, and the result's first element.

    `first` is the packed filter's first element. The result has the same layout, except that the
    two axes of taps become `[points, points, pieces, pieces]`.
    """
    packed, matrix = first.tensor, transforms(tile.winograd).filter
    outer, window, inner = packed.shape[:-5], packed.shape[-5:-3], packed.shape[-3:]
    shape = (*outer, len(matrix), len(matrix), *pieces(form), *inner)
    result = Tensor(f"{original.output.name}.transformed", shape, FLOAT32)
    *block, down, across, piece_y, piece_x, k_run, n, k = position(axes_over(shape))

    def tap(y: int, x: int) -> Scalar:
        place = PIECE * piece_y + y, PIECE * piece_x + x
        return guard(inside(place, window), Load(packed, (*block, *place, k_run, n, k)), 0)

    def combine(point: Index, values: list[Scalar]) -> Scalar:
        terms = [_choose(point, tuple(row[i] for row in matrix)) * x for i, x in enumerate(values)]
        return sum(terms[1:], terms[0])

    rows = [combine(across, [tap(y, x) for x in range(PIECE)]) for y in range(PIECE)]
    start = Load(result, (*first.indices[:-5], *[0] * 7))
    return Map(original.operator, (result,), (combine(down, rows),)), start


def channel_weights(original: Contract, form: Form, first: Load) -> tuple[list[Reduce], Load]:
    """Return reductions that sum |w| for each input channel, and the first of those sums.

    `first` is the packed filter's first element. The CPU's range test scales its inputs by these
    sums. They are all NaN, so that every patch fails the test, if the filter needs direct sums. It
    does if any output channel that is not all zeros

    - holds an infinity or a NaN;
    - holds only multiples of 1/256, such as whole numbers, whose direct sums may be exact; or
    - has a tap far weaker than its others, or is a quarter zeros. Its windows are then in effect
      smaller than the test assumes.
    """
    packed, primitives = first.tensor, list[Reduce]()
    *outer, blocks, _, rows, columns, runs, channels, run = packed.shape

    def totals(
        shape: Shape, over: Shape, terms: Callable[[Shape, Shape], list[Scalar]]
    ) -> list[Tensor]:
        summed = axes_over(over, "r")
        values = tuple(terms(position(axes_over(shape)), position(summed)))
        sums = [Tensor(f"{original.output.name}.weights", shape, FLOAT32) for _ in values]
        reducer = Total(FLOAT32, len(sums))
        primitives.append(Reduce(original.operator, tuple(sums), values, summed, reducer))
        return sums

    def in_tap(at: Shape, over: Shape) -> list[Scalar]:
        *block, y, x, n = at
        weight = Load(packed, (*block, 0, y, x, over[0], n, over[1]))
        return [
            _differs(weight, 0),
            _differs(256 * weight, call("rint", 256 * weight)),
            abs(weight),
        ]

    by_tap = totals((*outer, blocks, rows, columns, channels), (runs, run), in_tap)

    def in_channel(at: Shape, over: Shape) -> list[Scalar]:
        return [Load(x, (*at[:-1], *over, at[-1])) for x in by_tap]

    by_channel = totals((*outer, blocks, channels), (rows, columns), in_channel)

    # A tap is weak below an eighth of the mean tap, or less if it has few enough weights for chance
    # to make it so.
    weakest = min(1 / 8, estimate(form.depth) / 160) / estimate(rows, columns)

    def size(at: Shape, over: Shape) -> list[Scalar]:
        (*group, k), (block, y, x, n) = at, over
        nonzero, fractional, strength = (Load(sums, (*group, block, n)) for sums in by_channel)
        is_sparse = nonzero <= 0.75 * estimate(rows, columns, form.depth)
        is_weak = Load(by_tap[2], (*group, block, y, x, n)) < strength * weakest
        is_unfit = call("or", fractional <= 0, call("or", is_sparse, is_weak))
        is_finite = strength < math.inf
        needs_direct = select(is_finite, call("and", nonzero > 0, is_unfit), True)
        weight = Load(packed, (*group, block, 0, y, x, k // run, n, k % run))
        return [select(needs_direct, math.nan, abs(weight) + _LEAST_WEIGHT)]

    (weights,) = totals((*outer, form.depth), (blocks, rows, columns, channels), size)
    return primitives, Load(weights, (*first.indices[: len(outer)], 0))


def _differs(a: Scalar, b: Value) -> Scalar:
    return select(call("equal", a, b), constant(0, FLOAT32), 1)


@functools.lru_cache(maxsize=256)
def _choose(index: Index, values: tuple[float, ...]) -> Scalar:
    """Return `values[index]` as a chain of guards, since there is no tensor to load it from."""
    chosen: Scalar = constant(values[-1], FLOAT32)
    for place in reversed(range(len(values) - 1)):
        chosen = guard([place - index], values[place], chosen)
    return chosen
