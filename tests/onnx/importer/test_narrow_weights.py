"""4-bit tensors, and files whose weights alone are quantised, against ONNX Runtime."""

import ml_dtypes
import numpy as np
import onnx
import pytest

import graphdsl as dml
from tests.onnx.support import assert_matches, onnx_runtime, parse
from tests.ops.checks import refused
from tests.runtime.test_weights import resident
from tests.support import assert_close, noise

DOMAIN = ', "com.microsoft": 1'
DEPTH, CHANNELS = 224, 171
"""There is an odd number of blocks and of channels, and the weight counts as large."""


def quantized(text, form, dtype="float32", **settings):
    """What ONNX Runtime's quantiser makes of a graph with the weight `w`."""
    from onnxruntime.quantization import QuantFormat
    from onnxruntime.quantization import matmul_nbits_quantizer as tools

    config = tools.DefaultWeightOnlyQuantConfig(
        **{"block_size": 32} | settings,
        quant_format=QuantFormat[form],
        op_types_to_quantize=("MatMul", "Gather"),
    )
    model = parse(text, 21, w=(noise(DEPTH, CHANNELS) + 0.5).astype(dtype))
    quantizer = tools.MatMulNBitsQuantizer(model, settings.get("bits", 4), algo_config=config)
    quantizer.process()
    return quantizer.model.model


def dense(element="float"):
    return f"g ({element}[2, T, {DEPTH}] x) => ({element}[] y) {{ y = MatMul(x, w) }}"


