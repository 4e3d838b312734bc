"""Tests each patch's range, to find the results that Winograd's method would get wrong.

The method rounds relative to all the inputs under a patch, and a direct sum only relative to those
in a result's own window. The two are alike if the window holds a fair share of the patch, spread
over several inputs. So a result is trusted only if

    the sum of |x| in its window  >  2 * the root of the sum of x^2 in any window of the patch,
                                     and a fifth of the sum of |x| in any of them

where each x is scaled by its channel's weight in the filter. That fails for a window of zeros, for
one beside a far larger value, for one that a few inputs dominate, and for NaN and infinity.

A channel that dwarfs the rest would hide them from this test, though some outputs may ignore it. No
result of such a tile is trusted.
"""

from collections.abc import Sequence
from functools import reduce

from graphdsl.backends.cpu.codegen.emitter import Emitter
from graphdsl.backends.cpu.codegen.function import Value, integer, literal
from graphdsl.compiler.contraction.winograd import PIECE, pieces
from graphdsl.ir.index import Index, Variable, ceil_divide
from graphdsl.ir.primitives import TiledContract
from graphdsl.ir.scalar import Load
from graphdsl.ir.shapes import estimate

_MARGIN, _RANGE = 2, 5
_LARGEST_SHARE = 31 / 32
_UNDERFLOW = 1e-30
"""Added to a sum of squares, so that inputs whose squares vanish are not trusted."""


