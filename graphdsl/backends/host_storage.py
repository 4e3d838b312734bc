"""Implements `Storage` in host memory, for the back ends that run there."""

import mmap
import sys
from dataclasses import dataclass

import numpy as np

from graphdsl.backends.interface import Rows
from graphdsl.errors import OutOfMemoryError
from graphdsl.ir.tensor import Array

_FEWEST_MAPPED_BYTES = 32 << 10
_ALIGNMENT = 128


@dataclass(frozen=True)
class HostBlock:
    bytes: Array
    address: int


class HostStorage:
    """See `Storage` for the meaning of each method."""

    def allocate(self, size: int) -> HostBlock:
        try:
            memory = _untouched_bytes(size + _ALIGNMENT)
        except (MemoryError, OSError, OverflowError):
            raise OutOfMemoryError(
                f"a state needs a block of {size:,} bytes, which the system refused; use a smaller "
                "batch or profile, or free some memory"
            ) from None
        aligned = memory[-memory.ctypes.data % _ALIGNMENT :][:size]
        return HostBlock(aligned, aligned.ctypes.data)

    def write(self, target: Rows, array: Array) -> None:
        _view(target)[...] = array

    def read(self, array: Array, source: Rows) -> None:
        array[...] = _view(source)

    def copy(self, target: Rows, source: Rows) -> None:
        _view(target)[...] = _view(source)


def _untouched_bytes(size: int) -> Array:
    """Return memory that, if it is large, costs nothing until it is written or once it is freed."""
    if size < _FEWEST_MAPPED_BYTES:
        return np.empty(size, np.uint8)
    pages = mmap.mmap(-1, size, access=mmap.ACCESS_COPY)
    if sys.platform == "linux":  # A huge page would make the room after each row resident.
        pages.madvise(mmap.MADV_NOHUGEPAGE)
    return np.frombuffer(pages, np.uint8)


def _view(rows: Rows) -> Array:
    memory: Array = rows.block.bytes[: rows.count * rows.pitch]
    return memory.reshape(rows.count, rows.pitch)[:, : rows.width]
