"""Ranks the tiles of a contraction by a model of the cycles that they take."""

import itertools
import math
from collections.abc import Sequence
from dataclasses import dataclass, replace

from graphdsl.backends.cpu.attention.tiling import attention_tile
from graphdsl.backends.cpu.codegen.machine import Machine
from graphdsl.backends.cpu.contraction.multipliers import Multiplier, byte_types
from graphdsl.backends.cpu.contraction.tiling import (
    CHUNK_BYTES,
    FILTER_BLOCK_BYTES,
    SEGMENT_STEPS,
    CpuTile,
    Problem,
    offer_tiles,
)
from graphdsl.cache import digest_of_sources
from graphdsl.compiler.contraction.forms import used_by_filter
from graphdsl.compiler.contraction.quantized_filters import quantization_of
from graphdsl.compiler.contraction.winograd import PIECE, pieces
from graphdsl.compiler.target import Option
from graphdsl.ir.forking import cached_property
from graphdsl.ir.primitives import Attention, AttentionTile, Contract, Form, Quantization
from graphdsl.ir.scalar import narrow_type_of
from graphdsl.ir.shapes import estimate, extents
from graphdsl.ir.size_limits import is_large
from graphdsl.ir.tensor import DType

# A core starts two multiply-adds and two loads in a cycle, and a multiply-add takes four cycles.
_PORTS, _LATENCY = 2, 4
_COLD_BYTES_PER_CYCLE, _INTEL_COLD_BYTES_PER_CYCLE, _WARM_BYTES_PER_CYCLE = 6, 4, 24
_VECTOR_CYCLES = 3
"""The cycles to stage one vector of inputs, or to finish one vector of results."""
_WIDENING_CYCLES = 1.5
"""The cycles to widen one vector of a narrow filter into scratch."""
_ZEROS, _SHARED_ZEROS = 0.5, 0.85
"""How many of a rectified input's elements are 0, and how many of those are 0 in the next pixel."""
_THREAD_WEIGHTS = {1: 0.45, 2: 0.4, 4: 0.1, 8: 0.05}
"""How much each number of threads counts in a tile's score.

The device's own number is not used, because results would then depend on it.
"""
_SHARE_CYCLES = 8000
"""The least work that is worth giving to another thread."""
_EVEN_ITEMS = 3
"""With this many items for each thread, work stealing balances the load."""


@dataclass(frozen=True)
class CpuTarget:
    machine: Machine
    stores_half = False
    interleaves_states = False
    sorts_scatters = False
    fusion_model = None

    @cached_property
    def identity(self) -> str:
        return f"{self.machine} {digest_of_sources('graphdsl.backends.cpu')}"

    def attention_tile(self, attention: Attention) -> AttentionTile | None:
        return attention_tile(attention, self.machine)

    def byte_types(self, input: DType, filter: DType) -> tuple[DType, DType] | None:
        return byte_types(self.machine, input, filter)

    def rank(self, original: Contract, forms: Sequence[Form]) -> list[Option]:
        multiplier = Multiplier(self.machine, original.types)
        scored, narrow = [], _narrow_filter(original)
        if original.is_pointwise and forms[0].pixels[0].extent != 1:
            forms = forms[:1]  # It kept its rows to save divisions, which the model does not count.
        for number, problem in enumerate(Problem(form, _is_product(original)) for form in forms):
            model = _Model(multiplier, original, problem)
            tiles = offer_tiles(problem, multiplier, original.is_sparse)
            if narrow is not None:
                tiles = (replace(tile, narrow_filter=narrow) for tile in tiles)
            if quantization := _quantization(original):
                tiles = (_quantized(tile, quantization) for tile in tiles)
            scored += [(model.cycles(tile), number, tile) for tile in tiles]
        is_shared = _is_large_product(original)
        return [
            Option(number, tile, packing=tile.packing if is_shared else "")
            for _, number, tile in sorted(scored, key=lambda x: x[0])
        ]

    def keeps_apart(self, siblings: Sequence[Contract], merged: Contract) -> str:
        """Merge matrix products, which saves barriers and staging, if their stores stay whole."""
        if not all(map(_is_large_product, siblings)):
            return "the CPU merges only products with large matrices"
        if len(merged.outputs) > 1:
            return "their results meet in a map, which the CPU fuses after the second"
        if any(estimate(x.n.extent) % self.machine.lanes for x in siblings):
            return "their channels are not whole vectors"
        if _quantization(merged) is None and any(map(_quantization, siblings)):
            return "their weights are not quantised alike"
        return ""


