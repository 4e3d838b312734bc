"""A job whose sizes change from run to run, as those of a model with a growing state do."""

from collections.abc import Iterable, Sequence
from typing import Any

import numpy as np

from graphdsl.backends.ceilings import Limits
from graphdsl.backends.cpu.runtime.job import ITEMS_FIELD, STEP_FIELDS, Job
from graphdsl.backends.interface import Call
from graphdsl.compiler.plan import Plan
from graphdsl.ir.tensor import Array


class StatefulJob(Job):
    """It is built for its `limits`, and `adapt` writes a run's own sizes into its tables.

    The layers of a network share a few formulas. Each is evaluated once and then scattered, so the
    work in Python does not depend on the number of kernels.
    """

    def __init__(self, call: Call, limits: Limits, plan: Plan, *arguments: Any) -> None:
        super().__init__(plan, *arguments)
        self._limits, given = limits, len(plan.call_buffers)
        slots, self._slots = self._slots, [x for x in self._slots if x[0] < given]
        self._addresses = _Scatter(
            self._arguments, [(place - given, slot) for place, slot in slots if place >= given]
        )
        symbols = _numbered(symbol for symbol, _ in self._symbol_slots)
        self._symbols = list(symbols)
        self._sizes = [_Scatter(self._arguments, [(symbols[x], y) for x, y in self._symbol_slots])]
        # A step of a chunk has at most its present items, from its `first` on.
        places = _numbered(limits.formulas.sizes)
        counts: dict[tuple[int, int, int], int] = {}
        for table, steps in self._step_tables:
            moves = []
            for row, step in enumerate(steps):
                if step.formula in places:
                    count = places[step.formula], step.first, step.items
                    source = counts.setdefault(count, len(symbols) + len(counts))
                    moves.append((source, row * STEP_FIELDS + ITEMS_FIELD))
            self._sizes += [_Scatter(table, moves)] * bool(moves)
        self._counts = list(counts)
        self.adapt(call)

    def adapt(self, call: Call) -> bool:
        """Write the call's sizes and states into the tables, or return False if it is too large."""
        assert call.state
        if (values := self._limits.values_within(sizes := call.sizes)) is None:
            return False
        words = [sizes[symbol] for symbol in self._symbols]
        words += [max(min(values[x] - first, most), 0) for x, first, most in self._counts]
        array = np.array(words, np.int64)
        for scatter in self._sizes:
            scatter(array)
        self._addresses(call.state.addresses)
        return True


class _Scatter:
    """Copies words into a table. Each move is a place among the words, and a slot of the table."""

    def __init__(self, table: Any, moves: Sequence[tuple[int, int]]) -> None:
        self._table = np.frombuffer(table, np.int64)
        self._places, self._slots = np.array(moves, np.intp).reshape(-1, 2).T.copy()

    def __call__(self, words: Array) -> None:
        self._table[self._slots] = words[self._places]


def _numbered(items: Iterable[Any]) -> dict[Any, int]:
    return {item: number for number, item in enumerate(dict.fromkeys(items))}
