"""Folds cards into a tree of groups, so that no level has more boxes than fit on a screen.

Each scope is a group, and so is each series of equal blocks. In a level that is still crowded, as
when a graph has no scopes, repeats are sought among the operators themselves, and what remains is
cut into runs where the fewest edges cross. Every card stays in the tree, once.
"""

import functools
import heapq
import itertools
import math
import re
from collections import Counter, defaultdict
from collections.abc import Hashable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Literal, TypeAlias

import numpy as np

from graphdsl.display.diagram import Card, Result
from graphdsl.display.markup import shorten
from graphdsl.graph.records import ScopePath, name_prefix

OUTSIDE = -1
"""The source of an edge that comes from beyond the parts in hand."""

_MOST_LINES = 22
"""A level is crowded if its boxes, one under another, are taller than this many operators'."""
_MOST_ABREAST = 5
"""A level is crowded too if more boxes than this would stand side by side."""
_MOST_TERMINALS = 4
_MOST_RUNS = 10
_LONGEST_PERIOD = 1000
_LEAST_SAVING = 3
"""Operators are folded into a repeat only if that hides this many boxes."""
_LONGEST_LABEL = 32


@dataclass(frozen=True, eq=False)
class Group:
    """A scope, a run of neighbours in one scope, or a repeat, whose parts are equal groups."""

    kind: Literal["scope", "run", "repeat"]
    scope: ScopePath
    parts: Sequence["Part"] = field(repr=False)
    """In topological order."""

    @functools.cached_property
    def cards(self) -> Sequence[Card]:
        return [card for part in self.parts for card in part.cards]

    @functools.cached_property
    def edges(self) -> Sequence[tuple[int, int]]:
        """The pairs of positions in `parts` where the second reads the first."""
        return _edges(self.parts)

    @functools.cached_property
    def structure(self) -> Hashable:
        """Equal for two groups of equal parts that are joined in the same way."""
        return self.kind == "repeat", tuple(x.structure for x in self.parts), _wiring(self.cards)

    @property
    def blocks(self) -> Sequence["Group"]:
        """The groups whose parts may show when this one is open: a repeat's blocks, or itself."""
        return [x for x in self.parts if isinstance(x, Group)] if self.kind == "repeat" else [self]


Part: TypeAlias = Card | Group


def fold(cards: Sequence[Card], *, only_scopes: bool = False) -> Group:
    """Return the tree of some cards, which are in topological order.

    With `only_scopes`, its groups are scopes and repeats of scopes, however crowded a level is.
    """
    outer = [x for x in cards if not x.scope]
    inputs, outputs = ([x for x in outer if x.kind == kind] for kind in ("input", "output"))
    body = _level(
        [x for x in cards if x.scope or x.kind not in ("input", "output")], (), only_scopes
    )
    first, last = (
        side if only_scopes or len(side) <= _MOST_TERMINALS else [_run(side, ())]
        for side in (inputs, outputs)
    )
    return Group("scope", (), [*first, *body, *last])


def label(part: Part, outer: ScopePath = ()) -> str:
    """Return a part's name as it reads inside the scope `outer`, such as "layer.0…11"."""
    first, last = (within(_end(part, side), outer) for side in (0, -1))
    if first == last and (isinstance(part, Card) or part.kind == "scope" or _is_series(part)):
        return shorten(first, _LONGEST_LABEL)
    stem = first.rstrip("0123456789")
    if _is_series(part) and stem != first and last.rstrip("0123456789") == stem != last:
        return f"{shorten(first, _LONGEST_LABEL)}…{last[len(stem) :]}"
    return f"{shorten(first, 24)} … {shorten(last, 24)}"


def within(path: str, outer: ScopePath) -> str:
    """Take the scopes `outer` off a full name. A number keeps the name before it: "layer.0"."""
    while outer:
        inner = path.removeprefix(name_prefix(outer))
        if not inner.partition(".")[0].isdigit():
            return inner
        outer = outer[:-1]
    return path


def _end(part: Part, side: int) -> str:
    """Return the full name of a card or a scope, or of the first or last in a run or a repeat."""
    if isinstance(part, Card):
        return part.name if part.kind == "kernel" else part.rows[0].path
    return ".".join(part.scope) if part.kind == "scope" else _end(part.parts[side], side)


# Scopes


def _level(cards: Sequence[Card], scope: ScopePath, only_scopes: bool) -> list[Part]:
    """Return the parts of a scope. An inner scope with only one part is replaced by that part."""
    parts: list[Part] = []
    for piece in _pieces(cards, len(scope)):
        inner = piece[0].scope[: len(scope) + 1]
        inside = _level(piece, inner, only_scopes) if len(piece) > 1 else piece
        parts.append(inside[0] if len(inside) == 1 else Group("scope", inner, inside))
    parts = list(_repeated_scopes(parts, scope))
    if only_scopes or not _is_crowded(parts):
        return parts
    return _thinned(_repeated_operators(parts, scope), scope)


