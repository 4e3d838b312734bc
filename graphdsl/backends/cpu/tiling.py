"""How the CPU divides a contraction: the tiles on offer, ranked by a model of one core."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from graphdsl.backends.cache import digest_of_sources
from graphdsl.backends.cpu.machine import Machine
from graphdsl.compiler.target import Option
from graphdsl.compiler.winograd import PIECE, block_sizes, pieces
from graphdsl.ir.forking import cached_property
from graphdsl.ir.index import Index, ceil_divide
from graphdsl.ir.primitives import Contract, Tile
from graphdsl.ir.shapes import estimate, extents

_PIXELS, _WIDEST = 192, 48
_CACHED_BYTES = {16: 192 * 1024, 32: 384 * 1024}
"""A tile's input of this size leaves room for a block of the filter in a level-2 cache.

It goes by the number of registers, since the cores that have more also have larger caches.
"""
_FILTER_BLOCK_BYTES = 640 * 1024
_MOST_POINTERS = 8
"""Each span of a strip has its own pointer, and x86-64 has few to spare."""

# A core starts two multiply-adds and two loads in a cycle, and each sum takes four.
_PORTS, _LATENCY = 2, 4
_COLD_BYTES_PER_CYCLE, _WARM_BYTES_PER_CYCLE = 6, 24
_VECTOR_CYCLES = 3
"""To stage or to finish a vector."""


@dataclass(frozen=True, kw_only=True)
class CpuTile(Tile):
    strip: int
    """The pixels, or Winograd's patches, whose sums are in registers at once."""
    span: int = 1
    """So many pixels of a strip are neighbours in one row, and share a pointer."""

    def __str__(self) -> str:
        return f"{super().__str__()}, in strips of {self.strip}"


@dataclass(frozen=True)
class CpuTarget:
    machine: Machine
    stores_half = False

    @cached_property
    def identity(self) -> str:
        return f"{self.machine} {digest_of_sources('graphdsl.backends.cpu')}"

    def rank(self, original: Contract, forms: Sequence[Contract]) -> list[Option]:
        scored = []
        for number, form in enumerate(forms):
            planner = _Planner(self.machine, original, form)
            for registers in planner.register_tiles():
                tiles = (*planner.direct(registers), *planner.winograd(registers))
                scored += [(cycles, Option(number, tile)) for cycles, tile in tiles]
        return [option for _, option in sorted(scored, key=lambda x: x[0])]


@dataclass(frozen=True)
class _Registers:
    """A block of channels as vectors of sums, and how many pixels' sums then fit."""

    channels: int
    depth: Index
    run: int
    vectors: int
    most_pixels: int


