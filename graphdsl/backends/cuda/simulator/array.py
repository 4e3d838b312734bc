"""An array in simulated device memory, which stands in for a CuPy or PyTorch one."""

from dataclasses import dataclass
from typing import Any, NoReturn

import numpy as np
from numpy.typing import NDArray

from graphdsl.backends.cuda.simulator.memory import Allocation, device_lock

_DLPACK_CUDA = 2


@dataclass(frozen=True, eq=False)
class SimulatedArray:
    """Like a real GPU array, it refuses to pass for a host one: only `get` reads it."""

    allocation: Allocation
    elements: NDArray[Any]
    """A view of the allocation, for the simulator's own use."""

    @property
    def address(self) -> int:
        return self.elements.ctypes.data

    @property
    def shape(self) -> tuple[int, ...]:
        return self.elements.shape

    @property
    def strides(self) -> tuple[int, ...]:
        return self.elements.strides

    @property
    def dtype(self) -> np.dtype[Any]:
        return self.elements.dtype

    def get(self) -> NDArray[Any]:
        """A copy on the host."""
        with device_lock:
            return self.elements.copy()

    def transpose(self, *axes: int) -> "SimulatedArray":
        return SimulatedArray(self.allocation, self.elements.transpose(*axes))

    def __getitem__(self, key: slice | tuple[slice, ...]) -> "SimulatedArray":
        return SimulatedArray(self.allocation, self.elements[key])

    def __dlpack_device__(self) -> tuple[int, int]:
        return (_DLPACK_CUDA, 0)

    def __dlpack__(self, **options: object) -> NoReturn:
        raise BufferError("A simulated GPU array cannot go to another library. Use .get().")

    def __array__(self, dtype: object = None, copy: object = None) -> NoReturn:
        raise TypeError("A simulated GPU array does not convert to NumPy implicitly. Use .get().")
