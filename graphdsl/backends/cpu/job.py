"""A run at one set of sizes, as the records that pool.ll reads."""

import ctypes
import itertools
import math
from collections import Counter
from collections.abc import Iterator, Mapping, Sequence
from typing import NamedTuple, Protocol

from graphdsl.backends.cpu.loops import KernelCode
from graphdsl.backends.cpu.machine import Library
from graphdsl.backends.cpu.memory import address
from graphdsl.compiler.plan import Kernel, Plan
from graphdsl.ir.evaluation import Sizes, evaluate
from graphdsl.ir.index import variables
from graphdsl.ir.shapes import estimate, extents, symbols_in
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


class _Code(Protocol):
    plan: Plan
    codes: list[KernelCode]
    libraries: list[Library]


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
        executable: _Code,
        sizes: Sizes,
        addresses: dict[Tensor, int],
        scratch: tuple[int, int],
        threads: int,
    ) -> None:
        """`scratch` is an address, and the bytes there for each thread."""
        plan, codes = executable.plan, executable.codes
        words: list[int] = []
        slots: dict[Tensor, list[int]] = {}
        starts = []
        for number, now in plan.launches(sizes):
            kernel = plan.kernels[number]
            starts.append((number, len(words)))
            for buffer in kernel.buffers:
                slots.setdefault(buffer, []).append(len(words))
                words.append(addresses.get(buffer, 0))
            words.extend(now[symbol] for symbol in kernel.symbols)
        self._arguments = (ctypes.c_int64 * len(words))(*words)
        given = enumerate((*plan.inputs, *plan.outputs))
        self._slots = [(place, slot) for place, x in given for slot in slots.get(x, ())]

        launched = Counter(number for number, _ in starts)
        counts = {x: evaluate(codes[x].items, sizes) for x in launched}
        cycles = {x: _item_cycles(plan.kernels[x], codes[x], sizes) for x in launched}
        grains = _grains(launched, counts, cycles) if threads > 1 else {}
        steps = []
        for number, start in starts:
            entry = executable.libraries[number].address("kernel")
            items = counts[number]
            arguments = ctypes.addressof(self._arguments) + 8 * start
            steps.append(_Step(entry, arguments, items, grains.get(number, items)))
        self._tables: list[ctypes.Array[ctypes.c_int64]] = []
        self._setting = *scratch, bool(grains)
        self.request = self._request(steps)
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
        words = [*itertools.chain.from_iterable(steps)]
        self._tables.append(table := (ctypes.c_int64 * len(words))(*words))
        return ctypes.addressof(table), len(steps), *self._setting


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


def _item_cycles(kernel: Kernel, code: KernelCode, sizes: Sizes) -> int:
    """`code.cycles` is for the likely sizes, and these may be far larger."""
    open_ended = [
        x
        for x in extents(kernel.loops())
        if (symbols := symbols_in([x])) and not variables(x) and all(s in sizes for s in symbols)
    ]
    growth = math.prod(evaluate(x, sizes) / max(estimate(x), 1) for x in open_ended)
    more_items = max(evaluate(code.items, sizes), 1) / max(estimate(code.items), 1)
    return math.ceil(code.cycles * max(growth / more_items, 1))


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
            leg.append(step._replace(items=items, first=first))
            spent += cost
    yield leg
