"""The template that computes a convolution or a matrix product directly, as sums of products.

A tile's pixels are taken a strip at a time. The microkernel accumulates a strip in registers, and
the epilogue follows at once. A table holds the input address of each span of pixels, so a strip may
wrap from one row to the next. An input with no prologue and suitable strides is read in place, and
any other is staged.
"""

import contextlib
from collections.abc import Callable, Iterator
from functools import partial

from graphdsl.backends.cpu.codegen.function import Cell, Value, integer, register_type
from graphdsl.backends.cpu.codegen.machine import Machine
from graphdsl.backends.cpu.contraction.epilogue import Epilogue, Pixel, is_short_epilogue
from graphdsl.backends.cpu.contraction.filters import Filter
from graphdsl.backends.cpu.contraction.fixed_point import FixedPointRow
from graphdsl.backends.cpu.contraction.microkernel import FilterPrefetch, Microkernel
from graphdsl.backends.cpu.contraction.multipliers import as_floats
from graphdsl.backends.cpu.contraction.quantized import QuantizedBlock
from graphdsl.backends.cpu.contraction.staging import Strides
from graphdsl.backends.cpu.contraction.streaming import STREAMED_SUMS, Streaming
from graphdsl.backends.cpu.contraction.template import Template, whole_lines
from graphdsl.backends.cpu.contraction.tiling import STREAMED_ROWS
from graphdsl.compiler.passes.loops import is_denser_along
from graphdsl.compiler.plan import ContractKernel
from graphdsl.ir.index import (
    Index,
    Variable,
    ceil_divide,
    high,
    low,
    minimum,
    substitute,
    variables,
)
from graphdsl.ir.scalar import Load, at, loads
from graphdsl.ir.shapes import estimate, extents, volume

_FEW_PLANES, _SHORT_SUM = 4, 192