def _pieces(cards: Sequence[Card], depth: int) -> list[list[Card]]:
    """Split cards by their scope at this depth, into pieces in topological order.

    A scope is one piece unless a path leaves it and comes back, as when one layer is called twice.
    """
    pieces: list[list[Card]] = []
    piece_of: dict[Card, int] = {}
    latest: dict[tuple[str, ...], int] = {}
    readers: dict[int, set[int]] = defaultdict(set)
    for card in cards:
        sources = {piece_of[x] for x in card.reads if x in piece_of}
        inner = card.scope[depth : depth + 1]
        piece = latest.get(inner) if inner else None
        if piece is None or _reaches(piece, sources - {piece}, readers):
            piece = latest[inner] = len(pieces)
            pieces.append([])
        pieces[piece].append(card)
        piece_of[card] = piece
        for source in sources - {piece}:
            readers[source].add(piece)
    return [pieces[x] for x in _earliest_first(len(pieces), readers)]


def _reaches(start: int, targets: set[int], readers: dict[int, set[int]]) -> bool:
    seen, pending = {start}, [start] * bool(targets)
    while pending and seen.isdisjoint(targets):
        found = readers[pending.pop()] - seen
        seen |= found
        pending += found
    return not seen.isdisjoint(targets)


def _earliest_first(count: int, readers: dict[int, set[int]]) -> Iterator[int]:
    """Sort nodes topologically, and otherwise by number."""
    waiting = [0] * count
    for reader in itertools.chain(*readers.values()):
        waiting[reader] += 1
    ready = [node for node in range(count) if not waiting[node]]
    while ready:
        yield (node := heapq.heappop(ready))
        for reader in readers[node]:
            waiting[reader] -= 1
            if not waiting[reader]:
                heapq.heappush(ready, reader)


# Repeats


def _repeated_scopes(parts: Sequence[Part], scope: ScopePath) -> Iterator[Part]:
    """Fold equal scopes that follow one another, or that lie side by side under numbered names."""
    for is_scope, found in itertools.groupby(parts, _is_scope):
        if not is_scope:
            yield from found
            continue
        for series in _series([x for x in found if isinstance(x, Group)]):
            repeat = Group("repeat", scope, series)
            stems = {re.sub(r"\d+", "", x.scope[-1]) for x in series}
            is_repeat = len(series) > 1 and (len(stems) == 1 or (0, 1) in repeat.edges)
            yield from [repeat] if is_repeat else series


def _repeated_operators(parts: Sequence[Part], scope: ScopePath) -> list[Part]:
    """Fold the stretches of parts that are periodic, starting with those that hide the most."""
    folded: list[list[Part]] = [[x] for x in parts]
    is_free = np.ones(len(parts), bool)
    for start, period, count in _periods(parts):
        if is_free[start : (end := start + period * count)].all():
            is_free[start:end] = False
            blocks = [Group("run", scope, parts[x : x + period]) for x in range(start, end, period)]
            found: list[Part] = []
            for series in _series(blocks):
                if (len(series) - 1) * period < _LEAST_SAVING:
                    found += (part for block in series for part in block.parts)
                else:
                    found.append(Group("repeat", scope, [_run(x.parts, scope) for x in series]))
            folded[start:end] = [found] + [[]] * (end - start - 1)
    return [part for found in folded for part in found]


