"""Decides in which arm of a branch, or which body of a loop, each declaration is computed.

The records have no nesting: a body's operators are declared like any others. A declaration goes to
the innermost region that holds all of its uses, so an arm that is not taken costs nothing. One that
is the same in every round then leaves the loop's body, and is computed before the first round. It
leaves an arm or an inner loop too only if it was declared before the loop, and so is unguarded.
"""

import itertools
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence, Set
from typing import TypeAlias

from graphdsl.errors import ArgumentError, UnsupportedError
from graphdsl.graph.operator_graph import Network
from graphdsl.graph.records import Declaration, Operator
from graphdsl.ir.control import Branch, Entry, Repeat
from graphdsl.ir.index import Symbol
from graphdsl.ir.shapes import symbols_in
from graphdsl.ir.tensor import Tensor
from graphdsl.limits import BRANCHING

Region: TypeAlias = tuple[tuple[Branch | Repeat, int], ...]
"""The branches and loops around a declaration, outermost first, each with the part that it is in.

A branch's parts are its arms. A loop has a preheader, which runs once if there is any round, and
inside that a body.
"""
Value: TypeAlias = Tensor | Symbol

PREHEADER, BODY = 0, 1
Needs: TypeAlias = Callable[[Declaration], Iterable[Value]]
"""Gives what a declaration needs beyond what its own record says."""


class Nesting:
    """A network's operators as a program with nested blocks would have them, each block in order.

    A preheader is part of its loop's body here, and a loop's start is in no block. `before` has
    tensors that must be computed outside a loop, even if only its body reads them.
    """

    def __init__(
        self, network: Network, before: Mapping[Repeat, Sequence[Tensor]] | None = None
    ) -> None:
        self._blocks = defaultdict[tuple[Branch | Repeat, int] | None, list[Declaration]](list)
        self._starts: dict[Entry, Declaration] = {}
        regions = place_declarations(network, before)
        for x in network.declarations:
            if x.controls and isinstance(entry := x.controls[0], Entry):
                self._starts[entry] = x
            elif isinstance(x.subject, Operator) and x in regions:
                match regions[x]:
                    case ():
                        self._blocks[None].append(x)
                    case (*_, (control, part)):
                        self._blocks[control, BODY if isinstance(control, Repeat) else part] += [x]

    @property
    def outermost(self) -> list[Declaration]:
        return self._blocks[None]

    def arm(self, branch: Branch, number: int) -> list[Declaration]:
        return self._blocks[branch, number]

    def body(self, loop: Repeat) -> list[Declaration]:
        return self._blocks[loop, BODY]

    def start(self, loop: Repeat) -> Declaration:
        return self._starts[loop.entry]


def place_declarations(
    network: Network, before: Mapping[Repeat, Sequence[Tensor]] | None = None
) -> dict[Declaration, Region]:
    """Return the region of each declaration that the network's results need."""

    def needs(x: Declaration) -> Iterator[Value]:
        yield from symbols_in(y for each in network.requirements_of(x) for y in each.conditions)
        for loop in (y for y in x.controls if isinstance(y, Repeat)):
            yield from (before or {}).get(loop, ())

    return regions_for(network.graph.outputs, network.declarations, needs)


def regions_for(
    outputs: Iterable[Tensor],
    declarations: Sequence[Declaration],
    needs: Needs,
    *,
    is_strict: bool = True,
) -> dict[Declaration, Region]:
    """Return the region of each of the declarations, which are in order, that `outputs` need.

    A use of a loop's value outside that loop is an error or, unless `is_strict`, is ignored.
    """
    makers: dict[Value, Declaration] = {}
    loops: dict[Declaration, frozenset[Entry]] = {}
    for x in declarations:
        outer = (loops[makers[value]] for value, _ in _uses(x, needs) if value in makers)
        entered = {each for each in x.controls if isinstance(each, Entry)}
        left = {each.entry for each in x.controls if isinstance(each, Repeat)}
        loops[x] = frozenset(entered.union(*outer) - left)
        made = (tensor for primitive in x.primitives for tensor in primitive.outputs)
        makers |= dict.fromkeys([*x.results.values(), *made, *x.defined_sizes], x)

    regions: dict[Declaration, Region] = {}

    def use(value: Value, region: Region) -> None:
        if maker := makers.get(value):
            if loops[maker] <= _loops_around(region):
                regions[maker] = _shared(regions.get(maker, region), region)
            elif is_strict:
                raise ArgumentError(
                    f"{maker.subject} is inside a loop, but is used outside it; return it from "
                    "the loop's function instead"
                )

    for output in outputs:
        use(output, ())
    later: set[Entry] = set()
    for x in reversed(declarations):
        if (region := regions.get(x)) is not None:
            regions[x] = region = _outside(region, later)
            if region and loops[x].isdisjoint(own := _loops_around(region[-1:])) and own:
                regions[x] = region = region[:-1]
            if x.controls and len({control for control, _ in region}) >= BRANCHING:
                if is_strict:
                    raise UnsupportedError(
                        f"{x.subject} is needed only inside {BRANCHING} other branches and loops, "
                        "which is the limit; choose with dml.where, or make its result an output"
                    )
                continue
            for value, inner in _uses(x, needs):
                if makers.get(value) is not x:
                    use(value, region + inner)
        later.update(each for each in x.controls if isinstance(each, Entry))
    return regions


def _uses(declaration: Declaration, needs: Needs) -> Iterator[tuple[Value, Region]]:
    """Yield what a declaration needs, each with the part of its own branch or loop that does."""
    yield from ((x, ()) for x in (*declaration.symbols, *needs(declaration)))
    yield from ((x, ()) for primitive in declaration.primitives for x in primitive.inputs)
    match declaration.controls:
        case [Branch() as branch]:
            yield branch.condition, ()
            yield from ((x, ((branch, arm),)) for arm in (0, 1) for x in branch.arms[arm])
        case [Repeat() as loop]:
            yield from ((x, ()) for x in (*loop.entry.initial, *loop.conditions[:1]))
            body: Region = (loop, PREHEADER), (loop, BODY)
            yield from ((x, body) for x in (*loop.conditions[1:], *loop.following, *loop.rows))
        case _:
            yield from ((x, ()) for x in declaration.operands)


def _loops_around(region: Region) -> set[Entry]:
    return {x.entry for x, part in region if isinstance(x, Repeat) and part == BODY}


def _outside(region: Region, loops: Set[Entry]) -> Region:
    """Return the innermost part of a region that is in none of these loops' bodies."""
    return tuple(itertools.takewhile(lambda x: loops.isdisjoint(_loops_around((x,))), region))


def _shared(a: Region, b: Region) -> Region:
    """Return the innermost region that holds both."""
    pairs = enumerate(zip(a, b, strict=False))
    return a[: next((depth for depth, (x, y) in pairs if x != y), min(len(a), len(b)))]
