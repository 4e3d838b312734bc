"""The fusion pass, which turns a graph of primitives into a list of kernels.

It grows an epilogue after each anchor (`epilogues.py`), and then inlines the remaining maps into
their readers or gives them kernels of their own (`prologues.py`).
"""

import itertools
from collections import Counter, defaultdict
from collections.abc import Iterable, Iterator, Set
from dataclasses import dataclass, replace
from typing import assert_never

from graphdsl.compiler.fusion.epilogues import Group, Grouping, grow_epilogues
from graphdsl.compiler.fusion.prologues import inline_prologues
from graphdsl.compiler.fusion.split_reductions import split_keys
from graphdsl.compiler.plan import (
    AttentionKernel,
    ContractKernel,
    Kernel,
    MapKernel,
    ReduceKernel,
    Store,
    UpdateKernel,
)
from graphdsl.ir.index import Step
from graphdsl.ir.primitives import (
    Attention,
    Concat,
    Contract,
    Graph,
    Loop,
    Map,
    Primitive,
    Reduce,
    TiledContract,
    Update,
)
from graphdsl.ir.scalar import Call, Load, loads, walk
from graphdsl.ir.shapes import axes_over, estimate, extents, position
from graphdsl.ir.tensor import Tensor, is_byte


@dataclass(frozen=True)
class Fused:
    """The kernels in order, before layout: they still index tensors by their logical axes."""

    graph: Graph
    kernels: tuple[Kernel, ...]
    missed_fusions: tuple[str, ...]


def fuse(graph: Graph) -> Fused:
    """Return the kernels that compute `graph`.

    A `Concat` gets no kernel, because the layout pass places its parts inside its output.
    """
    pinned = {*graph.outputs, *(x for primitive in graph.primitives for x in _in_memory(primitive))}
    grouping = grow_epilogues(graph)
    read = _tensors_read_from_memory(graph, grouping, pinned)
    by_group = [_kernels_of(group, read) for group in grouping.groups]
    order = {primitive: number for number, primitive in enumerate(graph.primitives)}
    ungrouped = sorted(grouping.ungrouped, key=order.__getitem__)
    anchored, stored = inline_prologues(
        itertools.chain(*by_group), ungrouped, pinned, grouping.missed_fusions
    )

    # A stored map runs as soon as the last group that it needs has.
    finished = iter(anchored)
    timeline = [[], *([next(finished) for _ in kernels] for kernels in by_group)]
    for map in ungrouped:
        if map.output in stored:
            timeline[grouping.ready[map.output] + 1].append(stored[map.output])
    names = (name for primitive in graph.primitives for name in _operators_in(primitive))
    rank = {name: number for number, name in enumerate(names)}
    kernels = tuple(
        replace(kernel, operators=tuple(sorted(set(kernel.operators) - {""}, key=rank.__getitem__)))
        for kernel in _with_loops_gathered(list(itertools.chain(*timeline)), graph)
        if kernel.writes and 0 not in extents(kernel.axes)
    )
    return Fused(graph, kernels, tuple(dict.fromkeys(grouping.missed_fusions)))


def _operators_in(primitive: Primitive) -> tuple[str, ...]:
    fused = primitive.operators if isinstance(primitive, TiledContract | Attention) else ()
    return (*fused, primitive.operator)


def _in_memory(primitive: Primitive) -> Iterable[Tensor]:
    """Return the inputs that a primitive needs stored, and so cannot take as a prologue."""
    match primitive:
        case TiledContract():
            return (load.tensor for load in primitive.filters)
        case Update():
            return [primitive.initial] if primitive.initial else ()
        case Concat():
            return primitive.parts
        case Map() | Reduce() | Contract() | Attention() | Loop():
            return ()
        case _:
            assert_never(primitive)


