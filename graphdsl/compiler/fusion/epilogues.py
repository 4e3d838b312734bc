"""The first half of fusion: each anchor absorbs the primitives that read it one-to-one.

An anchor and its epilogue make a `Group`, which becomes one kernel. In `relu(conv(x) + bias)`, the
convolution is the anchor, and the addition and the ReLU are the other members of its group.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import TypeAlias

from graphdsl.compiler.fusion.inversion import Inverse, invert
from graphdsl.compiler.fusion.split_reductions import merge_of, partial_tensors, split_reduction
from graphdsl.compiler.plan import SideReduction, result, tile_number
from graphdsl.ir.index import Index, Variable, depth, substitute, variables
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
from graphdsl.ir.reducers import Partial
from graphdsl.ir.scalar import Guard, Load, Scalar, loads, rewrite, walk
from graphdsl.ir.shapes import Conditions, extents, position, unproven
from graphdsl.ir.tensor import Tensor, computed_as

DEEPEST_VALUE = 64
DEEPEST_INDEX = 16
MOST_FUSED = 100
_MOST_SIDE_REDUCTIONS = 3
"""Limits on one kernel, which keep compilation linear, recursion shallow and arguments few."""


Anchor: TypeAlias = TiledContract | Attention | Reduce | Update | Loop
"""A primitive that always needs a kernel of its own."""


@dataclass(frozen=True)
class Member:
    """A tensor that a group computes. At each point of the anchor, `element` gets `value`."""

    primitive: Primitive
    element: tuple[Index, ...]
    value: Scalar
    where: Conditions = ()
    broadcasts: bool = False
    """Whether it varies along the axes that the anchor reduces, as softmax's output does."""


@dataclass(eq=False)
class Group:
    """An anchor, with the maps and the side reductions that are fused after it."""

    anchor: Anchor
    members: dict[Tensor, Member]
    reductions: list[tuple[Reduce, SideReduction]] = field(default_factory=list)


@dataclass
class Grouping:
    groups: list[Group] = field(default_factory=list)
    ungrouped: list[Map] = field(default_factory=list)
    """The maps that joined no group, in order. They are candidates for prologues."""
    ready: dict[Tensor, int] = field(default_factory=dict)
    """The number of the last group that each tensor depends on, or -1."""
    missed_fusions: list[str] = field(default_factory=list)


class _CannotFuse(Exception):
    """Raised with the reason why a primitive cannot join a group."""


def grow_epilogues(graph: Graph) -> Grouping:
    """Sort a graph's primitives into groups, and the maps that fit in none.

    Groups run in the order of their anchors. So a primitive can join only the latest group that it
    depends on, because its other inputs are ready by then.
    """
    grouping = Grouping()
    for primitive in graph.primitives:
        assert not isinstance(primitive, Contract), "contractions are tiled before fusion"
        latest = max((grouping.ready.get(tensor, -1) for tensor in primitive.inputs), default=-1)
        grouping.ready.update(dict.fromkeys(primitive.outputs, latest))
        if isinstance(primitive, Concat):
            continue
        group = grouping.groups[latest] if latest >= 0 else None
        if (
            group
            and isinstance(primitive, Map | Reduce)
            and group.members.keys() & primitive.inputs
        ):
            try:
                reads = next(x for x in primitive.inputs if x in group.members)
                if graph.loop_steps.get(primitive.outputs[0]) != graph.loop_steps.get(reads):
                    raise _CannotFuse("only one of them is in a loop")
                _join(grouping, group, primitive)
                continue
            except _CannotFuse as reason:
                who = primitive.operator or "an output"
                if who == group.anchor.operator:
                    who = f"the rest of {who}"
                grouping.missed_fusions.append(
                    f"{who} is not fused after {group.anchor.operator}: {reason}"
                )
        if isinstance(primitive, Map):
            grouping.ungrouped.append(primitive)
        else:
            _open_group(grouping, primitive)
    return grouping


