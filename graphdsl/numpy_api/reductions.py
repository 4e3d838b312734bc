"""NumPy's reductions, statistics and running totals."""

import functools
from collections.abc import Callable
from typing import Any

import numpy as np

from graphdsl.errors import ArgumentError, ShapeError
from graphdsl.graph.arguments import as_axis, as_dtype, as_number
from graphdsl.ir.index import product
from graphdsl.ir.reducers import highest, lowest
from graphdsl.ir.shapes import describe
from graphdsl.ir.tensor import INT64, DType, is_float
from graphdsl.numpy_api.dispatch import FUNCTIONS, call, implements
from graphdsl.numpy_api.operands import (
    along,
    as_floats,
    as_operand,
    as_type,
    axes_of,
    filled,
    requiring,
)
from graphdsl.ops import library as ops
from graphdsl.ops.core.expression import Expression

Operator = Callable[..., Expression]


def _masked(a: Expression, where: Any, neutral: Any) -> Expression:
    """Return `a`, with `neutral` in place of the elements that `where` leaves out."""
    if where is True:
        return a
    mask = ops.broadcast_to(as_type(as_operand(where, [a]), bool), a.shape)
    return ops.where(mask, a, filled(a, (), a.dtype, neutral))


def _total_type(a: Expression, dtype: Any) -> DType:
    """Return the type of a sum or a product. NumPy widens every integer to 64 bits."""
    if dtype is not None or is_float(a.dtype):
        return a.dtype if dtype is None else as_dtype(dtype)
    return np.dtype(np.uint64) if a.dtype.kind == "u" else INT64


def _total(
    reduce: Operator,
    combine: Operator,
    neutral: int,
    /,
    a: Expression,
    axis: Any = None,
    dtype: Any = None,
    out: None = None,
    keepdims: bool = False,
    initial: Any = None,
    where: Any = True,
) -> Expression:
    dtype = _total_type(a, dtype)
    result = reduce(_masked(as_type(a, dtype), where, neutral), axes_of(axis, a.ndim), keepdims)
    if initial is not None:
        result = combine(result, as_type(as_operand(initial, [result]), dtype))
    return as_type(result, dtype)


def _extreme(
    reduce: Operator,
    combine: Operator,
    neutral: Callable[[DType], Any],
    /,
    a: Expression,
    axis: Any = None,
    out: None = None,
    keepdims: bool = False,
    initial: Any = None,
    where: Any = True,
) -> Expression:
    axes = axes_of(axis, a.ndim)
    result = reduce(_masked(a, where, neutral(a.dtype)), axes, keepdims)
    if initial is not None:
        return combine(result, as_type(as_operand(initial, [a]), a.dtype))
    if where is not True:
        raise ArgumentError("where= may leave nothing to choose from, so it needs initial= too")
    message = f"{describe(a.shape)} has nothing to choose from along the axes {axes}"
    return requiring(result, message, *(a.shape[axis] - 1 for axis in axes))


def _truth(
    reduce: Operator,
    neutral: bool,
    /,
    a: Expression,
    axis: Any = None,
    out: None = None,
    keepdims: bool = False,
    *,
    where: Any = True,
) -> Expression:
    return reduce(_masked(as_type(a, bool), where, neutral), axes_of(axis, a.ndim), keepdims)


def _place_of_extreme(
    find: Operator, /, a: Expression, axis: Any = None, out: None = None, *, keepdims: bool = False
) -> Expression:
    return find(a, None if axis is None else as_axis(axis, a.ndim), keepdims)


def _running(
    scan: Operator, /, a: Expression, axis: Any = None, dtype: Any = None, out: None = None
) -> Expression:
    dtype = _total_type(a, dtype)
    return as_type(scan(*along(as_type(a, dtype), axis)), dtype)


def _running_from_neutral(
    scan: Operator,
    neutral: int,
    /,
    x: Expression,
    *,
    axis: Any = None,
    dtype: Any = None,
    include_initial: bool = False,
) -> Expression:
    if axis is None and x.ndim > 1:
        raise ArgumentError(f"the input {describe(x.shape)} has several axes, so it needs axis=")
    x, axis = along(x, axis)
    if include_initial:
        first = filled(x, [*x.shape[:axis], 1, *x.shape[axis + 1 :]], x.dtype, neutral)
        x = ops.join([first, x], axis)
    return _running(scan, x, axis, dtype)


def _define(names: str, function: Operator, *settings: Any) -> Operator:
    return implements(*names.split())(functools.partial(function, *settings))


