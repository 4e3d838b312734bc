"""A run on CUDA, a launch at a time."""

from collections.abc import Sequence
from functools import partial

import numpy as np

from graphdsl.backends.cuda.driver import Memory
from graphdsl.backends.cuda.executable import CudaRunner, Executable
from graphdsl.backends.interface import Call
from graphdsl.compiler.arena import byte_size
from graphdsl.ir.evaluation import Sizes, evaluate
from graphdsl.ir.tensor import Array, Tensor

_HOST_SECONDS = 100e-6
"""More than Python takes to queue a launch and an event."""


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
        outputs = {x: executable.driver.allocate(byte_size(x, sizes)) for x in plan.outputs}
        movable = [*map(runner.upload, inputs), *outputs.values()]
        self._run = partial(runner.launch, call, weights, movable)
        self._run()
        job = runner.job(call)
        self._stream, self._sizes = runner.stream, sizes
        self._addresses = {**job.addresses, **{x: memory.address for x, memory in outputs.items()}}
        real = iter(job.launches)
        self._launches = [
            [next(real)] if evaluate(executable.codes[number].blocks, now) > 0 else []
            for number, now in plan.launches(sizes)
        ]

    def launch(self, number: int) -> None:
        self._stream.launch(self._launches[number])

    def read(self, buffer: Tensor) -> Array:
        array = np.empty(evaluate(buffer.shape[0], self._sizes), buffer.dtype)
        self._stream.download(array, self._addresses[buffer])
        return array

    def time_launches(self) -> list[float]:
        """Python launches more slowly than a GPU runs small kernels, so it gets a head start."""
        actions = [partial(self.launch, number) for number in range(len(self._launches))]
        self._stream.delay(len(actions) * _HOST_SECONDS)
        return self._stream.time(actions)

    def time_run(self) -> float:
        self._stream.delay(_HOST_SECONDS)
        return self._stream.time([self._run])[0]
