"""NumPy's element-wise functions that are not ufuncs."""

import functools
import math
from typing import Any

import numpy as np

from graphdsl.errors import ArgumentError, ArgumentTypeError
from graphdsl.graph.arguments import as_dtype, as_integer, as_list
from graphdsl.ir.index import high
from graphdsl.ir.tensor import is_float
from graphdsl.numpy_api.dispatch import implements
from graphdsl.numpy_api.operands import as_floats, as_operand, as_type, filled, joint_type
from graphdsl.numpy_api.selection import nonzero
from graphdsl.numpy_api.signals import SHORT_TABLE, never_empty, searchsorted
from graphdsl.ops import library as ops
from graphdsl.ops.core.expression import Expression


@implements("where")
def _where(condition: Any, x: Any = None, y: Any = None, *, like: Expression) -> Any:
    if x is None and y is None:
        return nonzero(as_operand(condition, [like]))
    if x is None or y is None:
        raise ArgumentTypeError("it needs both x and y, or neither")
    return _select([condition], [x], y, like=like)


@implements("select")
def _select(condlist: Any, choicelist: Any, default: Any = 0, *, like: Expression) -> Expression:
    conditions = [as_type(as_operand(x, [like]), bool) for x in as_list(condlist, "condlist")]
    choices = [*as_list(choicelist, "choicelist"), default]
    if not 0 < len(conditions) == len(choices) - 1:
        raise ArgumentError("it needs one choice for each condition, and at least one of them")
    beside = [x for x in choices if isinstance(x, Expression)] or conditions
    *values, result = (as_operand(x, beside) for x in choices)
    for condition, value in reversed(list(zip(conditions, values, strict=True))):
        result = ops.where(condition, value, result)
    return result


@implements("clip")
def _clip(
    a: Expression,
    a_min: Any = None,
    a_max: Any = None,
    out: None = None,
    *,
    min: Any = None,
    max: Any = None,
) -> Expression:
    if (a_min is not None and min is not None) or (a_max is not None and max is not None):
        raise ArgumentError("a bound is given twice")
    least, most = min if a_min is None else a_min, max if a_max is None else a_max
    if a.dtype.kind in "iu":  # A Python integer past the type's range must not widen the result.
        least = None if type(least) is int and least < np.iinfo(a.dtype).min else least
        most = None if type(most) is int and most > np.iinfo(a.dtype).max else most
    return ops.clip(a, least, most)


@implements("round", "around")
def _round(a: Expression, decimals: int = 0, out: None = None) -> Expression:
    places = as_integer(decimals, "decimals")
    if not is_float(a.dtype) and places >= 0:
        return a
    if places == 0:
        return ops.round(a)
    # NumPy's own steps, in its own types: integers are rounded as float64.
    x, scale = a if is_float(a.dtype) else a.astype("float64"), 10.0 ** min(abs(places), 308)
    rounded = ops.round(x * scale) / scale if places > 0 else ops.round(x / scale) * scale
    return as_type(rounded, a.dtype)


@implements("fix")
def _fix(x: Expression, out: None = None) -> Expression:
    return ops.round(x, "toward_zero")


@implements("nan_to_num")
def _nan_to_num(
    x: Expression, copy: bool = True, nan: Any = 0.0, posinf: Any = None, neginf: Any = None
) -> Expression:
    if not copy:
        raise ArgumentTypeError("copy=False is not supported, as an expression is never written to")
    if not is_float(x.dtype):
        return x
    largest = float(np.nextafter(x.dtype.type(np.inf), x.dtype.type(0)))
    result = ops.where(_isposinf(x), largest if posinf is None else posinf, x)
    result = ops.where(_isneginf(x), -largest if neginf is None else neginf, result)
    return ops.where(ops.is_nan(x), nan, result)


@implements("isposinf")
def _isposinf(x: Expression, out: None = None) -> Expression:
    return ops.is_infinity(x, "positive")


@implements("isneginf")
def _isneginf(x: Expression, out: None = None) -> Expression:
    return ops.is_infinity(x, "negative")


@implements("isclose")
def _isclose(
    a: Expression, b: Expression, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False
) -> Expression:
    _, (x, y) = as_floats(a, b)
    close: Expression = (abs(x - y) <= abs(y) * rtol + atol) & ~ops.is_infinity(y) | (x == y)
    return close | ops.is_nan(x) & ops.is_nan(y) if equal_nan else close


@implements("allclose")
def _allclose(
    a: Expression, b: Expression, rtol: Any = 1e-5, atol: Any = 1e-8, equal_nan: bool = False
) -> Expression:
    return _isclose(a, b, rtol, atol, equal_nan).all()


@implements("isin")
def _isin(
    element: Expression,
    test_elements: Expression,
    assume_unique: bool = False,
    invert: bool = False,
) -> Expression:
    table = test_elements.ravel()
    if high(table.shape[0]) <= SHORT_TABLE:
        found = (element[..., None] == table).any(-1)
    else:
        place = searchsorted(table := ops.sort(table), element)
        nearest = ops.take(never_empty(table), place, out_of_range="clamp")
        found = (nearest == element) & (place < table.shape[0])
    return ~found if invert else found


@implements("sinc")
def _sinc(x: Expression) -> Expression:
    dtype, (x,) = as_floats(x)
    angle = x * math.pi
    return as_type(ops.where(x == 0, 1, ops.sin(angle) / angle), dtype)


@implements("polyval")
def _polyval(p: Expression, x: Expression) -> Expression:
    zero = filled(x, x.shape, joint_type(x, p), 0)
    return functools.reduce(lambda total, coefficient: total * x + coefficient, p, zero)


@implements("astype")
def _astype(x: Expression, dtype: Any) -> Expression:
    return x.astype(as_dtype(dtype))


@implements("copy", "real")
def _same(a: Expression) -> Expression:
    return a


@implements("imag")
def _imag(val: Expression) -> Expression:
    return filled(val, val.shape, val.dtype, 0)
