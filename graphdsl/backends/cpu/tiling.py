"""How the CPU divides a contraction: a tile of pixels that stays in cache, and a register tile."""

from collections.abc import Sequence
from dataclasses import dataclass

from graphdsl.backends.cpu.machine import Machine
from graphdsl.compiler.target import Option
from graphdsl.ir.index import Index, ceil_divide
from graphdsl.ir.primitives import Contract, Tile
from graphdsl.ir.shapes import estimate, extents

_PIXELS = 192
_WIDEST = 48
_STAGED_BYTES = 192 * 1024
"""A staged input of this size leaves room for the filter in a level-2 cache."""
_MOST_POINTERS = 8
"""Each pixel of a register tile has its own pointer, and x86-64 has few to spare."""


@dataclass(frozen=True)
class CpuTarget:
    machine: Machine
    stores_half = False

    @property
    def identity(self) -> str:
        return str(self.machine)

    def rank(self, original: Contract, forms: Sequence[Contract]) -> list[Option]:
        tiles = ((number, self._tile(form)) for number, form in enumerate(forms))
        return [Option(number, tile) for number, tile in tiles if tile]

    def _tile(self, contract: Contract) -> Tile | None:
        height, width = map(estimate, extents(contract.pixels))
        channels, depth, run = self._register_tile(contract, height * width)
        down, across = contract.windows
        for pixels in (_PIXELS >> halvings for halvings in range(5)):
            columns = _even_share(width, pixels if height == 1 else min(pixels, _WIDEST))
            rows = _even_share(height, pixels // columns)
            if height == 1 and columns < width:
                strip = strip_length(Tile(1, columns, channels, depth, run), self.machine)
                columns = -(-columns // strip) * strip
            staged = estimate(down.span(rows), across.span(columns))
            if 4 * staged * estimate(depth) <= _STAGED_BYTES:
                break
        is_sparse = staged > 2 * rows * columns * estimate(down.size, across.size)
        return None if is_sparse else Tile(rows, columns, channels, depth, run)

    def _register_tile(self, contract: Contract, pixels: int) -> tuple[int, Index, int]:
        """The tile's `channels`, `depth` and `run`."""
        lanes, wanted = self.machine.lanes, estimate(contract.n.extent)
        if wanted <= min(lanes // 2, 4) and estimate(contract.depth) >= lanes:
            # Too few output channels to fill a vector: run the vectors along K instead.
            return wanted, ceil_divide(contract.depth, lanes) * lanes, lanes
        vectors = 4 if self.machine.registers > 16 or pixels <= 2 else 2
        return lanes * _even_share(-(-wanted // lanes), vectors), contract.depth, 1


def filter_vectors(tile: Tile, machine: Machine) -> int:
    """How many vectors of the filter one step along K loads."""
    return tile.channels * tile.run // machine.lanes


def strip_length(tile: Tile, machine: Machine) -> int:
    """The pixels in a register tile: as many as leave registers for the filter and one input."""
    vectors = filter_vectors(tile, machine)
    return min((machine.registers - 1) // vectors - 1, _MOST_POINTERS, tile.rows * tile.columns)


def _even_share(size: int, most: int) -> int:
    """The length of the fewest equal pieces, of at most `most`, that cover `size`."""
    pieces = -(-size // most)
    return -(-size // pieces)
