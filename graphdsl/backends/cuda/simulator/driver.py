"""The simulator as a `Driver`. Its streams queue nothing: all work is done at once."""

import contextlib
import ctypes
import functools
import math
import os
import threading
import timeit
from collections.abc import Callable, Sequence
from concurrent.futures import ThreadPoolExecutor
from typing import Any, ClassVar

import numpy as np
from numpy.typing import DTypeLike, NDArray

from graphdsl.backends.cuda.runtime.driver import (
    ALIGNMENT,
    Card,
    KernelText,
    Launch,
    Memory,
    Place,
    Region,
    stream_handle,
)
from graphdsl.backends.cuda.simulator.array import SimulatedArray
from graphdsl.backends.cuda.simulator.launcher import SimulatedFunction, run_checked
from graphdsl.backends.cuda.simulator.memory import Allocation, device_bytes, device_lock
from graphdsl.backends.cuda.simulator.toolchain import find_compiler, load_kernel, load_runtime
from graphdsl.errors import ArgumentError, ArgumentTypeError

SIMULATED_CARD = Card(
    name="simulated sm_90", architecture=90, multiprocessors=132, shared_bytes=227 * 1024
)


class SimulatedStream:
    """See `Stream` for the meaning of each method."""

    is_idle = True

    def __init__(self, run: Callable[[Launch], None]) -> None:
        self._run = run

    def begin(self, arrays: Sequence[Any], callers: Any = None) -> list[Place]:
        if callers is not None:
            stream_handle(callers)
        return [x if x is None or isinstance(x, np.ndarray) else _locate(x) for x in arrays]

    def end(self) -> None:
        pass

    def share(self, size: int) -> tuple[memoryview, int]:
        self._shared = Allocation(size)
        return self._shared.bytes.data, self._shared.address

    def upload(self, address: int, array: NDArray[Any]) -> None:
        _expect_contiguous(array)
        with device_lock:
            _device_view(address, array)[...] = array

    def download(self, array: NDArray[Any], address: int) -> None:
        _expect_contiguous(array)
        with device_lock:
            array[...] = _device_view(address, array)

    def copy_rows(
        self, target: int, target_pitch: int, source: int, source_pitch: int, width: int, count: int
    ) -> None:
        def rows(address: int, pitch: int) -> NDArray[np.uint8]:
            memory = device_bytes(address, (count - 1) * pitch + width)
            return np.ndarray((count, width), np.uint8, memory, strides=(pitch, 1))

        with device_lock:
            rows(target, target_pitch)[...] = rows(source, source_pitch)

    def pack(self, address: int, region: Region) -> None:
        self.upload(address, region.array.get())

    def unpack(self, region: Region, address: int) -> None:
        with device_lock:
            region.array.elements[...] = _device_view(address, region.array.elements)

    def launch(self, launches: Sequence[Launch]) -> None:
        for launch in launches:
            self._run(launch)

    def capture(self, launches: Sequence[Launch]) -> Sequence[Launch]:
        return tuple(launches)

    def replay(self, graph: Sequence[Launch]) -> None:
        self.launch(graph)

    def time(self, actions: Sequence[Callable[[], None]]) -> list[float]:
        return [timeit.timeit(action, number=1) for action in actions]

    def delay(self, seconds: float) -> None:
        pass

    def synchronize(self) -> None:
        pass


class SimulatedDriver:
    """A GPU that checks every kernel it runs. See `Driver` for the meaning of each method."""

    clock = "the simulator, on the CPU's clock, which says nothing of a GPU's speed"
    array_type = SimulatedArray

    # Kernels bind to the first runtime that a process loads, so there must be no second.
    _runtime: ClassVar[ctypes.CDLL]
    _runtime_lock = threading.Lock()

    def __init__(self, card: Card = SIMULATED_CARD) -> None:
        self.card = card
        self._compiler = find_compiler()
        with self._runtime_lock:
            if not hasattr(SimulatedDriver, "_runtime"):
                SimulatedDriver._runtime = load_runtime(self._compiler)

    def current(self) -> contextlib.nullcontext[None]:
        return contextlib.nullcontext()

    def speeds(self) -> tuple[float, float]:
        """Return an H100's speeds, since the simulated card is modelled on one."""
        return 1.98e9, 3.35e12

    def compile(self, kernels: Sequence[KernelText]) -> list[Any]:
        distinct = dict.fromkeys((kernel.entry, kernel.source) for kernel in kernels)
        with ThreadPoolExecutor(os.cpu_count()) as pool:
            builds = {key: pool.submit(load_kernel, self._compiler, *key) for key in distinct}
        return [
            SimulatedFunction(kernel, builds[kernel.entry, kernel.source].result())
            for kernel in kernels
        ]

    def allocate(self, size: int) -> Memory:
        return Allocation(size)

    def empty(self, shape: tuple[int, ...], dtype: DTypeLike) -> Region:
        memory = Allocation(math.prod(shape) * np.dtype(dtype).itemsize)
        return _locate(SimulatedArray(memory, np.ndarray(shape, dtype, buffer=memory.bytes)))

    def create_stream(self) -> SimulatedStream:
        return SimulatedStream(functools.partial(run_checked, self._runtime, self.card))


def _device_view(address: int, like: NDArray[Any]) -> NDArray[Any]:
    if like.size == 0:
        return np.empty_like(like)
    return device_bytes(address, like.nbytes).view(like.dtype).reshape(like.shape)


def _expect_contiguous(array: NDArray[Any]) -> None:
    # NumPy would cope, and so hide a call that copies the wrong bytes on a real GPU.
    if not array.flags.c_contiguous:
        raise ArgumentError("A copy to or from the device needs a C-contiguous array.")


def _locate(array: object) -> Region:
    if not isinstance(array, SimulatedArray):
        raise ArgumentTypeError(
            f"The simulator cannot reach the memory of a {type(array).__name__}. "
            "Pass a NumPy array, or an array that the simulator made."
        )
    is_direct = array.elements.flags.c_contiguous and array.address % ALIGNMENT == 0
    return Region(array, array.address, array.elements.nbytes, is_direct)
