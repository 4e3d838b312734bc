"""Cuts a network into stages, at the points where the host must read a value.

A stage is an ordinary graph of primitives, whose sizes are all known when it starts. It computes
only what the next cut needs, so as much as can be is left for the last stage, to be fused
there. A network that needs no cut is one stage.
"""

from __future__ import annotations

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import NamedTuple, TypeAlias

from graphdsl.graph.operator_graph import Network
from graphdsl.graph.records import Declaration, Requirement
from graphdsl.graph.regions import BODY, PREHEADER, Region, Value, place_declarations
from graphdsl.ir.control import Branch, Entry, Measure, Repeat
from graphdsl.ir.forking import cached_property
from graphdsl.ir.index import Step, Symbol
from graphdsl.ir.primitives import Concat, Graph, Map, Primitive
from graphdsl.ir.shapes import symbols_in
from graphdsl.ir.tensor import Tensor


@dataclass(frozen=True, eq=False)
class Check:
    """Conditions on sizes, and primitives whose sizes must be within the limits."""

    requirements: Sequence[Requirement]
    primitives: Sequence[Primitive]


@dataclass(eq=False)
class Stage:
    """A graph that runs as one plan. It gains outputs while the stages after it are scheduled."""

    graph: Graph
    for_host: frozenset[Tensor] = frozenset()
    """The outputs that the host reads. The others stay on the device."""
    is_formula: bool = False
    """Whether it reads nothing but sizes and constants, so that the host can work it out."""

    @property
    def symbols(self) -> tuple[Symbol, ...]:
        graph = self.graph
        sizes = [size for tensor in graph.inputs for size in tensor.shape]
        found = symbols_in(sizes).union(*(x.symbols for x in graph.primitives))
        return tuple(sorted((x for x in found if not isinstance(x, Step)), key=str))


@dataclass(frozen=True, eq=False)
class Cut:
    """A size that is read, a branch with its two arms, or a loop with its preheader and body."""

    operator: str
    control: Measure | Branch | Repeat
    parts: tuple[Actions, ...] = ()


Action: TypeAlias = Check | Stage | Cut
Actions: TypeAlias = tuple[Action, ...]


@dataclass(frozen=True)
class Schedule:
    first: Check
    """What can be checked from the inputs' shapes alone, and must hold in every run."""
    last: Stage
    """The stage that gives the outputs. Its last inputs are the states."""
    prelude: Actions = ()
    """What runs before `last`, and gives it further inputs and sizes."""
    sizes_from_data: frozenset[Symbol] = frozenset()
    read_early: frozenset[Value] = frozenset()
    """The inputs, the states and the symbols that the prelude reads."""

    @cached_property
    def last_uses(self) -> Mapping[Action, Sequence[Tensor]]:
        """For each action of the prelude, the tensors that nothing after it reads."""
        last = {x: action for action in self.prelude for x in _tensors_of(action)}
        kept, uses = {*self.last.graph.inputs}, {x: list[Tensor]() for x in self.prelude}
        for tensor in last.keys() - kept:
            uses[last[tensor]].append(tensor)
        return uses


def schedule_of(network: Network) -> Schedule:
    if not any(x.controls for x in network.declarations):
        return Schedule(Check(network.requirements, network.graph.primitives), Stage(network.graph))
    top = _Block(_Facts(network), ())
    read_early = frozenset(top.needs)
    last = top.last_stage(network.graph.outputs, [x.source.buffer for x in network.states])
    states = [x.requirement() for x in network.states]
    sizes = frozenset(size for x in network.declarations for size in x.defined_sizes)
    first = replace(top.first, requirements=[*top.first.requirements, *states])
    return Schedule(first, last, tuple(top.actions), sizes, read_early)


def each_action(actions: Actions) -> Iterator[Action]:
    """Yield the actions in order, each followed by those inside it."""
    for action in actions:
        yield action
        for part in action.parts if isinstance(action, Cut) else ():
            yield from each_action(part)


def _tensors_of(outer: Action) -> Iterator[Tensor]:
    """Yield what an action and those inside it read and write."""
    for action in each_action((outer,)):
        match action:
            case Stage(graph=graph):
                yield from (*graph.inputs, *graph.outputs)
            case Cut(control=Measure() as x):
                yield x.value
            case Cut(control=Branch() as y):
                yield from (y.condition, *y.arms[0], *y.arms[1], *y.outputs)
            case Cut(control=Repeat() as z):
                yield from (*z.entry.initial, *z.entry.outputs, *z.outputs)
                yield from (*z.conditions, *z.following, *z.rows)


