"""The online softmax of a tile of rows, whose state is kept in a thread's scratch memory.

For each block of keys, a row's products become its weights, `exp(score - largest)`. If the largest
score has risen, what the row has summed so far shrinks to match. A block is summed in float32, and
the blocks are added up in float64, so that the error does not grow with their number.
"""

import itertools
import math
from collections.abc import Iterator
from dataclasses import dataclass

from graphdsl.backends.cpu.attention.tiling import MOST_ROWS, strip_rows
from graphdsl.backends.cpu.codegen.emitter import Emitter
from graphdsl.backends.cpu.codegen.function import LINE_BYTES, Value, literal
from graphdsl.backends.cpu.codegen.loops import UNBOUNDED, vectors
from graphdsl.backends.cpu.codegen.polynomials import exp_of_negative
from graphdsl.backends.cpu.runtime.machine import Machine
from graphdsl.compiler.plan import AttentionKernel, result
from graphdsl.ir.index import Index, Variable, ceil_divide, high, minimum, substitute
from graphdsl.ir.primitives import PRODUCT
from graphdsl.ir.reducers import WeightedExponentials
from graphdsl.ir.scalar import Scalar, loads
from graphdsl.ir.shapes import estimate, likely_step
from graphdsl.ir.tensor import FLOAT32

FEW_ROWS = 8
"""Up to this many rows do not repay the staging of their keys."""
_LINE = LINE_BYTES // 4
_KEYS_AHEAD = 16


@dataclass(frozen=True)
class Keys:
    """A run of a block's keys. The block starts at key `origin`, and the run ends `count` later."""

    origin: Index
    count: Index
    first_panel: Index = 0


