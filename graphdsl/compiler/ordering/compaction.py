"""Compaction: lists the places in each row at which a condition holds, in order.

The conditions are evaluated once, and packed into words of 32 bits. A scan of the words' counts
then says where each word's places go, so a word with no bit set costs one step.
"""

from dataclasses import dataclass

from graphdsl.compiler.ordering.permutations import Rows
from graphdsl.compiler.ordering.scans import parallel_scan
from graphdsl.ir.building import Indices, look_up, map_over, reduce_over, update
from graphdsl.ir.index import Index, Shape, ceil_divide
from graphdsl.ir.reducers import Total
from graphdsl.ir.scalar import Assignment, Break, Load, Scalar, call, cast, constant, guard, number
from graphdsl.ir.tensor import INT64, UINT32, Tensor

_WORD = 32


@dataclass(frozen=True)
class Selection:
    """The places of some rows that are selected. `select_where` makes one."""

    words: Tensor
    """A bit for each place."""
    ends: Tensor
    """For each word, the number of bits that are set in its row, up to that word's end."""

    def count(self, row: Indices) -> Scalar:
        """Return how many places of a row are selected, as an int64."""
        return self._before_word(row, self.words.shape[-1])

    def before(self, row: Indices, place: Index) -> Scalar:
        """Return how many places that come before this one are selected."""
        return self._before_bit(row, place // _WORD, place % _WORD)

    def places(self, most: Index) -> Rows:
        """Return the first selected place, the second and so on. `most` is the largest count.

        A row that has fewer is filled up with -1.
        """
        if 0 in self.words.shape:
            return lambda *_: constant(-1, INT64)

        def statement(output: Tensor, at: Indices, step: Indices) -> Scalar:
            """A bit that is not set writes too, where the next that is set will overwrite it."""
            row, word, bit = at[:-1], at[-1], step[0]
            rest = call("shift_right", Load(self.words, at), number(bit, UINT32))
            write = look_up(
                self._before_bit(row, word, bit),
                most,
                lambda i: Assignment(Load(output, (*row, i)), number(word * _WORD + bit, INT64)),
            )
            unless_empty = look_up(cast(rest > 0, INT64), 2, lambda x: guard([x - 1], write, 0))
            return Break(unless_empty, (rest < 2,))

        shape = (*self.words.shape[:-1], most)
        padding = map_over(shape, INT64, lambda _: constant(-1, INT64)) if shape[:-1] else None
        places = update(padding or (shape, INT64), self.words.shape, [_WORD], statement)
        return lambda row, i: Load(places, (*row, i))

    def _before_word(self, row: Indices, word: Index) -> Scalar:
        return guard([word - 1], Load(self.ends, (*row, word - 1)), 0)

    def _before_bit(self, row: Indices, word: Index, bit: Index) -> Scalar:
        lower = call("and", Load(self.words, (*row, word)), _bit(bit) - 1)
        return self._before_word(row, word) + _population(lower)


def select_where(rows: Shape, length: Index, condition: Rows) -> Selection:
    """Select the places, in rows of this length, at which the bool `condition` holds."""

    def bit(at: Indices, inner: Indices) -> Scalar:
        place = at[-1] * _WORD + inner[0]
        flag = guard([length - 1 - place], cast(condition(at[:-1], place), UINT32), 0)
        return call("shift_left", flag, number(inner[0], UINT32))

    shape = (*rows, ceil_divide(length, _WORD))
    (words,) = reduce_over(shape, [_WORD], Total(UINT32), bit)
    ends = parallel_scan(shape, len(rows), "add", lambda at: _population(Load(words, at)))
    return Selection(words, ends)


def _bit(place: Index) -> Scalar:
    return call("shift_left", 1, number(place, UINT32))


def _population(word: Scalar) -> Scalar:
    """Return how many bits of a uint32 are set, by adding neighbouring fields of growing widths."""
    pairs = word - call("and", call("shift_right", word, 1), 0x5555_5555)
    nibbles = call("and", pairs, 0x3333_3333) + call(
        "and", call("shift_right", pairs, 2), 0x3333_3333
    )
    octets = call("and", nibbles + call("shift_right", nibbles, 4), 0x0F0F_0F0F)
    return cast(call("shift_right", octets * 0x0101_0101, 24), INT64)
