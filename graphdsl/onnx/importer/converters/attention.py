"""ONNX Runtime's attention and rotary operators. ONNX's own are expanded as functions.

Heads are `[batch, heads, length, size]`, and a hidden state is `[batch, length, heads * size]`.
"""

import itertools
import math
from collections.abc import Callable, Iterator

from onnx.defs import OpSchema

from graphdsl.errors import ArgumentError, ShapeError
from graphdsl.graph.arguments import as_integer
from graphdsl.ir.index import Index, maximum, minimum
from graphdsl.ir.shapes import describe
from graphdsl.ir.tensor import computed_as
from graphdsl.onnx.importer.converters.fused import plus
from graphdsl.onnx.importer.node import Node, with_type
from graphdsl.onnx.importer.registry import microsoft
from graphdsl.ops import library as dml
from graphdsl.ops.core.expression import Expression

_INT, _INTS, _FLOAT = OpSchema.AttrType.INT, OpSchema.AttrType.INTS, OpSchema.AttrType.FLOAT
_MASKED = -10000.0


@microsoft(
    "Attention",
    "input weights bias? mask_index? past? attention_bias? past_sequence_length?",
    "output present?",
    do_rotary=0,
    mask_filter_value=_MASKED,
    num_heads=_INT,
    past_present_share_buffer=0,
    qkv_hidden_sizes=_INTS,
    rotary_embedding_dim=0,
    scale=0.0,
    unidirectional=0,
)
def attention(node: Node) -> tuple[Expression, ...]:
    node.refuse_any("do_rotary", "rotary_embedding_dim")
    node.refuse_any("past_present_share_buffer", "past_sequence_length")
    x, weights, heads = _of_rank(node, "input", 3), _of_rank(node, "weights", 2), _heads(node)
    widths = node["qkv_hidden_sizes"] or [weights.shape[1] // 3] * 3
    if len(widths) != 3:
        raise ArgumentError(f"qkv_hidden_sizes must be three sizes, not {widths}")
    query, key, value = (
        _as_heads(plus(x @ matrix, bias), heads)
        for matrix, bias in zip(dml.split(weights, 1, widths), _biases(node, widths), strict=True)
    )
    if node.optional("past") is not None:
        keys, values = dml.split(_of_rank(node, "past", 5), 0, [1, 1])
        key, value = dml.join([keys[0], key], 2), dml.join([values[0], value], 2)
    result = _attend(node, query, key, value, node.optional("mask_index"))
    return (result, dml.join([key[None], value[None]], 0)) if node.wants(1) else (result,)


@microsoft(
    "MultiHeadAttention",
    "query key? value? bias? key_padding_mask? attention_bias? past_key? past_value? "
    "past_sequence_length? cache_indirection?",
    "output present_key? present_value? qk?",
    mask_filter_value=_MASKED,
    num_heads=_INT,
    scale=0.0,
    unidirectional=0,
)
def multi_head_attention(node: Node) -> tuple[Expression, ...]:
    node.refuse_any("past_sequence_length", "cache_indirection", "qk")
    if node.optional("value") is None:
        node.refuse("a 'query' or a 'key' that has the values packed into it is not supported")
    heads, is_projected = _heads(node), node.input("key").ndim == 4
    query = _of_rank(node, "query", 3)
    key, value = (_of_rank(node, x, 4 if is_projected else 3) for x in ("key", "value"))
    width = heads * value.shape[3] if is_projected else value.shape[2]
    biases = _biases(node, [query.shape[2], query.shape[2], width])
    query = _as_heads(plus(query, biases[0]), heads)
    if not is_projected:  # Keys and values that come as heads have had their biases.
        key, value = (
            _as_heads(plus(key, biases[1]), heads),
            _as_heads(plus(value, biases[2]), heads),
        )
    # With other lengths, ONNX Runtime's back ends line queries up with different keys.
    unequal = (query.shape[2] - 1) * (key.shape[2] - query.shape[2])
    if _has_past(node):
        key = dml.join([node.input("past_key"), key], 2)
        value = dml.join([node.input("past_value"), value], 2)
    result = _attend(node, query, key, value, node.optional("key_padding_mask"))
    if node["unidirectional"]:
        message = "'unidirectional' needs one query, or as many as there are new keys"
        node.require(result, message, [unequal, -unequal])
    return result, key, value


@microsoft(
    "GroupQueryAttention",
    "query key? value? past_key? past_value? seqlens_k total_sequence_length cos_cache? sin_cache? "
    "position_ids? attention_bias? head_sink? k_scale? v_scale? q_norm_weight? k_norm_weight? "
    "query_seqlens?",
    "output present_key? present_value? output_qk?",
    causal=1,
    do_rotary=0,
    k_norm_epsilon=_FLOAT,
    k_quant_type="NONE",
    kv_cache_bit_width=0,
    kv_num_heads=_INT,
    local_window_size=-1,
    num_heads=_INT,
    q_norm_epsilon=_FLOAT,
    qk_norm_epsilon=1e-6,
    qk_output=0,
    rotary_interleaved=0,
    scale=0.0,
    sliding_window_cache=0,
    smooth_softmax=-1,
    softcap=0.0,
    v_quant_type="NONE",
)
def group_query_attention(node: Node) -> tuple[Expression, ...]:
    """Each sequence has its own length, so its new keys go in at its own place in the cache."""
    node.refuse_any("k_scale", "v_scale", "k_quant_type", "v_quant_type", "kv_cache_bit_width")
    node.refuse_any("q_norm_weight", "k_norm_weight")
    node.refuse_any("q_norm_epsilon", "k_norm_epsilon", "qk_norm_epsilon")
    node.refuse_any("causal", "query_seqlens", "sliding_window_cache", "qk_output", "output_qk")
    query, key, value = _grouped_heads(node)
    (batch, _, length, _), total = query.shape, node.size("total_sequence_length")
    cached = _of_rank(node, "past_key", 4).shape[2] if _has_past(node) else 0
    room = maximum(total, cached)

    # A first prompt has no past, and may be padded at its end.
    is_first = dml.equals(_filled(node, total), _filled(node, length))
    ends = node.input("seqlens_k").reshape(batch, 1) + 1
    starts = _checked(node, dml.where(is_first, 0, ends - length), minimum(cached, room - length))
    places = starts + _counting(node, length)
    if node["do_rotary"]:
        positions = places
        if (given := node.optional("position_ids")) is not None:
            given = given.reshape(batch, length)
            positions = dml.where(is_first, given[:1, :1] + places, given)
        rotate = _rotation(node, positions, node["rotary_interleaved"])
        query, key = rotate(query), rotate(key)
    key, value = _caches(node, key, value, starts, room)

    behind = places[:, None, :, None] - _counting(node, room)
    is_seen = (behind >= 0) & (_counting(node, room) < ends[:, None, :, None])
    if (window := node["local_window_size"]) != -1:
        is_seen &= behind < as_integer(window, "local_window_size", 1)
    bias = None
    if node.optional("attention_bias") is not None:
        bias = _lengthened(_of_rank(node, "attention_bias", 4), 3, room)
    if node["softcap"] or node["smooth_softmax"] == 1 or node.optional("head_sink") is not None:
        result = _attend_with_cap_or_sink(node, query, key, value, is_seen, bias)
    else:
        mask = is_seen if bias is None else dml.where(is_seen, bias, -math.inf)
        # The mask is causal already. Saying so lets a prompt skip the keys ahead of it.
        result = dml.attention(query, key, value, mask, node["scale"] or None, causal=True)
    return _as_hidden(with_type(result, query)), key, value


@microsoft(
    "RotaryEmbedding",
    "input position_ids cos_cache sin_cache",
    interleaved=0,
    is_packed_batching=0,
    num_heads=0,
    rotary_embedding_dim=0,
    scale=1.0,
)
def rotary_embedding(node: Node) -> Expression:
    node.refuse_any("is_packed_batching", "scale")
    x, positions = node.input("input"), node.input("position_ids")
    turned = 2 * _of_rank(node, "cos_cache", 2).shape[1]
    heads = x
    if x.ndim != 4:
        width = _of_rank(node, "input", 3).shape[2]
        heads = _as_heads(x, _heads(node) if node["num_heads"] else width // turned)
    if positions.ndim < 2:  # It is that of the first token.
        positions = positions.reshape(1, 1) + _counting(node, heads.shape[2])
    result = _rotation(node, positions, node["interleaved"])(heads)
    spare = (node["rotary_embedding_dim"] or heads.shape[3]) - turned
    message = "its caches must be half as wide as 'rotary_embedding_dim', or else as a head"
    node.require(result, message, [spare, -spare])
    return result if x.ndim == 4 else _as_hidden(result)


def _attend(
    node: Node, query: Expression, key: Expression, value: Expression, mask: Expression | None
) -> Expression:
    """Attend with a padding mask, which only lowers scores, so a row always sees some key."""
    added = node.optional("attention_bias")
    if mask is not None:
        is_seen = _padding_mask(node, mask, query.shape[0], key.shape[2])
        penalty = node.constant(node["mask_filter_value"], computed_as(query.dtype))
        added = plus(dml.where(is_seen, 0, penalty), added)
    is_causal = bool(node["unidirectional"])
    return _as_hidden(dml.attention(query, key, value, added, node["scale"] or None, is_causal))


def _padding_mask(node: Node, mask: Expression, batch: Index, keys: Index) -> Expression:
    """Return which keys count, from flags, or from each sequence's end and then any start."""
    if mask.ndim in (2, 3):
        return (mask[:, None, None] if mask.ndim == 2 else mask[:, None]) > 0
    if mask.ndim != 1 or mask.shape == (3 * batch + 2,):
        node.refuse(f"a padding mask of the shape {describe(mask.shape)} is not supported")
    places = _counting(node, keys)
    if mask.shape == (2 * batch,):
        bounds = mask.reshape(2, batch, 1, 1, 1)
        return (places < bounds[0]) & (places >= bounds[1])
    return places < mask.reshape(batch, 1, 1, 1)


def _attend_with_cap_or_sink(
    node: Node,
    query: Expression,
    key: Expression,
    value: Expression,
    is_seen: Expression,
    bias: Expression | None,
) -> Expression:
    """Write out the formula. A sink is one more score in each softmax, which has no value."""
    (batch, heads, _, size), dtype = query.shape, computed_as(query.dtype)

    def for_each_head(x: Expression) -> Expression:
        _, few, *rest = x.shape
        copies = dml.broadcast_to(x.astype(dtype)[:, :, None], [batch, few, heads // few, *rest])
        return copies.reshape(batch, heads, *rest)

    scale = node["scale"] or as_integer(size, "the size of a head", 1) ** -0.5
    scores = query.astype(dtype) @ for_each_head(key).swapaxes(2, 3) * scale
    if cap := node["softcap"]:
        scores = dml.tanh(scores / cap) * cap
    scores = dml.where(is_seen, plus(scores, bias), -math.inf)
    if (sinks := node.optional("head_sink")) is not None:
        sinks = sinks.astype(dtype).reshape(heads, 1, 1)
    else:
        sinks = node.constant(0 if node["smooth_softmax"] == 1 else -math.inf, dtype)
    largest = dml.maximum(dml.reduce_max(scores, [3], keepdims=True), sinks)
    weights = dml.exp(scores - largest)
    total = dml.reduce_sum(weights, [3], keepdims=True) + dml.exp(sinks - largest)
    # Padding that lies beyond a window sees nothing, and must not put NaN in a later cache.
    return dml.where(total > 0, weights / total, 0) @ for_each_head(value)


def _grouped_heads(node: Node) -> list[Expression]:
    """Return the queries, keys and values, which may lie side by side in the first input."""
    counts = [_heads(node), *[_heads(node, "kv_num_heads")] * 2]
    if counts[0] % counts[1]:
        raise ArgumentError(f"{counts[0]} query heads do not split into {counts[1]} groups")
    if node.optional("key") is None and node.optional("value") is None:
        return dml.split(_as_heads(_of_rank(node, "query", 3), sum(counts)), 1, counts)
    parts = (_of_rank(node, name, 3) for name in ("query", "key", "value"))
    query, *others = itertools.starmap(_as_heads, zip(parts, counts, strict=True))
    for other in others:
        spare = other.shape[2] - query.shape[2]
        node.require(other, "'key' and 'value' must be as long as 'query'", [spare, -spare])
    return [query, *others]


def _caches(
    node: Node, key: Expression, value: Expression, starts: Expression, room: Index
) -> Iterator[Expression]:
    """Yield caches of `room` places: the past up to each sequence's start, the new, and zeros."""
    batch, heads, length, size = key.shape
    ahead = _counting(node, room)[:, None] - starts[:, :, None, None]
    indices = dml.broadcast_to(dml.maximum(ahead, 0), [batch, heads, room, size])
    is_past, is_used = ahead < 0, ahead < length
    for past, new in [(node.optional("past_key"), key), (node.optional("past_value"), value)]:
        rest = dml.where(is_used, dml.gather_elements(new, indices, 2, "clamp"), 0)
        yield rest if past is None else dml.where(is_past, _lengthened(past, 2, room), rest)


def _rotation(
    node: Node, positions: Expression, interleaved: int
) -> Callable[[Expression], Expression]:
    """Return a function that turns each head's first pairs by the caches' rows at `positions`.

    A pair is two neighbours if they are `interleaved`, and else one number from each half.
    """
    cos, sin = (
        dml.take(_of_rank(node, name, 2), positions, 0)[:, None]
        for name in ("cos_cache", "sin_cache")
    )
    half, signs = cos.shape[-1], node.constant([-1, 1] if interleaved else [[-1], [1]], sin.dtype)
    cos, sin = (x[..., None] if interleaved else x[..., None, :] for x in (cos, sin))

    def rotate(heads: Expression) -> Expression:
        *rows, size = heads.shape
        turning, rest = dml.split(heads, 3, [2 * half, size - 2 * half])
        pairs = turning.astype(computed_as(heads.dtype))
        pairs = pairs.reshape(*rows, half, 2) if interleaved else pairs.reshape(*rows, 2, half)
        partners = pairs[..., ::-1] if interleaved else pairs[..., ::-1, :]
        turned = with_type((pairs * cos + partners * signs * sin).reshape(turning.shape), heads)
        return turned if size == 2 * half else dml.join([turned, rest], 3)

    return rotate


def _checked(node: Node, starts: Expression, last: Index) -> Expression:
    """Return `starts`, through a gather that fails in a run where one is not from 0 to `last`."""
    indices = dml.where(starts < 0, last + 1, starts)
    return dml.take(_counting(node, maximum(last + 1, 0)), indices, 0)


def _lengthened(x: Expression, axis: int, size: Index) -> Expression:
    added = [size - x.shape[axis] if place == axis else 0 for place in range(x.ndim)]
    return dml.padding(x, dml.PaddingMode.CONSTANT, 0, [0] * x.ndim, added)


def _as_heads(hidden: Expression, heads: Index) -> Expression:
    batch, length, width = hidden.shape
    return hidden.reshape(batch, length, heads, width // heads).transpose(0, 2, 1, 3)


def _as_hidden(heads: Expression) -> Expression:
    batch, count, length, size = heads.shape
    return heads.transpose(0, 2, 1, 3).reshape(batch, length, count * size)


def _biases(node: Node, widths: list[Index]) -> list[Expression | None]:
    bias = node.optional("bias")
    return [None] * 3 if bias is None else [*dml.split(bias, 0, widths)]


def _heads(node: Node, name: str = "num_heads") -> int:
    return as_integer(node[name], name, 1)


def _has_past(node: Node) -> bool:
    keys, values = (node.optional(name) is not None for name in ("past_key", "past_value"))
    if keys != values:
        raise ArgumentError("it must have both 'past_key' and 'past_value', or neither")
    return keys


def _of_rank(node: Node, name: str, rank: int) -> Expression:
    if (x := node.input(name)).ndim != rank:
        raise ShapeError(f"its {name!r} is {describe(x.shape)}, but must have {rank} axes")
    return x


def _counting(node: Node, count: Index) -> Expression:
    return dml.fill_value_sequence(node.builder, [count], "int32")


def _filled(node: Node, size: Index) -> Expression:
    return dml.fill_value_constant(node.builder, [], "int64", size)