_sum = _define("sum", _total, ops.reduce_sum, ops.add, 0)
_define("prod", _total, ops.reduce_product, ops.multiply, 1)
_max = _define("max amax", _extreme, ops.reduce_max, ops.maximum, lowest)
_min = _define("min amin", _extreme, ops.reduce_min, ops.minimum, highest)
_define("any", _truth, ops.reduce_max, False)
_define("all", _truth, ops.reduce_min, True)
_define("argmax", _place_of_extreme, ops.argmax)
_define("argmin", _place_of_extreme, ops.argmin)
_define("cumsum", _running, ops.cumulative_summation)
_define("cumprod", _running, ops.cumulative_product)
_define("cumulative_sum", _running_from_neutral, ops.cumulative_summation, 0)
_define("cumulative_prod", _running_from_neutral, ops.cumulative_product, 1)


@implements("ptp")
def _ptp(a: Expression, axis: Any = None, out: None = None, keepdims: bool = False) -> Expression:
    return _max(a, axis, keepdims=keepdims) - _min(a, axis, keepdims=keepdims)


@implements("count_nonzero")
def _count_nonzero(a: Expression, axis: Any = None, *, keepdims: bool = False) -> Expression:
    return _sum(as_type(a, bool), axis, keepdims=keepdims)


def _count(x: Expression, axis: Any, keepdims: bool, where: Any) -> Expression:
    """Return how many elements each result of a reduction is made from, in the type of `x`."""
    if where is True:
        return filled(x, (), x.dtype, product(x.shape[each] for each in axes_of(axis, x.ndim)))
    ones = filled(x, x.shape, INT64, 1)
    return _sum(ones, axis, keepdims=keepdims, where=where).astype(x.dtype)


@implements("mean")
def _mean(
    a: Expression,
    axis: Any = None,
    dtype: Any = None,
    out: None = None,
    keepdims: bool = False,
    *,
    where: Any = True,
) -> Expression:
    if where is True:
        return as_type(ops.reduce_mean(as_type(a, dtype), axes_of(axis, a.ndim), keepdims), dtype)
    real, (x,) = as_floats(as_type(a, dtype))
    mean = _sum(x, axis, keepdims=keepdims, where=where) / _count(x, axis, keepdims, where)
    return as_type(mean, real if dtype is None else dtype)


def _spread(
    finish: Operator,
    /,
    a: Expression,
    axis: Any = None,
    dtype: Any = None,
    out: None = None,
    ddof: float = 0,
    keepdims: bool = False,
    *,
    where: Any = True,
    mean: Expression | None = None,
    correction: float | None = None,
) -> Expression:
    """Apply `finish` to the variance, which is summed round the mean so that nothing cancels."""
    if correction is not None and ddof != 0:
        raise ArgumentError("ddof and correction mean the same, so give only one")
    lost = as_number(ddof if correction is None else correction, "ddof")
    real, (x,) = as_floats(as_type(a, dtype))
    centre = _mean(x, axis, keepdims=True, where=where) if mean is None else mean
    squares = ops.difference_square(x, centre)
    if lost:
        freedom = ops.maximum(_count(x, axis, keepdims, where) - lost, 0)
        variance = _sum(squares, axis, keepdims=keepdims, where=where) / freedom
    else:
        variance = _mean(squares, axis, keepdims=keepdims, where=where)
    return as_type(finish(variance), real if dtype is None else dtype)


_define("var", _spread, lambda variance: variance)
_define("std", _spread, ops.sqrt)


@implements("average")
def _average(
    a: Expression,
    axis: Any = None,
    weights: Expression | None = None,
    returned: bool = False,
    *,
    keepdims: bool = False,
) -> Any:
    axes = axes_of(axis, a.ndim)
    dtype, (x, *given) = as_floats(a, *[] if weights is None else [weights])
    if not given:
        mean, total = _mean(x, axes, keepdims=keepdims), _count(x, axes, keepdims, True)
    else:
        spread = ops.broadcast_to(_weights_along(given[0], x, axis), x.shape)
        total = _sum(spread, axes, keepdims=keepdims)
        mean = _sum(x * spread, axes, keepdims=keepdims) / total
    mean = as_type(mean, dtype)
    return (mean, ops.broadcast_to(as_type(total, dtype), mean.shape)) if returned else mean


def _weights_along(weights: Expression, x: Expression, axis: Any) -> Expression:
    """Lay out weights that have either every axis of `x`, or else just those of `axis`."""
    axes = axes_of(axis, x.ndim)
    if weights.ndim == x.ndim and (weights.shape == x.shape or len(axes) < x.ndim):
        return weights
    if weights.ndim != len(axes):
        raise ShapeError(
            f"the weights {describe(weights.shape)} must be like the input {describe(x.shape)}, "
            "or like the axes of it that axis= names"
        )
    ordered = weights.transpose(np.argsort(axes))
    return ordered[tuple(slice(None) if each in axes else None for each in range(x.ndim))]


