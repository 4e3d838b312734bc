"""Tensors and their element types."""

import functools
from dataclasses import dataclass
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from graphdsl.ir.index import Shape
from graphdsl.ir.shapes import describe

DType: TypeAlias = np.dtype[Any]
Array: TypeAlias = NDArray[Any]

BOOL: DType = np.dtype(np.bool_)
INT32: DType = np.dtype(np.int32)
INT64: DType = np.dtype(np.int64)
UINT16: DType = np.dtype(np.uint16)
UINT32: DType = np.dtype(np.uint32)
UINT64: DType = np.dtype(np.uint64)
FLOAT16: DType = np.dtype(np.float16)
FLOAT32: DType = np.dtype(np.float32)
FLOAT64: DType = np.dtype(np.float64)


@functools.cache
def bfloat16() -> DType:
    """Return the type. It is no constant because ml_dtypes takes longer to import than NumPy."""
    import ml_dtypes

    dtype: DType = np.dtype(ml_dtypes.bfloat16)
    return dtype


def is_bfloat16(dtype: DType) -> bool:
    return dtype.type.__name__ == "bfloat16"


def is_float(dtype: DType) -> bool:
    """Whether this is a float type. `dtype.kind` cannot tell, as it is "V" for bfloat16."""
    return dtype.kind == "f" or is_bfloat16(dtype)


def is_byte(dtype: DType) -> bool:
    """Whether this is int8 or uint8, the types of quantised tensors."""
    return dtype.kind in "iu" and dtype.itemsize == 1


def is_narrow_float(dtype: DType) -> bool:
    """Whether this is float16 or bfloat16: a storage format, which a load widens to float32."""
    return dtype.itemsize == 2 and is_float(dtype)


def computed_as(dtype: DType) -> DType:
    """Return the type that arithmetic on `dtype` is done in: float32 for a narrow float."""
    return FLOAT32 if is_narrow_float(dtype) else dtype


@dataclass(frozen=True, eq=False)
class Tensor:
    """A value in a graph. Two tensors are the same only if they are one object."""

    name: str
    shape: Shape
    dtype: DType

    def __repr__(self) -> str:
        return f"{self.name}: {self.dtype}{describe(self.shape)}"
