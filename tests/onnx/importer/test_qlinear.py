"""ONNX Runtime's quantised operators, against ONNX Runtime."""

import numpy as np
import pytest

import graphdsl as dml
from tests.onnx.support import onnx_runtime, parse
from tests.ops.checks import refused
from tests.support import assert_close, noise

DOMAIN = ', "com.microsoft": 1'
NODES = [
    "QLinearAdd(x, s, z, w, t, z, u, z)",
    "QLinearAdd(row, s, z, x, t, z, u)",
    "QLinearMul(x, s, z, row, t, z, u, z)",
    "QLinearSigmoid(x, s, z, fine, z)",
    "QLinearLeakyRelu <alpha = 0.3> (x, s, z, s, z)",
    "QLinearSoftmax <axis = 1, opset = 13> (x, t, z, fine, z)",
    "QLinearSoftmax <axis = 2, opset = 11> (x, t, z, fine, z)",
    "QLinearGlobalAveragePool(x, s, z, t, z)",
    "QLinearGlobalAveragePool <channels_last = 1> (x, s, z, t, z)",
    "QLinearAveragePool <kernel_shape = [3, 2], pads = [1, 0, 1, 1]> (x, s, z, t, z)",
    "QLinearAveragePool <kernel_shape = [2, 2], channels_last = 1> (x, s, z, t, z)",
    "QLinearAveragePool <kernel_shape = [3, 2], strides = [2, 2], pads = [1, 0, 1, 0], "
    "ceil_mode = 1, count_include_pad = 1> (x, s, z, s, z)",
    "QLinearConcat <axis = -3> (u, z, x, s, z, w, t, z, x, u, z)",
    "QLinearWhere(flags, x, s, z, w, t, z, u, z)",
    "QGemm <transB = 1, alpha = 0.5> (m, s, z, filter, scales, zeros, bias, coarse, z)",
]


def operands(dtype):
    rng, limits = np.random.default_rng(0), np.iinfo(dtype)

    def whole(*shape):
        return rng.integers(limits.min, limits.max + 1, shape, dtype)

    scales = {"s": 0.031, "t": 0.017, "u": 0.043, "fine": 1 / 256, "coarse": 0.2}
    return whole(2, 3, 6, 5), {name: np.float32(x) for name, x in scales.items()} | {
        "z": np.array(limits.min + 100, dtype),
        "w": whole(2, 3, 6, 5),
        "row": whole(5),
        "flags": noise(2, 3, 6, 5) > 0,
        "m": whole(4, 7),
        # Half the range, as ONNX Runtime's products saturate on a processor without VNNI.
        "filter": rng.integers(-63, 64, (9, 7), np.int8),
        "scales": np.linspace(0.01, 0.03, 9, dtype=np.float32),
        "zeros": np.zeros(9, np.int8),
        "bias": np.arange(-4000, 5000, 1000, np.int32),
    }


def results(text, x, initializers):
    model = parse(text, domains=DOMAIN, **initializers)
    return dml.from_onnx(model, "reference").build()(x), onnx_runtime(model)({"x": x})["y"]


@pytest.mark.parametrize("dtype", ["uint8", "int8"])
@pytest.mark.parametrize("node", NODES)
def test_a_quantised_result_is_onnx_runtime_s_but_for_rare_ties(node, dtype):
    head = f"g ({dtype}[2, 3, 6, 5] x) => ({dtype}[] y)"
    ours, theirs = results(f"{head} {{ y = com.microsoft.{node} }}", *operands(dtype))
    assert (ours.dtype, ours.shape) == (theirs.dtype, theirs.shape)
    assert abs(ours.astype(int) - theirs).max() <= 1
    assert (ours != theirs).mean() < 0.03


@pytest.mark.parametrize(
    "node",
    [
        "QGemm(m, s, z, turned, scales, zeros, bias)",
        "MatMulIntegerToFloat(m, turned, s, scales, z, zeros, offsets)",
        "DynamicQuantizeMatMul(x, turned, scales, , offsets)",
        "DynamicQuantizeMatMul(nothing, turned, s)",
    ],
)
def test_a_product_of_bytes_gives_onnx_runtime_s_floats(node):
    _, given = operands("uint8")
    given |= {"turned": given["filter"].T, "offsets": noise(9), "nothing": 0 * noise(2, 7)}
    text = f"g (float[2, 3, 7] x) => (float[] y) {{ y = com.microsoft.{node} }}"
    assert_close(*results(text, noise(2, 3, 7), given))


@pytest.mark.parametrize(
    ("node", "phrase"),
    [
        ("QLinearAdd(x, s, z)", "must have at least 7"),
        ("QLinearSigmoid <beta = 1.0> (x, s, z, s, z)", "no attribute 'beta'"),
        ("QLinearConcat <axis = 0> (u, z, x, s)", "must have a scale and a zero point"),
        ("QLinearConcat (u, z, x, s, z)", "axis"),
        ("QLinearAveragePool (x, s, z, t, z)", "the window []"),
    ],
)
def test_a_malformed_node_is_refused(node, phrase):
    text = f"g (uint8[2, 3, 6, 5] x) => (uint8[] y) {{ y = com.microsoft.{node} }}"
    with refused(dml.GraphDSLError, phrase):
        dml.from_onnx(parse(text, domains=DOMAIN, **operands("uint8")[1]), "reference")


@pytest.mark.parametrize(("left", "right"), [([7], [7, 3]), ([2, 4, 7], [7]), ([7], [7])])
def test_a_quantised_product_takes_vectors(left, right):
    rng, (_, initializers) = np.random.default_rng(0), operands("uint8")
    x, w = (rng.integers(60, 140, shape, np.uint8) for shape in (left, right))
    text = f"g (uint8{left} x) => (uint8[] y) {{ y = QLinearMatMul(x, s, z, w, t, z, u, z) }}"
    np.testing.assert_array_equal(*results(text, x, initializers | {"w": w}), strict=True)