class RangeTest:
    """Emits the test. It keeps a pair of floats in scratch for each pixel: sum |x| and sum x^2.

    Staging calls the methods from `start_tile` to `finish_row`, which fill in the pairs. The
    template then calls `sum_along_rows` once, and `trusted_rows` for each patch.
    """

    def __init__(
        self,
        emitter: Emitter,
        contract: TiledContract,
        lanes: int,
        width: int,
        start: Index,
        staged: tuple[int, int],
    ) -> None:
        self._emitter, self._code, self._contract = emitter, emitter.code, contract
        self._size, self._lanes, self._columns = contract.tile.winograd, lanes, staged[1]
        self.width = width
        """The width of the vectors in which a pixel's channels are staged."""
        self._taps = [estimate(window.size) for window in contract.windows]
        # The transforms read whole pieces, even where the filter ends sooner.
        self._reach = [PIECE * count for count in pieces(contract.form)]
        self._pitch = 2 * staged[1] + lanes + 8
        # A vector for each pixel of the current row comes before the pairs.
        self._row_at, self._start = start, start + staged[1] * width
        self.floats = staged[1] * width + staged[0] * self._pitch

    def start_tile(self, rows: Index) -> None:
        """Clear the pairs, because staging does not visit the padding."""
        self._code.clear(self._pair(0, 0), self._emitter.index(4 * rows * self._pitch))
        self._by_lane = self._code.variable(literal(0, "float", self.width))
        depth = estimate(self._contract.depth)
        if rest := depth % self._lanes:  # A narrow vector takes several instructions to load.
            self._last_weights = self._code.widen(self._weights(depth - rest, rest), self.width)

    def start_pixel(self) -> None:
        self._sizes = self._code.variable(literal(-0.0, "float", self.width))  # Adding -0 is free.

    def add(self, inputs: Value, first_channel: Index) -> None:
        """Accumulate a vector of one pixel's inputs, which has zeros after the last channel."""
        code, is_whole = self._code, self._emitter.width == self._lanes
        weights = self._weights(first_channel, self._lanes) if is_whole else self._last_weights
        sizes = code.intrinsic("fabs", inputs)
        self._sizes.set(code.intrinsic("fmuladd", sizes, weights, self._sizes.get()))

    def finish_pixel(self, column: Index) -> None:
        self._code.store(self._sizes.get(), self._lanes_of(column))

    def finish_row(self, row: Index, first: Index, end: Index) -> None:
        """Reduce each pixel's lanes to a pair. Doing so during staging would stall its loads.

        Channels that share a lane are added before squaring, which makes the test stricter.
        """
        code = self._code
        with self._emitter.loop(column := Variable("column", self._columns), first, end):
            sizes = code.load(self._lanes_of(column), "float", self.width)
            self._by_lane.set(code.binary("fadd", self._by_lane.get(), sizes))
            pairs = code.interleave(sizes, code.binary("fmul", sizes, sizes))
            code.store(self._fold(pairs, "fadd"), self._pair(row, column))

    def has_dominant_channel(self) -> Value:
        """Emit whether one channel dwarfs the rest. Channels that share a lane count as one."""
        code, by_lane = self._code, self._by_lane.get()
        if self._contract.depth == 1:
            return literal(False, "i1")
        lanes = [code.pick(by_lane, [lane]) for lane in range(self.width)]
        total = reduce(lambda a, b: code.binary("fadd", a, b), lanes)
        largest = reduce(lambda a, b: code.intrinsic("maxnum", a, b), lanes)
        limit = code.binary("fmul", total, literal(_LARGEST_SHARE, "float"))
        return code.binary("fcmp ogt", largest, limit)

    def sum_along_rows(self, rows: Index, columns: Index) -> None:
        """Replace each pair by the sum over one row of the window that starts at its pixel."""
        emitter, step = self._emitter, self._lanes // 2
        row, vector = Variable("row", rows), Variable("vector", ceil_divide(columns, step))
        with emitter.loop(row), emitter.loop(vector):
            places = [self._pair(row, vector * step + x) for x in range(self._reach[1])]
            terms = [self._code.load(place, "float", self._lanes) for place in places]
            self._code.store(self._window(terms, self._taps[1]), places[0])

    def trusted_rows(self, corner: tuple[Index, Index], columns: Index) -> Value:
        """Return a mask with a bit set for each row of the patch at `corner` that passes.

        Only the patch's first `columns` columns are in the picture, and need to pass.
        """
        code, size = self._code, self._size
        width = 2 << (size - 1).bit_length()
        lines = [
            code.load(self._pair(corner[0] + y, corner[1]), "float", width)
            for y in range(size - 1 + self._reach[0])
        ]
        # The lines that every window has are added first, and only once.
        shared = lines[size - 1 : self._taps[0]]
        core = [self._window(shared, len(shared))] if shared else []
        windows = []
        for y in range(size):
            own = [x for x in lines[y : y + self._taps[0]] if x not in shared]
            beyond = lines[y + self._taps[0] : y + self._reach[0]]
            windows.append(self._window([*core, *own, *beyond], len(core + own)))

        # As unsigned integers, floats with no sign keep their order, and NaN is the largest.
        bits = (code.convert("bitcast", window, "i32") for window in windows)
        largest = reduce(lambda a, b: code.intrinsic("umax", a, b), bits)
        largest = code.pick(largest, [min(x, 2 * size - 2 + x % 2) for x in range(width)])
        largest = code.convert("bitcast", self._fold(largest, "umax"), "float")
        margin, underflow = literal(_MARGIN**2, "float"), literal(_UNDERFLOW, "float")
        needed = code.intrinsic("fmuladd", code.pick(largest, [1]), margin, underflow)
        least = code.binary("fmul", code.pick(largest, [0]), literal(1 / _RANGE, "float"))
        least = code.binary("fmul", least, least)
        needed = code.select(code.binary("fcmp ogt", least, needed), least, needed)
        if self._taps == self._reach:  # A patch of zeros gives zeros, and these sums show one.
            # Padding is not weighed, so a filter that needs direct sums has to fail here too.
            zero_or_nan = code.binary("fmul", self._weights(0, 1), literal(0, "float"))
            is_empty = code.binary("fcmp oeq", code.pick(largest, [0]), zero_or_nan)
            needed = code.select(is_empty, literal(-1, "float"), needed)
        needed = code.broadcast(needed, width)

        # The even lanes hold the sums of |x|.
        wanted = code.binary("lshr", integer(0x55), self._emitter.index(8 - 2 * columns))
        trusted = integer(0)
        for y, window in enumerate(windows):
            passes = code.binary("fcmp ogt", code.binary("fmul", window, window), needed)
            mask = code.binary("and", code.bitmask(passes), wanted)
            bit = code.select(code.binary("icmp eq", mask, wanted), integer(1 << y), integer(0))
            trusted = code.binary("or", trusted, bit)
        return trusted

    def _weights(self, first_channel: Index, count: int) -> Value:
        first = self._contract.filters[1]
        place = self._emitter.address(Load(first.tensor, (first.indices[0] + first_channel,)))
        return self._code.load(place, "float", count)

    def _window(self, terms: Sequence[Value], taps: int) -> Value:
        """Add up vectors of pairs. Beyond the first `taps` of them, only the squares count."""
        code, width = self._code, terms[0].width
        squares = code.assemble([literal(lane % 2, "float") for lane in range(width)])
        terms = [*terms[:taps], *(code.binary("fmul", x, squares) for x in terms[taps:])]
        return reduce(lambda a, b: code.binary("fadd", a, b), terms)

    def _fold(self, pairs: Value, operation: str) -> Value:
        """Combine a vector of pairs into one pair."""
        code = self._code
        while (half := pairs.width // 2) > 1:
            halves = (code.pick(pairs, range(start, start + half)) for start in (0, half))
            pairs = (code.binary if operation == "fadd" else code.intrinsic)(operation, *halves)
        return pairs

    def _lanes_of(self, column: Index) -> Value:
        return self._emitter.scratch(self._row_at + column * self.width)

    def _pair(self, row: Index, column: Index) -> Value:
        return self._emitter.scratch(self._start + row * self._pitch + 2 * column)
