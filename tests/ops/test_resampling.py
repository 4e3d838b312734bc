import numpy as np
import pytest
from PIL import Image

import graphdsl as dml
from tests.ops.checks import assert_same, declare, refused
from tests.support import assert_close, build, noise, run

NEAREST, LINEAR, CUBIC = dml.InterpolationMode


def interpolate(x, *places):
    """Linear interpolation of the last axes, with the edges repeated."""
    for axis, each in enumerate(places, x.ndim - len(places)):
        known = np.arange(x.shape[axis])
        x = np.apply_along_axis(lambda row, a=each, b=known: np.interp(a, b, row), axis, x)
    return x


def centres(size, count):
    return (np.arange(count) + 0.5) * size / count - 0.5


def test_linear_doubling_samples_at_half_pixels(device):
    result = run(device, lambda x: dml.resample(x, [4], LINEAR), np.float32([0, 1]))
    assert result.tolist() == [0, 0.25, 0.75, 1]


def test_up_sampling_takes_the_width_first(device):
    def network(x):
        return [dml.up_sample_2d(x, dml.Size2D(3, 2), mode) for mode in (NEAREST, LINEAR)]

    x, model = noise(1, 2, 4, 5), build(device, network, [1, 2, "H", "W"])
    nearest, linear = model(x)
    assert_same(nearest, x.repeat(2, 2).repeat(3, 3))
    assert_close(linear, interpolate(x, centres(4, 8), centres(5, 15)))


@pytest.mark.parametrize("alignment", ["pixels", "corners"])
def test_both_sizes_may_be_unrelated_symbols(device, alignment):
    def network(x, like):
        return dml.resample(x, like.shape, LINEAR, alignment=alignment)

    model = build(device, network, ["A"], ["B"])
    for size, count in [(5, 13), (13, 4), (1, 3), (6, 1)]:
        places = centres(size, count) if alignment == "pixels" else np.linspace(0, size - 1, count)
        assert_close(model(noise(size), noise(count)), interpolate(noise(size), places))


def test_a_long_axis_does_not_overflow_its_indices(device):
    size, count = 50021, 60013
    x = np.arange(size, dtype=np.int32)
    result = run(device, lambda x: dml.resample(x, [count], NEAREST), x)
    assert_same(result, x[(2 * np.arange(count) + 1) * size // (2 * count)])


@pytest.mark.parametrize(
    ("rounding", "expected"),
    [
        ("down", [0, 0, 0, 0, 1]),
        ("half_down", [0, 0, 0, 1, 1]),
        ("half_up", [0, 0, 1, 1, 1]),
        ("up", [0, 1, 1, 1, 1]),
    ],
)
def test_each_rounding_breaks_ties_its_own_way(rounding, expected):
    def network(x):
        return dml.resample(x, [5], NEAREST, alignment="corners", rounding=rounding)

    assert run("reference", network, np.uint8([0, 1])).tolist() == expected


@pytest.mark.parametrize(("mode", "filter"), [(LINEAR, "BILINEAR"), (CUBIC, "BICUBIC")])
@pytest.mark.parametrize("height", [23, "H"])
def test_antialiasing_matches_pillow(device, mode, filter, height):
    def network(x):
        options = {"antialiased": True, "exclude_outside": True, "cubic_coefficient": -0.5}
        return dml.resample(x, [5, 11], mode, **options)

    x = noise(23, 7)
    expected = Image.fromarray(x).resize((11, 5), Image.Resampling[filter])
    assert_close(build(device, network, [height, 7])(x), np.asarray(expected))


def test_an_integer_picture_is_rounded_and_saturates(device):
    x = np.uint8([0, 0, 255, 255])
    exact = run("reference", lambda x: dml.resample(x, [8], CUBIC), x.astype(np.float64))
    assert exact.min() < -1
    result = run(device, lambda x: dml.resample(x, [8], CUBIC), x)
    assert_same(result, np.rint(exact).clip(0, 255).astype(np.uint8))


def test_bad_arguments_are_refused():
    x, empty = declare((2, 3), (0, 3))
    with refused(dml.ShapeError, "output_sizes [4]", "each axis"):
        dml.resample(x, [4], LINEAR)
    with refused(dml.ArgumentError, "scale must be above 0"):
        dml.resample(x, [4, 3], LINEAR, [-2, 1])
    with refused(dml.ArgumentError, "scales must be finite"):
        dml.resample(x, [4, 3], LINEAR, [np.nan, 1])
    with refused(dml.ArgumentError, "rounding must be one of"):
        dml.resample(x, [4, 3], NEAREST, rounding="floor")
    with refused(dml.ShapeError, "empty axis"):
        dml.resample(empty, [1, 3], NEAREST)
    with refused(dml.ArgumentTypeError, "Size2D"):
        dml.up_sample_2d(x, (2, 2), NEAREST)
