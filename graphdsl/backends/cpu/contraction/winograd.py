"""The template for Winograd's method, which compiler/contraction/winograd.py explains.

A tile is a grid of patches, each of m x m results. Their inputs are transformed once for the tile.
Then for each point of the transform, the patches are the pixels of a small ordinary contraction,
whose taps are the filter's pieces. Last, each patch's products are transformed back and given to
the epilogue.

The transforms spread each input's rounding error, and any NaN, over a whole patch. A row of results
to which that would matter is computed again directly: see winograd_range.py.
"""

import functools
import math
from collections.abc import Iterator, Sequence
from contextlib import AbstractContextManager

from graphdsl.backends.cpu.codegen.function import Function, Value, integer, literal
from graphdsl.backends.cpu.codegen.machine import Machine
from graphdsl.backends.cpu.contraction.epilogue import Epilogue, Pixel
from graphdsl.backends.cpu.contraction.microkernel import Microkernel, SumLoops
from graphdsl.backends.cpu.contraction.staging import Strides
from graphdsl.backends.cpu.contraction.template import Template, whole_lines
from graphdsl.backends.cpu.contraction.winograd_masks import ChannelMasks
from graphdsl.backends.cpu.contraction.winograd_range import RangeTest
from graphdsl.compiler.contraction.winograd import PIECE, Transforms, pieces, transforms
from graphdsl.compiler.plan import ContractKernel
from graphdsl.ir.index import Index, Variable, ceil_divide, minimum
from graphdsl.ir.shapes import estimate, extents, volume


