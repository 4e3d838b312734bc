"""A real GPU's `Stream`. This file and cupy_driver.py make every call into CuPy."""

import contextlib
import ctypes
import itertools
import threading
import weakref
from collections import deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from typing import Any, Protocol

import numpy as np
from numpy.typing import NDArray

from graphdsl.backends.cuda.driver import ALIGNMENT, Launch, Memory, Region, stream_handle
from graphdsl.errors import ArgumentTypeError

# Host arrays go through pinned memory in pieces, so that the two copies overlap. CuPy never gives
# pinned memory back to the system, which is why there is a limit.
_PIECE_BYTES = 1 << 20
_MOST_PINNED_BYTES = 32 << 20
_OBJECTS_PER_EVENT = 32
_FASTEST_CLOCK = 2e9


class _Gpu(Protocol):
    cupy: Any
    index: int
    thread: threading.local

    @property
    def spin(self) -> Any: ...

    def current(self) -> AbstractContextManager[None]: ...

    def allocate(self, size: int) -> Memory: ...


@dataclass(frozen=True)
class _Handle:
    """A raw stream, in the form that CuPy takes another library's."""

    address: int

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.address


class _Queue:
    """Where work goes, and what it needs until it is done.

    Work is queued straight into a caller's stream if there is one: going to another stream and
    back would leave the GPU idle twice a run. An event keeps the order from one stream to the next.
    """

    def __init__(self, cuda: Any) -> None:
        self._cuda = cuda
        # A blocking stream would take turns with the default stream.
        self._own = cuda.Stream(non_blocking=True)
        self.callers: Any = None
        self._parting = cuda.Event(disable_timing=True)
        self._was_away = False
        self._objects: list[object] = []
        self._pinned = 0
        self._batches: deque[tuple[Any, list[object], int]] = deque()

    def stream(self) -> Any:
        if self.callers is not None:
            return self.callers
        if self._was_away:
            self._own.wait_event(self._parting)
            self._was_away = False
        return self._own

    def visit(self, callers: Any) -> None:
        if not self._was_away:
            self._own.record(self._parting)
        callers.wait_event(self._parting)
        self.callers = callers

    def leave(self) -> None:
        """The caller may destroy the stream from now on."""
        callers, self.callers, self._was_away = self.callers, None, True
        callers.record(self._parting)

    def mark(self) -> Any:
        return self.stream().record(self._cuda.Event(disable_timing=True))

    def keep(self, objects: Sequence[object], pinned: int = 0) -> None:
        """It waits for the GPU only if uploads are too far ahead of it."""
        self._objects += objects
        self._pinned += pinned
        if len(self._objects) < _OBJECTS_PER_EVENT and self._pinned < _PIECE_BYTES:
            return
        batches = self._batches
        batches.append((self.mark(), self._objects, self._pinned))
        self._objects, self._pinned = [], 0
        while batches and batches[0][0].done:
            batches.popleft()
        while pinned and sum(size for *_, size in batches) > _MOST_PINNED_BYTES:
            batches[0][0].synchronize()
            batches.popleft()

    def drain(self) -> None:
        self.stream().synchronize()
        self._batches.clear()
        self._objects, self._pinned = [], 0


