"""A contraction's innermost loops: a strip of pixels times a block of channels, in registers."""

from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from graphdsl.backends.cpu.emitter import Emitter
from graphdsl.backends.cpu.function import Cell, Value, integer, literal
from graphdsl.ir.index import Index, Variable
from graphdsl.ir.primitives import Tile

_UNBOUNDED = 2**62
"""The extent of a counter whose loop is given its bounds."""
_LINE_BYTES = 64
_UNROLLED_PRODUCTS = 96
"""About so many multiply-adds make the cost of the loop round them negligible."""


@dataclass(frozen=True)
class Walk:
    """The taps and the input channels to sum over. Steps are in floats of the input."""

    taps: tuple[Index, Index]
    filter_columns: Index
    """Taps in a row of the packed filter, of which a transposed convolution may use fewer."""
    depth: Index
    down: Index
    across: Index
    along_depth: Index = 1


@dataclass(frozen=True)
class Lookahead:
    """Fetches the filter that is needed next, spread over all the strips that use this one."""

    pointer: Cell
    strips: int


class Multiplier:
    """With `tile.run` above 1, lanes run along K, and each sum still has to be added across."""

    def __init__(self, emitter: Emitter, tile: Tile, lanes: int, channels: int) -> None:
        """Only the block's first `channels` are computed."""
        self._emitter, self._code, self._tile, self._lanes = emitter, emitter.code, tile, lanes
        self.vectors = -(-channels * tile.run // lanes)
        self._widths = [lanes] * self.vectors
        # Some cores do a 512-bit vector as two halves, and none is slower with only one.
        if lanes == 16 and 0 < channels % lanes <= 8 and tile.run == 1 and not tile.winograd:
            self._widths[-1] = lanes // 2

    def multiply(
        self,
        inputs: Sequence[Value],
        filter: Value,
        walk: Walk,
        ahead: Lookahead | None = None,
        *,
        unroll: bool = True,
    ) -> list[list[Value]]:
        """For each pixel, given by the address of its first input, its vectors of sums."""
        code, emitter, lanes = self._code, self._emitter, self._lanes
        sums = [[code.variable(literal(0, "float", x)) for x in self._widths] for _ in inputs]
        count = max(min(_UNROLLED_PRODUCTS // (len(inputs) * self.vectors), 4), 1) if unroll else 1
        for input_offset, filter_offset in self._steps(walk, count, ahead):
            places = (emitter.index(filter_offset + lanes * i) for i in range(self.vectors))
            filters = [
                code.load(code.offset(filter, "float", place), "float", width)
                for place, width in zip(places, self._widths, strict=True)
            ]
            offset = emitter.index(input_offset)
            for cells, pixel in zip(sums, inputs, strict=True):
                # Neighbouring taps overlap, and sharing their loads would spill the sums.
                input = code.load(
                    code.offset(pixel, "float", offset), "float", self._tile.run, anew=True
                )
                input = code.broadcast(input, lanes)
                if len(set(self._widths)) > 1:  # Or LLVM would broadcast the half again.
                    input = code.intrinsic("arithmetic.fence", input)
                for cell, factor in zip(cells, filters, strict=True):
                    part = code.pick(input, range(factor.width))
                    cell.set(code.intrinsic("fmuladd", part, factor, cell.get()))
        return [[cell.get() for cell in cells] for cells in sums]

    def store(self, sums: Value, pixel: Value, vector: Index) -> None:
        """Put one finished vector among a pixel's sums, which are a float for each channel."""
        code, step = self._code, self._lanes // self._tile.run
        while self._tile.run > 1 and (half := sums.width // 2) > 0:
            halves = (code.pick(sums, range(start, start + half)) for start in (0, half))
            sums = code.binary("fadd", *halves)
        code.store(sums, code.offset(pixel, "float", self._emitter.index(vector * step)))

    def _steps(
        self, walk: Walk, unroll: int, ahead: Lookahead | None
    ) -> Iterator[tuple[Index, Index]]:
        """Visit taps and input channels, and yield their offsets in the input and the filter."""
        emitter, run, channels = self._emitter, self._tile.run, self._tile.channels
        rows, columns = walk.taps
        # Where the taps of a row lie end to end, they are one long run of channels.
        is_joined = walk.across == walk.depth * walk.along_depth
        length = (columns if is_joined else 1) * walk.depth // run
        is_short = (
            unroll > 1
            and isinstance(columns, int)
            and isinstance(length, int)
            and columns * length <= 12
        )
        copies = columns if is_short and not is_joined and isinstance(columns, int) else 1
        y, x, group = (Variable(name, _UNBOUNDED) for name in ("tap.y", "tap.x", "k.group"))

        def some(first: Index, count: int) -> Iterator[tuple[Index, Index]]:
            self._prefetch(ahead, 4 * copies * count * run * channels)
            for column in (x * copies + copy for copy in range(copies)):
                input = y * walk.down + column * walk.across
                filter = (y * walk.filter_columns + column) * walk.depth
                for k in ((first + step) * run for step in range(count)):
                    yield input + k * walk.along_depth, (filter + k) * channels

        with emitter.loop(y, 0, rows), emitter.loop(x, 0, 1 if is_joined else columns // copies):
            if isinstance(length, int) and length < 2 * unroll + (unroll > 1):
                yield from some(0, length)
                return
            with emitter.loop(group, 0, length // unroll):
                yield from some(group * unroll, unroll)
            rest = length % unroll
            if isinstance(rest, int):
                yield from some(length - rest, rest)
            else:
                with emitter.loop(group, length // unroll * unroll, length):
                    yield from some(group, 1)

    def _prefetch(self, ahead: Lookahead | None, consumed: int) -> None:
        if ahead and consumed:
            code, pointer, share = self._code, ahead.pointer.get(), -(-consumed // ahead.strips)
            for line in range(0, share, _LINE_BYTES):
                code.prefetch(code.offset(pointer, "i8", integer(line)))
            ahead.pointer.set(code.offset(pointer, "i8", integer(share)))
