import itertools

import numpy as np
import pytest

import graphdsl as dml
from tests.ops.checks import assert_same, declare, refused
from tests.support import build, deferred, noise, run

MODES = {"constant": dml.CONSTANT, "edge": dml.EDGE, "reflect": dml.REFLECTION}


def padded(x, mode, before, after, value=0):
    options = {"constant_values": value} if mode == "constant" else {}
    return np.pad(x, list(zip(before, after, strict=True)), mode, **options)


def test_a_negative_stride_starts_at_the_end_of_the_window(device):
    x = noise(3, 8, 9)
    result = run(device, lambda x: dml.slice(x, [1, 1, 2], [2, 6, 7], [1, -2, 3]), x)
    assert_same(result, x[1:3, 6:0:-2, 2:9:3])


@pytest.mark.parametrize(
    "key", [np.s_[-1, None, ::-2, 1:], np.s_[1, np.int64(2), -3], np.s_[..., 9:]], ids=str
)
def test_subscripts_follow_numpy(device, key):
    x = noise(2, 5, 4)
    assert_same(run(device, lambda x: x[key], x), x[key])


def test_every_slice_of_a_known_axis_follows_numpy():
    x, bounds = noise(4), [None, -6, -4, -1, 0, 2, 4, 6]
    keys = [slice(*parts) for parts in itertools.product(bounds, bounds, [None, 3, -1, -2])]
    for key, result in zip(keys, run("reference", lambda x: [x[k] for k in keys], x), strict=True):
        assert result.tolist() == x[key].tolist(), key


