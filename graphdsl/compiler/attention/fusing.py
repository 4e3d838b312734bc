"""The pass that replaces two products and the softmax between them by an `Attention`."""

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import replace

from graphdsl.compiler.attention.matching import (
    Match,
    NotAttention,
    find_candidates,
    match_attention,
)
from graphdsl.compiler.attention.visibility import visible_keys, with_plain_tests
from graphdsl.compiler.attention.weights import STATE
from graphdsl.compiler.contraction.neighbours import Neighbours
from graphdsl.compiler.passes.binding_time import early_tensors
from graphdsl.compiler.passes.simplify import remove_unused
from graphdsl.compiler.target import Target
from graphdsl.ir.index import Quotient, Variable, ceil_divide, maximum, minimum
from graphdsl.ir.primitives import Attention, AttentionTile, Contract, Graph, Map, Primitive, Reduce
from graphdsl.ir.reducers import Exponentials
from graphdsl.ir.scalar import Load, Scalar, at, loads, number, replaced, walk
from graphdsl.ir.shapes import axes_over, flatten, position, unflatten, volume
from graphdsl.ir.tensor import FLOAT32, INT64, Tensor

_FURTHEST_REPEAT = 8
"""The most maps that may lie between the repetition of a head and attention."""
_KEYS_IN_STEP = 16
"""Each part of the keys is a multiple of this, so that it starts at a whole vector of a mask."""


def fuse_attention(graph: Graph, target: Target) -> tuple[Graph, list[str]]:
    """Return the graph with its attention fused, and the reason for each that could not be."""
    neighbours, stored = Neighbours(graph), early_tensors(graph)
    replacements: dict[Primitive, Sequence[Primitive]] = {}
    taken: set[Primitive] = set()
    refusals: dict[Reduce, str] = {}
    for reduce in (x for x in graph.primitives if isinstance(x, Reduce) and x not in taken):
        for first, second in find_candidates(reduce, neighbours):
            try:
                if first in taken or second in taken:
                    raise NotAttention("one of its products is part of another attention")
                match = match_attention(first, reduce, second, neighbours, stored)
                replacements[match.last] = _lowered(match, second, neighbours.producers, target)
                taken.update([*match.fused, match.last])
                refusals.pop(reduce, None)
                break
            except NotAttention as reason:
                if isinstance(reduce.reducer, Exponentials):
                    pair = f"{first.operator} and {second.operator}"
                    names = second.operator if first.operator == second.operator else pair
                    refusals.setdefault(
                        reduce, f"{names}: attention is not one kernel, as {reason}"
                    )
    primitives = tuple(y for x in graph.primitives for y in replacements.get(x, [x]))
    fused = remove_unused(replace(graph, primitives=primitives)) if replacements else graph
    return fused, list(refusals.values())


def _lowered(
    match: Match, second: Contract, producers: Mapping[Tensor, Primitive], target: Target
) -> tuple[Attention, Map]:
    """Return the `Attention`, and the map that makes the result from its outputs.

    Queries that share their keys and values, as a group of heads does, become neighbouring rows.
    So a kernel reads those keys once, and has no notion of a group.
    """
    depth, width = match.k.extent, match.column.extent
    if not isinstance(depth, int) or not isinstance(width, int):
        raise NotAttention("the size of its heads is symbolic")
    if 0 in (depth, width, match.j.extent):
        raise NotAttention("it is empty")
    batch = [axis for axis in second.axes if axis not in (match.row, match.column)]
    score = with_plain_tests(match.score)
    bounds = [number(x, INT64) for x in visible_keys(score, match.row, match.j)]
    key, value, groups = _shared(match.key, match.value, bounds, batch, producers)

    outer = [axis.extent // group for axis, group in zip(batch, groups, strict=True)]
    together = volume(groups)
    shape = (*outer, volume([match.row.extent, together]), width)
    *heads, row, n = position(axes_over(shape))
    members = unflatten(row % together, groups)
    old = (*batch, match.row, match.column)
    new = (*(x * g + y for x, g, y in zip(heads, groups, members, strict=True)), row // together, n)
    query, key, score, value, begin, end = (
        at(x, old, new) for x in (match.query, key, score, value, *bounds)
    )
    name = second.output.name
    outputs = tuple(Tensor(f"{name}.{x.name}", shape, FLOAT32) for x in STATE)
    operators = tuple(dict.fromkeys(x.operator for x in match.fused))
    values = query, key, score, value, begin, end
    attention = Attention(second.operator, outputs, values, match.j.extent, depth, operators)
    if (tile := target.attention_tile(attention)) is None:
        raise NotAttention(f"heads of {max(depth, width)} are too large")

    place = position(batch)
    member = flatten([x % g for x, g in zip(place, groups, strict=True)], groups)
    element = (
        *(x // g for x, g in zip(place, groups, strict=True)),
        match.row.index * together + member,
        match.column.index,
    )
    state: dict[Scalar, Scalar] = {x: Load(y, element) for x, y in zip(STATE, outputs, strict=True)}
    ending = Map(match.last.operator, match.last.outputs, (replaced(match.result, state),))
    return _tiled(attention, tile), ending


def _tiled(attention: Attention, tile: AttentionTile) -> Attention:
    """Return the attention with a tile, and with its range of keys cut down to one part's."""
    attention = replace(attention, tile=tile)
    if tile.parts == 1:
        return attention
    share = ceil_divide(ceil_divide(attention.length, _KEYS_IN_STEP), tile.parts) * _KEYS_IN_STEP
    first = attention.part * share
    bounds = maximum(attention.begin, first), minimum(attention.end, first + share)
    return replace(attention, values=(*attention.values[:4], *(number(x, INT64) for x in bounds)))


def _shared(
    key: Scalar,
    value: Scalar,
    bounds: Sequence[Scalar],
    batch: Sequence[Variable],
    producers: Mapping[Tensor, Primitive],
) -> tuple[Scalar, Scalar, list[int]]:
    """Return how many neighbours along each axis share their keys and values, and those two.

    Heads are repeated by a map, so each operand is inlined as far as shows the most sharing.
    """
    key, value = (
        max(_inlinings(x, producers), key=lambda x: math.prod(_group([x], y) for y in batch))
        for x in (key, value)
    )
    return key, value, [_group([key, value, *bounds], axis) for axis in batch]


def _inlinings(operand: Scalar, producers: Mapping[Tensor, Primitive]) -> Iterator[Scalar]:
    """Yield an operand, and then the same with each map of one element before it inlined."""
    for _ in range(_FURTHEST_REPEAT):
        yield operand
        large = [x for x in loads(operand) if x.variables]
        if len(large) != 1 or not isinstance(map := producers.get(large[0].tensor), Map):
            return
        body = at(map.value, map.axes, large[0].indices)
        operand = replaced(operand, {large[0]: body})


def _group(scalars: Sequence[Scalar], axis: Variable) -> int:
    """Return the longest run of steps along `axis` over which `scalars` are sure not to change."""
    divisors = {axis.extent}
    pending = [index for node in walk(*scalars) for index in node.indices]
    for index in pending:
        if not isinstance(index, int) and axis in index.variables:
            pending += index.operands
            divisors.update(index.operands[1:] if isinstance(index, Quotient) else ())
    for size in sorted((x for x in divisors if isinstance(x, int) and x > 1), reverse=True):
        run, step = Variable("run", axis.extent // size), Variable("step", size)
        moved = (at(x, [axis], [run.index * size + step]) for x in scalars)
        if axis.extent % size == 0 and all(step not in x.variables for x in moved):
            return size
    return 1
