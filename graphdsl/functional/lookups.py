"""Functions of integer indices. As in PyTorch, a negative index is an error."""

from graphdsl.errors import ArgumentTypeError, UnsupportedError
from graphdsl.functional.arguments import arange, expect_rank, layer, require
from graphdsl.functional.normalizations import vector_norm
from graphdsl.graph.arguments import as_integer, as_size
from graphdsl.ir.index import Index
from graphdsl.ir.tensor import INT64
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
    expect_rank(weight, "weight", 2)
    count = weight.shape[0]
    if padding_idx is not None:
        row = as_integer(padding_idx, "padding_idx")
        require(f"padding_idx {row} is not among {count} rows", count - 1 - row, count + row)
    rows = dml.take(weight, never_negative(input, count))
    if max_norm is None:
        return rows
    norms = vector_norm(rows, norm_type, -1, True)
    return dml.where(norms > max_norm, rows * (max_norm / (norms + 1e-7)), rows)


@layer
def one_hot(input: Expression, num_classes: Index = -1) -> Expression:
    """Give each index a last axis of int64 zeros, with a 1 in its place."""
    if (count := as_size(num_classes, "num_classes")) == -1:
        raise UnsupportedError("give num_classes, since a shape cannot depend on data")
    classes = arange(input, count)
    checked = dml.take(classes, never_negative(input, count))
    return (checked[..., None] == classes).astype(INT64)


def never_negative(indices: Expression, size: Index) -> Expression:
    """Move negative indices past `size`, so that an operator raises, and does not count back."""
    if indices.dtype.kind not in "iu":
        raise ArgumentTypeError(f"the indices must be integers, but are {indices.dtype}")
    return indices if indices.dtype.kind == "u" else dml.where(indices < 0, size, indices)
