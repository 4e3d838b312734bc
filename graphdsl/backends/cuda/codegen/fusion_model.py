"""Estimates the cycles of a depthwise convolution on a GPU: as a reduction, tiled, and fused.

It also says which loops are small enough for one persistent kernel.

As in the model of a contraction, the blocks that share a multiprocessor add up their work but
overlap their waits. The counts of instructions are rounded from NVRTC's machine code.
"""

import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from graphdsl.backends.cuda.codegen import geometry
from graphdsl.backends.cuda.codegen.depthwise_geometry import (
    LARGEST_BATCH,
    CudaDepthwiseTile,
    Halo,
    halo_of,
    producer_form,
    shape_within,
    shapes_alone,
    strips,
)
from graphdsl.backends.cuda.codegen.geometry import THREADS, CudaTile
from graphdsl.backends.cuda.codegen.hooks import vector_width
from graphdsl.backends.cuda.codegen.map_reduce import LARGEST_WINDOW, team_size
from graphdsl.backends.cuda.runtime.driver import Card
from graphdsl.backends.cuda.runtime.rates import (
    BARRIER_CYCLES,
    CACHE_BYTES_PER_CYCLE,
    INSTRUCTIONS_PER_CYCLE,
    LAUNCH_CYCLES,
    LOAD_CYCLES,
    SHARED_BYTES_PER_CYCLE,
    products_per_cycle,
)
from graphdsl.compiler.target import Option, Target
from graphdsl.ir.primitives import Contract, ContractTypes, Form, Tile
from graphdsl.ir.shapes import estimate, extents, volume
from graphdsl.ir.tensor import DType

_HALO_PIXELS = (32, 64, 128, 256, 512)
_MOST_RESIDENT, _RESIDENT_WITH_PROLOGUE = 4, 2
"""The blocks that a multiprocessor has registers for."""
_STARTING_INSTRUCTIONS, _ADDRESS_INSTRUCTIONS, _EPILOGUE_INSTRUCTIONS = 60, 12, 4
"""A thread's instructions: once, for each guarded access to memory, and for each result."""
_STEP_CYCLES = 4 * LAUNCH_CYCLES + LOAD_CYCLES
"""About what the launches of one step of a loop take, with their waits for memory."""
_STREAMED_BYTES_PER_CYCLE = 2 * CACHE_BYTES_PER_CYCLE
"""What a multiprocessor reads from the L2 cache, when few others are reading."""


