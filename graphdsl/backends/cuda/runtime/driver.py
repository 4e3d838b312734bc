"""What the CUDA back end needs from a GPU. CuPy and the simulator each provide it."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, Protocol

import numpy as np
from numpy.typing import DTypeLike, NDArray

from graphdsl.errors import ArgumentTypeError

ALIGNMENT = 16


@dataclass(frozen=True)
class Card:
    """The facts about a GPU that kernels are planned around."""

    name: str
    architecture: int
    """The compute capability as one number: 90 for sm_90."""
    multiprocessors: int
    shared_bytes: int
    """The most dynamic shared memory that one block may ask for."""


@dataclass(frozen=True)
class KernelText:
    """A self-contained translation unit with one `extern "C" __global__` function.

    Every parameter of that function is 8 bytes wide: a pointer or a `long long`.
    """

    entry: str
    source: str
    threads: int
    """Threads in a block, along x. A multiple of 32."""
    shared_bytes: int
    """Dynamic shared memory for a block, which the kernel finds at `shared_memory()`."""


@dataclass(frozen=True)
class Launch:
    """One launch of a function that `Driver.compile` returned, on a one-dimensional grid."""

    function: Any
    blocks: int
    arguments: tuple[int, ...]


class Memory(Protocol):
    """Device memory, aligned to 16 bytes at least.

    It goes back to the system when this object is dropped, once the work that is queued is done.
    """

    @property
    def address(self) -> int: ...


@dataclass(slots=True)
class Region:
    """The location of a caller's GPU array, which it keeps alive."""

    array: Any
    """The array, as an instance of `Driver.array_type`."""
    address: int
    nbytes: int
    is_direct: bool
    """Whether kernels can use it as `Memory`: it is packed, aligned and on this card."""

    def overlaps(self, other: "Region") -> bool:
        if not (self.nbytes and other.nbytes):
            return False
        if self.is_direct and other.is_direct:
            return -other.nbytes < other.address - self.address < self.nbytes
        return bool(np.shares_memory(self.outline(), other.outline()))

    def outline(self) -> NDArray[Any]:
        """Return a NumPy array at the same addresses, for overlap tests. It must not be read."""
        array = self.array
        layout = {"shape": array.shape, "strides": array.strides, "typestr": array.dtype.str}
        interface = {**layout, "data": (self.address, True), "version": 3}
        return np.asarray(SimpleNamespace(__array_interface__=interface))


Place = NDArray[Any] | Region | None
"""An array on the host or on a GPU, or an output that is yet to be allocated on the GPU."""


class Stream(Protocol):
    """A queue of work. One thread at a time uses it, inside `Driver.current`."""

    @property
    def is_idle(self) -> bool:
        """Whether all the work of the last run is known to be done."""

    def begin(self, arrays: Sequence[Any], callers: Any = None) -> list[Place]:
        """Start a run on these arrays, and return them with each GPU array as a `Region`.

        What is queued until `end` follows the work that produces the arrays, and earlier runs. It
        goes into the caller's stream if one is given.
        """

    def end(self) -> None:
        """End a run, making the arrays' own streams wait for it. The host waits only if it must."""

    def share(self, size: int) -> tuple[memoryview, int]:
        """Allocate host memory that kernels can write, and return it with its address.

        It lives as long as the stream.
        """

    def upload(self, address: int, array: NDArray[Any]) -> None:
        """Queue a copy of a C-contiguous array, which may be changed as soon as this returns."""

    def download(self, array: NDArray[Any], address: int) -> None:
        """Fill a C-contiguous array once the work queued so far is done, and wait for that."""

    def copy_rows(
        self, target: int, target_pitch: int, source: int, source_pitch: int, width: int, count: int
    ) -> None:
        """Queue a copy of `count` rows of `width` bytes on the device, like `cudaMemcpy2D`."""

    def pack(self, address: int, region: Region) -> None:
        """Queue a copy of a GPU array of any strides, on any card, into packed device memory."""

    def unpack(self, region: Region, address: int) -> None:
        """Queue the reverse of `pack`."""

    def launch(self, launches: Sequence[Launch]) -> None:
        """Queue kernels one by one."""

    def capture(self, launches: Sequence[Launch]) -> Any:
        """Record kernels as a CUDA graph without running them."""

    def replay(self, graph: Any) -> None:
        """Queue what `capture` recorded."""

    def time(self, actions: Sequence[Callable[[], None]]) -> list[float]:
        """Call each action, wait, and return the seconds taken by the work that each one queued."""

    def delay(self, seconds: float) -> None:
        """Queue a pause of about this long."""

    def synchronize(self) -> None:
        """Wait for everything queued."""


def stream_handle(stream: Any) -> int:
    """Return the `cudaStream_t` of a CuPy, PyTorch or cuda-python stream, or of an integer."""
    if protocol := getattr(stream, "__cuda_stream__", None):
        stream = (protocol() if callable(protocol) else protocol)[1]
    handle = getattr(stream, "ptr", getattr(stream, "cuda_stream", stream))
    if not isinstance(handle, int) or isinstance(handle, bool) or handle < 0:
        raise ArgumentTypeError(f"stream must be a CUDA stream or its handle, not {stream!r}")
    return handle


class Driver(Protocol):
    """One GPU."""

    @property
    def card(self) -> Card: ...

    @property
    def clock(self) -> str:
        """A description of the clock that `Stream.time` uses."""

    @property
    def array_type(self) -> type:
        """The class of the GPU arrays that this driver creates."""

    def current(self) -> AbstractContextManager[None]:
        """Make this the calling thread's GPU for a while, and turn its errors into graphdsl's."""

    def speeds(self) -> tuple[float, float]:
        """Return the nominal clock rate in hertz, and the memory bandwidth in bytes a second."""

    def compile(self, kernels: Sequence[KernelText]) -> list[Any]:
        """Compile kernels, in parallel, into functions for `Launch`."""

    def allocate(self, size: int) -> Memory:
        """Allocate `size` bytes with undefined contents."""

    def empty(self, shape: tuple[int, ...], dtype: DTypeLike) -> Region:
        """Allocate a GPU array for the caller to own. Call this inside `current`."""

    def create_stream(self) -> Stream: ...
