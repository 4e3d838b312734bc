"""The passes that make one persistent kernel of a loop, where launches would take most of its time.

The loop is cut into slices that share nothing that it writes, as a recurrent layer's sequences and
directions do. One block of threads takes a slice through every step, so no block waits for another.
A block has no other rows to share a filter with, so the loop's contractions become reductions.
"""

import itertools
from collections import defaultdict
from collections.abc import Iterator, Mapping, Sequence, Set
from dataclasses import replace

from graphdsl.compiler.contraction.tiling import as_reduction
from graphdsl.compiler.fusion.fuse import Fused
from graphdsl.compiler.plan import Kernel, LoopKernel, MapKernel, Plan, ReduceKernel
from graphdsl.compiler.target import FusionModel
from graphdsl.ir.index import Step
from graphdsl.ir.primitives import Contract, Graph, Loop, Map, Primitive, Reduce
from graphdsl.ir.scalar import Load, loads
from graphdsl.ir.shapes import axes_over, estimate, extents, position
from graphdsl.ir.tensor import Tensor


def choose_persistent_loops(
    graph: Graph, model: FusionModel | None
) -> tuple[Graph, set[Step], list[str]]:
    """Return the graph, the counters of the loops that will persist, and why others will not."""
    if model is None or not graph.loop_steps:
        return graph, set(), []
    bodies: defaultdict[Step | None, list[Primitive]] = defaultdict(list)
    for primitive in graph.primitives:
        bodies[graph.loop_steps.get(primitive.outputs[0])].append(primitive)
    chosen, refusals = set[Step](), []
    for loop in (x for x in graph.primitives if isinstance(x, Loop)):
        if reason := _refusal(loop, bodies[loop.step], model):
            refusals.append(f"the steps of {loop.operator} are not one kernel: {reason}")
        else:
            chosen.add(loop.step)

    def lowered(x: Primitive) -> Iterator[Primitive]:
        is_inside = graph.loop_steps.get(x.outputs[0]) in chosen
        return as_reduction(x) if isinstance(x, Contract) and is_inside else iter([x])

    primitives = tuple(itertools.chain.from_iterable(map(lowered, graph.primitives)))
    return replace(graph, primitives=primitives), chosen, refusals


def _refusal(loop: Loop, body: Sequence[Primitive], model: FusionModel) -> str:
    if not all(isinstance(x, Map | Reduce | Contract) for x in body):
        return "only maps, reductions and products can share one"
    state = loop.outputs[0]
    slices = estimate(*state.shape[1:-1])
    terms = sum(estimate(*extents(x.loops())) for x in body if not isinstance(x, Map))
    return model.keeps_launches(slices, terms // slices, state.dtype)


def count_sliced_axes(fused: Fused, steps: Set[Step]) -> dict[Step, int]:
    """Return, for each of these loops, along how many of its kernels' first axes it can be cut."""
    bodies: defaultdict[Step, list[Kernel]] = defaultdict(list)
    for kernel in fused.kernels:
        if kernel.step is not None and kernel.step in steps:
            bodies[kernel.step].append(kernel)
    return {
        step: next(axis for axis in itertools.count() if not _is_independent(body, axis))
        for step, body in bodies.items()
    }


def _is_independent(body: Sequence[Kernel], axis: int) -> bool:
    """Whether no element that a loop writes is touched at two positions along its kernels' `axis`.

    That holds if each such tensor has an axis that every access indexes by that position. The last
    axis of a kernel is left for the threads of a block.
    """
    if any(axis >= len(x.axes) - 1 for x in body) or len({x.axes[axis].extent for x in body}) > 1:
        return False
    if body[0].axes[axis].extent == 1:
        return True
    places = {x: set(range(len(x.shape))) for kernel in body for x in kernel.writes}
    for kernel in body:
        for access in (*kernel.targets(), *loads(*kernel.values())):
            if access.tensor in places:
                own = {i for i, index in enumerate(access.indices) if index is kernel.axes[axis]}
                places[access.tensor] &= own
    return all(places.values())


def gather_persistent_loops(plan: Plan, sliced_axes: Mapping[Step, int]) -> Plan:
    """Return the plan with one `LoopKernel` in place of the kernels of each of these loops."""
    kernels: list[Kernel] = []
    results: list[Mapping[Tensor, Load]] = []
    for group in plan.launch_groups:
        body, stored = [plan.kernels[x] for x in group], [plan.results[x] for x in group]
        if (step := body[0].step) is not None and step in sliced_axes:
            kernels.append(_loop_kernel(body, step, sliced_axes[step]))
            results.append({tensor: place for x in stored for tensor, place in x.items()})
        else:
            kernels += body
            results += stored
    return replace(plan, kernels=tuple(kernels), results=tuple(results))


def _loop_kernel(kernels: Sequence[Kernel], step: Step, count: int) -> LoopKernel:
    axes, body = axes_over(extents(kernels[0].axes[:count]), "slice"), []
    for kernel in kernels:
        assert isinstance(kernel, MapKernel | ReduceKernel)
        moved = kernel.rewritten(indices=dict(zip(kernel.axes, position(axes), strict=False)))
        body.append(replace(moved, axes=kernel.axes[count:], step=None))
    operators = tuple(dict.fromkeys(name for x in body for name in x.operators))
    anchor = next((x.anchor for x in body if x.anchor), "")
    return LoopKernel(operators, axes, (), step, tuple(body), anchor=anchor)
