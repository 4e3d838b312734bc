"""Host memory for kernels."""

import ctypes

import numpy as np

from graphdsl.errors import OutOfMemoryError
from graphdsl.ir.tensor import Array

CACHE_LINES = 128
_OBJECT_HEADER = object.__basicsize__
_word_at = ctypes.c_ssize_t.from_address


def allocate(size: int) -> Array:
    """Bytes that start a cache line, so that no vector straddles two."""
    try:
        block = np.empty(size + CACHE_LINES, np.uint8)
    except (MemoryError, ValueError):
        raise OutOfMemoryError(
            f"the model needs {size:,} bytes, which the system refused"
        ) from None
    return block[-address(block) % CACHE_LINES :][:size]


def address(array: Array) -> int:
    """`array.ctypes.data`, without the microsecond or two that it takes.

    This is `PyArray_DATA`, which is compiled into every NumPy extension and so cannot move.
    """
    return _word_at(id(array) + _OBJECT_HEADER).value
