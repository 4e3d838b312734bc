import numpy as np
import pytest
from onnx import TensorProto, helper

import graphdsl as dml
import graphdsl.functional as F
from tests.ops.checks import assert_same, declare, refused
from tests.ops.oracles import convolve, convolve_transposed
from tests.support import assert_close, build, deferred, in_turn, noise, run

TOLERANCES = {"float32": 1e-5, "tf32": 1e-2, "float16": 1e-2}
PADDED = {"start_padding": [1, 1], "end_padding": [1, 1]}
LOPSIDED = {"start_padding": [2, 0], "end_padding": [1, 3]}

FORWARD = {
    "plain": ((2, 3, 6, 7), (4, 3, 3, 2), {}),
    "strided": ((1, 3, 9, 8), (5, 3, 3, 3), {"strides": [2, 3], **LOPSIDED}),
    "dilated": ((1, 2, 9, 8), (3, 2, 3, 2), {"dilations": [2, 3], "strides": [2, 1], **PADDED}),
    "grouped": ((2, 6, 5, 5), (9, 2, 3, 3), {"group_count": 3, **PADDED}),
    "depthwise": ((1, 5, 6, 6), (10, 1, 3, 3), {"group_count": 5, "strides": [2, 2], **PADDED}),
    "window under the stride": ((1, 3, 9, 9), (2, 3, 1, 2), {"strides": [3, 4]}),
    "padding past the window": ((1, 2, 2, 2), (3, 2, 1, 1), LOPSIDED),
    "huge dilation": (
        (1, 2, 4, 5),
        (3, 2, 3, 3),
        {"dilations": [300, 300], "start_padding": [300, 300], "end_padding": [300, 300]},
    ),
    "1-D": ((2, 3, 17), (4, 3, 5), {"strides": [2], "start_padding": [3], "end_padding": [1]}),
    "3-D": ((1, 2, 4, 5, 6), (3, 2, 2, 3, 2), {"strides": [1, 2, 2], "end_padding": [1, 0, 1]}),
}

BACKWARD = {
    "unit stride": ((2, 3, 4, 5), (3, 2, 3, 2), {}),
    "doubling": (
        (1, 3, 4, 5),
        (3, 4, 3, 3),
        {"strides": [2, 2], "output_padding": [1, 1], **PADDED},
    ),
    "cropped": ((1, 2, 4, 4), (2, 3, 4, 5), {"strides": [3, 2], **LOPSIDED}),
    "coprime dilation": ((1, 2, 4, 3), (2, 3, 3, 4), {"strides": [2, 3], "dilations": [3, 2]}),
    "dilation sharing a factor": (
        (1, 2, 4, 3),
        (2, 3, 3, 3),
        {"strides": [2, 4], "dilations": [2, 6], **LOPSIDED},
    ),
    "grouped": ((2, 4, 3, 3), (4, 3, 3, 3), {"strides": [2, 1], "group_count": 2, **PADDED}),
    "depthwise": ((1, 3, 3, 3), (3, 1, 4, 4), {"strides": [2, 2], "group_count": 3, **PADDED}),
    "window under the stride": ((1, 2, 3, 3), (2, 2, 1, 2), {"strides": [3, 4]}),
    "larger output_sizes": (
        (1, 2, 3, 3),
        (2, 3, 3, 3),
        {"strides": [2, 2], "output_sizes": [1, 3, 8, 11]},
    ),
    "1-D": ((2, 3, 7), (3, 2, 5), {"strides": [3], "start_padding": [4], "output_padding": [2]}),
    "3-D": ((1, 2, 2, 3, 2), (2, 3, 2, 3, 3), {"strides": [2, 1, 2], "end_padding": [0, 1, 1]}),
}


def along_channels(bias, result):
    return bias.reshape(-1, *[1] * (result.ndim - 2))


@pytest.mark.parametrize(
    "case",
    deferred(
        pytest.mark.slow_on("cuda-sim"),
        FORWARD,
        keep=["strided", "dilated", "grouped", "depthwise", "3-D"],
    ),
)
def test_convolution_matches_a_naive_loop(device, case):
    input_shape, filter_shape, options = FORWARD[case]
    x, w, bias = noise(*input_shape), noise(*filter_shape, seed=1), noise(filter_shape[0])
    sums = convolve(x, w, **options)
    result = run(device, lambda x: dml.convolution(x, w, bias, **options), x)
    assert_close(result, sums + along_channels(bias, sums))


