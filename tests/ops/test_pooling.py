import numpy as np
import pytest

import graphdsl as dml
from tests.ops.checks import assert_same, declare, refused
from tests.ops.oracles import average_pool, convolve_transposed, max_pool
from tests.support import assert_close, build, noise, run


@pytest.mark.parametrize(
    ("shape", "dtype", "geometry"),
    [
        ((2, 3, 5, 6), "float32", ([2, 3],)),
        ((1, 2, 7, 8), "float16", ([3, 2], [2, 3], [2, 0], [1, 1], [2, 1])),
        ((1, 2, 5), "int8", ([3], [3], [1], [1])),
        ((1, 2, 3, 4, 4), "uint8", ([2, 2, 2], [1, 2, 3], [1, 0, 1], [0, 1, 0])),
    ],
    ids=["unit strides", "dilated", "1-D", "3-D"],
)
def test_max_pooling_finds_the_first_largest_and_never_the_padding(device, shape, dtype, geometry):
    x = np.random.default_rng(0).integers(-3, 0, shape).astype(dtype)
    values, indices = run(device, lambda x: dml.max_pooling(x, *geometry, output_indices=1), x)
    expected = max_pool(x, *geometry)
    assert_same(values, expected[0])
    assert_same(indices, expected[1])


def test_max_pooling_passes_on_nan_and_minus_infinity(device):
    x = np.float32([[[-np.inf, 1, np.nan, np.nan, 2, -np.inf, -np.inf]]])

    def network(x):
        plain = dml.max_pooling(x, [2], [2], [1], [0])
        assert plain.indices is None
        return plain.values, dml.max_pooling(x, [2], [2], [1], [0], output_indices=True).indices

    values, indices = run(device, network, x)
    assert_same(values, np.float32([[[-np.inf, np.nan, np.nan, -np.inf]]]))
    assert indices.tolist() == [[[0, 2, 3, 5]]]


@pytest.mark.parametrize("include_padding", [0, 1])
def test_average_pooling_counts_the_padding_only_if_asked(device, include_padding):
    x, arguments = noise(2, 3, 6, 7), ([2, 1], [3, 4], [2, 1], [1, 3], include_padding)
    result = run(device, lambda x: dml.average_pooling(x, *arguments), x)
    assert_close(result, average_pool(x, *arguments))


def test_a_half_average_is_summed_in_single_precision(device):
    x = np.full((1, 2, 30, 30), 1000, np.float16)
    assert_same(run(device, lambda x: dml.average_pooling(x, [], [30, 30]), x), x[..., :1, :1])


def test_pooling_serves_every_size(device):
    def network(x):
        largest = dml.max_pooling(x, [3, 3], [2, 2], [1, 1], [1, 1]).values
        return largest, dml.average_pooling(x, [1, 1], x.shape[2:])

    model = build(device, network, ["N", 2, "H", "W"])
    for x in (noise(1, 2, 1, 1), noise(3, 2, 8, 13)):
        largest, mean = model(x)
        assert_same(largest, max_pool(x, [3, 3], [2, 2], [1, 1], [1, 1])[0])
        assert_close(mean, x.mean((2, 3), np.float64, keepdims=True))


@pytest.mark.parametrize(
    ("geometry", "phrase"),
    [
        (([5, 2],), "spans [5, 2] does not fit in the input [1, 2, 4, 4]"),
        (([0, 2],), "is empty"),
        (([],), "must have a size for each picture axis"),
        (([2, 2], [1, 1], [2, 0]), "padding must be smaller than the window"),
        (([2, 2], [2]), "strides [2] must have 2 values"),
        ((2,), "must be a list"),
    ],
)
def test_impossible_windows_are_refused(geometry, phrase):
    with refused(dml.GraphDSLError, "max_pooling", phrase):
        dml.max_pooling(declare([1, 2, 4, 4]), *geometry)


def test_indices_that_would_wrap_round_are_refused():
    with refused(dml.ShapeError, "max_pooling", "do not fit in uint32"):
        dml.max_pooling(declare([2, 1, 2**16, 2**16]), [2, 2], output_indices=True)


def test_forgetting_values_is_named_as_the_fault():
    with refused(dml.ArgumentTypeError, "activation_relu", "MaxPoolingOutputs"):
        dml.activation_relu(dml.max_pooling(declare([1, 1, 2, 2]), [2, 2]))


def test_ceil_mode_leaves_no_window_wholly_in_the_padding(device):
    def network(x):
        return dml.max_pooling(x, [3], [3], [1], [1], ceil_mode=True).values

    model = build(device, network, [1, 1, "L"])
    for length, expected in [(5, [1, 4]), (6, [1, 4, 5]), (1, [0])]:
        assert model(np.arange(length, dtype=np.float32)[None, None]).tolist() == [[expected]]


@pytest.mark.parametrize(("include_padding", "first"), [(False, 3), (True, 2)])
def test_an_average_never_counts_what_overhangs_the_padding(device, include_padding, first):
    def network(x):
        return dml.average_pooling(x, [3], [3], [1], [0], include_padding, [2], ceil_mode=True)

    result = run(device, network, np.float32([[[1, 2, 3, 4, 5, 6]]]))
    assert result.tolist() == [[[first, (3 + 5) / 2]]]


@pytest.mark.parametrize("p", [1, 2, 2.5])
def test_lp_pooling_is_the_norm_of_each_window(device, p):
    x = noise(1, 2, 4, 2, 6)
    blocks = np.abs(x.astype(np.float64)).reshape(1, 2, 2, 2, 1, 2, 2, 3)
    result = run(device, lambda x: dml.lp_pooling(x, [2, 2, 3], [2, 2, 3], p=p), x)
    assert_close(result, (blocks**p).sum((3, 5, 7)) ** (1 / p))


def test_fold_is_a_transposed_convolution_with_one_tap_for_each_channel(device):
    geometry = {"strides": [2, 1], "dilations": [1, 2], "start_padding": [1, 0]}
    x, taps = noise(2, 12, 3, 4), np.eye(12).reshape(12, 2, 3, 2)
    result = run(device, lambda x: dml.fold(x.reshape(2, 12, 12), [6, 6], [3, 2], **geometry), x)
    assert_close(result, convolve_transposed(x, taps, **geometry))
