"""The online softmax of a tile of rows, whose state is kept in a thread's scratch memory.

For each block of keys, a row's products become its weights, `exp(score - largest)`. If the largest
score has risen, what the row has summed so far shrinks to match. A block is summed in float32, and
the blocks are added up in float64, so that the error does not grow with their number.
"""

import itertools
import math
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from functools import partial

from graphdsl.backends.cpu.attention.tiling import MOST_ROWS, strip_rows
from graphdsl.backends.cpu.codegen.emitter import Emitter
from graphdsl.backends.cpu.codegen.function import LINE_BYTES, Value, literal
from graphdsl.backends.cpu.codegen.loops import UNBOUNDED, vectors
from graphdsl.backends.cpu.codegen.machine import Machine
from graphdsl.backends.cpu.codegen.polynomials import exp_of_negative
from graphdsl.compiler.plan import AttentionKernel, result
from graphdsl.ir.index import Index, Variable, ceil_divide, high, minimum, substitute
from graphdsl.ir.primitives import PRODUCT
from graphdsl.ir.reducers import WeightedExponentials
from graphdsl.ir.scalar import Scalar, loads, walk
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
        self.kernel, self.attention = kernel, kernel.attention
        self.emitter = Emitter(kernel, machine)
        self.code, self.scratch = self.emitter.code, self.emitter.scratch
        self.lanes, self.strip = machine.lanes, strip_rows(machine)
        self.panel = 2 * self.lanes
        """How many keys, or columns of the values, are taken side by side."""
        self.first, self.count = Variable("rows.first", UNBOUNDED), Variable("rows", UNBOUNDED)
        self.depth = self.attention.depth
        self.width = -(-estimate(self.attention.n.extent) // self.panel) * self.panel

        self.floats = 0
        """How much scratch has been reserved."""
        most = max(int(min(high(self.attention.tile.rows), MOST_ROWS)), FEW_ROWS)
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
        code.clear(self.scratch(self._largest), emitter.index(4 * padded))
        for start, length in ((self._total, 1), (self._sums, self.width)):
            code.clear(self.scratch(start, "double"), emitter.index(8 * padded * length))
        for row in self.each():
            lowest = emitter.value(WeightedExponentials(FLOAT32).start()[0])
            code.store(lowest, self.scratch(self._largest + row))
            for _ in vectors(emitter, attention.k, self.panel):
                place = self.queries + row * self.depth + emitter.first_lane(attention.k)
                code.store(emitter.value(attention.query), self.scratch(place))

    def weigh(self, top: Index, height: int, keys: Keys) -> None:
        """Turn the products of `height` rows from `top` on into weights, and update their state."""
        emitter, code = self.emitter, self.code
        code.comment("Take the softmax")
        kept = self.scratch(self._largest + top)
        before = code.load(kept, "float", height)
        for row in self.each(top, height):
            self._score(row, self.scores + (row - top) * self.score_stride, keys)
        shrink = self._exponential(before, code.load(kept, "float", height))
        code.store(
            code.convert("fpext", shrink, "double"), self.scratch(self._shrink + top, "double")
        )
        pair = Variable("pair", UNBOUNDED)
        with emitter.loop(pair, 0, ceil_divide(minimum(self.count - top, height), 2)):
            self._exponentiate(top, [2 * pair, 2 * pair + 1], keys)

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

    def _score(self, row: Index, scores: Index, keys: Keys) -> None:
        """Replace a row's products by its scores, and raise its largest score to theirs.

        A NaN is passed over here. It reaches the total through its own weight.
        """
        emitter, code, j, width = self.emitter, self.code, self.attention.j, self.panel
        kept = self.scratch(self._largest + row)
        largest = code.variable(code.broadcast(code.load(kept, "float"), width))
        steady = {x: emitter.value(x) for x in _invariants(self.attention.score, j)}

        def larger(a: Value, b: Value) -> Value:
            return code.select(code.binary("fcmp ogt", a, b), a, b)

        def score(panel: Index, *conditions: Index) -> None:
            place = self.scratch(scores + panel * width)
            value = code.variable(literal(-math.inf, "float", width))
            with (
                emitter.lanes(j, keys.origin + panel * width, width),
                emitter.knowing({**steady, PRODUCT: code.load(place, "float", width)}),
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
        code.store(code.across(largest.get(), larger), kept)

    def _exponentiate(self, top: Index, slots: Sequence[Index], keys: Keys) -> None:
        """Replace two rows' scores by their weights. One wide vector hides `exp`'s latency."""
        code, width, panel = self.code, self.panel, Variable("panel", UNBOUNDED)
        largest = (code.load(self.scratch(self._largest + top + x), "float") for x in slots)
        pivot = code.joined(*(code.broadcast(x, width) for x in largest))
        totals = [code.variable(self.zeros(self.lanes)) for _ in slots]
        add = partial(code.binary, "fadd")
        with self.emitter.loop(panel, keys.first_panel, ceil_divide(keys.count, width)):
            starts = (self.scores + slot * self.score_stride for slot in slots)
            places = [self.scratch(start + panel * width) for start in starts]
            scores = code.joined(*(code.load(place, "float", width) for place in places))
            halves = code.split(self._exponential(scores, pivot), self.lanes)
            for place, total, *pair in zip(places, totals, halves[::2], halves[1::2], strict=True):
                code.store(code.joined(*pair), place)
                total.set(add(total.get(), add(*pair)))
        for slot, total in zip(slots, totals, strict=True):
            self._add(top + slot, self._total + top + slot, code.across(total.get(), add))

    def _exponential(self, score: Value, largest: Value) -> Value:
        operands = [(score, FLOAT32), (largest, FLOAT32)]
        return self.emitter.formula(lambda x: [exp_of_negative(x[0] - x[1])], operands)[0]

    def _add(self, row: Index, offset: Index, value: Value) -> None:
        code, place = self.code, self.scratch(offset, "double")
        shrink = code.load(self.scratch(self._shrink + row, "double"), "double")
        old, new = code.load(place, "double", value.width), code.convert("fpext", value, "double")
        code.store(code.intrinsic("fmuladd", old, code.broadcast(shrink, value.width), new), place)


def _invariants(score: Scalar, j: Variable) -> Iterator[Scalar]:
    """Yield the parts of a score that are the same for all the keys, such as its scale."""
    for node in walk(score, branches=False):
        if j not in node.variables and PRODUCT not in walk(node):
            yield node
