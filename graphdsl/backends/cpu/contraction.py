"""The template for convolutions and matrix products.

An item is one tile of pixels and one block of output channels:

1. *Stage* the input under the tile into scratch memory, channels last, through the loader. An input
   that already lies that way is read in place. Items of one tile share this step.
2. *Multiply* a strip of pixels at a time in registers, and leave the sums in scratch memory. A
   table gives each pixel's place, so a strip may run over the end of a row.
3. *Finish*: apply the epilogue to the sums, store, and reduce.
"""

from collections.abc import Iterator, Sequence

from graphdsl.backends.cpu.accumulator import Accumulator
from graphdsl.backends.cpu.emitter import Emitter
from graphdsl.backends.cpu.function import Cell, Value, integer, literal
from graphdsl.backends.cpu.loops import KernelCode, each_item, vectors
from graphdsl.backends.cpu.machine import Machine
from graphdsl.backends.cpu.tiling import filter_vectors, strip_length
from graphdsl.compiler.plan import ContractKernel, result, tile_counts, tile_number
from graphdsl.ir.index import Index, Variable, ceil_divide, minimum, substitute, variables, whole
from graphdsl.ir.scalar import Load, at
from graphdsl.ir.shapes import estimate, extents, volume
from graphdsl.ir.tensor import FLOAT32

_UNROLL = 4


def contract_code(kernel: ContractKernel, machine: Machine) -> KernelCode:
    template, contract, tile = _Template(kernel, machine), kernel.contract, kernel.tile
    products = estimate(tile.rows * tile.columns, *extents(contract.taps), tile.depth)
    cycles = products * tile.channels // (2 * machine.lanes) + tile.rows * tile.columns * 4
    items, scratch = volume(extents(template.axes)), 4 * (template.staged_at + template.staged_size)
    return KernelCode(lambda: _Template(kernel, machine).write(), items, cycles, scratch)


