"""Ranks the tiles of a contraction for a GPU, by a cost model of one multiprocessor."""

import functools
import math
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass

from graphdsl.backends.cuda.codegen import geometry
from graphdsl.backends.cuda.codegen.attention_tiling import choose_tile
from graphdsl.backends.cuda.codegen.fusion_model import CudaFusionModel
from graphdsl.backends.cuda.codegen.geometry import PACKET_BYTES, THREADS, CudaTile, Staging
from graphdsl.backends.cuda.codegen.parts import part_axes, part_counts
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
from graphdsl.cache import digest_of_sources
from graphdsl.compiler.contraction.quantized_filters import quantization_of
from graphdsl.compiler.costs import products
from graphdsl.compiler.target import Option
from graphdsl.ir.primitives import Attention, AttentionTile, Contract, Form, Precision
from graphdsl.ir.scalar import loads
from graphdsl.ir.shapes import estimate, extents
from graphdsl.ir.tensor import FLOAT16, FLOAT32, DType, Tensor

_SHARE_OF_PEAK = 0.65
_FINISHING_CYCLES = LAUNCH_CYCLES + 6 * LOAD_CYCLES
"""The cost of the kernel that adds the parts of a split K, less its traffic."""
_REGISTERS = 65536
_STARTING_INSTRUCTIONS, _LOAD_INSTRUCTIONS, _EPILOGUE_INSTRUCTIONS = 150, 24, 6
_WIDENING_INSTRUCTIONS = 5
"""The instructions that turn one code of a quantised filter into an operand."""

_REREADING = 1.1
"""The penalty on a form with its taps folded into K, which reads an input once for each tap."""


