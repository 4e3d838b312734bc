"""Implements `Stream` with CuPy: chooses a run's CUDA stream, and orders it with other streams."""

import contextlib
import ctypes
import itertools
import sys
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import NDArray

from graphdsl.backends.cuda.runtime.cupy_context import CupyContext, Owned
from graphdsl.backends.cuda.runtime.cupy_setup import retry_without_disk_cache
from graphdsl.backends.cuda.runtime.driver import ALIGNMENT, Launch, Place, Region, stream_handle
from graphdsl.errors import ArgumentError, ArgumentTypeError

_SMALL_BYTES = 64 << 10
"""The driver copies up to this much pageable memory as it queues a transfer, without waiting."""
# Larger host arrays go through pinned memory in pieces, so that the two copies overlap. CuPy never
# gives pinned memory back to the system, which is why there is a limit.
_PIECE_BYTES = 1 << 20
_MOST_PINNED_BYTES = 32 << 20
_OBJECTS_PER_EVENT = 32
_FASTEST_CLOCK = 2e9
_LARGEST_PITCH = 2**31 - 1
_PER_THREAD, _ANY_DIRECTION = 2, 4
"""`cudaStreamPerThread` and `cudaMemcpyDefault`."""


@dataclass(frozen=True)
class _Handle:
    """Wraps a raw stream handle in the `__cuda_stream__` protocol, so that CuPy accepts it."""

    address: int

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.address


class _KeepAlive:
    """Holds references to objects that queued work uses, until events show that it is done.

    Objects are released in batches, so that most runs need no event.
    """

    def __init__(self, cuda: Any) -> None:
        self._cuda = cuda
        self._objects: dict[int, object] = {}
        """The current batch, keyed by identity so that runs on the same arrays never fill it."""
        self._bytes = self._pinned = 0
        self._batches: deque[tuple[Any, object, int]] = deque()

    def keep(self, stream: Any, objects: Sequence[object], pinned: int = 0) -> None:
        """Hold `objects`, of which `pinned` bytes are pinned. Wait only if too much is pinned."""
        kept = self._objects
        for one in objects:
            if id(one) not in kept:
                kept[id(one)] = one
                self._bytes += getattr(one, "nbytes", 0)
        self._pinned += pinned
        if len(kept) < _OBJECTS_PER_EVENT and self._bytes + self._pinned < _PIECE_BYTES:
            return
        batches, event = self._batches, stream.record(self._cuda.Event(disable_timing=True))
        batches.append((event, kept, self._pinned))
        self._objects, self._bytes, self._pinned = {}, 0, 0
        while batches and batches[0][0].done:
            batches.popleft()
        while pinned and sum(size for *_, size in batches) > _MOST_PINNED_BYTES:
            batches[0][0].synchronize()
            batches.popleft()

    def clear(self) -> None:
        if self._objects or self._batches:
            self._batches.clear()
            self._objects, self._bytes, self._pinned = {}, 0, 0


