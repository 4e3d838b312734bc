"""A real GPU as a `Driver`. Every call into CuPy is in this file.

Memory comes from CuPy's pool, which may hand it out again the moment that it is dropped. So keep
each `Memory` until the streams that use it have been synchronized, and synchronize before handing
the result of `as_array` to anyone: other libraries do not know about these streams.
"""

import contextlib
import ctypes
import functools
import importlib
import itertools
import os
import weakref
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

import numpy as np
from numpy.typing import DTypeLike, NDArray

from graphdsl.backends.cuda.driver import Card, KernelText, Launch, Memory, stream_handle
from graphdsl.errors import ArgumentTypeError, DeviceError, OutOfMemoryError

_INSTALL_ADVICE = (
    'In a checkout of graphdsl, run `pip install ".[cuda12]"` or `pip install ".[cuda13]"`, '
    "whichever matches the CUDA version that nvidia-smi shows."
)
_OLDEST_ARCHITECTURE = 75
_ALIGNMENT = 16
_DEFAULT_SHARED_BYTES = 48 * 1024
# CuPy never returns pinned memory to the system, so these two bound what a stream can pin.
_LARGEST_STAGED_BYTES = 1 << 20
_MOST_OBJECTS_IN_USE = 128
SPIN = """
extern "C" __global__ void spin(long long cycles) {
  for (long long start = clock64(); clock64() - start < cycles;) {}
}
"""


@dataclass(frozen=True)
class _Memory:
    pointer: Any
    """A CuPy `MemoryPointer`, which keeps the memory alive."""

    @property
    def address(self) -> int:
        return int(self.pointer.ptr)


@dataclass(frozen=True)
class _Function:
    text: KernelText
    kernel: Any


@dataclass(frozen=True)
class _Handle:
    """A raw stream, in the form that CuPy takes another library's."""

    address: int

    def __cuda_stream__(self) -> tuple[int, int]:
        return 0, self.address


class CupyDriver:
    """The GPU with a given index. See `Driver` for the meaning of each method."""

    clock = "CUDA events"

    def __init__(self, index: int = 0) -> None:
        self.cupy = _import_cupy()
        self.index = index
        self.card = _find_card(self.cupy, index)
        try:
            self.cupy.cuda.nvrtc.getVersion()
        except (ImportError, OSError, RuntimeError) as error:
            raise DeviceError(f"CuPy cannot load NVRTC ({error}). {_INSTALL_ADVICE}") from error

    @contextlib.contextmanager
    def current(self) -> Iterator[None]:
        """Make this the calling thread's GPU for a while, and translate CuPy's errors."""
        cuda = self.cupy.cuda
        try:
            with cuda.Device(self.index):
                yield
        except cuda.memory.OutOfMemoryError as error:
            raise OutOfMemoryError(f"{self.card.name} is out of memory: {error}") from error
        except (cuda.runtime.CUDARuntimeError, cuda.driver.CUDADriverError) as error:
            raise DeviceError(f"{self.card.name} failed: {error}") from error

    def speeds(self) -> tuple[float, float]:
        with self.current():
            attributes = self.cupy.cuda.Device(self.index).attributes
        # Clocks are in kilohertz, and memory moves data on both edges of its own.
        transfers = 2000 * attributes["MemoryClockRate"]
        return 1000 * attributes["ClockRate"], transfers * attributes["GlobalMemoryBusWidth"] / 8

    def compile(self, kernels: Sequence[KernelText]) -> list[Any]:
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            builds = {text: pool.submit(self._compile, text) for text in dict.fromkeys(kernels)}
        return [builds[text].result() for text in kernels]

    @functools.cached_property
    def spin(self) -> _Function:
        return self._compile(KernelText("spin", SPIN, 32, 0))

    def _compile(self, text: KernelText) -> _Function:
        with self.current():
            kernel = self.cupy.RawKernel(text.source, text.entry, options=("-std=c++17",))
            try:
                kernel.compile()
            except (self.cupy.cuda.compiler.CompileException, OSError, RuntimeError) as error:
                raise DeviceError(f"Could not compile kernel {text.entry!r}:\n{error}") from error
            if text.shared_bytes > _DEFAULT_SHARED_BYTES:
                # Equal sources share one function, so a tighter limit could break another user.
                kernel.max_dynamic_shared_size_bytes = self.card.shared_bytes
        return _Function(text, kernel)

    def allocate(self, size: int) -> Memory:
        cuda = self.cupy.cuda
        with self.current():
            try:
                pointer = cuda.alloc(max(size, 1))
            except cuda.memory.OutOfMemoryError as error:
                message = f"{self.card.name} has too little free memory for {size:,} bytes."
                raise OutOfMemoryError(message) from error
            # The pool reuses memory on which the caller's stream may still have work queued.
            cuda.get_current_stream().synchronize()
        return _Memory(pointer)

    def as_array(self, memory: Memory, shape: tuple[int, ...], dtype: DTypeLike) -> Any:
        if not isinstance(memory, _Memory):
            raise ArgumentTypeError("as_array needs memory from this driver's allocate.")
        with self.current():
            return self.cupy.ndarray(shape, dtype, memory.pointer)

    def create_stream(self) -> "CupyStream":
        return CupyStream(self)


