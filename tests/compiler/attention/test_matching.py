"""Which graphs become one attention kernel, and that they keep their meaning."""

import numpy as np
import pytest

import graphdsl as dml
import graphdsl.functional as F
from graphdsl.builder import builder_of
from graphdsl.compiler.plan import AttentionKernel
from graphdsl.ir.evaluation import evaluate
from graphdsl.ir.scalar import loads
from tests.support import TARGETS, assert_close, build, noise, planned_kernels

LENGTH = 40
TRIANGLE = np.tri(LENGTH, dtype=bool)


def softmax(x, axis=-1):
    return dml.activation_soft_max(x, axis)


def scores(q, k):
    return q @ k.swapaxes(-1, -2) * 0.25


def places(x):
    return np.arange(x.shape[-2], like=x)


def by_hand(q, k, v):
    s = scores(q, k)
    e = np.exp(s - s.max(axis=-1, keepdims=True))
    return e / e.sum(axis=-1, keepdims=True) @ v


def divided_last(q, k, v):
    s = scores(q, k)
    e = np.exp(s - s.max(axis=-1, keepdims=True))
    return (e @ v) / e.sum(axis=-1, keepdims=True)


def with_a_sink(q, k, v):
    s, sink = scores(q, k), np.float32([[[1]], [[-2]], [[0]], [[300]]])
    pivot = np.maximum(s.max(axis=-1, keepdims=True), sink)
    e = np.exp(s - pivot)
    return e / (e.sum(axis=-1, keepdims=True) + np.exp(sink - pivot)) @ v


def with_einsum(q, k, v):
    q, k, v = (x.transpose(0, 2, 1, 3) for x in (q, k, v))
    weights = softmax(np.einsum("bihd,bjhd->bhij", q, k) / 4)
    return np.einsum("bhij,bjhd->bihd", weights, v)


def with_merged_heads(q, k, v):
    heads, length = q.shape[1:3]
    q, k, v = (x.reshape(2 * heads, length, -1) for x in (q, k, v))
    s = scores(q, k).reshape(2, heads, length, length) + np.float32([[[1]], [[2]], [[3]], [[4]]])
    return softmax(s.reshape(-1, length, length)) @ v


def with_nan_removed(q, k, v):
    weights = softmax(np.where(places(k) < places(q)[:, None], scores(q, k), -np.inf))
    return np.where(np.isnan(weights), 0, weights) @ v


def with_a_window(q, k, v):
    behind = places(q)[:, None] - places(k)
    return softmax(np.where((behind >= 0) & (behind < 7), scores(q, k), -np.inf)) @ v


def with_added_mask(q, k, v):
    hidden = np.triu(np.full_like(q, -np.inf, shape=(q.shape[-2], k.shape[-2])), 1)
    return softmax(scores(q, k) + hidden) @ v


FORMULAS = {
    "operator": dml.attention,
    "functional": lambda *x: F.scaled_dot_product_attention(*x, is_causal=True),
    "softmax": lambda q, k, v: softmax(scores(q, k)) @ v,
    "by hand": by_hand,
    "divided last": divided_last,
    "sink": with_a_sink,
    "shifted first": lambda q, k, v: softmax((s := scores(q, k)) - s.max(-1, keepdims=True)) @ v,
    "nan_to_num": lambda q, k, v: np.nan_to_num(softmax(scores(q, k))) @ v,
    "einsum": with_einsum,
    "merged heads": with_merged_heads,
    "soft cap": lambda q, k, v: softmax(np.tanh(scores(q, k) / 3) * 3) @ v,
    "keys first": lambda q, k, v: softmax(scores(k, q), -2).swapaxes(-1, -2) @ v,
    "values first": lambda q, k, v: v.swapaxes(-1, -2) @ softmax(scores(k, q), -2),
    "alibi": lambda q, k, v: softmax(scores(q, k) - abs(places(k) - places(q)[:, None])) @ v,
    "scaled weights": lambda q, k, v: softmax(scores(q, k)) * q[..., :1] @ v,
    "NaN removed": with_nan_removed,
    "window": with_a_window,
    "added mask": with_added_mask,
    "finite mask": lambda *x: lowered_where(lambda i, j: abs(i - j) > 2)(*x),
    "finite mask of a whole row": lambda *x: lowered_where(lambda i, j: j >= i)(*x),
}


def attentions(network, *shapes):
    builder = dml.GraphBuilder("cpu")
    builder.output("y", network(*(builder.input(f"x{i}", x) for i, x in enumerate(shapes))))
    kernels = planned_kernels(builder, TARGETS["cpu"])
    return [x.attention for x in kernels if isinstance(x, AttentionKernel)], kernels


def shapes_of(length):
    return [2, 4, length, 16], [2, 4, length, 16], [2, 4, length, 12]