@implements("cov")
def _cov(
    m: Expression,
    y: Expression | None = None,
    rowvar: bool = True,
    bias: bool = False,
    ddof: int | None = None,
) -> Expression:
    parts = [m] if y is None else [m, y]
    if not all(1 <= x.ndim <= 2 for x in parts):
        raise ShapeError("it takes vectors and matrices")
    dtype, parts = as_floats(*parts)
    rows = ops.join([x[None] if x.ndim == 1 else x if rowvar else x.T for x in parts], 0)
    centred = rows - _mean(rows, 1, keepdims=True)
    freedom = _count(rows, 1, False, True) - (int(not bias) if ddof is None else ddof)
    return as_type(centred @ centred.T / ops.maximum(freedom, 0), dtype).squeeze()


@implements("corrcoef")
def _corrcoef(x: Expression, y: Expression | None = None, rowvar: bool = True) -> Expression:
    covariance = _cov(x, y, rowvar)
    if covariance.ndim == 0:
        return covariance / covariance
    deviation = ops.sqrt(covariance.diagonal())
    return ops.clip(covariance / deviation[:, None] / deviation, -1, 1)


def _skipping_nan(
    name: str,
    /,
    a: Expression,
    axis: Any = None,
    dtype: Any = None,
    out: None = None,
    keepdims: bool = False,
) -> Expression:
    result: Expression = FUNCTIONS[name](a, axis, dtype, keepdims=keepdims, where=~ops.is_nan(a))
    return result


def _spread_skipping_nan(
    finish: Operator,
    /,
    a: Expression,
    axis: Any = None,
    dtype: Any = None,
    out: None = None,
    ddof: float = 0,
    keepdims: bool = False,
) -> Expression:
    is_number = ~ops.is_nan(a)
    result = _spread(finish, a, axis, dtype, None, ddof, keepdims, where=is_number)
    if not is_float(a.dtype):
        return result
    return ops.where(_sum(is_number, axis, keepdims=keepdims) > ddof, result, np.nan)


def _extreme_skipping_nan(
    extreme: Operator,
    neutral: float,
    /,
    a: Expression,
    axis: Any = None,
    out: None = None,
    keepdims: bool = False,
) -> Expression:
    if not is_float(a.dtype):
        return extreme(a, axis, keepdims=keepdims)
    is_number = ~ops.is_nan(a)
    result = extreme(_masked(a, is_number, neutral), axis, keepdims=keepdims)
    return ops.where(is_number.any(axis, keepdims=keepdims), result, np.nan)


_define("nansum", _skipping_nan, "sum")
_define("nanprod", _skipping_nan, "prod")
_define("nanmean", _skipping_nan, "mean")
_define("nanvar", _spread_skipping_nan, lambda variance: variance)
_define("nanstd", _spread_skipping_nan, ops.sqrt)
_define("nanmax", _extreme_skipping_nan, _max, -np.inf)
_define("nanmin", _extreme_skipping_nan, _min, np.inf)


def _reduce_method(
    name: str,
    /,
    array: Expression,
    axis: Any = 0,
    dtype: Any = None,
    keepdims: bool = False,
    initial: Any = None,
    where: Any = True,
) -> Expression:
    """A ufunc's `reduce`, which is a plain reduction whose default is the first axis."""
    keywords = {"dtype": dtype, "keepdims": keepdims, "initial": initial, "where": where}
    result: Expression = call(name, array, (array, axis), keywords)
    return result


def _accumulate_method(
    scan: Operator, /, array: Expression, axis: Any = 0, dtype: Any = None
) -> Expression:
    return _running(scan, array, as_axis(axis, array.ndim), dtype)


_define("add.reduce", _reduce_method, "sum")
_define("multiply.reduce", _reduce_method, "prod")
_define("maximum.reduce", _reduce_method, "max")
_define("minimum.reduce", _reduce_method, "min")
_define("logical_or.reduce", _reduce_method, "any")
_define("logical_and.reduce", _reduce_method, "all")
_define("add.accumulate", _accumulate_method, ops.cumulative_summation)
_define("multiply.accumulate", _accumulate_method, ops.cumulative_product)


@implements("logaddexp.reduce")
def _log_sum_exp(array: Expression, axis: Any = 0, keepdims: bool = False) -> Expression:
    return ops.reduce_log_sum_exp(array, axes_of(axis, array.ndim), keepdims)