def _periods(parts: Sequence[Part]) -> list[tuple[int, int, int]]:
    """Return the start, period and count of each periodic stretch, with the most savings first."""
    numbers: dict[Hashable, int] = {}
    kinds = np.array([numbers.setdefault(x.structure, len(numbers)) for x in parts])
    crossings, found = _crossings(parts), []
    for period in range(1, min(len(parts) // 2, _LONGEST_PERIOD) + 1):
        is_same = kinds[period:] == kinds[:-period]
        stretches = np.flatnonzero(np.diff(is_same, prepend=False, append=False)).reshape(-1, 2)
        lengths = stretches[:, 1] - stretches[:, 0]
        for start, end in stretches[lengths >= max(period, _LEAST_SAVING)].tolist():
            copies, slack = divmod(end - start, period)
            start += int(crossings[start : start + slack + 1].argmin())
            found.append((start, period, copies + 1))
    return sorted(found, key=lambda x: x[1] * (1 - x[2]))


def _series(blocks: Sequence[Group]) -> Iterator[Sequence[Group]]:
    """Split blocks into series of equal ones. Each reads the one before alike, or none does."""
    places = {y: (i, j) for i, x in enumerate(blocks) for j, y in enumerate(x.cards)}
    start, links = 0, None
    for place in range(1, len(blocks)):
        operands = (x for card in blocks[place].cards for x in card.operands)
        own = [
            (place - places[card][0], places[card][1], result, operand)
            for operand, (card, result) in enumerate(operands)
            if card in places and start <= places[card][0] < place
        ]
        is_regular = all(distance == 1 for distance, *_ in own) and links in (None, own)
        if is_regular and blocks[place].structure == blocks[start].structure:
            links = own
        else:
            yield blocks[start:place]
            start, links = place, None
    yield blocks[start:]


def _wiring(cards: Sequence[Card]) -> Hashable:
    """Return where each operand comes from. Those from outside are numbered as they are met."""
    places = {card: place for place, card in enumerate(cards)}
    outside: dict[Result, int] = {}
    return tuple(
        (places[source], result)
        if source in places
        else (OUTSIDE, outside.setdefault((source, result), len(outside)))
        for card in cards
        for source, result in card.operands
    )


# Runs


def _run(parts: Sequence[Part], scope: ScopePath) -> Group:
    return Group("run", scope, _thinned(parts, scope))


def _thinned(parts: Sequence[Part], scope: ScopePath) -> list[Part]:
    """Cut a crowded level into a few runs."""
    if not _is_crowded(parts):
        return list(parts)
    cuts = _around_large_groups(parts) if _lines(parts) > _MOST_LINES else []
    cuts = cuts or _narrow_places(parts)
    runs = (parts[start:end] for start, end in itertools.pairwise(sorted({0, *cuts, len(parts)})))
    return [run[0] if len(run) == 1 else _run(run, scope) for run in runs]


def _around_large_groups(parts: Sequence[Part]) -> list[int]:
    """Return cuts on both sides of each large group, so that no run hides it."""
    least = max(2, sum(len(x.cards) for x in parts) / _MOST_RUNS)
    large = (place for place, part in enumerate(parts) if len(part.cards) >= least)
    return [cut for place in large for cut in (place, place + 1)]


def _narrow_places(parts: Sequence[Part]) -> list[int]:
    """Return cuts at roughly equal distances, each where the fewest edges cross."""
    needed = max(2 * _lines(parts) / _MOST_LINES, _abreast(parts) / _MOST_ABREAST)
    count = min(math.ceil(needed), _MOST_RUNS, len(parts) // 2)
    crossings, step, cuts = _crossings(parts), len(parts) / count, []
    for middle in (step * number for number in range(1, count)):
        near = range(math.ceil(middle - step / 3), math.floor(middle + step / 3) + 1)
        cuts.append(min((crossings[x], abs(x - middle), x) for x in near)[2])
    return cuts


def _crossings(parts: Sequence[Part]) -> np.ndarray[tuple[int, ...], np.dtype[np.int64]]:
    """Return, for each position, how many parts before it are read by parts from there on."""
    last_reader = {source: target for source, target in _edges(parts) if source != OUTSIDE}
    changes = np.zeros(len(parts) + 1, np.int64)
    for source, target in last_reader.items():
        changes[source + 1] += 1
        changes[target + 1] -= 1
    return changes.cumsum()


def _edges(parts: Sequence[Part]) -> list[tuple[int, int]]:
    place_of = {card: place for place, part in enumerate(parts) for card in part.cards}
    pairs = {(place_of.get(x, OUTSIDE), y) for card, y in place_of.items() for x in card.reads}
    return sorted((source, target) for source, target in pairs if source != target)


def _is_crowded(parts: Sequence[Part]) -> bool:
    return _lines(parts) > _MOST_LINES or _abreast(parts) > _MOST_ABREAST


def _abreast(parts: Sequence[Part]) -> int:
    """Estimate the boxes in the widest layer, with all as high as they can be or all as low."""
    edges = _edges(parts)
    inner = [edge for edge in edges if edge[0] != OUTSIDE]
    depths, heights = [0] * len(parts), [0] * len(parts)
    for source, target in inner:
        depths[target] = max(depths[target], depths[source] + 1)
    for source, target in reversed(inner):
        heights[source] = max(heights[source], heights[target] + 1)
    # A layout stacks the boxes that no edge touches.
    joined = set(itertools.chain(*edges)) - {OUTSIDE}
    widths = (Counter(layers[x] for x in joined).values() for layers in (depths, heights))
    return min(max(x, default=1) for x in widths)


def _lines(parts: Sequence[Part]) -> float:
    """Return the height of some boxes, in operators' boxes. A further row is half of one."""
    kernels = (x for x in parts if isinstance(x, Card) and x.kind == "kernel")
    return len(parts) + sum(len(x.rows) for x in kernels) / 2


def _is_series(part: Part) -> bool:
    """Whether a part is a repeat of single scopes or cards, which a range of numbers can name."""
    if not isinstance(part, Group) or part.kind != "repeat":
        return False
    return part.blocks[0].kind == "scope" or len(part.blocks[0].parts) == 1


def _is_scope(part: Part) -> bool:
    return isinstance(part, Group) and part.kind == "scope"
