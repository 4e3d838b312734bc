"""Stages a tile's input: applies the prologue, and writes the result to scratch memory."""

from dataclasses import dataclass
from functools import reduce
from typing import NamedTuple

from graphdsl.backends.cpu.codegen.borders import Interior
from graphdsl.backends.cpu.codegen.emitter import Emitter
from graphdsl.backends.cpu.codegen.loops import nested, vectors
from graphdsl.backends.cpu.contraction.winograd_range import RangeTest
from graphdsl.ir.index import (
    Index,
    Variable,
    as_extent,
    ceil_divide,
    maximum,
    minimum,
    split_terms,
    variables,
)
from graphdsl.ir.primitives import TiledContract
from graphdsl.ir.scalar import Guard, Scalar, at, constant, guard
from graphdsl.ir.shapes import Conditions, extents, inside
from graphdsl.ir.tensor import FLOAT32

Pair = tuple[Index, Index]


class Strides(NamedTuple):
    """The distances between rows, columns and channels of an input, in floats."""

    row: Index
    column: Index
    k: Index = 1


@dataclass(frozen=True)
class Stager:
    emitter: Emitter
    contract: TiledContract
    corner: Pair
    """The row and the column of the first input that the tile reads."""
    lanes: int

    def pixels(
        self, start: Index, size: Pair, strides: Strides, test: RangeTest | None = None
    ) -> None:
        """Stage `size` rows and columns at `start` in scratch, with channels innermost.

        Winograd's template passes a `test`, which sees every input. Its patches may reach past the
        picture, where zeros are staged.
        """
        emitter, contract = self.emitter, self.contract
        emitter.code.comment("Stage the input")
        row, column = Variable("input.row", size[0]), Variable("input.column", size[1])
        place = self.corner[0] + row, self.corner[1] + column
        within = inside(place, extents(contract.positions)) if test else ()
        prologue = guard(within, at(contract.input, contract.positions, place), 0)
        value, rows, first, end = _without_padding(prologue, column, contract.k)
        with emitter.loop(row):
            begin, length = start + row * strides.row, size[1] * strides.column
            if strides.column != as_extent(contract.depth) and not test:
                self._clear(begin, length)
            else:
                self._clear(begin, first * strides.column)
                self._clear(begin + end * strides.column, length - end * strides.column)
                if rows:
                    self._clear(begin, length, -1 - reduce(minimum, rows))
            with emitter.where(rows), emitter.loop(column, first, end):
                if test:
                    test.start_pixel()
                for _ in vectors(emitter, contract.k, self.lanes):
                    inputs, k = emitter.value(value), emitter.first_lane(contract.k)
                    if test:
                        test.add(inputs := emitter.code.widen(inputs, test.width), k)
                    emitter.code.store(inputs, emitter.scratch(begin + column * strides.column + k))
                if test:
                    test.finish_pixel(column)
            if test:
                with emitter.where(rows):
                    test.finish_row(row, first, end)

    def planes(self, start: Index, size: Pair, strides: Strides) -> None:
        """Stage a separate plane for each channel, with rows padded to whole vectors."""
        emitter, contract, lanes = self.emitter, self.contract, self.lanes
        emitter.code.comment("Stage the input")
        row = Variable("input.row", size[0])
        vector = Variable("input.vector", ceil_divide(size[1], lanes))
        column = Variable("input.column", vector.extent * lanes)
        place = self.corner[0] + row, self.corner[1] + column
        within = inside(place[1:], extents(contract.positions[1:]))
        value = guard(within, at(contract.input, contract.positions, place), 0)
        offset = start + row * strides.row + vector * lanes + contract.k * strides.k
        outer = [row, *contract.outer, *variables(self.corner[0]), *variables(self.corner[1])]
        interior = Interior([value], (), column, outer, [contract.k])
        with emitter.loop(row), emitter.loop(vector), emitter.lanes(column, vector * lanes, lanes):
            for _ in interior.versions(emitter):
                for _ in nested(emitter, [contract.k]):
                    emitter.code.store(emitter.value(value), emitter.scratch(offset))

    def _clear(self, start: Index, count: Index, *where: Index) -> None:
        if count != 0:
            with self.emitter.where((count - 1, *where)):
                self.emitter.code.clear(self.emitter.scratch(start), self.emitter.index(4 * count))


def _without_padding(
    value: Scalar, column: Variable, k: Variable
) -> tuple[Scalar, Conditions, Index, Index]:
    """Peel the zero padding off a prologue, so that the innermost loop need not test for it.

    Return the value inside the padding, the conditions on the row, and the first and end columns.
    """
    rows: list[Index] = []
    first: Index = 0
    end = column.extent
    while isinstance(value, Guard) and value.operands[1] is constant(0, FLOAT32):
        others = []
        for condition in value.indices:
            step = split_terms(condition)[0].get(column, 0)
            rest = condition - step * column
            if abs(step) > 1 or variables(rest) & {column, k}:
                others.append(condition)
            elif step == 0:
                rows.append(rest)
            elif step == 1:
                first = maximum(first, -rest)
            else:
                end = minimum(end, rest + 1)
        if others:
            value = Guard(tuple(others), *value.operands)
            break
        value = value.operands[0]
    first = minimum(first, column.extent)
    return value, tuple(rows), first, maximum(end, first)