class Rows:
    """A tile's queries, and the state of their softmax. A row is counted from the tile's first."""

    def __init__(self, kernel: AttentionKernel, machine: Machine) -> None:
        self.kernel, self.attention, self.emitter = kernel, kernel.attention, Emitter(kernel)
        self.code, self.scratch = self.emitter.code, self.emitter.scratch
        self.lanes, self.strip = machine.lanes, strip_rows(machine)
        self.panel = 2 * self.lanes
        """How many keys, or columns of the values, are taken side by side."""
        self.first, self.count = Variable("rows.first", UNBOUNDED), Variable("rows", UNBOUNDED)
        self.depth = self.attention.depth
        self.width = -(-estimate(self.attention.n.extent) // self.panel) * self.panel

        self.floats = 0
        """How much scratch has been reserved."""
        most = int(min(high(self.attention.tile.rows), MOST_ROWS))
        self.queries = self.reserve(most * self.depth)
        self.score_stride = self.attention.tile.keys + _LINE  # Rows avoid sharing cache sets.
        self.scores = self.reserve(max(self.strip, FEW_ROWS) * self.score_stride)
        self._largest = self.reserve(most)
        self._shrink, self._total = (self.reserve(2 * most) // 2 for _ in range(2))
        self._sums = self.reserve(2 * most * self.width) // 2

    def reserve(self, floats: int) -> int:
        """Set aside whole cache lines of scratch, and return where they start."""
        start, self.floats = self.floats, self.floats + -(-floats // _LINE) * _LINE
        return start

    def named(self, name: str, index: Index) -> Index:
        """Compute an index that is never negative, and return a variable that holds it."""
        if isinstance(index, int):
            return index
        self.emitter.bind(variable := Variable(name, UNBOUNDED), index)
        return variable

    def key_range(self, first: Index, last: Index) -> tuple[Index, Index]:
        """Return the first key that these rows may see, and the end of such keys."""
        attention = self.attention
        begin = substitute(attention.begin, {attention.row: self.first + first})
        return begin, substitute(attention.end, {attention.row: self.first + last})

    def each(self, start: Index = 0, count: Index | None = None) -> Iterator[Variable]:
        """Loop over the tile's rows, or over `count` of them from `start` on."""
        row = Variable("row", UNBOUNDED)
        stop = self.count if count is None else minimum(start + count, self.count)
        with self.emitter.loop(row, start, stop):
            self.emitter.bind(self.attention.row, self.first + row)
            yield row

    def neighbours(self, block: Keys, group: Index) -> list[Index]:
        """Return a key of the block for each lane of vector number `group`, or else its last."""
        places = (minimum(group * self.lanes + x, block.count - 1) for x in range(self.lanes))
        return [self.named(f"key{i}", block.origin + x) for i, x in enumerate(places)]

    def prefetch(self, operand: Scalar, along: Variable, first: Index, count: int) -> None:
        """Prefetch the keys or values that come a little after these `count` from `first` on."""
        j, known = self.attention.j, set(self.attention.loops())
        for load in loads(operand):
            if j in load.variables <= known and likely_step(load.indices[0], along) == 1:
                steps = range(0, estimate(along.extent), LINE_BYTES // load.tensor.dtype.itemsize)
                for key, step in itertools.product(range(count), steps):
                    ahead = load.substituted({j: first + key + _KEYS_AHEAD, along: step})
                    self.code.prefetch(self.emitter.address(ahead))

    def start(self) -> None:
        """Stage the queries, and reset the state. Rows that only fill the last strip are zeros."""
        emitter, code, attention = self.emitter, self.code, self.attention
        code.comment("Stage the queries")
        padded = ceil_divide(self.count, self.strip) * self.strip
        spare = self.scratch(self.queries + self.count * self.depth)
        code.clear(spare, emitter.index(4 * (padded - self.count) * self.depth))
        for start, length in ((self._shrink, 1), (self._total, 1), (self._sums, self.width)):
            code.clear(self.scratch(start, "double"), emitter.index(8 * padded * length))
        for row in self.each():
            lowest = emitter.value(WeightedExponentials(FLOAT32).start()[0])
            code.store(lowest, self.scratch(self._largest + row))
            for _ in vectors(emitter, attention.k, self.panel):
                place = self.queries + row * self.depth + emitter.first_lane(attention.k)
                code.store(emitter.value(attention.query), self.scratch(place))

    def weigh(self, row: Index, slot: Index, keys: Keys) -> None:
        """Turn the products in row `slot` of `scores` into weights, and update the state."""
        emitter, code = self.emitter, self.code
        code.comment("Take the softmax")
        scores = self.scores + slot * self.score_stride
        before = code.load(kept := self.scratch(self._largest + row), "float")
        code.store(largest := self._score(scores, keys, before), kept)

        pivot, total = code.broadcast(largest, self.panel), code.variable(self.zeros(self.panel))
        panel = Variable("panel", UNBOUNDED)
        with emitter.loop(panel, keys.first_panel, ceil_divide(keys.count, self.panel)):
            place = self.scratch(scores + panel * self.panel)
            weights = self._exponential(code.load(place, "float", self.panel), pivot)
            code.store(weights, place)
            total.set(code.binary("fadd", total.get(), weights))
        shrink = code.convert("fpext", self._exponential(before, largest), "double")
        code.store(shrink, self.scratch(self._shrink + row, "double"))
        added = code.across(total.get(), lambda a, b: code.binary("fadd", a, b))
        self._add(row, self._total + row, added)

    def add(self, row: Index, column: Index, sums: Value) -> None:
        """Take in a row's weighted sums of the block's values, from `column` on."""
        self._add(row, self._sums + row * self.width + column, sums)

    def finish(self) -> None:
        """Emit the epilogue."""
        emitter, code, n = self.emitter, self.code, self.attention.n

        def narrowed(offset: Index, width: int) -> Value:
            doubles = code.load(self.scratch(offset, "double"), "double", width)
            return code.convert("fptrunc", doubles, "float")

        code.comment("Finish the rows")
        for row in self.each():
            largest = code.load(self.scratch(self._largest + row), "float")
            total = narrowed(self._total + row, 1)
            for _ in vectors(emitter, n, self.panel):
                sums = narrowed(
                    self._sums + row * self.width + emitter.first_lane(n), emitter.width
                )
                state = enumerate((largest, total, sums))
                with emitter.knowing({result(i, FLOAT32): x for i, x in state}):
                    emitter.store(self.kernel.stores)

    def zeros(self, width: int) -> Value:
        return literal(0, "float", width)

    def _score(self, scores: Index, keys: Keys, before: Value) -> Value:
        """Replace a row's products by its scores, and return the largest of them and `before`.

        A NaN is passed over here. It reaches the total through its own weight.
        """
        emitter, code, j, width = self.emitter, self.code, self.attention.j, self.panel
        largest = code.variable(code.broadcast(before, width))

        def larger(a: Value, b: Value) -> Value:
            return code.select(code.binary("fcmp ogt", a, b), a, b)

        def score(panel: Index, *conditions: Index) -> None:
            place = self.scratch(scores + panel * width)
            value = code.variable(literal(-math.inf, "float", width))
            with (
                emitter.lanes(j, keys.origin + panel * width, width),
                emitter.knowing({PRODUCT: code.load(place, "float", width)}),
                emitter.where(conditions),
            ):
                value.set(emitter.masked(emitter.value(self.attention.score), value.get()))
            code.store(value.get(), place)
            largest.set(larger(value.get(), largest.get()))

        panel, whole = Variable("panel", UNBOUNDED), keys.count // width
        with emitter.loop(panel, keys.first_panel, whole):
            score(panel)
        if keys.count % width != 0:
            with emitter.where((keys.count % width - 1,)):
                score(whole, keys.origin + keys.count - 1 - j)
        return code.across(largest.get(), larger)

    def _exponential(self, score: Value, largest: Value) -> Value:
        operands = [(score, FLOAT32), (largest, FLOAT32)]
        return self.emitter.formula(lambda x: [exp_of_negative(x[0] - x[1])], operands)[0]

    def _add(self, row: Index, offset: Index, value: Value) -> None:
        code, place = self.code, self.scratch(offset, "double")
        shrink = code.load(self.scratch(self._shrink + row, "double"), "double")
        old, new = code.load(place, "double", value.width), code.convert("fpext", value, "double")
        code.store(code.intrinsic("fmuladd", old, code.broadcast(shrink, value.width), new), place)
