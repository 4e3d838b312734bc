"""Runs an executable on the CPU, in an arena of its own."""

import weakref
from collections.abc import Iterable, Sequence
from dataclasses import replace

import numpy as np

from graphdsl.backends.ceilings import Limits
from graphdsl.backends.cpu.executable import Executable
from graphdsl.backends.cpu.runtime.job import Job
from graphdsl.backends.cpu.runtime.memory import CACHE_LINES, address, allocate
from graphdsl.backends.cpu.runtime.pool import Pool
from graphdsl.backends.cpu.runtime.stateful_job import StatefulJob
from graphdsl.backends.index_flags import IndexFlags, count_flags
from graphdsl.backends.interface import Call
from graphdsl.backends.shrinking import LEAST_BYTES, ShrinkPolicy
from graphdsl.compiler.passes.arena import Arena, byte_size, place_buffers
from graphdsl.ir.evaluation import Sizes, evaluate
from graphdsl.ir.tensor import Array, Tensor

Part = tuple[list[int], dict[Tensor, int]]
"""The numbers of some kernels, and the addresses of the weights and outputs that they use."""


class CpuRunner:
    """Owns an arena, which grows to fit a run and shrinks when runs become much smaller."""

    def __init__(self, executable: Executable, pool: Pool) -> None:
        self._executable, self._pool = executable, pool
        self._memory = allocate(0)
        self._arena: Arena | None = None
        self._shrinking = ShrinkPolicy()
        self._weights: Sequence[Array] = ()
        self._weight_addresses: dict[Tensor, int] = {}
        memory = np.empty(count_flags(executable.plan), np.uint8)
        self._flags = IndexFlags(executable.plan, memory.data, address(memory))
        self._jobs: weakref.WeakKeyDictionary[Call, Job] = weakref.WeakKeyDictionary()

    def reserve(self, largest: Sizes) -> None:
        self._shrinking.is_reserved = True
        self._lay_out(largest)

    def run(
        self,
        call: Call,
        weights: Sequence[Array],
        inputs: Sequence[Array],
        outputs: Sequence[Array],
        stream: None = None,
    ) -> Sequence[Array]:
        key = call.ceiling
        if call.sizes and self._shrinking.should_shrink(key.volume) and self._is_large():
            self._jobs.clear()
            self._arena, self._memory = None, allocate(0)
        if weights is not self._weights:
            self._jobs.clear()
            buffers = self._executable.plan.weights
            self._weight_addresses = dict(zip(buffers, map(address, weights), strict=True))
            self._weights = weights
        job = self._jobs.get(key)
        if job is None or (isinstance(job, StatefulJob) and not job.adapt(call)):
            job = self._prepare(call)
        job.set_addresses((*inputs, *outputs))
        for chunk in job.chunks:
            self._pool.run(*chunk)
        if self._flags.addresses and self._flags.are_set():
            raise self._flags.take_error()
        return outputs

    def run_in_parts(self, parts: Iterable[Part]) -> None:
        """Run some of a binding plan's kernels. A part is asked for when the last one has run."""
        plan, launchers = self._executable.plan, self._executable.launchers
        arena, scratch = self._lay_out({})
        own, room = self._addresses(arena), (address(self._memory) + arena.size, scratch)
        for numbers, given in parts:
            kernels = tuple(plan.kernels[number] for number in numbers)
            part = replace(plan, kernels=kernels, outputs=())
            chosen, threads = [launchers[number] for number in numbers], self._pool.threads
            job = Job(part, chosen, (), {}, own | given, room, threads)
            for chunk in job.chunks:
                self._pool.run(*chunk)
        if self._flags.addresses and self._flags.are_set():
            raise self._flags.take_error()

    def synchronize(self) -> None:
        """Do nothing, as a CPU run is over when it returns."""

    def job(self, call: Call) -> Job:
        """Return the job of a call that has just been run."""
        return self._jobs[call]

    def contents(self, sizes: Sizes, buffer: Tensor) -> Array:
        """Return the bytes of a temporary, as a view of the arena."""
        start = self._lay_out(sizes)[0].offsets[buffer]
        return self._memory[start : start + byte_size(buffer, sizes)]

    def _is_large(self) -> bool:
        return self._memory.size >= LEAST_BYTES

    def _lay_out(self, sizes: Sizes) -> tuple[Arena, int]:
        """Make room for a run, and return its arena's layout and each thread's scratch bytes."""
        if not (arena := self._arena) or not arena.holds(sizes):
            arena = place_buffers(self._executable.plan, sizes)
        schedules = self._executable.schedules_for(sizes, self._pool.threads)
        scratches = (*self._executable.scratches, *(x.schedule.scratch for x in schedules))
        scratch = max((evaluate(x, sizes) for x in scratches), default=0)
        scratch = -(-scratch // CACHE_LINES) * CACHE_LINES
        if (needed := arena.size + scratch * self._pool.threads) > self._memory.size:
            self._jobs.clear()
            self._memory = allocate(0)  # Free the old arena first.
            self._memory = allocate(needed)
        self._arena = arena
        return arena, scratch

    def _addresses(self, arena: Arena) -> dict[Tensor, int]:
        """Return the address of each buffer that the runner owns."""
        base = address(self._memory)
        return {x: base + offset for x, offset in arena.offsets.items()} | self._flags.addresses

    def _prepare(self, call: Call) -> Job:
        executable = self._executable
        limits = Limits(executable.formulas, call) if call.state else None
        sizes = limits.sizes if limits else executable.formulas.solve(call.sizes)
        arena, scratch = self._lay_out(sizes)
        addresses = self._addresses(arena) | self._weight_addresses
        room, threads = (address(self._memory) + arena.size, scratch), self._pool.threads
        schedules = executable.schedules_for(sizes, threads)
        plan = executable.plan
        arguments = plan, executable.launchers, schedules, sizes, addresses, room, threads
        job = StatefulJob(call, limits, *arguments) if limits else Job(*arguments)
        self._jobs[call.ceiling] = job
        return job
