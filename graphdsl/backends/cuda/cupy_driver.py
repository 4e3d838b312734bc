"""A real GPU as a `Driver`. This file and cupy_stream.py make every call into CuPy.

Memory comes from CuPy's pool, which may hand it out again the moment that it is dropped. So keep
each `Memory` until the streams that use it have been synchronized, and synchronize before handing
the result of `as_array` to anyone: other libraries do not know about these streams.
"""

import functools
import importlib
import os
import threading
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass
from typing import Any

from numpy.typing import DTypeLike

from graphdsl.backends.cuda.cupy_stream import CupyStream
from graphdsl.backends.cuda.driver import Card, KernelText, Memory
from graphdsl.errors import ArgumentTypeError, DeviceError, OutOfMemoryError

_INSTALL_ADVICE = (
    'In a checkout of graphdsl, run `pip install ".[cuda12]"` or `pip install ".[cuda13]"`, '
    "whichever matches the CUDA version that nvidia-smi shows."
)
_OLDEST_ARCHITECTURE = 75
_DEFAULT_SHARED_BYTES = 48 * 1024
_SPEEDS = "cudaDevAttrClockRate", "cudaDevAttrMemoryClockRate", "cudaDevAttrGlobalMemoryBusWidth"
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


class _Current:
    """Makes a GPU the calling thread's for a while, and translates CuPy's errors.

    Every run enters several, and a generator around CuPy's `Device` costs much more.
    """

    __slots__ = ("_driver", "_previous")

    def __init__(self, driver: "CupyDriver") -> None:
        self._driver = driver

    def __enter__(self) -> None:
        driver = self._driver
        try:
            self._previous = driver.runtime.getDevice()
            if self._previous != driver.index:
                driver.runtime.setDevice(driver.index)
        except driver.runtime.CUDARuntimeError as error:
            raise DeviceError(f"{driver.card.name} cannot be used: {error}") from error

    def __exit__(self, kind: object, error: BaseException | None, traceback: object) -> None:
        driver = self._driver
        if self._previous != driver.index:
            driver.runtime.setDevice(self._previous)
        if error is None:
            return
        cuda = driver.cupy.cuda
        if isinstance(error, cuda.memory.OutOfMemoryError):
            raise OutOfMemoryError(f"{driver.card.name} is out of memory: {error}") from error
        if isinstance(error, cuda.runtime.CUDARuntimeError | cuda.driver.CUDADriverError):
            raise DeviceError(f"{driver.card.name} failed: {error}") from error


class CupyDriver:
    """The GPU with a given index. See `Driver` for the meaning of each method."""

    clock = "CUDA events"

    def __init__(self, index: int = 0) -> None:
        self.cupy = _import_cupy()
        self.runtime, self.index = self.cupy.cuda.runtime, index
        self.thread = threading.local()
        """Its `queue` is the caller's stream, while this thread puts work straight into one."""
        self.card = _find_card(self.cupy, index)
        try:
            self.cupy.cuda.nvrtc.getVersion()
        except (ImportError, OSError, RuntimeError) as error:
            raise DeviceError(f"CuPy cannot load NVRTC ({error}). {_INSTALL_ADVICE}") from error

    def current(self) -> _Current:
        return _Current(self)

    def speeds(self) -> tuple[float, float]:
        with self.current():
            clock, memory_clock, bits = (
                self.runtime.deviceGetAttribute(getattr(self.runtime, name), self.index)
                for name in _SPEEDS
            )
        # Clocks are in kilohertz, and memory moves data on both edges of its own.
        return 1000 * clock, 2000 * memory_clock * bits / 8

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
            if (stream := cuda.get_current_stream()) is not getattr(self.thread, "queue", None):
                stream.synchronize()
        return _Memory(pointer)

    def as_array(self, memory: Memory, shape: tuple[int, ...], dtype: DTypeLike) -> Any:
        if not isinstance(memory, _Memory):
            raise ArgumentTypeError("as_array needs memory from this driver's allocate.")
        with self.current():
            return self.cupy.ndarray(shape, dtype, memory.pointer)

    def create_stream(self) -> CupyStream:
        return CupyStream(self)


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
