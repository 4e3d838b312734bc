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


def antialiasing_matrix(places, size, mode, exclude):
    """Every input's weight in every output, from the filters' definitions."""
    stretch = max(size / len(places), 1)
    indices = np.arange(-4 * size - 8, 5 * size + 8)
    x = abs(indices - places[:, None]) / stretch
    cubic = np.where(x < 1, 1.25 * x**3 - 2.25 * x**2 + 1, -0.75 * (x**3 - 5 * x**2 + 8 * x - 4))
    weights = np.maximum(1 - x, 0) if mode is LINEAR else np.where(x < 2, cubic, 0)
    sources = indices if exclude else indices.clip(0, size - 1)
    matrix = weights @ (sources[:, None] == np.arange(size))
    return matrix / matrix.sum(1, keepdims=True)


@pytest.mark.parametrize(
    ("mode", "exclude", "alignment"),
    [(LINEAR, False, "pixels"), (CUBIC, False, "corners"), (CUBIC, True, "pixels")],
)
def test_antialiasing_weighs_the_edges_at_any_ratio(device, mode, exclude, alignment):
    def network(x, like):
        options = {"antialiased": True, "exclude_outside": exclude, "alignment": alignment}
        return dml.resample(x, [like.shape[0], 3], mode, **options)

    model = build(device, network, ["A", 3], ["B"])
    for size, count in [(37, 29), (40, 10), (600, 2), (5, 1), (2, 1), (1, 3), (7, 7), (4, 9)]:
        places = centres(size, count) if alignment == "pixels" else np.linspace(0, size - 1, count)
        x = noise(size, 3) + 3
        assert_close(model(x, noise(count)), antialiasing_matrix(places, size, mode, exclude) @ x)
    assert model(noise(0, 3), noise(0)).shape == model(noise(5, 3), noise(0)).shape == (0, 3)


@pytest.mark.parametrize("shape", [(41, 67, 3), ("H", "W", 3)])
def test_an_antialiased_picture_of_bytes_is_rounded_once(device, shape):
    x = np.random.default_rng(0).choice(np.uint8([0, 255]), (41, 67, 3))
    builder = dml.GraphBuilder(device)
    input = builder.input("x", shape, "uint8")
    builder.output("y", dml.resample(input, [30, 19, 3], CUBIC, antialiased=True))
    down, across = (
        antialiasing_matrix(centres(*pair), pair[0], CUBIC, False) for pair in [(41, 30), (67, 19)]
    )
    exact = np.einsum("ia,jb,abc->ijc", down, across, x, optimize=True).clip(0, 255)
    assert abs(builder.build()(x) - exact).max() < 0.501


def test_antialiasing_spreads_an_infinity_only_as_far_as_its_filter(device):
    x = np.diag(np.full(13, np.inf, np.float32))
    result = run(device, lambda x: dml.resample(x, [4, 13], LINEAR, antialiased=True), x)
    is_covered = antialiasing_matrix(centres(13, 4), 13, LINEAR, False) > 0
    assert_same(result, np.where(is_covered, np.inf, 0).astype(np.float32))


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
