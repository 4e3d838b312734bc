"""NumPy's functions that make a tensor: like another one, or in the graph that `like=` names.

Their sizes may be symbolic. Where NumPy's default type is float64, theirs is float32.
"""

import functools
import math
from typing import Any

import numpy as np

from graphdsl.errors import ArgumentError
from graphdsl.graph.arguments import as_array, as_dtype, as_integer, as_number, as_size
from graphdsl.ir.index import Index, Symbolic, ceil_divide, maximum
from graphdsl.ir.tensor import FLOAT32, FLOAT64, INT64, DType, is_float
from graphdsl.numpy_api.bounds import as_offset
from graphdsl.numpy_api.dispatch import implements
from graphdsl.numpy_api.operands import as_floats, as_operand, as_type, counting, filled, listed
from graphdsl.numpy_api.views import expand_dims, moveaxis
from graphdsl.ops import library as ops
from graphdsl.ops.core.expression import Expression, scope_of, tensor_of
from graphdsl.ops.core.promotion import float_beside
from graphdsl.ops.tracing import as_expression, builder_for


def _real_type(dtype: Any) -> DType:
    """Return a `dtype` argument's type. NumPy passes on None or `float` if there was none."""
    return FLOAT32 if dtype is None or dtype is float else as_dtype(dtype)


@implements("asarray", "asanyarray", "ascontiguousarray", "array")
def _asarray(a: Any, dtype: Any = None, *, like: Expression) -> Expression:
    if isinstance(a, Symbolic):
        return filled(like, (), INT64 if dtype is None else dtype, a)
    if isinstance(a, list | tuple) and any(isinstance(x, Expression | Symbolic) for x in a):
        return ops.join([_asarray(x, dtype, like=like)[None] for x in a], 0)
    if isinstance(a, Expression):
        return as_type(a, dtype)
    array = as_array(a, "the array")
    if dtype is None:
        dtype = FLOAT32 if is_float(array.dtype) and array.itemsize > 4 else array.dtype
    return as_expression(array.astype(as_dtype(dtype)), [like], as_dtype(dtype))


@implements("full")
def _full(shape: Any, fill_value: Any, dtype: Any = None, *, like: Expression) -> Expression:
    return ops.broadcast_to(_asarray(fill_value, dtype, like=like), listed(shape))


@implements("full_like")
def _full_like(
    a: Expression, fill_value: Any, dtype: Any = None, *, shape: Any = None
) -> Expression:
    dtype = a.dtype if dtype is None else dtype
    return _full(a.shape if shape is None else shape, fill_value, dtype, like=a)


def _uniform(value: int, /, shape: Any, dtype: Any = None, *, like: Expression) -> Expression:
    return filled(like, listed(shape), _real_type(dtype), value)


def _uniform_like(
    value: int, /, a: Expression, dtype: Any = None, *, shape: Any = None
) -> Expression:
    sizes = a.shape if shape is None else listed(shape)
    return filled(a, sizes, a.dtype if dtype is None else dtype, value)


implements("zeros", "empty")(functools.partial(_uniform, 0))
implements("ones")(functools.partial(_uniform, 1))
implements("zeros_like", "empty_like")(functools.partial(_uniform_like, 0))
implements("ones_like")(functools.partial(_uniform_like, 1))


@implements("eye")
def _eye(N: Any, M: Any = None, k: Any = 0, dtype: Any = None, *, like: Expression) -> Expression:
    shape = [N, N if M is None else M]
    return ops.diagonal_matrix(builder_for(like), shape, _real_type(dtype), as_offset(k, "k"))


@implements("identity")
def _identity(n: Any, dtype: Any = None, *, like: Expression) -> Expression:
    return _eye(n, dtype=dtype, like=like)


@implements("tri")
def _tri(N: Any, M: Any = None, k: Any = 0, dtype: Any = None, *, like: Expression) -> Expression:
    ones = _uniform(1, [N, N if M is None else M], dtype, like=like)
    return ops.lower_triangle(ones, as_offset(k, "k"))


@implements("arange")
def _arange(
    start: Any = None, stop: Any = None, step: Any = None, dtype: Any = None, *, like: Expression
) -> Expression:
    start, stop = (0, start) if stop is None else (0 if start is None else start, stop)
    bounds = start, stop, step = start, stop, 1 if step is None else step
    if not isinstance(step, Expression) and step == 0:
        raise ArgumentError("the step cannot be 0")
    if any(isinstance(x, Expression) for x in bounds):
        return _range_from_data(bounds, dtype, like)
    if all(isinstance(x, int | np.integer | Symbolic) for x in bounds):
        step = as_integer(step, "step")
        span = (as_size(stop, "stop") - as_size(start, "start")) * (1 if step > 0 else -1)
        count, natural = maximum(ceil_divide(span, abs(step)), 0), INT64
    else:
        start, stop, step = (as_number(x, "each bound of a range of floats") for x in bounds)
        count, natural = max(math.ceil((stop - start) / step), 0), FLOAT32
    dtype = natural if dtype is None else _real_type(dtype)
    return ops.fill_value_sequence(builder_for(like), [count], dtype, start, step)


def _range_from_data(bounds: tuple[Any, ...], dtype: Any, like: Expression) -> Expression:
    """Return `arange` of bounds that are expressions. Equal bounds give one size from data."""
    floats = [x.dtype for x in bounds if isinstance(x, Expression) and is_float(x.dtype)]
    is_real = floats or any(isinstance(x, float | np.floating) for x in bounds)
    wide = FLOAT64 if is_real else INT64  # NumPy counts the steps in float64.
    start, stop, step = (_asarray(x, wide, like=like).reshape(()) for x in bounds)

    def count() -> Index:
        steps = ops.ceil((stop - start) / step) if is_real else -((start - stop) // step)
        is_endless = (step == 0) | (steps != steps)
        return ops.size_from(ops.where(is_endless, -1, ops.maximum(steps, 0).astype(INT64)))

    key = (tensor_of(x) if isinstance(x, Expression) else repr(x) for x in bounds)
    size = scope_of(like).graph.once(("range", *key), count)
    natural = float_beside(floats) if is_real else INT64
    values = start + counting(like, size, wide) * step
    return as_type(values, natural if dtype is None else _real_type(dtype))


@implements("linspace")
def _linspace(
    start: Expression,
    stop: Expression,
    num: Any = 50,
    endpoint: bool = True,
    *,
    dtype: Any = None,
    axis: int = 0,
) -> Expression:
    real, (first, last) = as_floats(start, stop)
    span = last - first
    steps = expand_dims(counting(span, num, span.dtype), range(1, span.ndim + 1))
    parts = as_operand(maximum(as_size(num, "num") - endpoint, 1), [span])
    points = ops.where(steps == parts, last, first + steps * (span / parts))
    if dtype is not None and as_dtype(dtype).kind in "iu":
        points = ops.floor(points)
    return moveaxis(as_type(points, real if dtype is None else dtype), 0, axis)
