"""Linear layers and attention."""

import math

from graphdsl.builder import builder_of
from graphdsl.errors import ArgumentError, ArgumentTypeError, ShapeError
from graphdsl.functional.activations import expect_no_dropout
from graphdsl.functional.arguments import expect_rank, expect_shape, layer, require
from graphdsl.graph.arguments import as_integer
from graphdsl.ir.index import product
from graphdsl.ir.shapes import describe
from graphdsl.ir.tensor import BOOL, DType, is_float
from graphdsl.ops import library as dml
from graphdsl.ops.core.expression import Expression


@layer
def linear(input: Expression, weight: Expression, bias: Expression | None = None) -> Expression:
    """`input @ weight.T + bias`, where the weight is `[outputs, inputs]`."""
    return _linear(input, weight, bias)


@layer
def bilinear(
    input1: Expression, input2: Expression, weight: Expression, bias: Expression | None = None
) -> Expression:
    """`input1 @ weight[i] @ input2 + bias[i]` for each output `i`."""
    expect_rank(weight, "weight", 3)
    expect_shape(input1, "input1", [*input1.shape[:-1], weight.shape[1]])
    expect_shape(input2, "input2", [*input1.shape[:-1], weight.shape[2]])
    pairs, count = input1[..., None] * input2[..., None, :], product(weight.shape[1:])
    flat = weight.reshape(weight.shape[0], count)
    return _linear(pairs.reshape(*input1.shape[:-1], count), flat, bias)


@layer
def scaled_dot_product_attention(
    query: Expression,
    key: Expression,
    value: Expression,
    attn_mask: Expression | None = None,
    dropout_p: float = 0.0,
    is_causal: bool = False,
    scale: float | None = None,
    enable_gqa: bool = False,
) -> Expression:
    """`softmax(query @ key.mT * scale + attn_mask) @ value`. A bool mask is True for what is seen.

    `is_causal` lines the first query up with the first key, whereas `dml.attention` lines up the
    last ones.
    """
    expect_no_dropout(dropout_p, True, "pass dropout_p=0")
    for shared in () if enable_gqa else (key, value):
        if min(shared.ndim, query.ndim) > 2 and 1 not in (shared.shape[-3], query.shape[-3]):
            few, heads = shared.shape[-3], query.shape[-3]
            message = f"{heads} query heads can share {few} others only with enable_gqa=True"
            require(message, few - heads, heads - few)
    if is_causal and attn_mask is not None:
        raise ArgumentError("give attn_mask or is_causal, but not both")
    if is_causal and query.shape[-2:-1] != key.shape[-2:-1]:
        lengths = query.shape[-2:-1] + key.shape[-2:-1]
        seen = dml.lower_triangle(dml.fill_value_constant(builder_of(query), lengths, BOOL, True))
        return dml.attention(query, key, value, seen, scale)
    return dml.attention(query, key, value, attn_mask, scale, is_causal)


