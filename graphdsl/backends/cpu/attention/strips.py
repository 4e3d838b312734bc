"""Takes many rows through a block of keys, as two matrix products that are bound by arithmetic.

The block's keys and values are staged once, in panels that the microkernel reads from front to
back. Then each strip of rows is multiplied by the keys, weighed, and multiplied by the values,
while its scores stay in the level-1 cache.

    queries            keys                 scores              values
    [strip, depth]  x  [depth, panel]  ->   [strip, keys]   x   [keys, panel]  ->  sums
"""

from dataclasses import replace

from graphdsl.backends.cpu.attention.softmax import Keys, Rows
from graphdsl.backends.cpu.codegen.function import Value, integer
from graphdsl.backends.cpu.codegen.loops import UNBOUNDED, vectors
from graphdsl.ir.index import Index, Variable, ceil_divide, maximum, minimum, variables

_UNROLLED = 4


class Strips:
    def __init__(self, rows: Rows) -> None:
        self._rows, self._block = rows, rows.attention.tile.keys
        self._keys = rows.reserve(self._block * rows.depth)
        self._values = rows.reserve(self._block * rows.width)

    def take(self, block: Keys) -> None:
        rows, emitter = self._rows, self._rows.emitter
        self._stage_keys(block)
        self._stage_values(block)
        strip = Variable("strip", UNBOUNDED)
        with emitter.loop(strip, 0, ceil_divide(rows.count, rows.strip)):
            top = strip * rows.strip
            keys = self._seen(block, top)
            with emitter.where((keys.count - 1 - keys.first_panel * rows.panel,)):
                self._multiply_by_keys(top, keys)
                rows.weigh(top, rows.strip, keys)
                self._multiply_by_values(top, keys)

    def _seen(self, block: Keys, top: Index) -> Keys:
        """Return the part of a block that the strip from row `top` on may see."""
        rows, attention = self._rows, self._rows.attention
        begin, end = rows.key_range(top, minimum(top + rows.strip, rows.count) - 1)
        if attention.row in variables(attention.begin):
            skipped = maximum(begin - block.origin, 0) // rows.panel
            block = replace(block, first_panel=rows.named("strip.panel", skipped))
        if attention.row in variables(attention.end):
            count = maximum(minimum(end - block.origin, block.count), 0)
            block = replace(block, count=rows.named("strip.keys", count))
        return block

    def _stage_keys(self, block: Keys) -> None:
        """Transpose the keys a square at a time. The last key is repeated to fill its panel."""
        rows, emitter, code = self._rows, self._rows.emitter, self._rows.code
        attention, lanes = rows.attention, rows.lanes
        code.comment("Stage the keys")
        group = Variable("keys.group", UNBOUNDED)
        with emitter.loop(group, 0, 2 * ceil_divide(block.count, rows.panel)):
            start = self._keys + group // 2 * rows.depth * rows.panel + group % 2 * lanes
            places = rows.neighbours(block, group)
            rows.prefetch(attention.key, attention.k, places[0], lanes)
            for _ in vectors(emitter, attention.k, lanes):
                square = []
                for place in places:
                    with emitter.fixing(attention.j, place):
                        square.append(code.widen(emitter.value(attention.key), lanes))
                first = emitter.first_lane(attention.k)
                for k, column in enumerate(code.transposed(square)[: emitter.width]):
                    code.store(column, rows.scratch(start + (first + k) * rows.panel))

    def _stage_values(self, block: Keys) -> None:
        rows, emitter, code = self._rows, self._rows.emitter, self._rows.code
        attention, key = rows.attention, Variable("key", UNBOUNDED)
        code.comment("Stage the values")
        with emitter.loop(key, 0, block.count):
            emitter.bind(attention.j, block.origin + key)
            rows.prefetch(attention.value, attention.n, block.origin + key, 1)
            for _ in vectors(emitter, attention.n, rows.panel):
                place = self._values + emitter.first_lane(attention.n) * self._block
                values = code.widen(emitter.value(attention.value), rows.panel)
                code.store(values, rows.scratch(place + key * rows.panel))

    def _multiply_by_keys(self, top: Index, keys: Keys) -> None:
        rows, panel = self._rows, Variable("panel", UNBOUNDED)
        rows.code.comment("Multiply by the keys")
        with rows.emitter.loop(panel, keys.first_panel, ceil_divide(keys.count, rows.panel)):
            left, right = rows.queries + top * rows.depth, panel * rows.depth * rows.panel
            products = self._multiply(left, rows.depth, self._keys + right, rows.depth)
            for slot, value in enumerate(products):
                place = rows.scores + slot * rows.score_stride + panel * rows.panel
                rows.code.store(value, rows.scratch(place))

    def _multiply_by_values(self, top: Index, keys: Keys) -> None:
        rows, skipped = self._rows, keys.first_panel * self._rows.panel
        rows.code.comment("Multiply by the values")
        panel = Variable("values.panel", rows.width // rows.panel)
        with rows.emitter.loop(panel):
            right = self._values + (panel * self._block + skipped) * rows.panel
            count = rows.named("steps", keys.count - skipped)
            sums = self._multiply(rows.scores + skipped, rows.score_stride, right, count)
            for slot, value in enumerate(sums):
                rows.add(top + slot, panel * rows.panel, value)

    def _multiply(self, left: Index, stride: int, right: Index, count: Index) -> list[Value]:
        """Return the product of a strip of rows and a panel, which are both in scratch."""
        rows, emitter, code = self._rows, self._rows.emitter, self._rows.code
        cells = [code.variable(rows.zeros(rows.panel)) for _ in range(rows.strip)]

        def take_steps(first: Index, steps: int) -> None:
            factors, panel = rows.scratch(left + first), rows.scratch(right + first * rows.panel)
            for step in range(steps):
                place = code.offset(panel, "float", integer(step * rows.panel))
                vector = code.load(place, "float", rows.panel)
                for slot, cell in enumerate(cells):
                    place = code.offset(factors, "float", integer(slot * stride + step))
                    factor = code.broadcast(code.load(place, "float"), rows.panel)
                    cell.set(code.intrinsic("fmuladd", vector, factor, cell.get()))

        step = Variable("step", UNBOUNDED)
        with emitter.loop(step, 0, count // _UNROLLED):
            take_steps(step * _UNROLLED, _UNROLLED)
        if count % _UNROLLED != 0:
            with emitter.loop(step, count // _UNROLLED * _UNROLLED, count):
                take_steps(step, 1)
        return [cell.get() for cell in cells]