@pytest.mark.parametrize("length", [LENGTH, "T"])
@pytest.mark.parametrize("name", FORMULAS)
def test_each_way_to_write_attention_is_one_kernel(name, length):
    found, kernels = attentions(FORMULAS[name], *shapes_of(length))
    assert len(found) == len(kernels) == 1


@pytest.mark.slow_on("cuda-sim")
@pytest.mark.parametrize("name", FORMULAS)
def test_each_way_to_write_attention_keeps_its_meaning(compiling_device, name):
    arrays = [noise(*shape, seed=i) for i, shape in enumerate(shapes_of(LENGTH))]
    expected = build("reference", FORMULAS[name], *arrays)(*arrays)
    assert_close(build(compiling_device, FORMULAS[name], *shapes_of("T"))(*arrays), expected)


def keys_of_row(attention, row):
    sizes = dict.fromkeys(attention.symbols, LENGTH) | {attention.row: row}
    return evaluate(attention.begin, sizes), evaluate(attention.end, sizes)


def masked_by(mask):
    return lambda q, k, v: softmax(np.where(mask, scores(q, k), -np.inf)) @ v


def masked_where(is_seen):
    return lambda q, k, v: masked_by(is_seen(places(q)[:, None], places(k)))(q, k, v)


def lowered_where(is_hidden):
    def network(q, k, v):
        hidden = is_hidden(places(q)[:, None], places(k)).astype("float32")
        return softmax(scores(q, k) + hidden * np.finfo(np.float32).min) @ v

    return network


def with_a_bias_subtracted(q, k, v):
    behind = places(q)[:, None] - places(k)
    return softmax(np.where(behind >= 0, scores(q, k), -np.inf) - behind) @ v


@pytest.mark.parametrize(
    ("network", "length", "keys"),
    [
        (lambda *x: dml.attention(*x, causal=True), "T", (0, 21)),
        (with_nan_removed, "T", (0, 20)),
        (with_nan_removed, LENGTH, (0, 20)),
        (with_a_window, "T", (14, 21)),
        (with_a_window, LENGTH, (14, 21)),
        (masked_where(lambda i, j: abs(i - j) <= 5), "T", (15, 26)),
        (masked_where(lambda i, j: abs(i - j) <= 5), LENGTH, (15, 26)),
        (masked_where(lambda i, j: ~(abs(i - j) > 5)), "T", (15, 26)),
        (masked_where(lambda i, j: abs(i - j) > 5), "T", (0, LENGTH)),
        (masked_where(lambda i, j: (j <= i) * (j % 3) > 0), "T", (0, 21)),
        (with_a_bias_subtracted, "T", (0, 21)),
        (lowered_where(lambda i, j: j > i), "T", (0, 21)),
        (lowered_where(lambda i, j: j > i), LENGTH, (0, 21)),
        (lowered_where(lambda i, j: abs(i - j) > 2), "T", (18, 23)),
        (lowered_where(lambda i, j: j >= i), "T", (0, LENGTH)),
        (lowered_where(lambda i, j: (j > i) | (j % 2 == 0)), "T", (0, LENGTH)),
        (
            lambda q, k, v: lowered_where(lambda i, j: (j > i) | (k[0, 0, :, 0] > 0))(q, k, v),
            "T",
            (0, LENGTH),
        ),
        (with_added_mask, "T", (0, 21)),
        (with_added_mask, LENGTH, (0, 21)),
        (masked_by(TRIANGLE), LENGTH, (0, 21)),
        (masked_by(TRIANGLE.T), LENGTH, (20, LENGTH)),
        (lambda *x: dml.attention(*x, np.tri(LENGTH, k=3, dtype=bool)), LENGTH, (0, 24)),
        (masked_by(TRIANGLE ^ np.eye(LENGTH, k=-9, dtype=bool)), LENGTH, (0, LENGTH)),
        (lambda q, k, v: softmax(np.where(TRIANGLE, scores(q, k), -1e9)) @ v, LENGTH, (0, LENGTH)),
    ],
)
def test_keys_are_skipped_only_where_position_leaves_them_no_weight(network, length, keys):
    (attention,), _ = attentions(network, *shapes_of(length))
    assert keys_of_row(attention, 20) == keys


@pytest.mark.parametrize(
    "is_seen",
    [
        lambda i, j: j - i <= 2**63 - 1,
        lambda i, j: j - i > 1 - 2**63,
        lambda i, j: j.astype("int32") > i.astype("int32") + (2**31 - 9),
        lambda i, j: j.astype("int32") > i.astype("int32") * 2**27,
        lambda i, j: abs(i - j) < 4,
    ],
    ids=["endless ahead", "endless behind", "wrapping sum", "wrapping product", "both sides"],
)
def test_windows_of_any_width_keep_their_meaning(is_seen):
    def network(q, k, v):
        return dml.attention(q, k, v, is_seen(places(q)[:, None], places(k)))

    arrays = noise(70, 8), noise(90, 8), noise(90, 8, seed=1)
    expected = build("reference", network, *arrays)(*arrays)
    assert_close(build("cpu", network, ["L", 8], ["S", 8], ["S", 8])(*arrays), expected)


