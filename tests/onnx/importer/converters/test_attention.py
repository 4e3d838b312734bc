import re

import numpy as np
import pytest
from onnx import TensorProto, helper

import graphdsl as dml
from tests.onnx.importer.converters.microsoft import assert_refused, check, int32, model_of
from tests.onnx.support import assert_matches, onnx_runtime
from tests.support import assert_close, noise

FLAGS = int32([1, 1, 0, 1], [1, 0, 0, 0])
EACH_QUERY = np.int32(noise(2, 4, 4) > 0) | np.eye(4, dtype=np.int32)
SELF = {"input": noise(2, 4, 6), "weights": noise(6, 24) / 2, "bias": noise(24), "num_heads": 2}
CROSS = {x: noise(2, 4, 8, seed=seed) for seed, x in enumerate(["query", "key", "value"])}
CROSS |= {"num_heads": 2}
PRESENT = "output present_key present_value"


def ids(options):
    return "-".join(options) if isinstance(options, dict) else None


def past(*shape):
    return {"past_key": noise(*shape), "past_value": noise(*shape, seed=1)}


def caches(half):
    return {"cos_cache": np.cos(noise(12, half)), "sin_cache": np.sin(noise(12, half))}


@pytest.mark.parametrize(
    "options",
    [
        {"scale": 0.2},
        {"unidirectional": 1},
        {"mask_index": int32(4, 2)},
        {"mask_index": int32(4, 3, 1, 2)},
        {"mask_index": int32(4, 0), "mask_filter_value": -3e38},
        {"mask_index": FLAGS, "mask_filter_value": -2.0},
        {"mask_index": FLAGS, "unidirectional": 1},
        {"mask_index": FLAGS[:, ::-1], "unidirectional": 1, "mask_filter_value": -2.0},
        {"mask_index": EACH_QUERY, "attention_bias": noise(1, 2, 4, 4)},
        {"attention_bias": noise(2, 1, 4, 4)},
        {"qkv_hidden_sizes": [6, 6, 12]},
    ],
    ids=ids,
)
def test_attention(options):
    check("Attention", **SELF, **options)


@pytest.mark.parametrize("options", [{}, {"unidirectional": 1, "mask_index": int32(7, 5)}], ids=ids)
def test_attention_with_a_past(options):
    check("Attention", "output present", **SELF, past=noise(2, 2, 2, 3, 4), **options)


@pytest.mark.parametrize(
    "options",
    [
        {"scale": 0.2, "bias": noise(24)},
        {"key": noise(2, 7, 8), "value": noise(2, 7, 12), "bias": noise(28)},
        {"key": noise(2, 2, 7, 4), "value": noise(2, 2, 7, 4, seed=1), "bias": noise(24)},
        {"unidirectional": 1},
        {"unidirectional": 1, "query": noise(2, 1, 8)},
        {"key_padding_mask": int32(4, 2)},
        {"key_padding_mask": FLAGS, "mask_filter_value": -2.0},
        {"key_padding_mask": EACH_QUERY, "attention_bias": noise(1, 2, 4, 4)},
        {"outputs": PRESENT, "bias": noise(24)},
        {"outputs": PRESENT, "unidirectional": 1, "bias": noise(24), **past(2, 2, 3, 4)},
        {"outputs": PRESENT, "key_padding_mask": np.c_[FLAGS, FLAGS], **past(2, 2, 4, 4)},
    ],
    ids=ids,
)
def test_multi_head_attention(options):
    check("MultiHeadAttention", **CROSS | options)


def grouped(length, ends, cached=None, total=None, dtype=np.float32):
    """The arguments for `length` new tokens, after which the sequences have these lengths."""
    batch = len(ends)
    arrays = {
        "query": noise(batch, length, 128),
        "key": noise(batch, length, 64),
        "value": noise(batch, length, 64, seed=1),
        **({} if cached is None else past(batch, 2, cached, 32)),
    }
    return {name: x.astype(dtype) for name, x in arrays.items()} | {
        "seqlens_k": int32(*ends) - 1,
        "total_sequence_length": np.array(total or max(ends), np.int32),
        "num_heads": 4,
        "kv_num_heads": 2,
    }


STEPS = {
    "prompt": (5, [5, 5]),
    "padded prompt": (5, [5, 3], 0),
    "prompt in a buffer": (5, [5, 5], 9),
    "token": (1, [7, 4], 6),
    "token in a buffer": (1, [3, 6], 9),
    "later prompt": (3, [7], 4),
}


@pytest.mark.parametrize("step", STEPS)
@pytest.mark.parametrize(
    "options",
    [
        {},
        {"local_window_size": 3, "scale": 0.1},
        {"do_rotary": 1, **caches(16)},
        {"do_rotary": 1, "rotary_interleaved": 1, **caches(8)},
        {"softcap": 1.5, "scale": 0.3},
        {"smooth_softmax": 1},
        {"head_sink": noise(4)},
    ],
    ids=ids,
)
def test_group_query_attention(step, options):
    check("GroupQueryAttention", PRESENT, **grouped(*STEPS[step]), **options)


@pytest.mark.parametrize("step", STEPS)
def test_group_query_attention_packed_and_with_positions_and_a_bias(step):
    given, (length, ends, *_) = grouped(*STEPS[step]), STEPS[step]
    given["query"] = np.concatenate([given["query"], given.pop("key"), given.pop("value")], -1)
    positions = np.arange(len(ends) * length).reshape(-1, length)[:, ::-1] // 2 + 1
    given |= {"do_rotary": 1, "position_ids": positions, **caches(16)}
    given |= {"attention_bias": noise(1, 4, length, max(ends))}
    check("GroupQueryAttention", PRESENT, **given)
    check("GroupQueryAttention", PRESENT, **given, softcap=2.0)