class _Planner:
    """Offers tiles for one form, each with its cycles at the likely sizes."""

    def __init__(self, machine: Machine, original: Contract, form: Contract) -> None:
        self._machine, self._form, self._lanes = machine, form, machine.lanes
        self._height, self._width, self._channels = map(estimate, extents(form.axes[-3:]))
        self._outer, self._depth = estimate(*extents(form.outer)), estimate(form.depth)
        self._room = _CACHED_BYTES[machine.registers]
        self._taps = estimate(*extents(form.taps))
        # Taps that were folded into K are gathered one by one, unless they hold whole vectors.
        is_folded = form.is_pointwise and not original.is_pointwise
        self._gathers = is_folded and estimate(original.depth) % self._lanes != 0

    def register_tiles(self) -> Iterator[_Registers]:
        lanes, registers, depth = self._lanes, self._machine.registers, self._form.depth
        # One holds an input. For Arm, LLVM loads several ahead, and would spill to do so.
        free = registers - (1 if self._machine.is_x86 else 6)
        needed = -(-self._channels // lanes)
        for vectors in range(1, min(needed, 4) + 1):
            if vectors == needed or vectors >= 2:
                yield _Registers(lanes * vectors, depth, 1, vectors, free // vectors - 1)
        if (few := self._channels) <= min(lanes // 2, 4) and self._depth > lanes // 2:
            # Too few output channels to fill a vector: run the vectors along K instead.
            padded = ceil_divide(depth, lanes) * lanes
            yield _Registers(few, padded, lanes, few, free // few - 1)

    def direct(self, registers: _Registers) -> Iterator[tuple[float, CpuTile]]:
        height, width, (down, across) = self._height, self._width, self._form.windows
        block_bytes = 4 * self._taps * self._depth * registers.channels
        is_static = isinstance(self._form.depth, int) and registers.run == 1
        splits = -(-block_bytes // _FILTER_BLOCK_BYTES) if is_static else 1
        splits = min(splits, max(self._depth // 64, 1))
        depth = -(-self._depth // (splits * 16)) * 16 if splits > 1 else registers.depth
        most = min(registers.most_pixels, height * width)
        spans = [1, 2] if most >= 12 and width >= 16 and not self._form.is_pointwise else [1]
        for span, fewer in itertools.product(spans, range(3)):
            if (strip := (min(most // span, _MOST_POINTERS) - fewer) * span) < 1:
                continue
            for pixels in (_PIXELS >> halvings for halvings in range(5)):
                columns = _even_share(width, pixels if height == 1 else min(pixels, _WIDEST))
                rows = _even_share(height, pixels // columns)
                unit = strip if height == 1 and columns < width else span
                columns = -(-columns // unit) * unit
                staged = estimate(down.span(rows), across.span(columns))
                if 4 * staged * estimate(depth) <= self._room:
                    break
            if staged > 2 * rows * columns * self._taps:
                return  # The windows are so sparse that folding them is better.
            tile = CpuTile(
                rows,
                columns,
                registers.channels,
                depth,
                registers.run,
                splits=splits,
                strip=strip,
                span=span,
            )
            strips = self._strips(tile)
            multiplying = strips * self._strip_cycles(registers, strip, self._taps)
            staging = self._tiles(tile) * staged * self._staging_cycles()
            yield self._total(tile, multiplying, staging, self._taps), tile

    def winograd(self, registers: _Registers) -> Iterator[tuple[float, CpuTile]]:
        if not isinstance(self._form.depth, int):
            return
        more_down, more_across = (count - 1 for count in pieces(self._form))
        taps = (more_down + 1) * (more_across + 1)
        input_vectors = -(-self._depth // self._lanes)
        for size, fewer in itertools.product(block_sizes(self._form), range(3)):
            points = (size + PIECE - 1) ** 2
            height, width = -(-self._height // size), -(-self._width // size)
            strip = min(min(registers.most_pixels, 16) - fewer, height * width)
            if strip < 1:
                continue
            room = self._room // (4 * points * max(self._depth, self._lanes))
            down, across = _patch_grid(height, width, strip, room, more_down, more_across)
            tile = CpuTile(
                down * size,
                across * size,
                registers.channels,
                registers.depth,
                registers.run,
                winograd=size,
                strip=strip,
            )

            multiplying = points * self._strips(tile) * self._strip_cycles(registers, strip, taps)
            each = points * _VECTOR_CYCLES
            outputs = self._blocks(tile) * registers.vectors * (1 + (registers.run > 1))
            inputs = self._tiles(tile) * (down + more_down) * (across + more_across)
            staged = (
                self._tiles(tile)
                * ((down + more_down) * size + 2)
                * ((across + more_across) * size + 2)
            )
            transforming = each * (inputs * input_vectors + height * width * outputs)
            yield (
                self._total(
                    tile, multiplying, transforming + staged * self._staging_cycles(), points * taps
                ),
                tile,
            )

    def _strip_cycles(self, registers: _Registers, strip: int, taps: int) -> float:
        """For all the channels: the last block computes only the vectors that it needs."""
        steps = taps * estimate(registers.depth) / registers.run

        def block(vectors: int) -> float:
            products, loads = strip * vectors, strip + vectors
            step = max(products / _PORTS, loads / _PORTS * 1.2, _LATENCY * 1.2) + 0.1 * loads
            return steps * step + products + 20 if vectors else 0

        full, rest = divmod(-(-self._channels * registers.run // self._lanes), registers.vectors)
        return full * block(registers.vectors) + block(rest)

    def _staging_cycles(self) -> float:
        """For one pixel."""
        return 2 * self._depth if self._gathers else _VECTOR_CYCLES * -(-self._depth // self._lanes)

    def _total(self, tile: CpuTile, multiplying: float, preparing: float, taps: int) -> float:
        """The filter comes from far off once, and again from nearer for each further tile."""
        filter = 4 * taps * self._depth * self._blocks(tile) * tile.channels
        passes = self._outer * self._tiles(tile)
        rereading = (passes - 1) * filter / _WARM_BYTES_PER_CYCLE * (filter > _FILTER_BLOCK_BYTES)
        fetching, multiplying = (
            filter / _COLD_BYTES_PER_CYCLE + rereading,
            self._outer * multiplying,
        )
        # Each block of channels visits each pixel, and a cut K stores its sums to add them later.
        visits = (
            self._blocks(tile) * 3
            + (tile.splits - 1) * self._channels / self._lanes * _VECTOR_CYCLES
        )
        finishing = self._height * self._width * visits
        overlapped = max(multiplying, fetching) + min(multiplying, fetching) / 4
        return overlapped + self._outer * (preparing + finishing)

    def _blocks(self, tile: CpuTile) -> int:
        return -(-self._channels // tile.channels)

    def _tiles(self, tile: CpuTile) -> int:
        return -(-self._height // tile.rows) * -(-self._width // tile.columns)

    def _strips(self, tile: CpuTile) -> int:
        """In one picture. A tile at its edge has fewer."""
        size, is_by_rows = tile.winograd or 1, tile.winograd and pieces(self._form) != (1, 1)
        rows, columns = (
            ((step // size, length // step), (-(-(length % step) // size), 1))
            for length, step in ((self._height, tile.rows), (self._width, tile.columns))
        )
        return sum(
            a * b * (y * -(-x // tile.strip) if is_by_rows else -(-y * x // tile.strip))
            for (y, a), (x, b) in itertools.product(rows, columns)
        )


@functools.lru_cache(maxsize=1024)
def _patch_grid(
    height: int, width: int, strip: int, room: int, more_down: int, more_across: int
) -> tuple[int, int]:
    """The rows and columns of patches in a tile, if the inputs of about `room` stay in cache."""
    if more_down or more_across:
        across = min(width, strip * -(-12 // strip))
        return _even_share(height, max(room // (across + more_across) - more_down, 4)), across
    most = min(max(room, 2 * strip, 16), 48)

    def waste(grid: tuple[int, int]) -> float:
        """Spare patches in strips, a pass over the filter for each tile, and its rim."""
        down, across = grid
        tiles = -(-height // down) * -(-width // across)
        return tiles * (-(-down * across // strip) * strip + 1 + (down + 2 * across) / 16)

    downs = range(1, min(height, most) + 1)
    return min(((y, x) for y in downs for x in range(1, min(width, most // y) + 1)), key=waste)


def _even_share(size: int, most: int) -> int:
    """The length of the fewest equal pieces, of at most `most`, that cover `size`."""
    pieces = -(-size // most)
    return -(-size // pieces)
