"""The direct template for convolutions and matrix products.

It multiplies a strip of pixels in registers, and applies the epilogue while the sums are fresh. A table
gives the place of each span of pixels, so a strip may run over the end of a row. An input that needs no
loader and lies well is read in place.
"""

from graphdsl.backends.cpu.epilogue import Epilogue
from graphdsl.backends.cpu.function import integer
from graphdsl.backends.cpu.machine import Machine
from graphdsl.backends.cpu.multiplier import Multiplier
from graphdsl.backends.cpu.template import Template, whole_lines
from graphdsl.compiler.loops import is_denser_along
from graphdsl.compiler.plan import ContractKernel
from graphdsl.ir.index import Index, Variable, ceil_divide, high, minimum, substitute, variables
from graphdsl.ir.scalar import Load, at, loads
from graphdsl.ir.shapes import extents, volume
from graphdsl.ir.tensor import FLOAT32

_FEW_PLANES = 4


class Direct(Template):
    def __init__(self, kernel: ContractKernel, machine: Machine) -> None:
        super().__init__(kernel, machine)
        contract, tile = self.contract, self.tile
        down, across = contract.windows
        rows, columns = down.span(tile.rows), across.span(tile.columns)
        # A few channels that lie in separate planes are best left so.
        self._is_planar = (
            tile.run == 1
            and high(contract.depth) <= _FEW_PLANES
            and is_denser_along(loads(contract.input), contract.positions[1], contract.k)
        )
        self._in_place = self._strides_in_place()
        columns = whole_lines(columns) if self._is_planar else columns
        planar = columns, 1, rows * columns
        staged = planar if self._is_planar else (columns * self.depth, self.depth, 1)
        self._strides = self._in_place or staged
        self._spans = ceil_divide(self.columns, tile.span)
        # Scratch holds the table, one strip's sums, and the staged input.
        self._sums_at = whole_lines(2 * (tile.rows * tile.columns + tile.strip))
        self._staged_at = self._sums_at + whole_lines(tile.strip * tile.channels)
        self.scratch_floats = self._staged_at + (
            0 if self._in_place else rows * columns * self.depth
        )

    def prepare_tile(self) -> None:
        self._list_spans()
        if not self._in_place:
            down, across = self.contract.windows
            stage = self.stage_planes if self._is_planar else self.stage
            stage(self._staged_at, (down.span(self.rows), across.span(self.columns)), self._strides)

    def compute_block(self, epilogue: Epilogue) -> None:
        code, emitter, contract, tile = self.code, self.emitter, self.contract, self.tile
        code.comment(f"Multiply {tile.strip} pixels by {epilogue.count} channels at a time")
        multiplier, taps = (
            Multiplier(emitter, tile, self.lanes, epilogue.count),
            volume(extents(contract.taps)),
        )
        filter, most_strips = (
            self.filter_block(contract.filter, taps),
            -(-tile.rows * tile.columns // tile.strip),
        )
        ahead = self.look_ahead(contract.filter, filter, taps, most_strips)
        width = self._spans * tile.span
        count, strip = self.rows * width, Variable("strip", most_strips)
        row, column = Variable("row", tile.rows), Variable("column", tile.columns)
        next_row, next_column = code.variable(integer(0)), code.variable(integer(0))
        with emitter.loop(strip, 0, ceil_divide(count, tile.strip)):
            self.prefetch(epilogue, strip * tile.strip, tile.strip)
            spans, step = tile.strip // tile.span, contract.windows[1].stride * self._strides[1]
            starts = [
                code.load(self.scratch(strip * spans + i, "ptr"), "ptr") for i in range(spans)
            ]
            inputs = [
                code.offset(x, "float", emitter.index(i * step))
                for x in starts
                for i in range(tile.span)
            ]
            for number, sums in enumerate(
                multiplier.multiply(inputs, filter, self.walk(self._strides), ahead)
            ):
                for vector, value in enumerate(sums):
                    multiplier.store(
                        value, self.scratch(self._sums_at + number * tile.channels), vector
                    )

            code.comment("Apply the epilogue")
            pixel = Variable("pixel", tile.strip)
            with emitter.loop(pixel, 0, minimum(tile.strip, count - strip * tile.strip)):
                if tile.rows == 1:
                    emitter.bind(column, strip * tile.strip + pixel)
                else:
                    emitter.bind(row, y := next_row.get())
                    emitter.bind(column, x := next_column.get())
                    following = code.binary("add", x, integer(1))
                    wraps = code.binary("icmp eq", following, emitter.index(width))
                    next_column.set(code.select(wraps, integer(0), following))
                    next_row.set(code.binary("add", y, code.convert("zext", wraps, "i64")))
                with emitter.where((self.columns - 1 - column,) if tile.span > 1 else ()):
                    sums_at = self.scratch(self._sums_at + pixel * tile.channels)
                    epilogue.apply(self.origin[0] + row.index, self.origin[1] + column, sums_at)

    def _strides_in_place(self) -> tuple[Index, Index, Index] | None:
        """The input's strides, if the multiplication can read it where it is."""
        contract, input = self.contract, self.contract.input
        is_plain = isinstance(input, Load) and input.tensor.dtype == FLOAT32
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
        return (row, column, k) if is_near and not any(map(variables, (row, column, k))) else None

    def _list_spans(self) -> None:
        code, emitter, contract, tile = self.code, self.emitter, self.contract, self.tile
        code.comment("Point at the first input under each span")
        down, across = contract.windows
        row, span = Variable("row", tile.rows), Variable("span", tile.columns // tile.span)
        with emitter.loop(row, 0, self.rows), emitter.loop(span, 0, self._spans):
            if self._in_place:
                y, x = contract.pixels
                emitter.bind(y, self.origin[0] + row)
                emitter.bind(x, self.origin[1] + span * tile.span)
                first = (y.index * down.stride, x.index * across.stride, 0)
                input = at(contract.input, (*contract.positions, contract.k), first)
                assert isinstance(input, Load)
                pointer = emitter.address(input)
            else:
                steps = row * down.stride, span * tile.span * across.stride
                pointer = self.scratch(
                    self._staged_at + steps[0] * self._strides[0] + steps[1] * self._strides[1]
                )
            code.store(pointer, self.scratch(row * self._spans + span, "ptr"))
        # The last strip's spare spans repeat the first, and their sums are ignored.
        first_span = code.load(self.scratch(0, "ptr"), "ptr")
        for spare in range(tile.strip // tile.span - 1):
            code.store(first_span, self.scratch(self.rows * self._spans + spare, "ptr"))