@dataclass(frozen=True)
class CudaTarget:
    card: Card
    precision: Precision
    interleaves_states = True
    sorts_scatters = True

    @property
    def stores_half(self) -> bool:
        return self.precision == "float16"

    @property
    def fusion_model(self) -> CudaFusionModel:
        return CudaFusionModel(self.card, self)

    @functools.cached_property
    def identity(self) -> str:
        sources = digest_of_sources("graphdsl.backends.cuda")
        return f"{self.card} {self.precision} {sources}"

    def attention_tile(self, attention: Attention) -> AttentionTile | None:
        operands = loads(attention.query, attention.key, attention.value)
        return choose_tile(attention, self.card, self._operands(x.tensor for x in operands))

    def byte_types(self, input: DType, filter: DType) -> tuple[DType, DType] | None:
        return input, filter  # The tensor cores take every pairing.

    def rank(self, original: Contract, forms: Sequence[Form]) -> list[Option]:
        operands = self._operands(original.inputs) if original.types.sums == FLOAT32 else "float32"
        counts = sorted(part_counts(original), reverse=True)  # A tie goes to the most sharing.
        options = [
            Option(number, tile, cycles)
            for number, form in enumerate(forms)
            for parts in (*(x for x in counts if _keeps_parts(original, form, x)), 1)
            for cycles, tile in self._tiles(original, form, operands, parts)
        ]
        return sorted(options, key=lambda option: option.cycles)

    def keeps_apart(self, siblings: Sequence[Contract], merged: Contract) -> str:
        widens = quantization_of(merged) is None and any(map(quantization_of, siblings))
        return "their weights are not quantised alike" * widens

    def _operands(self, inputs: Iterable[Tensor]) -> Precision:
        if self.stores_half or all(tensor.dtype == FLOAT16 for tensor in inputs):
            return "float16"
        return self.precision if self.card.architecture >= 80 else "float32"

    def _tiles(
        self, original: Contract, form: Form, operands: Precision, parts: int = 1
    ) -> Iterator[tuple[float, CudaTile]]:
        """Yield each tile that fits in shared memory, with and without split-K, and its cycles."""
        problem = _Problem.of(original, form)
        # Before sm_80 a copy is not asynchronous, so further stages would only take room.
        most_stages = 4 if self.card.architecture >= 80 else 2
        tiles = geometry.candidates(form, original.types, operands, most_stages, parts)
        if format := quantization_of(original):
            tiles = filter(None, (geometry.quantized(form, x, format) for x in tiles))
        for tile in tiles:
            # Which way the prologue runs is not known until layouts are, so either must fit.
            ways = (geometry.stage(form, tile, along_pixels=x) for x in (False, True))
            staging = max(ways, key=lambda staging: staging.shared_bytes)
            if staging.shared_bytes <= self.card.shared_bytes:
                yield self._cycles(problem, tile, staging), tile
                split_k = min(
                    self.card.multiprocessors // problem.blocks(tile),
                    problem.depth_blocks(tile) // 8,
                )
                if split_k > 1 and parts == 1 and isinstance(form.depth, int):
                    split = geometry.split(form, tile, split_k)
                    # Each part's sums are stored, and loaded again.
                    stored = tile.types.sums.itemsize * split_k * estimate(*form.shape)
                    moved = 2 * stored / self.card.multiprocessors
                    finishing = _FINISHING_CYCLES + moved / CACHE_BYTES_PER_CYCLE
                    yield self._cycles(problem, split, staging) + finishing, split

    def _cycles(self, problem: "_Problem", tile: CudaTile, staging: Staging) -> float:
        """Return the estimated cycles of a launch with this tile.

        Blocks that share a multiprocessor add up their work, but overlap their waits for memory.
        """
        depth_blocks = -(-problem.depth_blocks(tile) // tile.split_k)
        pixels, packets = tile.rows * tile.columns, depth_blocks * tile.packets
        taps = problem.taps * tile.parts
        multiplied = pixels * tile.channels * taps * packets * tile.packet
        peak = products_per_cycle(self.card, tile.operands, tile.types)
        arithmetic = multiplied / (_SHARE_OF_PEAK * peak)
        reading = (
            taps * packets * _packets_read(problem, tile) * PACKET_BYTES / SHARED_BYTES_PER_CYCLE
        )

        staged = staging.halo_rows * staging.halo_columns * packets
        # Memory moves in sectors, of which a tile's share of a pixel may fill only a part.
        is_split = depth_blocks > 1 and problem.run % (2 * tile.packet) == tile.packet
        weights = taps * packets * tile.channels * tile.packet
        bits = tile.quantization.bits if tile.quantization else 8 * tile.filter_type.itemsize
        fetched = staged + is_split * staged / tile.packets + weights * bits / (8 * PACKET_BYTES)
        stored = pixels * tile.parts * max(tile.channels / tile.packet, 2)
        traffic = (fetched + stored) * PACKET_BYTES / CACHE_BYTES_PER_CYCLE
        reads = 1 if problem.run % tile.packet == 0 else min(problem.depth, tile.packet)
        instructions: float = THREADS * _STARTING_INSTRUCTIONS + staged * reads * _LOAD_INSTRUCTIONS
        instructions += THREADS * tile.sums_per_thread * _EPILOGUE_INSTRUCTIONS
        instructions += weights * _WIDENING_INSTRUCTIONS if tile.quantization else 0
        work = max(arithmetic, reading, traffic) + instructions / INSTRUCTIONS_PER_CYCLE

        steps = depth_blocks * problem.window_columns
        exposed = max(LOAD_CYCLES / (tile.stages - 1) - work / steps, 0)
        waiting = 2 * LOAD_CYCLES + steps * BARRIER_CYCLES + (steps - 1) * exposed
        resident = min(
            self.card.shared_bytes // staging.shared_bytes,
            _REGISTERS // (THREADS * (tile.sum_registers + 64)),
        )
        each = -(-problem.blocks(tile) * tile.split_k // self.card.multiprocessors)
        # Alone, a block's four warps cannot cover one another's stalls.
        stalling = 1 + 0.5 / min(resident, each)
        cycles = LAUNCH_CYCLES + each * work * stalling + -(-each // resident) * waiting
        return cycles * _REREADING if problem.rereads else cycles


@dataclass(frozen=True)
class _Problem:
    """A form of a contraction, with each symbolic size at its likely value."""

    outer: int
    rows: int
    columns: int
    channels: int
    depth: int
    window_rows: int
    window_columns: int
    taps: float
    """The mean number in use, over the outer indices."""
    run: int
    """The number of consecutive elements of K that can be contiguous in the input."""
    can_slide: bool
    rereads: bool

    @classmethod
    def of(cls, original: Contract, form: Form) -> "_Problem":
        down, across = form.windows
        rows, columns, channels = map(estimate, extents(form.axes[-3:]))
        return cls(
            estimate(*extents(form.outer)),
            rows,
            columns,
            channels,
            estimate(form.depth),
            estimate(down.size),
            estimate(across.size),
            taps=estimate(products(form)) / (2 * estimate(form.depth, *form.shape)),
            run=estimate(original.depth),
            can_slide=down.stride == down.dilation,
            rereads=form.is_pointwise and not original.is_pointwise,
        )

    def blocks(self, tile: CudaTile) -> int:
        tiles = -(-self.rows // tile.rows) * -(-self.columns // tile.columns)
        return self.outer // tile.parts * tiles * -(-self.channels // tile.channels)

    def depth_blocks(self, tile: CudaTile) -> int:
        return -(-self.depth // (tile.packets * tile.packet))


def _keeps_parts(original: Contract, form: Form, count: int) -> bool:
    """Whether parts that share the original's input do so in this form too."""
    # Taps that are folded into K make a different input for each number of them.
    is_folded = form.is_pointwise and any(x.used is not None for x in original.windows)
    return not is_folded and part_axes(form, count) is not None


def _packets_read(problem: _Problem, tile: CudaTile) -> float:
    """Return the packets that a block reads from shared memory for one tap and packet of K."""
    pixels = tile.rows * tile.columns
    if not tile.uses_tensor_cores:  # Threads that read one address share the cost.
        return pixels * tile.channels / math.sqrt(max(tile.sums_per_thread / tile.parts, 8))
    warps_across = THREADS // 32 // tile.slices // tile.warps_down
    fragments = pixels // 16 // tile.warps_down
    loaded: float = fragments
    if problem.can_slide and tile.columns == 16:
        loaded = (fragments + problem.window_rows - 1) / problem.window_rows
    if tile.parts > 1:  # They share the input's fragments.
        loaded *= problem.window_rows * problem.window_columns / (problem.taps * tile.parts)
    return 16 * loaded * tile.warps_down * warps_across + tile.channels * tile.warps_down