@dataclass(frozen=True)
class CudaFusionModel:
    card: Card
    target: Target

    def reduction_cycles(self, depthwise: Form) -> float:
        width = vector_width(depthwise.n, 16 // self._itemsize)
        taps, items = estimate(*extents(depthwise.taps)), estimate(*depthwise.shape) // width
        team = team_size(items, taps, False, self.card)
        # A block has too few pixels to share rows of its input.
        down, across = depthwise.windows
        traffic = (estimate(down.size) * across.stride + 1) * width * self._itemsize
        others = team * _STARTING_INSTRUCTIONS + width * _EPILOGUE_INSTRUCTIONS
        work = max(self._window_cycles(taps, width, others), traffic / CACHE_BYTES_PER_CYCLE)
        is_unrolled = team == 1 and taps <= LARGEST_WINDOW
        waits = 2 if is_unrolled else 1 + taps / team / 2
        return LAUNCH_CYCLES + waits * LOAD_CYCLES + work * items / self.card.multiprocessors

    def rank_depthwise(self, depthwise: Form, producer: Contract | None) -> list[Option]:
        options = self._fused(depthwise, producer) if producer else self._alone(depthwise)
        return sorted(options, key=lambda option: option.cycles)

    def rank_consumer(self, consumer: Contract, forms: Sequence[Form], taps: int) -> list[Option]:
        options = (
            replace(x, cycles=x.cycles + self._prologue_cycles(forms[x.form], x.tile, taps))
            for x in self.target.rank(consumer, forms)
        )
        return sorted(options, key=lambda option: option.cycles)

    def keeps_launches(self, slices: int, terms: int, dtype: DType) -> str:
        """Each block reads every weight of its slice at each step, and shares none of them."""
        peak = products_per_cycle(self.card, "float32", ContractTypes(dtype, dtype, dtype))
        most = int(_STEP_CYCLES * min(peak, _STREAMED_BYTES_PER_CYCLE / dtype.itemsize))
        each = -(-slices // self.card.multiprocessors) * terms
        reason = f"a multiprocessor would read {each:,} weights at each step"
        return f"{reason}, and launches are quicker above {most:,}" * (each > most)

    @property
    def _itemsize(self) -> int:
        return 2 if self.target.stores_half else 4

    def _window_cycles(self, taps: int, width: int, other_instructions: int = 0) -> float:
        """Return a multiprocessor's cycles for one vector of sums whose taps are not staged.

        Every tap loads its input and its weights again, from the L1 cache at best.
        """
        each_tap = width * (2 if self.target.stores_half else 1) + _ADDRESS_INSTRUCTIONS
        issuing = (taps * each_tap + other_instructions) / INSTRUCTIONS_PER_CYCLE
        return max(issuing, taps * width * (self._itemsize + 4) / SHARED_BYTES_PER_CYCLE)

    def _alone(self, form: Form) -> Iterator[Option]:
        for rows, columns, channels in shapes_alone(form):
            tile, halo = _with_best_strip(form, rows, columns, channels, None)
            if halo.shared_bytes <= self.card.shared_bytes:
                pixels = halo.rows * halo.columns + rows * columns
                traffic = channels * (pixels * self._itemsize + 4 * estimate(*extents(form.taps)))
                staging = halo.rounds * 2 * (_ADDRESS_INSTRUCTIONS + halo.width)
                work = _issuing(_STARTING_INSTRUCTIONS + staging) + _sliding(form, tile, halo)
                work = max(work, traffic / CACHE_BYTES_PER_CYCLE)
                waiting = (1 + -(-halo.rounds // LARGEST_BATCH)) * LOAD_CYCLES + BARRIER_CYCLES
                cycles = self._elapsed(_blocks(form, tile), halo.shared_bytes, work, waiting)
                yield Option(0, tile, LAUNCH_CYCLES + cycles)

    def _fused(self, form: Form, producer: Contract) -> Iterator[Option]:
        """Yield each tile's cycles: the producer's over the halos, and then the windows' sums."""
        depth = volume(extents((*producer.taps, producer.k)))
        shapes = {shape: x for x in _HALO_PIXELS[::-1] if (shape := shape_within(form, x))}
        for (rows, columns), pixels in shapes.items():
            halos = producer_form(form, rows, columns, depth)
            for product, cycles, product_bytes in self._products(producer, halos, pixels):
                tile, halo = _with_best_strip(form, rows, columns, product.channels, product)
                if (shared := product_bytes + halo.shared_bytes) <= self.card.shared_bytes:
                    work = _issuing(halo.rounds * _ADDRESS_INSTRUCTIONS) + _sliding(
                        form, tile, halo
                    )
                    waiting = LOAD_CYCLES + BARRIER_CYCLES
                    cycles += self._elapsed(_blocks(form, tile), shared, work, waiting)
                    yield Option(0, tile, cycles)

    def _products(
        self, producer: Contract, halos: Form, pixels: int
    ) -> Iterator[tuple[CudaTile, float, int]]:
        """Yield the best tile of `pixels` for each block of channels, its cycles and its bytes."""
        seen = set[int]()
        for option in self.target.rank(producer, [halos]):
            tile = option.tile
            assert isinstance(tile, CudaTile)
            is_one_halo = (tile.columns, tile.split_k, tile.parts) == (pixels, 1, 1)
            if is_one_halo and tile.channels not in seen:
                seen.add(tile.channels)
                ways = (geometry.stage(halos, tile, along_pixels=x) for x in (False, True))
                yield tile, option.cycles, max(staging.shared_bytes for staging in ways)

    def _prologue_cycles(self, form: Form, tile: Tile, taps: int) -> float:
        """Return what summing a window adds, which every block of output channels does again.

        Its loads are not pipelined, so a thread waits for each packet that it stages.
        """
        assert isinstance(tile, CudaTile)
        steps = -(-estimate(tile.depth_blocks(form.depth)) // tile.split_k)
        rounds = steps * -(-tile.rows * tile.columns * tile.packets // THREADS)
        work = rounds * THREADS * self._window_cycles(taps, tile.packet)
        shared = geometry.stage(form, tile, along_pixels=False).shared_bytes
        blocks, waiting = _blocks(form, tile) * tile.split_k, rounds * LOAD_CYCLES
        return self._elapsed(blocks, shared, work, waiting, _RESIDENT_WITH_PROLOGUE)

    def _elapsed(
        self,
        blocks: int,
        shared_bytes: int,
        work: float,
        waiting: float,
        most_resident: int = _MOST_RESIDENT,
    ) -> float:
        """Return the cycles of a grid, given one block's cycles of work and of waiting."""
        each = -(-blocks // self.card.multiprocessors)
        resident = min(self.card.shared_bytes // shared_bytes, most_resident, each)
        return each * work * (1 + 0.5 / resident) + -(-each // resident) * waiting


def _blocks(form: Form, tile: Tile) -> int:
    sizes = zip(extents(form.axes[-3:]), (tile.rows, tile.columns, tile.channels), strict=True)
    return estimate(*extents(form.outer)) * math.prod(-(-estimate(x) // step) for x, step in sizes)


def _with_best_strip(
    form: Form, rows: int, columns: int, channels: int, producer: Tile | None
) -> tuple[CudaDepthwiseTile, Halo]:
    tiles = [
        CudaDepthwiseTile(rows, columns, channels, 1, producer=producer, strip=x)
        for x in strips(rows)
    ]
    halo = halo_of(form, tiles[0])
    return min(tiles, key=lambda tile: _sliding(form, tile, halo)), halo


def _sliding(form: Form, tile: CudaDepthwiseTile, halo: Halo) -> float:
    """Return the cycles that a block takes to sum its windows and to run its epilogue."""
    down, (rows, columns) = form.windows[0], map(estimate, extents(form.taps))
    items = tile.rows // tile.strip * tile.columns * halo.vectors
    inputs = tile.strip + rows - 1 if down.stride == down.dilation else tile.strip * rows
    summing = columns * (inputs + rows + rows * tile.strip * halo.width)
    finishing = tile.strip * (_ADDRESS_INSTRUCTIONS + halo.width * _EPILOGUE_INSTRUCTIONS)
    instructions = -(-items // THREADS) * (2 * _ADDRESS_INSTRUCTIONS + summing + finishing)
    # A warp's threads share most of their weights.
    reading = items * columns * (inputs + rows / 2) * 4 * halo.width / SHARED_BYTES_PER_CYCLE
    return max(_issuing(instructions), reading)


def _issuing(instructions: float) -> float:
    """Return the cycles in which each thread of a block executes so many instructions."""
    return THREADS * instructions / INSTRUCTIONS_PER_CYCLE
