"""The direct template for a rectified input, which skips the products of its zeros.

Neighbouring pixels tend to have their zeros in the same channels. So a step of the microkernel is
skipped if its input is 0 in every pixel of the strip, and any other step runs at the dense rate.
The sum is cut into segments of up to 64 steps, each with a mask of the steps to take:

    pixel 0   0 3 0 0 1 0 2 0
    pixel 1   0 2 0 0 0 0 4 1
    mask      0 1 0 0 1 0 1 1

A tile's masks are made once, for all its blocks of channels. Hardware cannot prefetch a filter that
is read with gaps, so all the strips take a chunk of a few segments, which stays in the level-1
cache, before any takes the next.
"""

from collections.abc import Iterator

from graphdsl.backends.cpu.codegen.function import Value
from graphdsl.backends.cpu.codegen.machine import Machine
from graphdsl.backends.cpu.contraction.direct import Direct
from graphdsl.backends.cpu.contraction.epilogue import Epilogue
from graphdsl.backends.cpu.contraction.filters import Filter
from graphdsl.backends.cpu.contraction.microkernel import FilterPrefetch, Microkernel
from graphdsl.backends.cpu.contraction.template import whole_lines
from graphdsl.backends.cpu.contraction.tiling import CHUNK_BYTES, SEGMENT_STEPS
from graphdsl.compiler.plan import ContractKernel
from graphdsl.ir.index import Index, Variable, minimum
from graphdsl.ir.shapes import estimate, extents, unflatten


class Sparse(Direct):
    def __init__(self, kernel: ContractKernel, machine: Machine) -> None:
        super().__init__(kernel, machine)
        tile, self._loops = self.tile, self.sum_loops(self.strides)
        rows, columns = map(estimate, extents(self.contract.taps))
        # A stretch is the steps whose inputs lie end to end: a tap, or a whole row of taps.
        is_joined = self._loops.is_joined and self._loops.taps[1] == columns
        self._stretch = estimate(self.depth) * (columns if is_joined else 1)
        self._grid = rows, 1 if is_joined else columns, -(-self._stretch // SEGMENT_STEPS)
        self._segments = estimate(*self._grid)
        self._segment_bytes = 4 * tile.channels * self._stretch // self._grid[2]
        self._chunks = -(-self._segments // max(CHUNK_BYTES // self._segment_bytes, 1))
        self._chunk_segments = -(-self._segments // self._chunks)

        # After the direct template's scratch come the masks, and the sums of earlier chunks.
        self._masks_at = whole_lines(self.scratch_floats)
        self._totals_at = self._masks_at + whole_lines(2 * self.most_strips * self._segments)
        totals = self.most_strips * tile.strip * tile.channels if self._chunks > 1 else 0
        self.scratch_floats = self._totals_at + totals

    def prepare_tile(self) -> None:
        super().prepare_tile()
        emitter = self.emitter
        self.code.comment("Mark the steps at which a strip has any input but 0")
        skippable = emitter.value(self.contract.filters[1])
        row, column = Variable("tap.y", self._grid[0]), Variable("tap.x", self._grid[1])
        whole, rest = divmod(self._stretch, SEGMENT_STEPS)
        with self.each_strip() as strip:
            inputs = self.inputs(strip)

            def mark(part: Index, steps: int) -> None:
                mask = self._nonzero(inputs, self._offsets(row, column, part)[0], steps, skippable)
                segment = (row * self._grid[1] + column) * self._grid[2] + part
                self.code.store(mask, self._mask(strip, segment))

            with emitter.loop(row), emitter.loop(column):
                if whole:
                    with emitter.loop(part := Variable("part", whole)):
                        mark(part, SEGMENT_STEPS)
                if rest:
                    mark(whole, rest)

    def compute_block(self, epilogue: Epilogue) -> None:
        code, emitter = self.code, self.emitter
        microkernel = Microkernel(emitter, self.tile, self.multiplier, epilogue.count)
        filter, ahead = self.block_for_strips()
        finish = self.finisher(microkernel, epilogue)
        with emitter.loop(chunk := Variable("chunk", self._chunks)), self.each_strip() as strip:
            is_last = (chunk - (self._chunks - 1),)
            with emitter.where(is_last):
                self.prefetch.pixels(epilogue, strip * self.tile.strip, self.tile.strip)
            sums = microkernel.zeros(self.tile.strip)
            for inputs, weights, mask in self._each_segment(strip, chunk, filter, ahead):
                microkernel.marked_steps(sums, inputs, weights, mask)
            if self._chunks > 1:
                code.comment("Add the earlier chunks' sums, and keep the total for the next")
                cells = [cell for cells in sums for cell in cells]
                start = self._totals_at + strip * self.tile.strip * self.tile.channels
                places = [self.scratch(start + i * self.lanes) for i in range(len(cells))]
                with emitter.where((chunk - 1,)):
                    for cell, place in zip(cells, places, strict=True):
                        total = code.load(place, "float", cell.like.width)
                        cell.set(code.binary("fadd", total, cell.get()))
                with emitter.where((self._chunks - 2 - chunk,)):
                    for cell, place in zip(cells, places, strict=True):
                        code.store(cell.get(), place)
            with emitter.where(is_last):
                finish(strip, [[cell.get() for cell in cells] for cells in sums])

    def _each_segment(
        self, strip: Variable, chunk: Variable, filter: Filter, ahead: FilterPrefetch | None
    ) -> Iterator[tuple[list[Value], Filter, Value]]:
        """Loop over a chunk's segments, yielding the addresses of their inputs, filter and mask."""
        code, emitter, loops = self.code, self.emitter, self._loops
        code.comment("Multiply at the marked steps")
        inputs, segment = self.inputs(strip), Variable("segment", self._segments)
        first = chunk * self._chunk_segments
        with emitter.loop(segment, first, minimum(first + self._chunk_segments, self._segments)):
            row, column, part = unflatten(segment, self._grid)
            input_offset, filter_offset = self._offsets(row, column, part)
            starts = [code.offset(x, "float", emitter.index(input_offset)) for x in inputs]
            weights = filter.after(filter_offset)
            if ahead:
                ahead.advance(self._segment_bytes // 4)
            with emitter.where((loops.taps[0] - 1 - row, loops.taps[1] - 1 - column)):
                yield starts, weights, self._mask(strip, segment)

    def _offsets(self, row: Index, column: Index, part: Index) -> tuple[Index, Index]:
        """Return where a segment starts in a pixel's input, and in the block of the filter."""
        loops, first = self._loops, part * SEGMENT_STEPS
        steps = (row * loops.filter_columns + column) * loops.depth + first
        return row * loops.down + column * loops.across + first, steps * self.tile.channels

    def _nonzero(self, inputs: list[Value], offset: Index, steps: int, skippable: Value) -> Value:
        """Return the mask for `steps` inputs from `offset` on."""
        code = self.code
        places = (code.offset(x, "float", self.emitter.index(offset)) for x in inputs)
        return code.marks([code.load(place, "float", steps) for place in places], skippable)

    def _mask(self, strip: Index, segment: Index) -> Value:
        return self.scratch(self._masks_at // 2 + strip * self._segments + segment, "i64")
