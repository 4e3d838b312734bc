"""Lays out a run at one set of sizes as the table of steps that pool.ll executes."""

import itertools
import math
from array import array
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from graphdsl.backends.cpu.codegen.loops import KernelCode
from graphdsl.backends.cpu.pipelining.schedule import PipelineSchedule
from graphdsl.backends.cpu.runtime.library import Library
from graphdsl.backends.cpu.runtime.memory import addresses_of
from graphdsl.compiler.plan import Kernel, Plan
from graphdsl.ir.evaluation import Sizes, evaluate
from graphdsl.ir.index import Index, Step, Symbol, symbols, variables
from graphdsl.ir.shapes import estimate, extents, volume
from graphdsl.ir.tensor import Array, Tensor

_GRAIN_CYCLES = 6000
"""Less work than this is not worth handing to another thread."""
_WAKING_CYCLES = 100_000
"""A run with less than this to share is over before a sleeping worker could join it."""
_CHUNK_CYCLES = 150_000_000
"""Each thread's work between returns to Python, which only then can notice Ctrl-C."""
_LAUNCH_CYCLES = 200
STEP_FIELDS, ITEMS_FIELD = 5, 2
"""The number of words in a `%Step`, and the place of its items among them."""

Request = tuple[int, int, int, int, bool]
"""The arguments of `Pool.run`."""


class Launcher:
    """A loaded kernel's entry point, and the formulas for how much work it does."""

    def __init__(self, kernel: Kernel, code: KernelCode, library: Library) -> None:
        self.entry, self._library = library.address("kernel"), library
        self.items, self._cycles = code.items, code.cycles
        self._least_cycles = code.least_cycles or code.cycles
        # The loops that an input's size can make longer.
        loops = (x for x in extents(kernel.loops()) if symbols(x) and not variables(x))
        self.work = volume(x for x in loops if not any(isinstance(s, Step) for s in symbols(x)))
        self._likely_work_per_item = estimate(self.work) / estimate(self.items)

    def work_at(self, sizes: Sizes) -> tuple[int, int, int]:
        """Return the `items`, `cycles` and `grain` of this kernel's step at these sizes."""
        items = evaluate(self.items, sizes)
        # The kernel's estimate is for the likely sizes, and these may be far from them.
        growth = evaluate(self.work, sizes) / (items or 1) / self._likely_work_per_item
        cycles = max(math.ceil(self._cycles * growth), self._least_cycles)
        return items, cycles, _GRAIN_CYCLES // cycles + 1


class PipelineLauncher:
    """A loaded row pipeline's entry point, and its schedule."""

    def __init__(self, schedule: PipelineSchedule, library: Library) -> None:
        self.entry, self._library, self.schedule = library.address("kernel"), library, schedule


class _Step(NamedTuple):
    """One launch: the fields of `%Step` in pool.ll, and an estimate of its cost."""

    kernel: int
    arguments: int
    items: int
    cycles: int
    """The estimated cycles for one item."""
    grain: int
    """The fewest items that are worth taking at once."""
    formula: Index = 0
    """The items of the whole launch, in terms of the symbols."""
    first: int = 0