def _open_group(grouping: Grouping, anchor: Anchor) -> None:
    """Start a group for `anchor`, or one for each part if it is a long reduction."""
    for part in split_reduction(anchor) if isinstance(anchor, Reduce) else [anchor]:
        element, where = position(part.axes), tuple[Index, ...]()
        if isinstance(part, TiledContract) and (count := len(part.outputs)) > 1:
            # The outputs alternate along N, and are all finished at the first one's channel.
            element, where = (*element[:-1], part.n // count), (-(part.n % count),)
        members = {
            output: Member(part, element, result(number, computed_as(output.dtype)), where)
            for number, output in enumerate(part.outputs)
            if isinstance(part, TiledContract | Attention | Reduce)
        }
        grouping.ready.update(dict.fromkeys(part.outputs, len(grouping.groups)))
        grouping.groups.append(Group(part, members))


def _join(grouping: Grouping, group: Group, reader: Primitive) -> None:
    """Add `reader` to the group as a member or a side reduction, or raise `_CannotFuse`."""
    number = grouping.ready[reader.outputs[0]]
    if any(grouping.ready.get(x) == number and x not in group.members for x in reader.inputs):
        raise _CannotFuse("it also needs the finished result")
    if len(group.members) + len(group.reductions) >= MOST_FUSED:
        raise _CannotFuse("the epilogue is long enough")
    if isinstance(reader, Map):
        group.members[reader.output] = _as_member(group, reader)
    elif isinstance(reader, Reduce) and type(group.anchor) is TiledContract:
        if len(group.anchor.outputs) > 1:
            raise _CannotFuse("its threads hold pairs of channels")
        if len(group.reductions) == _MOST_SIDE_REDUCTIONS:
            raise _CannotFuse("it has no registers left for another reduction")
        side, merge = _side_reduction(group, group.anchor, reader)
        group.reductions.append((reader, side))
        _open_group(grouping, merge)
    else:
        raise _CannotFuse("a kernel has one reduction at most")


def _as_member(group: Group, reader: Map) -> Member:
    inverse, broadcasts = _locate(group, reader)
    (value,) = _in_anchor_terms(group, reader, inverse)
    return Member(reader, inverse.position, value, inverse.where, broadcasts)


def _locate(group: Group, reader: Primitive) -> tuple[Inverse, bool]:
    """Return the reader's position in terms of the anchor's, and whether it broadcasts."""
    inner = [load for load in loads(*reader.values) if load.tensor in group.members]
    guards = [node for node in walk(*reader.values) if isinstance(node, Guard)]
    if any(load.tensor in group.members for load in loads(*guards)):
        raise _CannotFuse("it pads the result")
    if any(not load.variables <= set(reader.loops()) for load in inner):
        raise _CannotFuse("it reads the result at places that depend on data")
    for load in inner:
        member = group.members[load.tensor]
        if inverse := invert(reader.loops(), load.indices, member.element):
            return Inverse(
                inverse.position, unproven(member.where + inverse.where)
            ), member.broadcasts
    if isinstance(group.anchor, Reduce) and (
        broadcast := _locate_broadcast(group.anchor, group, reader, inner[0])
    ):
        return broadcast, True
    raise _CannotFuse("it does not read the result one-to-one")


def _locate_broadcast(
    anchor: Reduce, group: Group, reader: Primitive, load: Load
) -> Inverse | None:
    """Return the position of a reader that broadcasts a result back over the reduced axes.

    Softmax's division by the sum is such a reader. Any other kind gives None.
    """
    member = group.members[load.tensor]
    used = load.variables
    kept = [axis for axis in reader.axes if axis in used]
    spread = [axis for axis in reader.axes if axis not in used and axis.extent != 1]
    over = [axis for axis in anchor.over if axis.extent != 1]
    if isinstance(anchor.reducer, Partial) or member.broadcasts or extents(spread) != extents(over):
        return None
    if not (inverse := invert(kept, load.indices, member.element)):
        return None
    found: dict[Variable, Index] = dict(zip(kept + spread, (*inverse.position, *over), strict=True))
    where = unproven(member.where + inverse.where)
    return Inverse(tuple(found.get(axis, 0) for axis in reader.axes), where)


def _in_anchor_terms(group: Group, reader: Primitive, inverse: Inverse) -> tuple[Scalar, ...]:
    """Return the reader's values in the anchor's variables, with the group's members inlined."""
    solution = dict(zip(reader.loops(), inverse.position, strict=True))
    inner = [load for load in loads(*reader.values) if load.tensor in group.members]
    # With one such load, `inverse` was solved from it. With more, each must be the same element.
    for load in inner if len(inner) > 1 else ():
        member = group.members[load.tensor]
        same = tuple(substitute(index, solution) for index in load.indices) == member.element
        if not same or not set(member.where) <= set(inverse.where):
            raise _CannotFuse("it reads more than one element of the result")

    def from_registers(load: Load) -> Scalar:
        return group.members[load.tensor].value if load.tensor in group.members else load

    values = tuple(rewrite(value, from_registers, solution) for value in reader.values)
    too_long = max(value.depth for value in values) > DEEPEST_VALUE
    if too_long or max(map(depth, inverse.position), default=0) > DEEPEST_INDEX:
        raise _CannotFuse("the epilogue is long enough")
    return values


def _side_reduction(
    group: Group, anchor: TiledContract, reader: Reduce
) -> tuple[SideReduction, Reduce]:
    """Split a reduction over pixels into a partial state for each tile, and their merge."""
    inverse, _ = _locate(group, reader)
    pixels = set(anchor.pixels)
    kept, over = inverse.position[: len(reader.axes)], inverse.position[len(reader.axes) :]
    if reader.where or pixels & _variables_in(kept) or not pixels & _variables_in(over):
        raise _CannotFuse("its axes do not line up with the tiles")

    # Whatever is the same for all of a tile's pixels picks a slot for that tile's partial result.
    steady = [
        (x, axis.extent)
        for x, axis in zip(over, reader.over, strict=True)
        if not pixels & variables(x)
    ]
    named = [*kept, *(index for index, _ in steady)]
    used = _variables_in(named)
    per_tile = [axis for axis in (*anchor.outer, anchor.n) if axis in used]
    if used & _variables_in(inverse.where) or not invert(per_tile, named, named):
        raise _CannotFuse("it reduces only a part of the channels or of the batch")
    others = [axis for axis in (*anchor.outer, anchor.n, tile_number(anchor)) if axis not in used]
    slots = (*(size for _, size in steady), *extents(others))

    partials = partial_tensors(reader, slots)
    targets = tuple(Load(partial, (*named, *position(others))) for partial in partials)
    side = SideReduction(
        reader.reducer, _in_anchor_terms(group, reader, inverse), inverse.where, targets
    )
    return side, merge_of(reader, partials)


def _variables_in(indices: Sequence[Index]) -> frozenset[Variable]:
    return frozenset().union(*map(variables, indices))
