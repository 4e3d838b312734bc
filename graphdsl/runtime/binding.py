"""PyDirectML's way to supply data: a `Binding` ties an array to an input or a weight."""

from typing import Any

import numpy as np

from graphdsl.errors import ArgumentError, ShapeError
from graphdsl.graph.arguments import Copy, as_array
from graphdsl.graph.descriptions import TensorDesc
from graphdsl.graph.records import Source
from graphdsl.ir.index import Index, product
from graphdsl.ir.shapes import describe, estimate
from graphdsl.ir.tensor import Array
from graphdsl.ops.core.expression import Expression, scope_of, tensor_of


class TensorData:
    """Holds a copy of anything that NumPy can read as an array."""

    def __init__(self, array: Any) -> None:
        self._array = as_array(array, "TensorData", copy=True)

    def __array__(self, dtype: Any = None, copy: bool | None = None) -> Array:
        return np.array(self._array, dtype, copy=copy)


class Binding:
    """Supplies an input or a weight to `Device.compute`. It copies `data` in the tensor's type."""

    def __init__(self, expr: Expression, data: Any) -> None:
        tensor = tensor_of(expr)
        source = scope_of(expr).graph.source_of(tensor)
        if source is None or source.role not in ("input", "weight"):
            raise ArgumentError(f"only inputs and weights can be bound, and {expr!r} is neither")
        self._source, self._buffer = source, as_buffer(source, data, copy=True, padded=True)


def contents(binding: Binding) -> tuple[Source, Array]:
    return binding._source, binding._buffer


def as_buffer(source: Source, data: Any, *, copy: Copy, padded: bool = False) -> Array:
    """Convert `data` to the type and the shape of the source's buffer.

    It may be flat, or have the tensor's sizes in order of falling stride. Axes of size 1 and
    axes of stride 0 do not count. If the tensor has strides or `padded` is set, flat data may fill
    the whole of DirectML's buffer, which is rounded up to 4 bytes or more.
    """
    what = f"the data for {source.name!r}"
    array = as_array(data, what, source.buffer.dtype, copy=copy)
    sizes, shape = source.desc.sizes, source.buffer.shape
    if not all(isinstance(size, int) for size in shape):
        return array  # Symbols are solved from its shape, which is checked then.
    expected = [size for size in _in_memory_order(source.desc) if size != 1]
    given = [size for size in array.shape if size != 1]
    needed = 0 if 0 in shape else estimate(*shape)
    room = needed
    if padded or source.desc.strides is not None:
        room = estimate(source.desc.total_tensor_size_in_bytes) // array.itemsize
    is_flat = len(given) <= 1 and needed <= array.size <= room
    if not is_flat and (given != expected or array.size != needed):
        mismatch = f"{what} is {describe(array.shape)}, but the tensor is {describe(sizes)}."
        if source.desc.strides is None and sorted(given) == sorted(map(estimate, expected)):
            raise ShapeError(f"{mismatch} Its axes are in another order: transpose one of the two.")
        shaped = f" or as {describe(expected)}" if product(expected) == needed else ""
        raise ShapeError(f"{mismatch} Give {needed} values, flat{shaped}.")
    return array.reshape(-1)[:needed].reshape(shape)  # type: ignore[arg-type]


def _in_memory_order(desc: TensorDesc) -> list[Index]:
    """Return the sizes from the largest stride to the smallest, without the broadcast axes."""
    if desc.strides is None:
        return desc.sizes
    axes = sorted(zip(desc.strides, desc.sizes, strict=True), key=lambda axis: -estimate(axis[0]))
    return [size for stride, size in axes if stride != 0]
