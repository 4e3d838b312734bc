"""Stable sorting and selection of unsigned integer keys, written with maps, reductions and updates.

A short row is sorted by counting the keys that come before each. A long one takes a radix sort,
whose number of passes depends on the keys' width and not on the length, which may be symbolic.
"""

import math
from collections.abc import Callable
from dataclasses import dataclass, replace
from functools import partial
from typing import TypeAlias

import numpy as np

import graphdsl.limits as limits
from graphdsl.compiler.ordering.scans import serial_scan
from graphdsl.ir.building import Indices, look_up, map_over, reduce_over, update
from graphdsl.ir.index import Index, Shape, ceil_divide, high, low, minimum
from graphdsl.ir.reducers import Smallest, Total, lowest
from graphdsl.ir.scalar import (
    Assignment,
    Load,
    Scalar,
    call,
    cast,
    constant,
    guard,
    number,
    select,
    to_bits,
)
from graphdsl.ir.shapes import estimate
from graphdsl.ir.tensor import INT32, INT64, UINT16, UINT32, UINT64, DType, Tensor, is_float

Rows: TypeAlias = Callable[[Indices, Index], Scalar]
"""Gives an element from the indices of its row, and its place in that row."""

_SHORT = 192
"""The longest row that is sorted by counting."""
_DIGIT_BITS = 8
_DIGITS = 2**_DIGIT_BITS
_BLOCK = 1024
"""How many keys one thread counts in a pass of the radix sort."""
_GROUP = 16
"""The size of the groups that a selection chooses among, if the sizes are symbolic."""


@dataclass(frozen=True)
class Keys:
    """Rows of keys to put in order. Each is a uint32, or a uint64 if it has over 32 `bits`."""

    rows: Shape
    length: Index
    bits: int
    at: Rows

    @property
    def dtype(self) -> DType:
        return UINT32 if self.bits <= 32 else UINT64

    def at_place(self, row: Indices, place: Scalar) -> Scalar:
        return look_up(place, self.length, lambda i: self.at(row, i))


def key_of(value: Scalar, dtype: DType, descending: bool = False) -> Scalar:
    """Return an unsigned integer that is smaller for a value that comes sooner.

    It is made from the bits alone, so a kernel that flushes denormals still orders them. Every NaN
    has one key, as the largest value, and so have both zeros.
    """
    key = cast(to_bits(value, dtype), UINT64 if dtype.itemsize == 8 else UINT32)
    sign = 1 << (8 * dtype.itemsize - 1)
    if is_float(dtype):
        infinity = np.array(np.inf, dtype).view(f"u{dtype.itemsize}").item()
        size = call("and", key, sign - 1)
        key = select(size > infinity, 2 * sign - 1, select(key < sign, size + sign, sign - size))
    elif dtype.kind == "i":
        key = call("xor", key, sign)
    return call("xor", key, 2 * sign - 1) if descending else key


