"""Checks the arrays that a model is called with, and those that it is asked to fill."""

import functools
import math
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from graphdsl.backends.interface import Call, is_gpu_array
from graphdsl.errors import ArgumentError, ArgumentTypeError, OutOfMemoryError, ShapeError
from graphdsl.graph.arguments import as_array
from graphdsl.graph.records import Source
from graphdsl.ir.shapes import describe
from graphdsl.ir.tensor import Array, DType
from graphdsl.runtime.binding import as_buffer


def as_input(source: Source, data: Any, takes_gpu_arrays: bool) -> Any:
    """A packed host array of the input's type, or a GPU array just as it was given."""
    dtype = source.buffer.dtype
    if type(data) is np.ndarray and data.dtype is dtype and source.desc.strides is None:
        flags = data.flags
        if flags.c_contiguous and flags.aligned:
            return data
    what = f"the input {source.name!r}"
    if takes_gpu_arrays and not isinstance(data, np.ndarray) and is_gpu_array(data):
        _expect_type(data, dtype, what)
        return data
    if source.desc.strides is not None:
        return as_buffer(source, data, copy=False)
    array = as_array(data, what)
    if array.dtype.kind == "f" and dtype.kind != "f":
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
    """The `out=` argument as one buffer or None for each output."""
    if type(out) is np.ndarray and len(names) == 1:
        return [out]
    if isinstance(out, Mapping):
        if unknown := [name for name in out if name not in names]:
            raise ArgumentError(f"out= names {unknown}, but the outputs are {list(names)}")
        return [out.get(name) for name in names]
    buffers = list(out) if isinstance(out, tuple | list) else [out]
    if len(buffers) != len(names):
        raise ArgumentError(f"out= has {len(buffers)} buffers, but the outputs are {list(names)}")
    return buffers


def as_destinations(
    buffers: Sequence[Any], names: Sequence[str], call: Call, inputs: Sequence[Any], gpu: bool
) -> list[Any]:
    """Each buffer as a GPU array or a NumPy view, once it is known to fit and to be alone.

    `inputs` include the caller's own arrays, so that an overlap is refused even where a layout
    or a type happens to need a copy.
    """
    destinations: list[Any] = []
    for buffer, name, (shape, dtype) in zip(buffers, names, call.outputs, strict=True):
        if buffer is not None:
            what = f"the out= buffer for {name!r}"
            if not (gpu and is_gpu_array(buffer)):
                buffer = _host_view(buffer, what)
                for other in (*inputs, *destinations):
                    if isinstance(other, np.ndarray) and np.shares_memory(buffer, other):
                        raise ArgumentError(f"{what} overlaps an input or another output")
            _expect_type(buffer, dtype, what)
            if tuple(buffer.shape) != shape:
                raise ShapeError(f"{what} is {describe(buffer.shape)}, not {describe(shape)}")
        destinations.append(buffer)
    return destinations


def is_direct(view: Any, stays_on_gpu: bool) -> bool:
    """Whether a runner can be given this destination as it is."""
    if isinstance(view, np.ndarray):
        return bool(view.flags.c_contiguous and view.flags.aligned)
    return view is not None or stays_on_gpu


def _host_view(buffer: Any, what: str) -> Any:
    is_plain = type(buffer) is np.ndarray
    if not is_plain and (is_gpu_array(buffer) or not hasattr(buffer, "__dlpack__")):
        raise ArgumentTypeError(f"{what} must be an array that this device can write to")
    view = np.asarray(buffer)
    if not view.flags.writeable:
        raise ArgumentError(f"{what} is read-only")
    if not view.flags.c_contiguous and _repeats_elements(view):
        raise ArgumentError(f"{what} overlaps itself, as its strides are {view.strides}")
    return view


def _repeats_elements(view: Array) -> bool:
    """Two elements that coincide first differ along some axis, and can be moved to its start."""
    parts = (view[(0,) * axis] for axis in range(view.ndim))
    return any(np.shares_memory(part[:1], part[1:]) for part in parts)


def _expect_type(array: Any, dtype: DType, what: str) -> None:
    if array.dtype is not dtype and not _is_same_type(array.dtype, dtype):
        raise ArgumentTypeError(f"{what} must be {dtype}, not {array.dtype}")


@functools.lru_cache(typed=True)
def _is_same_type(given: object, dtype: DType) -> bool:
    """Remembered, as NumPy takes microseconds to name a type."""
    return str(given).removeprefix("torch.") == dtype.name
