"""A contraction's innermost loops: a strip of pixels times a block of channels, in registers."""

import functools
import itertools
from collections.abc import Iterator, Sequence
from dataclasses import dataclass

from graphdsl.backends.cpu.codegen.emitter import Emitter
from graphdsl.backends.cpu.codegen.function import (
    LINE_BYTES,
    Cell,
    Value,
    integer,
    literal,
    register_type,
)
from graphdsl.backends.cpu.codegen.loops import UNBOUNDED
from graphdsl.backends.cpu.contraction.filters import Filter
from graphdsl.backends.cpu.contraction.multipliers import Multiplier
from graphdsl.backends.cpu.contraction.tiling import CpuTile
from graphdsl.ir.index import Index, Variable, ceil_divide, high, minimum
from graphdsl.ir.reducers import PRODUCTS_IN_RUN

_UNROLLED_PRODUCTS = 96
"""A loop body with about this many multiply-adds makes the loop's own cost negligible."""


@dataclass(frozen=True)
class SumLoops:
    """The loops that a microkernel sums over: rows and columns of taps, and input channels.

    `down`, `across` and `along_depth` are the input's strides along those loops, in elements.
    """

    taps: tuple[Index, Index]
    filter_columns: Index
    """The taps in a row of the packed filter. A transposed convolution may use fewer."""
    depth: Index
    down: Index
    across: Index
    along_depth: Index = 1

    @property
    def is_joined(self) -> bool:
        """Whether the taps of a row lie end to end, and so are one long run of channels."""
        return self.across == self.depth * self.along_depth