def sorted_places(keys: Keys) -> Rows:
    """Return the place in its row of the smallest key, the next, and so on, with ties in order."""
    if high(keys.length) <= _SHORT:
        return _sort_by_counting(keys)
    if low(keys.length) > _SHORT:
        return radix_sort(keys)

    # Each method gets a first axis, which is empty in a run whose length suits the other.
    is_long = minimum(keys.length // (_SHORT + 1), 1)
    keys = Keys((is_long, *keys.rows), keys.length, keys.bits, _under_first_axis(keys.at))
    long = radix_sort(keys)
    short = _sort_by_counting(
        replace(keys, rows=(1 - is_long, *keys.rows[1:]), length=minimum(keys.length, _SHORT))
    )
    return lambda row, i: guard([is_long - 1], long((0, *row), i), short((0, *row), i))


def smallest_places(keys: Keys, count: Index, *, is_nested: bool = False) -> Rows:
    """Return `sorted_places`, for the first `count` of each row alone.

    The row is cut into groups. Only the `count` groups with the smallest minima can hold an answer,
    so just they are sorted, with what is left over after the last whole group.
    """
    size = _group_size(keys, count, is_nested)
    if size == 1:
        return sorted_places(keys)
    groups = keys.length // size
    kept = minimum(count, groups)
    (minima,) = reduce_over(
        (*keys.rows, groups),
        [size],
        Smallest(keys.dtype),
        lambda at, inner: keys.at(at[:-1], at[-1] * size + inner[0]),
    )
    best = smallest_places(replace(keys, length=groups, at=_rows_of(minima)), kept, is_nested=True)

    # The groups go back into the row's order, so that the last sort leaves ties in that order.
    bits = int(min(high(groups), limits.SORTED)).bit_length()
    numbers = Keys(keys.rows, kept, bits, lambda row, i: cast(best(row, i), UINT32))
    order = sorted_places(numbers)
    chosen = stored(keys.rows, kept, UINT32, lambda row, i: numbers.at_place(row, order(row, i)))

    def at_source(row: Indices, i: Index, value: Callable[[Index], Scalar]) -> Scalar:
        """Return `value` of the place in the row that a candidate comes from."""
        grouped = look_up(chosen(row, i // size), groups, lambda x: value(x * size + i % size))
        if keys.length % size == 0:
            return grouped
        return guard([kept - 1 - i // size], grouped, value(groups * size + i % size))

    length = kept * size + keys.length % size
    candidates = replace(
        keys, length=length, at=lambda row, i: at_source(row, i, partial(keys.at, row))
    )
    winners = smallest_places(candidates, count, is_nested=True)
    return lambda row, i: look_up(
        winners(row, i), length, lambda j: at_source(row, j, lambda x: number(x, INT64))
    )


def _group_size(keys: Keys, count: Index, is_nested: bool) -> int:
    """Return the size that makes the groups about as many as the candidates, or 1 for no groups.

    Groups within groups are worth their kernels only if they save a radix sort, or most of the
    comparisons of wide keys in many rows.
    """
    length = keys.length
    if (
        keys.bits > 32
        and estimate(*keys.rows) >= 64
        and max(48, 12 * high(count)) <= high(length) <= _SHORT
    ):
        return 4
    if high(length) <= (_SHORT if is_nested else 2 * _GROUP) or high(length) < 8 * low(count):
        return 1
    if not is_nested and not (isinstance(length, int) and isinstance(count, int)):
        return _GROUP
    most, kept = high(length), high(count)
    if kept == 0 or (is_nested and not 8 * kept <= most <= _SHORT**2 / kept):
        return 1
    return 1 << round(math.log2(most / kept) / 2)


def _sort_by_counting(keys: Keys) -> Rows:
    # Before AVX-512, x86 compares only signed vectors.
    shape, signed = (*keys.rows, keys.length), INT32 if keys.dtype == UINT32 else INT64
    key = stored(
        keys.rows,
        keys.length,
        signed,
        lambda row, i: cast(keys.at(row, i), signed) + lowest(signed),
    )

    def comes_before(at: Indices, other: Indices) -> Scalar:
        mine, theirs = key(at[:-1], at[-1]), key(at[:-1], other[0])
        is_earlier = number(other[0], INT32) < number(at[-1], INT32)
        wins_tie = call("and", call("equal", mine, theirs), is_earlier)
        return cast(call("or", wins_tie, theirs < mine), INT32)

    (ranks,) = reduce_over(shape, [keys.length], Total(INT32), comes_before)
    return permuted(keys.rows, keys.length, INT64, _rows_of(ranks), lambda _, i: number(i, INT64))


def radix_sort(keys: Keys) -> Rows:
    """Sort by each digit in turn, from the lowest. An item is 32 bits of a key, above its place."""

    def by_word(first_bit: int, key: Rows, place: Rows) -> Rows:
        def item(row: Indices, i: Index) -> Scalar:
            word = call("shift_right", cast(key(row, i), UINT64), first_bit)
            return call("or", call("shift_left", word, 32), cast(place(row, i), UINT64))

        items = stored(keys.rows, keys.length, UINT64, item)
        for bit in range(0, min(keys.bits - first_bit, 32), _DIGIT_BITS):
            items = _sort_by_digit(keys.rows, keys.length, items, 32 + bit)
        return lambda row, i: cast(cast(items(row, i), UINT32), INT64)

    places = by_word(0, keys.at, lambda _, i: number(i, INT64))
    if keys.bits <= 32:
        return places
    return by_word(32, lambda row, i: keys.at_place(row, places(row, i)), places)


def _sort_by_digit(rows: Shape, length: Index, items: Rows, shift: int) -> Rows:
    """Return the items in the stable order of their digit at bit `shift`.

    An item goes after those with a smaller digit, and those with its own in earlier blocks or
    earlier in its block. So each block has a tally: a count for each digit, and then for each item
    what the count of its digit was once it had been counted.
    """
    blocks, size = ceil_divide(length, _BLOCK), minimum(length, _BLOCK)

    def with_digit(row: Indices, i: Index, value: Callable[[Index], Scalar]) -> Scalar:
        return look_up(
            call("and", call("shift_right", items(row, i), shift), _DIGITS - 1), _DIGITS, value
        )

    def count(tally: Tensor, block: Indices, step: Indices) -> Scalar:
        def increment(digit: Index) -> Scalar:
            counter = Load(tally, (*block, digit))
            return Assignment(
                Load(tally, (*block, _DIGITS + step[0])), Assignment(counter, counter + 1)
            )

        i = block[-1] * _BLOCK + step[0]
        return guard([length - 1 - i], with_digit(block[:-1], i, increment), 0)

    zeros = map_over((*rows, blocks, _DIGITS + size), UINT16, lambda _: constant(0, UINT16))
    tallies = update(zeros, (*rows, blocks), [size], count)

    def in_previous_block(at: Indices) -> Scalar:
        *row, block, digit = at
        return guard([block - 1], cast(Load(tallies, (*row, block - 1, digit)), UINT32), 0)

    # One more block gives the totals for the whole row. A row of one block has those in its tally.
    shape = (*rows, blocks + 1, _DIGITS)
    is_one = high(blocks) <= 1
    earlier = tallies if is_one else serial_scan(shape, len(rows), "add", in_previous_block)

    def with_previous_digit(at: Indices) -> Scalar:
        *row, digit = at
        total = Load(earlier, (*row, 0 if is_one else blocks, digit - 1))
        return guard([digit - 1, blocks - 1], cast(total, UINT32), 0)

    smaller = serial_scan((*rows, _DIGITS), len(rows), "add", with_previous_digit)

    def destination(row: Indices, i: Index) -> Scalar:
        block = (*row, i // _BLOCK)

        def first(digit: Index) -> Scalar:
            before = Load(smaller, (*row, digit))
            return before if is_one else before + Load(earlier, (*block, digit))

        counted = cast(Load(tallies, (*block, _DIGITS + i % _BLOCK)), UINT32)
        return with_digit(row, i, first) + counted - 1

    return permuted(rows, length, UINT64, destination, items)


def permuted(rows: Shape, length: Index, dtype: DType, destination: Rows, value: Rows) -> Rows:
    """Return each `value` moved to its `destination` in its row. No two of those may be equal."""

    def statement(output: Tensor, at: Indices, _: Indices) -> Scalar:
        row, i = at[:-1], at[-1]
        return look_up(
            destination(row, i),
            length,
            lambda j: Assignment(Load(output, (*row, j)), value(row, i)),
        )

    return _rows_of(update(((*rows, length), dtype), (*rows, length), [], statement))


def stored(rows: Shape, length: Index, dtype: DType, value: Rows) -> Rows:
    """Return `value`, computed once and kept in memory.

    A map might be fused into each of its readers and round differently there, and ranks are a
    permutation only if every comparison sees the same keys.
    """

    def statement(output: Tensor, at: Indices, _: Indices) -> Scalar:
        return Assignment(Load(output, at), value(at[:-1], at[-1]))

    return _rows_of(update(((*rows, length), dtype), (*rows, length), [], statement))


def _rows_of(tensor: Tensor) -> Rows:
    return lambda row, i: Load(tensor, (*row, i))


def _under_first_axis(value: Rows) -> Rows:
    return lambda row, i: value(row[1:], i)