class _Template:
    def __init__(self, kernel: ContractKernel, machine: Machine) -> None:
        self.kernel, self.contract, self.tile = kernel, kernel.contract, kernel.tile
        self.machine, self.emitter = machine, Emitter(kernel)
        self.code = self.emitter.code
        contract, tile = self.contract, self.tile
        self.strip, self.depth = strip_length(tile, machine), whole(tile.depth)

        names = "tile.y", "tile.x", "block"
        self.tile_y, self.tile_x, self.block = map(Variable, names, tile_counts(contract))
        self.origin = self.tile_y.index * tile.rows, self.tile_x.index * tile.columns
        height, width = extents(contract.pixels)
        self.rows = minimum(tile.rows, height - self.origin[0])
        self.columns = minimum(tile.columns, width - self.origin[1])
        self.row, self.column = Variable("row", tile.rows), Variable("column", tile.columns)

        self.in_place = self._strides_in_place()
        down, across = contract.windows
        self.strides = self.in_place or (across.span(tile.columns) * self.depth, self.depth)
        # Scratch holds the table of pixels, the sums, and the staged input.
        capacity = (tile.rows * tile.columns + self.strip + 15) // 16 * 16
        self.sums_at, self.staged_at = 2 * capacity, (2 + tile.channels) * capacity
        self.staged_size = 0 if self.in_place else down.span(tile.rows) * self.strides[0]

        # Groups and phases share their pixels' cache lines, so they go inside the tiles.
        shared = len(contract.outer) if contract.is_pointwise else 1
        outer, inner = contract.outer[:shared], contract.outer[shared:]
        self.axes = (*outer, self.tile_y, self.tile_x, *inner, self.block)

    def write(self) -> str:
        emitter = self.emitter
        is_staged = self.code.variable(literal(False, "i1"))
        for _ in each_item(emitter, self.axes):
            block = emitter.index(self.block.index)
            same_tile = self.code.binary("icmp ne", block, integer(0))
            reusable = self.code.binary("and", is_staged.get(), same_tile)
            is_staged.set(literal(True, "i1"))
            with emitter.unless(reusable):
                self._list_pixels()
                if not self.in_place:
                    self._stage()
            self._multiply()
            self._finish()
        return self.code.text()

    def _strides_in_place(self) -> tuple[Index, Index] | None:
        """The input's row and column strides, if the multiplication can read it where it is."""
        contract, input = self.contract, self.contract.input
        if not isinstance(input, Load) or input.tensor.dtype != FLOAT32:
            return None
        (offset,) = input.indices
        if self.tile.depth != contract.depth or contract.k in variables(offset - contract.k.index):
            return None
        row, column = (
            0 if window.size == 1 else substitute(offset, {p: p + 1}) - offset
            for p, window in zip(contract.positions, contract.windows, strict=True)
        )
        return None if variables(row) or variables(column) else (row, column)

    def _scratch(self, element: str, offset: Index) -> Value:
        return self.code.offset(Value("ptr", 1, "%scratch"), element, self.emitter.index(offset))

    def _pixels(self) -> Iterator[Index]:
        """Visit the tile's pixels that lie in the picture, and yield each one's number."""
        emitter = self.emitter
        with emitter.loop(self.row, 0, self.rows), emitter.loop(self.column, 0, self.columns):
            for axis, start, step in zip(
                self.contract.pixels, self.origin, (self.row, self.column), strict=True
            ):
                emitter.bind(axis, start + step)
            yield self.row * self.columns + self.column

    def _list_pixels(self) -> None:
        code, contract = self.code, self.contract
        code.comment("Point at the first input under each pixel")
        down, across = contract.windows
        for pixel in self._pixels():
            if self.in_place:
                y, x = contract.pixels
                first = (y.index * down.stride, x.index * across.stride, 0)
                input = at(contract.input, (*contract.positions, contract.k), first)
                assert isinstance(input, Load)
                pointer = self.emitter.address(input)
            else:
                steps = self.row * down.stride, self.column * across.stride
                offset = steps[0] * self.strides[0] + steps[1] * self.strides[1]
                pointer = self._scratch("float", self.staged_at + offset)
            code.store(pointer, self._scratch("ptr", pixel))
        # The last strip's spare pixels repeat the first pixel, and their sums are ignored.
        first_pixel = code.load(self._scratch("ptr", 0), "ptr")
        for spare in range(self.strip - 1):
            code.store(first_pixel, self._scratch("ptr", self.rows * self.columns + spare))

    def _stage(self) -> None:
        emitter, contract = self.emitter, self.contract
        self.code.comment("Stage the input")
        down, across = contract.windows
        row = Variable("input.row", down.span(self.tile.rows))
        column = Variable("input.column", across.span(self.tile.columns))
        with (
            emitter.loop(row, 0, down.span(self.rows)),
            emitter.loop(column, 0, across.span(self.columns)),
        ):
            emitter.bind(contract.positions[0], self.origin[0] * down.stride + row)
            emitter.bind(contract.positions[1], self.origin[1] * across.stride + column)
            pixel = self.staged_at + row * self.strides[0] + column * self.strides[1]
            if self.tile.depth != contract.depth:
                zeros = literal(0, "float", self.tile.run)
                self.code.store(zeros, self._scratch("float", pixel + self.depth - self.tile.run))
            for _ in vectors(emitter, contract.k, self.machine.lanes):
                place = self._scratch("float", pixel + emitter.first_lane(contract.k))
                self.code.store(emitter.value(contract.input), place)

    def _multiply(self) -> None:
        code, emitter, lanes = self.code, self.emitter, self.machine.lanes
        code.comment(f"Multiply {self.strip} pixels by {self.tile.channels} channels at a time")
        strip = Variable("strip", ceil_divide(self.tile.rows * self.tile.columns, self.strip))
        with emitter.loop(strip, 0, ceil_divide(self.rows * self.columns, self.strip)):
            pixels = [strip * self.strip + pixel for pixel in range(self.strip)]
            inputs = [code.load(self._scratch("ptr", pixel), "ptr") for pixel in pixels]
            zero, count = literal(0, "float", lanes), filter_vectors(self.tile, self.machine)
            sums = [[code.variable(zero) for _ in range(count)] for _ in pixels]
            for input_offset, filter_offset in self._steps():
                self._multiply_step(sums, inputs, input_offset, filter_offset)
            for pixel, cells in zip(pixels, sums, strict=True):
                for vector, cell in enumerate(cells):
                    place = (
                        self.sums_at + pixel * self.tile.channels + vector * lanes // self.tile.run
                    )
                    value = cell.get() if self.tile.run == 1 else self._add_lanes(cell.get())
                    code.store(value, self._scratch("float", place))

    def _steps(self) -> Iterator[tuple[Index, Index]]:
        """Visit taps and input channels, and yield their offsets in the input and the filter."""
        emitter, tile = self.emitter, self.tile
        (down, across), (tap_y, tap_x) = self.contract.windows, self.contract.taps
        # Where the taps of a row lie end to end, they are one long run of channels.
        adjacent = across.dilation * self.strides[1] == self.depth
        length = (across.taps if adjacent else 1) * self.depth // tile.run
        group = Variable("k.group", whole(across.size * self.depth))
        with (
            emitter.loop(tap_y, 0, down.taps),
            emitter.loop(tap_x, 0, 1 if adjacent else across.taps),
        ):
            x = 0 if adjacent else tap_x
            input = tap_y * down.dilation * self.strides[0] + x * across.dilation * self.strides[1]
            filter = (tap_y * across.size + x) * self.depth * tile.channels

            def offsets(step: Index) -> tuple[Index, Index]:
                return input + step * tile.run, filter + step * tile.run * tile.channels

            with emitter.loop(group, 0, length // _UNROLL):
                yield from (offsets(group * _UNROLL + step) for step in range(_UNROLL))
            if isinstance(length, int):
                yield from map(offsets, range(length - length % _UNROLL, length))
            elif length % _UNROLL != 0:
                with emitter.loop(group, length // _UNROLL * _UNROLL, length):
                    yield offsets(group)

    def _multiply_step(
        self, sums: list[list[Cell]], inputs: list[Value], input_offset: Index, filter_offset: Index
    ) -> None:
        code, emitter, lanes = self.code, self.emitter, self.machine.lanes
        packed = self.contract.filter
        assert isinstance(packed, Load)
        block_size = volume(extents(self.contract.taps)) * self.depth * self.tile.channels
        start = packed.indices[0] + self.block.index * block_size + filter_offset
        places = (Load(packed.tensor, (start + vector * lanes,)) for vector in range(len(sums[0])))
        filters = [code.load(emitter.address(place), "float", lanes) for place in places]
        for cells, pixel in zip(sums, inputs, strict=True):
            pointer = code.offset(pixel, "float", emitter.index(input_offset))
            input = code.broadcast(code.load(pointer, "float", self.tile.run), lanes)
            for cell, filter in zip(cells, filters, strict=True):
                cell.set(code.intrinsic("fmuladd", input, filter, cell.get()))

    def _add_lanes(self, vector: Value) -> Value:
        while (half := vector.width // 2) > 0:
            halves = (self.code.pick(vector, range(start, start + half)) for start in (0, half))
            vector = self.code.binary("fadd", *halves)
        return vector

    def _finish(self) -> None:
        self.code.comment("Apply the epilogue")
        size, extent = self.tile.channels, whole(self.contract.n.extent)
        full, rest = Variable("block.full", extent // size), extent % size
        if full.extent != 0:
            with self.emitter.where((full.extent - 1 - self.block,)):
                self.emitter.bind(full, self.block)
                self._finish_channels(full.index * size, size)
        if rest != 0:
            with self.emitter.where((self.block - full.extent,)):
                if isinstance(rest, int):
                    self._finish_channels(full.extent * size, rest)
                else:
                    with self.emitter.loop(channel := Variable("channel", size), 0, rest):
                        self._finish_channels(full.extent * size, 1, channel)

    def _finish_channels(self, block_start: Index, count: int, skipped: Index = 0) -> None:
        code, emitter, kernel, lanes = self.code, self.emitter, self.kernel, self.machine.lanes
        runs = [(skipped + start, min(lanes, count - start)) for start in range(0, count, lanes)]
        totals: list[Sequence[Accumulator]] = [
            [Accumulator(emitter, side.reducer, width) for side in kernel.reductions]
            for _, width in runs
        ]
        for pixel in self._pixels():
            for (start, width), accumulators in zip(runs, totals, strict=True):
                place = self._scratch("float", self.sums_at + pixel * self.tile.channels + start)
                with (
                    emitter.lanes(self.contract.n, block_start + start, width),
                    emitter.knowing({result(0, FLOAT32): code.load(place, "float", width)}),
                ):
                    emitter.store(kernel.stores)
                    for side, total in zip(kernel.reductions, accumulators, strict=True):
                        total.step(side.values, side.where)
        emitter.bind(tile_number(self.contract), self.tile_y * self.tile_x.extent + self.tile_x)
        for (start, width), accumulators in zip(runs, totals, strict=True):
            with emitter.lanes(self.contract.n, block_start + start, width):
                for side, total in zip(kernel.reductions, accumulators, strict=True):
                    for target, part in zip(side.targets, total.state(), strict=True):
                        emitter.write(target, part)
