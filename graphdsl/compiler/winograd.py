"""Winograd's method: a block of m x m results of a 3x3 filter from (m + 2)^2 products.

    results = A [(G filter G^T) * (B input B^T)] A^T

The matrices evaluate and interpolate polynomials at m + 1 points and at infinity. A larger filter
is cut into 3x3 pieces. With m = 3 those lie a block apart, and so share their transformed inputs.
"""

import functools
from dataclasses import dataclass

import numpy as np

from graphdsl.ir.index import Index
from graphdsl.ir.primitives import Contract, Map, Tile
from graphdsl.ir.scalar import Load, Scalar, constant, guard
from graphdsl.ir.shapes import axes_over, estimate, inside, position
from graphdsl.ir.tensor import FLOAT32, Tensor

Matrix = tuple[tuple[float, ...], ...]

PIECE = 3
_POINTS = {2: (1, -1, 0), 3: (1, -1, 0, 0.5), 4: (0.625, -0.625, 1.5, -1.5, 0)}
"""Those for 4 round better than the usual 1 and 2. Opposites come first, in pairs."""


@dataclass(frozen=True)
class Transforms:
    input: Matrix
    filter: Matrix
    output: Matrix
    pairs: int
    """How many pairs of opposite points there are, which halve the work of a transform."""


@functools.cache
def transforms(size: int) -> Transforms:
    points = _POINTS[size]
    others = [[x for x in points if x != point] for point in points]
    input = [(*np.poly(roots)[::-1], 0) for roots in others] + [np.poly(points)[::-1]]
    filter = [
        [point**power / np.prod([point - x for x in roots]) for power in range(PIECE)]
        for point, roots in zip(points, others, strict=True)
    ] + [[0, 0, 1]]
    output = [[*(x**power for x in points), power == size - 1] for power in range(size)]
    input_rows, filter_rows, output_rows = (
        tuple(tuple(map(float, row)) for row in matrix) for matrix in (input, filter, output)
    )
    return Transforms(input_rows, filter_rows, output_rows, sum(x < 0 for x in points))


def pieces(contract: Contract) -> tuple[int, int]:
    down, across = (-(-estimate(window.size) // PIECE) for window in contract.windows)
    return down, across


def block_sizes(contract: Contract) -> tuple[int, ...]:
    """The values of m that suit a contraction with two windows."""
    if any(x.stride != 1 or x.dilation != 1 or x.used is not None for x in contract.windows):
        return ()
    if any(estimate(window.size) < PIECE for window in contract.windows):
        return ()
    return (4, 3, 2) if pieces(contract) == (1, 1) else (PIECE,)


def transformed_filter(contract: Contract, tile: Tile, first: Load) -> tuple[Map, Load]:
    """From the packed filter: the same with `[points, points, pieces, pieces]` for its taps."""
    packed, matrix = first.tensor, transforms(tile.winograd).filter
    outer, window, inner = packed.shape[:-5], packed.shape[-5:-3], packed.shape[-3:]
    shape = (*outer, len(matrix), len(matrix), *pieces(contract), *inner)
    result = Tensor(f"{contract.output.name}.transformed", shape, FLOAT32)
    *block, down, across, piece_y, piece_x, k_run, n, k = position(axes_over(shape))

    def tap(y: int, x: int) -> Scalar:
        place = PIECE * piece_y + y, PIECE * piece_x + x
        return guard(inside(place, window), Load(packed, (*block, *place, k_run, n, k)), 0)

    def combine(point: Index, values: list[Scalar]) -> Scalar:
        terms = [_choose(point, [row[i] for row in matrix]) * x for i, x in enumerate(values)]
        return sum(terms[1:], terms[0])

    rows = [combine(across, [tap(y, x) for x in range(PIECE)]) for y in range(PIECE)]
    start = Load(result, (*first.indices[:-5], *[0] * 7))
    return Map(contract.operator, (result,), (combine(down, rows),)), start


def _choose(index: Index, values: list[float]) -> Scalar:
    chosen: Scalar = constant(values[-1], FLOAT32)
    for place in reversed(range(len(values) - 1)):
        chosen = guard([place - index], values[place], chosen)
    return chosen