class CupyStream:
    """See `Stream` for the meaning of each method."""

    def __init__(self, gpu: _Gpu) -> None:
        self._gpu, self._cupy = gpu, gpu.cupy
        with gpu.current():
            self._queue = _Queue(self._cupy.cuda)
            self._produced = self._cupy.cuda.Event(disable_timing=True)
        self._outer: Any = None
        # Nothing that the queue keeps may refer to this object, or it would never be collected.
        weakref.finalize(self, _drain, gpu, self._queue).atexit = False

    def upload(self, address: int, array: NDArray[Any]) -> None:
        host = array.ctypes.data
        with self._gpu.current():
            for offset, size, staging in self._pieces(array.nbytes):
                ctypes.memmove(staging.ptr, host + offset, size)
                self._copy(address + offset, staging.ptr, size)
                self._queue.keep([staging], size)

    def download(self, array: NDArray[Any], address: int) -> None:
        host = array.ctypes.data
        arriving: list[tuple[int, int, Any]] = []
        with self._gpu.current():
            try:
                for offset, size, staging in self._pieces(array.nbytes):
                    previous = self._queue.mark() if arriving else None
                    arriving.append((offset, size, staging))
                    self._copy(staging.ptr, address + offset, size)
                    if previous is not None:
                        previous.synchronize()
                        _unstage(host, *arriving.pop(0))
            finally:
                self._queue.drain()
        for piece in arriving:
            _unstage(host, *piece)

    def launch(self, launches: Sequence[Launch]) -> None:
        with self._gpu.current():
            _enqueue(self._queue.stream(), launches)

    def capture(self, launches: Sequence[Launch]) -> Callable[[], None]:
        cuda = self._cupy.cuda
        with self._gpu.current():
            # On a stream of its own, so that a failed capture spoils nothing. The relaxed mode
            # leaves other threads, and the garbage collector in this one, free to call CUDA.
            recorder = cuda.Stream(non_blocking=True)
            recorder.begin_capture(cuda.runtime.streamCaptureModeRelaxed)
            try:
                _enqueue(recorder, launches)
            except BaseException:
                with contextlib.suppress(cuda.runtime.CUDARuntimeError):
                    recorder.end_capture()
                raise
            return _Replay(self._gpu, self._queue, recorder.end_capture(), tuple(launches))

    def locate(self, array: Any) -> Region:
        if not isinstance(array, self._cupy.ndarray):
            array = self._from_dlpack(array)
        pointer = array.data
        is_here = pointer.device_id == self._gpu.index
        if is_here and self._queue.callers is None:
            with self._gpu.current():
                self._follow(self._produced)
        is_direct = is_here and array.flags.c_contiguous and pointer.ptr % ALIGNMENT == 0
        return Region(array, pointer.ptr, array.nbytes, is_direct)

    def borrow(self, array: Any) -> Memory:
        region = self.locate(array)
        if region.is_direct:
            return region
        source = packed = region.array
        with self._gpu.current():
            is_here = source.data.device_id == self._gpu.index
            with self._cupy.cuda.Device(source.data.device_id):
                if is_here or not source.flags.c_contiguous:
                    packed = source.copy(order="C")
                self._follow()
            local: Memory = Region(packed, packed.data.ptr, packed.nbytes, is_here)
            if not is_here:
                local = self._gpu.allocate(packed.nbytes)
                self._copy(local.address, packed.data.ptr, packed.nbytes)
            self._queue.keep([source, packed, local])
        return local

    def copy_into(self, array: Any, address: int) -> None:
        cupy, target = self._cupy, self.locate(array).array
        contiguous = target.flags.c_contiguous
        with self._gpu.current():
            with cupy.cuda.Device(target.data.device_id):
                packed = target if contiguous else cupy.empty(target.shape, target.dtype)
                self._follow()
            self._copy(packed.data.ptr, address, packed.nbytes)
            if not contiguous:
                copied = self._queue.mark()
                # On the caller's stream, as the target may be on another card than this one.
                with cupy.cuda.Device(target.data.device_id):
                    cupy.cuda.get_current_stream().wait_event(copied)
                    cupy.copyto(target, packed)
                    self._follow()
            self._queue.keep([target, packed])

    def time(self, actions: Sequence[Callable[[], None]]) -> list[float]:
        with self._gpu.current():
            events = [self._cupy.cuda.Event() for _ in range(len(actions) + 1)]
            stream = self._queue.stream()
            stream.record(events[0])
            for action, event in zip(actions, events[1:], strict=True):
                action()
                stream.record(event)
            self._queue.drain()
            return [self._cupy.cuda.get_elapsed_time(*x) / 1000 for x in itertools.pairwise(events)]

    def delay(self, seconds: float) -> None:
        self.launch([Launch(self._gpu.spin, 1, (int(seconds * _FASTEST_CLOCK),))])

    def keep(self, *objects: object) -> None:
        with self._gpu.current():
            self._queue.keep(objects)

    @contextlib.contextmanager
    def inside(self, callers: Any) -> Iterator[None]:
        """It becomes CuPy's current stream, which is the one that DLPack tells producers about."""
        handle = stream_handle(callers)
        with self._gpu.current():
            if self._outer is None or self._outer.ptr != handle:
                self._outer = self._cupy.cuda.Stream.from_external(_Handle(handle))
            self._queue.visit(self._outer)
            # Leaving a `with` on a stream would forget one that the user has chosen with `use`.
            previous = self._cupy.cuda.get_current_stream()
            self._gpu.thread.queue = self._outer.use()
            try:
                yield
            finally:
                self._gpu.thread.queue = None
                previous.use()
                self._queue.leave()

    def synchronize(self) -> None:
        _drain(self._gpu, self._queue)

    def _from_dlpack(self, array: Any) -> Any:
        """The producer orders CuPy's current stream after its own."""
        try:
            # PyTorch refuses to share a tensor that records gradients.
            plain = array.detach() if getattr(array, "requires_grad", False) else array
            with self._gpu.current():
                return self._cupy.from_dlpack(plain)
        except BufferError as error:
            raise ArgumentTypeError(f"a GPU array cannot be shared by DLPack: {error}") from error

    def _pieces(self, total: int) -> Iterator[tuple[int, int, Any]]:
        for offset in range(0, total, _PIECE_BYTES):
            size = min(_PIECE_BYTES, total - offset)
            yield offset, size, self._cupy.cuda.alloc_pinned_memory(size)

    def _copy(self, destination: int, source: int, size: int) -> None:
        runtime, stream = self._cupy.cuda.runtime, self._queue.stream()
        if size:
            runtime.memcpyAsync(destination, source, size, runtime.memcpyDefault, stream.ptr)

    def _follow(self, event: Any = None) -> None:
        """Wait for the current card's current stream. An event belongs to one card."""
        producer = self._cupy.cuda.get_current_stream()
        if producer is not self._queue.callers:
            produced = producer.record(event)
            with self._gpu.current():  # The default stream's handle means the current card's.
                self._queue.stream().wait_event(produced)


@dataclass(frozen=True)
class _Replay:
    gpu: _Gpu
    queue: _Queue
    graph: Any
    launches: Sequence[Launch]
    """A graph does not keep its kernels loaded."""

    def __call__(self) -> None:
        with self.gpu.current():
            self.graph.launch(self.queue.stream())


def _enqueue(stream: Any, launches: Sequence[Launch]) -> None:
    for launch in launches:
        text, arguments = launch.function.text, tuple(map(np.int64, launch.arguments))
        grid, block = (launch.blocks,), (text.threads,)
        launch.function.kernel(grid, block, arguments, shared_mem=text.shared_bytes, stream=stream)


def _unstage(host: int, offset: int, size: int, staging: Any) -> None:
    ctypes.memmove(host + offset, staging.ptr, size)


def _drain(gpu: _Gpu, queue: _Queue) -> None:
    with gpu.current():
        queue.drain()