def _tensors_read_from_memory(graph: Graph, grouping: Grouping, pinned: Set[Tensor]) -> set[Tensor]:
    """Return the tensors that some kernel loads, which the groups therefore have to store.

    This also moves a map out of its group if its source is stored anyway, to save storing both,
    and its readers can repeat it for next to nothing. It is then a view, or else a square that only
    a reduction reads, as in RMS normalisation. A dequantisation moves out in any case, since its
    bytes are a quarter as much to store.
    """
    readers = Counter(tensor for primitive in graph.primitives for tensor in primitive.inputs)
    reduced = {x for p in graph.primitives if isinstance(p, Reduce) for x in p.inputs}
    read = set(pinned)
    for group in grouping.groups:
        maps = [x.primitive for x in group.members.values() if isinstance(x.primitive, Map)]
        followers = [*maps, *(reduce for reduce, _ in group.reductions)]
        inside = Counter(tensor for primitive in followers for tensor in primitive.inputs)
        for map in reversed(maps):
            is_term = map.output in reduced and readers[map.output] == 1 and _is_square(map)
            is_last = map.output not in pinned and not inside[map.output]
            is_free = is_last and (map.is_view or is_term)
            base = map.inputs[0]
            if (is_free and readers[base] > inside[base]) or (
                is_last and _widens_bytes(map, group)
            ):
                del group.members[map.output]
                inside[base] -= 1
                grouping.ungrouped.append(map)
        read.update(x for x in group.members if readers[x] > inside[x])
        read.update(group.anchor.inputs)  # The partial results of a split reduction.
    return read


def _widens_bytes(map: Map, group: Group) -> bool:
    """Whether a map only centres and scales the bytes that are its first input."""
    bytes, *parameters = map.inputs
    is_small = all(4 * estimate(*x.shape) <= estimate(*bytes.shape) for x in parameters)
    functions = {x.function for x in walk(map.value) if isinstance(x, Call)}
    return (
        is_byte(bytes.dtype)
        and map.output.dtype.itemsize > 1
        and group.members.keys() & map.inputs == {bytes}
        and is_small
        and functions <= {"cast", "subtract", "multiply"}
    )


def _is_square(map: Map) -> bool:
    return any(map.value is load * load for load in loads(map.value))


def _kernels_of(group: Group, read: Set[Tensor]) -> list[Kernel]:
    """Return the kernels for a group, which store only those of its tensors that are in `read`."""
    anchor, name = group.anchor, group.anchor.operator
    operators = (
        *(member.primitive.operator for member in group.members.values()),
        *(reduce.operator for reduce, _ in group.reductions),
    )
    stores, broadcast_stores = (
        tuple(
            Store(Load(tensor, member.element), member.value, member.where)
            for tensor, member in group.members.items()
            if tensor in read and member.broadcasts == broadcasts
        )
        for broadcasts in (False, True)
    )
    match anchor:
        case TiledContract():
            sides = tuple(side for _, side in group.reductions)
            operators += anchor.operators
            return [ContractKernel(operators, anchor.axes, stores, anchor, sides, anchor=name)]
        case Attention():
            operators += anchor.operators
            return split_keys(AttentionKernel(operators, anchor.axes, stores, anchor, anchor=name))
        case Reduce():
            reduction = anchor.over, anchor.reducer, anchor.values, anchor.where
            return [
                ReduceKernel(
                    operators, anchor.axes, stores, *reduction, broadcast_stores, anchor=name
                )
            ]
        case Update():
            return [UpdateKernel((name,), anchor.parallel, (), anchor.over, anchor.values[0])]
        case Loop():
            return list(_row_copies(anchor))
        case _:
            assert_never(anchor)


def _row_copies(loop: Loop) -> Iterator[MapKernel]:
    """Yield a kernel for each output of a loop, which stores the current iteration's row."""
    for output, value in zip(loop.outputs, loop.values, strict=True):
        axes = axes_over(output.shape[1:])
        store = Store(Load(output, (loop.step, *position(axes))), value)
        yield MapKernel((loop.operator,), axes, (store,), step=loop.step)


def _with_loops_gathered(kernels: list[Kernel], graph: Graph) -> Iterator[Kernel]:
    """Yield the kernels with each loop's body made contiguous, and marked with its `step`.

    A body is delayed until its last kernel, so that everything it needs from outside comes first.
    """
    last = {kernel.step: kernel for kernel in kernels}
    loop_steps = dict(graph.loop_steps)
    held: dict[Step, list[Kernel]] = defaultdict(list)
    for kernel in kernels:
        steps = [loop_steps[tensor] for tensor in kernel.buffers if tensor in loop_steps]
        steps += [symbol for symbol in kernel.symbols if isinstance(symbol, Step)]
        if not steps:
            yield kernel
            continue
        if not kernel.step:
            loop_steps.update(
                dict.fromkeys(kernel.writes, steps[0])
            )  # Partial results are new here.
        held[steps[0]].append(replace(kernel, step=steps[0]))
        if kernel is last[steps[0]]:
            yield from held.pop(steps[0])
