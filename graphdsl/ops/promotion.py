"""Which element type mixed operands give. Nothing drifts to float64 unless it was asked for."""

from typing import Any

import numpy as np

from graphdsl.ir.tensor import BOOL, FLOAT32, INT32, Array, DType


def common_type(*dtypes: DType) -> DType:
    """NumPy's rule, except that an integer with a float gives float32 and not float64."""
    if any(dtype.kind == "f" for dtype in dtypes):
        dtypes = tuple(FLOAT32 if dtype.kind in "iu" else dtype for dtype in dtypes)
    return np.result_type(*dtypes)


def number_type(*dtypes: DType) -> DType:
    """The type of arithmetic, in which bools count as 0 and 1."""
    dtype = common_type(*dtypes)
    return INT32 if dtype == BOOL else dtype


def float_type(*dtypes: DType) -> DType:
    dtype = common_type(*dtypes)
    return dtype if dtype.kind == "f" else FLOAT32


def operand_type(given: Any, array: Array, beside: list[DType]) -> DType:
    """The type that a scalar or an array takes when it is an operand beside these expressions."""
    floats = [dtype for dtype in beside if dtype.kind == "f"]
    if floats and (array.dtype.kind == "f" or array.ndim == 0):
        return common_type(*floats)
    if array.dtype.kind == "f":
        return FLOAT32
    if isinstance(given, int) and not isinstance(given, bool):
        dtype = number_type(INT32 if not beside else common_type(*beside))
        limits = np.iinfo(dtype)
        if limits.min <= given <= limits.max:
            return dtype
    return array.dtype
