"""Type promotion. The rules are NumPy's, except that nothing becomes float64 by accident.

In these functions, `beside` lists the types of the expressions among an operator's operands.
"""

from typing import Any

import numpy as np

from graphdsl.errors import ArgumentTypeError
from graphdsl.ir.tensor import (
    BOOL,
    FLOAT32,
    INT32,
    INT64,
    Array,
    DType,
    computed_as,
    is_float,
    is_narrow_float,
)

VIEWS = frozenset(["broadcast_to", "reshape", "slice", "split", "subscript", "transpose"])
"""The operators after which a float64 weight still takes the type of the operands beside it."""


def common_type(*dtypes: DType) -> DType:
    """Promote as NumPy does, except that an integer with a float gives float32, not float64.

    So does float16 with bfloat16, as neither holds the other.
    """
    if len(set(filter(is_narrow_float, dtypes))) > 1:
        dtypes = tuple(map(computed_as, dtypes))
    if any(is_float(dtype) for dtype in dtypes):
        dtypes = tuple(FLOAT32 if dtype.kind in "iu" else dtype for dtype in dtypes)
    return np.result_type(*dtypes)


def number_type(*dtypes: DType) -> DType:
    """Promote for arithmetic, in which bools alone become int32."""
    dtype = common_type(*dtypes)
    return INT32 if dtype == BOOL else dtype


def total_type(dtype: DType) -> DType:
    """Return the type of a sum or a product. Bools and integers under 32 bits widen to 64."""
    if is_float(dtype) or dtype.itemsize >= INT32.itemsize:
        return dtype
    return np.dtype(np.uint64) if dtype.kind == "u" else INT64


def float_type(*dtypes: DType) -> DType:
    """Promote for a function of real numbers, in which integers alone become float32."""
    return common_type(*dtypes) if any(is_float(dtype) for dtype in dtypes) else FLOAT32


def bits_type(*dtypes: DType) -> DType:
    """Promote for an operation on bits, which refuses floats."""
    dtype = common_type(*dtypes)
    if is_float(dtype):
        found = " and ".join(map(str, dtypes))
        raise ArgumentTypeError(f"it needs integers or bools that share a type, but got {found}")
    return dtype


def types_beside(parameter: str, beside: list[DType]) -> list[DType]:
    """Return `beside` for one parameter. Some take integers, whatever the type of the data."""
    if parameter == "iou_threshold":  # It is compared with a ratio, which is never narrow.
        return list(map(computed_as, beside))
    of_integers = "indices", "lengths", "zero_point", "seed", "boxes_per_class"
    return [INT64] if parameter.endswith(of_integers) else beside


def float_beside(beside: list[DType]) -> DType:
    """Return the type for a float number or array: the expressions' float type, or float32."""
    return float_type(*(dtype for dtype in beside if is_float(dtype)))


def size_type(beside: list[DType]) -> DType:
    """Return the type for a symbolic size: the expressions' type, or int64 for narrow integers."""
    if any(is_float(dtype) for dtype in beside):
        return float_beside(beside)
    dtype = number_type(*beside)
    return dtype if dtype.itemsize >= INT32.itemsize else INT64


def operand_type(given: Any, array: Array, beside: list[DType]) -> DType:
    """Return the type for a number or an array. `array` is `given` as NumPy reads it."""
    if is_float(array.dtype) or (array.ndim == 0 and any(is_float(x) for x in beside)):
        return float_beside(beside)
    dtype = number_type(*beside)
    if isinstance(given, int) and not isinstance(given, bool) and not is_float(dtype):
        limits = np.iinfo(dtype)
        if limits.min <= given <= limits.max:
            return dtype
    return array.dtype
