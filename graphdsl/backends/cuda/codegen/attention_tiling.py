"""Chooses how attention.cuh divides its work: among blocks, and among a block's warps."""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass, replace

from graphdsl.backends.cuda.codegen.geometry import PACKET_BYTES
from graphdsl.backends.cuda.runtime.driver import Card
from graphdsl.ir.index import Index, ceil_divide, high, low, maximum, minimum, never_negative
from graphdsl.ir.primitives import Attention, AttentionTile, Precision
from graphdsl.ir.shapes import estimate, extents, volume

_FRAGMENT = 16
"""The rows of one tensor-core instruction, which is the fewest that a warp takes."""
_MOST_HELD = 160
"""The sums and scores that a thread may hold, which leaves it registers for operands and hooks."""
_REGISTERS_FOR_SCORE = {"float16": 1, "tf32": 2, "float32": 3}
"""A score's own register, and those that wider operands take on their way to the products."""
_LONG_PROMPT = 2048
"""A symbolic number of rows is tiled as if it were this, since a short run is quick in any tile."""
_SHORTEST_PART = 256
"""The fewest keys whose time is worth that of merging their state."""


@dataclass(frozen=True)
class Blocking:
    """How a block's warps divide its work. `Blocking` in attention_tiling.cuh describes it."""

    down: int
    keys: int
    warps_down: int
    slices: int

    @property
    def block_rows(self) -> int:
        return _FRAGMENT * self.down * self.warps_down

    @property
    def block_keys(self) -> int:
        return self.keys * self.slices


@dataclass(frozen=True, kw_only=True)
class CudaAttentionTile(AttentionTile):
    many_rows: Blocking
    few_rows: Blocking
    """The blocking for a run whose rows all fit in it."""
    columns: int
    """The columns of the values that a block takes. Wider values repeat the scores."""

    @property
    def threads(self) -> int:
        return 32 * self.many_rows.warps_down * self.many_rows.slices

    @property
    def packet(self) -> int:
        """The number of operands in a packet, which is 16 bytes."""
        return 8 if self.operands == "float16" else 4

    @property
    def sums_pitch(self) -> int:
        """The floats from one row's state to the next in shared memory, padded for the banks."""
        return self.columns + {"float16": 8, "tf32": 4, "float32": 16}[self.operands]

    def packets(self, length: int) -> int:
        """Return the packets that hold a line of operands. An instruction takes them in pairs."""
        return -(-length // (2 * self.packet)) * 2

    def shared_bytes(self, depth: int) -> int:
        def staged(lines: int, length: int) -> int:
            packets = self.packets(length)
            return PACKET_BYTES * packets * (lines + (1 if packets > 4 else 8 // packets))

        def needed(x: Blocking) -> int:
            keys = staged(x.block_keys, depth) + staged(x.block_keys, self.columns)
            states = 4 * x.slices * x.block_rows * self.sums_pitch
            return max(staged(x.block_rows, depth) + keys, states)

        return max(needed(self.many_rows), needed(self.few_rows))

    def __str__(self) -> str:
        few = f"; for up to {self.few_rows.block_rows} queries, {self.few_rows.block_keys} keys"
        return super().__str__() + few * (self.few_rows != self.many_rows)


def choose_tile(attention: Attention, card: Card, operands: Precision) -> CudaAttentionTile | None:
    """Return the first of the candidates that fits in shared memory, or None if none does."""
    for tile in _candidates(attention, card, operands):
        # A second block on a multiprocessor is worth more than the largest tiles are.
        is_large = tile.many_rows.down > 1 or tile.many_rows.keys > 32
        room = card.shared_bytes // (2 if is_large else 1)
        if tile.shared_bytes(attention.depth) <= room:
            tile = _with_few_rows(tile, attention, card)
            return replace(tile, parts=_parts(tile, attention, card))
    return None


def column_blocks(attention: Attention, tile: CudaAttentionTile) -> int:
    return -(-estimate(attention.n.extent) // tile.columns)


def _candidates(
    attention: Attention, card: Card, operands: Precision
) -> Iterator[CudaAttentionTile]:
    """Yield the tiles that fit in registers and would fill the card, from the largest down."""
    width, unit = estimate(attention.n.extent), 32 if operands == "tf32" else 16
    sizes = attention.row.extent, attention.length
    rows, length = (max(estimate(x), int(min(high(x), _LONG_PROMPT))) for x in sizes)
    # A long range of keys fills the card by being cut into parts.
    parts = estimate(attention.length) // (4 * _SHORTEST_PART) if _may_cut(attention) else 1
    others = estimate(*extents(attention.outer), parts)
    for warps, widest in itertools.product((4, 2, 1), (256, 128)):
        columns = -(-width // (-(-width // widest) * unit)) * unit
        shapes = [(2, warps), *((1, x) for x in (4, 2, 1) if x <= warps)]
        for (down, warps_down), keys in itertools.product(shapes, (64, 32, 16)):
            blocking = Blocking(down, keys, warps_down, warps // warps_down)
            tiles = -(-rows // blocking.block_rows)
            is_wasteful = blocking.block_rows > _FRAGMENT and (
                3 * others * tiles < 2 * down * card.multiprocessors
                or tiles * blocking.block_rows >= (1.25 if down > 1 else 2) * rows
            )
            is_long = keys > _FRAGMENT and (
                blocking.block_keys > (128 if operands == "float16" else 64)
                or blocking.block_keys >= 2 * length
            )
            held = down * (columns + keys * _REGISTERS_FOR_SCORE[operands]) // 2
            if held <= _MOST_HELD and not is_wasteful and not is_long:
                yield CudaAttentionTile(
                    blocking.block_rows,
                    blocking.block_keys,
                    operands=operands,
                    many_rows=blocking,
                    few_rows=blocking,
                    columns=columns,
                )


def _with_few_rows(tile: CudaAttentionTile, attention: Attention, card: Card) -> CudaAttentionTile:
    """Return the tile with a second blocking, if a run may have rows for only one warp."""
    if low(attention.row.extent) > _FRAGMENT or tile.rows == _FRAGMENT:
        return tile
    # More keys at a time keep more of them on their way from memory, but must not cost a block.
    for keys, room in ((32, tile.shared_bytes(attention.depth)), (16, card.shared_bytes)):
        both = replace(tile, few_rows=Blocking(1, keys, 1, tile.threads // 32))
        if both.shared_bytes(attention.depth) <= room:
            return both
    return tile


def _may_cut(attention: Attention) -> bool:
    """Whether the keys may outnumber the rows. If not, the rows fill the card before parts pay."""
    return not never_negative(attention.row.extent - attention.length)


def _parts(tile: CudaAttentionTile, attention: Attention, card: Card) -> Index:
    """Return the parts that the keys are cut into, which are as many as fill the card.

    A multiprocessor is full with one whole tile of rows, or with two of up to half the rows.
    """
    rows, length = attention.row.extent, attention.length
    if not _may_cut(attention):
        return 1
    halves = ceil_divide(rows, max(estimate(tile.rows) // 2, _FRAGMENT))
    load = volume([*extents(attention.outer), halves, column_blocks(attention, tile)])
    return maximum(
        minimum(2 * card.multiprocessors // maximum(load, 1), length // _SHORTEST_PART), 1
    )
