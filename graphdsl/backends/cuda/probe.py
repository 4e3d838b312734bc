"""Implements `Probe` for CUDA."""

from collections.abc import Callable, Sequence
from functools import partial

import numpy as np

from graphdsl.backends.cuda.executable import Executable
from graphdsl.backends.cuda.runner import CudaRunner
from graphdsl.backends.cuda.runtime.driver import Memory
from graphdsl.backends.interface import Call
from graphdsl.compiler.passes.arena import byte_size
from graphdsl.ir.evaluation import Sizes, evaluate
from graphdsl.ir.tensor import Array, Tensor

_HOST_SECONDS = 100e-6
"""An upper bound on the time that Python takes to queue a launch and an event."""


class CudaProbe:
    def __init__(
        self,
        executable: Executable,
        isolated: bool,
        sizes: Sizes,
        weights: Sequence[Memory],
        inputs: Sequence[Array],
    ) -> None:
        plan, runner, call = executable.plan, CudaRunner(executable, isolated), Call(sizes, ())
        self._memory = memory = {
            x: executable.driver.allocate(byte_size(x, sizes)) for x in plan.outputs
        }
        self._current = executable.driver.current
        with self._current():
            memory.update(zip(plan.inputs, map(runner.upload, inputs), strict=True))
            addresses = [memory[x].address for x in plan.io_buffers]
            self._run = partial(runner.launch, call, weights, addresses)
            self._run()
            runner.synchronize()
        job = runner.job(call)
        self._stream, self._sizes = runner.stream, sizes
        self._addresses = {**job.addresses, **{x: y.address for x, y in memory.items()}}
        real = iter(job.launches)
        self._launches = [
            [next(real)] if evaluate(executable.codes[number].blocks, now) > 0 else []
            for number, now in plan.launches(sizes)
        ]

    def launch(self, number: int) -> None:
        with self._current():
            self._stream.launch(self._launches[number])

    def read(self, buffer: Tensor) -> Array:
        array = np.empty(evaluate(buffer.shape[0], self._sizes), buffer.dtype)
        with self._current():
            self._stream.download(array, self._addresses[buffer])
        return array

    def time_launches(self) -> list[float]:
        return self._time([partial(self._stream.launch, x) for x in self._launches])

    def time_run(self) -> float:
        return self._time([self._run])[0]

    def _time(self, actions: Sequence[Callable[[], None]]) -> list[float]:
        """Time each action. The stream is stalled first, so that it never waits for Python."""
        with self._current():
            self._stream.delay(len(actions) * _HOST_SECONDS)
            return self._stream.time(actions)
