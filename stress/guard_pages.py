"""Runs the CPU's kernels with every buffer against a protected page. It needs `mprotect`.

Inputs, weights, outputs, temporaries and each thread's scratch get a mapping each, of exactly
their size. A stray access then ends the process, so use this in one that may die.

Kernels that could form a pipeline at any size run alone, and then again as that pipeline.
"""

import contextlib
import ctypes
import functools
import mmap
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Literal, TypeAlias
from unittest import mock

import numpy as np

from graphdsl.backends.cpu import backend
from graphdsl.backends.cpu.pipelining import analysis, schedule
from graphdsl.backends.cpu.runner import CpuRunner, Part
from graphdsl.backends.cpu.runtime import job
from graphdsl.backends.cpu.runtime.memory import address
from graphdsl.backends.interface import Call
from graphdsl.compiler.passes.arena import byte_size
from graphdsl.ir.evaluation import evaluate
from graphdsl.ir.tensor import Array

Side: TypeAlias = Literal["end", "start"]
SIDES: tuple[Side, ...] = ("end", "start")

_GUARD = 1 << 22
"""Wider than a page, so that a step of a whole row or plane does not jump over it."""
_POISON = 0xFF
"""A NaN as a float, and unmapped as a pointer."""
_NO_ACCESS = 0


class Fenced:
    """Poisoned buffers of one size, `stride` apart, each with one side against a guard."""

    def __init__(self, size: int, side: Side, count: int = 1) -> None:
        self._room = -(-size // mmap.PAGESIZE) * mmap.PAGESIZE
        self.stride = self._room + _GUARD
        whole = np.frombuffer(mmap.mmap(-1, _GUARD + count * self.stride), np.uint8)
        _protect(address(whole), whole.size, _NO_ACCESS)
        self._pages = [whole[_GUARD + i * self.stride :][: self._room] for i in range(count)]
        for pages in self._pages:
            _protect(address(pages), self._room, mmap.PROT_READ | mmap.PROT_WRITE)
            pages.fill(_POISON)
        start = self._room - size if side == "end" else 0
        self.address = address(whole) + _GUARD + start
        self.bytes = self._pages[0][start : start + size]

    def hold(self, array: Array, *, writable: bool = False) -> "Fenced":
        """Take a copy, which by default cannot be written to."""
        self.bytes[:] = _bytes_of(array)
        if not writable:
            _protect(address(self._pages[0]), self._room, mmap.PROT_READ)
        return self


@contextlib.contextmanager
def guard_pages(side: Side) -> Iterator[None]:
    """Guard the CPU models that are built and first run within, binding their weights included."""

    class GuardedRunner(CpuRunner):
        def run(
            self,
            call: Call,
            weights: Sequence[Array],
            inputs: Sequence[Array],
            outputs: Sequence[Array],
            stream: None = None,
        ) -> Sequence[Array]:
            plan, codes, threads = self._executable.plan, self._executable.codes, self._pool.threads
            given = zip((*plan.weights, *plan.inputs), (*weights, *inputs), strict=True)
            buffers = {x: Fenced(array.nbytes, side).hold(array) for x, array in given}
            for written in (*plan.temporaries, *plan.outputs):
                buffers[written] = Fenced(byte_size(written, call.sizes), side)
            addresses = {x: fenced.address for x, fenced in buffers.items()}
            launchers, schedules = self._executable.launchers, self._executable.schedules
            steps = job.Job(plan, launchers, schedules, call.sizes, addresses, (0, 0), threads)
            endings = {
                x[-1]: (x, y.schedule) for x, y in zip(steps.pipelines, schedules, strict=True)
            }

            for place, (number, _) in enumerate(plan.launches(call.sizes)):
                self._launch(steps, place, evaluate(codes[number].scratch, call.sizes))
                if place in endings:
                    members, runner = endings[place]
                    passed = [buffers[link.buffer].bytes for link in runner.pipeline.links]
                    if all(x.size for x in passed):
                        for buffer in passed:
                            buffer.fill(_POISON)
                        self._launch(steps, members, evaluate(runner.scratch, call.sizes))
            for written, array in zip(plan.outputs, outputs, strict=True):
                _bytes_of(array)[:] = buffers[written].bytes
            return outputs

        def run_in_parts(self, parts: Iterable[Part]) -> None:
            executable, threads = self._executable, self._pool.threads
            plan = executable.plan
            own = {x: Fenced(byte_size(x, {}), side) for x in plan.temporaries}
            for numbers, given in parts:
                arrays = {x: _bytes_at(start, byte_size(x, {})) for x, start in given.items()}
                buffers = own | {x: Fenced(y.size, side) for x, y in arrays.items()}
                for buffer, array in arrays.items():
                    buffers[buffer].hold(array, writable=buffer in plan.outputs)
                addresses = {x: y.address for x, y in buffers.items()} | self._flags.addresses
                part = replace(plan, kernels=tuple(plan.kernels[x] for x in numbers), outputs=())
                launchers = [executable.launchers[x] for x in numbers]
                steps = job.Job(part, launchers, (), {}, addresses, (0, 0), threads)
                for place, (number, _) in enumerate(part.launches({})):
                    self._launch(
                        steps, place, evaluate(executable.codes[numbers[number]].scratch, {})
                    )
                for written in arrays.keys() & plan.outputs:
                    arrays[written][:] = buffers[written].bytes

        def _launch(self, steps: job.Job, which: int | range, scratch_bytes: int) -> None:
            scratch = Fenced(scratch_bytes, side, self._pool.threads)
            step, count, _, _, shared = steps.request_of(which)
            self._pool.run(step, count, scratch.address, scratch.stride, shared)

    # Threads share even the smallest kernel, so that their runs of items start anywhere.
    with (
        mock.patch.object(backend, "CpuRunner", GuardedRunner),
        mock.patch.multiple(job, _GRAIN_CYCLES=0, _WAKING_CYCLES=0),
        mock.patch.multiple(analysis, _CACHED_BYTES=0, _FEWEST_WINDOWS=0, _HIDING_FLOPS=2**62),
        mock.patch.object(schedule, "_SLACK_BYTES", 0),
    ):
        yield


def _bytes_of(array: Array) -> Array:
    return array.reshape(-1).view(np.uint8)


def _bytes_at(start: int, size: int) -> Array:
    return np.frombuffer(memoryview((ctypes.c_uint8 * size).from_address(start)), np.uint8)


def _protect(start: int, size: int, access: int) -> None:
    # Linux accepts an empty range, but qemu does not.
    if size and _libc().mprotect(ctypes.c_void_p(start), ctypes.c_size_t(size), access):
        raise OSError(ctypes.get_errno(), "mprotect failed")


@functools.cache
def _libc() -> ctypes.CDLL:
    return ctypes.CDLL(None, use_errno=True)
