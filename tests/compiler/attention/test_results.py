"""Fused attention against the unfused graph, which the reference device interprets."""

import numpy as np
import pytest

import graphdsl as dml
from graphdsl.builder import builder_of
from tests.support import assert_close, build, noise

SHAPES = ["N", 4, "L", 20], ["N", 2, "S", 20], ["N", 2, "S", 7]
SIZES = [(1, 1, 1), (1, 1, 700), (2, 2, 301), (1, 3, 17), (2, 49, 49), (1, 130, 530), (1, 60, 7)]


def operands(n, length, keys):
    return noise(n, 4, length, 20), noise(n, 2, keys, 20), noise(n, 2, keys, 7)


def both(device, network, *inputs):
    return build(device, network, *inputs), build("reference", network, *inputs)


def assert_same(result, expected, tolerance=1e-5):
    """NaNs and infinities must be in the same places."""
    finite = np.isfinite(expected)
    np.testing.assert_array_equal(np.where(finite, 0, result), np.where(finite, 0, expected))
    assert_close(result[finite], expected[finite], tolerance)


def plain(q, k, v, added):
    return dml.activation_soft_max(q @ k.swapaxes(-1, -2) + added) @ v


def exponentials(q, k, added, lowest=None):
    s = q @ k.swapaxes(-1, -2) + added
    largest = s.max(axis=-1, keepdims=True)
    e = np.exp(s - (largest if lowest is None else np.maximum(largest, lowest)))
    return e, e.sum(axis=-1, keepdims=True)


def by_hand(q, k, v, added):
    e, total = exponentials(q, k, added)
    return e / total @ v


def with_a_guarded_total(q, k, v, added):
    e, total = exponentials(q, k, added)
    return e / np.where(total > 0, total, 1) @ v


def with_a_clamped_pivot(q, k, v, added):
    e, total = exponentials(q, k, added, lowest=-3)
    return (e @ v) / (total + 1e-9)


def shifted_first(q, k, v, added):
    s = q @ k.swapaxes(-1, -2) + added
    return np.nan_to_num(dml.activation_soft_max(s - s.max(axis=-1, keepdims=True))) @ v


def without_nan(q, k, v, added):
    weights = dml.activation_soft_max(q @ k.swapaxes(-1, -2) + added)
    return np.where(np.isnan(weights), 0, weights) @ v


@pytest.mark.parametrize("causal", [False, True])
def test_random_masks_at_ragged_sizes(compiling_device, causal):
    def network(q, k, v, mask):
        return dml.attention(q, k, v, mask > 0, causal=causal)

    model, oracle = both(compiling_device, network, *SHAPES, ["N", 1, "L", "S"])
    for seed, (n, length, keys) in enumerate(SIZES):
        mask = noise(n, 1, length, keys, seed=seed) + noise(n, 1, length, 1, seed=seed)
        mask[:, :, 1::5] = -1
        arrays = *operands(n, length, keys), mask
        assert_same(result := model(*arrays), oracle(*arrays))
        assert not result[:, :, 1::5].any()


@pytest.mark.slow_on("cuda-sim")
@pytest.mark.parametrize("sizes", SIZES[1::2])
def test_known_sizes(compiling_device, sizes):
    arrays = operands(*sizes)
    model, oracle = both(compiling_device, lambda *x: dml.attention(*x, causal=True), *arrays)
    assert_same(model(*arrays), oracle(*arrays))


@pytest.mark.slow_on("cuda-sim")
@pytest.mark.parametrize(
    "network",
    [
        plain,
        by_hand,
        with_a_guarded_total,
        with_a_clamped_pivot,
        shifted_first,
        without_nan,
        dml.attention,
    ],
)
def test_rows_with_no_key_or_no_number_give_what_the_formula_gives(compiling_device, network):
    model, oracle = both(compiling_device, network, ["L", 8], ["S", 8], ["S", 5], ["L", "S"])
    assert any("attention" in kernel.name for kernel in model.kernels)
    for length, keys in [(7, 600), (30, 300)]:
        added = np.zeros((length, keys), np.float32)
        added[0], added[1], added[2, :-1] = -np.inf, np.finfo(np.float32).min, -np.inf
        added[3, 1:], added[4, 290], added[5, 3] = -np.inf, np.nan, np.inf
        arrays = noise(length, 8), noise(keys, 8), noise(keys, 5), added
        assert_same(model(*arrays), oracle(*arrays))


def test_scores_of_ten_thousand(compiling_device):
    """The operands are whole numbers, so the scores are exact, and only the softmax is tested."""
    model, oracle = both(compiling_device, lambda *x: dml.attention(*x, scale=1), *SHAPES)
    for sizes in SIZES[1::2]:
        q, k, v = operands(*sizes)
        q, k = np.rint(q), np.rint(k)
        q[..., 0], k[..., 0] = np.where(q[..., 0] < 0, -100, 100), 100
        assert_same(model(q, k, v), oracle(q, k, v))
        assert_same(model(q * 16, k, v), oracle(q * 16, k, v))


@pytest.mark.parametrize("sizes", [(0, 3, 5), (1, 0, 5), (1, 3, 0), (1, 30, 0)])
def test_empty_axes(compiling_device, sizes):
    def network(q, k, v):
        return plain(q[:, :2], k, v, 0)

    model, oracle = both(compiling_device, network, *SHAPES)
    np.testing.assert_array_equal(model(*operands(*sizes)), oracle(*operands(*sizes)))


def test_constants_keep_their_values_when_fusion_changes_the_order_of_their_use():
    def network(q):
        keys, values, bias = (builder_of(q).constant(noise(8, 8, seed=i)) for i in range(3))
        return dml.activation_soft_max(q @ keys + bias) @ values

    model, oracle = both("cpu", network, [8, 8])
    assert_same(model(noise(8, 8)), oracle(noise(8, 8)))


@pytest.mark.parametrize("rows", [1, 9])
def test_a_mean_of_millions_of_equal_values_keeps_its_accuracy(rows):
    keys = np.zeros((5_000_000, 1), np.float32)
    arrays = np.ones((rows, 1), np.float32), keys, keys + np.float32(0.1)
    assert_close(build("cpu", dml.attention, *arrays)(*arrays), np.full((rows, 1), 0.1))


@pytest.mark.parametrize("sizes", [(1, 1, 700), (1, 130, 530)])
def test_results_do_not_depend_on_the_number_of_threads(sizes):
    devices = (dml.Device("cpu", threads=threads) for threads in (1, 3))
    one, three = (build(x, dml.attention, *SHAPES)(*operands(*sizes)) for x in devices)
    np.testing.assert_array_equal(one, three)


@pytest.mark.parametrize("sizes", [(1, 1, 700), (2, 130, 130)])
def test_check_follows_attention_whether_or_not_its_keys_are_cut(sizes):
    model = build("cpu", dml.attention, *SHAPES)
    assert dml.check(model, sizes=dict(zip("NLS", sizes, strict=True))).ok


def test_explain_leaves_out_the_formula_for_the_parts_of_the_keys(compiling_device):
    text = str(build(compiling_device, dml.attention, *SHAPES).explain())
    assert "merged attention of ... values" in text
    assert "max(" not in text