@pytest.mark.parametrize(
    "case",
    deferred(
        pytest.mark.slow_on("cuda-sim"),
        BACKWARD,
        keep=["doubling", "dilation sharing a factor", "grouped", "depthwise"],
    ),
)
def test_transposed_convolution_matches_a_naive_loop(device, case):
    input_shape, filter_shape, options = BACKWARD[case]
    x, w = noise(*input_shape), noise(*filter_shape, seed=1)
    sums = convolve_transposed(x, w, **options)
    bias = noise(sums.shape[1])
    options = {"direction": dml.ConvolutionDirection.BACKWARD, **options}
    result = run(device, lambda x: dml.convolution(x, w, bias, **options), x)
    assert_close(result, sums + along_channels(bias, sums))


def random_geometry(random):
    def pair(least, most):
        return random.integers(least, most + 1, 2).tolist()

    options = {"strides": pair(1, 4), "dilations": pair(1, 4), "group_count": pair(1, 2)[0]}
    return pair(1, 4), {**options, "start_padding": pair(0, 2), "end_padding": pair(0, 2)}


@pytest.mark.parametrize("seed", range(40))
def test_any_transposed_geometry_matches_onnx_runtime(seed):
    import onnxruntime

    random = np.random.default_rng(seed)
    window, options = random_geometry(random)
    extra = [int(random.integers(stride)) for stride in options["strides"]]
    x, w = noise(2, 4, 5, 6), noise(4, 3, *window)
    node = helper.make_node(
        "ConvTranspose",
        ["x", "w"],
        ["y"],
        strides=options["strides"],
        dilations=options["dilations"],
        group=options["group_count"],
        pads=options["start_padding"] + options["end_padding"],
        output_padding=extra,
    )
    *inputs, output = (helper.make_tensor_value_info(n, TensorProto.FLOAT, None) for n in "xwy")
    model = helper.make_model(
        helper.make_graph([node], "transposed", inputs, [output]),
        ir_version=8,
        opset_imports=[helper.make_opsetid("", 17)],
    )
    session = onnxruntime.InferenceSession(model.SerializeToString())
    options |= {"direction": dml.ConvolutionDirection.BACKWARD, "output_padding": extra}
    result = run("reference", lambda x: dml.convolution(x, w, **options), x)
    assert_close(result, session.run(None, {"x": x, "w": w})[0])


@pytest.mark.parametrize(
    ("direction", "oracle"), [("FORWARD", convolve), ("BACKWARD", convolve_transposed)]
)
def test_convolution_mode_flips_a_run_time_filter(device, direction, oracle):
    x, w, bias = noise(1, 3, 5, 6), noise(3, 3, 2, 3), noise(1, 3, 1, 1)

    def network(x, w, bias):
        mode = dml.ConvolutionMode.CONVOLUTION
        return dml.convolution(x, w, bias, mode, dml.ConvolutionDirection[direction], [2, 1])

    assert_close(run(device, network, x, w, bias), oracle(x, w[..., ::-1, ::-1], [2, 1]) + bias)


def test_the_fused_activation_follows_the_bias(device):
    x, w, bias = noise(1, 4, 2, 2), noise(4, 1, 2, 2), noise(4)
    leaky = dml.FusedActivation(dml.OperatorType.ACTIVATION_LEAKY_RELU, 0.25)
    result = run(
        device, lambda x: dml.convolution(x, w, bias, group_count=4, fused_activation=leaky), x
    )
    sums = convolve(x, w, group_count=4) + bias[:, None, None]
    assert sums.min() < 0 < sums.max()
    assert_close(result, np.maximum(sums, sums / 4))


@pytest.mark.parametrize(
    ("precision", "inputs", "outputs"),
    in_turn(pytest.mark.slow_on("cuda-sim"), TOLERANCES, [(1, 17), (3, 9), (9, 3), (17, 1)]),
)
def test_odd_channel_counts_run_in_every_precision(device, inputs, outputs, precision):
    x, w = noise(1, inputs, 5, 6), noise(outputs, inputs, 3, 3)
    result = run(device, lambda x: dml.convolution(x, w, **PADDED), x, precision=precision)
    assert result.dtype == np.float32
    assert_close(result, convolve(x, w, **PADDED), TOLERANCES[precision])


@pytest.mark.parametrize(("dtype", "tolerance"), [("float16", 1e-2), ("float64", 1e-13)])
def test_convolution_keeps_the_type_of_its_input(device, dtype, tolerance):
    x, w = noise(1, 3, 5, 5, dtype=dtype), noise(4, 3, 3, 3, dtype="float64")
    result = run(device, lambda x: dml.convolution(x, w), x)
    assert result.dtype == dtype
    assert_close(result, convolve(x, w), tolerance)


