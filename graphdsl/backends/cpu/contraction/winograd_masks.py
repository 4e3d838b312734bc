"""Zero skipping for Winograd's template, by masks like those of sparse.py.

A channel that is 0 under all the patches of a strip is 0 at every point of their transforms, so one
mask serves all the points. The filter needs no check here, because the range test trusts no patch
if a weight is infinite or NaN.
"""

from collections.abc import Sequence

from graphdsl.backends.cpu.codegen.emitter import Emitter
from graphdsl.backends.cpu.codegen.function import Value, integer, literal
from graphdsl.backends.cpu.codegen.loops import UNBOUNDED
from graphdsl.backends.cpu.contraction.filters import Filter
from graphdsl.backends.cpu.contraction.microkernel import FilterPrefetch, Microkernel
from graphdsl.backends.cpu.contraction.tiling import SEGMENT_STEPS, CpuTile
from graphdsl.compiler.contraction.winograd import PIECE
from graphdsl.ir.index import Index, Variable, ceil_divide
from graphdsl.ir.shapes import estimate

_DENSE_EIGHTHS = 7
"""With this much of a tile marked, the unrolled loop over every channel is the quicker."""


class ChannelMasks:
    """Keeps a bit in scratch for each strip of patches and input channel: whether it is needed.

    The inputs' transform calls `clear` for a tile, and then for each row of patches `add_column` at
    every column and `mark_row`. `pitch` is the floats in a staged pixel, and `row_floats` in a row.
    """

    def __init__(
        self, emitter: Emitter, tile: CpuTile, pitch: int, row_floats: int, start: Index
    ) -> None:
        self._emitter, self._code, self._tile, self._pitch = emitter, emitter.code, tile, pitch
        strips = -(-tile.rows * tile.columns // (tile.winograd**2 * tile.strip))
        self._segments = -(-pitch // SEGMENT_STEPS)
        self._words = strips * self._segments
        # A row of unions comes before the masks.
        self._unions_at, self._masks_at = start, start + row_floats
        self.floats = row_floats + 2 * self._words

    def clear(self) -> None:
        self._code.clear(self._mask(0, 0), integer(8 * self._words))

    def add_column(self, inputs: Sequence[Value], offset: Index) -> None:
        """Note the vectors at one `offset` in each of the input rows under a row of patches."""
        self._code.store(self._code.union(inputs), self._emitter.scratch(self._unions_at + offset))

    def mark_row(self, first_patch: Index, patches: Index) -> None:
        """Mark the channels that are not all 0 under each patch of the row."""
        code, emitter, pitch, size = self._code, self._emitter, self._pitch, self._tile.winograd
        with emitter.loop(x := Variable("patch.x", patches)):
            columns = [self._unions_at + (x * size + i) * pitch for i in range(size + PIECE - 1)]
            for segment, first in enumerate(range(0, pitch, SEGMENT_STEPS)):
                steps = min(SEGMENT_STEPS, pitch - first)
                places = (emitter.scratch(column + first) for column in columns)
                unions = [code.load(place, "float", steps) for place in places]
                marks = code.marks(unions, literal(0, "float"))
                mask = self._mask((first_patch + x) // self._tile.strip, segment)
                code.store(code.binary("or", code.load(mask, "i64"), marks), mask)

    def is_worth_using(self, patches: Index) -> Index:
        """Return the condition that a tile of `patches` has enough to skip."""
        code, emitter, total = self._code, self._emitter, self._code.variable(integer(0))
        with emitter.loop(word := Variable("word", self._words)):
            marked = code.intrinsic("ctpop", code.load(self._mask(0, word), "i64"))
            total.set(code.binary("add", total.get(), marked))
        emitter.bind(marks := Variable("marks", UNBOUNDED), total.get())
        steps = ceil_divide(patches, self._tile.strip) * estimate(self._tile.depth)
        return _DENSE_EIGHTHS * steps - 8 * marks

    def multiply(
        self,
        microkernel: Microkernel,
        strip: Index,
        inputs: Sequence[Value],
        filter: Filter,
        ahead: FilterPrefetch | None,
    ) -> list[list[Value]]:
        """Return a strip's products at one point, summed over its marked channels."""
        code, emitter, channels = self._code, self._emitter, self._tile.channels
        sums = microkernel.zeros(len(inputs))
        with emitter.loop(segment := Variable("segment", self._segments)):
            if ahead:
                ahead.advance(channels * self._pitch // self._segments)
            first = segment * SEGMENT_STEPS
            starts = [code.offset(x, "float", emitter.index(first)) for x in inputs]
            weights = filter.after(first * channels)
            microkernel.marked_steps(sums, starts, weights, self._mask(strip, segment))
        return [[cell.get() for cell in cells] for cells in sums]

    def _mask(self, strip: Index, segment: Index) -> Value:
        return self._emitter.scratch(self._masks_at + 2 * (strip * self._segments + segment))
