"""Equal primitives on equal operands are computed once."""

import numpy as np
import pytest

import graphdsl as dml
from tests.support import assert_close, build, noise, run

X, W = noise(6, 8), noise(8, 8)


def test_a_repeated_chain_of_operators_is_computed_once(compiling_device):
    def branch(x, w):
        return dml.activation_soft_max(dml.activation_tanh(x @ w) @ w)

    once = build(compiling_device, lambda x, w: branch(x, w) * 2, X, W)
    twice = build(compiling_device, lambda x, w: branch(x, w) + branch(x, w), X, W)
    assert len(twice.kernels) == len(once.kernels)
    assert_close(twice(X, W), once(X, W))
    assert dml.check(twice, {"x0": X, "x1": W}).ok
    assert dml.CostModel().profile_measure(twice, repeats=1).kernels


def test_equal_outputs_are_each_filled(compiling_device):
    results = run(compiling_device, lambda x, w: (x @ w, x @ w, dml.join([x @ w, x @ w], 0)), X, W)
    for result, expected in zip(results, [X @ W, X @ W, np.tile(X @ W, (2, 1))], strict=True):
        assert_close(result, expected)


def test_primitives_that_differ_only_in_type_shape_or_reducer_are_kept(compiling_device):
    def network(x):
        pairs = (
            *(dml.reduce(x, f, [1]) for f in (dml.ReduceFunction.MIN, dml.ReduceFunction.MAX)),
            x[:2],
            x[:3],
        )
        return *pairs, x.astype("float16").astype("float32"), x.astype("float32") + 0

    expected = X.min(1)[:, None], X.max(1)[:, None], X[:2], X[:3], X.astype("f2").astype("f4"), X
    for result, wanted in zip(run(compiling_device, network, X), expected, strict=True):
        assert_close(result, wanted)


@pytest.mark.parametrize("axes", [(0, 1), (1, 1)])
def test_an_update_does_not_overwrite_a_merged_operand(compiling_device, axes):
    def network(x, w):
        return *(dml.cumulative_summation(x @ w, axis) for axis in axes), (x @ w) * 2

    expected = *((X @ W).cumsum(axis) for axis in axes), X @ W * 2
    for result, wanted in zip(run(compiling_device, network, X, W), expected, strict=True):
        assert_close(result, wanted)


def test_constants_with_the_same_bits_are_the_same_operand(compiling_device):
    def network(*rows):
        return lambda x: sum(dml.activation_soft_max(x / row.copy()) for row in rows)

    once, twice = (build(compiling_device, network(*[W[0]] * count), X) for count in (1, 2))
    assert len(twice.kernels) == len(once.kernels)
    assert_close(twice(X), 2 * once(X))


def test_constants_that_differ_in_sign_shape_or_type_are_kept(compiling_device):
    zeros, x = np.zeros(6, np.float32), abs(X[:, :6])

    def network(x):
        integers = x.astype("int32") + zeros.view(np.int32)
        return x / zeros, x / -zeros, x + W[0, :6], x + W[0, :6, None], integers

    expected = x * np.inf, x * -np.inf, x + W[0, :6], x + W[0, :6, None], x.astype("int32")
    for result, wanted in zip(run(compiling_device, network, x), expected, strict=True):
        np.testing.assert_array_equal(result, wanted)
