"""NumPy's functions that ask about a shape, or give the same elements another shape or order."""

from typing import Any

import numpy as np

from graphdsl.errors import ArgumentError, ArgumentTypeError, ShapeError
from graphdsl.graph.arguments import as_axes, as_axis, as_choice, as_dtype, as_integer, is_list
from graphdsl.ir.index import Index, Shape, Symbolic, maximum, minimum, product
from graphdsl.ir.shapes import describe
from graphdsl.ir.tensor import DType
from graphdsl.numpy_api.bounds import as_offset
from graphdsl.numpy_api.dispatch import implements
from graphdsl.numpy_api.operands import (
    as_operand,
    as_type,
    axes_of,
    filled,
    joint_type,
    listed,
    requiring,
    window,
)
from graphdsl.ops import library as ops
from graphdsl.ops.core.expression import Expression
from graphdsl.ops.core.lowering import broadcasts
from graphdsl.ops.tracing import builder_for


@implements("shape")
def _shape(a: Expression) -> Shape:
    return a.shape


@implements("ndim")
def _ndim(a: Expression) -> int:
    return a.ndim


@implements("size")
def _size(a: Expression, axis: Any = None) -> Index:
    return product(a.shape[each] for each in axes_of(axis, a.ndim))


@implements("result_type")
def _result_type(*arrays_and_dtypes: Any) -> DType:
    given = [x for x in arrays_and_dtypes if isinstance(x, Expression)]
    types = [x for x in arrays_and_dtypes if isinstance(x, str | type | np.dtype)]
    values = [x for x in arrays_and_dtypes if not isinstance(x, str | type | np.dtype)]
    return np.result_type(joint_type(*(as_operand(x, given) for x in values)), *types)


@implements("iscomplexobj")
def _iscomplexobj(x: Expression) -> bool:
    return False


@implements("reshape")
def _reshape(a: Expression, shape: Any, order: str = "C") -> Expression:
    return a.reshape(listed(shape), order=order)


@implements("ravel")
def _ravel(a: Expression, order: str = "C") -> Expression:
    return _reshape(a, a.size, order)


@implements("transpose")
def _transpose(a: Expression, axes: Any = None) -> Expression:
    return ops.transpose(a, None if axes is None else listed(axes))


@implements("swapaxes")
def _swapaxes(a: Expression, axis1: int, axis2: int) -> Expression:
    first, second = as_axis(axis1, a.ndim), as_axis(axis2, a.ndim)
    return a.transpose([{first: second, second: first}.get(x, x) for x in range(a.ndim)])


@implements("matrix_transpose", "linalg.matrix_transpose")
def _matrix_transpose(x: Expression) -> Expression:
    if x.ndim < 2:
        raise ShapeError(f"the input {describe(x.shape)} needs at least 2 axes")
    return _swapaxes(x, -1, -2)


@implements("moveaxis")
def moveaxis(a: Expression, source: Any, destination: Any) -> Expression:
    moved, places = as_axes(listed(source), a.ndim), as_axes(listed(destination), a.ndim)
    if len(moved) != len(places):
        raise ArgumentError("source and destination must name equally many axes")
    order = [axis for axis in range(a.ndim) if axis not in moved]
    for place, axis in sorted(zip(places, moved, strict=True)):
        order.insert(place, axis)
    return a if order == sorted(order) else a.transpose(order)


@implements("expand_dims")
def expand_dims(a: Expression, axis: Any) -> Expression:
    rank = a.ndim + len(listed(axis))
    added = as_axes(listed(axis), rank)
    return a[tuple(None if each in added else slice(None) for each in range(rank))] if added else a


@implements("squeeze")
def _squeeze(a: Expression, axis: Any = None) -> Expression:
    """Without `axis`, a symbolic size that may exceed 1 stays, since a rank cannot vary."""
    axes = [x for x in axes_of(axis, a.ndim) if axis is not None or broadcasts(a.shape[x])]
    message = f"the axes {axes} of {describe(a.shape)} must have a size of 1"
    result = a[tuple(0 if each in axes else slice(None) for each in range(a.ndim))]
    return requiring(result, message, *(1 - a.shape[each] for each in axes))


def with_leading_ones(a: Expression, rank: int) -> Expression:
    return expand_dims(a, range(rank - a.ndim))


def as_volume(a: Expression) -> Expression:
    """Give `a` at least three axes, with any new ones where `np.atleast_3d` puts them."""
    return a if a.ndim >= 3 else with_leading_ones(a, 2)[..., None]


def _one_or_all(results: list[Expression]) -> Any:
    return results[0] if len(results) == 1 else tuple(results)


@implements("atleast_1d")
def _atleast_1d(*arys: Expression) -> Any:
    return _one_or_all([with_leading_ones(x, 1) for x in arys])


@implements("atleast_2d")
def _atleast_2d(*arys: Expression) -> Any:
    return _one_or_all([with_leading_ones(x, 2) for x in arys])


@implements("atleast_3d")
def _atleast_3d(*arys: Expression) -> Any:
    return _one_or_all([as_volume(x) for x in arys])


