"""The pass that reorders each kernel's loops by stride, and collapses the contiguous ones."""

import math
from collections.abc import Iterable, Sequence
from dataclasses import replace
from typing import Any, TypeVar, assert_never

from graphdsl.compiler.plan import (
    AttentionKernel,
    BaseKernel,
    ContractKernel,
    Kernel,
    LoopKernel,
    MapKernel,
    Plan,
    ReduceKernel,
    UpdateKernel,
)
from graphdsl.ir.index import (
    Index,
    Quotient,
    Remainder,
    Variable,
    expand,
    product,
    substitute,
    variables,
)
from graphdsl.ir.scalar import Load, Lookup, loads, walk
from graphdsl.ir.shapes import (
    axes_over,
    estimate,
    extents,
    flatten,
    likely_step,
    position,
    unflatten,
    volume,
)

K = TypeVar("K", bound=BaseKernel)

_SHORTEST_VECTOR = 8
_WIDEST_WINDOW = 64
_SHORTEST_ROW = 24


def order_loops(plan: Plan) -> Plan:
    """Return the plan with each kernel's loops in order of falling stride.

    Afterwards, `axes` and a reduction's `over` each have at least one variable.
    """
    return replace(plan, kernels=tuple(map(_ordered, plan.kernels)))


def _ordered(kernel: Kernel) -> Kernel:
    match kernel:
        case MapKernel():
            return _unmerged(_arranged(kernel, "axes", kernel.targets()[0]))
        case UpdateKernel():
            return _arranged(kernel, "axes", kernel.targets()[0])
        case ReduceKernel():
            return _ordered_reduction(kernel)
        case ContractKernel() | AttentionKernel():
            return kernel
        case LoopKernel():
            body: Any = tuple(map(_ordered, kernel.body))
            return replace(kernel, body=body)
        case _:
            assert_never(kernel)


def _ordered_reduction(kernel: ReduceKernel) -> ReduceKernel:
    """Order both groups of loops, and choose which of them the vectors run along."""
    main = _main_access(kernel)
    kernel = _arranged(_arranged(kernel, "axes", main), "over", main)
    main = _main_access(kernel)
    # A few channels that lie side by side are cheaper to load than a window's scattered taps.
    is_window = estimate(*extents(kernel.over)) <= _WIDEST_WINDOW

    def merit(axis: Variable) -> tuple[bool, int, bool]:
        is_dense = likely_step(main.indices[0], axis) == 1
        fills = is_window and is_dense and axis is kernel.axes[-1] and estimate(axis.extent) > 2
        return fills, min(estimate(axis.extent), _SHORTEST_VECTOR), is_dense

    return replace(kernel, along_reduction=merit(kernel.over[-1]) > merit(kernel.axes[-1]))


def _main_access(kernel: ReduceKernel) -> Load:
    """Return the load that touches the most elements, or else the store that does."""
    sources = loads(*kernel.operands) or kernel.targets()
    return max(sources, key=lambda load: estimate(*extents(load.variables)))


def _arranged(kernel: K, field: str, access: Load) -> K:
    """Sort one group of loops by falling stride in `access`, and merge the innermost ones.

    Two loops are merged into one unless that adds a division.
    """

    lookups = [x for x in walk(*kernel.values()) if isinstance(x, Lookup)]

    def stride(axis: Variable) -> float:
        # A loop that steps through a table of positions is taken to move the position by one.
        moved = (x.variable for x in lookups if axis in x.operands[0].variables)
        steps = (likely_step(access.indices[0], x) for x in (axis, *moved))
        return next(filter(None, steps), math.inf)

    axes = sorted((x for x in getattr(kernel, field) if x.extent != 1), key=stride, reverse=True)
    # Merges are tried on the indices alone, so that the kernel is rewritten only once.
    indices, replacements = set(kernel.indices()), dict[Variable, Index]()
    while len(axes) > 1:
        pair = axes[-2:]
        axis = Variable(f"{pair[0]}_{pair[1]}", volume(extents(pair)))
        parts = dict(zip(pair, unflatten(axis, extents(pair)), strict=True))
        merged = {substitute(index, parts) for index in indices}
        if len(_divisions(merged)) > len(_divisions(indices)):
            break
        replacements = {old: substitute(new, parts) for old, new in replacements.items()} | parts
        indices, axes[-2:] = merged, [axis]
    if replacements:
        kernel = kernel.rewritten(indices=replacements)
    changes: dict[str, Any] = {field: tuple(axes) or (Variable(f"one_{field}", 1),)}
    return replace(kernel, **changes)


def _unmerged(kernel: MapKernel) -> MapKernel:
    """Cut the last loop in two if it is divided into long rows, as a tiling or a reshape does."""
    *outer, last = kernel.axes
    periods = [x.operands[1] for x in _divisions(kernel.indices()) if x.operands[0] is last]
    period = min(periods, key=lambda x: (estimate(x), str(x)), default=1)
    shape = (last.extent // period, period)
    if (
        variables(period)
        or estimate(period) < _SHORTEST_ROW
        or expand(product(shape) - last.extent) != 0
    ):
        return kernel
    parts = axes_over(shape, f"{last}_")
    kernel = kernel.rewritten(indices={last: flatten(position(parts), shape)})
    return replace(kernel, axes=(*outer, *parts))


def _divisions(indices: Iterable[Index]) -> list[Quotient | Remainder]:
    """Return the divisions that depend on a loop. One of sizes alone is done only once."""
    nodes: set[Index] = set()
    pending = list(indices)
    while pending:
        node = pending.pop()
        if not isinstance(node, int) and node.variables and node not in nodes:
            nodes.add(node)
            pending += node.operands
    return [node for node in nodes if isinstance(node, Quotient | Remainder)]


def is_denser_along(accesses: Sequence[Load], pixels: Variable, channels: Variable) -> bool:
    """Whether the largest of `accesses` has a smaller stride along pixels than channels."""
    main = max(accesses, key=lambda load: estimate(*extents(load.variables)), default=None)
    if main is None:
        return False
    along, across = (likely_step(main.indices[0], axis) or math.inf for axis in (pixels, channels))
    return along < across
