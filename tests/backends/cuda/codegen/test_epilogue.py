"""Interior tiles, and the moments that an epilogue takes."""

import numpy as np
import pytest

import graphdsl as dml
from benchmarks.kernels import instructions
from benchmarks.kernels.audit import plan_of
from tests.backends.cuda.codegen.test_contraction import BACKWARD, compare, force
from tests.nvrtc import require_disassembler
from tests.support import build, deferred, noise


def with_pixels(pixels):
    """Choose the best tile that has this many pixels, or else the best."""
    return lambda options: min(options, key=lambda x: x.tile.rows * x.tile.columns != pixels)


def normalized(device, channels, shape):
    """Instance normalisation, whose moments are taken by a convolution that adds only zeros."""

    def network(x, zeros):
        return dml.instance_normalization(dml.convolution(zeros, noise(channels, 2, 1, 1)) + x)

    model = build(device, network, shape, [shape[0], 2, *shape[2:]])
    assert "REDUCES = true" in model.kernels[0].source
    return lambda x: model(x, np.zeros_like(x[:, :2]))


def expected(x):
    x = x.astype(np.float64)
    return (x - x.mean((2, 3), keepdims=True)) / np.sqrt(x.var((2, 3), keepdims=True) + 1e-5)


@pytest.mark.parametrize(
    ("channels", "pixels", "is_symbolic"),
    deferred(
        pytest.mark.slow_on("cuda-sim"),
        [(16, 512, False), (64, 128, True), (24, 16, False), (15, 512, True)],
        keep=[(16, 512, False)],
    ),
)
def test_moments_are_accurate_for_a_large_mean_and_for_outliers(
    cuda_device, monkeypatch, channels, pixels, is_symbolic
):
    force(monkeypatch, with_pixels(pixels))
    shape = ["N", channels, "H", "W"] if is_symbolic else [2, channels, 37, 41]
    model = normalized(cuda_device, channels, shape)
    x = noise(2, channels, 37, 41) + 10_000
    x[:, 1, 0, 0] = 0  # The value that a thread's sums are shifted by.
    x[:, 2, 0] = 1e8
    x[:, 3, -1, -1] = -1e6
    x[:, 4] = 1e30
    result = model(x)
    # Rounding the mean shifts a whole channel alike, so the spread shows the variance's own error.
    spread, wanted = result.std((2, 3), float), expected(x).std((2, 3))
    np.testing.assert_allclose(spread[:, 4:], wanted[:, 4:], rtol=3e-7)
    np.testing.assert_allclose(spread, wanted, rtol=32 * np.finfo(np.float32).eps)
    assert np.abs(result.mean((2, 3), float)).max() <= 0.51 * np.spacing(np.float32(10_000))

    x[0, 5, 0, 0], x[0, 6, 20, 20], x[1, 7, -1, -1] = np.nan, np.inf, -np.inf
    is_spoilt = np.isnan(model(x)).all((2, 3))
    assert np.argwhere(is_spoilt).tolist() == [[0, 5], [0, 6], [1, 7]]


def test_each_channel_has_a_block_to_merge_its_moments():
    require_disassembler()
    builder = dml.GraphBuilder("reference")
    y = dml.convolution(builder.input("x", [1, 8, 200, 200]), noise(64, 8, 3, 3))
    builder.output("y", dml.instance_normalization(y))
    (merge,) = instructions.walk_kernels(plan_of(builder, "float16"), [1])
    assert merge.blocks == 64


@pytest.mark.parametrize("shape", [[1, 43, 45, 16], ["N", "H", "W", 16]])
def test_tiles_beside_crops_and_padding_are_not_taken_for_interior(cuda_device, monkeypatch, shape):
    def network(x):
        x = dml.activation_relu(x[:, ::-1].transpose(0, 3, 1, 2) + 1)
        y = dml.convolution(x, noise(8, 16, 3, 3), start_padding=[9, 17], end_padding=[8, 1])
        return y[:, :, 9:-8, 1:-17] + 1, dml.reduce_sum(y[:, :, 8:-1, 16:], [2, 3])

    force(monkeypatch, with_pixels(128))
    compare(cuda_device, network, noise(1, 43, 45, 16), "float32", shape)


@pytest.mark.parametrize("sides", [(100, 100), ("H", "W")])
@pytest.mark.parametrize("options", [{}, {"direction": BACKWARD, "strides": [2, 2]}])
def test_only_a_tile_at_an_edge_tests_bounds(monkeypatch, sides, options):
    require_disassembler()
    builder = dml.GraphBuilder("reference")
    x = builder.input("x", [1, *sides, 32], "float16").transpose(0, 3, 1, 2)
    y = dml.convolution(x, noise(32, 32, 3, 3).astype("float16"), start_padding=[1, 1], **options)
    builder.output("y", y.transpose(0, 2, 3, 1))
    plan = plan_of(builder, "float16")
    sizes = dict.fromkeys(plan.kernels[0].symbols, 100)
    (middle,) = instructions.walk_kernels(plan, sizes=sizes)
    monkeypatch.setattr(instructions, "_interior_blocks", lambda _, blocks, sizes: [blocks - 1])
    (corner,) = instructions.walk_kernels(plan, sizes=sizes)
    assert middle.executed.count("epilogue", "ST") > 0
    assert middle.bounds_tests == 0 < corner.bounds_tests
