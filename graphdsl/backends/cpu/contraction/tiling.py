"""Lists the candidate tiles for a contraction on the CPU. `ranking.py` chooses among them."""

import functools
import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass, replace

from graphdsl.backends.cpu.contraction.multipliers import Multiplier
from graphdsl.compiler.contraction.winograd import PIECE, block_sizes, pieces
from graphdsl.ir.index import Index, Symbol, ceil_divide, high, low
from graphdsl.ir.primitives import FLOAT32_TYPES, Form, Tile
from graphdsl.ir.reducers import PRODUCTS_IN_RUN
from graphdsl.ir.shapes import estimate, extents
from graphdsl.ir.size_limits import is_large

FILTER_BLOCK_BYTES = 640 * 1024
SEGMENT_STEPS, CHUNK_BYTES = 64, 24 * 1024
"""For zero skipping: the bits in a mask, and how much of the filter the level-1 cache holds."""
_FEWEST_SKIPPED_DEPTH, _LONGEST_SKIPPED_SUM = 8, 32768
"""Zero skipping adds up its chunks' sums without compensation, so it has a limit."""
_CACHED_BYTES = {16: 192 * 1024, 32: 384 * 1024}
"""The most input that a tile may stage, leaving room in the level-2 cache for the filter.

The key is the number of vector registers, since cores that have more also have larger caches.
"""
_PIXELS, _WIDEST = 192, 48
_MOST_POINTERS = 8
"""Each span of a strip has its own pointer, and x86-64 has few to spare."""
_ENOUGH_ITEMS = 24
"""This many work items keep eight threads busy, so no smaller tile is offered."""
STREAMED_ROWS = 3
"""A matrix product of up to this many rows streams its filter: see `streaming.py`."""


@dataclass(frozen=True, kw_only=True)
class CpuTile(Tile):
    strip: int
    """The number of pixels, or of Winograd patches, whose sums are in registers at once."""
    span: int = 1
    """The number of neighbouring pixels of a strip that share one input pointer."""
    streams: bool = False
    """Whether the kernel has the path for a few rows, in `streaming.py`."""

    @property
    def wraps(self) -> bool:
        """Whether a direct tile's strips may pass from the end of one row to the next."""
        return self.span > 1 or (self.rows > 1 and self.columns % self.strip != 0)

    @property
    def is_along_depth(self) -> bool:
        """Whether vectors run along K. For bytes, a run is what each lane multiplies at once."""
        return self.run > 1 and not self.types.are_bytes

    @property
    def sums_per_pixel(self) -> int:
        """How many lanes hold the sums of a pixel's block of channels."""
        return self.channels * (self.run if self.is_along_depth else 1)

    @property
    def packing(self) -> str:
        """All that the layout of the packed filter depends on."""
        return f"{self.channels} {self.depth} {self.run} {self.split_k}"

    def __str__(self) -> str:
        streaming = f", streamed for up to {STREAMED_ROWS} pixels" * self.streams
        return f"{super().__str__()}, in strips of {self.strip}{streaming}"


