import numpy as np
import pytest

import graphdsl as dml
from tests.ops.checks import assert_same, declare, refused
from tests.ops.oracles import normalize
from tests.support import assert_close, build, noise, run

RELU = dml.FusedActivation(dml.OperatorType.ACTIVATION_RELU)


def test_rank_one_parameters_lie_along_the_channels(device):
    x, scale, bias = noise(2, 3, 3, 3), noise(3), noise(3, seed=1)
    result = run(device, lambda x: dml.instance_normalization(x, scale, bias, 0.1, RELU), x)
    expected = normalize(x, (2, 3), 0.1) * scale[:, None, None] + bias[:, None, None]
    assert_close(result, np.maximum(expected, 0))


@pytest.mark.parametrize(
    ("axes", "parameter_shape"), [((0, 2, 3), (1, 3, 1, 1)), ((-1, 1), (3, 1, 5))], ids=str
)
def test_statistics_are_over_the_given_axes(device, axes, parameter_shape):
    x, scale, bias = noise(2, 3, 4, 5), noise(*parameter_shape), noise(*parameter_shape, seed=1)
    result = run(device, lambda x: dml.mean_variance_normalization(x, scale, bias, axes, 1), x)
    assert_close(result, normalize(x, axes) * scale + bias)


def test_without_the_variance_it_only_centres(device):
    x = noise(3, 7)
    options = {"scale": 2.0, "axes": [1], "normalize_variance": 0}
    result = run(device, lambda x: dml.mean_variance_normalization(x, **options), x)
    assert_close(result, 2 * (x - x.mean(1, np.float64, keepdims=True)))


@pytest.mark.parametrize(("dtype", "precision"), [("float16", "float32"), ("float32", "float16")])
def test_half_statistics_do_not_overflow(device, dtype, precision):
    signs = np.resize([1, -1], (1, 2, 16, 16)).astype(dtype)
    result = run(device, dml.instance_normalization, signs * 512, precision=precision)
    assert result.dtype == dtype
    assert_close(result, signs)


def test_one_normalisation_serves_every_size_and_any_mean(device):
    model = build(device, dml.instance_normalization, ["N", 2, "H", "W"])
    for x in (noise(2, 2, 3, 5), noise(1, 2, 90, 70)):
        assert_close(model(x), normalize(x, (2, 3)))
        np.testing.assert_allclose(model(x + 1e4), normalize(x + 1e4, (2, 3)), 0, 1e-2)
    assert_same(model(noise(3, 2, 1, 1)), np.zeros((3, 2, 1, 1), np.float32))
    assert not model(np.full((1, 2, 9, 9), 1234.567)).any()
    assert model(noise(1, 2, 0, 4)).shape == (1, 2, 0, 4)
    x = noise(2, 2, 3, 5)
    x[1, 0, 2, 2] = np.nan
    assert_same(np.isnan(model(x)), np.isnan(normalize(x, (2, 3))))


def test_an_outlier_in_the_corner_does_not_spoil_the_statistics(device):
    x = noise(1, 2, 128, 128)
    x[0, :, 0, 0] = 100, 1e4
    model = build(device, dml.instance_normalization, ["N", 2, "H", "W"])
    assert_close(model(x), normalize(x, (2, 3)))


@pytest.mark.parametrize(("shape", "spatial"), [((3,), 1), ((1, 3, 2, 3), 0)])
def test_batch_normalisation_uses_the_given_statistics(device, shape, spatial):
    x = noise(2, 3, 2, 3)
    given = [noise(*shape, seed=seed, dtype="float64") for seed in range(4)]
    given[1] **= 2
    result = run(device, lambda x: dml.batch_normalization(x, *given, spatial, 0.01, RELU), x)
    mean, variance, scale, bias = (p[:, None, None] if spatial else p for p in given)
    assert_close(result, np.maximum((x - mean) / np.sqrt(variance + 0.01) * scale + bias, 0))


@pytest.mark.parametrize(
    ("options", "phrase"),
    [
        ({}, "axes is empty"),
        ({"axes": [4]}, "no axis 4"),
        ({"axes": [3, -1]}, "twice"),
        ({"axes": [2], "epsilon": -1}, "epsilon"),
        ({"axes": [2], "epsilon": np.nan}, "epsilon"),
        ({"axes": [2], "scale": noise(5)}, "the scale [5] does not fit 3 channels"),
        ({"axes": [2], "bias": noise(2, 1, 1, 1)}, "[2, 1, 1, 1] does not broadcast"),
        ({"axes": [2], "normalize_variance": 1e-5}, "must be True or False"),
    ],
)
def test_impossible_normalisations_are_refused(options, phrase):
    with refused(dml.GraphDSLError, "mean_variance_normalization", phrase):
        dml.mean_variance_normalization(declare([1, 3, 4, 5]), **options)


def test_instance_normalisation_needs_a_picture():
    with refused(dml.ShapeError, "[2, 3] needs at least 3 axes"):
        dml.instance_normalization(declare([2, 3]))
