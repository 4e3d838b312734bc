"""A plan as machine code, and the memory that it runs in."""

import ctypes
import itertools
import weakref
from collections import Counter
from collections.abc import Sequence

from graphdsl.backends.cache import digest_of_sources
from graphdsl.backends.cpu.direct import Direct
from graphdsl.backends.cpu.loops import KernelCode
from graphdsl.backends.cpu.machine import Machine, load
from graphdsl.backends.cpu.memory import CACHE_LINES, address, allocate
from graphdsl.backends.cpu.pool import Pool
from graphdsl.backends.cpu.streaming import map_code, reduce_code, update_code
from graphdsl.backends.cpu.winograd import Winograd
from graphdsl.backends.interface import Call
from graphdsl.compiler.arena import Arena, byte_size, place_buffers
from graphdsl.compiler.fingerprint import fingerprint
from graphdsl.compiler.plan import ContractKernel, Kernel, Plan, ReduceKernel, UpdateKernel
from graphdsl.ir.evaluation import Sizes, evaluate
from graphdsl.ir.tensor import Array, Tensor

_GRAIN_CYCLES = 6000
"""Less work than this is not worth handing to another thread."""
_WAKING_CYCLES = 100_000
"""A run with less than this to share is over before a sleeping worker could join it."""
_GENERATORS = digest_of_sources("graphdsl.ir", "graphdsl.compiler", "graphdsl.backends.cpu")


def generate(kernel: Kernel, machine: Machine) -> KernelCode:
    if isinstance(kernel, ContractKernel):
        return (Winograd if kernel.tile.winograd else Direct).code_for(kernel, machine)
    if isinstance(kernel, ReduceKernel):
        return reduce_code(kernel, machine)
    if isinstance(kernel, UpdateKernel):
        return update_code(kernel, machine)
    return map_code(kernel, machine)


class Executable:
    def __init__(self, plan: Plan, machine: Machine) -> None:
        self.plan = plan
        self.codes = [generate(kernel, machine) for kernel in plan.kernels]
        self.libraries = [
            load(_GENERATORS + fingerprint(kernel), code.write, machine, "kernel")
            for kernel, code in zip(plan.kernels, self.codes, strict=True)
        ]


class CpuRunner:
    """Owns an arena, which grows to the largest sizes that it has seen."""

    def __init__(self, executable: Executable, pool: Pool) -> None:
        self._executable, self._pool = executable, pool
        self._memory = allocate(0)
        self._weights: Sequence[Array] = ()
        self._weight_addresses: dict[Tensor, int] = {}
        self._jobs: weakref.WeakKeyDictionary[Call, Job] = weakref.WeakKeyDictionary()

    def reserve(self, largest: Sizes) -> None:
        self._lay_out(largest)

    def run(
        self,
        call: Call,
        weights: Sequence[Array],
        inputs: Sequence[Array],
        outputs: Sequence[Array],
        stream: None = None,
    ) -> Sequence[Array]:
        if weights is not self._weights:
            self._jobs.clear()
            buffers = self._executable.plan.weights
            self._weight_addresses = dict(zip(buffers, map(address, weights), strict=True))
            self._weights = weights
        job = self._jobs.get(call) or self._prepare(call)
        job.point((*inputs, *outputs))
        self._pool.run(*job.request)
        return outputs

    def job(self, call: Call) -> "Job":
        """Of sizes that have just been run."""
        return self._jobs[call]

    def contents(self, sizes: Sizes, buffer: Tensor) -> Array:
        """The bytes of a temporary."""
        start = place_buffers(self._executable.plan, sizes).offsets[buffer]
        return self._memory[start : start + byte_size(buffer, sizes)]

    def _lay_out(self, sizes: Sizes) -> tuple[Arena, int]:
        """The arena and each thread's scratch bytes, for which there is then room."""
        arena = place_buffers(self._executable.plan, sizes)
        scratch = max((evaluate(x.scratch, sizes) for x in self._executable.codes), default=0)
        scratch = -(-scratch // CACHE_LINES) * CACHE_LINES
        if (needed := arena.size + scratch * self._pool.threads) > self._memory.size:
            self._jobs.clear()
            self._memory = allocate(needed)
        return arena, scratch

    def _prepare(self, call: Call) -> "Job":
        arena, scratch = self._lay_out(call.sizes)
        base = address(self._memory)
        addresses = {buffer: base + offset for buffer, offset in arena.offsets.items()}
        addresses |= self._weight_addresses
        job = Job(self._executable, call, addresses, base + arena.size, scratch, self._pool.threads)
        self._jobs[call] = job
        return job


class Job:
    """The steps and the arguments of a run at one set of sizes, as pool.ll reads them."""

    def __init__(
        self,
        executable: Executable,
        call: Call,
        addresses: dict[Tensor, int],
        scratch: int,
        scratch_bytes: int,
        threads: int,
    ) -> None:
        plan = executable.plan
        words: list[int] = []
        slots: dict[Tensor, list[int]] = {}
        starts = []
        for number, sizes in plan.launches(call.sizes):
            kernel = plan.kernels[number]
            starts.append((number, len(words)))
            for buffer in kernel.buffers:
                slots.setdefault(buffer, []).append(len(words))
                words.append(addresses.get(buffer, 0))
            words.extend(sizes[symbol] for symbol in kernel.symbols)
        self._arguments = (ctypes.c_int64 * len(words))(*words)
        given = enumerate((*plan.inputs, *plan.outputs))
        self._slots = [(place, slot) for place, x in given for slot in slots.get(x, ())]

        launched = Counter(number for number, _ in starts)
        grains = _grains(executable.codes, launched, call.sizes, threads)
        steps = []
        for number, start in starts:
            code, library = executable.codes[number], executable.libraries[number]
            items = evaluate(code.items, call.sizes)
            arguments = ctypes.addressof(self._arguments) + 8 * start
            steps.append((library.address("kernel"), arguments, items, grains.get(number, items)))
        self._steps = (ctypes.c_int64 * (4 * len(steps)))(*itertools.chain(*steps))
        shared = bool(grains)
        self.request = ctypes.addressof(self._steps), len(steps), scratch, scratch_bytes, shared

    def request_of(self, launch: int) -> tuple[int, int, int, int, bool]:
        """Like `request`, for one step alone."""
        steps, _, scratch, scratch_bytes, shared = self.request
        return steps + 32 * launch, 1, scratch, scratch_bytes, shared

    def point(self, arrays: Sequence[Array]) -> None:
        """At the inputs and then the outputs."""
        addresses, arguments = [*map(address, arrays)], self._arguments
        for place, slot in self._slots:
            arguments[slot] = addresses[place]


def _grains(
    codes: Sequence[KernelCode], launched: Counter[int], sizes: Sizes, threads: int
) -> dict[int, int]:
    """For each kernel that threads are to share, the fewest items that are worth taking at once."""
    grains, cycles = {}, 0
    for number, launches in launched.items():
        code = codes[number]
        items, grain = evaluate(code.items, sizes), _GRAIN_CYCLES // code.cycles + 1
        if items > grain:
            grains[number] = grain
            cycles += launches * items * code.cycles
    return grains if threads > 1 and cycles >= _WAKING_CYCLES else {}
