"""Each template and tile that the model may choose, at ragged and symbolic sizes."""

import dataclasses
import random

import numpy as np
import pytest

import graphdsl as dml
from graphdsl.backends.cpu import backend, executable
from graphdsl.backends.cpu.codegen.machine import host
from graphdsl.backends.cpu.contraction import prefetching
from graphdsl.backends.cpu.contraction.ranking import CpuTarget
from tests.support import assert_close, build, in_turn, noise

WIDTHS = {"sse": (4, 16), "neon": (4, 32), "avx2": (8, 16), "avx512": (16, 32)}
"""The lanes of a vector, and the count of vector registers."""


@pytest.fixture
def cpu(vectors, monkeypatch):
    """LLVM splits or pads the vectors to fit this processor, so any shape of tile can run."""
    lanes, registers = WIDTHS[vectors]
    machine = dataclasses.replace(host(), lanes=lanes, registers=registers)
    monkeypatch.setattr(backend, "host", lambda: machine)
    return dml.Device("cpu")


def force(monkeypatch, is_wanted, seed=0):
    rank = CpuTarget.rank

    def choose(*given):
        return [random.Random(seed).choice([x for x in rank(*given) if is_wanted(x.tile)])]

    monkeypatch.setattr(CpuTarget, "rank", choose)


def compare(device, network, x, symbolic):
    shape = ["N", x.shape[1], "H", "W"] if symbolic else x.shape
    model, reference = (build(each, network, shape) for each in (device, "reference"))
    for data in [x, x[:1, :, :9, :10]] if symbolic else [x]:
        for pair in zip(model(data), reference(data), strict=True):
            assert_close(*pair)
    return model


def layer(channels, depth, window, **options):
    def network(x):
        filter = noise(channels, depth, *window) / 8
        y = dml.convolution(abs(x) - 1, filter, start_padding=[1, 2], **options)
        return y[:, :, 1:], dml.reduce_max(y, [2, 3])

    return network


def static_and_symbolic(*cases):
    return [(*case, symbolic) for symbolic in (False, True) for case in cases]


@pytest.mark.parametrize(
    ("vectors", "size", "window", "depth", "channels", "symbolic"),
    in_turn(
        pytest.mark.slow,
        WIDTHS,
        static_and_symbolic(
            (4, (3, 3), 17, 70),
            (3, (3, 3), 32, 9),
            (2, (3, 3), 5, 16),
            (3, (9, 5), 3, 17),
            (3, (4, 7), 20, 2),
        ),
    ),
)
def test_winograd_matches_the_direct_sum(cpu, monkeypatch, size, window, depth, channels, symbolic):
    force(monkeypatch, lambda tile: tile.winograd == size, seed=symbolic)
    compare(cpu, layer(channels, depth, window), noise(2, depth, 29, 55), symbolic)


@pytest.mark.parametrize(("window", "vectors"), in_turn(pytest.mark.slow, [3, 5], WIDTHS))
def test_winograd_keeps_nan_and_infinity_to_the_results_that_read_them(cpu, monkeypatch, window):
    force(monkeypatch, lambda tile: tile.winograd >= 3)
    x, filter = noise(1, 16, 22, 23), np.abs(noise(20, 16, window, window))
    x[0, 3, 4, 5], x[0, 0, 15, 22], x[0, 15, 21, 0], x[0, 1, 9, 13] = np.nan, np.inf, -np.inf, 1e38
    result, expected = (
        build(y, lambda x: dml.convolution(x, filter / 8), x)(x) for y in (cpu, "reference")
    )
    for kind in (np.isnan, np.isposinf, np.isneginf):
        assert kind(expected).any()
        np.testing.assert_array_equal(kind(result), kind(expected))
    assert_close(result[0, :, :2, 12:], expected[0, :, :2, 12:])


def test_winograd_is_chosen_where_it_pays_and_follows_new_weights():
    def declare(side, channels, device):
        builder = dml.GraphBuilder(device)
        x = builder.input("x", [1, channels, side, side])
        builder.output(
            "y", dml.convolution(x, builder.weight("w", noise(channels, channels, 3, 3)))
        )
        return builder.build()

    assert "Winograd" not in declare(3, 256, "cpu").explain()
    model, reference = declare(30, 32, "cpu"), declare(30, 32, "reference")
    assert "Winograd" in model.explain()
    for each in (model, reference):
        each.bind({"w": noise(32, 32, 3, 3, seed=1)})
    assert_close(model(noise(1, 32, 30, 30)), reference(noise(1, 32, 30, 30)))