def test_subscripts_follow_a_symbolic_axis(device):
    def network(x):
        return x[1:-1, ::-2] * x[-1, : (x.shape[1] + 1) // 2]

    model = build(device, network, ["H", "W"])
    for x in (noise(1, 3), noise(2, 1), noise(3, 4), noise(6, 7)):
        assert_same(model(x), network(x))
    with refused(dml.ShapeError, "subscript", "test_slicing.py", "[H, W]", "H = 0"):
        model(noise(0, 3))


@pytest.mark.parametrize("mode", MODES)
def test_padding_follows_numpy_even_past_the_far_edge(device, mode):
    x, before, after = noise(1, 3, 4), [2, 7, 0], [0, 1, 3]
    result = run(device, lambda x: dml.padding(x, MODES[mode], -np.inf, before, after), x)
    assert_same(result, padded(x, mode, before, after, -np.inf))


def test_an_integer_padding_value_is_exact(device):
    x = np.zeros(0, np.int64)
    result = run(device, lambda x: dml.padding(x, dml.CONSTANT, 2**60 + 1, [1], [1]), x)
    assert result.tolist() == [2**60 + 1] * 2


def test_padding_can_round_a_symbolic_size_up(device):
    model = build(
        device, lambda x: dml.padding(x, dml.REFLECTION, 0, [2], [-x.shape[0] % 4]), ["N"]
    )
    for n in (3, 4, 9):
        assert_same(model(noise(n)), padded(noise(n), "reflect", [2], [-n % 4]))
    with refused(dml.ShapeError, "padding", "needs a longer axis", "N = 2"):
        model(noise(2))


def cropped_and_padded(x, mode, before, after):
    kept = x[max(-before, 0) : len(x) - max(-after, 0)]
    name = "reflect" if mode is dml.REFLECTION else mode.name.lower()
    return np.pad(kept, (max(before, 0), max(after, 0)), name)


@pytest.mark.parametrize(
    "mode",
    deferred(pytest.mark.slow_on("cuda-sim"), dml.PaddingMode, keep=[dml.CONSTANT, dml.REFLECTION]),
)
def test_negative_padding_crops_even_if_its_sign_changes_between_runs(device, mode):
    def amounts(n, m):
        return [(0, 8 - n), (m - n, 2), ((m - n) // 2, m - n - (m - n) // 2), (-2, 2), (1, -1)]

    def network(x, y):
        return [dml.padding(x, mode, 0, [a], [b]) for a, b in amounts(*x.shape, *y.shape)]

    model = build(device, network, ["N"], ["M"])
    for n, m in [(5, 9), (8, 8), (13, 4)]:
        x = noise(n)
        for result, (a, b) in zip(model(x, noise(m)), amounts(n, m), strict=True):
            assert_same(result, cropped_and_padded(x, mode, a, b))


def test_padding_may_crop_a_whole_axis_and_no_more(device):
    model = build(device, lambda x: dml.padding(x, dml.REFLECTION, 0, [-3], [0]), ["N"])
    assert model(noise(3)).shape == (0,)
    with refused(dml.ShapeError, "padding", "crops more", "N = 2"):
        model(noise(2))


def test_join_takes_repeated_empty_and_mixed_parts(device):
    a, b = noise(2, 3), np.arange(4, dtype=np.int16).reshape(2, 2)
    result = run(device, lambda a, b: dml.join([a, b, a[:, :0], a], -1), a, b)
    assert_same(result, np.concatenate([a, b, a], 1))


def test_join_adds_symbolic_sizes(device):
    model = build(device, lambda a, b: dml.join([a, -b], 0), ["A", 2], ["B", 2])
    for a, b in [(noise(1, 2), noise(4, 2)), (noise(0, 2), noise(3, 2))]:
        assert_same(model(a, b), np.concatenate([a, -b]))


@pytest.mark.parametrize(
    ("network", "phrase"),
    [
        (lambda x: dml.slice(x, [0, 2], [2, 2], [1, 1]), "outside the input [2, 3]"),
        (lambda x: dml.slice(x, [0], [2], [1]), "a value for each axis of [2, 3]"),
        (lambda x: dml.slice(x, [0, 0], [2, 2], [1, 0]), "cannot be 0"),
        (lambda x: x[2], "outside axis 0 of [2, 3]"),
        (lambda x: x[:, -4], "outside axis 1 of [2, 3]"),
        (lambda x: x[0, 0, 0], "too many indices"),
        (lambda x: x[..., 0, ...], "too many indices"),
        (lambda x: x["N"], "an index is"),
        (lambda x: x[:1.5], "an index must be an integer"),
        (lambda x: dml.padding(x, dml.EDGE, 0, [0, -4], [0, 2]), "crops more than the input"),
        (lambda x: dml.padding(x, dml.CONSTANT, 0, [0, -2], [0, -2]), "crops more than the input"),
        (lambda x: dml.padding(x, "edge", 0, [0, 0], [0, 0]), "CONSTANT, EDGE, REFLECTION"),
        (lambda x: dml.padding(x[:0], dml.EDGE, 0, [1, 0], [0, 0]), "no edge"),
        (lambda x: dml.padding(x > 0, dml.CONSTANT, 0.5, [1, 0], [0, 0]), "cannot hold"),
        (lambda x: dml.join([x, x[:, :2]], 0), "[2, 3], [2, 2] must agree"),
        (lambda x: dml.join([x, x[0]], 0), "[2, 3], [3] must agree"),
        (lambda x: dml.join([x, x], 2), "no axis 2"),
        (lambda x: dml.join(x, 0), "must be a list"),
        (lambda x: dml.join([], 0), "got none"),
    ],
)
def test_impossible_cuts_are_refused(network, phrase):
    with refused(dml.GraphDSLError, "test_slicing.py", phrase):
        network(declare([2, 3]))


def test_split_tile_and_triangles_follow_symbolic_sizes(device):
    def network(x):
        first, nothing, rest = dml.split(x, -1, [2, 0, x.shape[1] - 2])
        assert nothing.shape == (x.shape[0], 0)
        return dml.upper_triangle(dml.tile(rest, [2, 3]), 1), dml.lower_triangle(first, -1)

    x = noise(3, 5)
    upper, lower = build(device, network, ["H", "W"])(x)
    assert_same(upper, np.triu(np.tile(x[:, 2:], (2, 3)), 1))
    assert_same(lower, np.tril(x[:, :2], -1))


@pytest.mark.parametrize("mode", ["SYMMETRIC", "WRAP"])
def test_periodic_padding_may_be_longer_than_its_axis(device, mode):
    model = build(
        device, lambda x: dml.padding(x, dml.PaddingMode[mode], 0, [1, 7], [3, 2]), ["H", "W"]
    )
    for x in (noise(2, 3), noise(1, 9)):
        assert_same(model(x), np.pad(x, [(1, 3), (7, 2)], mode.lower()))


def test_parts_must_add_up_to_their_axis():
    with refused(dml.ShapeError, "[2, 2] must add up to axis 0 of [5]"):
        dml.split(declare([5]), 0, [2, 2])


@pytest.mark.parametrize(
    "network",
    [
        lambda x: dml.activation_parameterized_relu(x, x[0, 0, :1]),
        lambda x: dml.quantize_linear(x, abs(x[0, 0, -1:]) / 50),
        lambda x: dml.elementwise(lambda a, b: a * b, x, x[:1]),
    ],
)
def test_one_element_of_a_symbolic_axis_serves_wherever_a_size_of_1_does(network):
    x = noise(2, 3, 4)
    assert_same(build("cpu", network, ["N", 3, "W"])(x), run("reference", network, x))
