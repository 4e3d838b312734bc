"""The pass that merges siblings: contractions that read the same input, as Q, K and V do.

Their filters are joined when weights are bound, and each sibling's result becomes a view of the
merged one, so it keeps its own epilogue. There are three ways to join:

- Filters with equal windows lie side by side along N.
- A smaller window, such as a 1x1 beside a 3x3, takes its own steps of a new outer axis, along
  which the number of taps varies. So no zero tap is multiplied, which would cost time and turn an
  infinity into its neighbours' NaN.
- Two results that meet in one map, as in a gated unit, are interleaved along N. The epilogue then
  sees both, and neither is stored.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace

from graphdsl.compiler.contraction.neighbours import Neighbours
from graphdsl.compiler.contraction.tiling import Tiler, suits_fusion
from graphdsl.compiler.passes.binding_time import early_tensors
from graphdsl.compiler.target import Target
from graphdsl.ir.index import Index, Variable, minimum, total
from graphdsl.ir.primitives import Contract, ContractShape, Graph, Map, Primitive, Reduce
from graphdsl.ir.scalar import Load, Scalar, at, guard, loads
from graphdsl.ir.shapes import estimate, extents, inside, position
from graphdsl.ir.tensor import Tensor

_MOST_SIBLINGS = 8
_MOST_TRIES = 3
"""A sibling tries to join only this many families, which keeps a wide fan-out's cost linear."""
_MOST_SHIFTS = 256
_VECTOR = 8
"""A sibling whose channels are a multiple of this can be stored in whole vectors."""


class _CannotMerge(Exception):
    """Raised with the reason why a contraction cannot join its siblings."""


@dataclass(frozen=True)
class _Family:
    """Siblings, with the largest window first, and the primitives that compute them together."""

    siblings: tuple[Contract, ...]
    merged: Contract
    views: tuple[Map, ...] = ()


def merge_siblings(graph: Graph, tiler: Tiler, target: Target) -> Graph:
    """Return the graph with siblings merged wherever the target says that is quicker."""
    early, alike = early_tensors(graph), defaultdict[object, list[Contract]](list)
    for x in graph.primitives:
        if isinstance(x, Contract) and suits_fusion(x) and not early.issuperset(x.inputs):
            sources = frozenset(load.tensor for load in loads(x.input))
            alike[sources, x.output.shape[:-1], len(x.windows), x.depth].append(x)
    groups = [group for group in alike.values() if len(group) > 1]
    if not groups:
        return graph

    merger = _Merger(graph, tiler, target, early)
    replacements: dict[Primitive, Sequence[Primitive]] = {}
    for family in (x for group in groups for x in merger.families(group) if len(x.siblings) > 1):
        replacements |= dict.fromkeys(family.siblings, ())
        first = min(family.siblings, key=merger.neighbours.order.__getitem__)
        replacements[first] = (family.merged, *family.views)
    # A family runs where its first sibling did, so work on the others' filters must come sooner.
    ordered = sorted(graph.primitives, key=lambda x: not early.issuperset(x.outputs))
    primitives = (new for old in ordered for new in replacements.get(old, [old]))
    return replace(graph, primitives=tuple(primitives)) if replacements else graph


class _Merger:
    def __init__(self, graph: Graph, tiler: Tiler, target: Target, early: set[Tensor]) -> None:
        self._tiler, self._target, self._early = tiler, target, early
        self.neighbours = Neighbours(graph)

    def families(self, group: Sequence[Contract]) -> list[_Family]:
        """Sort contractions into families. Each joins the first that takes it, or starts one."""
        families: list[_Family] = []
        for contract in sorted(group, key=lambda x: -estimate(*extents(x.taps))):
            refusals = []
            for number in range(len(families))[-_MOST_TRIES:]:
                try:
                    families[number] = self._joined(families[number], contract)
                    break
                except _CannotMerge as reason:
                    other = families[number].merged.operator
                    refusals.append(f"{contract.operator} is not merged with {other}: {reason}")
            else:
                families.append(_Family((contract,), contract))
                self._tiler.missed_fusions += refusals[:1]
        return families

    def _joined(self, family: _Family, contract: Contract) -> _Family:
        """Return the family with one more sibling, or raise `_CannotMerge`."""
        siblings = (*family.siblings, contract)
        if len(siblings) > _MOST_SIBLINGS or len(family.merged.outputs) > 1:
            raise _CannotMerge("that has siblings enough")
        for sibling in siblings:
            self._check(sibling)
        if len({estimate(x.n.extent) % _VECTOR == 0 for x in siblings}) > 1:
            raise _CannotMerge("only one of them has whole vectors of channels")
        followers = {x for x in self.neighbours.after(contract) if isinstance(x, Map)}
        if any(followers.intersection(self.neighbours.after(x)) for x in family.siblings):
            joined = _interleaved(siblings)
        else:
            joined = _side_by_side(siblings)
        if reason := self._target.keeps_apart(siblings, joined.merged):
            raise _CannotMerge(reason)
        if not self._target.fusion_model:
            return joined
        together = self._tiler.cycles(joined.merged)
        apart = self._tiler.cycles(family.merged) + self._tiler.cycles(contract)
        if together >= apart:
            raise _CannotMerge(f"that would take {together:,.0f} cycles, against {apart:,.0f}")
        return joined

    def _check(self, sibling: Contract) -> None:
        filters = (load.tensor for load in loads(sibling.filter))
        if not self._early.issuperset(filters) or not isinstance(sibling.n.extent, int):
            raise _CannotMerge(f"the filter of {sibling.operator} is not known until a run")
        pixels = estimate(*extents(sibling.pixels))
        reductions = (x for x in self.neighbours.after(sibling) if isinstance(x, Reduce))
        if pixels > 1 and any(estimate(*extents(x.over)) % pixels == 0 for x in reductions):
            raise _CannotMerge(f"{sibling.operator} could then take no statistics of its tiles")


