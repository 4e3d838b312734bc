"""Turns the plans of a model's stages into cards."""

import contextlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from dataclasses import replace
from itertools import compress

from graphdsl.backends.interface import KernelInfo
from graphdsl.compiler.plan import Plan
from graphdsl.display.diagram import Card, CardWriter, Result, Row, with_updates_early
from graphdsl.graph.operator_graph import Network
from graphdsl.graph.regions import BODY, PREHEADER, Region
from graphdsl.graph.schedule import Actions, Cut, Schedule, Stage
from graphdsl.ir.control import Branch, Control, Measure, Repeat
from graphdsl.ir.evaluation import Sizes
from graphdsl.ir.index import Symbol
from graphdsl.ir.shapes import symbols_in
from graphdsl.ir.tensor import Tensor

_MOST_ROWS = 8

StageKernels = tuple[Plan, Sequence[KernelInfo]]


def kernel_cards(
    network: Network, schedule: Schedule, stages: Mapping[Stage, StageKernels], fixed: Sizes
) -> list[Card]:
    """Return a card for each input, kernel, cut and output, joined by what passes between them.

    A kernel may span several scopes. It belongs to its anchor's, or else to its last operator's.
    """
    walk, results = _KernelWalk(network, stages, fixed), network.results
    walk.add_actions(schedule.prelude, ())
    written = walk.add_stage(schedule.last, ())
    is_shown = [*[True] * len(network.outputs), *(x.is_updated for x in network.states)]
    for (name, tensor), reads in zip(results.items(), compress(written, is_shown), strict=True):
        walk.cards.append(walk.writer.terminal("output", name, tensor, reads))
    return with_updates_early(walk.cards)


class _KernelWalk:
    """Follows a schedule, and knows which cards last gave each tensor and each size from data."""

    def __init__(
        self, network: Network, stages: Mapping[Stage, StageKernels], fixed: Sizes
    ) -> None:
        self.writer, self._stages = CardWriter(network.declarations, network.results, fixed), stages
        self.cards: list[Card] = []
        self._declared = {x.subject.name: x for x in network.declarations}
        self._order = {name: place for place, name in enumerate(self._declared)}
        self._givers: dict[Tensor | Symbol, Sequence[Result]] = {}
        states = {x.source.buffer for x in network.states}
        for x in network.graph.inputs:
            self.cards.append(self.writer.terminal("state" if x in states else "input", x.name, x))
            self._givers[x] = [(self.cards[-1], 0)]

    def add_actions(self, actions: Actions, region: Region) -> None:
        for action in actions:
            match action:
                case Stage(is_formula=False):
                    written = self.add_stage(action, region)
                    self._givers.update(zip(action.graph.outputs, written, strict=True))
                case Cut(control=Measure() as measure):
                    self._add_control(measure, [measure.value], region)
                case Cut(control=Branch() as branch):
                    reads = self._reads([branch.condition])
                    for arm, inner in enumerate(action.parts):
                        with self._inner():
                            self.add_actions(inner, (*region, (branch, arm)))
                            reads += self._reads(branch.arms[arm])
                    self._add_control(branch, [], region, reads)
                case Cut(control=Repeat() as loop):
                    preheader, reads = (
                        (*region, (loop, PREHEADER)),
                        self._reads(loop.conditions[:1]),
                    )
                    with self._inner():
                        self.add_actions(action.parts[0], preheader)
                        self._add_control(
                            loop.entry, loop.entry.initial, body := (*preheader, (loop, BODY))
                        )
                        self.add_actions(action.parts[1], body)
                        reads += self._reads([*loop.conditions[1:], *loop.following, *loop.rows])
                    self._add_control(loop, symbols_in([loop.count or 0]), region, reads)

    def add_stage(self, stage: Stage, region: Region) -> list[list[Result]]:
        """Add a stage's kernels, and return what writes each of its outputs."""
        (plan, kernels), declared, flow = self._stages[stage], self._declared, self.writer.flow
        writers: dict[Tensor, list[Result]] = defaultdict(list)
        for tensor, buffer in zip(stage.graph.inputs, plan.inputs, strict=True):
            writers[buffer] += self._reads([tensor])
        for info, kernel in zip(kernels, plan.kernels, strict=True):
            names = sorted(
                (x for x in info.operators if x in declared), key=self._order.__getitem__
            )
            rows = [self.writer.row(declared[x]) for x in names] or [Row("a copy")]
            if len(hidden := rows[_MOST_ROWS - 2 : -1]) > 1:
                listed = "\n".join(x.path for x in hidden)
                rows[_MOST_ROWS - 2 : -1] = [Row("…", f"{len(hidden):,} more", "", listed)]
            reads = [result for buffer in kernel.reads for result in writers[buffer]]
            givers = (y for x in names for y in (declared[x], *flow.size_givers(declared[x])))
            reads += self._reads(y for x in givers for y in x.defined_sizes)
            structure = kernel.kind, tuple(self.writer.structure(declared[x]) for x in names)
            main = kernel.anchor if kernel.anchor in names else names[-1] if names else None
            scope = flow.scope_in(region, declared[main].subject.scope if main else ())
            if not main and reads and not region:
                scope = reads[-1][0].scope
            self.cards.append(Card("kernel", info.name, rows, structure, reads, scope))
            for place, buffer in enumerate(kernel.writes):
                writers[buffer].append((self.cards[-1], place))
        return [writers[x] for x in plan.outputs]

    def _add_control(
        self,
        control: Control,
        values: Iterable[Tensor | Symbol],
        region: Region,
        reads: Sequence[Result] = (),
    ) -> None:
        owner = self.writer.flow.owners[control]
        row, outputs = self.writer.row(owner), getattr(control, "outputs", ())
        if isinstance(control, Measure):
            row = replace(row, detail="gives the size", shape=str(control.symbols[0]))
        scope = self.writer.flow.scope_in(region, owner.subject.scope)
        structure, reads = self.writer.structure(owner), [*reads, *self._reads(values)]
        self.cards.append(
            Card("operator", owner.subject.name, [row], structure, reads, scope, owner)
        )
        for place, value in enumerate((*outputs, *control.symbols)):
            self._givers[value] = [(self.cards[-1], place)]

    def _reads(self, values: Iterable[Tensor | Symbol]) -> list[Result]:
        return [result for x in values for result in self._givers.get(x, ())]

    @contextlib.contextmanager
    def _inner(self) -> Iterator[None]:
        """Forget afterwards what the block's stages give, as one may copy a tensor from outside."""
        before = dict(self._givers)
        yield
        self._givers = before