class FilterPrefetch:
    """Cursors that prefetch a filter from each of `starts` on, a share in each of `strips`."""

    def __init__(self, starts: Sequence[Filter], strips: int = 1) -> None:
        self._code, self._itemsize = starts[0].emitter.code, starts[0].dtype.itemsize
        self._cursors, self._strips = [self._code.variable(x.address) for x in starts], strips

    def advance(self, consumed: int) -> None:
        """Prefetch one strip's share, for a strip that reads `consumed` elements of a block."""
        code, share = self._code, -(-consumed * self._itemsize // self._strips)
        for cursor in self._cursors:
            pointer = cursor.get()
            for line in range(0, share, LINE_BYTES):
                code.prefetch(code.offset(pointer, "i8", integer(line)))
            cursor.set(code.offset(pointer, "i8", integer(share)))


class Microkernel:
    """Emits the multiply-adds for a strip of pixels and the first `channels` of a block.

    Vector lanes normally run along output channels. If `tile.is_along_depth` they run along K
    instead, and `store` adds them up.
    """

    def __init__(
        self, emitter: Emitter, tile: CpuTile, multiplier: Multiplier, channels: int
    ) -> None:
        self._multiplier, lanes = multiplier, multiplier.lanes
        self._emitter, self._code, self._tile, self._lanes = emitter, emitter.code, tile, lanes
        self._spread = tile.sums_per_pixel // tile.channels
        self.vectors = -(-channels * self._spread // lanes)
        self._widths = [lanes] * self.vectors
        # Some cores do a 512-bit vector as two halves, and none is slower with only one.
        is_plain = tile.run == 1 and not tile.winograd and not multiplier.is_exact
        if lanes == 16 and 0 < channels % lanes <= 8 and is_plain:
            self._widths[-1] = lanes // 2

    def multiply(
        self,
        inputs: Sequence[Value],
        blocks: Sequence[Filter],
        loops: SumLoops,
        ahead: FilterPrefetch | None = None,
        *,
        unroll: bool = True,
    ) -> list[list[Value]]:
        """Emit the loops, and return the vectors of sums for each pixel.

        `inputs` has the address of each pixel's first input. If there are several `blocks` of the
        filter, their channels lie side by side in the sums.
        """
        sums = self.zeros(len(inputs))
        count = max(min(_UNROLLED_PRODUCTS // (len(inputs) * self.vectors), 4), 1) if unroll else 1
        steps = loops.taps[0] * loops.taps[1] * loops.depth // self._tile.run
        cells = [cell for cells in sums for cell in cells]
        kahan = _KahanSum(self._emitter, cells, 0 if self._multiplier.is_exact else steps)
        for input_offset, filter_offset in self._steps(loops, count, ahead, kahan):
            self._step(sums, inputs, input_offset, blocks, filter_offset)
        kahan.finish()
        return [[cell.get() for cell in cells] for cells in sums]

    def zeros(self, pixels: int) -> list[list[Cell]]:
        """Return the registers for each pixel's sums, which start at 0."""
        zeros = [literal(0, self._multiplier.element, width) for width in self._widths]
        return [[self._code.variable(zero) for zero in zeros] for _ in range(pixels)]

    def marked_steps(
        self, sums: list[list[Cell]], inputs: Sequence[Value], filter: Filter, mask: Value
    ) -> None:
        """Take the steps, of 64 in a row, whose bits are set in the word at the address `mask`."""
        with self._emitter.bits(step := Variable("step", 64), self._code.load(mask, "i64")):
            self._step(sums, inputs, step, [filter], step * self._tile.channels)

    def _step(
        self,
        sums: list[list[Cell]],
        inputs: Sequence[Value],
        input_offset: Index,
        blocks: Sequence[Filter],
        filter_offset: Index,
    ) -> None:
        """Add the outer product of each pixel's input and one row of the filter to `sums`.

        Whichever of the two has fewer vectors is held in registers, and the other streams through
        one. The loads are volatile, as sharing them with another step would spill the sums.
        """
        code, emitter, lanes, multiplier = self._code, self._emitter, self._lanes, self._multiplier
        offset, holds_inputs = emitter.index(input_offset), len(inputs) < self.vectors

        @functools.cache
        def input(pixel: int) -> Value:
            place = code.offset(inputs[pixel], register_type(multiplier.input), offset)
            value = code.load(place, multiplier.element, self._spread, volatile=True)
            value = code.broadcast(value, lanes)
            is_mixed = len(set(self._widths)) > 1  # Or LLVM would broadcast the half again.
            return code.fence(value) if is_mixed else value

        @functools.cache
        def weights(vector: int) -> Value:
            block, number = divmod(vector, self.vectors // len(blocks))
            place = blocks[block].after(filter_offset + lanes * multiplier.run * number)
            row = place.load(self._widths[vector] * multiplier.run, volatile=holds_inputs)
            return code.reinterpret(row, multiplier.element)

        pairs = list(itertools.product(range(len(inputs)), range(self.vectors)))
        if holds_inputs:
            pairs.sort(key=lambda pair: pair[1])
        for number in range(min(len(inputs), self.vectors)):
            (input if holds_inputs else weights)(number)
        for pixel, vector in pairs:
            cell, factor = sums[pixel][vector], weights(vector)
            part = code.pick(input(pixel), range(factor.width))
            cell.set(multiplier.accumulate(code, part, factor, cell.get()))

    def store(self, sums: Value, pixel: Value, vector: Index) -> None:
        """Store one vector of sums at `pixel`, an array with one sum for each channel."""
        code, step = self._code, self._lanes // self._spread
        while self._spread > 1 and (half := sums.width // 2) > 0:
            halves = (code.pick(sums, range(start, start + half)) for start in (0, half))
            sums = code.binary("add" if self._multiplier.is_exact else "fadd", *halves)
        code.store(sums, code.offset(pixel, sums.element, self._emitter.index(vector * step)))

    def _steps(
        self, loops: SumLoops, unroll: int, ahead: FilterPrefetch | None, kahan: "_KahanSum"
    ) -> Iterator[tuple[Index, Index]]:
        """Loop over taps and input channels, yielding offsets into the input and the filter."""
        emitter, run, channels = self._emitter, self._tile.run, self._tile.channels
        (rows, columns), is_joined = loops.taps, loops.is_joined
        length = (columns if is_joined else 1) * loops.depth // run
        is_short = (
            unroll > 1
            and isinstance(columns, int)
            and isinstance(length, int)
            and columns * length <= 12
        )
        copies = columns if is_short and not is_joined and isinstance(columns, int) else 1
        y, x, group = (Variable(name, UNBOUNDED) for name in ("tap.y", "tap.x", "k.group"))

        def unrolled(first: Index, count: int) -> Iterator[tuple[Index, Index]]:
            if ahead and count:
                ahead.advance(copies * count * run * channels)
            for column in (x * copies + copy for copy in range(copies)):
                input = y * loops.down + column * loops.across
                filter = (y * loops.filter_columns + column) * loops.depth
                for k in ((first + step) * run for step in range(count)):
                    yield input + k * loops.along_depth, (filter + k) * channels

        with emitter.loop(y, 0, rows), emitter.loop(x, 0, 1 if is_joined else columns // copies):
            if isinstance(length, int) and length < 2 * unroll + (unroll > 1):
                yield from unrolled(0, length)
                kahan.count(copies * length)
                return
            for start, stop in kahan.runs(length // unroll, copies * unroll):
                with emitter.loop(group, start, stop):
                    yield from unrolled(group * unroll, unroll)
            rest = length % unroll
            if isinstance(rest, int):
                yield from unrolled(length - rest, rest)
            else:
                with emitter.loop(group, length // unroll * unroll, length):
                    yield from unrolled(group, 1)


class _KahanSum:
    """Compensated summation, which keeps a long sum's error from growing with its length.

    After each run of steps, the sums in registers are added to totals in memory. The rounding error
    of that addition stays in the registers, as the start of the next run. For a sum that is known
    to be short, or exact, none of this is emitted.
    """

    def __init__(self, emitter: Emitter, sums: Sequence[Cell], steps: Index) -> None:
        self._emitter, self._code, self._sums = emitter, emitter.code, sums
        self._excess = steps - 2 * PRODUCTS_IN_RUN - 1
        if high(self._excess) >= 0:
            self._steps = self._code.variable(integer(0))
            with emitter.where((self._excess,)):
                self._totals = [self._code.variable(cell.like) for cell in sums]

    def runs(self, count: Index, steps: int) -> Iterator[tuple[Index, Index]]:
        """Cut `count` iterations, of `steps` steps each, into runs, and yield each one's bounds."""
        most = max(PRODUCTS_IN_RUN // steps, 1)
        if high(self._excess) < 0 or high(count) <= most:
            yield 0, count
            self.count((count + 1) * steps)
            return
        with self._emitter.loop(run := Variable("k.run", ceil_divide(count, most))):
            yield run * most, minimum((run + 1) * most, count)
            self.count(minimum(most, count - run * most) * steps)

    def count(self, steps: Index) -> None:
        """Record that `steps` steps were taken, and update the totals if that ends a run."""
        code = self._code
        for _ in self._if_long():
            self._steps.set(
                taken := code.binary("add", self._steps.get(), self._emitter.index(steps))
            )
            with code.when(code.binary("icmp sge", taken, integer(PRODUCTS_IN_RUN * 3 // 4))):
                self._steps.set(integer(0))
                for cell, total in zip(self._sums, self._totals, strict=True):
                    before, part = self._read(total), cell.get()
                    total.set(after := code.binary("fadd", before, part))
                    rest = code.binary("fadd", code.binary("fsub", before, after), part)
                    # Once a total is infinite, the rest is NaN or of the other sign.
                    is_finite = code.binary("fcmp oeq", code.binary("fsub", rest, rest), cell.like)
                    cell.set(code.select(is_finite, rest, cell.like))

    def finish(self) -> None:
        """Add the totals back, so that the registers hold the complete sums."""
        for _ in self._if_long():
            for cell, total in zip(self._sums, self._totals, strict=True):
                cell.set(self._code.binary("fadd", self._read(total), cell.get()))

    def _if_long(self) -> Iterator[None]:
        if high(self._excess) >= 0:
            with self._emitter.where((self._excess,)):
                yield

    def _read(self, total: Cell) -> Value:
        """Load a total as volatile, so that it stays in memory and takes no register."""
        return self._code.load(total.pointer, total.like.element, total.like.width, volatile=True)
