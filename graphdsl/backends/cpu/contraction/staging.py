"""Stages a tile's input: applies the prologue, and writes the result to scratch memory."""

from dataclasses import dataclass
from functools import partial, reduce
from typing import NamedTuple

from graphdsl.backends.cpu.codegen.borders import Interior
from graphdsl.backends.cpu.codegen.emitter import Emitter
from graphdsl.backends.cpu.codegen.function import Value, register_type
from graphdsl.backends.cpu.codegen.loops import nested, vectors
from graphdsl.backends.cpu.contraction.multipliers import Multiplier, as_elements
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
from graphdsl.ir.scalar import Guard, Scalar, at, cast, constant, guard
from graphdsl.ir.shapes import Conditions, extents, inside
from graphdsl.ir.tensor import is_byte

Pair = tuple[Index, Index]


class Strides(NamedTuple):
    """The distances between rows, columns and channels of an input, in elements."""

    row: Index
    column: Index
    k: Index = 1


@dataclass(frozen=True)
class Stager:
    emitter: Emitter
    contract: TiledContract
    corner: Pair
    """The row and the column of the first input that the tile reads."""
    multiplier: Multiplier

    @property
    def lanes(self) -> int:
        return self.multiplier.lanes * self.multiplier.run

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
        padding, start = _padding_of(prologue), as_elements(start, self.multiplier.input)
        value, rows, first, end = _without_padding(prologue, padding, column, contract.k)
        pad = partial(self._fill, padding)
        with emitter.loop(row):
            begin, length = start + row * strides.row, size[1] * strides.column
            if strides.column != as_extent(contract.depth) and not test:
                pad(begin, length)
            else:
                pad(begin, first * strides.column)
                pad(begin + end * strides.column, length - end * strides.column)
                if rows:
                    pad(begin, length, -1 - reduce(minimum, rows))
            with emitter.where(rows), emitter.loop(column, first, end):
                if test:
                    test.start_pixel()
                for _ in vectors(emitter, contract.k, self.lanes):
                    inputs, k = self._staged(value), emitter.first_lane(contract.k)
                    if test:
                        test.add(inputs := emitter.code.widen(inputs, test.width), k)
                    emitter.code.store(inputs, self._address(begin + column * strides.column + k))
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
        start = as_elements(start, self.multiplier.input)
        offset = start + row * strides.row + vector * lanes + contract.k * strides.k
        outer = [row, *contract.outer, *variables(self.corner[0]), *variables(self.corner[1])]
        interior = Interior([value], (), column, outer, [contract.k])
        with emitter.loop(row), emitter.loop(vector), emitter.lanes(column, vector * lanes, lanes):
            for _ in interior.versions(emitter):
                for _ in nested(emitter, [contract.k]):
                    emitter.code.store(emitter.value(value), self._address(offset))

    def _staged(self, value: Scalar) -> Value:
        return self.emitter.value(cast(value, self.multiplier.input))

    def _address(self, offset: Index) -> Value:
        return self.emitter.scratch(offset, register_type(self.multiplier.input))

    def _fill(self, padding: Scalar, start: Index, count: Index, *where: Index) -> None:
        emitter, itemsize = self.emitter, self.multiplier.input.itemsize
        if count == 0:
            return
        with emitter.where((count - 1, *where)):
            if padding is constant(0, padding.dtype):
                emitter.code.clear(self._address(start), emitter.index(itemsize * count))
                return
            for _ in vectors(emitter, step := Variable("padding", count), self.lanes):
                place = self._address(start + emitter.first_lane(step))
                emitter.code.store(self._staged(padding), place)


def _padding_of(prologue: Scalar) -> Scalar:
    """Return what a prologue is likely to be padded with: 0, or the zero point of bytes."""
    is_padded = isinstance(prologue, Guard) and not prologue.operands[1].variables
    has_zero_point = is_padded and is_byte(prologue.dtype)
    return prologue.operands[1] if has_zero_point else constant(0, prologue.dtype)


def _without_padding(
    value: Scalar, padding: Scalar, column: Variable, k: Variable
) -> tuple[Scalar, Conditions, Index, Index]:
    """Peel the padding off a prologue, so that the innermost loop need not test for it.

    Return the value inside the padding, the conditions on the row, and the first and end columns.
    """
    rows: list[Index] = []
    first: Index = 0
    end = column.extent
    while isinstance(value, Guard) and value.operands[1] is padding:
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
