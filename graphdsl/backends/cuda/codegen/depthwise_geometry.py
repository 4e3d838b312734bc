"""The tiles that depthwise.cuh can compute, and how each lies in shared memory."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from graphdsl.backends.cuda.codegen.geometry import THREADS
from graphdsl.backends.cuda.codegen.hooks import vector_width
from graphdsl.ir.index import Index, ceil_divide
from graphdsl.ir.primitives import DepthwiseTile, Form, Window
from graphdsl.ir.shapes import estimate, extents

_BANKS = 32
_LONGEST_STRIP = 8
LARGEST_BATCH = 16
"""The most rounds of staging whose loads a thread starts together."""


@dataclass(frozen=True, kw_only=True)
class CudaDepthwiseTile(DepthwiseTile):
    strip: int
    """The number of rows that one thread sums together."""

    def __str__(self) -> str:
        return f"{super().__str__()}; in strips of {self.strip}"


@dataclass(frozen=True)
class Halo:
    """The layout of a tile's input in shared memory, with pitches in vectors of `width` floats."""

    rows: int
    columns: int
    width: int
    vectors: int
    """The number of vectors in a block of channels, each of which has a plane."""
    phase_pitch: int
    row_pitch: int
    plane_pitch: int
    shared_bytes: int
    """The bytes of the filter and the planes."""

    @property
    def rounds(self) -> int:
        """The number of vectors that each thread stages."""
        return -(-self.rows * self.columns * self.vectors // THREADS)


def halo_of(form: Form, tile: DepthwiseTile) -> Halo:
    """Return the layout for a tile, padded so that neighbouring threads use distinct banks."""
    (down, across), width = form.windows, vector_width(form.n, 4)
    rows, columns = estimate(down.span(tile.rows)), estimate(across.span(tile.columns))
    vectors = tile.channels // width
    # The threads that the banks serve together take this many pixels of each plane.
    group = max(_BANKS // width // vectors, 1)
    phase = -(-columns // across.stride)
    plane = rows * across.stride * phase
    plane += (group - plane) % (2 * group)
    size = 4 * tile.channels * (estimate(*extents(form.taps)) + plane)
    return Halo(rows, columns, width, vectors, phase, across.stride * phase, plane, size)


def producer_form(form: Form, rows: int, columns: int, depth: Index) -> Form:
    """Return the matrix product that computes the halo of each tile of `rows` by `columns`.

    The tiles are its last two outer axes, and a halo's pixels are its one row.
    """
    down, across = form.windows
    tiles = map(ceil_divide, extents(form.pixels), (rows, columns))
    shape = (*extents(form.outer), *tiles, 1, down.span(rows) * across.span(columns), form.n.extent)
    return Form(shape, (Window(), Window()), depth)


def shapes_alone(form: Form) -> Iterator[tuple[int, int, int]]:
    """Yield the rows, columns and channels of the tiles for a convolution with no producer."""
    height, width, channels = map(estimate, extents(form.axes[-3:]))
    # Fewer than 16 of a pixel's channels would be half a sector.
    is_thin = channels < 16 and isinstance(form.n.extent, int)
    blocks = [channels] if is_thin else [x for x in (16, 32, 64) if x < 2 * max(channels, 16)]
    rows = dict.fromkeys(balanced(height, x) for x in (4, 8, 16, 32))
    columns = dict.fromkeys(balanced(width, x) for x in (8, 16, 32, 64, 128))
    return itertools.product(rows, columns, blocks)


def shape_within(form: Form, pixels: int) -> tuple[int, int] | None:
    """Return the rows and columns of the tile that covers the picture with the fewest halos.

    A halo may have up to `pixels` pixels. The result is None if not even one window is so small.
    """
    (down, across), (height, width) = form.windows, map(estimate, extents(form.pixels))
    shapes = []
    for rows in dict.fromkeys(balanced(height, x) for x in range(1, 33)):
        spare = pixels // estimate(down.span(rows)) - estimate(across.span(1))
        if spare >= 0:
            columns = balanced(width, spare // across.stride + 1)
            count = -(-height // rows) * -(-width // columns)
            shapes.append((count, estimate(down.span(rows), across.span(columns)), rows, columns))
    return min(shapes)[2:] if shapes else None


def strips(rows: int) -> list[int]:
    return [strip for strip in range(1, _LONGEST_STRIP + 1) if rows % strip == 0]


def balanced(size: int, most: int) -> int:
    """Return the length of the fewest equal pieces, of up to `most`, that cover `size`."""
    return -(-size // -(-size // most))
