"""What the families of NumPy's functions share: operands, their types, axes and small tensors."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from graphdsl.errors import ArgumentTypeError, ShapeError
from graphdsl.graph.arguments import as_array, as_axes, as_axis, as_dtype, as_size, is_list
from graphdsl.graph.records import Requirement
from graphdsl.ir.index import Index, Symbolic, expand, high
from graphdsl.ir.shapes import unproven
from graphdsl.ir.tensor import FLOAT64, INT64, DType, computed_as, is_float
from graphdsl.ops import library as ops
from graphdsl.ops.core.expression import Expression, scope_of, tensor_of
from graphdsl.ops.core.operator import is_stored_double, users_line
from graphdsl.ops.core.outputs import expect_not_outputs
from graphdsl.ops.core.promotion import common_type, float_beside, float_type, size_type
from graphdsl.ops.tracing import as_expression, builder_for


def as_operand(value: Any, beside: Sequence[Expression]) -> Expression:
    """Return a number, a size or an array as an expression, typed as an operand beside these."""
    if isinstance(value, Expression):
        tensor_of(value, scope_of(beside[0]))
        return value
    expect_not_outputs(value)
    if isinstance(value, Symbolic):
        return filled(beside[0], (), size_type([x.dtype for x in beside]), value)
    if isinstance(value, list | tuple) and any(isinstance(x, Expression) for x in value):
        return ops.join([as_operand(x, beside)[None] for x in value], 0)
    if type(value) is int and all(x.dtype.kind == "b" for x in beside):
        value = np.asarray(value)  # Beside bools it is an int64, where the operators choose int32.
    return as_expression(value, beside)


def as_array_operand(value: Any, beside: Sequence[Expression]) -> Expression:
    """Like `as_operand`, for a function that makes an array of each argument, as ufuncs do not.

    A Python integer is then an int64, so `np.diff(pixels, prepend=0)` does not wrap as uint8.
    """
    is_wide = type(value) is int and all(not is_float(x.dtype) for x in beside)
    return as_operand(np.asarray(value) if is_wide else value, beside)


def as_indices(value: Any, like: Expression) -> Expression:
    """Return integers in any form as an expression of the graph of `like`."""
    if isinstance(value, Symbolic):
        return filled(like, (), INT64, value)
    if isinstance(value, list | tuple) and any(isinstance(x, Expression | Symbolic) for x in value):
        value = ops.join([as_indices(x, like)[None] for x in value], 0)
    if not isinstance(value, Expression):
        array = as_array(value, "an index")
        value = array if array.size or not isinstance(value, Sequence) else array.astype(INT64)
    if value.dtype.kind not in "iu":
        raise ArgumentTypeError(f"indices must be integers, not {value.dtype}")
    return as_expression(value, [like], value.dtype)


def joint_type(*operands: Expression) -> DType:
    """Return the type in which operands meet. A float64 weight takes the type of the others."""
    others = [x.dtype for x in operands if not is_stored_double(x)] or [FLOAT64]
    return common_type(
        *(float_beside(others) if is_stored_double(x) else x.dtype for x in operands)
    )


def as_type(x: Expression, dtype: Any) -> Expression:
    """Cast `x`, unless it has that type already or `dtype` is None."""
    return x if dtype is None or as_dtype(dtype) == x.dtype else x.astype(as_dtype(dtype))


def as_floats(*operands: Expression) -> tuple[DType, list[Expression]]:
    """Return the type of a real function of these, and each in the type to compute it in."""
    dtype = float_type(joint_type(*operands))
    return dtype, [as_type(x, computed_as(dtype)) for x in operands]


def keeping_bools(result: Expression, *operands: Expression) -> Expression:
    """Give a sum or a product of bools NumPy's type. The operators count them."""
    return as_type(result, bool) if all(x.dtype.kind == "b" for x in operands) else result


def listed(values: Any) -> list[Any]:
    """Return one value, or a sequence of them, as a list."""
    return list(values) if is_list(values) else [values[()] if _is_scalar_array(values) else values]


def _is_scalar_array(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.ndim == 0


def axes_of(axis: Any, rank: int) -> list[int]:
    """Return the axes that an `axis` argument names, which is all of them for None."""
    return list(range(rank)) if axis is None else as_axes(listed(axis), rank)


def along(x: Expression, axis: Any) -> tuple[Expression, int]:
    """Return `x` and one axis of it. For None, that is the only axis of the flattened `x`."""
    return (x.ravel(), 0) if axis is None else (x, as_axis(axis, x.ndim))


def sliced(x: Expression, axis: int, start: Any, stop: Any, step: int | None = None) -> Expression:
    return x[(*[slice(None)] * axis, slice(start, stop, step))]


def window(x: Expression, axis: int, offset: Index, size: Index) -> Expression:
    """Return `size` elements along `axis`, which must be there: it is not clipped like a slice."""
    offsets = [offset if other == axis else 0 for other in range(x.ndim)]
    return ops.slice(x, offsets, [*x.shape[:axis], size, *x.shape[axis + 1 :]], [1] * x.ndim)


def filled(like: Expression, shape: Any, dtype: Any, value: Any) -> Expression:
    return ops.fill_value_constant(builder_for(like), shape, dtype, value)


def counting(like: Expression, count: Any, dtype: Any = INT64) -> Expression:
    """Return `0, 1, ... count - 1`."""
    return ops.fill_value_sequence(builder_for(like), [as_size(count, "a count")], dtype)


def requiring(result: Expression, message: str, *conditions: Index) -> Expression:
    """Return `result`, if each condition is zero or more. Symbolic ones are checked at each run."""
    open_conditions = unproven(map(expand, conditions))
    if any(high(condition) < 0 for condition in open_conditions):
        raise ShapeError(message)
    if open_conditions:
        requirement = Requirement(open_conditions, f"{result.name!r} ({users_line()}): {message}")
        scope_of(result).graph.require(tensor_of(result), requirement)
    return result
