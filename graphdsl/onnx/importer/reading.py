"""Reads ONNX files, with their external data, and the tensors in them."""

import os
from pathlib import Path
from typing import Any

import numpy as np
import onnx
from google.protobuf.message import DecodeError  # type: ignore[import-untyped]
from onnx import ModelProto, SparseTensorProto, TensorProto

import graphdsl.limits as limits
from graphdsl.errors import ArgumentError, ArgumentTypeError, ShapeError, UnsupportedError
from graphdsl.files import quote_start, read_bytes
from graphdsl.ir.tensor import Array, DType, bfloat16

_DTYPES: dict[int, DType] = {
    TensorProto.BOOL: np.dtype("bool"),
    TensorProto.FLOAT16: np.dtype("float16"),
    TensorProto.BFLOAT16: bfloat16(),
    TensorProto.FLOAT: np.dtype("float32"),
    TensorProto.DOUBLE: np.dtype("float64"),
    **{
        TensorProto.DataType.Value(name.upper()): np.dtype(name)
        for bits in (8, 16, 32, 64)
        for name in (f"int{bits}", f"uint{bits}")
    },
}
NIBBLES: dict[int, DType] = {
    TensorProto.INT4: np.dtype("int8"),
    TensorProto.UINT4: np.dtype("uint8"),
}
"""The 4-bit types, each with the type that holds its values in a builder."""


def read_model(source: Any) -> tuple[ModelProto, Path | None]:
    """Read a path, bytes or a `ModelProto`, and return the model and its path, if it has one.

    The path is the `origin` that `read_tensor` needs to find external data.
    """
    if isinstance(source, ModelProto):
        if not source.HasField("graph"):
            raise ArgumentError("the ModelProto has no graph")
        return source, None
    if isinstance(source, bytes | bytearray | memoryview):
        return _parse(bytes(source), "the data"), None
    if not isinstance(source, str | os.PathLike):
        found = type(source).__name__
        raise ArgumentTypeError(f"an ONNX model is a path, bytes or a ModelProto, not {found}")
    path = Path(source)
    return _parse(read_bytes(path), str(path)), path.absolute()


def element_type(code: int) -> DType:
    """Return the NumPy type for a `TensorProto.DataType`."""
    if code not in _DTYPES:
        known = code in TensorProto.DataType.values()
        name = TensorProto.DataType.Name(code).lower() if known else code
        raise UnsupportedError(f"the element type {name} is not supported")
    return _DTYPES[code]


def holding_type(code: int) -> DType:
    """Like `element_type`, but a 4-bit type gives the 8-bit one that holds its values."""
    return NIBBLES[code] if code in NIBBLES else element_type(code)


def is_nibbles(array: object) -> bool:
    """Whether this is an array of `ml_dtypes`' 4-bit integers, as `read_tensor` may give."""
    return isinstance(array, np.ndarray) and array.dtype.name in ("int4", "uint4")


def as_bytes(nibbles: Array) -> Array:
    return nibbles.astype(nibbles.dtype.name.replace("4", "8"))


def read_tensor(tensor: TensorProto | SparseTensorProto, origin: Path | None) -> Array:
    """Return a tensor's values as a dense array. `origin` is the path of the model's file."""
    if len(tensor.dims) > limits.RANK:
        raise ShapeError(f"a tensor has {len(tensor.dims):,} axes, but the limit is {limits.RANK}")
    if min(tensor.dims, default=0) < 0:
        raise ShapeError(f"a tensor's sizes {list(tensor.dims)} must not be negative")
    if isinstance(tensor, SparseTensorProto):
        return _densify(tensor, origin)
    dtype = holding_type(tensor.data_type)
    try:
        if tensor.data_location != TensorProto.EXTERNAL:
            return onnx.numpy_helper.to_array(tensor)
        return _read_external(tensor, dtype, origin)
    except (OSError, ValueError, OverflowError, RuntimeError) as error:
        raise ArgumentError(f"cannot read the tensor {tensor.name!r}: {error}") from None


def _parse(data: bytes, what: str) -> ModelProto:
    model = ModelProto()
    try:
        model.ParseFromString(data)
        if model.HasField("graph"):
            return model
    except DecodeError:
        pass
    raise ArgumentError(f"{what} is damaged, cut short or not an ONNX model: {quote_start(data)}")


def _read_external(tensor: TensorProto, dtype: DType, origin: Path | None) -> Array:
    entries = {entry.key: entry.value for entry in tensor.external_data}
    location = entries.get("location", "")
    if origin is None:
        raise ValueError(f"its data is in the file {location!r}, so give the model as a path")
    # A model is often a stranger's, and must not be able to copy the user's files into a weight.
    # Where the model is itself a link, as in a download cache, its real folder counts as well.
    folder = origin.parent.resolve()
    path = (folder / location).resolve()
    if not (path.is_relative_to(folder) or path.parent == origin.resolve().parent):
        raise ValueError(f"its data file {location!r} lies outside the model's folder")
    if not path.is_file():
        raise ValueError(f"its data file {location!r} is not in {folder}")
    count, offset = int(np.prod(tensor.dims, dtype=object)), int(entries.get("offset", 0))
    size = (count + 1) // 2 if tensor.data_type in NIBBLES else count * dtype.itemsize
    if int(entries.get("length", size)) != size:
        raise ValueError(f"it needs {size} bytes, but its length is given as {entries['length']}")
    if min(offset, size) < 0 or offset + size > path.stat().st_size:
        raise ValueError(f"its data file {location!r} has no {size} bytes at offset {offset}")
    if tensor.data_type in NIBBLES:
        data = np.fromfile(path, np.uint8, size, offset=offset).tobytes()
        inline = TensorProto(dims=tensor.dims, data_type=tensor.data_type, raw_data=data)
        return onnx.numpy_helper.to_array(inline)
    return np.fromfile(path, dtype.newbyteorder("<"), count, offset=offset).reshape(tensor.dims)


def _densify(sparse: SparseTensorProto, origin: Path | None) -> Array:
    values, places = read_tensor(sparse.values, origin), read_tensor(sparse.indices, origin)
    try:
        dense = np.zeros(tuple(sparse.dims), values.dtype)
        if places.ndim == 1:
            dense.reshape(-1)[places] = values
        else:
            dense[tuple(places.T)] = values
    except (IndexError, ValueError) as error:
        raise ArgumentError(f"cannot read the tensor {sparse.values.name!r}: {error}") from None
    return dense
