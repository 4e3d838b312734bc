"""Chooses the seeds of an ONNX model's random nodes."""

import functools
import itertools
import zlib
from collections import Counter
from collections.abc import Container

import numpy as np

from graphdsl.builder import GraphBuilder, graph_of
from graphdsl.ops import library as dml
from graphdsl.ops.control import open_rounds
from graphdsl.ops.core.expression import Expression

WEIGHT = "random_seed"
"""The name of the weight that every random node of a model depends on."""


class Seeds:
    """Gives each use of a random node a seed, from one weight, the node, and any loops' rounds.

    Only two nodes that state the same seed draw the same numbers, as they do in other engines.
    `taken` are the names of the file's own values, which have `prefix` before them.
    """

    def __init__(self, builder: GraphBuilder, prefix: str, taken: Container[str]) -> None:
        self._builder, self._prefix, self._taken = builder, prefix, taken
        self._uses: Counter[tuple[str, ...] | None] = Counter()

    def for_node(self, outputs: tuple[str, ...], own: int | None) -> Expression:
        """Return the seed for one use of the node with these outputs, and any seed of its `own`."""
        if own is None:
            # The name keeps apart two models that are included in one builder.
            name = zlib.crc32(self._weight.name.encode())
            fixed = [name, self._count(None)]
        else:
            fixed = [own, self._count(outputs)]
        numbers = [self._weight, self._builder.constant(np.array(fixed, np.int64))]
        numbers += open_rounds(self._weight)
        return dml.join([x.reshape(-1) for x in numbers], 0)

    def _count(self, user: tuple[str, ...] | None) -> int:
        self._uses[user] += 1
        return self._uses[user]

    @functools.cached_property
    def _weight(self) -> Expression:
        graph, first = graph_of(self._builder), self._prefix + WEIGHT
        names = itertools.chain([first], (f"{first}_{x}" for x in itertools.count(1)))
        name = next(x for x in names if x not in self._taken and not graph.find(x))
        return self._builder.weight(name, np.zeros((), np.int64))