@implements("broadcast_to")
def _broadcast_to(array: Expression, shape: Any) -> Expression:
    return ops.broadcast_to(array, listed(shape))


@implements("broadcast_arrays")
def broadcast_arrays(*args: Expression) -> tuple[Expression, ...]:
    shapes = [(1,) * (max(x.ndim for x in args) - x.ndim) + x.shape for x in args]
    # Each size that cannot be stretched comes first, and `broadcast_to` checks the others by it.
    shape = tuple(
        min(sizes, key=lambda size: (size == 1, broadcasts(size), not isinstance(size, int)))
        for sizes in zip(*shapes, strict=True)
    )
    return tuple(x if x.shape == shape else ops.broadcast_to(x, shape) for x in args)


@implements("meshgrid")
def _meshgrid(*xi: Expression, sparse: bool = False, indexing: str = "xy") -> Any:
    places = list(range(len(xi)))
    if as_choice(indexing, ["xy", "ij"], "indexing") == "xy":
        places[:2] = places[1::-1]
    lines = [
        expand_dims(x.ravel(), [axis for axis in places if axis != place])
        for x, place in zip(xi, places, strict=True)
    ]
    return tuple(lines) if sparse else broadcast_arrays(*lines)


@implements("flip")
def _flip(m: Expression, axis: Any = None) -> Expression:
    axes = axes_of(axis, m.ndim)
    return m[tuple(slice(None, None, -1 if each in axes else None) for each in range(m.ndim))]


@implements("flipud")
def _flipud(m: Expression) -> Expression:
    return _flip(m, 0)


@implements("fliplr")
def _fliplr(m: Expression) -> Expression:
    return _flip(m, 1)


@implements("rot90")
def _rot90(m: Expression, k: int = 1, axes: Any = (0, 1)) -> Expression:
    if len(plane := as_axes(axes, m.ndim)) != 2:
        raise ArgumentError(f"axes must name two axes, not {axes}")
    turns = as_integer(k, "k") % 4
    flipped = _flip(m, [[], plane[1], plane, plane[0]][turns])
    return _swapaxes(flipped, *plane) if turns % 2 else flipped


def _as_matrices(m: Expression) -> Expression:
    return ops.broadcast_to(m, m.shape * 2) if m.ndim == 1 else m


@implements("tril")
def _tril(m: Expression, k: Any = 0) -> Expression:
    return ops.lower_triangle(_as_matrices(m), as_offset(k, "k"))


@implements("triu")
def _triu(m: Expression, k: Any = 0) -> Expression:
    return ops.upper_triangle(_as_matrices(m), as_offset(k, "k"))


@implements("diagonal")
def _diagonal(a: Expression, offset: Any = 0, axis1: int = 0, axis2: int = 1) -> Expression:
    x, shift = moveaxis(a, [axis1, axis2], [-2, -1]), as_offset(offset, "offset")
    rows, columns = x.shape[-2:]
    top, left = minimum(maximum(-shift, 0), rows), minimum(maximum(shift, 0), columns)
    length = minimum(rows - top, columns - left)
    square = window(window(x, x.ndim - 2, top, length), x.ndim - 1, left, length)
    return as_type(ops.einsum("...ii->...i", square), a.dtype)


@implements("linalg.diagonal")
def _last_diagonal(x: Expression, *, offset: Any = 0) -> Expression:
    return _diagonal(x, offset, -2, -1)


@implements("diag")
def _diag(v: Expression, k: int = 0) -> Expression:
    if v.ndim == 2:
        return _diagonal(v, k)
    if v.ndim != 1:
        raise ShapeError(f"the input {describe(v.shape)} must be a vector or a matrix")
    spare = abs(as_integer(k, "k"))
    line = ops.padding(v, ops.PaddingMode.CONSTANT, 0, [0], [spare]) if spare else v
    marks = ops.diagonal_matrix(builder_for(v), line.shape * 2, bool, k)
    return ops.where(marks, line[:, None] if k > 0 else line, filled(v, (), v.dtype, 0))


@implements("ndarray.view")
def _view(a: Expression, dtype: Any, *sizes: Any) -> Expression:
    """The same bytes as another type, with the last axis resized to suit."""
    if sizes or isinstance(dtype, int | Symbolic) or is_list(dtype):
        raise ArgumentTypeError("it takes a type, as in NumPy. For another shape, use .reshape")
    old, new = a.dtype.itemsize, as_dtype(dtype).itemsize
    if old != new and not a.ndim:
        raise ShapeError("a scalar can be viewed only as a type of the same width")
    last = a.shape[-1:]
    # The copy is packed, whereas `reinterpret` would see through a strided input to its buffer.
    result = ops.reinterpret(
        ops.identity(a), dtype, [*a.shape[:-1], *(x * old // new for x in last)]
    )
    message = f"the rows of {a.dtype}{describe(a.shape)} do not divide into {as_dtype(dtype)}"
    return requiring(result, message, *(-(x * old % new) for x in last))