class Direct(Template):
    def __init__(self, kernel: ContractKernel, machine: Machine) -> None:
        super().__init__(kernel, machine)
        contract, tile = self.contract, self.tile
        down, across = contract.windows
        rows, columns = down.span(tile.rows), across.span(tile.columns)
        # A few input channels in separate planes (NCHW) are not worth interleaving.
        self._is_planar = (
            tile.run == 1
            and high(contract.depth) <= _FEW_PLANES
            and is_denser_along(loads(contract.input), contract.positions[1], contract.k)
        )
        self._in_place = self._strides_in_place()
        columns = whole_lines(columns) if self._is_planar else columns
        self.footprint = rows, columns
        planar = Strides(columns, 1, rows * columns)
        staged = planar if self._is_planar else Strides(columns * self.depth, self.depth)
        self.strides = self._in_place or staged
        self._spans = ceil_divide(self.columns, tile.span)
        if not tile.wraps:
            self._spans = ceil_divide(self.columns, tile.strip) * tile.strip
        self._pixels = self.rows * self._spans * tile.span
        self.most_strips = -(-tile.rows * tile.columns // tile.strip)
        # With a short sum, passing it through memory would be a fair share of the work.
        is_short = estimate(*extents(contract.taps), contract.depth) <= _SHORT_SUM
        is_row = not tile.wraps and not tile.is_along_depth
        self._finishes_in_registers = is_short and is_row and is_short_epilogue(kernel)
        # Scratch holds the table, one strip's sums, a widened block and the staged input.
        self._sums_at = whole_lines(2 * (tile.rows * tile.columns + tile.strip))
        sums = max(tile.strip, STREAMED_SUMS * tile.streams) * tile.channels
        self._widened_at = self._sums_at + whole_lines(as_floats(sums, tile.types.sums))
        self._widens = tile.filter_type != self.multiplier.filter and self.most_strips > 1
        self._widens |= tile.quantization is not None
        weights = volume(extents(contract.taps)) * self.depth * tile.channels
        block = as_floats(weights, self.multiplier.filter)
        self._staged_at = self._widened_at + (whole_lines(block) if self._widens else 0)
        self.scratch_floats = self._staged_at + (
            0 if self._in_place else as_floats(rows * columns * self.depth, self.multiplier.input)
        )
        self._fixed = None
        has_one_row = tile.streams and low(self.columns) <= 1
        if has_one_row and self.strides.k == 1 and FixedPointRow.suits(self):
            self._fixed = FixedPointRow(self, start := whole_lines(self.scratch_floats))
            self.scratch_floats = start + self._fixed.scratch_floats

    def prepare_tile(self) -> None:
        self._list_spans()
        if not self._in_place:
            down, across = self.contract.windows
            stage = self.stage.planes if self._is_planar else self.stage.pixels
            stage(self._staged_at, (down.span(self.rows), across.span(self.columns)), self.strides)
        if self._fixed:
            with self.emitter.where((1 - self.columns,)):
                self._fixed.convert(self._span(0))

    def compute_item(self) -> None:
        if not self.tile.streams:
            super().compute_item()
            return
        with self.emitter.where((STREAMED_ROWS - self.columns,)):
            streaming = Streaming(self, self._sums_at, self._fixed)
            streaming.compute_item(self._span, self.sum_loops(self.strides))
        if high(self.columns) > STREAMED_ROWS:
            with self.emitter.where((self.columns - STREAMED_ROWS - 1,)):
                super().compute_item()

    def compute_block(self, epilogue: Epilogue) -> None:
        tile = self.tile
        microkernel = Microkernel(self.emitter, tile, self.multiplier, epilogue.count)
        filter, ahead = self.block_for_strips()
        finish = self.finisher(microkernel, epilogue)
        with self.each_strip() as strip:
            self.prefetch.pixels(epilogue, strip * tile.strip, tile.strip)
            self.code.comment(f"Multiply {tile.strip} pixels by {epilogue.count} channels")
            loops = self.sum_loops(self.strides)
            finish(strip, microkernel.multiply(self.inputs(strip), [filter], loops, ahead))

    def block_for_strips(self) -> tuple[Filter, FilterPrefetch | None]:
        """Return this item's block of the filter, and a cursor that prefetches the next.

        A narrow block that several strips read is widened first, as widening it in registers would
        take a share of the ports that multiply.
        """
        if self.tile.quantization:
            codes = QuantizedBlock(self, self.block)
            return codes.widened(self._widened_at), codes.prefetch_next(self.most_strips)
        first, tile, taps = self.contract.filter, self.tile, volume(extents(self.contract.taps))
        block = self.filter_block(first, taps, self.block)
        ahead = self.prefetch.filter(first, block, taps, self.most_strips)
        if self._widens:
            steps = taps * (self.depth // tile.run)
            block = block.widened(steps, tile.channels * tile.run, self._widened_at)
        return block, ahead

    @contextlib.contextmanager
    def each_strip(self) -> Iterator[Variable]:
        strip = Variable("strip", self.most_strips)
        with self.emitter.loop(strip, 0, ceil_divide(self._pixels, self.tile.strip)):
            yield strip

    def finisher(
        self, microkernel: Microkernel, epilogue: Epilogue
    ) -> Callable[[Variable, list[list[Value]]], None]:
        """Return a function that applies the epilogue to a strip's sums. Strips come in order."""
        next_pixel = self.code.variable(integer(0)), self.code.variable(integer(0))
        finish = self._finish_wrapping if self.tile.wraps else self._finish_in_row
        return partial(finish, microkernel, epilogue, next_pixel)

    def _finish_in_row(
        self,
        microkernel: Microkernel,
        epilogue: Epilogue,
        next_pixel: tuple[Cell, Cell],
        strip: Variable,
        sums: list[list[Value]],
    ) -> None:
        """Finish a strip that lies in one row. Past the row's end, it repeats the last pixel."""
        self.code.comment("Apply the epilogue")
        size = self.tile.strip
        row, first = (0, strip * size) if self.tile.rows == 1 else self._advance(*next_pixel, size)
        y, x, count = self.origin[0] + row, self.origin[1] + first, self.columns - first
        if self._finishes_in_registers:
            epilogue.apply_to_registers(y, [x + minimum(i, count - 1) for i in range(size)], sums)
            return
        self._store(microkernel, sums)
        with self.emitter.loop(step := Variable("pixel", size), 0, minimum(size, count)):
            epilogue.apply(Pixel(y, x + step, self._sums(step)))

    def _finish_wrapping(
        self,
        microkernel: Microkernel,
        epilogue: Epilogue,
        next_pixel: tuple[Cell, Cell],
        strip: Variable,
        sums: list[list[Value]],
    ) -> None:
        self.code.comment("Apply the epilogue")
        emitter, size = self.emitter, self.tile.strip
        self._store(microkernel, sums)
        count = minimum(size, self._pixels - strip * size)
        with emitter.loop(step := Variable("pixel", size), 0, count):
            row, column = self._advance(*next_pixel, 1)
            y, x = self.origin[0] + row, self.origin[1] + column
            with emitter.where((self.columns - 1 - column,) if self.tile.span > 1 else ()):
                epilogue.apply(Pixel(y, x, self._sums(step)))

    def _store(self, microkernel: Microkernel, sums: list[list[Value]]) -> None:
        for pixel, values in enumerate(sums):
            for vector, value in enumerate(values):
                microkernel.store(value, self._sums(pixel), vector)

    def _sums(self, pixel: Index) -> Value:
        return self.scratch_of(self.tile.types.sums, self._sums_at, pixel * self.tile.channels)

    def inputs(self, strip: Variable) -> list[Value]:
        """Return the address of the first input that each of a strip's pixels reads."""
        code, span, spans = self.code, self.tile.span, self.tile.strip // self.tile.span
        step = self.contract.windows[1].stride * self.strides.column
        starts = [self._span(strip * spans + i) for i in range(spans)]
        offsets = [self.emitter.index(pixel * step) for pixel in range(span)]
        element = register_type(self.multiplier.input)
        return [code.offset(start, element, offset) for start in starts for offset in offsets]

    def _span(self, number: Index) -> Value:
        return self.code.load(self.scratch(number, "ptr"), "ptr")

    def _advance(self, next_row: Cell, next_column: Cell, step: int) -> tuple[Index, Index]:
        """Return the next pixel's row and column. Counting is cheaper than dividing by a width."""
        code, emitter = self.code, self.emitter
        row, column = Variable("row", self.tile.rows), Variable("column", self.tile.columns)
        emitter.bind(row, y := next_row.get())
        emitter.bind(column, x := next_column.get())
        following = code.binary("add", x, integer(step))
        wraps = code.binary("icmp eq", following, emitter.index(self._spans * self.tile.span))
        next_column.set(code.select(wraps, integer(0), following))
        next_row.set(code.binary("add", y, code.convert("zext", wraps, "i64")))
        return row, column

    def _strides_in_place(self) -> Strides | None:
        """Return the input's strides if the microkernel can read it unstaged, or else None."""
        contract, input = self.contract, self.contract.input
        is_plain = isinstance(input, Load) and input.tensor.dtype == self.multiplier.input
        # A span that passes the end of a row would read outside the tensor.
        is_ragged = contract.pixels[1].extent % self.tile.span != 0
        if not is_plain or is_ragged or self.tile.depth != contract.depth:
            return None
        (offset,) = input.indices
        row, column, k = (
            substitute(offset, {x: x + 1}) - offset for x in (*contract.positions, contract.k)
        )
        down, across = contract.windows
        row = 0 if down.size == 1 else row
        column = 0 if across.size == 1 and self.tile.span == 1 else column
        is_near = k == 1 or self._is_planar or contract.depth == 1
        return (
            Strides(row, column, k)
            if is_near and not any(map(variables, (row, column, k)))
            else None
        )

    def _list_spans(self) -> None:
        """Fill the table at the start of scratch with the input address of each span."""
        code, emitter, contract, tile = self.code, self.emitter, self.contract, self.tile
        code.comment("Point at the first input under each span")
        down, across = contract.windows
        row, span = (
            Variable("row", tile.rows),
            Variable("span", -(-tile.columns // tile.strip) * tile.strip),
        )
        first = span * tile.span if tile.wraps else minimum(span, self.columns - 1)
        with emitter.loop(row, 0, self.rows), emitter.loop(span, 0, self._spans):
            if self._in_place:
                y, x = contract.pixels
                emitter.bind(y, self.origin[0] + row)
                emitter.bind(x, self.origin[1] + first)
                corner = (y.index * down.stride, x.index * across.stride, 0)
                input = at(contract.input, (*contract.positions, contract.k), corner)
                assert isinstance(input, Load)
                pointer = emitter.address(input)
            else:
                steps = row * down.stride, first * across.stride
                offset = steps[0] * self.strides.row + steps[1] * self.strides.column
                pointer = self.scratch_of(self.multiplier.input, self._staged_at, offset)
            code.store(pointer, self.scratch(row * self._spans + span, "ptr"))
        # The last strip's spare spans repeat the last, so storing their results does no harm.
        last = self._span(self.rows * self._spans - 1)
        for spare in range(tile.strip // tile.span - 1 if tile.wraps else 0):
            code.store(last, self.scratch(self.rows * self._spans + spare, "ptr"))
