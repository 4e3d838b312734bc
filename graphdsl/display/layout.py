"""Lays out a directed graph of boxes in layers, by Sugiyama's method.

fast-sugiyama assigns the layers and the order within each, but treats nodes as points. This module
adds their sizes, and routes the edges.
"""

import functools
import itertools
import statistics
from collections import defaultdict
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

Point = tuple[float, float]
Edge = tuple[int, int]

_GAP_ACROSS, _GAP_DOWN, _MARGIN = 20, 18, 10
_GAP_OF_EDGES = 6


@dataclass(frozen=True)
class Layout:
    width: float
    height: float
    tops: Sequence[Point]
    """The middle of each box's top."""
    routes: Mapping[Edge, Sequence[Point]]
    """For each edge, where it enters and leaves each layer that it touches."""


def arrange(sizes: Sequence[Point], edges: Sequence[Edge], labels: int = 0) -> Layout:
    """Place boxes of these widths and heights, so that every edge points down the page.

    The last few may be `labels`, which give way so that the other boxes line up.
    """
    from fast_sugiyama import from_edges

    if not sizes:
        return Layout(0, 0, [], {})
    places, successors = _rank(len(sizes), tuple(edges), from_edges)
    size = defaultdict(lambda: (0.0, 0.0), enumerate(sizes))
    layers: dict[int, list[int]] = defaultdict(list)
    for node in sorted(places, key=places.__getitem__):
        layers[places[node][1]].append(node)

    rows = list(layers.values())
    columns = _straighten(rows, {node: x for node, (x, _) in places.items()}, len(sizes) - labels)
    widths = {node: size[node][0] for node in places}
    left = _pack(rows, columns, widths)
    right = _pack([row[::-1] for row in rows], {n: -x for n, x in columns.items()}, widths)
    # Packed to either side the boxes do not overlap, so neither do they half-way between.
    middle = {node: (left[node] - right[node]) / 2 for node in places}
    shift = _MARGIN - min(middle[node] - widths[node] / 2 for node in places)
    x = {node: round(value + shift) for node, value in middle.items()}

    top, bottom, y = {}, {}, float(_MARGIN)
    for _, layer in sorted(layers.items()):
        height = max(size[node][1] for node in layer)
        y += 5 * (len(layer) > 1 and y > _MARGIN)  # Room for edges to fan out, and in again.
        for node in layer:
            top[node], bottom[node] = y, y + height
        y += height + _GAP_DOWN + 5 * (len(layer) > 1)

    routes = {}
    for source in range(len(sizes)):
        for node in successors[source]:
            route = [(x[source], top[source] + size[source][1]), (x[source], bottom[source])]
            while node >= len(sizes):
                route += [(x[node], top[node]), (x[node], bottom[node])]
                (node,) = successors[node]
            routes[source, node] = [*route, (x[node], top[node])]
    tops = [(x[node], top[node]) for node in range(len(sizes))]
    width = max(x[node] + widths[node] / 2 for node in places) + _MARGIN
    return Layout(width, max(bottom.values()) + _MARGIN, tops, routes)


@functools.lru_cache(maxsize=256)  # A network's blocks have few patterns of edges between them.
def _rank(
    count: int, edges: tuple[Edge, ...], from_edges: Callable[..., Any]
) -> tuple[dict[int, tuple[float, int]], dict[int, list[int]]]:
    """Return each node's column and layer, and its successors.

    Nodes numbered from `count` on are dummy nodes, where an edge crosses a layer.
    """
    places: dict[int, tuple[float, int]] = {}
    successors: dict[int, list[int]] = defaultdict(list)
    dummies, start = itertools.count(count), 0.0
    for part in _components(count, edges):
        # The library numbers dummy nodes up from its count of nodes, so ours are negative.
        negative = [(~source, ~target) for source, target in part]
        ((positions, _, _, links),) = from_edges(negative, vertex_spacing=100, dummy_vertices=True)
        node = {key: ~int(key) if int(key) < 0 else next(dummies) for key, _ in positions}
        levels = sorted({y for _, (_, y) in positions}, reverse=True)
        layer = {y: number for number, y in enumerate(levels)}
        boxes = [(y, x, node[key]) for key, (x, y) in positions if node[key] < count]
        side = -1 if _is_backwards(boxes) else 1
        first = min(side * x for _, (x, _) in positions)
        for key, (x, y) in positions:
            places[node[key]] = (start + round((side * x - first) / 10), layer[y])
        for source, target in links or ():
            successors[node[source]].append(node[target])
        start = max(column for column, _ in places.values()) + 1
    isolated = [node for node in range(count) if node not in places]
    places |= {node: (start, layer) for layer, node in enumerate(isolated)}
    return places, successors


def _is_backwards(boxes: Sequence[tuple[float, float, int]]) -> bool:
    """Whether most neighbours in a layer have the later node on the left. A box is (y, x, node)."""
    pairs = itertools.pairwise(sorted(boxes))
    return sum(1 if a > b else -1 for (y, _, a), (z, _, b) in pairs if y == z) > 0


def _components(count: int, edges: Sequence[Edge]) -> list[list[Edge]]:
    """Split the edges into connected components.

    Given several at once, fast-sugiyama confuses the dummy nodes of one with the nodes of another.
    """
    group = list(range(count))
    for source, target in edges:
        kept, merged = group[source], group[target]
        group = [kept if x == merged else x for x in group]
    parts = defaultdict(list)
    for edge in edges:
        parts[group[edge[0]]].append(edge)
    return list(parts.values())


def _straighten(
    rows: Sequence[Sequence[int]], columns: Mapping[int, float], count: int
) -> dict[int, float]:
    """Return columns in which layers of one box line up, so that skip connections go round them."""
    boxes = [[columns[node] for node in row if node < count] for row in rows]
    trunk = statistics.median_low([x[0] for x in boxes if len(x) == 1] or [0])
    return {
        node: columns[node] + (trunk - found[0] if len(found) == 1 else 0)
        for row, found in zip(rows, boxes, strict=True)
        for node in row
    }


def _pack(
    rows: Sequence[Sequence[int]], columns: Mapping[int, float], widths: Mapping[int, float]
) -> dict[int, float]:
    """Return each node's centre, as far left as possible with the columns straight and in order."""
    neighbour = {node: before for row in rows for before, node in itertools.pairwise(row)}
    centres: dict[int, float] = {}
    x = 0.0
    for _, group in itertools.groupby(sorted(columns, key=columns.__getitem__), columns.get):
        column = list(group)
        for node in column:
            if (before := neighbour.get(node)) in centres:
                both = widths[before] + widths[node]
                x = max(x, centres[before] + both / 2 + (_GAP_ACROSS if both else _GAP_OF_EDGES))
        centres |= dict.fromkeys(column, x)
    return centres
