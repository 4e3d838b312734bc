"""Chooses how attention is cut into work items, and each item into blocks of keys."""

from graphdsl.backends.cpu.codegen.machine import Machine
from graphdsl.ir.index import ceil_divide, maximum, minimum, never_negative
from graphdsl.ir.primitives import Attention, AttentionTile
from graphdsl.ir.shapes import estimate, extents, volume

MOST_ROWS = 192
"""Staging a key costs as much as three rows' products with it, so more rows would gain little."""
_FEWEST_ROWS = 48
_WANTED_ITEMS = 16
"""This does not follow the number of threads, since results must not."""
_FEWEST_KEYS = 128
"""The keys in a part that repay the merging of its state."""
_STAGED_FLOATS = 40_000
"""How much of the level-2 cache a block of keys and values may take."""
_LARGEST_HEAD = 1024
"""A longer dot product would have to be summed in runs, to keep its error small."""


def strip_rows(machine: Machine) -> int:
    """Return how many rows of sums, two vectors wide, the registers hold beside their operands."""
    return 6 * (machine.registers // 16)


def attention_tile(attention: Attention, machine: Machine) -> AttentionTile | None:
    """Return tiles of equal height, which are lower if there would be too few to share out.

    If there are still too few, as for one query on a long cache, the keys are cut into parts.
    """
    depth, width = attention.depth, estimate(attention.n.extent)
    if max(depth, width) > _LARGEST_HEAD:
        return None
    keys = next((x for x in (256, 128) if x * (depth + width) <= _STAGED_FLOATS), 64)
    heads, rows = maximum(volume(extents(attention.outer)), 1), attention.row.extent
    wanted = minimum(ceil_divide(_WANTED_ITEMS, heads), rows // _FEWEST_ROWS)
    tiles = maximum(maximum(ceil_divide(rows, MOST_ROWS), wanted), 1)
    strip = strip_rows(machine)
    height = maximum(ceil_divide(ceil_divide(rows, tiles), strip), 1) * strip
    parts = minimum(_WANTED_ITEMS // (heads * tiles), attention.length // _FEWEST_KEYS)
    is_tall = never_negative(rows - attention.length)  # Its rows alone give it enough items.
    return AttentionTile(height, keys, 1 if is_tall else maximum(parts, 1))
