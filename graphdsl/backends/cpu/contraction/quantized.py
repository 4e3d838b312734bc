"""Reads a filter of 4-bit or 8-bit codes with scales, for sums in float32.

`compiler/contraction/quantized_filters.py` has the layout. Many rows share a block that is
dequantised into scratch. A few rows multiply the codes as they are read, and scale each group's
sums. Either way the zero point is subtracted from each code, which is exact. Correcting the sums
for it afterwards would save an instruction, but would turn an infinite input into NaN. One row
may instead multiply 4-bit codes as integers (`fixed_point.py`).
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial, reduce
from typing import NamedTuple

import numpy as np

from graphdsl.backends.cpu.codegen.function import LINE_BYTES, Cell, Value, integer, literal
from graphdsl.backends.cpu.contraction.filters import Filter
from graphdsl.backends.cpu.contraction.fixed_point import FixedPointRow
from graphdsl.backends.cpu.contraction.microkernel import FilterPrefetch
from graphdsl.backends.cpu.contraction.template import Template
from graphdsl.ir.index import Index, Variable
from graphdsl.ir.scalar import Load
from graphdsl.ir.shapes import estimate, extents
from graphdsl.ir.tensor import FLOAT32, INT32

_WORD = 8
"""The 4-bit codes in a lane, and the steps in the body of a loop."""
_LEAST_SUMS = 6
"""With fewer independent sums than this, multiply-adds wait for one another."""
_PREFETCH_BYTES = 8192
"""A span of 32 steps asks for its lines in one burst, so a nearer prefetch would come too late."""


class _Group(NamedTuple):
    """Steps that share their scales and zero points."""

    tap: Index
    first: Index
    steps: int


class QuantizedBlock:
    """Emits the code that reads one block of channels of a template's filter."""

    def __init__(self, template: Template, block: Index) -> None:
        tile, contract = template.tile, template.contract
        assert tile.quantization is not None
        self._template, self._emitter, self._code = template, template.emitter, template.code
        self._format, self._lanes, self._channels = tile.quantization, template.lanes, tile.channels
        self._taps, self._depth = estimate(*extents(contract.taps)), estimate(tile.depth)
        self._groups = -(-self._depth // self._format.group)
        self._tap_bytes = self._depth if self._format.bits == 8 else -(-self._depth // _WORD) * 4
        self._vectors = range(tile.channels // template.lanes)

        def start(first: Load, length: int) -> Filter:
            offset = first.indices[0] + block * self._taps * length * tile.channels
            address = self._emitter.address(Load(first.tensor, (offset,)))
            return Filter(self._emitter, template.machine, address, first.tensor.dtype)

        self._codes = start(contract.filter, self._tap_bytes)
        parameters = contract.filters[1 + tile.skips_zeros :]
        self._scales, *self._zeros = (start(x, self._groups) for x in parameters)

    def prefetch_next(self, strips: int) -> FilterPrefetch:
        """Return a cursor to the next block's codes, a share of which each strip prefetches."""
        following = self._codes.after(self._taps * self._tap_bytes * self._channels)
        return FilterPrefetch([following], strips * 8 // self._format.bits)

    def widened(self, scratch: Index) -> Filter:
        """Dequantise the block into scratch, and return that."""
        code, emitter = self._code, self._emitter
        code.comment("Dequantise the block of the filter once, for all the strips")
        copy = Filter(emitter, self._template.machine, emitter.scratch(scratch), FLOAT32)
        for group in self._each_group(self._format.group):
            scales = self._of_group(self._scales, group)
            for k, _, weights in self._each_step(group):
                row = copy.after((group.tap * self._depth + k) * self._channels)
                for vector, weight in enumerate(weights):
                    value = code.binary("fmul", weight, scales[vector])
                    code.store(value, row.after(vector * self._lanes).address)
        return copy

    def multiply(
        self, inputs: Sequence[Value], stride: Index, fixed: FixedPointRow | None = None
    ) -> list[list[Value]]:
        """Return the sums for the rows at `inputs`, whose elements are `stride` apart.

        `fixed` is the only row in fixed point, if it has been converted.
        """
        code, emitter, zero = self._code, self._emitter, literal(0, "float", self._lanes)
        totals = [[code.variable(zero) for _ in self._vectors] for _ in inputs]
        for group in self._each_group(fixed.span if fixed else self._format.group):
            if not fixed or group.steps < fixed.span:
                self._add_floats(group, inputs, stride, totals)
                continue
            needs_floats = fixed.needs_floats(group.first // fixed.span)
            with emitter.unless(needs_floats):
                self._add_integers(group, fixed, totals[0])
            with emitter.unless(code.binary("xor", needs_floats, literal(True, "i1"))):
                self._add_floats(group, inputs, stride, totals)
        cells = [cell for row in totals for cell in row]
        with emitter.unless(self._are_finite([cell.get() for cell in cells])):
            code.comment("Sums of codes can overflow where those of weights do not, so sum again")
            for cell in cells:
                cell.set(zero)
            for group in self._each_group(self._format.group):
                self._add_floats(group, inputs, stride, totals, scales_first=True)
        return [[cell.get() for cell in row] for row in totals]

    def _are_finite(self, values: Sequence[Value]) -> Value:
        code = self._code
        total = reduce(partial(code.binary, "fadd"), (code.binary("fsub", x, x) for x in values))
        nans = code.bitmask(code.binary("fcmp uno", total, total))
        return code.binary("icmp eq", nans, integer(0))

    def _add_floats(
        self,
        group: _Group,
        inputs: Sequence[Value],
        stride: Index,
        totals: list[list[Cell]],
        *,
        scales_first: bool = False,
    ) -> None:
        """Add a group's products to `totals`. Its scales multiply their sums, or else each code."""
        code, zero = self._code, literal(0, "float", self._lanes)
        sets = 2 if len(inputs) * len(self._vectors) < _LEAST_SUMS else 1
        sums = [[[code.variable(zero) for _ in range(sets)] for _ in x] for x in totals]
        for k, step, weights in self._each_step(group, prefetches=True):
            offset = self._emitter.index(k * stride)
            numbers = (code.load(code.offset(x, "float", offset), "float") for x in inputs)
            factors = [code.broadcast(x, self._lanes) for x in numbers]
            for vector, weight in enumerate(weights):
                if scales_first:
                    (scale,) = self._of_group(self._scales, group, self._vectors[vector:][:1])
                    weight = code.binary("fmul", weight, scale)
                for factor, row in zip(factors, sums, strict=True):
                    cell = row[vector][step % sets]
                    cell.set(code.intrinsic("fmuladd", factor, weight, cell.get()))
        ones = [literal(1, "float", self._lanes)] * len(self._vectors)
        for vector, scale in enumerate(
            ones if scales_first else self._of_group(self._scales, group)
        ):
            for row, kept in zip(sums, totals, strict=True):
                part, *others = (x.get() for x in row[vector])
                part = code.binary("fadd", part, *others) if others else part
                self._add_scaled(part, scale, kept[vector])

    def _add_integers(self, group: _Group, fixed: FixedPointRow, totals: list[Cell]) -> None:
        """Take as many vectors at a time as leave registers for the sums of their digits."""
        code, lanes, together = self._code, self._lanes, self._template.machine.registers // 8

        def words(vectors: range, word: int) -> list[Value]:
            codes = self._word(group, word, prefetches=vectors.start == 0)
            return [code.load(codes.after(4 * lanes * x).address, "i32", lanes) for x in vectors]

        for vectors in (self._vectors[x : x + together] for x in self._vectors[::together]):
            zeros: Sequence[Value | None] = [None] * len(vectors)
            if self._zeros:
                zeros = self._of_group(replace(self._zeros[0], wide=INT32), group, vectors)
            parts = fixed.multiply(group.first // fixed.span, partial(words, vectors), zeros)
            scales = self._of_group(self._scales, group, vectors)
            for vector, part, scale in zip(vectors, parts, scales, strict=True):
                self._add_scaled(part, scale, totals[vector])

    def _add_scaled(self, part: Value, scale: Value, total: Cell) -> None:
        # A volatile total stays in memory, and leaves the registers to the sums.
        before = self._code.load(total.pointer, "float", self._lanes, volatile=True)
        total.set(self._code.intrinsic("fmuladd", part, scale, before))

    def _each_group(self, steps: int) -> Iterator[_Group]:
        """Loop over K, taking `steps` at a time. That divides the length of the format's groups."""
        whole, rest = divmod(self._depth, steps)
        with self._emitter.loop(tap := Variable("tap", self._taps)):
            if whole:
                with self._emitter.loop(number := Variable("k.group", whole)):
                    yield _Group(tap, number * steps, steps)
            if rest:
                yield _Group(tap, whole * steps, rest)

    def _of_group(self, array: Filter, group: _Group, vectors: range | None = None) -> list[Value]:
        """Load a group's scales or zero points."""
        number = group.tap * self._groups + group.first // self._format.group
        row = array.after(number * self._channels)
        return [row.after(x * self._lanes).load(self._lanes) for x in vectors or self._vectors]

    def _word(self, group: _Group, word: Index, prefetches: bool) -> Filter:
        """Return the place of the codes for eight of a group's steps."""
        code, bits = self._code, self._format.bits
        before = group.tap * self._tap_bytes + (group.first // _WORD + word) * bits
        codes = self._codes.after(before * self._channels)
        for line in range(0, bits * self._channels * prefetches, LINE_BYTES):
            code.prefetch(code.offset(codes.address, "i8", integer(_PREFETCH_BYTES + line)))
        return codes

    def _each_step(
        self, group: _Group, prefetches: bool = False
    ) -> Iterator[tuple[Index, int, Iterator[Value]]]:
        """Loop over a group, yielding k, its place in a word, and its codes less the zero point."""
        code, bits, first = self._code, self._format.bits, group.first
        zeros = self._of_group(self._zeros[0], group) if self._zeros else None

        def centred(numbers: Iterator[Value]) -> Iterator[Value]:
            for vector, number in enumerate(numbers):
                yield code.binary("fsub", number, zeros[vector]) if zeros else number

        def steps(word: Index, count: int) -> Iterator[tuple[Index, int, Iterator[Value]]]:
            codes = self._word(group, word, prefetches)
            numbers = self._nibbles(codes) if bits == 4 else self._bytes(codes)
            for step, each in zip(range(count), numbers, strict=False):
                yield first + word * _WORD + step, step, centred(each)

        whole, rest = divmod(group.steps, _WORD)
        if whole:
            with self._emitter.loop(word := Variable("k.word", whole)):
                yield from steps(word, _WORD)
        if rest:
            yield from steps(whole, rest)

    def _bytes(self, codes: Filter) -> Iterator[Iterator[Value]]:
        """Yield each step's vectors of 8-bit codes, less any known zero point."""
        zero = literal(self._format.zero, "float", self._lanes)
        for step in range(_WORD):
            places = (codes.after(step * self._channels + x * self._lanes) for x in self._vectors)
            yield (self._code.binary("fsub", x.load(self._lanes), zero) for x in places)

    def _nibbles(self, codes: Filter) -> Iterator[Iterator[Value]]:
        """The same for 4-bit codes, each of which takes an AND and a subtraction.

        With the upper half of a word set, one mask picks both a code and a float's exponent. That
        is chosen so that the code's lowest bit is worth 1, and the float is a power of two plus the
        code.
        """
        code, lanes = self._code, self._lanes
        for half in (0, 16):
            places = (codes.after(4 * lanes * x).address for x in self._vectors)
            words = (code.load(x, "i32", lanes, volatile=True) for x in places)
            lowered = (code.binary("lshr", x, literal(half, "i32", lanes)) for x in words)
            # The fence stops LLVM from distributing each mask over the OR.
            filled = [
                code.fence(code.binary("or", x, literal(-(2**16), "i32", lanes))) for x in lowered
            ]
            for shift in range(0, 16, 4):
                power = np.float32(2 ** (23 - shift))
                mask = literal(int(power.view(np.int32)) | 15 << shift, "i32", lanes)
                offset = literal(float(power) + self._format.zero, "float", lanes)
                picked = (code.binary("and", x, mask) for x in filled)
                yield (
                    code.binary("fsub", code.convert("bitcast", x, "float"), offset) for x in picked
                )
