"""A plan as CUDA kernels, and the memory and stream that it runs on."""

import math
import weakref
from collections.abc import Callable, Mapping, Sequence, Set
from dataclasses import dataclass
from typing import Any

import numpy as np

from graphdsl.backends.cuda.contraction import contract_code
from graphdsl.backends.cuda.driver import Card, Driver, Launch, Memory, Region
from graphdsl.backends.cuda.hooks import KernelCode
from graphdsl.backends.cuda.streaming import map_code, reduce_code, update_code
from graphdsl.backends.interface import Call
from graphdsl.compiler.arena import byte_size, place_buffers
from graphdsl.compiler.plan import ContractKernel, Kernel, Plan, ReduceKernel, UpdateKernel
from graphdsl.errors import ArgumentError
from graphdsl.ir.evaluation import Sizes, evaluate
from graphdsl.ir.tensor import Array, DType, Tensor

Place = Array | Region | None
"""An array on the host or on a GPU, or an output that is yet to be allocated."""


def generate(kernel: Kernel, movable: Set[Tensor], card: Card) -> KernelCode:
    if isinstance(kernel, ContractKernel):
        return contract_code(kernel, movable)
    if isinstance(kernel, ReduceKernel):
        return reduce_code(kernel, movable, card)
    if isinstance(kernel, UpdateKernel):
        return update_code(kernel, movable)
    return map_code(kernel, movable)


class Executable:
    def __init__(self, plan: Plan, driver: Driver) -> None:
        self.plan, self.driver = plan, driver
        self.movable = (*plan.inputs, *plan.outputs)
        self.codes = [generate(kernel, set(self.movable), driver.card) for kernel in plan.kernels]
        self.functions = driver.compile([code.text for code in self.codes])


@dataclass
class Job:
    """The launches of a run at one set of sizes, with everything that they point into."""

    weights: Sequence[Memory]
    temporaries: Sequence[Memory]
    addresses: Mapping[Tensor, int]
    launches: Sequence[Launch]
    """Without those of no blocks, which CUDA would refuse."""
    replay: Callable[[], None] | None = None


