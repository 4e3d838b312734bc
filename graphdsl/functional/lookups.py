"""Functions of integer indices. As in PyTorch, a negative index is an error."""

import math

from graphdsl.builder import builder_of
from graphdsl.errors import ArgumentError, ArgumentTypeError
from graphdsl.functional.arguments import arange, expect_rank, expect_shape, layer, require
from graphdsl.functional.normalizations import p_norm
from graphdsl.graph.arguments import as_choice, as_integer, as_number, as_size
from graphdsl.ir.index import Index
from graphdsl.ir.tensor import INT64, computed_as
from graphdsl.ops import library as dml
from graphdsl.ops.core.expression import Expression


@layer
def embedding(
    input: Expression,
    weight: Expression,
    padding_idx: int | None = None,
    max_norm: float | None = None,
    norm_type: float = 2.0,
    scale_grad_by_freq: bool = False,
    sparse: bool = False,
) -> Expression:
    """The rows of `weight` that `input` names, each scaled down to `max_norm` if it is longer.

    `padding_idx`, `scale_grad_by_freq` and `sparse` concern only gradients, in PyTorch too.
    """
    _padding_row(weight, padding_idx)
    return _rows(input, weight, max_norm, norm_type)


@layer
def embedding_bag(
    input: Expression,
    weight: Expression,
    offsets: Expression | None = None,
    max_norm: float | None = None,
    norm_type: float = 2,
    scale_grad_by_freq: bool = False,
    mode: str = "mean",
    sparse: bool = False,
    per_sample_weights: Expression | None = None,
    include_last_offset: bool = False,
    padding_idx: int | None = None,
) -> Expression:
    """The "sum", "mean" or "max" of the embeddings in each bag, leaving out `padding_idx`.

    The bags are the rows of a matrix of indices, or the parts of a vector that start at `offsets`.
    An empty one gives zeros.
    """
    as_choice(mode, ("sum", "mean", "max"), "mode")
    what, rank = ("input without offsets", 2) if offsets is None else ("input with offsets", 1)
    expect_rank(input, what, rank)
    padding, rows = _padding_row(weight, padding_idx), _rows(input, weight, max_norm, norm_type)
    dtype, rows = rows.dtype, rows.astype(computed_as(rows.dtype))
    if per_sample_weights is not None:
        if mode != "sum":
            raise ArgumentError(f'per_sample_weights needs the mode "sum", not {mode!r}')
        expect_shape(per_sample_weights, "per_sample_weights", input.shape)
        rows = rows * per_sample_weights[..., None]
    is_kept = (input != padding)[..., None]
    rows = dml.where(is_kept, rows, -math.inf if mode == "max" else 0)
    counts = _of_each_bag(is_kept.astype(rows.dtype), offsets, include_last_offset, "add")
    combined = _of_each_bag(rows, offsets, include_last_offset, "max" if mode == "max" else "add")
    return dml.where(counts > 0, combined / counts if mode == "mean" else combined, 0).astype(dtype)


@layer
def one_hot(input: Expression, num_classes: Index = -1) -> Expression:
    """Give each index a last axis of int64 zeros, with a 1 in its place.

    By default that axis is just long enough, which is a size from data.
    """
    if (count := as_size(num_classes, "num_classes")) == -1:
        count = dml.size_from(input.astype(INT64).max() + 1)
    classes = arange(input, count)
    checked = dml.take(classes, never_negative(input, count))
    return (checked[..., None] == classes).astype(INT64)


def _padding_row(weight: Expression, padding_idx: int | None) -> Index:
    """Return the row that `padding_idx` names, counted from the start, or -1 if there is none."""
    expect_rank(weight, "weight", 2)
    if padding_idx is None:
        return -1
    row, count = as_integer(padding_idx, "padding_idx"), weight.shape[0]
    require(f"padding_idx {row} is not among {count} rows", count - 1 - row, count + row)
    return row + count if row < 0 else row


def _rows(input: Expression, weight: Expression, max_norm: float | None, p: float) -> Expression:
    rows = dml.take(weight, never_negative(input, weight.shape[0]))
    if max_norm is None:
        return rows
    norms, limit = p_norm(rows, p, -1, True), as_number(max_norm, "max_norm")
    return dml.where(norms > limit, rows * (limit / (norms + 1e-7)), rows)


def _of_each_bag(
    rows: Expression, offsets: Expression | None, is_last_end: bool, reduction: str
) -> Expression:
    """Combine `[bags, length, width]`, or `[length, width]` with offsets, to `[bags, width]`."""
    if offsets is None:
        return (dml.reduce_max if reduction == "max" else dml.reduce_sum)(rows, 1)
    expect_rank(offsets, "offsets", 1)
    (length, width), count = rows.shape, offsets.shape[0] - is_last_end
    builder = builder_of(rows)
    # A row's bag is one less than the number of offsets that are at or before it.
    none = dml.fill_value_constant(builder, [length + 1], INT64, 0)
    ones = dml.fill_value_constant(builder, offsets.shape, INT64, 1)
    starts = dml.scatter_elements(none, never_negative(offsets, length + 1), ones, 0, "add")
    bags = never_negative(dml.cumulative_summation(starts, 0)[:length, None] - 1, count)
    neutral = -math.inf if reduction == "max" else 0
    empty = dml.fill_value_constant(builder, [count, width], rows.dtype, neutral)
    places = dml.broadcast_to(bags, rows.shape)
    return dml.scatter_elements(empty, places, rows, 0, reduction, "ignore")


def never_negative(indices: Expression, size: Index) -> Expression:
    """Move negative indices past `size`, so that an operator raises, and does not count back."""
    if indices.dtype.kind not in "iu":
        raise ArgumentTypeError(f"the indices must be integers, but are {indices.dtype}")
    return indices if indices.dtype.kind == "u" else dml.where(indices < 0, size, indices)
