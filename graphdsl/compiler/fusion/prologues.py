"""The second half of fusion: each map outside a group is inlined into its readers, or stored.

Inlining saves a store and a load, but repeats the map's work wherever an element is read twice. A
simple cost model chooses.
"""

from collections import defaultdict
from collections.abc import Iterable, Mapping, Set
from dataclasses import dataclass, replace
from typing import NamedTuple, assert_never

from graphdsl.compiler.fusion.epilogues import DEEPEST_INDEX, DEEPEST_VALUE, MOST_FUSED
from graphdsl.compiler.plan import (
    AttentionKernel,
    ContractKernel,
    Kernel,
    LoopKernel,
    MapKernel,
    ReduceKernel,
    Store,
    UpdateKernel,
)
from graphdsl.ir.functions import MATHS
from graphdsl.ir.index import ceil_divide, depth
from graphdsl.ir.primitives import Attention, Map, each_element
from graphdsl.ir.scalar import Call, Load, Scalar, at, loads, rewrite, walk
from graphdsl.ir.shapes import estimate, extents, volume
from graphdsl.ir.tensor import Tensor

_ONCE = 1.5
"""Up to this many evaluations of each element count as one, since padding and halos add a few."""
_REPEATED_WORK = 16
"""The number of scalar operations that cost as much as storing an element and loading it back."""


class _Site(NamedTuple):
    """One place where a tensor is read."""

    kernel: Kernel
    load: Load


@dataclass(frozen=True)
class _Cost:
    """How often a site is evaluated, and how much has been inlined on the way to it."""

    evaluations: int
    work: int = 0
    """Operations that have been inlined between the kernel and this load."""
    depth: int = 0


def inline_prologues(
    kernels: Iterable[Kernel], ungrouped: list[Map], stored: Set[Tensor], missed_fusions: list[str]
) -> tuple[list[Kernel], dict[Tensor, Kernel]]:
    """Return `kernels` with prologues inlined, and a new kernel for each map that is not.

    Maps whose outputs are in `stored` are never inlined. The reason for storing any other is
    appended to `missed_fusions`.

    Maps are decided in reverse order, when all their readers are known. Two reads of one element in
    one kernel then count as one, so a diamond costs nothing extra.
    """
    inliner = _Inliner()
    kernels = list(kernels)
    for kernel in kernels:
        inliner.add(kernel)
    made: dict[Tensor, Kernel] = {}
    for map in reversed(ungrouped):
        sites = inliner.sites.pop(map.output, {})
        reason = "" if map.output in stored else inliner.inline(map, sites)
        if reason is not None:
            store = Store(each_element(map.output), map.value)
            made[map.output] = MapKernel((map.operator,), map.axes, (store,))
            inliner.add(made[map.output])
        if reason:
            missed_fusions.append(f"{map.operator} is stored, not fused into its readers: {reason}")
    return [inliner.finish(x) for x in kernels], {t: inliner.finish(x) for t, x in made.items()}


class _Inliner:
    def __init__(self) -> None:
        self.sites: dict[Tensor, dict[_Site, _Cost]] = defaultdict(dict)
        self._bodies: dict[Load, Scalar] = {}
        self._operators: dict[Kernel, list[str]] = defaultdict(list)

    def add(self, kernel: Kernel) -> None:
        """Record the loads of `kernel` as sites where a map might be inlined."""
        match kernel:
            case ContractKernel(contract=contract):
                pixels = estimate(*extents((*contract.outer, *contract.positions)))
                self._note(kernel, kernel.values()[1:], _Cost(estimate(*extents(kernel.axes))))
                for input, channels in contract.staged():
                    self._note(kernel, [input], _Cost(pixels * estimate(channels.extent)))
            case AttentionKernel(attention=attention):
                epilogue = [store.value for store in kernel.stores]
                self._note(kernel, epilogue, _Cost(estimate(*extents(kernel.axes))))
                for operand, evaluations in _evaluations(attention):
                    self._note(kernel, [operand], _Cost(evaluations))
            case ReduceKernel():
                epilogue = [store.value for store in kernel.stores]
                self._note(kernel, epilogue, _Cost(estimate(*extents(kernel.axes))))
                repeated = [*kernel.operands, *(store.value for store in kernel.broadcast_stores)]
                self._note(kernel, repeated, _Cost(estimate(*extents(kernel.loops()))))
            case MapKernel() | UpdateKernel() | LoopKernel():
                self._note(kernel, kernel.values(), _Cost(estimate(*extents(kernel.loops()))))
            case _:
                assert_never(kernel)

    def inline(self, map: Map, sites: Mapping[_Site, _Cost]) -> str | None:
        """Inline `map` at all its sites and return None, or return the reason not to."""
        work, size = _work(map.value), estimate(*map.output.shape)
        times = sum(cost.evaluations for cost in sites.values()) / size
        streams = sum(4 * estimate(*load.tensor.shape) >= size for load in loads(map.value))
        if times > _ONCE and work and map.inputs:
            total = work + max(cost.work for cost in sites.values())
            if streams > 1 or total * (times - 1) > _REPEATED_WORK:
                return f"each element would be computed {times:.1f} times"
        bodies = {site: at(map.value, map.axes, site.load.indices) for site in sites}
        indices = [x for node in walk(*bodies.values()) for x in node.indices]
        if (
            any(cost.depth + map.value.depth > DEEPEST_VALUE for cost in sites.values())
            or max((depth(index) for index in indices), default=0) > DEEPEST_INDEX
            or any(len(self._operators[site.kernel]) >= MOST_FUSED for site in sites)
        ):
            return "the prologue is long enough"
        for site, cost in sites.items():
            self._bodies[site.load] = bodies[site]
            self._operators[site.kernel].append(map.operator)
            deeper = _Cost(cost.evaluations, cost.work + work, cost.depth + map.value.depth)
            self._note(site.kernel, [bodies[site]], deeper)
        return None

    def finish(self, kernel: Kernel) -> Kernel:
        """Return `kernel` with the chosen maps substituted for its loads."""
        expanded: dict[Load, Scalar] = {}

        def expand(load: Load) -> Scalar:
            if load in self._bodies and load not in expanded:
                expanded[load] = rewrite(self._bodies[load], expand)
            return expanded.get(load, load)

        operators = (*self._operators[kernel], *kernel.operators)
        return replace(kernel.rewritten(expand), operators=operators)

    def _note(self, kernel: Kernel, values: Iterable[Scalar], cost: _Cost) -> None:
        for load in loads(*values):
            sites, site = self.sites[load.tensor], _Site(kernel, load)
            old = sites.get(site, cost)
            sites[site] = _Cost(
                cost.evaluations, max(old.work, cost.work), max(old.depth, cost.depth)
            )


def _evaluations(attention: Attention) -> list[tuple[Scalar, int]]:
    """Return each operand of attention, with how often it is evaluated."""
    outer, rows, keys = volume(extents(attention.outer)), attention.row.extent, attention.length
    tiles = ceil_divide(rows, attention.tile.rows)
    return [
        (attention.query, estimate(outer, rows, attention.depth, attention.tile.parts)),
        (attention.key, estimate(outer, tiles, keys, attention.depth)),
        (attention.score, estimate(outer, rows, keys)),
        (attention.value, estimate(outer, tiles, keys, attention.n.extent)),
    ]


def _work(value: Scalar) -> int:
    prices = {"divide": 4, "sqrt": 4, "remainder": 16} | dict.fromkeys(MATHS, 16)
    return sum(prices.get(node.function, 1) for node in walk(value) if isinstance(node, Call))
