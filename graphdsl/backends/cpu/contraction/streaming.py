"""The direct template's path for a matrix product of up to three rows, as in decoding.

Each weight is then used about once, so the time is that of reading the filter from main memory. A
core reads faster from several places than from one, because its prefetcher runs only so far ahead
in each. So the filter's blocks are dealt into three streams, and every third work item multiplies
the next block of each, while the two after it do nothing:

    stream 0   blocks 0 1 2 3
    stream 1   blocks 4 5 6 7        item 3 takes blocks 1, 5 and 9
    stream 2   blocks 8 9 10

That also gives a single row enough independent sums to hide the latency of a multiply-add. The
items and the packed filter are those of the usual path, so a symbolic number of rows chooses
between the two as it runs.
"""

from collections.abc import Callable

from graphdsl.backends.cpu.codegen.function import Value
from graphdsl.backends.cpu.contraction.epilogue import Pixel
from graphdsl.backends.cpu.contraction.filters import Filter
from graphdsl.backends.cpu.contraction.fixed_point import FixedPointRow
from graphdsl.backends.cpu.contraction.microkernel import FilterPrefetch, Microkernel, SumLoops
from graphdsl.backends.cpu.contraction.quantized import QuantizedBlock
from graphdsl.backends.cpu.contraction.template import Template
from graphdsl.backends.cpu.contraction.tiling import STREAMED_ROWS
from graphdsl.ir.index import Index, Variable, ceil_divide, high, low, minimum

_STREAMS = 3
_PREFETCH_BYTES = 1024
STREAMED_SUMS = STREAMED_ROWS * _STREAMS
"""The path needs scratch for this many blocks of sums."""


class Streaming:
    """Emits the path within `template`, with its sums in scratch from `sums_at` on.

    `fixed` is where the template has put a single row in fixed point, if it does that.
    """

    def __init__(self, template: Template, sums_at: Index, fixed: FixedPointRow | None) -> None:
        self._template, self._sums_at, self._fixed = template, sums_at, fixed
        self._channels, self._blocks = template.tile.channels, template.block.extent

    def compute_item(self, input: Callable[[int], Value], loops: SumLoops) -> None:
        """Emit an item of a tile that has few rows. `input` gives the address of each row."""
        template, emitter = self._template, self._template.emitter
        count = template.columns
        multiply = self._multiply_codes if template.tile.quantization else self._multiply
        emitter.code.comment("Stream the filter past a few rows")
        with emitter.where((-(template.block % _STREAMS),)):
            for rows in range(1, STREAMED_ROWS + 1):
                if low(count) <= rows <= high(count):
                    with emitter.where((count - rows, rows - count)):
                        multiply([input(row) for row in range(rows)], loops)
            stream = Variable("stream", _STREAMS)
            with emitter.loop(stream), emitter.where((self._blocks - 1 - self._block(stream),)):
                self._finish(stream)

    def _multiply(self, inputs: list[Value], loops: SumLoops) -> None:
        """Sum each stream's block: all at once if the registers hold them, and else in turn."""
        template, emitter, lanes = self._template, self._template.emitter, self._template.lanes
        needed = len(inputs) * (_STREAMS * self._channels // lanes + 1)
        together = (
            _STREAMS
            if needed + template.multiplier.spare_registers < template.machine.registers - 1
            else 1
        )
        microkernel = Microkernel(
            emitter, template.tile, template.multiplier, together * self._channels
        )
        if together == 1:  # The prefetches still follow all three streams, a block ahead.
            following = [self._filter(self._block(i) + 1) for i in range(_STREAMS)]
            ahead = FilterPrefetch(following, _STREAMS)
        with emitter.loop(turn := Variable("turn", _STREAMS // together)):
            # A stream that has ended repeats the last block, and its sums are dropped.
            blocks = (minimum(self._block(turn + i), self._blocks - 1) for i in range(together))
            filters = [self._filter(block) for block in blocks]
            if together > 1:
                distance = _PREFETCH_BYTES // filters[0].dtype.itemsize
                ahead = FilterPrefetch([x.after(distance) for x in filters])
            for row, sums in enumerate(microkernel.multiply(inputs, filters, loops, ahead)):
                for vector, value in enumerate(sums):
                    microkernel.store(value, self._sums(row, turn), vector)

    def _multiply_codes(self, inputs: list[Value], loops: SumLoops) -> None:
        """Sum the blocks of a quantised filter in turn, as decoding them takes the registers."""
        template, emitter = self._template, self._template.emitter
        stream = Variable("stream", _STREAMS)
        with emitter.loop(stream), emitter.where((self._blocks - 1 - self._block(stream),)):
            block = QuantizedBlock(template, self._block(stream))
            fixed = self._fixed if len(inputs) == 1 else None
            for row, sums in enumerate(block.multiply(inputs, loops.along_depth, fixed)):
                for vector, value in enumerate(sums):
                    place = emitter.index(vector * template.lanes)
                    template.code.store(
                        value, template.code.offset(self._sums(row, stream), "float", place)
                    )

    def _finish(self, stream: Variable) -> None:
        template, emitter = self._template, self._template.emitter
        emitter.bind(block := Variable("block.streamed", self._blocks), self._block(stream))
        for epilogue in template.epilogues(block):
            with emitter.loop(row := Variable("pixel", STREAMED_ROWS), 0, template.columns):
                y, x = template.origin
                epilogue.apply(Pixel(y, x + row, self._sums(row, stream)))

    def _filter(self, block: Index) -> Filter:
        return self._template.filter_block(self._template.contract.filter, 1, block)

    def _block(self, stream: Index) -> Index:
        if self._template.tile.quantization:  # Arithmetic sets its pace, and one stream keeps up.
            return self._template.block // _STREAMS * _STREAMS + stream
        return stream * ceil_divide(self._blocks, _STREAMS) + self._template.block // _STREAMS

    def _sums(self, row: Index, stream: Index) -> Value:
        offset = (row * _STREAMS + stream) * self._channels
        return self._template.scratch_of(self._template.tile.types.sums, self._sums_at, offset)
