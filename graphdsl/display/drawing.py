"""Draws a tree of cards. Each level is laid out alone, and an open group is a frame round one."""

import functools
import itertools
from collections import defaultdict
from collections.abc import Collection, Iterator, Sequence
from dataclasses import dataclass

from graphdsl.display.diagram import Card, Row
from graphdsl.display.folding import OUTSIDE, Group, Part, label, within
from graphdsl.display.layout import Point, arrange
from graphdsl.display.markup import (
    GREY,
    MUTED,
    PURPLE,
    TEAL,
    TIMES,
    Picture,
    colour_of,
    counted,
    shorten,
    tag,
    text,
    tooltip,
    width_of,
)
from graphdsl.graph.records import ScopePath

_ROW, _HEADER, _PADDING, _PORT = 22, 20, 12, 12
_MOST_PORTS = 5
_SCREEN = 960, 1040
_SMALL = 300
"""A picture no taller than this says too little, so a group that adds height opens, fit or not."""


@dataclass(frozen=True)
class Box:
    """A drawn part, or with no part a port, which stands for what a group reads from outside."""

    part: Part | None
    width: float
    height: float
    markup: str
    """SVG with the box's top left at the origin."""


@dataclass(frozen=True)
class Level:
    """The parts of one group, laid out."""

    width: float
    height: float
    boxes: Sequence[tuple[Box, Point]]
    """Each box, with the middle of its top."""
    arrows: Sequence[tuple[int, str]]
    """The position in `boxes` of each arrow's source, and the arrow's SVG."""

    @property
    def markup(self) -> str:
        boxes = (_moved(box.markup, x - box.width / 2, y) for box, (x, y) in self.boxes)
        return "\n".join([*(arrow for _, arrow in self.arrows), *boxes])


def draw(root: Group, title: str) -> Picture:
    """Draw a tree, with as many groups open as fit on a screen."""
    level = lay_out(root, groups_to_open(root))
    return Picture(title, level.width, level.height, level.markup)


def groups_to_open(root: Group) -> list[Group]:
    """Return the groups that a first picture shows open: outer before inner, large before small."""
    opened: list[Group] = []
    level, frames = lay_out(root, opened), [root]
    while frames:
        groups = [x for frame in frames for x in frame.blocks[0].parts if isinstance(x, Group)]
        frames = []
        for group in sorted(groups, key=lambda x: -len(x.cards)):
            trial = lay_out(root, [*opened, group])
            # A group with most of the graph in it is worth some scrolling.
            is_most = group in root.parts and 2 * len(group.cards) > len(root.cards)
            tallest = _SCREEN[1] * (1.25 if is_most else 1)
            fits = trial.width <= max(_SCREEN[0], level.width) and trial.height <= tallest
            if fits or (level.height <= _SMALL and trial.height > level.height):
                level = trial
                opened.append(group)
                frames.append(group)
    return opened


