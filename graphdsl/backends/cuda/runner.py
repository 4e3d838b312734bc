"""Runs an executable on a GPU, with an arena and a stream of its own."""

import contextlib
import itertools
import threading
import warnings
import weakref
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np

from graphdsl.backends.ceilings import Limits, round_up
from graphdsl.backends.cuda.executable import Executable
from graphdsl.backends.cuda.runtime.driver import Launch, Memory, Place, Region, Stream
from graphdsl.backends.index_flags import IndexFlags
from graphdsl.backends.interface import Call
from graphdsl.backends.overlap import overlaps_itself
from graphdsl.backends.shrinking import LEAST_BYTES, ShrinkPolicy
from graphdsl.compiler.passes.arena import byte_size, place_buffers
from graphdsl.errors import ArgumentError, DeviceError
from graphdsl.ir.evaluation import Sizes, evaluate
from graphdsl.ir.forking import freed_by_fork
from graphdsl.ir.tensor import Tensor


@dataclass
class Job:
    """The launches of a run at one set of sizes. It keeps alive the memory that they point to."""

    weights: Sequence[Memory]
    temporaries: Sequence[Memory]
    addresses: Mapping[Tensor, int]
    launches: Sequence[Launch]
    """Launches of no blocks are left out, as CUDA would refuse them."""
    limits: Limits | None
    """For a stateful model, the sizes up to which the job serves."""
    graph: Any = None


