import numpy as np
import pytest

import graphdsl as dml
from tests.ops.checks import assert_same, declare, refused
from tests.ops.oracles import convolve
from tests.support import noise, run


def integers(dtype, *shape):
    limits = np.iinfo(dtype)
    return np.random.default_rng(shape).integers(limits.min, limits.max, shape, dtype, True)


def saturated(x, dtype):
    return x.clip(np.iinfo(dtype).min, np.iinfo(dtype).max).astype(dtype)


def test_quantisation_rounds_halves_to_even_and_saturates(device):
    x = np.float32([1, 3, 5, -1, -3, 1000, -1000, np.inf])
    result = run(device, lambda x: dml.quantize_linear(x, 2, 11), x)
    assert_same(result, np.uint8([11, 13, 13, 11, 9, 255, 0, 255]))


@pytest.mark.parametrize(
    ("shape", "options", "spread"),
    [
        ((3,), {}, lambda p: p[:, None]),
        ((2,), {"axis": 0}, lambda p: p[:, None, None]),
        ((2, 1, 5), {}, lambda p: p),
        ((2, 3, 3), {"axis": -1, "block_size": 2}, lambda p: p.repeat(2, -1)[..., :5]),
    ],
    ids=["channels", "images", "broadcast", "blocks"],
)
def test_scales_and_zero_points_follow_an_axis_or_blocks(device, shape, options, spread):
    def network(x, scale, zero):
        quantized = dml.quantize_linear(x, scale, zero, "int8", **options)
        return quantized, dml.dequantize_linear(quantized, scale, zero, **options)

    x, scale, zero = noise(2, 3, 5), abs(noise(*shape)) / 20, integers(np.int8, *shape)
    quantized, restored = run(device, network, x, scale, zero)
    assert_same(quantized, saturated(np.rint(x / spread(scale)) + spread(zero), np.int8))
    assert_same(restored, (np.float32(quantized) - spread(zero)) * spread(scale))


def test_integer_products_are_exact_past_single_precision(device):
    a, b = integers(np.uint8, 2, 3, 4001), integers(np.int8, 4001, 5)
    rows, columns = np.uint8([0, 1, 255]), np.int8([-128, 127, 0, 1, 2])
    expected = (np.int32(a) - rows[:, None]) @ (np.int32(b) - columns)
    assert abs(expected).max() > 2**24
    assert_same(run(device, dml.matmul_integer, a, rows, b, columns), expected)


def test_a_quantised_product_stands_for_the_real_one(device):
    a, b, columns = integers(np.uint8, 3, 20), integers(np.int8, 20, 3), np.float32([1, 2, 4]) / 8

    def network(a, b):
        return dml.quantized_linear_matmul(a, 0.25, 128, b, columns, None, 32, -3, "int8")

    real = ((a - 128.0) * 0.25) @ (b * columns)
    assert_same(run(device, network, a, b), saturated(np.rint(real / 32) - 3, np.int8))


def test_integer_convolutions_pad_with_the_zero_point(device):
    x, filter = integers(np.uint8, 2, 4, 5, 6), integers(np.int8, 6, 2, 3, 3)
    zeros, bias = integers(np.int8, 6), np.int32(integers(np.int16, 6))
    scales = np.float32([1, 2, 4, 1, 2, 4])
    options = {"strides": [2, 1], "start_padding": [1, 2], "end_padding": [1, 0], "group_count": 2}

    def network(x):
        return dml.convolution_integer(x, 100, filter, zeros, **options), (
            dml.quantized_linear_convolution(
                x, 0.5, 100, filter, scales, zeros, bias, 1024, 128, **options
            )
        )

    sums, quantized = run(device, network, x)
    expected = convolve(x - 100.0, filter - np.float64(zeros).reshape(6, 1, 1, 1), **options)
    assert_same(sums, np.int32(expected))
    real = (expected + bias[:, None, None]) * 0.5 * scales[:, None, None]
    assert_same(quantized, saturated(np.rint(real / 1024) + 128, np.uint8))


@pytest.mark.parametrize(
    ("call", "phrase"),
    [
        (lambda x: dml.quantize_linear(x, [1.0, 2.0]), "the scale [2] does not fit axis 1"),
        (lambda x: dml.quantize_linear(x, np.ones((2, 4)), block_size=2), "broadcast to [2, 2]"),
        (lambda x: dml.quantize_linear(x, 1, np.int8([0])), "int8, but output_data_type is uint8"),
        (lambda x: dml.quantize_linear(x, 1, 0, "float32"), "integer type"),
        (lambda x: dml.dequantize_linear(x, 1), "must hold integers"),
        (lambda x: dml.matmul_integer(x, None, x.transpose()), "must hold integers"),
    ],
)
def test_bad_quantisations_are_refused(call, phrase):
    with refused(dml.GraphDSLError, phrase):
        call(declare([2, 4]))


@pytest.mark.parametrize("zero", [32771, np.uint16(32771), np.uint16([32771])], ids=repr)
def test_a_wide_zero_point_is_exact_beside_half_precision(device, zero):
    def network(x, scale):
        quantized = dml.quantize_linear(x, scale, zero, "uint16")
        return quantized, dml.dequantize_linear(quantized, scale, zero)

    x = np.float16([[-1.5, 0, 0.5, 3]])
    quantized, restored = run(device, network, x, np.array(0.5, np.float16))
    assert_same(quantized, np.uint16([[32768, 32771, 32772, 32777]]))
    assert_same(restored, x)