def assert_narrow(source, bits):
    """The kernel reads codes, and no other copy of them is kept."""
    model = dml.from_onnx(source, "cpu").build()
    kept = resident(model)
    assert f"{bits}-bit weights" in model.explain()
    (name,) = (x for x, y in model.weights.items() if y.size >= DEPTH * CHANNELS // 2)
    assert name not in kept
    np.testing.assert_array_equal(
        model.weights[name], dml.from_onnx(source, "reference").weights[name].eval()
    )
    assert model.weights[name].nbytes < 1.3 * DEPTH * CHANNELS * bits / 8


@pytest.mark.parametrize("is_symmetric", [True, False])
@pytest.mark.parametrize(("form", "bits"), [("QOperator", 4), ("QOperator", 8), ("QDQ", 4)])
def test_a_product_of_onnx_runtime_s_quantiser_stays_narrow(form, bits, is_symmetric):
    model = quantized(dense(), form, bits=bits, is_symmetric=is_symmetric)
    feeds = ({"x": noise(2, rows, DEPTH)} for rows in (1, 9))
    assert_matches(model, "cpu", *feeds)
    assert_narrow(model, bits)


@pytest.mark.parametrize(("form", "bits"), [("QOperator", 4), ("QOperator", 8), ("QDQ", 4)])
def test_the_last_block_may_be_short(form, bits):
    model = quantized(dense(), form, bits=bits, block_size=64)
    builder = assert_matches(model, "cpu", {"x": noise(2, 1, DEPTH)})
    assert f"{bits}-bit weights" in builder.build().explain()


def test_half_precision_is_rounded_once(device):
    model = quantized(dense("float16"), "QOperator", "float16", block_size=16, accuracy_level=1)
    assert_matches(model, device, {"x": noise(2, 3, DEPTH, dtype="f2")}, tolerance=1e-3)
    if device.name == "cpu":
        assert_narrow(model, 4)


@pytest.mark.parametrize("is_symmetric", [True, False])
def test_a_table_of_onnx_runtime_s_quantiser_is_gathered_from(is_symmetric):
    text = "g (int64[N] x) => (float[] y) { y = Gather(w, x) }"
    model = quantized(text, "QOperator", is_symmetric=is_symmetric)
    assert_matches(model, "cpu", {"x": np.array([3, -1, 0])})


@pytest.mark.parametrize("zeros", ["", ", z"])
@pytest.mark.parametrize("bits", [4, 8])
def test_a_table_may_be_packed_in_bytes(bits, zeros):
    random, call = np.random.default_rng(0), f"<bits = {bits}, block_size = 16> (w, x, s{zeros})"
    text = f"g (int64[N] x) => (float[] y) {{ y = com.microsoft.GatherBlockQuantized {call} }}"
    w, z = (random.integers(256, size=(5, x), dtype="u1") for x in (6 * bits, -(-3 * bits // 8)))
    assert_matches(parse(text, 21, DOMAIN, w=w, s=noise(5, 3), z=z), "cpu", {"x": np.array([4, 1])})


def n_bits(inputs, settings="", **changes):
    codes = np.random.default_rng(0).integers(256, size=(5, 3, 8), dtype="u1")
    arrays = {"w": codes, "s": noise(15), "z": noise(5, 3) + 8, "b": noise(5)} | changes
    call = f"com.microsoft.MatMulNBits <K = 40, N = 5, block_size = 16{settings}> (x, {inputs})"
    return parse(f"g (float[N, 40] x) => (float[] y) {{ y = {call} }}", 21, DOMAIN, **arrays)


@pytest.mark.parametrize("inputs", ["w, s, z", "w, s, , , b"])
def test_zero_points_may_be_floats_and_there_may_be_a_bias(inputs):
    assert_matches(n_bits(inputs), "cpu", {"x": noise(3, 40)})


@pytest.mark.parametrize(
    ("model", "message"),
    [
        (n_bits("w, s", ", bits = 2"), "2 bits are not supported"),
        (n_bits("w, s, , g", g=np.zeros(40, "i4")), "g_idx"),
        (n_bits("w, s", s=noise(5, 2)), "'scales' is [5, 2], but must have 5 rows of 3"),
        (n_bits("w, s", w=noise(5, 24)), "must be an array of uint8"),
    ],
)
def test_what_does_not_fit_is_refused(model, message):
    with refused(dml.UnsupportedError, message, "MatMulNBits"):
        dml.from_onnx(model, "reference")


@pytest.mark.parametrize(("dtype", "bits"), [("int8", 8), ("uint8", 8), (ml_dtypes.int4, 4)])
def test_a_dequantised_weight_with_scales_by_channel_stays_narrow(dtype, bits, tmp_path):
    codes = np.random.default_rng(0).integers(256, size=(DEPTH, CHANNELS)).astype(dtype)
    text = dense().replace("y = M", "w = DequantizeLinear(q, s, z) y = M")
    model, x = parse(text, 21, q=codes, s=noise(CHANNELS), z=codes[0]), noise(2, 3, DEPTH)
    expected = onnx_runtime(model)({"x": x})["y"]
    onnx.save(model, path := tmp_path / "net.onnx", save_as_external_data=True, size_threshold=0)
    assert_narrow(path, bits)
    assert_close(dml.from_onnx(path, "cpu").build()(x), expected)


@pytest.mark.parametrize(("dtype", "least"), [(ml_dtypes.int4, -8), (ml_dtypes.uint4, 0)])
def test_a_zero_point_keeps_its_four_bits_through_a_view_but_not_a_cast(dtype, least):
    text = """g (float[7] x) => (float[] narrow, float[] wide) {
        viewed = Squeeze(z)
        widened = Cast <to = 3> (viewed)
        a = QuantizeLinear(x, s, viewed)
        b = QuantizeLinear(x, s, widened)
        narrow = Cast <to = 1> (a)
        wide = Cast <to = 1> (b)
    }"""
    model = parse(text, 21, s=np.float32(2), z=np.array([3], dtype))
    x = np.arange(-60, 61, 20, dtype="float32")
    narrow, wide = dml.from_onnx(model, "cpu").build()(x)
    np.testing.assert_array_equal(wide, x / 2 + 3)
    np.testing.assert_array_equal(narrow, wide.clip(least, least + 15))