class CudaRunner:
    """Launches new sizes kernel by kernel, and replays them as one CUDA graph from then on.

    With `isolated`, each buffer has an allocation of exactly its size, so that the simulator's
    guard pages see an overrun that an arena would hide.
    """

    def __init__(self, executable: Executable, isolated: bool) -> None:
        self._executable, self._isolated = executable, isolated
        self._driver = executable.driver
        self.stream = self._driver.create_stream()
        self._table: Memory | None = None
        self._flags: IndexFlags | None = None
        self._last_thread = threading.get_ident()
        # Any thread may wait for a runner, while another is running it.
        self._lock = freed_by_fork(threading.Lock())
        self._addresses: list[int] = []
        self._weights: Sequence[Memory] = ()
        self._blocks: dict[Tensor | None, tuple[Memory, int]] = {}
        self._shrinking = ShrinkPolicy()
        self._jobs: weakref.WeakKeyDictionary[Call, Job] = weakref.WeakKeyDictionary()

    def reserve(self, largest: Sizes) -> None:
        self._shrinking.is_reserved = True
        if not self._isolated:
            self._set_up()
            self._block(None, place_buffers(self._executable.plan, largest).size)
            for buffer in self._executable.plan.call_buffers:
                self._block(buffer, byte_size(buffer, largest))

    def run(
        self,
        call: Call,
        weights: Sequence[Memory],
        inputs: Sequence[Any],
        outputs: Sequence[Any],
        stream: Any = None,
    ) -> Sequence[Any]:
        with self._lock, self._driver.current():
            places = self.stream.begin((*inputs, *outputs), stream)
            try:
                if self._executable.flag_count:
                    self._raise_deferred_error()
                if call.sizes and self._shrinking.should_shrink(call.ceiling.volume):
                    self._shrink()
                results = self._enqueue(call, weights, places, outputs)
                if call.state and self._flags:  # A run with a wild index must not be committed.
                    self.stream.synchronize()
            except BaseException:
                if call.state:
                    self._abandon()
                raise
            finally:
                self.stream.end()
            if self._flags and self.stream.is_idle and self._flags.are_set():
                raise self._flags.take_error()
        return results

    def synchronize(self) -> None:
        with self._lock, self._driver.current():
            self.stream.begin(())  # This raises inside a stream capture.
            self.stream.synchronize()
            self.stream.end()
            if self._flags and self._flags.are_set():
                raise self._flags.take_error()
        if self._executable.deferred_errors:
            raise self._executable.deferred_errors.popitem()[1]

    def launch(self, call: Call, weights: Sequence[Memory], addresses: list[int]) -> None:
        """Queue a run, given the addresses of the plan's `io_buffers`."""
        stream = self.stream
        table = self._table or self._set_up()
        if symbols := self._executable.table_symbols:
            addresses = [*addresses, *map(call.sizes.__getitem__, symbols)]
        if addresses != self._addresses:
            stream.upload(table.address, np.array(addresses, np.int64))
            self._addresses = addresses
        if weights is not self._weights:
            self._jobs.clear()
            self._weights = weights
        job = self._jobs.get(call.ceiling)
        if job is None or (job.limits and job.limits.values_within(call.sizes) is None):
            job = self._jobs[call.ceiling] = self._prepare(call, weights, table)
            stream.launch(job.launches)
        elif job.launches:
            job.graph = job.graph or stream.capture(job.launches)
            stream.replay(job.graph)

    def job(self, call: Call) -> Job:
        """Return the job of a call that has just been launched."""
        return self._jobs[call]

    def upload(self, array: Any) -> Memory:
        memory = self._driver.allocate(array.nbytes)
        self.stream.upload(memory.address, array)
        return memory

    def _set_up(self) -> Memory:
        """Allocate the index flags and the table of addresses and sizes, and return the table.

        The constructor does not, so that a first run can be refused before it allocates anything.
        """
        plan = self._executable.plan
        self._table = self._driver.allocate(
            8 * (len(plan.io_buffers) + len(self._executable.table_symbols))
        )
        if count := self._executable.flag_count:
            with self._driver.current():
                self._flags = IndexFlags(plan, *self.stream.share(count))
            weakref.finalize(
                self, _warn_of_deferred_errors, self._executable, self.stream, self._flags
            )
        return self._table

    def _abandon(self) -> None:
        """Leave nothing of a failed run, as the next may write its states from another stream."""
        self.stream.synchronize()
        if self._flags and self._flags.are_set():
            self._flags.take_error()

    def _raise_deferred_error(self) -> None:
        """Raise the error for a bad index that an earlier asynchronous run of this thread found.

        Threads share runners, so another thread's error is set aside for it.
        """
        thread, errors, flags = threading.get_ident(), self._executable.deferred_errors, self._flags
        if flags and (thread != self._last_thread or flags.are_set()):
            self.stream.synchronize()
            if flags.are_set():
                errors.setdefault(self._last_thread, flags.take_error(" in an earlier run"))
        self._last_thread = thread
        if errors and (error := errors.pop(thread, None)):
            raise error

    def _enqueue(
        self, call: Call, weights: Sequence[Memory], places: list[Place], outputs: Sequence[Any]
    ) -> Sequence[Any]:
        """Queue a run. An array that kernels cannot use in place is copied through a `_block`."""
        stream, first = self.stream, len(places) - len(outputs)
        results, addresses, copies = list(outputs), [], []
        place: Any
        for number, place in enumerate(places):
            if place is None:
                place = self._driver.empty(*call.outputs[number - first])
                results[number - first] = place.array
                addresses.append(place.address)
                continue
            if is_on_gpu := type(place) is Region:
                if number >= first:
                    _refuse_overlap(place, places, number - first)
                if place.is_direct:
                    addresses.append(place.address)
                    continue
            buffer = self._executable.io_buffers[number]
            size = place.nbytes
            if call.state and not self._isolated:  # A mask may grow with the state, at each run.
                size = round_up(size)
            addresses.append(address := self._block(buffer, size).address)
            if number >= first:
                copies.append((stream.unpack if is_on_gpu else stream.download, place, address))
            else:
                (stream.pack if is_on_gpu else stream.upload)(address, place)
        if call.state:
            addresses += call.state.addresses.tolist()
        self.launch(call, weights, addresses)
        for copy, place, address in copies:
            copy(place, address)
        return results

    def _block(self, owner: Tensor | None, size: int) -> Memory:
        """Return memory that is kept between runs: for a copy of `owner`, or else the arena."""
        memory, held = self._blocks.get(owner, (None, -1))
        if memory is None or size > held or (self._isolated and size != held):
            if owner is None:
                self._jobs.clear()
            memory = self._driver.allocate(size)
            self._blocks[owner] = memory, size
        return memory

    def _shrink(self) -> None:
        if sum(size for _, size in self._blocks.values()) >= LEAST_BYTES:
            self._jobs.clear()
            self._blocks.clear()

    def _prepare(self, call: Call, weights: Sequence[Memory], table: Memory) -> Job:
        executable, plan = self._executable, self._executable.plan
        limits = Limits(executable.formulas, call) if call.state else None
        most = limits.sizes if limits else call.sizes
        if self._isolated:
            held = [self._driver.allocate(byte_size(x, most)) for x in plan.temporaries]
            addresses = {
                x: memory.address for x, memory in zip(plan.temporaries, held, strict=True)
            }
        else:
            arena = place_buffers(plan, most)
            held = [self._block(None, arena.size)]
            addresses = {x: held[0].address + offset for x, offset in arena.offsets.items()}
        addresses.update(zip(plan.weights, (memory.address for memory in weights), strict=True))
        entries = itertools.count(table.address, 8)
        addresses.update(zip(plan.io_buffers, entries, strict=False))
        indirect = dict(zip(executable.table_symbols, entries, strict=False))
        addresses.update(self._flags.addresses if self._flags else {})

        launches = []
        for number, sizes in plan.launches(call.sizes):
            kernel, code = plan.kernels[number], executable.codes[number]
            # An empty temporary that nothing writes has no address, and is never read.
            pointers = (addresses.get(buffer, 0) for buffer in kernel.buffers)
            arguments = (*pointers, *(indirect.get(x, sizes[x]) for x in kernel.symbols))
            if (blocks := evaluate(code.blocks, most if limits else sizes)) > 0:
                launches.append(Launch(executable.functions[number], blocks, arguments))
        return Job(weights, held, addresses, launches, limits)


def _warn_of_deferred_errors(executable: Executable, stream: Stream, flags: IndexFlags) -> None:
    """Warn of the errors that a dropped runner leaves, as no later call may raise them."""
    with contextlib.suppress(DeviceError), executable.driver.current():
        stream.synchronize()
    errors = [flags.take_error(" in a run that nothing waited for")] if flags.are_set() else []
    for error in (*errors, *executable.deferred_errors.values()):
        warnings.warn(str(error), RuntimeWarning, stacklevel=1)


def _refuse_overlap(target: Region, places: Sequence[Place], number: int) -> None:
    """Raise if an output overlaps itself, or any of the `places` before it."""
    for other in places:
        if other is target:
            break
        if type(other) is Region and target.overlaps(other):
            raise ArgumentError(
                f"the out= buffer for output {number} overlaps an input or another output"
            )
    if not target.is_direct and target.nbytes and overlaps_itself(target.outline()):
        raise ArgumentError(
            f"the out= buffer for output {number} overlaps itself, as its strides are "
            f"{target.array.strides}"
        )
