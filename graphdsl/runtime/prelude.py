"""Runs what comes before a model's last stage: earlier stages, and the cuts between them."""

import functools
import itertools
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np

import graphdsl.limits as limits
from graphdsl.backends.interface import Call
from graphdsl.errors import ShapeError
from graphdsl.graph.schedule import Actions, Check, Cut, Schedule, Stage, each_action
from graphdsl.ir.carry import Capacity
from graphdsl.ir.control import Branch, Entry, Measure, Repeat
from graphdsl.ir.evaluation import Sizes, Solution, evaluate
from graphdsl.ir.index import Symbol, Symbolic
from graphdsl.ir.interpreter import interpret
from graphdsl.ir.shapes import describe
from graphdsl.ir.size_limits import expect_graph_in_limits
from graphdsl.ir.tensor import Array, Tensor
from graphdsl.runtime.arrays import allocate
from graphdsl.runtime.profiles import Ranges
from graphdsl.runtime.size_checks import SizeChecks

_CACHED_SHAPES = 64
_EXCESS = f"passes the limit of {limits.ELEMENTS:,} elements"

Launch = Callable[[Stage, Call, Sequence[Any]], Sequence[Any]]
"""Runs a stage on its inputs, and returns its outputs once they are ready."""


class Prelude:
    """A schedule for one profile. It holds no data, and threads share it."""

    def __init__(self, schedule: Schedule, ranges: Ranges, fixed: Sizes) -> None:
        self._schedule, self._given = schedule, {**ranges.sizes_at("opt"), **fixed}
        actions = [*each_action(schedule.prelude), schedule.last]
        self.checks = {
            x: SizeChecks(x, limits.ELEMENTS, _EXCESS) for x in actions if isinstance(x, Check)
        }
        self.stages = {x: _at_sizes(x, ranges) for x in actions if isinstance(x, Stage)}
        """For each stage, a function from the sizes to its `Call`, or to a formula's results."""
        self._found = [x for x in schedule.last.symbols if x in schedule.sizes_from_data]
        self._ceiling = functools.lru_cache(_CACHED_SHAPES)(_extended)

    def run(self, call: Call, values: dict[Tensor, Any], launch: Launch) -> Call:
        """Add the last stage's inputs to `values`, drop what is used up, and return its call.

        `call` has the sizes that the inputs give, as the profile names them.
        """
        given = (x for x in call.sizes.items() if not isinstance(x[0], Capacity))
        sizes = self._given | {Symbol(str(x)): size for x, size in given}
        with limits.reporting_exhaustion("run the model"):
            run = _Run(self, sizes, values, launch)
            for action, spent in self._schedule.last_uses.items():
                run.do((action,))
                for tensor in spent:
                    values.pop(tensor, None)
        last: Call = self.stages[self._schedule.last](sizes)
        if not call.state:
            return last
        found = [(x, sizes[x]) for x in self._found]
        state = call.state._replace(ceiling=self._ceiling(call.ceiling, *found))
        return replace(last, sizes=_extended(call, *found).sizes, state=state)


class _Run:
    """One run's sizes and tensors. A tensor is an array on the host or on the device."""

    def __init__(
        self,
        prelude: Prelude,
        sizes: dict[Symbolic, int],
        values: dict[Tensor, Any],
        launch: Launch,
    ) -> None:
        self._prelude, self._sizes, self._values, self._launch = prelude, sizes, values, launch

    def do(self, actions: Actions) -> None:
        for action in actions:
            match action:
                case Stage():
                    self._compute(action)
                case Check():
                    self._prelude.checks[action](self._sizes)
                case Cut(control=Measure() as measure):
                    self._measure(action, measure)
                case Cut(control=Branch() as branch):
                    arm = 0 if self._values[branch.condition] else 1
                    self.do(action.parts[arm])
                    self._assign(branch, self._arrays(branch.arms[arm]))
                case Cut(control=Repeat() as loop):
                    self._repeat(action, loop)

    def _compute(self, stage: Stage) -> None:
        results = self._prelude.stages[stage](self._sizes)
        if not stage.is_formula:
            results = self._launch(stage, results, self._arrays(stage.graph.inputs))
        self._values.update(zip(stage.graph.outputs, results, strict=True))

    def _measure(self, cut: Cut, measure: Measure) -> None:
        size = int(self._values[measure.value])
        if not 0 <= size <= limits.ELEMENTS:
            raise ShapeError(
                f"{cut.operator}: a size must be from 0 to {limits.ELEMENTS:,}, but the data "
                f"gives {size:,}"
            )
        self._sizes[measure.symbols[0]] = size

    def _repeat(self, cut: Cut, loop: Repeat) -> None:
        preheader, body = cut.parts
        carried, rows = self._arrays(loop.entry.initial), list[list[Array]]()
        rounds = (
            itertools.count() if loop.count is None else range(evaluate(loop.count, self._sizes))
        )
        for number in rounds:
            if loop.conditions and not self._values[loop.conditions[number > 0]]:
                break
            if number == 0:
                self.do(preheader)
            self._assign(loop.entry, [np.array(number, np.int64), *carried])
            self.do(body)
            carried = self._arrays(loop.following)
            if loop.rows:
                rows.append(self._arrays(loop.rows))
        self._sizes.update(dict.fromkeys(loop.symbols, 0))  # A loop of no rounds has no row to see.
        stacks = [
            self._stack(cut, [row[place] for row in rows], output)
            for place, output in enumerate(loop.outputs[len(carried) :])
        ]
        self._assign(loop, [*carried, *stacks])

    def _stack(self, cut: Cut, rows: Sequence[Array], output: Tensor) -> Array:
        if not rows:
            return allocate(tuple(evaluate(x, self._sizes) for x in output.shape), output.dtype)
        if len(shapes := list(dict.fromkeys(row.shape for row in rows))) > 1:
            raise ShapeError(
                f"{cut.operator}: what each round gives is stacked, so it must keep its shape, "
                f"but {describe(shapes[0])} became {describe(shapes[1])}"
            )
        return np.stack(rows)

    def _arrays(self, tensors: Sequence[Tensor]) -> list[Any]:
        return [self._values[x] for x in tensors]

    def _assign(self, control: Branch | Entry | Repeat, arrays: Sequence[Any]) -> None:
        """Set a control's outputs, and take its symbols from their shapes."""
        self._values.update(zip(control.outputs, arrays, strict=True))
        for tensor, array in zip(control.outputs, arrays, strict=True) if control.symbols else ():
            axes = zip(tensor.shape, array.shape, strict=True)
            self._sizes.update((x, size) for x, size in axes if x in control.symbols)


def _at_sizes(stage: Stage, ranges: Ranges) -> Callable[[Sizes], Any]:
    """Return a cached function that gives a stage's `Call`, by which runners know their jobs."""
    symbols, graph = stage.symbols, stage.graph
    outputs = graph.outputs

    @functools.lru_cache(_CACHED_SHAPES)
    def solve(*values: int) -> Call | list[Array]:
        sizes: Mapping[Symbolic, int] = dict(zip(symbols, values, strict=True))
        if stage.is_formula:
            expect_graph_in_limits(graph, sizes)
            return interpret(graph, {}, sizes)
        shapes = [tuple(evaluate(size, sizes) for size in x.shape) for x in outputs]
        types = (x.dtype for x in outputs)
        return Call(ranges.compiled_sizes(sizes), tuple(zip(shapes, types, strict=True)))

    return lambda sizes: solve(*[sizes[x] for x in symbols])


def _extended(call: Call, *more: tuple[Symbol, int]) -> Call:
    return Call(Solution({**call.sizes, **dict(more)}), ())