def test_group_query_attention_in_float16():
    check("GroupQueryAttention", PRESENT, **grouped(1, [7, 4], 6, dtype="f2"), tolerance=1e-3)


def any_sizes(**options):
    model, _ = model_of("GroupQueryAttention", PRESENT, **grouped(1, [2], 1), **options)
    for input in model.graph.input:
        if input.name.startswith(("past", "query", "key", "value", "seqlens")):
            axes = input.type.tensor_type.shape.dim
            axes[0].dim_param = "batch"
            if len(axes) > 1:
                axes[-2].dim_param = "past" if len(axes) == 4 else "length"
    return model


def arrays_of(arguments):
    return {name: x for name, x in arguments.items() if isinstance(x, np.ndarray)}


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"do_rotary": 1, **caches(16)}, {"softcap": 2.0}], ids=ids)
def test_one_build_takes_prompts_and_tokens_with_one_attention_kernel(compiling_device, options):
    feeds = [arrays_of(grouped(*x) | options) for x in list(STEPS.values())[1:]]
    model = assert_matches(any_sizes(**options), compiling_device, *feeds).build()
    assert len(re.findall(r"attention_\d+:", model.explain())) == 1
    with pytest.raises(dml.IndexRangeError):
        model.run(arrays_of(grouped(1, [9], 3, total=4) | options))


def test_the_caches_of_group_query_attention_may_be_states():
    source, state = any_sizes(), {"past_key": "present_key", "past_value": "present_value"}
    # Exporters take the total length from the shape of a mask.
    (total,) = (x for x in source.graph.input if x.name == "total_sequence_length")
    total.CopyFrom(helper.make_tensor_value_info("mask", TensorProto.FLOAT, ["total"]))
    to_int32 = helper.make_node("Cast", ["size"], ["total_sequence_length"], to=TensorProto.INT32)
    for node in (to_int32, helper.make_node("Size", ["mask"], ["size"])):
        source.graph.node.insert(0, node)
    shapes = dict.fromkeys(state, (1, 2, "past", 32))
    context = (
        dml.from_onnx(source, "reference", shapes=shapes, state=state).build().create_context()
    )
    oracle, kept = onnx_runtime(source), past(1, 2, 0, 32)
    for length, total in [(3, 3), (1, 4), (1, 5)]:
        feed = arrays_of(grouped(length, [total]))
        feed["mask"] = noise(int(feed.pop("total_sequence_length")))
        expected = oracle(feed | kept)
        assert_close(context.run(feed)["output"], expected["output"])
        kept = {name: expected[output] for name, output in state.items()}


@pytest.mark.parametrize("interleaved", [0, 1])
@pytest.mark.parametrize("positions", [[4], [[3, 0, 11], [2, 2, 5]]], ids=["first", "each"])
@pytest.mark.parametrize(
    ("shape", "half", "options"),
    [
        ((2, 3, 16), 4, {}),
        ((2, 3, 16), 4, {"num_heads": 2, "scale": 1.0}),
        ((2, 3, 16), 2, {"num_heads": 2, "rotary_embedding_dim": 4}),
        ((2, 5, 3, 8), 4, {}),
        ((2, 5, 3, 8), 3, {"num_heads": 5, "rotary_embedding_dim": 6}),
    ],
)
def test_rotary_embedding(shape, half, options, positions, interleaved):
    given = {"input": noise(*shape), "position_ids": np.array(positions), **caches(half)}
    check("RotaryEmbedding", **given, **options, interleaved=interleaved)


ROTARY = {"input": noise(1, 3, 8), "position_ids": np.array([0]), **caches(4)}
GIVEN = {"Attention": SELF, "MultiHeadAttention": CROSS, "RotaryEmbedding": ROTARY}
GIVEN["GroupQueryAttention"] = grouped(2, [2])


@pytest.mark.parametrize(
    ("op_type", "name", "value"),
    [
        ("Attention", "do_rotary", 1),
        ("Attention", "past_present_share_buffer", 1),
        ("Attention", "past_sequence_length", int32(0)),
        ("MultiHeadAttention", "cache_indirection", int32([[0]])),
        ("MultiHeadAttention", "outputs", "output qk"),
        ("GroupQueryAttention", "causal", 0),
        ("GroupQueryAttention", "k_quant_type", "PER_TENSOR"),
        ("GroupQueryAttention", "q_norm_weight", noise(32)),
        ("GroupQueryAttention", "k_norm_epsilon", 0.1),
        ("GroupQueryAttention", "query_seqlens", int32(1)),
        ("GroupQueryAttention", "sliding_window_cache", 1),
        ("RotaryEmbedding", "is_packed_batching", 1),
        ("RotaryEmbedding", "scale", 2.0),
    ],
)
def test_what_is_not_supported_is_refused_by_name(op_type, name, value):
    assert_refused(
        "'qk'" if name == "outputs" else name, op_type, **GIVEN[op_type], **{name: value}
    )


def test_forms_that_are_not_supported_are_refused():
    assert_refused("padding mask", "Attention", **SELF, mask_index=np.ones(8, np.int32))
    assert_refused("packed", "MultiHeadAttention", query=noise(2, 4, 2, 3, 4), num_heads=2)
    short = CROSS | {"query": noise(2, 3, 8)}
    assert_refused("unidirectional", "MultiHeadAttention", **short, unidirectional=1)