def lay_out(group: Group, opened: Collection[Group] = (), *, tooltips: bool = True) -> Level:
    """Lay out a group's parts. Those in `opened` show their own, and a repeat its first block's."""
    rows = {x: _rows(x, group.scope, tooltips) for x in group.parts if x not in opened}
    needed = {
        part: max(width_of(f"{x.path} {x.detail}  {x.shape}") for x in lines) + 2 * _PADDING
        for part, lines in rows.items()
    }
    # All but the far widest share a width, so that they line up.
    widths = sorted(needed.values()) or [0]
    usual = max(140, *(x for x in widths if x <= 1.6 * widths[len(widths) // 2]))
    boxes = [
        _frame(part, group.scope, opened)
        if isinstance(part, Group) and part in opened
        else _closed(part, rows[part], round(max(needed[part], 0 if _is_terminal(part) else usual)))
        for part in group.parts
    ]
    edges = [edge for edge in group.edges if edge[0] != OUTSIDE]
    for name, readers in (ports := _ports(group)):
        edges += ((len(boxes), reader) for reader in readers)
        width = round(width_of(name))
        boxes.append(Box(None, width, _PORT, text(name, width / 2, 8, "middle", opacity=MUTED)))
    layout = arrange([(box.width, box.height) for box in boxes], edges, len(ports))
    arrows = [(edge[0], _arrow(tuple(layout.routes[edge]))) for edge in edges]
    return Level(layout.width, layout.height, list(zip(boxes, layout.tops, strict=True)), arrows)


def count_of(group: Group) -> str:
    """Return how a repeat's count is written, or "" for another group."""
    if group.kind != "repeat":
        return ""
    return f"{TIMES}{len(group.parts):,}{'' if (0, 1) in group.edges else ' side by side'}"


def _ports(group: Group) -> list[tuple[str, Sequence[int]]]:
    """Name what a group reads from outside, with the positions of the parts that read each.

    An arrow to a group ends at its frame, so without these a skip connection would not be seen.
    There are none if that arrow can only lead to the one part at the top.
    """
    inside, readers = set(group.cards), defaultdict(set)
    for place, part in enumerate(group.parts):
        for source in (x for card in part.cards for x in card.reads if x not in inside):
            readers[source].add(place)
    if len(readers) > _MOST_PORTS:
        return [(counted(len(readers), "input"), sorted(set().union(*readers.values())))]
    fed = {target for source, target in group.edges if source != OUTSIDE}
    if list(readers.values()) == [{0}] and len(fed) == len(group.parts) - 1:
        return []
    return [(_origin(x, group.scope), sorted(places)) for x, places in readers.items()]


def _origin(card: Card, reader: ScopePath) -> str:
    """Name a card as seen from the scope `reader`: by its own scope, unless that is around both."""
    shared = reader
    while card.scope[: len(shared)] != shared:
        shared = shared[:-1]
    if shared == card.scope:
        return label(card, shared)
    return shorten(within(".".join(card.scope), shared), 32)


def _rows(part: Part, outer: ScopePath, tooltips: bool) -> list[Row]:
    """Return the lines of a closed box, with names as they read inside the scope `outer`."""
    if isinstance(part, Card):
        return [
            Row(shorten(within(x.path, outer), 32), x.detail, x.shape, x.tooltip * tooltips)
            for x in part.rows
        ]
    block = part.blocks[0]
    contents = counted(len(block.cards), block.cards[0].kind)
    detail = f"{count_of(part)}, {contents} each" if part.kind == "repeat" else contents
    inside = "\n".join(label(x, block.scope) for x in block.parts) if tooltips else ""
    return [Row(label(part, outer), detail, part.cards[-1].rows[-1].shape, inside)]


def _closed(part: Part, rows: Sequence[Row], width: float) -> Box:
    is_kernel = isinstance(part, Card) and part.kind == "kernel"
    height = _ROW * len(rows) + 4 + _HEADER * is_kernel
    return Box(part, width, height, "".join(_card(part, rows, width, height)))


def _card(part: Part, rows: Sequence[Row], width: float, height: float) -> Iterator[str]:
    y, weight = 17, None
    if isinstance(part, Group):
        weight = "bold"
        yield _outline(width, height, TEAL, 0.16)
        yield _pile(part, width, height)
    elif part.kind == "kernel":
        colour, y = colour_of(part.name), y + _HEADER
        band = f"M0 {_HEADER}V6q0-6 6-6H{width - 6}q6 0 6 6V{_HEADER}Z"
        yield _outline(width, height, colour)
        yield tag("path", d=band, fill=colour, fill_opacity=0.3)
        yield text(part.name, _PADDING, 14, font_weight="bold", font_size=11)
    elif _is_terminal(part):
        yield _outline(width, height, PURPLE, radius=13)
    else:
        yield _outline(width, height, GREY)
    for row in rows:
        yield text(row.path, _PADDING, y, font_weight=weight)
        yield text(row.detail, _PADDING + width_of(f"{row.path} "), y, opacity=MUTED)
        yield text(row.shape, width - _PADDING, y, "end", opacity=MUTED)
        yield tooltip(row.tooltip, 0, y - 15, width, _ROW)
        y += _ROW


def _frame(group: Group, outer: ScopePath, opened: Collection[Group]) -> Box:
    level, name, count = lay_out(group.blocks[0], opened), label(group, outer), count_of(group)
    width = round(max(level.width, width_of(f"{name}  {count}") + 2 * _PADDING))
    height = _HEADER + level.height
    parts = [
        _outline(width, height, TEAL, 0.05),
        _pile(group, width, height),
        text(name, _PADDING, 17, font_weight="bold"),
        text(count, width - _PADDING, 17, "end", font_weight="bold"),
        _moved(level.markup, (width - level.width) / 2, _HEADER),
    ]
    return Box(group, width, height, "".join(parts))


@functools.lru_cache(maxsize=256, typed=True)
def _outline(width: float, height: float, colour: str, fill: float = 0.1, radius: int = 6) -> str:
    return tag(
        "rect", width=width, height=height, rx=radius, fill=colour, fill_opacity=fill, stroke=colour
    )


def _pile(group: Group, width: float, height: float) -> str:
    """Draw the edge of a second box behind a repeat's."""
    path = f"M4 {height}q1 3 5 3H{width - 3}q6 0 6-6V9q0-4-3-5"
    return tag("path", d=path, fill="none", stroke=TEAL) if group.kind == "repeat" else ""


@functools.lru_cache(maxsize=1024)  # The levels of a large graph are much alike.
def _arrow(route: tuple[Point, ...]) -> str:
    """Draw an edge. Each point on it is written `x,y`, by which the interactive view moves it."""
    x, y = route[-1]
    path = "M{:.0f},{:.0f}".format(*route[0])
    for (x0, y0), (x1, y1) in itertools.pairwise([*route[:-1], (x, y - 6)]):
        middle = (y0 + y1) / 2
        bend = "L" if x0 == x1 else f"C{x0:.0f},{middle:.0f} {x1:.0f},{middle:.0f} "
        path += f"{bend}{x1:.0f},{y1:.0f}"
    line = tag("path", d=path, fill="none", stroke=GREY, stroke_width=1.4)
    return line + tag("path", d=f"M{x:.0f},{y:.0f}l-4-7h8Z", fill=GREY)


def _moved(markup: str, x: float, y: float) -> str:
    return tag("g", markup, transform=f"translate({x:.0f} {y:.0f})")


def _is_terminal(part: Part) -> bool:
    return isinstance(part, Card) and part.kind not in ("operator", "kernel")
