"""Attention as exporters write it becomes one kernel, with ONNX Runtime's results."""

import numpy as np
import pytest

from graphdsl.compiler.plan import AttentionKernel
from tests.onnx.support import assert_matches, parse
from tests.support import TARGETS, noise, planned_kernels

HEAD = "g (float[1, 4, T, 8] q, float[1, 4, T, 8] k, float[1, 4, T, 8] v) => (float[1, 4, T, 8] y)"
PYTORCH = """{
    turned = Transpose <perm = [0, 1, 3, 2]> (k)
    left = Mul(q, scale)
    right = Mul(turned, scale)
    products = MatMul(left, right)
    shape = Shape <start = 2, end = 3> (q)
    length = Squeeze(shape)
    places = Range(first, length, one)
    column = Unsqueeze(places, last)
    seen = LessOrEqual(places, column)
    mask = Where(seen, zero, lowest)
    scores = Add(products, mask)
    shares = Softmax(scores)
    lost = IsNaN(shares)
    weights = Where(lost, zero, shares)
    y = MatMul(weights, v)
}"""
NUMBERS = {
    "scale": np.float32(0.6),
    "zero": np.float32(0),
    "lowest": np.float32(-np.inf),
    "first": 0,
    "one": 1,
    "last": [-1],
}


@pytest.mark.parametrize(
    "model",
    [
        parse(HEAD + PYTORCH, **NUMBERS),
        parse(HEAD + "{ y = Attention <is_causal = 1> (q, k, v) }", opset=23),
        parse(HEAD + "{ y = Attention <is_causal = 1, softcap = 2.0> (q, k, v) }", opset=24),
    ],
    ids=["pytorch", "operator", "soft cap"],
)
def test_exported_attention_is_one_causal_kernel(model):
    feed = {name: noise(1, 4, 70, 8, seed=seed) for seed, name in enumerate("qkv")}
    builder = assert_matches(model, "cpu", feed)
    kernels = planned_kernels(builder, TARGETS["cpu"])
    (attention,) = (x.attention for x in kernels if isinstance(x, AttentionKernel))
    assert attention.row in attention.end.variables
    assert set(builder.weights) <= {"scale"}
