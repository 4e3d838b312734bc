"""NumPy's functions that find or count elements, so that their results have sizes from data."""

import itertools
from typing import Any, NamedTuple

import numpy as np

from graphdsl.errors import ArgumentTypeError, ShapeError
from graphdsl.graph.arguments import as_array, as_axis, as_size
from graphdsl.ir.index import Index, maximum
from graphdsl.ir.shapes import describe
from graphdsl.ir.tensor import INT64, Array, Tensor, is_float
from graphdsl.numpy_api.dispatch import call, implements
from graphdsl.numpy_api.operands import along, as_floats, as_indices, as_type, filled, requiring
from graphdsl.ops import library as ops
from graphdsl.ops.core.expression import Expression, scope_of, tensor_of


class UniqueCountsResult(NamedTuple):
    values: Expression
    counts: Expression


class UniqueInverseResult(NamedTuple):
    values: Expression
    inverse_indices: Expression


def as_mask(mask: Any, like: Expression) -> Expression | Array:
    """Return a mask as an expression if it holds any, and else as an array."""
    if isinstance(mask, list | tuple) and any(isinstance(x, Expression) for x in mask):
        mask = call("array", like, [mask], {})
    return mask if isinstance(mask, Expression) else as_array(mask, "a mask")


def places_of(mask: Expression | Array, like: Expression) -> Expression:
    """Return the row-major places at which a mask is not 0.

    Those of an array have a known size. Those of an expression are found once, so all that it
    selects has one size from data.
    """
    if not isinstance(mask, Expression):
        return as_indices(np.flatnonzero(mask), like)
    scope = scope_of(like)
    key = "places", tensor_of(mask, scope)
    places = scope.graph.once(key, lambda: tensor_of(ops.non_zero(_as_vector(mask))[0]))
    return scope.expression(places)


def _as_vector(x: Expression) -> Expression:
    return x if x.ndim == 1 else x.ravel()


@implements("flatnonzero")
def _flatnonzero(a: Expression) -> Expression:
    return places_of(a, a)


@implements("nonzero")
def nonzero(a: Expression) -> tuple[Expression, ...]:
    if not a.ndim:
        raise ShapeError("a scalar has no coordinates; give it an axis with np.atleast_1d")
    return (places_of(a, a),) if a.ndim == 1 else tuple(ops.non_zero(a))


@implements("argwhere")
def _argwhere(a: Expression) -> Expression:
    return ops.non_zero(a).T


@implements("compress")
def _compress(condition: Any, a: Expression, axis: Any = None, out: None = None) -> Expression:
    if (condition := as_mask(condition, a)).ndim != 1:
        raise ShapeError(f"the condition {describe(condition.shape)} must have one axis")
    x, axis = along(a, axis)
    return ops.take(x, places_of(condition, a), axis)


@implements("extract")
def _extract(condition: Any, arr: Expression) -> Expression:
    return ops.take(arr.ravel(), places_of(as_mask(condition, arr), arr))


def _distinct(x: Expression, axis: Any, equal_nan: bool) -> Any:
    """Return `dml.unique`'s results, with NumPy's shape for the inverse."""
    if axis is not None:  # NumPy takes no two slices that hold NaN for equal.
        return ops.unique(x, as_axis(axis, x.ndim), equal_nan=equal_nan and x.ndim == 1)
    found = ops.unique(x, equal_nan=equal_nan)
    return found._replace(inverse_indices=found.inverse_indices.reshape(x.shape))


@implements("unique")
def _unique(
    ar: Expression,
    return_index: bool = False,
    return_inverse: bool = False,
    return_counts: bool = False,
    axis: Any = None,
    *,
    equal_nan: bool = True,
    sorted: bool = True,
) -> Any:
    """It always sorts, which `sorted=False` allows."""
    values, *others = _distinct(ar, axis, equal_nan)
    wanted = list(itertools.compress(others, (return_index, return_inverse, return_counts)))
    return (values, *wanted) if wanted else values


@implements("unique_all")
def _unique_all(x: Expression) -> Any:
    return _distinct(x, None, False)


@implements("unique_values")
def _unique_values(x: Expression) -> Any:
    return _unique_all(x).values


@implements("unique_counts")
def _unique_counts(x: Expression) -> UniqueCountsResult:
    found = _unique_all(x)
    return UniqueCountsResult(found.values, found.counts)


@implements("unique_inverse")
def _unique_inverse(x: Expression) -> UniqueInverseResult:
    found = _unique_all(x)
    return UniqueInverseResult(found.values, found.inverse_indices)


def _joined(*parts: Expression) -> Expression:
    return ops.join([_as_vector(x) for x in parts], 0)


@implements("union1d")
def _union1d(ar1: Expression, ar2: Expression) -> Any:
    return _unique(_joined(ar1, ar2))


def _in_as_many(count: int, ar1: Expression, ar2: Expression) -> Expression:
    """Return, in order, the values that are in exactly `count` of two tensors. NaN is in one."""
    found = _unique_all(_joined(_unique(ar1), _unique(ar2)))
    return _extract(found.counts == count, found.values)


@implements("intersect1d")
def _intersect1d(ar1: Expression, ar2: Expression, assume_unique: bool = False) -> Expression:
    return _in_as_many(2, ar1, ar2)


@implements("setxor1d")
def _setxor1d(ar1: Expression, ar2: Expression, assume_unique: bool = False) -> Expression:
    return _in_as_many(1, ar1, ar2)


@implements("setdiff1d")
def _setdiff1d(ar1: Expression, ar2: Expression, assume_unique: bool = False) -> Expression:
    values = ar1 if assume_unique else _unique(ar1)
    return _extract(call("isin", ar1, (values, ar2), {"invert": True}), values)


def _size_unless_negative(size: Expression, counts: Expression) -> Index:
    """Return `size` as a size from data. A run in which any of `counts` is negative raises."""
    least = counts.min(initial=0)
    return ops.size_from(ops.where(least < 0, least, size))


@implements("bincount")
def _bincount(x: Expression, weights: Expression | None = None, minlength: Any = 0) -> Expression:
    if x.ndim != 1 or is_float(x.dtype):
        raise ArgumentTypeError(f"it counts a vector of integers, not {x.dtype}{describe(x.shape)}")
    x, least = as_type(x, INT64), as_size(minlength, "minlength")
    length = maximum(_size_unless_negative(x.max(initial=-1) + 1, x), least)
    terms = filled(x, x.shape, INT64, 1) if weights is None else as_floats(weights)[1][0]
    totals = ops.scatter_elements(filled(x, [length], terms.dtype, 0), x, terms, 0, "add", "ignore")
    return requiring(totals, "minlength must not be negative", least)


def repeated_places(counts: Expression) -> Expression:
    """Return each place in the vector `counts` as many times as its count says."""

    def make() -> Tensor:
        wide = as_type(as_indices(counts, counts), INT64)
        total = _size_unless_negative(wide.sum(), wide)
        # The place goes up by one at the end of each run, and several empty runs may end together.
        zeros, ones = filled(wide, [total], INT64, 0), filled(wide, wide.shape, INT64, 1)
        ends = ops.scatter_elements(zeros, wide.cumsum(), ones, 0, "add", "ignore")
        return tensor_of(ends.cumsum())

    scope = scope_of(counts)
    return scope.expression(scope.graph.once(("repeated", tensor_of(counts)), make))