@pytest.mark.parametrize(("vectors", "seed"), in_turn(pytest.mark.slow, WIDTHS, range(8)))
def test_any_direct_tile_is_right(cpu, monkeypatch, seed):
    dice = random.Random(seed)
    depth, channels = [(1, 70), (3, 17), (4, 32), (9, 3), (17, 2), (24, 9), (33, 50), (2, 5)][seed]
    options = {
        "strides": dice.choice([[1, 1], [2, 2], [1, 3]]),
        "dilations": [1, dice.randint(1, 2)],
    }
    force(monkeypatch, lambda tile: not tile.winograd, seed)
    for threshold in ("_CACHED_FILTER_BYTES", "_STREAMED_TENSOR_BYTES"):
        monkeypatch.setattr(prefetching, threshold, 0)
    monkeypatch.setattr(executable, "_GENERATORS", f"{executable._GENERATORS}, always prefetching")
    compare(cpu, layer(channels, depth, (2, 3), **options), noise(2, depth, 19, 53), seed % 2)


@pytest.mark.parametrize("width", [32, 33, "W"])
@pytest.mark.parametrize("vectors", WIDTHS)
def test_planes_are_read_in_place_without_leaving_them(cpu, monkeypatch, width):
    force(monkeypatch, lambda tile: not tile.winograd and tile.rows > 1, seed=1)
    x = noise(2, 3, 9, 33 if width == "W" else width)
    model, reference = (
        build(each, lambda x: dml.convolution(x, noise(8, 3, 3, 3)), [2, 3, 9, width])
        for each in (cpu, "reference")
    )
    assert_close(model(x), reference(x))


@pytest.mark.parametrize("columns", [1, 17, 64, 70])
@pytest.mark.parametrize("vectors", WIDTHS)
def test_a_symbolic_count_of_channels_is_masked(cpu, columns):
    def network(a, b):
        return a @ b + 1, dml.reduce_sum(a @ b, [0])

    a, b = noise(70, 5), noise(5, columns)
    product, sums = build(cpu, network, ["M", "K"], ["K", "N"])(a, b)
    assert_close(product, a @ b + 1)
    assert_close(sums, (a @ b).sum(0))


@pytest.mark.parametrize("vectors", WIDTHS)
def test_a_long_sum_is_cut_for_the_cache_and_for_accuracy(cpu):
    x, matrix = np.full((3, 200_003), 0.1, np.float32), np.ones((200_003, 17), np.float32)
    model = build(cpu, lambda x: dml.tanh(x @ matrix / 20_000), x)
    assert "K cut in" in model.explain()
    assert_close(model(x), np.full((3, 17), np.tanh(200_003 * 0.1 / 20_000)), 1e-4)


@pytest.mark.parametrize(
    ("vectors", "channels", "stride", "window", "symbolic"),
    in_turn(pytest.mark.slow, WIDTHS, static_and_symbolic((19, 1, 3), (32, 2, 3), (8, 1, 5))),
)
def test_neighbouring_windows_share_their_loads(cpu, channels, stride, window, symbolic):
    def network(x):
        x = dml.convolution(x, noise(channels, 5, 1, 1))
        steps = {"strides": [stride] * 2, "start_padding": [1, 1], "end_padding": [1, 1]}
        y = dml.convolution(x, noise(channels, 1, window, window), group_count=channels, **steps)
        pooled = dml.max_pooling(x, [window] * 2, output_indices=True, **steps)
        return [
            dml.convolution(z, noise(4, channels, 1, 1))
            for z in (y, pooled.values, pooled.indices / 99)
        ]

    model = compare(cpu, network, noise(2, 5, 11, 23), symbolic)
    assert sum("\ngroup." in kernel.source for kernel in model.kernels) >= 1


@pytest.mark.parametrize("window", [1, 3])
def test_a_tile_that_one_launch_prepared_is_not_taken_for_the_next_ones(window):
    """Each layer is one tile with many blocks of channels, and all have the same code."""

    def network(x):
        for seed in range(3):
            filter = noise(192, 192, window, window, seed=seed) / 16
            x = dml.convolution(dml.activation_relu(x), filter, start_padding=[window - 1] * 2)
        return x

    alone, shared = (build(dml.Device("cpu", threads=n), network, [1, 192, 6, 6]) for n in (1, 3))
    for seed in range(20):
        x = noise(1, 192, 6, 6, seed=seed)
        np.testing.assert_array_equal(shared(x), alone(x))


def test_moments_stay_finite_when_a_patch_starts_with_a_huge_outlier(monkeypatch):
    """Its square fits float32, but the sum of 15 squared distances from it does not."""
    force(monkeypatch, lambda tile: tile.winograd == 4)
    x, spike = noise(1, 8, 18, 18), np.zeros((1, 1, 16, 16), np.float32)
    spike[..., 4, 4] = 1e19

    def network(x, spike):
        return dml.instance_normalization(dml.convolution(x, noise(8, 8, 3, 3)) + spike)

    result, expected = (build(y, network, x, spike)(x, spike) for y in ("cpu", "reference"))
    assert_close(result, expected)
