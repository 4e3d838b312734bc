"""The pool of runners that a model or a context keeps for its programs."""

import threading
import weakref
from collections import defaultdict
from collections.abc import Mapping, Sequence
from typing import Any

from graphdsl.backends.interface import Call, Program, Runner
from graphdsl.errors import ArgumentError
from graphdsl.ir.evaluation import Sizes
from graphdsl.ir.forking import freed_by_fork
from graphdsl.runtime.state_store import StateStore

_MOST_IDLE = 8


class Runners:
    """A context's pool serves `only` one profile. `largest` has the sizes to reserve memory for."""

    def __init__(self, only: int | None, largest: Mapping[Program, Sizes]) -> None:
        self.idle = defaultdict[Program, list[Runner]](list)
        self.only, self._largest = only, largest
        self.shapes: Sequence[tuple[int, ...]] = ()
        """The input shapes of the last run."""
        self.state: StateStore | None = None
        self._all: weakref.WeakSet[Runner] = weakref.WeakSet()
        self._lock = freed_by_fork(threading.Lock())

    def create(self, program: Program) -> Runner:
        runner = program.create_runner()
        if program in self._largest:
            runner.reserve(self._largest[program])
        with self._lock:
            self._all.add(runner)
        return runner

    def run(
        self,
        program: Program,
        call: Call,
        weights: Any,
        inputs: Sequence[Any],
        outputs: Sequence[Any],
        stream: Any,
        waits: bool,
    ) -> Sequence[Any]:
        """Run on an idle runner or a new one. With `waits`, return only once the run is over."""
        idle = self.idle[program]
        try:
            runner = idle.pop()
        except IndexError:
            runner = self.create(program)
        try:
            results = runner.run(call, weights, inputs, outputs, stream)
            if waits:
                runner.synchronize()
        except ArgumentError:
            # The runner is still usable, and freeing it would wait for the GPU.
            idle.append(runner)
            raise
        if len(idle) < _MOST_IDLE:
            idle.append(runner)
        return results

    def synchronize(self) -> None:
        """Wait for every runner, including those that other threads are using."""
        with self._lock:
            runners = list(self._all)
        for runner in runners:
            runner.synchronize()

    def clear(self) -> None:
        """Drop the runners. One that is in use goes back to a list that is no longer the pool's."""
        self.idle.clear()
        self.state = None