class _Facts:
    """What the blocks of one network share."""

    def __init__(self, network: Network) -> None:
        self.network, graph = network, network.graph
        self.placed = defaultdict[Region, list[Declaration]](list)
        self.checked: dict[Primitive, frozenset[Symbol]] = {}
        """The symbols of each primitive's requirements, which are checked before it runs."""
        regions = place_declarations(network)
        for each in (x for x in network.declarations if x in regions):
            self.placed[regions[each]].append(each)
            symbols = symbols_in(y for x in network.requirements_of(each) for y in x.conditions)
            self.checked |= dict.fromkeys(each.primitives, symbols - {*each.defined_sizes})
        self.order = {x: place for place, x in enumerate(graph.primitives)}
        self.producers = {tensor: x for x in graph.primitives for tensor in x.outputs}
        self.stored = {*graph.weights, *graph.constants}
        self.formulas, early = set(graph.constants), set(self.stored)
        """What the host can work out: some tensors that are made from sizes and constants alone."""
        self.copied = set[Primitive]()
        """What each stage computes for itself: work that binding does, and broadcasts."""
        counted = {x for each in network.declarations for x in _counted_by(each)}
        for x in (x for x in graph.primitives if x not in counted):
            if self.formulas.issuperset(x.inputs) and _suits_host(x):
                self.formulas.update(x.outputs)
            if is_early := early.issuperset(x.inputs) and not x.is_symbolic:
                early.update(x.outputs)
            if is_early or x.is_broadcast:
                self.copied.add(x)

    def is_made_anew(self, value: Value) -> bool:
        """Whether this is a tensor that no run keeps, so a stage gives it when it is wanted."""
        return value in self.stored or (
            isinstance(value, Tensor) and self.producers.get(value) in self.copied
        )


class _Wants(NamedTuple):
    """What must exist before a cut or the end of a block, and what the host must read then."""

    values: list[Value]
    read: list[Tensor]


