"""Operators whose rules have changed, at their old versions. The node tests cover the newest."""

import numpy as np
import pytest

import graphdsl as dml
from tests.onnx.support import assert_matches, parse
from tests.support import assert_close, noise

STORED = {
    "two": np.int64([2]),
    "scales": np.float32([1, 1, 2, 1.5]),
    "channels": np.float32([1, 2, 3, 4]),
    "groups": np.float32([2, 3]),
    "places": np.int64([[[[2, 0]]]]),
    "updates": np.float32([[[[7, 8]]]]),
}


@pytest.mark.parametrize(
    ("opset", "nodes"),
    [
        (7, "y = Clip<min = -0.5, max = 0.25>(x)"),
        (7, "y = Clip<max = 0.25>(x)"),
        (7, "y = Pad<pads = [0, 0, 1, 2, 0, 0, 0, -1], value = 3.0>(x)"),
        (7, 'y = Pad<pads = [0, 0, 1, 2, 0, 0, 2, 1], mode = "reflect">(x)'),
        (7, "y = Upsample<scales = [1.0, 1.0, 2.0, 3.0]>(x)"),
        (7, "y, i = TopK<k = 2>(x)"),
        (7, "y = BatchNormalization<spatial = 1>(x, channels, channels, channels, channels)"),
        (7, "y = Softsign(x)"),
        (9, 'y = Upsample<mode = "linear">(x, scales)'),
        (9, "y = Scatter<axis = 3>(x, places, updates)"),
        (9, "y = Shrink<bias = 0.25>(x)"),
        (9, "y = MeanVarianceNormalization(x)"),
        (10, "y = Resize(x, scales)"),
        (10, 'y = Resize<mode = "linear">(x, scales)'),
        (10, "y, i = TopK<axis = 1>(x, two)"),
        (11, "y = Softmax(x)"),
        (11, "y = LogSoftmax<axis = 2>(x)"),
        (11, "y = Hardmax(x)"),
        (11, "y = ReduceSum<axes = [-1, 1], keepdims = 0>(x)"),
        (13, "y = ReduceMean<axes = [2]>(x)"),
        (13, "y = ReduceLogSumExp<axes = [0, 3]>(x)"),
        (18, "y = GroupNormalization<num_groups = 2>(x, groups, groups)"),
    ],
)
def test_old_versions_follow_their_own_rules(opset, nodes):
    model = parse(f"g (float[N, 4, 3, 6] x) => (float[] y) {{ {nodes} }}", opset, **STORED)
    assert_matches(model, "reference", {"x": noise(2, 4, 3, 6)})


def test_a_file_from_before_opset_7_is_upgraded():
    text = """g (float[N, 4, 3] x, float[4] channels) => (float[] y) {
        shifted = Add<broadcast = 1, axis = 1>(x, channels)
        rectified = Relu(shifted)
        scaled = Mul<broadcast = 1, axis = 1>(rectified, channels)
        y = Reshape<shape = [0, 12]>(scaled)
    }"""
    model, x = parse(text, 4, channels=STORED["channels"]), noise(2, 4, 3)
    builder = dml.from_onnx(model, "reference")
    column = STORED["channels"][:, None]
    assert_close(builder.build()(x), (np.maximum(x + column, 0) * column).reshape(2, 12))
    assert list(builder.weights) == ["channels"]
    assert model.opset_import[0].version == 4


@pytest.mark.parametrize(
    ("node", "formula"),
    [
        ("Sub<broadcast = 1, axis = 2>(x, w)", lambda x, w: x - w[:, None]),
        ("Mul<broadcast = 1>(x, w)", lambda x, w: x * w),
        ("PRelu(x, w)", lambda x, w: np.where(x > 0, x, x * w[:, None, None])),
    ],
)
def test_an_old_broadcast_may_lie_along_a_symbolic_axis(node, formula):
    x, w = noise(2, 4, 4, 4), STORED["channels"]
    model = parse(f"g (float[N, C, H, W] x) => (float[] y) {{ y = {node} }}", 6, w=w)
    assert_close(dml.from_onnx(model, "reference").build()(x), formula(x, w))