@layer
def multi_head_attention_forward(
    query: Expression,
    key: Expression,
    value: Expression,
    embed_dim_to_check: int,
    num_heads: int,
    in_proj_weight: Expression | None,
    in_proj_bias: Expression | None,
    bias_k: Expression | None,
    bias_v: Expression | None,
    add_zero_attn: bool,
    dropout_p: float,
    out_proj_weight: Expression,
    out_proj_bias: Expression | None,
    training: bool = True,
    key_padding_mask: Expression | None = None,
    need_weights: bool = True,
    attn_mask: Expression | None = None,
    use_separate_proj_weight: bool = False,
    q_proj_weight: Expression | None = None,
    k_proj_weight: Expression | None = None,
    v_proj_weight: Expression | None = None,
    static_k: Expression | None = None,
    static_v: Expression | None = None,
    average_attn_weights: bool = True,
    is_causal: bool = False,
) -> tuple[Expression, Expression | None]:
    """What `nn.MultiheadAttention` computes on `[L, N, E]`: its result, and its weights or None.

    Here a bool mask is True for what is hidden, and `is_causal` only says what `attn_mask` holds.
    """
    expect_no_dropout(dropout_p, training, "pass training=False")
    expect_rank(query, "query", 2, 3)
    expect_rank(key, "key", query.ndim)
    expect_rank(value, "value", query.ndim)
    if is_causal and attn_mask is None:
        raise ArgumentError("is_causal describes attn_mask, which must be given too")
    width, heads = (
        as_integer(embed_dim_to_check, "embed_dim_to_check"),
        as_integer(num_heads, "num_heads", 1),
    )
    if query.shape[-1] != width or width % heads:
        raise ShapeError(
            f"the query {describe(query.shape)} must end with {width}, in {heads} equal heads"
        )
    is_batched = query.ndim == 3
    batch = query.shape[1] if is_batched else 1
    separate = [q_proj_weight, k_proj_weight, v_proj_weight]
    weights = separate if use_separate_proj_weight else _thirds(in_proj_weight, width)

    def project(
        part: int, x: Expression, extra: Expression | None = None, static: Expression | None = None
    ) -> Expression:
        """Return the queries, the keys or the values as `[N, heads, length, E / heads]`."""
        if static is not None:
            if extra is not None:
                raise ArgumentError("bias_k and bias_v cannot be added to static_k and static_v")
            return static.reshape(batch, heads, *static.shape[1:])
        if (weight := weights[part]) is None:
            raise ArgumentError(
                "the weights of the query's, key's and value's projections are needed"
            )
        x = _linear(x if is_batched else x[:, None], weight, _thirds(in_proj_bias, width)[part])
        if extra is not None:
            x = dml.join([x, dml.broadcast_to(extra, [1, batch, width])], 0)
        return x.reshape(x.shape[0], batch, heads, width // heads).transpose(1, 2, 0, 3)

    q, k, v = (
        project(0, query),
        project(1, key, bias_k, static_k),
        project(2, value, bias_v, static_v),
    )
    if add_zero_attn:
        k, v = _extended(k, 2, 1), _extended(v, 2, 1)
    mask = _combined_mask(q, attn_mask, key_padding_mask)
    if mask is not None and (added := int(bias_k is not None) + int(add_zero_attn)):
        mask = _extended(mask, mask.ndim - 1, added)
    shares = None
    if need_weights:
        scores = q @ k.transpose(0, 1, 3, 2) / math.sqrt(width // heads)
        shares = dml.activation_soft_max(scores if mask is None else scores + mask)
        shares = dml.reduce_mean(shares, 1) if average_attn_weights else shares
        shares = shares if is_batched else shares[0]
    mixed = dml.attention(q, k, v, mask).transpose(2, 0, 1, 3).reshape(query.shape)
    return _linear(mixed, out_proj_weight, out_proj_bias), shares


def _linear(input: Expression, weight: Expression, bias: Expression | None) -> Expression:
    expect_rank(weight, "weight", 1, 2)
    have, wanted = input.shape[-1] if input.ndim else -1, weight.shape[-1]
    message = (
        f"the weight {describe(weight.shape)} takes {wanted} features, which must be the last "
        f"axis of the input {describe(input.shape)}"
    )
    require(message, have - wanted, wanted - have)
    if input.ndim > 1 and weight.ndim == 2 and is_float(input.dtype):
        return dml.gemm(input, weight, bias, trans_b=dml.MatrixTransform.TRANSPOSE)
    result = input @ weight.transpose()
    return result if bias is None else result + bias


def _thirds(packed: Expression | None, width: int) -> list[Expression | None]:
    return [None] * 3 if packed is None else [*dml.split(packed, 0, [width] * 3)]


def _extended(x: Expression, axis: int, count: int) -> Expression:
    """Add `count` zeros at the end of an axis."""
    ends = [count * (other == axis) for other in range(x.ndim)]
    return dml.padding(x, dml.PaddingMode.CONSTANT, 0, [0] * x.ndim, ends)


def _combined_mask(
    query: Expression, attn_mask: Expression | None, key_padding_mask: Expression | None
) -> Expression | None:
    """Return what the two masks add to the scores, for a query of `[N, heads, L, E / heads]`."""
    batch, heads = query.shape[:2]
    masks = []
    if attn_mask is not None:
        expect_rank(attn_mask, "attn_mask", 2, 3)
        mask = _additive(attn_mask, query.dtype)
        masks.append(mask if mask.ndim == 2 else mask.reshape(batch, heads, *mask.shape[1:]))
    if key_padding_mask is not None:
        expect_rank(key_padding_mask, "key_padding_mask", 1, 2)
        masks.append(_additive(key_padding_mask, query.dtype)[..., None, None, :])
    return sum(masks[1:], masks[0]) if masks else None


def _additive(mask: Expression, dtype: DType) -> Expression:
    if mask.dtype.kind in "iu":
        raise ArgumentTypeError(f"a mask must be bool or float, not {mask.dtype}")
    return dml.where(mask, -math.inf, 0.0).astype(dtype) if mask.dtype == BOOL else mask
