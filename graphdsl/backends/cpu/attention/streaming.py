"""Takes a few rows through a block of keys, as one step of decoding does, at the speed of memory.

Nothing is staged. Keys and values are read where they lie, a short run at a time, and every row
takes its turn on that run while it is in the level-1 cache.
"""

from graphdsl.backends.cpu.attention.softmax import FEW_ROWS, Keys, Rows
from graphdsl.backends.cpu.codegen.loops import UNBOUNDED, vectors
from graphdsl.ir.index import Variable, ceil_divide, minimum

_RUN = 8
_CHAINS = 8
"""How many vectors of sums hide the latency of a multiply-add."""


class Streaming:
    def __init__(self, rows: Rows) -> None:
        self._rows, self._sums = rows, rows.reserve(FEW_ROWS * rows.width)

    def take(self, block: Keys) -> None:
        rows = self._rows
        self._multiply_by_keys(block)
        rows.weigh(0, FEW_ROWS, block)
        self._multiply_by_values(block)
        column = Variable("column", rows.width // rows.panel)
        for row in rows.each():
            with rows.emitter.loop(column):
                place = rows.scratch(self._sums + row * rows.width + column * rows.panel)
                rows.add(row, column * rows.panel, rows.code.load(place, "float", rows.panel))

    def _multiply_by_keys(self, block: Keys) -> None:
        """Take dot products with vectors along `k`, for as many keys at once as there are lanes."""
        rows, emitter, code = self._rows, self._rows.emitter, self._rows.code
        attention, lanes = rows.attention, rows.lanes
        code.comment("Multiply by the keys")
        group = Variable("keys.group", UNBOUNDED)
        with emitter.loop(group, 0, ceil_divide(block.count, lanes)):
            places = rows.neighbours(block, group)
            rows.prefetch(attention.key, attention.k, places[0], lanes)
            for row in rows.each():
                cells = [code.variable(rows.zeros(lanes)) for _ in places]
                for _ in vectors(emitter, attention.k, lanes):
                    at = rows.queries + row * rows.depth + emitter.first_lane(attention.k)
                    query = code.widen(code.load(rows.scratch(at), "float", emitter.width), lanes)
                    for place, cell in zip(places, cells, strict=True):
                        with emitter.fixing(attention.j, place):
                            key = code.widen(emitter.value(attention.key), lanes)
                        cell.set(code.intrinsic("fmuladd", query, key, cell.get()))
                scores = rows.scratch(rows.scores + row * rows.score_stride + group * lanes)
                code.store(code.sums([cell.get() for cell in cells]), scores)

    def _multiply_by_values(self, block: Keys) -> None:
        rows, emitter, code = self._rows, self._rows.emitter, self._rows.code
        attention = rows.attention
        code.comment("Multiply by the values")
        code.clear(rows.scratch(self._sums), emitter.index(4 * rows.count * rows.width))
        run, key = Variable("run", UNBOUNDED), Variable("key", UNBOUNDED)
        with emitter.loop(run, 0, ceil_divide(block.count, _RUN)):
            rows.prefetch(attention.value, attention.n, block.origin + run * _RUN, _RUN)
            for row in rows.each():
                for _ in vectors(emitter, attention.n, _CHAINS * rows.lanes):
                    at = self._sums + row * rows.width + emitter.first_lane(attention.n)
                    sums = code.variable(code.load(rows.scratch(at), "float", emitter.width))
                    with emitter.loop(key, run * _RUN, minimum(run * _RUN + _RUN, block.count)):
                        emitter.bind(attention.j, block.origin + key)
                        place = rows.scratch(rows.scores + row * rows.score_stride + key)
                        weight = code.broadcast(code.load(place, "float"), emitter.width)
                        value = emitter.value(attention.value)
                        sums.set(code.intrinsic("fmuladd", value, weight, sums.get()))
                    code.store(sums.get(), rows.scratch(at))
