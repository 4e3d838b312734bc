"""Transforms are checked against NumPy in float64, and mel filters against ONNX Runtime."""

import numpy as np
import pytest

import graphdsl as dml
from graphdsl.ops.tracing import builder_for
from tests.ops.checks import assert_same, declare, refused
from tests.ops.peers import peer
from tests.support import assert_close, build, noise, run

BOUND = 1e-6


def as_complex(x):
    return x.astype(np.float64) @ [1, 1j][: x.shape[-1]]


def as_parts(z):
    return np.stack([z.real, z.imag], -1) if np.iscomplexobj(z) else z[..., None]


def numpy_dft(x, length=None, axis=-2, inverse=False, onesided=False):
    function = getattr(np.fft, "i" * inverse + "r" * onesided + "fft")
    return as_parts(function(as_complex(x), length, axis % x.ndim))


KINDS = [(parts, inverse, False) for parts in (1, 2) for inverse in (False, True)]
KINDS += [(1, False, True), (2, True, True)]


@pytest.mark.parametrize("length", [1, 2, 7, 60, 127, 131, 225, 2 * 131, 1000, 8192])
def test_every_kind_of_transform_at_smooth_and_prime_lengths(length):
    for parts, inverse, onesided in KINDS:
        x, options = noise(2, length, parts), (length, 1, inverse, onesided)
        result = build("reference", lambda x, options=options: dml.dft(x, *options), x)(x)
        assert_close(result, numpy_dft(x, *options), BOUND)


@pytest.mark.slow_on("cuda-sim")
@pytest.mark.parametrize(
    ("parts", "options"),
    [(2, (90, 1)), (1, (131, -3, False, True)), (2, (75, 1, True, True))],
    ids=["smooth", "prime", "inverse"],
)
def test_a_symbolic_axis_is_cropped_or_padded_to_the_length(device, parts, options):
    model = build(device, lambda x: dml.dft(x, *options), ["N", "T", 3, parts])
    for x in (noise(2, 30, 3, parts), noise(1, 140, 3, parts), noise(0, 5, 3, parts)):
        assert_close(model(x), numpy_dft(x, *options), BOUND)


@pytest.mark.slow_on("cpu")
@pytest.mark.parametrize("device", ["reference", "cpu"])
@pytest.mark.parametrize(("dtype", "bound"), [("float64", 1e-14), ("float16", 4e-4)])
def test_a_transform_keeps_its_type_and_is_as_accurate_as_that(device, dtype, bound):
    x = noise(2, 66, 2, dtype=dtype)
    results = run(device, lambda x: (dml.dft(x, 131), dml.dft(x, inverse=True, onesided=True)), x)
    expected = numpy_dft(x, 131), numpy_dft(x, inverse=True, onesided=True)
    for result, wanted in zip(results, expected, strict=True):
        assert result.dtype == dtype
        assert_close(result, wanted, bound)


@pytest.mark.slow
@pytest.mark.parametrize("length", [65_536, 100_003])
def test_a_long_transform_is_accurate_and_takes_n_log_n_steps(length):
    x = noise(length, 2)
    model = build("cpu", dml.dft, x)
    assert_close(model(x), numpy_dft(x), BOUND)
    assert dml.CostModel().estimate(model).flops < 200 * length * np.log2(length)


@pytest.mark.slow_on("cuda-sim")
@pytest.mark.parametrize(("length", "step", "parts"), [(20, 5, 1), (400, 160, 1), (9, 11, 2)])
def test_stft_transforms_windowed_frames_of_any_number(device, length, step, parts):
    window, onesided = np.hanning(length), parts == 1
    model = build(device, lambda x: dml.stft(x, step, window, None, onesided), ["N", "T", parts])
    for x in (noise(2, length + 3 * step + 1, parts), noise(1, length, parts)):
        frames = np.lib.stride_tricks.sliding_window_view(as_complex(x), length, 1)[:, ::step]
        assert_close(model(x), numpy_dft(as_parts(frames * window), onesided=onesided), BOUND)
    with refused(dml.ShapeError, "shorter than a frame"):
        model(noise(1, length - 1, parts))


@pytest.mark.parametrize(
    "arguments", [(80, 400, 16000, 0, 8000), (128, 512, 22050, 40, 7600), (3, 15, 100, 10, 40)]
)
def test_mel_filters_are_those_of_onnx_runtime(arguments):
    types = [np.int64] * 3 + [np.float32] * 2
    (expected,) = peer("MelWeightMatrix", 17, *map(np.array, arguments, types))
    result = dml.mel_weight_matrix(dml.GraphBuilder("cpu"), *arguments).eval()
    assert_same(result, expected)


def test_bad_arguments_are_refused():
    real, pairs, bare = declare([2, "T", 1], [8, 2], [2, 8])
    with refused(dml.UnsupportedError, "dft", "symbolic length T", "give a number as length"):
        dml.dft(real)
    with refused(dml.UnsupportedError, "stft", "give a number as frame_length"):
        dml.stft(real, 2)
    with refused(dml.ShapeError, "needs a last axis of 1", "input[..., None]"):
        dml.dft(bare)
    with refused(dml.ShapeError, "cannot be the axis"):
        dml.dft(pairs, axis=-1)
    with refused(dml.ArgumentError, "no one-sided transform"):
        dml.dft(pairs, onesided=True)
    with refused(dml.ShapeError, "length must be from 1"):
        dml.dft(pairs, 0)
    with refused(dml.ShapeError, "the window [3] must be a vector of 4"):
        dml.stft(real, 2, np.ones(3), 4)
    with refused(dml.ShapeError, "frame_step must be at least 1"):
        dml.stft(real, 0, frame_length=4)
    with refused(dml.ArgumentError, "at most half the sample rate"):
        dml.mel_weight_matrix(builder_for(real), 4, 16, 8000, 0, 5000)
