"""Implements `Probe` for the CPU."""

import time
from collections.abc import Sequence

from graphdsl.backends.cpu.executable import Executable
from graphdsl.backends.cpu.runner import CpuRunner
from graphdsl.backends.cpu.runtime.job import Request
from graphdsl.backends.cpu.runtime.memory import allocate
from graphdsl.backends.cpu.runtime.pool import Pool
from graphdsl.backends.interface import Call
from graphdsl.compiler.passes.arena import byte_size
from graphdsl.ir.evaluation import Sizes
from graphdsl.ir.tensor import Array, Tensor


class CpuProbe:
    def __init__(
        self,
        executable: Executable,
        pool: Pool,
        sizes: Sizes,
        weights: Sequence[Array],
        inputs: Sequence[Array],
    ) -> None:
        self._pool, self._sizes, plan = pool, sizes, executable.plan
        self._arrays = {x: allocate(byte_size(x, sizes)) for x in plan.outputs}
        self._arrays.update(zip(plan.inputs, inputs, strict=True))
        self._runner, call = CpuRunner(executable, pool), Call(sizes, ())
        self._runner.run(call, weights, [self._arrays[x] for x in plan.io_buffers], ())
        self._job = self._runner.job(call)
        self._requests = [self._job.request_of(x) for x in range(self._job.launches)]
        self._pipelines = {x[-1]: (x, self._job.request_of(x)) for x in self._job.pipelines}

    def launch(self, number: int) -> None:
        self._pool.run(*self._requests[number])

    def read(self, buffer: Tensor) -> Array:
        if buffer in self._arrays:
            return self._arrays[buffer].reshape(-1).view(buffer.dtype).copy()
        return self._runner.contents(self._sizes, buffer).view(buffer.dtype).copy()

    def time_launches(self) -> list[float]:
        """Time each launch, less the cost of a call from Python, which a run pays only once.

        A pipeline's time is shared among its kernels in proportion to their times alone.
        """
        steps, _, scratch, size, shared = self._job.chunks[0]
        overhead = min(self._time((steps, 0, scratch, size, shared)) for _ in range(3))
        times: list[float] = []
        for launch, request in enumerate(self._requests):
            times.append(max(self._time(request) - overhead, 0))
            if launch in self._pipelines:
                members, pipeline = self._pipelines[launch]
                together, alone = max(self._time(pipeline) - overhead, 0), times[members.start :]
                times[members.start :] = (x * together / (sum(alone) or 1) for x in alone)
        return times

    def time_run(self) -> float:
        return sum(self._time(chunk) for chunk in self._job.chunks)

    def _time(self, request: Request) -> float:
        start = time.perf_counter()
        self._pool.run(*request)
        return time.perf_counter() - start
