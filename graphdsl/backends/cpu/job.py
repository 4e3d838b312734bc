"""A run at one set of sizes, as the records that pool.ll reads."""

import itertools
import math
from array import array
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple

from graphdsl.backends.cpu.loops import KernelCode
from graphdsl.backends.cpu.machine import Library
from graphdsl.backends.cpu.memory import address
from graphdsl.compiler.plan import Kernel, Plan
from graphdsl.ir.evaluation import Sizes, evaluate
from graphdsl.ir.index import Step, symbols, variables
from graphdsl.ir.shapes import estimate, extents, volume
from graphdsl.ir.tensor import Array, Tensor

_GRAIN_CYCLES = 6000
"""Less work than this is not worth handing to another thread."""
_WAKING_CYCLES = 100_000
"""A run with less than this to share is over before a sleeping worker could join it."""
_LEG_CYCLES = 150_000_000
"""Each thread's work between returns to Python, which only then can notice Ctrl-C."""
_LAUNCH_CYCLES = 200

Request = tuple[int, int, int, int, bool]
"""The arguments of `Pool.run`."""


class Launcher:
    """What a job needs of a kernel, whatever the sizes."""

    def __init__(self, kernel: Kernel, code: KernelCode, library: Library) -> None:
        self.entry, self.items, self._cycles = library.address("kernel"), code.items, code.cycles
        # The loops that an input's size can make longer.
        loops = (x for x in extents(kernel.loops()) if symbols(x) and not variables(x))
        self.work = volume(x for x in loops if not any(isinstance(s, Step) for s in symbols(x)))
        self._likely_share = estimate(self.work) / estimate(self.items)

    def cycles(self, items: int, sizes: Sizes) -> int:
        """Of one item. The code's figure is for the likely sizes, and these may be far larger."""
        growth = evaluate(self.work, sizes) / (items or 1) / self._likely_share
        return math.ceil(self._cycles * growth) if growth > 1 else self._cycles


class _Step(NamedTuple):
    """`%Step` in pool.ll."""

    kernel: int
    arguments: int
    items: int
    grain: int
    first: int = 0


class Job:
    """`request` has a step for each launch. `legs` is the same work, cut into short calls."""

    def __init__(
        self,
        plan: Plan,
        launchers: Sequence[Launcher],
        sizes: Sizes,
        addresses: dict[Tensor, int],
        scratch: tuple[int, int],
        threads: int,
    ) -> None:
        """`scratch` is an address, and the bytes there for each thread."""
        words: list[int] = []
        self._slots: list[tuple[int, int]] = []
        given = {buffer: place for place, buffer in enumerate(plan.inputs + plan.outputs)}
        starts = []
        for number, now in plan.launches(sizes):
            kernel = plan.kernels[number]
            starts.append((number, len(words)))
            for buffer in kernel.buffers:
                if buffer in given:
                    self._slots.append((given[buffer], len(words)))
                words.append(addresses.get(buffer, 0))
            words += [now[symbol] for symbol in kernel.symbols]
        self._arguments = array("q", words)

        launched = Counter(number for number, _ in starts)
        counts = {x: evaluate(launchers[x].items, sizes) for x in launched}
        cycles = {x: launchers[x].cycles(counts[x], sizes) for x in launched}
        grains = _grains(launched, counts, cycles) if threads > 1 else {}
        base = self._arguments.buffer_info()[0]
        steps = [
            _Step(launchers[x].entry, base + 8 * start, counts[x], grains.get(x, counts[x]))
            for x, start in starts
        ]
        self._tables: list[array[int]] = []
        self._setting = *scratch, bool(grains)
        self.request = self._request(steps)
        self.legs = [self.request]
        if (
            sum(n * (_LAUNCH_CYCLES + counts[x] * cycles[x]) for x, n in launched.items())
            > _LEG_CYCLES
        ):
            legs = _legs(steps, [cycles[number] for number, _ in starts], threads)
            self.legs = [self._request(leg) for leg in legs]

    def request_of(self, launch: int) -> Request:
        """Like `request`, for one step alone."""
        return self.request[0] + 8 * len(_Step._fields) * launch, 1, *self._setting

    def point(self, arrays: Sequence[Array]) -> None:
        """At the inputs and then the outputs."""
        addresses, arguments = [*map(address, arrays)], self._arguments
        for place, slot in self._slots:
            arguments[slot] = addresses[place]

    def _request(self, steps: Sequence[_Step]) -> Request:
        self._tables.append(table := array("q", itertools.chain.from_iterable(steps)))
        return table.buffer_info()[0], len(steps), *self._setting


def _grains(
    launched: Mapping[int, int], items: Mapping[int, int], cycles: Mapping[int, int]
) -> dict[int, int]:
    """For each kernel that threads are to share, the fewest items that are worth taking at once."""
    grains, shared = {}, 0
    for number, launches in launched.items():
        if items[number] > (grain := _GRAIN_CYCLES // cycles[number] + 1):
            grains[number] = grain
            shared += launches * items[number] * cycles[number]
    return grains if shared >= _WAKING_CYCLES else {}


def _legs(steps: Sequence[_Step], cycles: Sequence[int], threads: int) -> Iterator[list[_Step]]:
    """Cut between steps where that will do, and else between the items of one."""
    leg: list[_Step] = []
    spent = 0
    for step, each in zip(steps, cycles, strict=True):
        sharers = threads if step.items > step.grain else 1
        length = sharers * max(_LEG_CYCLES // each, 1)
        # The table stays small however long the run is.
        length = max(length, step.items // 100_000)
        for first in range(0, step.items, length):
            items = min(length, step.items - first)
            cost = _LAUNCH_CYCLES + items * each // sharers
            if leg and spent + cost > _LEG_CYCLES:
                yield leg
                leg, spent = [], 0
            leg.append(_Step(step.kernel, step.arguments, items, step.grain, first))
            spent += cost
    yield leg
