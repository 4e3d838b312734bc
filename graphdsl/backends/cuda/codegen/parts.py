"""Finds the parts of a contraction: outer indices that read one input, which a block stages once.

The phases of a transposed convolution are parts. Each has a filter of its own, which covers some
rectangle of the largest one's window.
"""

import itertools
from collections.abc import Iterator
from dataclasses import dataclass

from graphdsl.ir.index import Index, Symbolic, Variable, substitute
from graphdsl.ir.primitives import Contract, Contraction, TiledContract
from graphdsl.ir.scalar import rewrite
from graphdsl.ir.shapes import estimate, extents

_MOST_PARTS = 16


@dataclass(frozen=True)
class Parts:
    axes: tuple[Variable, ...]
    """The last of the outer axes. The parts are their indices, in row-major order."""
    widest: dict[Symbolic, Index]
    """The indices of a part that covers the whole window. Its input serves them all."""
    first_taps: list[tuple[int, ...]]
    """Where each part's taps start in each window."""


def part_counts(contract: Contract) -> Iterator[int]:
    """Yield each number of parts, above one, that a block could compute together."""
    for count in dict.fromkeys(count for count, _ in _last_axes(contract)):
        if count > 1 and find_parts(contract, count):
            yield count


def part_axes(contraction: Contraction, count: int) -> tuple[Variable, ...] | None:
    """Return the last outer axes that have `count` indices between them, if any do."""
    return next((axes for size, axes in _last_axes(contraction) if size == count), None)


def taps_of_parts(contraction: Contraction, count: int) -> list[tuple[Index, ...]]:
    """Return how many taps each part uses in each window."""
    return [
        tuple(substitute(window.taps, part) for window in contraction.windows)
        for part in _each_index(part_axes(contraction, count) or ())
    ]


def find_parts(contract: Contract | TiledContract, count: int) -> Parts | None:
    """Return how `count` parts share an input, or None if it cannot be shown that they do."""
    if count == 1:
        return Parts((), {}, [(0,) * len(contract.windows)])
    axes, taps = part_axes(contract, count), taps_of_parts(contract, count)
    sizes = extents(contract.taps)
    if not axes or sizes not in taps or not all(isinstance(x, int) for x in sum(taps, ())):
        return None
    parts, first_taps = _each_index(axes), []
    widest = parts[taps.index(sizes)]
    for part, used in zip(parts, taps, strict=True):
        if (first := _first_taps(contract, widest, part, used)) is None:
            return None
        first_taps.append(first)
    return Parts(axes, widest, first_taps)


def _first_taps(
    contract: Contract | TiledContract,
    widest: dict[Symbolic, Index],
    part: dict[Symbolic, Index],
    used: tuple[Index, ...],
) -> tuple[int, ...] | None:
    """Return the taps of the widest part at which its input is that of `part`'s first taps."""
    if 0 in used:
        return (0,) * len(used)
    windows, axes = contract.windows, contract.positions
    # The widest part has `spare` taps more. Try each placing of this part's taps among them, and
    # compare the two inputs over the positions that this part reaches.
    spare = [estimate(window.size) - estimate(x) for window, x in zip(windows, used, strict=True)]
    reached = [
        Variable(axis.name, axis.extent - taps * window.dilation).index
        for axis, window, taps in zip(axes, windows, spare, strict=True)
    ]
    own = rewrite(contract.input, indices=part | dict(zip(axes, reached, strict=True)))
    for first in itertools.product(*(range(taps + 1) for taps in spare)):
        moved = (x + tap * w.dilation for x, tap, w in zip(reached, first, windows, strict=True))
        if rewrite(contract.input, indices=widest | dict(zip(axes, moved, strict=True))) is own:
            return first
    return None


def _last_axes(contraction: Contraction) -> Iterator[tuple[int, tuple[Variable, ...]]]:
    """Yield ever more of the last outer axes, with their number of indices, while that is small."""
    count, outer = 1, contraction.outer
    yield count, ()
    for start in reversed(range(len(outer))):
        size = outer[start].extent
        if not isinstance(size, int) or (count := count * size) > _MOST_PARTS:
            return
        yield count, outer[start:]


def _each_index(axes: tuple[Variable, ...]) -> list[dict[Symbolic, Index]]:
    points = itertools.product(*(range(estimate(axis.extent)) for axis in axes))
    return [dict(zip(axes, point, strict=True)) for point in points]