class Job:
    """A run at one set of sizes. Passing each of `chunks` to `Pool.run` in turn executes it."""

    def __init__(
        self,
        plan: Plan,
        launchers: Sequence[Launcher],
        schedules: Sequence[PipelineLauncher],
        sizes: Sizes,
        addresses: dict[Tensor, int],
        scratch: tuple[int, int],
        threads: int,
    ) -> None:
        """Build the tables. `scratch` is the scratch memory's address, and its bytes per thread."""
        self._tables: list[array[int]] = []
        self._step_tables: list[tuple[array[int], Sequence[_Step]]] = []
        launches = self._list_arguments(plan, sizes, addresses)
        numbers = [number for number, _ in launches]
        work = {x: launchers[x].work_at(sizes) for x in set(numbers)}
        self._steps = [
            _Step(launchers[x].entry, start, *work[x], launchers[x].items) for x, start in launches
        ]
        self.pipelines: dict[range, _Step] = {}
        """The step that runs each row pipeline, by the launches that it replaces."""
        places = {number: launch for launch, number in enumerate(numbers)} if schedules else {}
        for launcher in schedules:
            pipeline = launcher.schedule.pipeline.numbers
            members = range(places[pipeline[0]], places[pipeline[-1]] + 1)
            self.pipelines[members] = self._schedule_step(launcher, members, sizes)

        steps = self._steps.copy()
        for members, step in reversed(self.pipelines.items()):
            steps[members.start : members.stop] = [step]
        shared = sum(x.items * x.cycles for x in steps if x.items > x.grain)
        self._pool_arguments = *scratch, threads > 1 and shared >= _WAKING_CYCLES
        is_long = sum(_LAUNCH_CYCLES + x.items * x.cycles for x in steps) > _CHUNK_CYCLES
        chunks = _chunks(steps, threads if self._pool_arguments[-1] else 1) if is_long else [steps]
        self.chunks = [self._request(chunk) for chunk in chunks]

    @property
    def launches(self) -> int:
        return len(self._steps)

    def request_of(self, launches: int | range) -> Request:
        """Return the request that runs only one launch, or only one of `pipelines`."""
        step = self._steps[launches] if isinstance(launches, int) else self.pipelines[launches]
        return self._request([step])

    def set_addresses(self, arrays: Sequence[Array]) -> None:
        """Write the addresses of the plan's `io_buffers` into the kernels' arguments."""
        addresses, arguments = addresses_of(arrays), self._arguments
        for place, slot in self._slots:
            arguments[slot] = addresses[place]

    def _list_arguments(
        self, plan: Plan, sizes: Sizes, addresses: dict[Tensor, int]
    ) -> list[tuple[int, int]]:
        """Build the table of arguments, and return each launch's kernel and address in it."""
        words: list[int] = []
        self._slots: list[tuple[int, int]] = []
        self._symbol_slots: list[tuple[Symbol, int]] = []
        given = {buffer: place for place, buffer in enumerate(plan.io_buffers)}
        starts = []
        for number, now in plan.launches(sizes):
            kernel = plan.kernels[number]
            starts.append((number, len(words)))
            for buffer in kernel.buffers:
                if buffer in given:
                    self._slots.append((given[buffer], len(words)))
                words.append(addresses.get(buffer, 0))
            for symbol in kernel.symbols:
                if symbol is not kernel.step:
                    self._symbol_slots.append((symbol, len(words)))
                words.append(now[symbol])
        self._arguments = array("q", words)
        base = self._arguments.buffer_info()[0]
        return [(number, base + 8 * start) for number, start in starts]

    def _schedule_step(self, launcher: PipelineLauncher, members: range, sizes: Sizes) -> _Step:
        schedule, steps = launcher.schedule, [self._steps[launch] for launch in members]
        words = [sizes[symbol] for symbol in schedule.symbols]
        words += [word for step in steps for word in (step.kernel, step.arguments)]
        items = evaluate(schedule.items, sizes)
        cycles = sum(step.items * step.cycles for step in steps) // (items or 1) + 1
        return _Step(launcher.entry, self._keep(words), items, cycles, schedule.grain)

    def _request(self, steps: Sequence[_Step]) -> Request:
        shared = self._pool_arguments[-1]
        records = (
            (x.kernel, x.arguments, x.items, x.grain if shared else x.items, x.first) for x in steps
        )
        address = self._keep(itertools.chain.from_iterable(records))
        self._step_tables.append((self._tables[-1], steps))
        return address, len(steps), *self._pool_arguments

    def _keep(self, words: Iterable[int]) -> int:
        """Store words in a table that lives as long as the job, and return its address."""
        self._tables.append(table := array("q", words))
        return table.buffer_info()[0]


def _chunks(steps: Sequence[_Step], threads: int) -> Iterator[list[_Step]]:
    """Split a run into chunks of about `_CHUNK_CYCLES`, dividing a step only if it is too long."""
    chunk: list[_Step] = []
    spent = 0
    for step in steps:
        sharers = threads if step.items > step.grain else 1
        length = sharers * max(_CHUNK_CYCLES // step.cycles, 1)
        # This bounds the size of the table, however long the run is.
        length = max(length, step.items // 100_000)
        for first in range(0, step.items, length):
            items = min(length, step.items - first)
            cost = _LAUNCH_CYCLES + items * step.cycles // sharers
            if chunk and spent + cost > _CHUNK_CYCLES:
                yield chunk
                chunk, spent = [], 0
            chunk.append(step._replace(items=items, first=first))
            spent += cost
    yield chunk