class CupyStream:
    """See `Stream` for the meaning of each method."""

    def __init__(self, driver: CupyDriver) -> None:
        self._driver = driver
        self._cupy = driver.cupy
        with driver.current():
            # A blocking stream would take turns with the default stream.
            self._stream = self._cupy.cuda.Stream(non_blocking=True)
        self._in_use: list[object] = []
        """What queued copies still need: staging buffers and borrowed arrays."""
        weakref.finalize(self, _drain, self._stream, self._in_use).atexit = False

    def upload(self, address: int, array: NDArray[Any]) -> None:
        if array.size == 0:
            return
        with self._driver.current():
            if array.nbytes > _LARGEST_STAGED_BYTES:
                self._copy(address, array.ctypes.data, array.nbytes)
                _drain(self._stream, self._in_use)
            else:
                staging = self._cupy.cuda.alloc_pinned_memory(array.nbytes)
                ctypes.memmove(staging.ptr, array.ctypes.data, array.nbytes)
                self.keep(staging)
                self._copy(address, staging.ptr, array.nbytes)

    def download(self, array: NDArray[Any], address: int) -> None:
        with self._driver.current():
            self._copy(array.ctypes.data, address, array.nbytes)
            _drain(self._stream, self._in_use)

    def launch(self, launches: Sequence[Launch]) -> None:
        with self._driver.current():
            _enqueue(self._stream, launches)

    def capture(self, launches: Sequence[Launch]) -> Callable[[], None]:
        cuda = self._cupy.cuda
        with self._driver.current():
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
            graph = recorder.end_capture()
        return functools.partial(self._replay, graph, tuple(launches))

    def _replay(self, graph: Any, launches: Sequence[Launch]) -> None:
        """`launches` comes along because a graph does not keep its kernels loaded."""
        with self._driver.current():
            graph.launch(self._stream)

    def borrow(self, array: Any) -> Memory:
        with self._driver.current():
            # With the caller's stream still current, which DLPack orders after the producer.
            source = self._cupy.from_dlpack(array)
            with self._cupy.cuda.Device(source.device.id):
                packed = source
                if not source.flags.c_contiguous or source.data.ptr % _ALIGNMENT:
                    packed = source.copy(order="C")
                self._wait_for_caller()
            if source.device.id == self._driver.index:
                self.keep(source, packed)
                return _Memory(packed.data)
            local = self._driver.allocate(packed.nbytes)
            self.keep(source, packed, local)
            self._copy(local.address, packed.data.ptr, packed.nbytes)
            return local

    def copy_into(self, array: Any, address: int) -> None:
        cupy = self._cupy
        with self._driver.current():
            target = cupy.from_dlpack(array)
            with cupy.cuda.Device(target.device.id):
                contiguous = target.flags.c_contiguous
                packed = target if contiguous else cupy.empty(target.shape, target.dtype)
                self._wait_for_caller()
            self.keep(target, packed)
            self._copy(packed.data.ptr, address, packed.nbytes)
            if not contiguous:
                copied = self._stream.record()
                # On the caller's stream, as the target may be on another card than this one.
                with cupy.cuda.Device(target.device.id):
                    cupy.cuda.get_current_stream().wait_event(copied)
                    cupy.copyto(target, packed)
                    self._wait_for_caller()

    def time(self, actions: Sequence[Callable[[], None]]) -> list[float]:
        with self._driver.current():
            events = [self._cupy.cuda.Event() for _ in range(len(actions) + 1)]
            self._stream.record(events[0])
            for action, event in zip(actions, events[1:], strict=True):
                action()
                self._stream.record(event)
            _drain(self._stream, self._in_use)
            return [self._cupy.cuda.get_elapsed_time(*x) / 1000 for x in itertools.pairwise(events)]

    def delay(self, seconds: float) -> None:
        self.launch([Launch(self._driver.spin, 1, (int(seconds * 2e9),))])

    def keep(self, *objects: object) -> None:
        if len(self._in_use) >= _MOST_OBJECTS_IN_USE:
            _drain(self._stream, self._in_use)
        self._in_use.extend(objects)

    @contextlib.contextmanager
    def inside(self, callers: Any) -> Iterator[None]:
        """It becomes CuPy's current stream, which is the one that DLPack tells producers about."""
        handle = _Handle(stream_handle(callers))
        with self._driver.current(), self._cupy.cuda.Stream.from_external(handle) as outer:
            self._wait_for_caller()
            try:
                yield
            finally:
                outer.wait_event(self._stream.record())

    def synchronize(self) -> None:
        with self._driver.current():
            _drain(self._stream, self._in_use)

    def _copy(self, destination: int, source: int, size: int) -> None:
        runtime = self._cupy.cuda.runtime
        if size:
            runtime.memcpyAsync(destination, source, size, runtime.memcpyDefault, self._stream.ptr)

    def _wait_for_caller(self) -> None:
        self._stream.wait_event(self._cupy.cuda.get_current_stream().record())