class Problem:
    """A form of a contraction, with each symbolic size at its likely value."""

    def __init__(self, form: Form, is_matrix_product: bool = False) -> None:
        self.form = form
        self.height, self.width, self.channels = map(estimate, extents(form.axes[-3:]))
        self.outer, self.taps = estimate(*extents(form.outer)), estimate(*extents(form.taps))
        self.depth = estimate(form.depth)
        height, width = extents(form.pixels)
        # A picture is seldom as small as its symbols allow, and the path takes time to compile.
        fewest = low(width) if is_matrix_product else self.width
        is_few = form.is_pointwise and height == 1 and fewest <= STREAMED_ROWS
        self.streams = is_few and is_large(form.depth, form.n.extent)
        if self.streams and self.width <= STREAMED_ROWS:
            # Any tile streams as well as another, so it is chosen for the times that rows are many.
            self.width = max(int(min(high(width), Symbol.likely)), 1)

    def blocks(self, tile: Tile) -> int:
        return -(-self.channels // tile.channels)

    def tiles(self, tile: Tile) -> int:
        """Return the number of tiles in one picture."""
        return -(-self.height // tile.rows) * -(-self.width // tile.columns)

    def items(self, tile: Tile) -> int:
        """Return the number of work items that threads can share."""
        return self.outer * self.tiles(tile) * self.blocks(tile) * tile.split_k

    def staged(self, rows: int, columns: int) -> int:
        """Return the number of input pixels that `rows` x `columns` results read."""
        down, across = self.form.windows
        return estimate(down.span(rows), across.span(columns))


def offer_tiles(problem: Problem, multiplier: Multiplier, is_sparse: bool) -> Iterator[CpuTile]:
    """Yield the tiles to rank. Winograd's method and zero skipping are for float32 alone."""
    machine, is_single = multiplier.machine, multiplier.types == FLOAT32_TYPES
    room = _CACHED_BYTES[machine.registers]
    for registers in _register_tiles(problem, multiplier):
        direct = _direct_tiles(problem, registers, multiplier, room)
        winograd = _winograd_tiles(problem, registers, room // max(problem.depth, machine.lanes))
        for tile in (*direct, *(winograd if is_single else ())):
            streams = problem.streams and not tile.is_along_depth
            yield replace(tile, streams=True) if streams else tile
            if is_sparse and is_single and _can_skip(problem, tile):
                # If the rows are always few, skipping their zeros saves reading much of the filter.
                streams &= problem.width > STREAMED_ROWS
                yield replace(tile, skips_zeros=True, streams=streams)


def _can_skip(problem: Problem, tile: CpuTile) -> bool:
    """Whether a tile has a version that skips zeros.

    Masks need a known number of channels, one in each step. A strip must be short, as many pixels
    have few zeros in common. So must the sum, which is not compensated.
    """
    is_plain = tile.run == tile.span == 1 and tile.strip <= _MOST_POINTERS
    if not isinstance(tile.depth, int) or not is_plain:
        return False
    if tile.winograd:
        is_short = _FEWEST_SKIPPED_DEPTH <= tile.depth <= 2 * PRODUCTS_IN_RUN
        return is_short and pieces(problem.form) == (1, 1)
    return _FEWEST_SKIPPED_DEPTH <= tile.depth <= _LONGEST_SKIPPED_SUM // problem.taps


@dataclass(frozen=True)
class _Registers:
    """A register blocking: a block of channels, and how many pixels' sums then fit."""

    channels: int
    depth: Index
    run: int
    most_pixels: int


def _register_tiles(problem: Problem, multiplier: Multiplier) -> Iterator[_Registers]:
    machine, lanes, run = multiplier.machine, multiplier.lanes, multiplier.run
    depth = problem.form.depth
    # One register holds an input. Given 32, LLVM loads several ahead, and would spill to do so.
    free = machine.registers - (1 if machine.registers == 16 else 3 if machine.is_x86 else 6)
    free -= multiplier.spare_registers
    needed = -(-problem.channels // lanes)
    for vectors in range(1, min(needed, 4) + 1):
        # Beside the sums, a step holds either the filter's vectors or the pixels' inputs.
        pixels = max(free // vectors - 1, free // (vectors + 1) if vectors >= 4 else 0)
        pixels -= 2 * (vectors == 1)  # LLVM then sums into the inputs' registers, and needs spares.
        if vectors == needed or vectors >= 2:
            yield _Registers(lanes * vectors, ceil_divide(depth, run) * run, run, pixels)
    if run == 1 and (few := problem.channels) <= min(lanes // 2, 4) and problem.depth > lanes // 2:
        # Too few output channels to fill a vector: run the vectors along K instead.
        yield _Registers(few, ceil_divide(depth, lanes) * lanes, lanes, free // few - 1)


def _direct_tiles(
    problem: Problem, registers: _Registers, multiplier: Multiplier, room: int
) -> Iterator[CpuTile]:
    itemsize = multiplier.input.itemsize
    block_bytes = itemsize * problem.taps * problem.depth * registers.channels
    is_static = isinstance(problem.form.depth, int) and registers.run == multiplier.run
    split_k = -(-block_bytes // FILTER_BLOCK_BYTES) if is_static else 1
    split_k = min(split_k, max(problem.depth // 64, 1))
    depth = -(-problem.depth // (split_k * 16)) * 16 if split_k > 1 else registers.depth
    most = min(registers.most_pixels, problem.height * problem.width)
    is_wide = most >= 12 and problem.width >= 16 and not problem.form.is_pointwise
    for span, fewer in itertools.product([1, 2] if is_wide else [1], range(3)):
        if (strip := (min(most // span, _MOST_POINTERS) - fewer) * span) < 1:
            continue
        grids = _pixel_grids(problem, strip, span)
        cached = [x for x in grids if itemsize * problem.staged(*x) * estimate(depth) <= room]
        for rows, columns in cached or grids[-1:]:
            if problem.staged(rows, columns) > 2 * rows * columns * problem.taps:
                return  # The windows are so sparse that folding them is better.
            block = registers.channels, depth, registers.run
            tile = CpuTile(rows, columns, *block, split_k=split_k, strip=strip, span=span)
            yield replace(tile, types=multiplier.types)
            if problem.items(tile) >= _ENOUGH_ITEMS:
                break


def _pixel_grids(problem: Problem, strip: int, span: int) -> list[tuple[int, int]]:
    """Return the rows and columns that a direct tile might have, largest first."""
    height, width, grids = problem.height, problem.width, []
    for pixels in (_PIXELS >> halvings for halvings in range(5)):
        columns = _even_share(width, pixels if height == 1 else min(pixels, _WIDEST))
        unit = strip if columns < width and (height == 1 or span == 1) else span
        grids.append((_even_share(height, pixels // columns), -(-columns // unit) * unit))
    return [*dict.fromkeys(grids)]


def _winograd_tiles(problem: Problem, registers: _Registers, room: int) -> Iterator[CpuTile]:
    """Yield Winograd tiles. `room` is the bytes of cache available to each input channel."""
    if not isinstance(problem.form.depth, int):
        return
    more_down, more_across = (count - 1 for count in pieces(problem.form))
    for size, fewer in itertools.product(block_sizes(problem.form), range(3)):
        height, width = -(-problem.height // size), -(-problem.width // size)
        if (strip := min(min(registers.most_pixels, 16) - fewer, height * width)) < 1:
            continue
        patches = room // (4 * (size + PIECE - 1) ** 2)
        for down, across in _patch_grids(height, width, strip, patches, more_down, more_across):
            block = registers.channels, registers.depth, registers.run
            yield (tile := CpuTile(down * size, across * size, *block, winograd=size, strip=strip))
            if problem.items(tile) >= _ENOUGH_ITEMS:
                break


@functools.lru_cache(maxsize=1024)
def _patch_grids(
    height: int, width: int, strip: int, room: int, more_down: int, more_across: int
) -> list[tuple[int, int]]:
    """Return the rows and columns of patches that a Winograd tile might have.

    `room` is how many patches' inputs fit in cache. The first grid is the best for one thread, and
    the others cut the picture into even bands for more.
    """
    if more_down or more_across:
        across = min(width, strip * -(-12 // strip))
        return [(_even_share(height, max(room // (across + more_across) - more_down, 4)), across)]
    most = min(max(room, 2 * strip, 16), 48)

    def waste(grid: tuple[int, int]) -> float:
        """Count the strips' slots, plus a charge for each tile's filter pass and halo."""
        down, across = grid
        tiles = -(-height // down) * -(-width // across)
        return tiles * (-(-down * across // strip) * strip + 1 + (down + 2 * across) / 16)

    downs = range(1, min(height, most) + 1)
    best = min(((y, x) for y in downs for x in range(1, min(width, most // y) + 1)), key=waste)
    bands = ((-(-height // count), width) for count in (2, 4, 8, 16))
    return [*dict.fromkeys([best, *(x for x in bands if strip <= math.prod(x) <= most)])]


def _even_share(size: int, most: int) -> int:
    """Return the length of the fewest equal pieces, of at most `most`, that cover `size`."""
    pieces = -(-size // most)
    return -(-size // pieces)
