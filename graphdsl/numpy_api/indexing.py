"""Indexing with arrays and integer tensors, and NumPy's functions that pick elements."""

import itertools
from collections.abc import Sequence
from typing import Any

import numpy as np

from graphdsl.errors import ArgumentTypeError, IndexRangeError, ShapeError
from graphdsl.graph.arguments import as_choice, as_shape, is_list
from graphdsl.ir.index import Index, Shape, product
from graphdsl.ir.shapes import describe
from graphdsl.ir.tensor import INT64, Array
from graphdsl.numpy_api.bounds import with_sizes
from graphdsl.numpy_api.dispatch import implements, reporting
from graphdsl.numpy_api.operands import along, as_indices, as_type, counting, listed, requiring
from graphdsl.numpy_api.selection import as_mask, places_of
from graphdsl.numpy_api.views import broadcast_arrays, moveaxis
from graphdsl.ops import library as ops
from graphdsl.ops.core.expression import Expression, expect_own, scope_of, tensor_of
from graphdsl.ops.core.lowering import broadcasts, replace_axis
from graphdsl.ops.core.registry import OPERATORS
from graphdsl.ops.core.subscripts import expand_ellipsis


def subscript(x: Expression, key: tuple[Any, ...]) -> Expression:
    """`x[key]`: a view for the integers and slices in `key`, and then a gather for its arrays."""
    key = tuple(
        item[()] if isinstance(item, np.ndarray) and not item.ndim else item for item in key
    )
    if any(map(_is_mask, key)):
        with reporting("subscript"):
            x, key = _without_masks(x, key)
    if any(map(_has_expressions, key)):
        with reporting("subscript"):
            key = _with_sizes(x, key)
    if not any(map(_is_array, key)):
        view: Expression = OPERATORS["subscript"](x, key)
        return view
    with reporting("subscript"):
        key = tuple(as_indices(item, x) if _is_array(item) else item for item in key)
        items = expand_ellipsis(key, x.shape)
        basic = tuple(slice(None) if _is_array(item) else item for item in items)
        view = x if all(item == slice(None) for item in basic) else subscript(x, basic)
        remaining = [item for item in items if _is_array(item) or _is_range(item)]
        arrays = {axis: item for axis, item in enumerate(remaining) if _is_array(item)}
        # The indices' axes stand where the arrays stood, unless something parts them. Then they
        # come first. For this rule an integer counts as an array, and even an empty `...` parts.
        places = [place for place, item in enumerate(key) if not _is_range(item)]
        are_adjacent = places[-1] - places[0] == len(places) - 1
        return _gather(view, arrays, min(arrays) if are_adjacent else 0)


def _is_mask(item: Any) -> bool:
    if isinstance(item, list | tuple):
        return bool(item) and all(map(_is_mask, item))
    return isinstance(item, bool) or str(getattr(item, "dtype", "")) in ("bool", "torch.bool")


def _has_expressions(item: Any) -> bool:
    bounds = (item.start, item.stop) if isinstance(item, slice) else ()
    return any(isinstance(x, Expression) for x in bounds)


def _axes_of_items(x: Expression, key: Sequence[Any]) -> list[Shape]:
    """Return the sizes of the axes of `x` that each item of a subscript stands for."""
    counts = [y.ndim if _is_mask(y) else int(y is not None and y is not ...) for y in key]
    spare, dots = x.ndim - sum(counts), [place for place, y in enumerate(key) if y is ...]
    if spare < 0 or len(dots) > 1:
        raise ShapeError(f"{key!r} has too many indices for the input {describe(x.shape)}")
    if dots:
        counts[dots[0]] = spare
    return [x.shape[a:b] for a, b in itertools.pairwise(itertools.accumulate(counts, initial=0))]


def _without_masks(x: Expression, key: tuple[Any, ...]) -> tuple[Expression, tuple[Any, ...]]:
    """Merge the axes under each mask into one, which the places of the mask then index."""
    key = tuple(as_mask(item, x) if _is_mask(item) else item for item in key)
    covered, shape, items = _axes_of_items(x, key), list[Index](), list[Any]()
    for item, sizes in zip(key, covered, strict=True):
        shape += [product(sizes)] if _is_mask(item) else sizes
        items.append(_places(item, x, sizes) if _is_mask(item) else item)
    shape += x.shape[sum(map(len, covered)) :]
    return x if tuple(shape) == x.shape else x.reshape(shape), tuple(items)


def _places(mask: Expression | Array, x: Expression, sizes: Shape) -> Expression:
    """Return the places of a mask, which must have these sizes."""
    if mask.shape == sizes:
        return places_of(mask, x)
    message = f"the mask {describe(mask.shape)} does not match the axes {describe(sizes)}"
    excess = [a - b for a, b in zip(mask.shape, sizes, strict=True)]
    # The places may serve other tensors too, so the check belongs to a view of them.
    return requiring(places_of(mask, x)[:], message, *excess, *(-y for y in excess))