def _enqueue(stream: Any, launches: Sequence[Launch]) -> None:
    with stream:
        for launch in launches:
            text = launch.function.text
            arguments = tuple(map(np.int64, launch.arguments))
            launch.function.kernel(
                (launch.blocks,), (text.threads,), arguments, shared_mem=text.shared_bytes
            )


def _drain(stream: Any, in_use: list[object]) -> None:
    stream.synchronize()
    in_use.clear()


def _import_cupy() -> Any:
    try:
        return importlib.import_module("cupy")
    except ImportError as error:
        raise DeviceError(f"The CUDA device needs CuPy ({error}). {_INSTALL_ADVICE}") from error


def _find_card(cupy: Any, index: int) -> Card:
    runtime = cupy.cuda.runtime
    try:
        count = runtime.getDeviceCount()
    except runtime.CUDARuntimeError as error:
        raise DeviceError(
            "The CUDA device needs an NVIDIA GPU, and a driver new enough for the installed "
            f"CuPy ({error}). Check with nvidia-smi."
        ) from error
    if not 0 <= index < count:
        raise DeviceError(f"There is no GPU {index}: CUDA sees {count}, numbered from 0.")
    properties = runtime.getDeviceProperties(index)
    card = Card(
        name=properties["name"].decode(),
        architecture=10 * properties["major"] + properties["minor"],
        multiprocessors=properties["multiProcessorCount"],
        shared_bytes=properties["sharedMemPerBlockOptin"],
    )
    if card.architecture < _OLDEST_ARCHITECTURE:
        raise DeviceError(
            f"{card.name} is sm_{card.architecture}, but the kernels need "
            f"sm_{_OLDEST_ARCHITECTURE} (Turing) or newer."
        )
    return card
