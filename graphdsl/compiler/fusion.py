"""The pass that turns primitives into kernels."""

from collections import Counter
from collections.abc import Set
from dataclasses import dataclass, replace

from graphdsl.compiler.epilogues import Group, Grouping, grow_epilogues
from graphdsl.compiler.loaders import inline_loaders
from graphdsl.compiler.plan import ContractKernel, Kernel, ReduceKernel, Store
from graphdsl.ir.primitives import Concat, Contract, Graph, Map
from graphdsl.ir.scalar import Load, loads
from graphdsl.ir.shapes import extents
from graphdsl.ir.tensor import Tensor


@dataclass(frozen=True)
class Fused:
    """Kernels in order, which still read and write tensors by their logical indices."""

    graph: Graph
    kernels: tuple[Kernel, ...]
    joins: tuple[Concat, ...]
    """These need no kernel: their parts are stored straight into their outputs."""
    refusals: tuple[str, ...]


def fuse(graph: Graph) -> Fused:
    joins = tuple(x for x in graph.primitives if isinstance(x, Concat))
    filters = [x.filter for x in graph.primitives if isinstance(x, Contract)]
    pinned = {*graph.outputs, *(part for join in joins for part in join.parts)}
    pinned.update(load.tensor for load in loads(*filters))

    grouping = grow_epilogues(graph)
    read = _tensors_read_from_memory(graph, grouping, pinned)
    anchored = [_kernel_of(group, read) for group in grouping.groups]
    order = {primitive: number for number, primitive in enumerate(graph.primitives)}
    loose = sorted(grouping.loose, key=order.__getitem__)
    anchored, stored = inline_loaders(anchored, loose, pinned, grouping.refusals)

    # A stored map runs as soon as the last group that it needs has.
    timeline: list[list[Kernel]] = [[], *([kernel] for kernel in anchored)]
    for map in loose:
        if map.output in stored:
            timeline[grouping.ready[map.output] + 1].append(stored[map.output])
    rank = {primitive.operator: number for primitive, number in order.items()}
    kernels = tuple(
        replace(kernel, operators=tuple(sorted(set(kernel.operators) - {""}, key=rank.__getitem__)))
        for step in timeline
        for kernel in step
        if 0 not in extents(kernel.axes)
    )
    return Fused(graph, kernels, joins, tuple(dict.fromkeys(grouping.refusals)))


def _tensors_read_from_memory(graph: Graph, grouping: Grouping, pinned: Set[Tensor]) -> set[Tensor]:
    """What the groups have to store. A view of a tensor that is stored anyway is set loose."""
    readers = Counter(tensor for primitive in graph.primitives for tensor in primitive.inputs)
    read = set(pinned)
    for group in grouping.groups:
        maps = [x.primitive for x in group.members.values() if isinstance(x.primitive, Map)]
        followers = [*maps, *(reduce for reduce, _ in group.reductions)]
        inside = Counter(tensor for primitive in followers for tensor in primitive.inputs)
        for map in reversed(maps):
            is_last_view = map.is_view and map.output not in pinned and not inside[map.output]
            if is_last_view and readers[base := map.inputs[0]] > inside[base]:
                del group.members[map.output]
                inside[base] -= 1
                grouping.loose.append(map)
        read.update(x for x in group.members if readers[x] > inside[x])
        read.update(group.anchor.inputs)  # The partial results of a split reduction.
    return read


def _kernel_of(group: Group, read: Set[Tensor]) -> Kernel:
    anchor = group.anchor
    operators = (
        *(member.primitive.operator for member in group.members.values()),
        *(reduce.operator for reduce, _ in group.reductions),
    )

    def stores(swept: bool) -> tuple[Store, ...]:
        return tuple(
            Store(Load(tensor, member.element), member.value, member.where)
            for tensor, member in group.members.items()
            if tensor in read and member.swept == swept
        )

    if isinstance(anchor, Contract):
        sides = tuple(side for _, side in group.reductions)
        return ContractKernel(operators, anchor.axes, stores(swept=False), anchor, sides)
    reduction = anchor.over, anchor.reducer, anchor.values, anchor.where
    return ReduceKernel(operators, anchor.axes, stores(swept=False), *reduction, stores(swept=True))