class CudaRunner:
    """Launches new sizes kernel by kernel, and replays them as one CUDA graph from then on.

    With `isolated`, each buffer has an allocation of exactly its size, so that the simulator's
    guard pages see an overrun that an arena would hide.
    """

    def __init__(self, executable: Executable, isolated: bool) -> None:
        self._executable, self._isolated = executable, isolated
        self._driver = executable.driver
        self.stream = self._driver.create_stream()
        self._table = self._driver.allocate(8 * len(executable.movable))
        self._addresses: list[int] = []
        self._weights: Sequence[Memory] = ()
        self._blocks: dict[Tensor | None, tuple[Memory, int]] = {}
        self._jobs: weakref.WeakKeyDictionary[Call, Job] = weakref.WeakKeyDictionary()

    def reserve(self, largest: Sizes) -> None:
        if not self._isolated:
            self._block(None, place_buffers(self._executable.plan, largest).size)
            for buffer in self._executable.movable:
                self._block(buffer, byte_size(buffer, largest))

    def run(
        self,
        call: Call,
        weights: Sequence[Memory],
        inputs: Sequence[Any],
        outputs: Sequence[Any],
        stream: Any = None,
    ) -> Sequence[Any]:
        if stream is None:
            delivered = self._enqueue(call, weights, inputs, outputs)
        else:
            with self.stream.inside(stream):
                delivered = self._enqueue(call, weights, inputs, outputs)
        # Memory that the caller did not supply is unknown to the caller's stream and allocator.
        if stream is None or any(array is None for array in outputs):
            self.stream.synchronize()
        return delivered

    def launch(self, call: Call, weights: Sequence[Memory], movable: Sequence[Memory]) -> None:
        """Queue a run, given the memory of the plan's inputs and then of its outputs."""
        if (addresses := [memory.address for memory in movable]) != self._addresses:
            self.stream.upload(self._table.address, np.array(addresses, np.int64))
            self._addresses = addresses
        if weights is not self._weights:
            self._jobs.clear()
            self._weights = weights
        job = self._jobs.get(call)
        if job is None:
            job = self._jobs[call] = self._prepare(call, weights)
            self.stream.launch(job.launches)
        elif job.launches:
            job.replay = job.replay or self.stream.capture(job.launches)
            job.replay()
        self.stream.keep(job, self._table, *movable)

    def job(self, call: Call) -> Job:
        """Of sizes that have just been launched."""
        return self._jobs[call]

    def upload(self, array: Any) -> Memory:
        memory = self._driver.allocate(array.nbytes)
        self.stream.upload(memory.address, array)
        return memory

    def _enqueue(
        self, call: Call, weights: Sequence[Memory], inputs: Sequence[Any], outputs: Sequence[Any]
    ) -> Sequence[Any]:
        plan, stream = self._executable.plan, self.stream
        sources, targets = self._locate(inputs), self._locate(outputs)
        _refuse_overlap(sources, targets)
        movable = [*map(self._bring, plan.inputs, sources)]
        results = [*map(self._room_for, plan.outputs, targets, call.outputs)]
        self.launch(call, weights, movable + results)
        delivered = list(outputs)
        for place, (target, memory) in enumerate(zip(targets, results, strict=True)):
            if target is None:
                delivered[place] = self._driver.as_array(memory, *call.outputs[place])
            elif not isinstance(target, Region):
                stream.download(target, memory.address)
            elif target is not memory:
                stream.copy_into(target.array, memory.address)
        return delivered

    def _locate(self, arrays: Sequence[Any]) -> list[Place]:
        locate = self.stream.locate
        return [x if x is None or isinstance(x, np.ndarray) else locate(x) for x in arrays]

    def _bring(self, buffer: Tensor, source: Place) -> Memory:
        if isinstance(source, Region):
            return source if source.is_direct else self.stream.borrow(source.array)
        assert source is not None
        memory = self._block(buffer, source.nbytes)
        self.stream.upload(memory.address, source)
        return memory

    def _room_for(
        self, buffer: Tensor, target: Place, output: tuple[tuple[int, ...], DType]
    ) -> Memory:
        if isinstance(target, Region) and target.is_direct:
            return target
        size = math.prod(output[0]) * output[1].itemsize
        return self._driver.allocate(size) if target is None else self._block(buffer, size)

    def _block(self, owner: Tensor | None, size: int) -> Memory:
        """Memory that is kept between runs, and grows: a host array's stand-in, or the arena."""
        memory, held = self._blocks.get(owner, (None, -1))
        if memory is None or size > held or (self._isolated and size != held):
            if owner is None:
                self._jobs.clear()
            memory = self._driver.allocate(size)
            self._blocks[owner] = memory, size
        return memory

    def _prepare(self, call: Call, weights: Sequence[Memory]) -> Job:
        executable, plan = self._executable, self._executable.plan
        if self._isolated:
            held = [self._driver.allocate(byte_size(x, call.sizes)) for x in plan.temporaries]
            addresses = {
                x: memory.address for x, memory in zip(plan.temporaries, held, strict=True)
            }
        else:
            arena = place_buffers(plan, call.sizes)
            held = [self._block(None, arena.size)]
            addresses = {x: held[0].address + offset for x, offset in arena.offsets.items()}
        addresses.update(zip(plan.weights, (memory.address for memory in weights), strict=True))
        addresses.update({x: self._table.address + 8 * i for i, x in enumerate(executable.movable)})

        launches = []
        for number, sizes in plan.launches(call.sizes):
            kernel, code = plan.kernels[number], executable.codes[number]
            # An empty temporary that nothing writes has no address, and is never read.
            pointers = (addresses.get(buffer, 0) for buffer in kernel.buffers)
            arguments = (*pointers, *(sizes[symbol] for symbol in kernel.symbols))
            if (blocks := evaluate(code.blocks, sizes)) > 0:
                launches.append(Launch(executable.functions[number], blocks, arguments))
        return Job(weights, held, addresses, launches)


def _refuse_overlap(sources: Sequence[Place], targets: Sequence[Place]) -> None:
    others = [source for source in sources if isinstance(source, Region)]
    for place, target in enumerate(targets):
        if isinstance(target, Region):
            if any(map(target.overlaps, others)):
                raise ArgumentError(
                    f"the out= buffer for output {place} overlaps an input or another output"
                )
            others.append(target)
