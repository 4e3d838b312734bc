"""Host memory for kernels."""

import numpy as np

from graphdsl.errors import OutOfMemoryError
from graphdsl.ir.tensor import Array

CACHE_LINES = 128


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
    return array.ctypes.data