def repeated(x):
    """Repeat heads as `transformers` does, and scale them as its exporter does."""
    spread = np.broadcast_to(x[:, :, None], (1, 2, 3, *x.shape[2:]))
    return spread.reshape(1, 6, *x.shape[2:]) * 0.5


@pytest.mark.parametrize(
    ("network", "shared", "heads"),
    [
        (dml.attention, 2, 2),
        (dml.attention, 1, 1),
        (lambda q, k, v: softmax(scores(q, repeated(k))) @ repeated(v), 2, 2),
        (lambda q, k, v: dml.attention(q, np.tile(k, (3, 1, 1)), np.tile(v, (3, 1, 1))), 2, 6),
    ],
)
def test_heads_that_share_their_keys_become_rows(network, shared, heads):
    shapes = [1, 6, "L", 8], [1, shared, "S", 8], [1, shared, "S", 8]
    (attention,), kernels = attentions(network, *shapes)
    assert attention.outer[1].extent == heads
    assert [x.kind for x in kernels] == ["attention", "reduce"]
    arrays = noise(1, 6, 5, 8), noise(1, shared, 9, 8), noise(1, shared, 9, 8, seed=1)
    expected = build("reference", network, *arrays)(*arrays)
    assert_close(build("cpu", network, *shapes)(*arrays), expected)


def with_weights_shown(q, k, v):
    weights = softmax(scores(q, k))
    return weights @ v, weights


def with_another_largest(q, k, v):
    s = scores(q, k)
    e = np.exp(s - s[..., :5].max(axis=-1, keepdims=True))
    return e / e.sum(axis=-1, keepdims=True) @ v


def divided_by_other_totals(q, k, v):
    s = scores(q, k)
    e = np.exp(s - s.max(axis=-1, keepdims=True))
    return (e @ v) / e.sum(axis=-1, keepdims=True)[:, :, ::-1]


@pytest.mark.parametrize(
    ("network", "reason"),
    [
        (with_weights_shown, "an output needs its scores or its weights too"),
        (lambda q, k, v: softmax(scores(q, k), -2) @ v, "is not a softmax over the keys"),
        (lambda q, k, v: softmax(scores(q, k)) ** 2 @ v, "changed after the softmax"),
        (lambda q, k, v: (softmax(scores(q, k)) + 1) @ v, "changed after the softmax"),
        (lambda q, k, v: softmax(scores(q, k)) * TRIANGLE @ v, "changed after the softmax"),
        (lambda q, k, v: softmax((s := scores(q, k)) + s.swapaxes(2, 3)) @ v, "of one product"),
        (with_another_largest, None),
        (divided_by_other_totals, None),
    ],
)
def test_what_only_looks_like_attention_stays_apart(network, reason):
    arrays = [noise(*shape, seed=i) for i, shape in enumerate(shapes_of(LENGTH))]
    model, oracle = (build(x, network, *arrays) for x in ("cpu", "reference"))
    assert not any("attention" in kernel.name for kernel in model.kernels)
    assert reason is None or reason in str(model.explain())
    first = (lambda x: x[0]) if network is with_weights_shown else (lambda x: x)
    assert_close(first(model(*arrays)), first(oracle(*arrays)))


@pytest.mark.parametrize("dtype", ["float16", "bfloat16"])
def test_weights_that_are_cast_to_16_bits_do_not_keep_the_products_apart(dtype):
    def network(*x):
        q, k, v = (each.astype(dtype) for each in x)
        return softmax(scores(q, k).astype("float32")).astype(dtype) @ v

    assert len(attentions(network, *shapes_of("T"))[0]) == 1


def test_memory_grows_with_the_length_and_not_with_its_square():
    shape = [1, 12, 2**16, 64]
    for network in (with_nan_removed, with_added_mask, by_hand):
        _, kernels = attentions(network, shape, shape, shape)
        assert [x.kind for x in kernels] == ["attention"]


@pytest.mark.parametrize(
    "bias",
    [
        lambda behind: behind.astype("float32") * np.float32([[[1]], [[2]]]),
        lambda behind: np.take(builder_of(behind).constant(noise(2, 9)), np.clip(behind, 0, 8), 1),
    ],
    ids=["alibi", "table"],
)
def test_a_large_bias_by_position_is_not_stored_when_weights_are_bound(bias):
    def network(q, k, v):
        return dml.attention(q, k, v, bias(places(q)[:, None] - places(k)))

    (attention,), _ = attentions(network, *[[2, 2**13, 8]] * 3)
    assert max(x.tensor.shape[0] for x in loads(attention.score)) < 2**13