def test_an_infinite_pixel_reaches_only_the_outputs_that_it_touches(device):
    x, w = np.ones((1, 1, 3, 3), np.float32), np.ones((1, 1, 3, 3), np.float32)
    x[0, 0, 1, 1] = np.inf
    options = {"direction": dml.ConvolutionDirection.BACKWARD, "strides": [2, 2]}
    result = run(device, lambda x: dml.convolution(x, w, **options), x)
    assert_same(result, convolve_transposed(x, w, [2, 2]).astype(np.float32))


def test_no_input_channels_leave_the_bias(device):
    x, w = np.zeros((1, 0, 2, 2), np.float32), np.zeros((2, 0, 1, 1))
    result = run(device, lambda x: dml.convolution(x, w, [1.0, 2.0]), x)
    assert result.tolist() == [[[[1, 1], [1, 1]], [[2, 2], [2, 2]]]]


@pytest.mark.parametrize(
    ("direction", "oracle"), [("FORWARD", convolve), ("BACKWARD", convolve_transposed)]
)
def test_one_convolution_serves_every_size(device, direction, oracle):
    w, options = noise(3, 3, 3, 3), {"strides": [2, 2], **PADDED}
    direction = dml.ConvolutionDirection[direction]
    model = build(
        device, lambda x: dml.convolution(x, w, direction=direction, **options), ["N", 3, "H", "W"]
    )
    for n, h, width in [(2, 7, 4), (1, 1, 1), (0, 3, 3), (1, 10, 19)]:
        x = noise(n, 3, h, width)
        assert_close(model(x), oracle(x, w, **options))


def test_channels_last_input_gets_a_hint():
    with refused(dml.ShapeError, "[16, 8, 5, 5]", "[N, 28, 28, 8]", "transpose(0, 3, 1, 2)"):
        dml.convolution(declare(["N", 28, 28, 8]), noise(16, 8, 5, 5))


@pytest.mark.parametrize(
    ("filter", "options", "phrase"),
    [
        ((2, 4, 3), {}, "same rank"),
        ((2, 4, 7, 1), {}, "spans [7, 1] does not fit in the input [1, 4, 6, 6]"),
        ((2, 4, 3, 3), {"dilations": [1, 3]}, "spans [3, 7]"),
        ((2, 4, 0, 3), {}, "is empty"),
        ((3, 2, 1, 1), {"group_count": 2}, "does not split into 2 groups"),
        ((2, 4, 1, 1), {"group_count": 0}, "group_count must be at least 1"),
        ((2, 4, 1, 1), {"strides": [1]}, "strides [1] must have 2 values"),
        ((2, 4, 1, 1), {"strides": [0, 1]}, "at least 1"),
        ((2, 4, 1, 1), {"end_padding": [-1, 0]}, "at least 0"),
        ((2, 4, 1, 1), {"bias": noise(6)}, "the bias [6] does not fit 2 channels"),
        ((2, 4, 1, 1), {"output_padding": [1, 1]}, "BACKWARD"),
        ((2, 4, 1, 1), {"output_sizes": [1, 2, 7, 6]}, "the result is [1, 2, 6, 6]"),
        (
            (4, 2, 3, 3),
            {"direction": dml.ConvolutionDirection.BACKWARD, "output_sizes": [1, 2, 7, 8]},
            "smaller",
        ),
        (
            (4, 2, 3, 3),
            {"direction": dml.ConvolutionDirection.BACKWARD, "output_sizes": [8, 8]},
            "output_sizes",
        ),
        (
            (4, 2, 1, 1),
            {"direction": dml.ConvolutionDirection.BACKWARD, "start_padding": [6, 0]},
            "[0, 6]",
        ),
    ],
)
def test_impossible_convolutions_are_refused(filter, options, phrase):
    with refused(dml.ArgumentError, "convolution", phrase):
        dml.convolution(declare([1, 4, 6, 6]), noise(*filter), **options)


def test_integer_input_is_refused_with_the_remedy():
    with refused(dml.ArgumentTypeError, "uint8", "astype"):
        dml.convolution(declare([1, 1, 2, 2], dtype="uint8"), noise(1, 1, 1, 1))


def test_phases_of_one_tap_interleave_at_any_size(device):
    w = noise(6, 5, 2, 2)
    model = build(device, lambda x: F.conv_transpose2d(x, w, stride=2), ["N", 6, "H", "W"])
    for count, height, width in [(1, 1, 1), (2, 3, 37), (1, 9, 2)]:
        x = noise(count, 6, height, width)
        expected = np.einsum("nchw,coyx->nohywx", x.astype(float), w)
        assert_close(model(x), expected.reshape(count, 5, 2 * height, 2 * width))
