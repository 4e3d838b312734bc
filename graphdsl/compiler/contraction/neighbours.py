"""Finds what lies next to a contraction: the primitives that only maps come between."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Set

from graphdsl.ir.primitives import Graph, Map, Primitive, Reduce
from graphdsl.ir.tensor import Tensor

_FURTHEST = 48
"""A search ends after this many primitives, which keeps compilation linear."""


class Neighbours:
    def __init__(self, graph: Graph) -> None:
        self._outputs = set(graph.outputs)
        self.order = {primitive: number for number, primitive in enumerate(graph.primitives)}
        self.producers = {x: primitive for primitive in graph.primitives for x in primitive.outputs}
        self._readers: defaultdict[Tensor, list[Primitive]] = defaultdict(list)
        for primitive in graph.primitives:
            for tensor in primitive.inputs:
                self._readers[tensor].append(primitive)

    def after(self, start: Primitive) -> list[Primitive]:
        """Return the maps that follow from `start`, and the other primitives that read those."""
        return self._search(start, forwards=True)

    def before(self, end: Primitive) -> list[Primitive]:
        """Return the maps that lead to `end`, and the other primitives that those read."""
        return self._search(end, forwards=False)

    def between(self, start: Primitive, end: Primitive) -> list[Map]:
        """Return the maps that lie on the way from `start` to `end`, in order."""
        later = set(self.after(start))
        return [x for x in self.before(end) if isinstance(x, Map) and x in later]

    def dependants(self, start: Primitive, end: Primitive) -> tuple[Primitive, ...]:
        """Return `start`, and the maps and reductions that follow from it before `end` does."""
        found = [start]
        for primitive in found:
            for reader in self._adjacent(primitive, forwards=True):
                is_new = reader not in found and self.order[reader] < self.order[end]
                if is_new and isinstance(reader, Map | Reduce) and len(found) < _FURTHEST:
                    found.append(reader)
        return tuple(sorted(found, key=self.order.__getitem__))

    def other_reader(self, tensors: Iterable[Tensor], readers: Set[Primitive]) -> str | None:
        """Return the name of anything besides `readers` that needs one of `tensors`."""
        for tensor in tensors:
            if tensor in self._outputs:
                return "an output"
            if other := next((x for x in self._readers[tensor] if x not in readers), None):
                return other.operator
        return None

    def _search(self, start: Primitive, *, forwards: bool) -> list[Primitive]:
        found, pending = dict[Primitive, None](), [start]
        for primitive in pending:
            for neighbour in self._adjacent(primitive, forwards=forwards):
                if neighbour not in found and len(found) < _FURTHEST:
                    found[neighbour] = None
                    pending += [neighbour] * isinstance(neighbour, Map)
        return sorted(found, key=self.order.__getitem__)

    def _adjacent(self, primitive: Primitive, *, forwards: bool) -> Iterator[Primitive]:
        if forwards:
            return (reader for x in primitive.outputs for reader in self._readers[x])
        return (self.producers[x] for x in primitive.inputs if x in self.producers)