def _with_sizes(x: Expression, key: tuple[Any, ...]) -> tuple[Any, ...]:
    expect_own(key, scope_of(x))
    pairs = zip(key, _axes_of_items(x, key), strict=True)
    return tuple(with_sizes(y, sizes[0]) if _has_expressions(y) else y for y, sizes in pairs)


def _is_array(item: Any) -> bool:
    return isinstance(item, Expression | bool | np.bool_) or is_list(item)


def _is_range(item: Any) -> bool:
    """Whether an item of a subscript gives axes of the result that no array indexes."""
    return item is None or item is ... or isinstance(item, slice)


def _gather(x: Expression, arrays: dict[int, Expression], place: int) -> Expression:
    """Index these axes of `x` together. The indices broadcast, and their axes go to `place`."""
    for axis, indices in arrays.items():
        _expect_inside(indices, x, axis)
    if len(arrays) == 1:
        ((first, indices),) = arrays.items()
        result, rank = ops.take(x, indices, first), indices.ndim
    else:
        columns = broadcast_arrays(*(as_type(indices, INT64) for indices in arrays.values()))
        coordinates = ops.join([column[..., None] for column in columns], -1)
        result = ops.gather_nd(moveaxis(x, list(arrays), range(len(arrays))), coordinates)
        first, rank = 0, columns[0].ndim
    return moveaxis(result, range(first, first + rank), range(place, place + rank))


def _expect_inside(indices: Expression, x: Expression, axis: int) -> None:
    """Refuse constant indices outside a known axis at once. Others are checked by each run."""
    source, size = scope_of(indices).graph.source_of(tensor_of(indices)), x.shape[axis]
    if source and source.array is not None and isinstance(size, int):
        outside = source.array[(source.array < -size) | (source.array >= size)]
        if outside.size:
            raise IndexRangeError(f"the index {outside[0]} is outside an axis of size {size}")


@implements("take")
def _take(
    a: Expression, indices: Any, axis: Any = None, out: None = None, mode: str = "raise"
) -> Expression:
    (x, axis), indices = along(a, axis), as_indices(indices, a)
    if as_choice(mode, ["raise", "wrap", "clip"], "mode") == "raise":
        return _gather(x, {axis: indices}, axis)
    inside = indices % x.shape[axis] if mode == "wrap" else ops.maximum(indices, 0)
    return ops.take(x, inside, axis, out_of_range="clamp")


@implements("take_along_axis")
def _take_along_axis(arr: Expression, indices: Any, axis: Any = -1) -> Expression:
    (x, axis), indices = along(arr, axis), as_indices(indices, arr)
    if indices.ndim != x.ndim:
        shapes = f"{describe(indices.shape)} and the input {describe(x.shape)}"
        raise ShapeError(f"the indices {shapes} must have equally many axes")
    shape = [
        a if broadcasts(b) and a != 1 else b for a, b in zip(x.shape, indices.shape, strict=True)
    ]
    x, indices = (
        ops.broadcast_to(y, replace_axis(shape, axis, y.shape[axis])) for y in (x, indices)
    )
    return ops.gather_elements(x, indices, axis)


@implements("choose")
def _choose(
    a: Any, choices: Sequence[Expression], out: None = None, mode: str = "raise"
) -> Expression:
    if not choices:
        raise ArgumentTypeError("it needs at least one choice")
    is_mask = isinstance(a, Expression | np.ndarray) and a.dtype.kind == "b"
    indices = as_type(as_indices(a.astype(INT64) if is_mask else a, choices[0]), INT64)
    match as_choice(mode, ["raise", "wrap", "clip"], "mode"):
        case "raise":  # Here a negative index does not count from the end, and so must be outside.
            indices = ops.where(indices < 0, len(choices), indices)
        case "wrap":
            indices = indices % len(choices)
        case _:
            indices = ops.clip(indices, 0, len(choices) - 1)
    indices, *options = broadcast_arrays(indices, *choices)
    return ops.gather_elements(ops.join([x[None] for x in options], 0), indices[None], 0)[0]


@implements("unravel_index")
def _unravel_index(indices: Expression, shape: Any) -> tuple[Expression, ...]:
    sizes = as_shape(listed(shape), "shape")
    given = as_type(as_indices(indices, indices), INT64)
    # Taking each offset from the list of all of them changes none, and raises for one outside.
    everything = counting(indices, product(sizes))
    offsets = ops.take(everything, ops.where(given < 0, product(sizes), given))
    return tuple(offsets // product(sizes[axis + 1 :]) % size for axis, size in enumerate(sizes))