def _is_product(contract: Contract) -> bool:
    return len(contract.windows) == 1 and contract.is_pointwise


def _is_large_product(contract: Contract) -> bool:
    """Whether this is a product with a large matrix, whose speed depends little on its packing."""
    return _is_product(contract) and is_large(contract.depth, contract.n.extent)


def _narrow_filter(contract: Contract) -> DType | None:
    """Return the type to pack a filter in, if it is a narrow float and large enough to matter."""
    return narrow_type_of(contract.filter) if _has_large_filter(contract) else None


def _quantization(contract: Contract) -> Quantization | None:
    return quantization_of(contract) if _has_large_filter(contract) else None


def _has_large_filter(contract: Contract) -> bool:
    axes = *used_by_filter(contract, contract.filter), *contract.taps, contract.k, contract.n
    return is_large(*extents(axes))


def _quantized(tile: CpuTile, quantization: Quantization) -> CpuTile:
    """Return the tile with a filter of codes, if it is direct and its vectors run along N."""
    if tile.winograd or tile.run > 1:
        return tile
    whole_groups = -(-tile.depth // quantization.group) * quantization.group
    depth = whole_groups if tile.split_k > 1 else tile.depth
    return replace(tile, depth=depth, narrow_filter=quantization.codes, quantization=quantization)


@dataclass(frozen=True)
class _Work:
    """The cycles that one picture takes in each phase, not counting waits for the filter."""

    multiplying: float
    preparing: float
    """Staging and transforming the input, which each thread that shares a tile repeats."""
    finishing: float
    taps: int
    """The number of taps in the packed filter."""


class _Model:
    """Estimates the cycles that one form of a contraction takes with a given tile."""

    def __init__(self, multiplier: Multiplier, original: Contract, problem: Problem) -> None:
        self._problem, self._lanes, machine = problem, multiplier.lanes, multiplier.machine
        self._multiplier, staged_lanes = multiplier, multiplier.lanes * multiplier.run
        self._cold_rate = _INTEL_COLD_BYTES_PER_CYCLE if machine.is_intel else _COLD_BYTES_PER_CYCLE
        self._input_vectors = -(-problem.depth // staged_lanes)
        # Taps that were folded into K are gathered one by one, unless they hold whole vectors.
        is_folded = problem.form.is_pointwise and not original.is_pointwise
        gathers = is_folded and estimate(original.depth) % staged_lanes != 0
        self._staging = 2 * problem.depth if gathers else _VECTOR_CYCLES * self._input_vectors

    def cycles(self, tile: CpuTile) -> float:
        """Return a tile's score: threads times elapsed cycles, averaged over thread counts."""
        work = self._winograd(tile) if tile.winograd else self._direct(tile)
        return sum(
            weight * threads * self._elapsed(tile, work, threads)
            for threads, weight in _THREAD_WEIGHTS.items()
        )

    def _elapsed(self, tile: CpuTile, work: _Work, threads: int) -> float:
        problem = self._problem
        passes, blocks = problem.outer * problem.tiles(tile), problem.blocks(tile)
        multiplying, items = problem.outer * work.multiplying, problem.items(tile)
        busy = min(threads, items, 1 + int(multiplying) // _SHARE_CYCLES)

        # The filter comes from main memory for a thread's first tile, and from cache after that.
        itemsize = 4 if tile.winograd else tile.filter_type.itemsize
        filter = itemsize * work.taps * problem.depth * blocks * tile.channels
        firsts = min(busy, passes)
        fetching = filter * firsts / self._cold_rate
        if filter > FILTER_BLOCK_BYTES:
            fetching += filter * (passes - firsts) / _WARM_BYTES_PER_CYCLE
        overlapped = max(multiplying, fetching) + min(multiplying, fetching) / 4

        shared = (busy - math.gcd(passes, busy)) * (blocks > 1) / passes
        total = overlapped + problem.outer * (work.preparing * (1 + shared) + work.finishing)
        return total * -(-items // busy) / items if items < _EVEN_ITEMS * busy else total / busy

    def _direct(self, tile: CpuTile) -> _Work:
        problem = self._problem
        staging = problem.tiles(tile) * problem.staged(tile.rows, tile.columns) * self._staging
        storing = self._storing(tile)
        is_shared = tile.rows * tile.columns > tile.strip
        if tile.quantization or (tile.filter_type != self._multiplier.filter and is_shared):
            lanes = self._lanes * self._multiplier.run
            widened = problem.taps * problem.depth * problem.channels / lanes
            storing += problem.tiles(tile) * widened * _WIDENING_CYCLES
        if tile.skips_zeros:
            vectors = problem.taps * self._input_vectors
            staging += self._strips(tile) * vectors * (tile.strip // _PORTS + 3)
            # A tile's first strip waits for each chunk of the filter, longer if it is not cached.
            if (filter := 4 * problem.taps * problem.depth * problem.channels) > CHUNK_BYTES:
                rate = _WARM_BYTES_PER_CYCLE * (2 if filter <= FILTER_BLOCK_BYTES else 1)
                storing += problem.tiles(tile) * filter / rate
        return _Work(self._multiplying(tile, problem.taps), staging, storing, problem.taps)

    def _winograd(self, tile: CpuTile) -> _Work:
        problem, size, more = self._problem, tile.winograd, pieces(self._problem.form)
        points, taps = (size + PIECE - 1) ** 2, math.prod(more)
        transform = points * _VECTOR_CYCLES
        down, across = tile.rows // size + more[0] - 1, tile.columns // size + more[1] - 1
        staging = (down * size + PIECE - 1) * (across * size + PIECE - 1) * self._staging
        inputs = down * across * self._input_vectors
        patches = -(-problem.height // size) * -(-problem.width // size)
        outputs = patches * problem.blocks(tile) * self._vectors(tile) * (1 + (tile.run > 1))
        return _Work(
            points * self._multiplying(tile, taps),
            problem.tiles(tile) * (staging + transform * inputs),
            transform * outputs + self._storing(tile),
            points * taps,
        )

    def _multiplying(self, tile: CpuTile, taps: int) -> float:
        """Return the microkernel's cycles for one picture. The last block may be narrower."""
        steps = taps * -(-self._problem.depth // tile.run)

        def strip(vectors: int) -> float:
            products, loads = tile.strip * vectors, tile.strip + vectors
            step = max(products / _PORTS, loads / _PORTS * 1.2, _LATENCY * 1.2) + 0.1 * loads
            if not vectors or not tile.skips_zeros:
                return steps * step + products + 20 if vectors else 0
            pixels = tile.strip * (tile.winograd or 1)
            taken = steps * (1 - _ZEROS * _SHARED_ZEROS ** min(pixels - 1, 6))
            rows = 1 if tile.winograd else estimate(self._problem.form.windows[0].size)
            segments = rows * -(-steps // (rows * SEGMENT_STEPS))
            chunks = 1 if tile.winograd else -(-4 * steps * tile.channels // CHUNK_BYTES)
            return taken * (step + 0.3) + 12 * segments + (products + 10) * chunks + 10

        needed = -(-self._problem.channels * (tile.sums_per_pixel // tile.channels) // self._lanes)
        full, rest = divmod(needed, self._vectors(tile))
        return self._strips(tile) * (full * strip(self._vectors(tile)) + strip(rest))

    def _storing(self, tile: CpuTile) -> float:
        """Return the cycles to store one picture's results, and to add up a split K."""
        problem = self._problem
        adding = (tile.split_k - 1) * problem.channels / self._lanes * _VECTOR_CYCLES
        each = 5 if tile.wraps and not tile.winograd else 3  # A strip that wraps counts its pixels.
        return problem.height * problem.width * (problem.blocks(tile) * each + adding)

    def _vectors(self, tile: CpuTile) -> int:
        """Return the number of vectors that hold one pixel's sums."""
        return tile.sums_per_pixel // self._lanes

    def _strips(self, tile: CpuTile) -> int:
        """Return the number of strips in one picture, allowing for partial tiles at its edges."""
        problem, size = self._problem, tile.winograd or 1
        is_by_rows = pieces(problem.form) != (1, 1) if tile.winograd else not tile.wraps
        rows, columns = (
            ((step // size, length // step), (-(-(length % step) // size), 1))
            for length, step in ((problem.height, tile.rows), (problem.width, tile.columns))
        )
        return sum(
            a * b * (y * -(-x // tile.strip) if is_by_rows else -(-y * x // tile.strip))
            for (y, a), (x, b) in itertools.product(rows, columns)
        )