class Winograd(Template):
    def __init__(self, kernel: ContractKernel, machine: Machine) -> None:
        super().__init__(kernel, machine)
        tile, depth = self.tile, estimate(self.depth)
        self._size, self._side = tile.winograd, tile.winograd + PIECE - 1
        self._transforms, self._pieces = transforms(tile.winograd), pieces(self.contract.form)
        self._most = tile.rows // self._size, tile.columns // self._size
        self._patches = ceil_divide(self.rows, self._size), ceil_divide(self.columns, self._size)
        most_inputs = [
            count + more - 1 for count, more in zip(self._most, self._pieces, strict=True)
        ]

        self._width = min(self.lanes, 1 << (depth - 1).bit_length())
        self._pitch = -(-depth // self._width) * self._width
        staged_rows, staged_columns = (count * self._size + PIECE - 1 for count in most_inputs)
        self.footprint = staged_rows, staged_columns
        self._row_pitch = -(-staged_columns * self._pitch // self.lanes) * self.lanes
        self._strides = Strides(self._row_pitch, self._pitch)
        # A batch of patches is multiplied at once. Strips need evenly spaced inputs, so with
        # several pieces a batch is one row.
        self._is_by_rows = self._pieces != (1, 1)
        self._batch = self._most[1] * (1 if self._is_by_rows else self._most[0])
        self._input_columns: Index = most_inputs[1] if self._is_by_rows else self._patches[1]
        # An odd number of cache lines keeps the points of a patch out of one another's cache sets.
        self._products_pitch = _odd_lines((self._batch + tile.strip) * tile.channels * tile.run)
        self._inputs_pitch = _odd_lines(
            (most_inputs[0] * most_inputs[1] + tile.strip) * self._pitch
        )

        # Scratch holds a patch's sums, a batch's products, and the inputs: transformed, half
        # transformed (for one row of patches) and as staged.
        self._products_at = whole_lines(self._size**2 * tile.channels)
        self._inputs_at = self._products_at + self._side**2 * self._products_pitch
        self._halfway_at = self._inputs_at + self._side**2 * self._inputs_pitch
        self._staged_at = self._halfway_at + self._side * self._row_pitch
        test_at = self._staged_at + staged_rows * self._row_pitch
        self._masks = None
        if tile.skips_zeros:
            self._masks = ChannelMasks(self.emitter, tile, self._pitch, self._row_pitch, test_at)
            test_at += whole_lines(self._masks.floats)
        self._test = RangeTest(
            self.emitter, self.contract, self.lanes, self._width, test_at, self.footprint
        )
        # Last come the test's verdicts, a word for each patch and one for the whole tile.
        self._verdicts_at = whole_lines(test_at + self._test.floats) // 2
        self.scratch_floats = 2 * (self._verdicts_at + self._most[0] * self._most[1] + 1)

    def prepare_tile(self) -> None:
        size = self._size
        down, across = (
            count + more - 1 for count, more in zip(self._patches, self._pieces, strict=True)
        )
        staged = down * size + PIECE - 1, across * size + PIECE - 1
        self._test.start_tile(staged[0])
        self.stage.pixels(self._staged_at, staged, self._strides, self._test)
        self._test_patches(staged[0])
        with self._if_any_is_trusted():
            self._transform_inputs(down, across)

    def _transform_inputs(self, down: Index, across: Index) -> None:
        """Apply B to a row of patches at a time: down the columns, and then across.

        Neighbouring patches overlap, so they share the first of those passes.
        """
        emitter, size, side, pitch = self.emitter, self._size, self._side, self._pitch
        self.code.comment("Transform the inputs")
        y, x, row = Variable("patch.y", down), Variable("patch.x", across), Variable("row", side)
        floats = (across * size + PIECE - 1) * pitch
        column = Variable("column.vector", ceil_divide(floats, self.lanes))
        vector = Variable("k.vector", pitch // self._width)
        if masks := self._masks:
            masks.clear()
        with emitter.loop(y):
            with emitter.loop(column):
                source = self._staged_at + y * size * self._row_pitch + column * self.lanes
                target = self._halfway_at + column * self.lanes
                inputs = self._transform_line(
                    (source, self._row_pitch), (target, self._row_pitch), self.lanes
                )
                if masks:
                    masks.add_column(inputs, column * self.lanes)
            if masks:
                masks.mark_row(y * across, across)
            with emitter.loop(row), emitter.loop(x), emitter.loop(vector):
                k = vector * self._width
                source = self._halfway_at + row * self._row_pitch + x * size * pitch + k
                target = self._inputs_at + row * side * self._inputs_pitch
                target += (y * self._input_columns + x) * pitch + k
                self._transform_line((source, pitch), (target, self._inputs_pitch), self._width)

    def _transform_line(
        self, source: tuple[Index, int], target: tuple[Index, int], width: int
    ) -> list[Value]:
        """Apply B to a line of vectors, and return the line as it was.

        `source` and `target` are an offset and a stride.
        """
        code = self.code
        first, last = self.scratch(source[0]), self.scratch(target[0])
        places = (code.offset(first, "float", integer(i * source[1])) for i in range(self._side))
        values = [code.load(place, "float", width) for place in places]
        for i, value in enumerate(_forward(code, self._transforms, values)):
            code.store(value, code.offset(last, "float", integer(i * target[1])))
        return values

    def compute_block(self, epilogue: Epilogue) -> None:
        emitter, (down, across) = self.emitter, self._patches
        microkernel = Microkernel(emitter, self.tile, self.multiplier, epilogue.count)
        y, x = Variable("patch.y", self._most[0]), Variable("patch.x", self._most[1])
        if not self._is_by_rows:
            with self._if_any_is_trusted():
                self._multiply(microkernel, epilogue, 0, down * across)
        with emitter.loop(y, 0, down):
            if self._is_by_rows:
                with self._if_any_is_trusted():
                    self._multiply(microkernel, epilogue, y, across)
            with emitter.loop(x, 0, across):
                trusted = self.code.load(self._verdict(y, x), "i64")
                with emitter.unless(self.code.binary("icmp eq", trusted, integer(0))):
                    self._transform_back(microkernel, x if self._is_by_rows else y * across + x)
                self._finish_patch(microkernel, epilogue, (y * self._size, x * self._size), trusted)

    def _test_patches(self, staged_rows: Index) -> None:
        """Store a mask of the trusted rows for each patch, and the union of those masks."""
        code, emitter, size, (down, across) = self.code, self.emitter, self._size, self._patches
        code.comment("Test each patch's range")
        self._test.sum_along_rows(staged_rows, across * size)
        is_lopsided, in_any = self._test.has_dominant_channel(), code.variable(integer(0))
        y, x = Variable("patch.y", self._most[0]), Variable("patch.x", self._most[1])
        with emitter.loop(y, 0, down), emitter.loop(x, 0, across):
            columns = minimum(size, self.columns - x * size)
            trusted = self._test.trusted_rows((y * size, x * size), columns)
            code.store(
                trusted := code.select(is_lopsided, integer(0), trusted), self._verdict(y, x)
            )
            in_any.set(code.binary("or", in_any.get(), trusted))
        code.store(in_any.get(), self._verdict(self._most[0], 0))

    def _if_any_is_trusted(self) -> AbstractContextManager[None]:
        in_any = self.code.load(self._verdict(self._most[0], 0), "i64")
        return self.emitter.unless(self.code.binary("icmp eq", in_any, integer(0)))

    def _verdict(self, y: Index, x: Index) -> Value:
        return self.scratch(self._verdicts_at + y * self._most[1] + x, "i64")

    def _multiply(
        self, microkernel: Microkernel, epilogue: Epilogue, row: Index, count: Index
    ) -> None:
        """Multiply `count` transformed patches, from patch row `row` on, by the filter."""
        code, emitter, tile = self.code, self.emitter, self.tile
        code.comment(f"At each point, multiply {tile.strip} patches at a time")
        taps, transformed = self._pieces[0] * self._pieces[1], self.contract.filters[2]
        sum_loops = SumLoops(
            self._pieces,
            self._pieces[1],
            self.depth,
            self._input_columns * self._pitch,
            self._pitch,
        )
        point, strip = (
            Variable("point", self._side**2),
            Variable("strip", -(-self._batch // tile.strip)),
        )
        block = self.filter_block(transformed, point.extent * taps, self.block)
        first, pixels = row * self._input_columns, self._batch * self._size**2
        share = -(-pixels // estimate(point.extent, strip.extent))
        skips = self._masks.is_worth_using(count) if self._masks else -1
        with emitter.loop(point):
            filter = block.after(point * taps * self.depth * tile.channels)
            ahead = self.prefetch.filter(transformed, filter, taps, estimate(strip.extent))
            with emitter.loop(strip, 0, ceil_divide(count, tile.strip)):
                self.prefetch.pixels(
                    epilogue, row * pixels + (point * strip.extent + strip) * share, share
                )
                start = (
                    self._inputs_at
                    + point * self._inputs_pitch
                    + (first + strip * tile.strip) * self._pitch
                )
                inputs = [self.scratch(start + patch * self._pitch) for patch in range(tile.strip)]
                target = (
                    point * self._products_pitch + strip * tile.strip * tile.channels * tile.run
                )
                with emitter.where((-1 - skips,)):
                    self._keep(microkernel.multiply(inputs, [filter], sum_loops, ahead), target)
                if masks := self._masks:
                    with emitter.where((skips,)):
                        self._keep(
                            masks.multiply(microkernel, strip, inputs, filter, ahead), target
                        )

    def _keep(self, products: list[list[Value]], offset: Index) -> None:
        """Store a strip's products at `offset` among the batch's."""
        code, first = self.code, self.scratch(self._products_at + offset)
        for patch, sums in enumerate(products):
            for vector, value in enumerate(sums):
                place = patch * self.tile.channels * self.tile.run + vector * self.lanes
                code.store(value, code.offset(first, "float", integer(place)))

    def _transform_back(self, microkernel: Microkernel, patch: Index) -> None:
        """Apply A to a patch's products, leaving its results at the start of scratch."""
        code, emitter, tile, side = self.code, self.emitter, self.tile, self._side
        code.comment("Transform the products")
        with emitter.loop(vector := Variable("vector", microkernel.vectors)):
            source = self.scratch(
                self._products_at + patch * tile.channels * tile.run + vector * self.lanes
            )
            columns = []
            for x in range(side):
                steps = (integer((y * side + x) * self._products_pitch) for y in range(side))
                places = (code.offset(source, "float", step) for step in steps)
                products = [code.load(place, "float", self.lanes) for place in places]
                columns.append(_backward(code, self._transforms, products))
            grid = (_backward(code, self._transforms, row) for row in zip(*columns, strict=True))
            for pixel, value in enumerate(value for row in grid for value in row):
                microkernel.store(value, self.scratch(pixel * tile.channels), vector)

    def _finish_patch(
        self,
        microkernel: Microkernel,
        epilogue: Epilogue,
        corner: tuple[Index, Index],
        trusted: Value,
    ) -> None:
        """Apply the epilogue to a patch, first recomputing each row whose `trusted` bit is 0."""
        code, emitter, size = self.code, self.emitter, self._size
        row, column = Variable("row", size), Variable("column", size)
        y, x = corner[0] + row, corner[1] + column
        rows, columns = (
            minimum(size, self.rows - corner[0]),
            minimum(size, self.columns - corner[1]),
        )
        with emitter.loop(row, 0, rows):
            bit = code.convert("trunc", code.binary("lshr", trusted, emitter.index(row)), "i1")
            with emitter.unless(bit):
                self._sum_directly(microkernel, y, corner[1], row * size)

        def pixels() -> Iterator[Pixel]:
            with emitter.loop(row, 0, rows), emitter.loop(column, 0, columns):
                sums = self.scratch((row * size + column) * self.tile.channels)
                yield Pixel(self.origin[0] + y, self.origin[1] + x, sums)

        epilogue.apply_to_patch(pixels, size**2)

    def _sum_directly(self, microkernel: Microkernel, y: Index, x: Index, first: Index) -> None:
        """Recompute one row of a patch directly, into its results from number `first` on."""
        size, contract = self._size, self.contract
        strip = max(count for count in range(1, self.tile.strip + 1) if size % count == 0)
        filter = self.filter_block(contract.filter, volume(extents(contract.taps)), self.block)
        with self.emitter.loop(part := Variable("part", size // strip)):
            columns = [part * strip + column for column in range(strip)]
            start = self._staged_at + y * self._row_pitch + x * self._pitch
            inputs = [self.scratch(start + column * self._pitch) for column in columns]
            sums = microkernel.multiply(
                inputs, [filter], self.sum_loops(self._strides), unroll=False
            )
            for column, values in zip(columns, sums, strict=True):
                for vector, value in enumerate(values):
                    place = self.scratch((first + column) * self.tile.channels)
                    microkernel.store(value, place, vector)


def _forward(code: Function, matrices: Transforms, values: Sequence[Value]) -> list[Value]:
    """Multiply by B, whose row for a point is the product of (x - p) over every other point p.

    Each factor is a difference of neighbouring values, and the rows share most of them.
    """

    @functools.cache
    def product(roots: tuple[float, ...], start: int) -> Value:
        if not roots:
            return values[start]
        rest, root, step = roots[:-1], roots[-1], 1
        if root == 0:
            return product(rest, start + 1)
        if rest[-1:] == (-root,):  # The pair is one factor, x^2 - root^2.
            rest, root, step = rest[:-1], root * root, 2
        return _combine(code, (1, -root), (product(rest, start + step), product(rest, start)))

    def others(point: float) -> tuple[float, ...]:
        """Return the other points. The opposite one is last, so that a pair's rows share most."""
        return tuple(sorted((x for x in matrices.points if x != point), key=lambda x: x == -point))

    return [product(others(point), 0) for point in (*matrices.points, math.inf)]


def _backward(code: Function, matrices: Transforms, values: Sequence[Value]) -> list[Value]:
    """Multiply by A. At opposite points, even powers need a sum and odd powers a difference."""
    paired = 2 * matrices.pairs
    pairs = list(zip(values[:paired:2], values[1:paired:2], strict=True))
    joined = [[code.binary(operation, *pair) for pair in pairs] for operation in ("fadd", "fsub")]
    return [
        _combine(code, [*row[:paired:2], *row[paired:]], [*joined[power % 2], *values[paired:]])
        for power, row in enumerate(matrices.output)
    ]


def _combine(code: Function, factors: Sequence[float], values: Sequence[Value]) -> Value:
    """Emit the dot product of constant `factors` and `values`, skipping factors of 0."""
    terms = sorted((x for x in zip(factors, values, strict=True) if x[0]), key=lambda x: x[0] != 1)
    (factor, total), *rest = ((literal(a, "float", b.width), b) for a, b in terms)
    total = total if terms[0][0] == 1 else code.binary("fmul", factor, total)
    for factor, value in rest:
        total = code.intrinsic("fmuladd", factor, value, total)
    return total


def _odd_lines(floats: int) -> int:
    """Round a count of floats up to an odd number of cache lines."""
    return (-(-floats // 16) | 1) * 16