class CupyStream(Owned):
    """See `Stream` for the meaning of each method.

    A run goes straight into the caller's stream if one is given, else into CuPy's current stream
    if any of its arrays is on a GPU, and else into a stream of this object's own. Going to another
    stream and back would leave the GPU idle twice a run.
    """

    def __init__(self, context: CupyContext, spin: Callable[[], Any]) -> None:
        self._spin, self._cupy, self._runtime = spin, context.cupy, context.runtime
        self._cuda = cuda = context.cupy.cuda
        self._array_type = context.cupy.ndarray
        with context.current():
            # A blocking stream would take turns with the default stream.
            own = cuda.Stream(non_blocking=True)
            events = [cuda.Event(disable_timing=True) for _ in range(2)]
        super().__init__(context, (own, *events))
        self._own = self._stream = own
        self._finished, self._produced = events
        self._busy: Any = None
        """The stream of the last run, if that may still be going. `_finished` marks its end."""
        self.is_idle = True
        self._followers: list[Any] = []
        """The streams that must wait for this run. None stands for one that is not known."""
        self._lent: Sequence[object] | None = None
        self._wrapped: Any = None
        self._keep_alive = _KeepAlive(cuda)
        self._small = np.empty(_SMALL_BYTES, np.uint8)
        self._small_bytes, self._small_address = self._small.data, self._small.ctypes.data

    def begin(self, arrays: Sequence[Any], callers: Any = None) -> list[Place]:
        context, runtime, current = self._context, self._runtime, self._cuda.get_current_stream()
        stream = current if callers is None else self._wrap(callers)
        context.refuse_capture(current)
        if stream is not current:
            context.refuse_capture(stream)

        places: list[Place] = []
        followers, is_on_gpu = [], False
        for array in arrays:
            if (kind := type(array)) is np.ndarray:
                places.append(array)
                continue
            is_on_gpu = True
            if array is None:
                places.append(None)
                if stream is not current:
                    followers.append(current)
                continue
            if kind is not self._array_type:
                if callers is None:
                    followers.append(self._current_stream_of(array))
                array = self._from_dlpack(array, stream)
            address, is_here = array.data.ptr, array.data.device_id == context.index
            is_direct = is_here and array.flags.c_contiguous and not address % ALIGNMENT
            places.append(Region(array, address, array.nbytes, is_direct))

        if callers is None and not is_on_gpu:
            stream = self._own
        elif is_on_gpu and stream.ptr != current.ptr:
            runtime.eventRecord(self._produced.ptr, current.ptr)
            runtime.streamWaitEvent(stream.ptr, self._produced.ptr)
        # A raw handle may have been given to a new stream, and each thread has its own stream 2.
        is_same = stream is self._busy and stream is not self._wrapped and stream.ptr != _PER_THREAD
        if self._busy is not None and not is_same:
            runtime.streamWaitEvent(stream.ptr, self._finished.ptr)
        self._stream, self._followers, self.is_idle = stream, followers, False
        # The arrays' own libraries do not know that the caller's stream is using them.
        self._lent = None if callers is None else arrays
        return places

    def end(self) -> None:
        if self._followers and None in self._followers:
            self.synchronize()
        stream, lent = self._stream, self._lent
        self._stream, self._lent = self._own, None
        if not self.is_idle:
            self._runtime.eventRecord(self._finished.ptr, stream.ptr)
            self._busy = stream
            for follower in self._followers:
                follower.wait_event(self._finished)
            if lent:
                self._keep_alive.keep(stream, lent)

    def share(self, size: int) -> tuple[memoryview, int]:
        # Under unified addressing, a kernel reaches pinned memory at the host's own address.
        self._shared = self._cuda.alloc_pinned_memory(size)
        return np.frombuffer(self._shared, np.uint8, size).data, self._shared.ptr

    def upload(self, address: int, array: NDArray[Any]) -> None:
        if (size := array.nbytes) <= _SMALL_BYTES:
            # The array itself may be pinned, and would then be read after this returns.
            self._small_bytes[:size] = array.tobytes()
            self._copy(address, self._small_address, size)
            return
        host = array.ctypes.data
        for offset, size, staging in self._pieces(array.nbytes):
            ctypes.memmove(staging.ptr, host + offset, size)
            self._copy(address + offset, staging.ptr, size)
            self._keep_alive.keep(self._stream, [staging], size)

    def download(self, array: NDArray[Any], address: int) -> None:
        if (size := array.nbytes) <= _SMALL_BYTES:
            if size:
                first_byte = ctypes.c_char.from_buffer(array.reshape(-1).view(np.uint8).data)
                self._copy(ctypes.addressof(first_byte), address, size)  # `array.ctypes` is slow.
            self.synchronize()
            return
        host = array.ctypes.data
        arriving: list[tuple[int, int, Any]] = []
        try:
            for offset, size, staging in self._pieces(array.nbytes):
                previous = self._stream.record() if arriving else None
                arriving.append((offset, size, staging))
                self._copy(staging.ptr, address + offset, size)
                if previous is not None:
                    previous.synchronize()
                    _unstage(host, *arriving.pop(0))
        finally:
            self.synchronize()
        for piece in arriving:
            _unstage(host, *piece)

    def copy_rows(
        self, target: int, target_pitch: int, source: int, source_pitch: int, width: int, count: int
    ) -> None:
        if max(target_pitch, source_pitch) > _LARGEST_PITCH:
            for row in range(count):
                self._copy(target + row * target_pitch, source + row * source_pitch, width)
            return
        self.is_idle, places = False, (target, target_pitch, source, source_pitch)
        self._runtime.memcpy2DAsync(*places, width, count, _ANY_DIRECTION, self._stream.ptr)

    def pack(self, address: int, region: Region) -> None:
        array = region.array
        if array.data.device_id == self._context.index:
            self._assign(self._view(address, array), array, self._stream)
            return
        with self._on_card_of(array) as stream:
            self._assign(packed := self._cupy.empty(array.shape, array.dtype), array, stream)
        self._copy(address, packed.data.ptr, region.nbytes)
        self.synchronize()

    def unpack(self, region: Region, address: int) -> None:
        array = region.array
        if array.data.device_id == self._context.index:
            self._assign(array, self._view(address, array), self._stream)
            return
        with self._on_card_of(array):
            packed = self._cupy.empty(array.shape, array.dtype)
        self._copy(packed.data.ptr, address, region.nbytes)
        self.synchronize()
        with self._on_card_of(array) as stream:
            self._assign(array, packed, stream)

    def launch(self, launches: Sequence[Launch]) -> None:
        self.is_idle = False
        _enqueue(self._stream, launches)

    def capture(self, launches: Sequence[Launch]) -> Owned:
        # On a stream of its own, so that a failed capture spoils nothing. The relaxed mode leaves
        # other threads, and the garbage collector in this one, free to call CUDA.
        recorder = self._cuda.Stream(non_blocking=True)
        recorder.begin_capture(self._runtime.streamCaptureModeRelaxed)
        try:
            _enqueue(recorder, launches)
        except BaseException:
            with contextlib.suppress(self._runtime.CUDARuntimeError):
                recorder.end_capture()
            raise
        # A graph does not keep its kernels loaded.
        return Owned(self._context, (recorder.end_capture(), tuple(launches)))

    def replay(self, graph: Owned) -> None:
        self.is_idle = False
        graph.value[0].launch(self._stream)

    def time(self, actions: Sequence[Callable[[], None]]) -> list[float]:
        events = [self._cuda.Event() for _ in range(len(actions) + 1)]
        self._stream.record(events[0])
        for action, event in zip(actions, events[1:], strict=True):
            action()
            self._stream.record(event)
        self.synchronize()
        return [self._cuda.get_elapsed_time(*x) / 1000 for x in itertools.pairwise(events)]

    def delay(self, seconds: float) -> None:
        self.launch([Launch(self._spin(), 1, (int(seconds * _FASTEST_CLOCK),))])

    def synchronize(self) -> None:
        self._runtime.streamSynchronize(self._stream.ptr)
        if self._busy is not None:
            self._finished.synchronize()
        self._busy, self.is_idle = None, True
        self._keep_alive.clear()

    def release(self) -> None:
        if self._busy is not None or not self.is_idle:
            self.synchronize()
        vars(self).clear()

    def _wrap(self, callers: Any) -> Any:
        """Return the caller's stream as a CuPy stream."""
        if type(callers) is self._cuda.Stream and callers.device_id in (-1, self._context.index):
            return callers
        if getattr(callers, "device_id", -1) not in (-1, self._context.index):
            raise ArgumentError(
                f"the stream is GPU {callers.device_id}'s, but the model is on GPU "
                f"{self._context.index}"
            )
        handle = stream_handle(callers)
        if self._wrapped is None or self._wrapped.ptr != handle:
            self._wrapped = self._cuda.Stream.from_external(_Handle(handle))
        return self._wrapped

    def _current_stream_of(self, array: Any) -> Any:
        """Return PyTorch's current stream for a tensor on this GPU, and otherwise None.

        DLPack has no way to ask any other library for its stream.
        """
        torch = sys.modules.get("torch")
        if torch and isinstance(array, torch.Tensor) and array.device.index == self._context.index:
            handle = stream_handle(torch.cuda.current_stream(array.device))
            return self._cuda.Stream.from_external(_Handle(handle))
        return None

    def _from_dlpack(self, array: Any, stream: Any) -> Any:
        """Return a CuPy view of another library's array, ordered after the work that made it.

        The producer makes `stream` wait, or for an array on another GPU, that GPU's current stream.
        """
        # PyTorch refuses to share a tensor that records gradients.
        plain = array.detach() if getattr(array, "requires_grad", False) else array
        try:
            with self._using(stream):
                return self._cupy.from_dlpack(plain)
        except BufferError as error:
            raise ArgumentTypeError(f"a GPU array cannot be shared by DLPack: {error}") from error

    @contextlib.contextmanager
    def _using(self, stream: Any) -> Iterator[None]:
        """Make `stream` current. Unlike `with stream`, this restores one chosen with `use()`."""
        previous = self._cuda.get_current_stream()
        stream.use()
        try:
            yield
        finally:
            previous.use()

    @contextlib.contextmanager
    def _on_card_of(self, array: Any) -> Iterator[Any]:
        """Switch to the array's GPU, yield its current stream, and wait for that at the end."""
        with array.device:
            self._context.refuse_capture(stream := self._cuda.get_current_stream())
            yield stream
            stream.synchronize()

    def _view(self, address: int, like: Any) -> Any:
        memory = self._cuda.UnownedMemory(address, like.nbytes, None, self._context.index)
        return self._cupy.ndarray(like.shape, like.dtype, self._cuda.MemoryPointer(memory, 0))

    def _assign(self, target: Any, source: Any, stream: Any) -> None:
        self.is_idle = False
        with self._using(stream):
            retry_without_disk_cache(self._cupy, lambda: self._cupy.copyto(target, source))

    def _pieces(self, total: int) -> Iterator[tuple[int, int, Any]]:
        for offset in range(0, total, _PIECE_BYTES):
            size = min(_PIECE_BYTES, total - offset)
            yield offset, size, self._cuda.alloc_pinned_memory(size)

    def _copy(self, destination: int, source: int, size: int) -> None:
        if size:
            self.is_idle = False
            self._runtime.memcpyAsync(destination, source, size, _ANY_DIRECTION, self._stream.ptr)


def _enqueue(stream: Any, launches: Sequence[Launch]) -> None:
    for launch in launches:
        text, arguments = launch.function.text, tuple(map(np.int64, launch.arguments))
        grid, block = (launch.blocks,), (text.threads,)
        launch.function.kernel(grid, block, arguments, shared_mem=text.shared_bytes, stream=stream)


def _unstage(host: int, offset: int, size: int, staging: Any) -> None:
    ctypes.memmove(host + offset, staging.ptr, size)
