"""The loops of the attention kernel.

A work item is a tile of rows, and it takes their keys a block at a time. There are two ways to take
a block, for many rows and for a few. Where the number of rows is symbolic, the kernel has both.
"""

from graphdsl.backends.cpu.attention.softmax import FEW_ROWS, Keys, Rows
from graphdsl.backends.cpu.attention.streaming import Streaming
from graphdsl.backends.cpu.attention.strips import Strips
from graphdsl.backends.cpu.codegen.loops import UNBOUNDED, Bands, KernelCode, each_item
from graphdsl.backends.cpu.codegen.machine import Machine
from graphdsl.compiler.plan import AttentionKernel
from graphdsl.ir.index import Variable, ceil_divide, high, maximum, minimum
from graphdsl.ir.shapes import estimate


def attention_code(kernel: AttentionKernel, machine: Machine) -> KernelCode:
    template, attention = _Template(kernel, machine), kernel.attention
    tile, rows = attention.tile, template.rows
    height = min(estimate(tile.rows), estimate(attention.row.extent))
    scores = (height + 3) * estimate(attention.length) // estimate(tile.parts)
    cycles = scores * (rows.depth + rows.width + 24) // (2 * machine.lanes) + 200
    bands = Bands(template.axes[:-1], template.axes[-1], 1)
    return KernelCode(lambda: _Template(kernel, machine).write(), bands, cycles, 4 * rows.floats)


class _Template:
    def __init__(self, kernel: AttentionKernel, machine: Machine) -> None:
        attention, self.rows = kernel.attention, Rows(kernel, machine)
        count = attention.row.extent
        self._tile = Variable("tile", ceil_divide(count, attention.tile.rows))
        self.axes = (*attention.outer, self._tile, attention.part)
        ways = (count - FEW_ROWS - 1, Strips), (FEW_ROWS - count, Streaming)
        self._ways = [(when, way(self.rows)) for when, way in ways if high(when) >= 0]

    def write(self) -> str:
        rows, emitter, attention = self.rows, self.rows.emitter, self.rows.attention
        height, keys = rows.named("height", attention.tile.rows), attention.tile.keys
        for _ in each_item(emitter, self.axes):
            emitter.bind(rows.first, self._tile.index * height)
            emitter.bind(rows.count, minimum(height, attention.row.extent - rows.first))
            rows.start()
            begin, end = rows.key_range(0, rows.count - 1)
            begin = rows.named("begin", begin)
            length = rows.named("length", maximum(end - begin, 0))
            block = Variable("block", UNBOUNDED)
            with emitter.loop(block, 0, ceil_divide(length, keys)):
                origin = rows.named("origin", begin + block * keys)
                count = rows.named("keys", minimum(length - block * keys, keys))
                for when, way in self._ways:
                    with emitter.where((when,)):
                        way.take(Keys(origin, count))
            rows.finish()
        return emitter.code.text()