def _interleaved(siblings: tuple[Contract, ...]) -> _Family:
    """Return one contraction with two outputs, whose channels alternate along N."""
    first, second, *others = siblings
    is_twin = first.n is second.n and first.windows == second.windows
    if others or not is_twin or first.input is not second.input:
        raise _CannotMerge("their results meet in a map, which could then not be fused")
    n = Variable(first.n.name, 2 * first.n.extent)
    even, odd = (at(x.filter, [x.n], [n // 2]) for x in siblings)
    values = first.input, guard([-(n % 2)], even, odd)
    outputs = tuple(Tensor(x.output.name, x.output.shape, x.output.dtype) for x in siblings)
    views = (
        Map(x.operator, x.outputs, (Load(output, position(x.axes)),))
        for x, output in zip(siblings, outputs, strict=True)
    )
    return _Family(siblings, replace(first, outputs=outputs, values=values), tuple(views))


def _side_by_side(siblings: tuple[Contract, ...]) -> _Family:
    """Return one contraction over all the siblings' channels, and a view for each sibling.

    The channels are cut into equal parts, along a last outer axis, so that no part has two kinds
    of window. With 128 channels of 3x3 and 64 of 1x1, there are three parts of 64.
    """
    lead, shifts = siblings[0], [_shift(siblings[0], x) for x in siblings]
    starts = [0, *itertools.accumulate(estimate(x.n.extent) for x in siblings)]
    reaches = list(zip(shifts, (x.windows for x in siblings), strict=True))
    changes = [i for i in range(1, len(siblings)) if reaches[i] != reaches[i - 1]]
    width = math.gcd(starts[-1], *(starts[i] for i in changes))
    shape = (*extents(lead.outer), starts[-1] // width, *extents(lead.pixels), width)
    frame = ContractShape(shape, lead.windows, lead.depth)
    part = frame.outer[-1].index

    def by_part(values: Sequence[Index]) -> Index:
        """Return the index that has, in each part, the value for the sibling that owns it."""
        steps = (
            (values[i] - values[i - 1]) * minimum(part // (starts[i] // width), 1) for i in changes
        )
        return total([values[0], *steps])

    windows, moved = [], []
    for axis, (window, place) in enumerate(zip(lead.windows, lead.positions, strict=True)):
        used = by_part([x.windows[axis].taps for x in siblings])
        windows.append(window if used == window.taps else replace(window, used=used))
        moved.append(place.index + by_part([shift[axis] for shift in shifts]))
    input = guard(inside(moved, extents(lead.positions)), at(lead.input, lead.positions, moved), 0)
    filter = _joined_filter(siblings, starts, part * width + frame.n.index, lead.taps)

    output = Tensor(lead.output.name, shape, lead.output.dtype)
    views = []
    for sibling, start in zip(siblings, starts, strict=False):
        channel = start + sibling.n.index
        pixel = *position(sibling.outer), channel // width, *position(sibling.pixels)
        views.append(
            Map(sibling.operator, sibling.outputs, (Load(output, (*pixel, channel % width)),))
        )
    merged = replace(lead, outputs=(output,), values=(input, filter), windows=tuple(windows))
    return _Family(siblings, merged, tuple(views))


def _joined_filter(
    siblings: Sequence[Contract], starts: Sequence[int], channel: Index, taps: Sequence[Variable]
) -> Scalar:
    """Return the element at `channel` and `taps` of the siblings' filters, laid end to end."""
    first, *rest = siblings
    element = at(first.filter, (*first.taps, first.n), (*position(taps), channel - starts[0]))
    element = guard(inside(position(taps), extents(first.taps)), element, 0)
    if not rest:
        return element
    return guard(
        [starts[1] - 1 - channel], element, _joined_filter(rest, starts[1:], channel, taps)
    )


def _shift(lead: Contract, sibling: Contract) -> tuple[int, ...]:
    """Return where a sibling's window starts within the lead's, or raise `_CannotMerge`.

    For a 1x1 beside a 3x3 that is padded by one, this is (1, 1).
    """
    for shift in itertools.islice(_possible_shifts(lead, sibling), _MOST_SHIFTS):
        moved = [x + by for x, by in zip(position(sibling.positions), shift, strict=True)]
        if at(lead.input, lead.positions, moved) is sibling.input:
            return shift
    raise _CannotMerge("neither window lies within the other")


def _possible_shifts(lead: Contract, sibling: Contract) -> Iterator[tuple[int, ...]]:
    slacks = []
    for large, small in zip(lead.windows, sibling.windows, strict=True):
        slack = large.span(1) - small.span(1)
        is_plain = large.used is None and small.used is None and large.stride == small.stride
        fits = is_plain and (small.size == 1 or small.dilation == large.dilation)
        slacks.append(0 if large == small else slack if fits and isinstance(slack, int) else -1)
    return itertools.product(*(range(slack + 1) for slack in slacks))