class _Block:
    """Schedules the declarations of one region. `needs` is what it takes from those around it."""

    def __init__(self, facts: _Facts, region: Region) -> None:
        self._facts, self._region = facts, region
        self.actions: list[Action] = []
        self.needs: dict[Value, None] = {}
        declarations = facts.placed[region]
        self._waiting = {x for each in declarations for x in each.primitives}
        self._stage_of: dict[Tensor, Stage] = {}
        controls = [(x, each) for each in declarations for x in each.controls]
        cuts = [(x, str(each.subject)) for x, each in controls if not isinstance(x, Entry)]
        self._own = {value for x, _ in cuts for value in _defined_by(x)}
        self._unknown = set(self._own)
        self._unchecked: list[Requirement | Primitive] = [
            x
            for each in declarations
            for x in (*facts.network.requirements_of(each), *each.primitives)
        ]
        self.first = self._newly_known()
        """What can be checked on entry. For the outermost block, that is left to the signature."""
        if region:
            self._add_check(self.first)
        self._cut_all(self._plan_cut(*x) for x in cuts)

    def finish(self, wants: _Wants) -> Actions:
        """Compute the block's results, and return all that it does."""
        self._compute(wants)
        return tuple(self.actions)

    def last_stage(self, outputs: Sequence[Tensor], states: Sequence[Tensor]) -> Stage:
        graph = self._graph(outputs)
        inputs = (x for x in graph.inputs if x not in states)
        return Stage(replace(graph, inputs=(*inputs, *states)))

    def _plan_cut(self, control: Measure | Branch | Repeat, operator: str) -> tuple[Cut, _Wants]:
        match control:
            case Measure():
                return Cut(operator, control), _Wants([], [control.value])
            case Branch():
                arms = [_Block(self._facts, (*self._region, (control, x))) for x in (0, 1)]
                parts = tuple(
                    x.finish(_Wants([*y], [])) for x, y in zip(arms, control.arms, strict=True)
                )
                wants = _Wants([*arms[0].needs, *arms[1].needs], [control.condition])
            case Repeat():
                region = (*self._region, (control, PREHEADER))
                preheader, body = (
                    _Block(self._facts, x) for x in (region, (*region, (control, BODY)))
                )
                each_round = body.finish(
                    _Wants([*control.following], [*control.conditions[1:], *control.rows])
                )
                carried = {*control.entry.outputs, *control.entry.symbols}
                once = preheader.finish(_Wants([x for x in body.needs if x not in carried], []))
                parts, counted = (once, each_round), symbols_in([control.count or 0])
                values: list[Value] = [*preheader.needs, *control.entry.initial, *counted]
                wants = _Wants(values, [*control.conditions[:1]])
        sizes = symbols_in(size for x in control.outputs for size in x.shape)
        wants.values.extend(sizes - {*control.symbols})
        return Cut(operator, control, parts), wants

    def _cut_all(self, cuts: Iterable[tuple[Cut, _Wants]]) -> None:
        """Give one stage to each run of cuts that do not depend on one another."""
        batch: list[tuple[Cut, _Wants]] = []
        for cut, wants in cuts:
            if not self._unknown.isdisjoint(self._trace([*wants.values, *wants.read])[1]):
                self._cut(batch)
                batch = []
            if isinstance(cut.control, Measure) and self._facts.formulas.issuperset(wants.read):
                self._cut([(cut, wants)])  # It needs no stage on the device.
            else:
                batch.append((cut, wants))
        self._cut(batch)

    def _cut(self, batch: Sequence[tuple[Cut, _Wants]]) -> None:
        values = [x for _, wants in batch for x in wants.values]
        self._compute(_Wants(values, [x for _, wants in batch for x in wants.read]))
        for cut, _ in batch:
            self.actions.append(cut)
            self._unknown.difference_update(_defined_by(cut.control))
        if any(cut.control.symbols for cut, _ in batch):
            self._add_check(self._newly_known())

    def _add_check(self, check: Check) -> None:
        if check.requirements or check.primitives:
            self.actions.append(check)

    def _newly_known(self) -> Check:
        """Return the check of what has not been checked yet, and whose sizes are all known."""
        requirements, primitives, later = [], [], []
        for x in self._unchecked:
            symbols = symbols_in(x.conditions) if isinstance(x, Requirement) else x.symbols
            if not self._unknown.isdisjoint(symbols):
                later.append(x)
                continue
            if isinstance(x, Requirement):
                requirements.append(x)
            elif symbols:
                primitives.append(x)
            self._demand(symbols)
        self._unchecked = later
        return Check(requirements, primitives)

    def _compute(self, wants: _Wants) -> None:
        """Add the stages that give what is wanted, unless it exists already."""
        facts = self._facts
        formulas = [x for x in wants.read if x in facts.formulas]
        if formulas:
            graph = self._graph(formulas, is_formula=True)
            self.actions.append(Stage(graph, frozenset(formulas), is_formula=True))
        # What the host reads is always an output, since it may so far be in a GPU's memory.
        read = [x for x in wants.read if x not in formulas]
        missing = [x for x in wants.values if isinstance(x, Tensor) and self._is_missing(x)]
        self._demand(x for x in wants.values if x not in missing)
        if outputs := [*dict.fromkeys(read + missing)]:
            stage = Stage(self._graph(outputs), frozenset(read))
            own = self._waiting.intersection(stage.graph.primitives) - facts.copied
            self._stage_of |= {tensor: stage for x in own for tensor in x.outputs}
            self._waiting -= own
            self.actions.append(stage)

    def _is_missing(self, tensor: Tensor) -> bool:
        return (
            self._facts.is_made_anew(tensor) or self._facts.producers.get(tensor) in self._waiting
        )

    def _graph(self, outputs: Sequence[Tensor], *, is_formula: bool = False) -> Graph:
        """Return the graph that computes `outputs`, and have earlier stages keep its inputs."""
        facts, whole = self._facts, self._facts.network.graph
        primitives, leaves = self._trace(outputs, is_formula=is_formula)
        self._demand(leaves)
        return Graph(
            tuple(x for x in leaves if isinstance(x, Tensor) and x not in facts.stored),
            whole.weights,
            tuple(sorted(primitives, key=facts.order.__getitem__)),
            tuple(outputs),
            {
                x: whole.constants[x]
                for x in leaves
                if isinstance(x, Tensor) and x in whole.constants
            },
        )

    def _trace(
        self, values: Iterable[Value], *, is_formula: bool = False
    ) -> tuple[set[Primitive], list[Value]]:
        """Return the primitives that `values` still need, and what those start from."""
        facts, primitives, leaves = self._facts, set[Primitive](), list[Value]()
        pending, seen = list(values)[::-1], set[Value]()
        while pending:
            if (value := pending.pop()) in seen:
                continue
            seen.add(value)
            producer = facts.producers.get(value) if isinstance(value, Tensor) else None
            if producer and (is_formula or producer in self._waiting or producer in facts.copied):
                primitives.add(producer)
                pending += [*producer.symbols, *facts.checked[producer], *producer.inputs[::-1]]
            else:
                leaves.append(value)
                pending += symbols_in(value.shape) if isinstance(value, Tensor) else ()
        return primitives, leaves

    def _demand(self, values: Iterable[Value]) -> None:
        for value in values:
            if isinstance(value, Tensor) and (stage := self._stage_of.get(value)):
                if value not in stage.graph.outputs:
                    stage.graph = replace(stage.graph, outputs=(*stage.graph.outputs, value))
            elif value not in self._own and value not in self._facts.stored:
                self.needs[value] = None


def _suits_host(x: Primitive) -> bool:
    """Whether the host may compute this. It rounds in its own way, so it totals nothing."""
    return isinstance(x, Map | Concat) and not symbols_in(x.outputs[0].shape)


def _counted_by(declaration: Declaration) -> list[Primitive]:
    """Return the work from which an operator takes both a size and that many elements.

    It is done once, since in another stage it could round differently and find other elements.
    """
    values = {x.value for x in declaration.controls if isinstance(x, Measure)}
    work = declaration.primitives if values else ()
    return [x for x in work if x.inputs and values.isdisjoint(x.outputs)]


def _defined_by(control: Measure | Branch | Repeat) -> tuple[Value, ...]:
    return (*control.symbols, *(() if isinstance(control, Measure) else control.outputs))
