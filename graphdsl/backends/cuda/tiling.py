"""How a GPU divides a contraction: of the tiles that fit, the one that a rough model likes best."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from graphdsl.backends.cuda.driver import Card
from graphdsl.ir.primitives import Contract, Tile
from graphdsl.ir.shapes import estimate, extents
from graphdsl.ir.tensor import FLOAT16

THREADS = 128
SHARED_BYTES = 48 * 1024
"""Every card has this much for a block, and most then hold several blocks at once."""

# The model's rates, for one multiprocessor in one cycle. They are orders of magnitude from data
# sheets, not measurements.
_FLOAT_PRODUCTS, _HALF_PRODUCTS, _GLOBAL_BYTES, _SHARED_READ_BYTES = 128, 1024, 32, 128
_BARRIER_CYCLES = 100


@dataclass(frozen=True)
class CudaTarget:
    card: Card
    stores_half: bool

    def choose_tile(self, contract: Contract) -> Tile | None:
        half = self.stores_half or all(tensor.dtype == FLOAT16 for tensor in contract.inputs)
        summed = estimate(*extents(contract.taps), contract.depth)
        if half and not contract.is_pointwise and estimate(contract.depth) < 8 and summed <= 64:
            return None  # Each tap would pad its few channels to a whole fragment of 16.
        fitting = (
            x for x in candidates(contract, half) if shared_bytes(contract, x) <= SHARED_BYTES
        )
        return min(fitting, key=lambda tile: self._cycles(contract, tile), default=None)

    def _cycles(self, contract: Contract, tile: Tile) -> float:
        height, width = extents(contract.pixels)
        sizes = (
            estimate(height),
            estimate(width),
            estimate(contract.n.extent),
            estimate(contract.depth),
        )
        steps = tile.rows, tile.columns, tile.channels, estimate(tile.depth)
        down, across, blocks, depth_blocks = (-(-a // b) for a, b in zip(sizes, steps, strict=True))
        pixels, taps = tile.rows * tile.columns, estimate(*extents(contract.taps))
        depth, itemsize = depth_blocks * estimate(tile.depth), 2 if tile.half else 4

        products = pixels * tile.channels * taps * depth
        arithmetic = products / (_HALF_PRODUCTS if tile.half else _FLOAT_PRODUCTS)
        operands = (pixels + 4 * tile.channels) * taps * depth * itemsize / _SHARED_READ_BYTES
        staging = (estimate(*halo(contract, tile)) + taps * tile.channels) * depth * itemsize
        barriers = depth_blocks * estimate(contract.windows[0].size) + 4
        each = arithmetic + operands + staging / _GLOBAL_BYTES + barriers * _BARRIER_CYCLES
        count = estimate(*extents(contract.outer)) * down * across * blocks
        return each * -(-count // self.card.multiprocessors)


def candidates(contract: Contract, half: bool) -> Iterator[Tile]:
    """Every tile that the multipliers can divide among a block's threads."""
    sizes = (32, 64, 128, 256), (8, 16, 32, 64) if half else (4, 8, 16, 32, 64)
    for pixels, channels, depth in itertools.product(
        *sizes, (16, 32, 64) if half else (4, 8, 16, 32)
    ):
        if 4 * THREADS <= pixels * channels <= 64 * THREADS:
            for columns in [pixels] if contract.pixels[0].extent == 1 else [8, 16, 32]:
                yield Tile(pixels // columns, columns, channels, depth, 8 if half else 1, half)


def halo(contract: Contract, tile: Tile) -> tuple[int, int]:
    """The rows and columns of input under a tile."""
    down, across = contract.windows
    return estimate(down.span(tile.rows)), estimate(across.span(tile.columns))


def input_buffers(contract: Contract, tile: Tile) -> int:
    return 1 if tile.depth_blocks(contract.depth) == 1 else 2


def shared_bytes(contract: Contract, tile: Tile) -> int:
    """What contract.cuh needs: first for its operands, and then for its sums in their place."""
    depth_bytes = estimate(tile.depth) * (2 if tile.half else 4)
    input = input_buffers(contract, tile) * estimate(*halo(contract, tile)) * (depth_bytes + 16)
    filter = 2 * estimate(contract.windows[1].size) * tile.channels * depth_bytes
    return max(input + filter, tile.rows * tile.columns * (tile.channels + 4) * 4)
