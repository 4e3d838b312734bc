"""What the CUDA back end needs from a GPU. CuPy and the simulator each provide it."""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager
from dataclasses import dataclass
from types import SimpleNamespace
from typing import Any, NamedTuple, Protocol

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
    """Device memory, aligned to 16 bytes at least, which lives as long as this object."""

    @property
    def address(self) -> int: ...


class Region(NamedTuple):
    """Where a caller's GPU array lies. It keeps the array alive."""

    array: Any
    """Of the driver's own kind."""
    address: int
    size: int
    is_direct: bool
    """Whether kernels can use it as `Memory`: it is packed, aligned and on this card."""

    def overlaps(self, other: "Region") -> bool:
        if self.is_direct and other.is_direct:
            end = min(self.address + self.size, other.address + other.size)
            return max(self.address, other.address) < end
        return bool(
            self.size and other.size and np.shares_memory(self._outline(), other._outline())
        )

    def _outline(self) -> NDArray[Any]:
        """A host array at the same addresses, for NumPy to reason about and never to read."""
        array = self.array
        layout = {"shape": array.shape, "strides": array.strides, "typestr": array.dtype.str}
        interface = {**layout, "data": (self.address, True), "version": 3}
        return np.asarray(SimpleNamespace(__array_interface__=interface))


class Stream(Protocol):
    """A queue of work, used by one thread at a time."""

    def upload(self, address: int, array: NDArray[Any]) -> None:
        """Queue a copy of a C-contiguous array, which may be changed as soon as this returns."""

    def download(self, array: NDArray[Any], address: int) -> None:
        """Fill a C-contiguous array once the work queued so far is done, and wait for that."""

    def launch(self, launches: Sequence[Launch]) -> None:
        """Queue kernels one by one."""

    def capture(self, launches: Sequence[Launch]) -> Callable[[], None]:
        """Record kernels as a CUDA graph without running them. Calling the result queues it."""

    def locate(self, array: Any) -> Region:
        """A GPU array (DLPack). If it is direct, what is queued next follows the work on it."""

    def borrow(self, array: Any) -> Memory:
        """The memory of a GPU array (DLPack), ordered after the work that produces it.

        The array is copied only if it is not C-contiguous, not aligned, or on another card.
        """

    def copy_into(self, array: Any, address: int) -> None:
        """Queue a copy of packed device memory into a GPU array (DLPack) of any strides."""

    def time(self, actions: Sequence[Callable[[], None]]) -> list[float]:
        """Call each, wait, and give the seconds that the work that each queued then took."""

    def delay(self, seconds: float) -> None:
        """Queue a pause of about this long."""

    def keep(self, *objects: object) -> None:
        """Hold these until the work queued so far is done, without waiting for it."""

    def inside(self, callers: Any) -> AbstractContextManager[None]:
        """What the block queues follows the work in the caller's stream, and precedes its next."""

    def synchronize(self) -> None:
        """Wait for everything queued."""


def stream_handle(stream: Any) -> int:
    """The `cudaStream_t` of a CuPy, PyTorch or cuda-python stream, or that number itself."""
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
        """What `Stream.time` measures with."""

    def speeds(self) -> tuple[float, float]:
        """The nominal cycles of a multiprocessor in a second, and bytes of memory traffic."""

    def compile(self, kernels: Sequence[KernelText]) -> list[Any]:
        """Compile kernels, in parallel, into functions for `Launch`."""

    def allocate(self, size: int) -> Memory:
        """`size` bytes with undefined contents."""

    def as_array(self, memory: Memory, shape: tuple[int, ...], dtype: DTypeLike) -> Any:
        """A GPU array over memory from `allocate`, which it keeps alive."""

    def create_stream(self) -> Stream: ...
