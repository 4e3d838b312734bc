"""Checks and converts the inputs of a run, and its `out=` buffers."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from graphdsl.backends.interface import is_gpu_array
from graphdsl.backends.overlap import overlaps_itself
from graphdsl.errors import ArgumentError, ArgumentTypeError, OutOfMemoryError, ShapeError
from graphdsl.graph.arguments import as_array, shared_array
from graphdsl.graph.records import Source
from graphdsl.ir.shapes import describe
from graphdsl.ir.tensor import Array, DType, is_float
from graphdsl.runtime.binding import as_buffer


def as_input(source: Source, data: Any, gpu_array_type: type | None) -> Any:
    """Return `data` as a host array of the input's type. A GPU array is only checked."""
    kind, dtype = type(data), source.buffer.dtype
    if kind is np.ndarray and data.dtype is dtype and source.desc.strides is None:
        flags = data.flags
        if flags.c_contiguous and flags.aligned:
            return data
    elif kind is gpu_array_type and data.dtype is dtype:
        return data
    what = f"the input {source.name!r}"
    if gpu_array_type and not isinstance(data, np.ndarray) and is_gpu_array(data):
        _expect_type(data, dtype, what)
        return data
    if source.desc.strides is not None:
        return as_buffer(source, data, copy=False)
    array = as_array(data, what)
    if is_float(array.dtype) and not is_float(dtype):
        raise ArgumentTypeError(f"{what} is {dtype}, but was given {array.dtype} data")
    return array if array.dtype == dtype else as_array(array, what, dtype)


def allocate(shape: tuple[int, ...], dtype: DType) -> Array:
    try:
        return np.empty(shape, dtype)
    except (MemoryError, ValueError):  # NumPy raises the second when the size itself overflows.
        size = math.prod(shape) * dtype.itemsize
        raise OutOfMemoryError(
            f"there is no room for a result {dtype}{describe(shape)}, which needs {size:,} bytes"
        ) from None


def by_position(out: Any, names: Sequence[str]) -> list[Any]:
    """Return the `out=` argument as a list, with a buffer or None for each output."""
    if len(names) == 1 and hasattr(out, "__dlpack__"):
        return [out]
    if isinstance(out, Mapping):
        if unknown := [name for name in out if name not in names]:
            raise ArgumentError(f"out= names {unknown}, but the outputs are {list(names)}")
        return [out.get(name) for name in names]
    buffers = list(out) if isinstance(out, tuple | list) else [out]
    if len(buffers) != len(names):
        raise ArgumentError(f"out= has {len(buffers)} buffers, but the outputs are {list(names)}")
    return buffers


def as_destination(
    buffer: Any,
    name: str,
    output: tuple[tuple[int, ...], DType],
    others: Sequence[Any],
    gpu_array_type: type | None,
) -> Any:
    """Check an `out=` buffer against its output, and return it as a GPU array or a NumPy view.

    A host buffer must not overlap `others`. The CUDA back end checks that for GPU arrays.
    """
    shape, dtype = output
    if type(buffer) is np.ndarray or not (gpu_array_type and is_gpu_array(buffer)):
        buffer = _host_view(buffer, name)
        for other in others:
            if isinstance(other, np.ndarray) and np.shares_memory(buffer, other):
                raise ArgumentError(f"{_title(name)} overlaps an input or another output")
    if buffer.dtype is not dtype:
        _expect_type(buffer, dtype, _title(name))
    if tuple(buffer.shape) != shape:
        raise ShapeError(f"{_title(name)} is {describe(buffer.shape)}, not {describe(shape)}")
    return buffer


def _title(name: str) -> str:
    return f"the out= buffer for {name!r}"


def _host_view(buffer: Any, name: str) -> Any:
    if type(buffer) is not np.ndarray:
        if is_gpu_array(buffer) or not hasattr(buffer, "__dlpack__"):
            raise ArgumentTypeError(
                f"{_title(name)} must be an array that this device can write to"
            )
        try:
            # PyTorch refuses to share a tensor that records gradients.
            buffer = shared_array(buffer.detach() if hasattr(buffer, "detach") else buffer)
        except (TypeError, ValueError, RuntimeError) as error:
            raise ArgumentTypeError(f"{_title(name)} cannot be written to: {error}") from None
    flags = buffer.flags
    if not flags.writeable:
        raise ArgumentError(f"{_title(name)} is read-only")
    if not flags.c_contiguous and overlaps_itself(buffer):
        raise ArgumentError(f"{_title(name)} overlaps itself, as its strides are {buffer.strides}")
    return buffer


def _expect_type(array: Any, dtype: DType, what: str) -> None:
    if array.dtype is not dtype and not _is_same_type(array.dtype, dtype):
        raise ArgumentTypeError(f"{what} must be {dtype}, not {array.dtype}")


@functools.lru_cache(typed=True)
def _is_same_type(given: object, dtype: DType) -> bool:
    """Compare a NumPy or PyTorch type by name. It is cached, as naming one takes microseconds."""
    return str(given).removeprefix("torch.") == dtype.name
