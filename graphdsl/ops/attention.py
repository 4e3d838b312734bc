"""Scaled dot-product attention."""

import math

from graphdsl.errors import ArgumentTypeError
from graphdsl.graph.arguments import as_number
from graphdsl.ir.index import as_extent
from graphdsl.ir.reducers import Exponentials
from graphdsl.ir.scalar import Scalar, call, number, select
from graphdsl.ir.shapes import describe
from graphdsl.ir.tensor import BOOL, INT32, Tensor, computed_as
from graphdsl.ops.core.lowering import (
    Indices,
    expect_float,
    expect_rank,
    expect_to_broadcast,
    map_over,
    read,
    reduce_axes,
    same_size,
)
from graphdsl.ops.core.operator import operator
from graphdsl.ops.core.promotion import float_type
from graphdsl.ops.matrix import product_sums, transposed


@operator
def attention(
    query: Tensor,
    key: Tensor,
    value: Tensor,
    mask: Tensor | None = None,
    scale: float | None = None,
    causal: bool = False,
) -> Tensor:
    """`softmax(query @ key.T * scale + mask) @ value`, over the last two axes.

    `query` is `[..., L, E]`, `key` is `[..., S, E]` and `value` is `[..., S, V]`. Leading axes
    broadcast, and along the last of them (the heads) each key and value may serve a group of
    neighbouring queries. `scale` defaults to `1 / sqrt(E)`.

    `mask` broadcasts to `[..., L, S]`. A float one is added, and a bool one is True where a key may
    be seen. A query that sees no key gives 0.

    `causal` lines the last query up with the last key, as a cache of keys needs: query `i` sees the
    keys up to `i + S - L`. With more queries than keys, the first `L - S` see none.

    The scores are never stored, so memory grows with `L + S`. The same holds for this formula when
    it is written out by hand.
    """
    _check(query, key, value, mask)
    dtype = float_type(query.dtype, key.dtype, value.dtype)
    wide = computed_as(dtype)
    products = product_sums(query, transposed(_for_each_head(key, query)), dtype)
    if mask:
        expect_to_broadcast(mask, products.shape, "mask")
    factor = (
        1 / call("sqrt", number(query.shape[-1], wide))
        if scale is None
        else as_number(scale, "scale")
    )

    cached = key.shape[-2] - query.shape[-2]

    def score(at: Indices) -> Scalar:
        x = read(products, at) * factor
        if mask and mask.dtype == BOOL:
            x = select(read(mask, at), x, -math.inf)
        elif mask:
            x = x + read(mask, at, wide)
        return select(number(at[-2] + cached - at[-1], INT32) < 0, -math.inf, x) if causal else x

    scores = map_over(products.shape, wide, score)
    statistics = reduce_axes(scores, [len(scores.shape) - 1], Exponentials(wide))

    def share(at: Indices) -> Scalar:
        largest, total = statistics(at)
        return select(call("equal", total, 0), 0, call("exp", read(scores, at) - largest) / total)

    sums = product_sums(map_over(scores.shape, wide, share), _for_each_head(value, query), wide)
    return map_over(sums.shape, dtype, lambda at: read(sums, at))


def _check(query: Tensor, key: Tensor, value: Tensor, mask: Tensor | None) -> None:
    for what, tensor in (("query", query), ("key", key), ("value", value)):
        expect_float(tensor, what)
        expect_rank(tensor, 2, what)
    keys = f"the key {describe(key.shape)}"
    message = f"{keys} and the query {describe(query.shape)} differ in their last axis"
    same_size(query.shape[-1], key.shape[-1], message)
    message = f"{keys} and the value {describe(value.shape)} differ in length"
    same_size(key.shape[-2], value.shape[-2], message)
    if mask and mask.dtype.kind in "iu":
        raise ArgumentTypeError(f"the mask is {mask.dtype}; try mask != 0 for the keys to be seen")


def _for_each_head(shared: Tensor, query: Tensor) -> Tensor:
    """Repeat each head of the keys or values for the query heads that it serves."""
    if min(len(shared.shape), len(query.shape)) < 3:
        return shared
    *batch, few, length, width = shared.shape
    heads = query.shape[-3]
    if few in (0, 1, heads) or heads in (0, 1):
        return shared
    same_size(heads % few, 0, f"{heads} query heads do not split into {few} groups")
    group = as_extent(heads // few)
    return map_over(
        (*batch, heads, length, width),
        shared.dtype,
        lambda at: read(shared, (*at[:-3], at[-3] // group, *at[-2:])),
    )
