"""Outer indices that read one input, such as a transposed convolution's phases, share a block."""

import random
from dataclasses import replace

import numpy as np
import pytest

import graphdsl as dml
from tests.backends.cuda.codegen.test_contraction import BACKWARD, PRECISIONS, compare, force
from tests.support import build, deferred, noise

# The window, strides, dilations and padding, and the most phases that can share an input.
TRANSPOSED = {
    "3x3 by 2": ((3, 3), [2, 2], [1, 1], [1, 1], 4),
    "4x4 by 2": ((4, 4), [2, 2], [1, 1], [1, 1], 4),
    "2x2 by 2": ((2, 2), [2, 2], [1, 1], [0, 0], 4),
    "5x4 by 3": ((5, 4), [3, 3], [1, 1], [2, 0], 9),
    "3x5 by 1x3": ((3, 5), [1, 3], [1, 1], [1, 2], 3),
    "phases with no taps": ((3, 1), [2, 2], [2, 1], [0, 0], 4),
    "too many phases": ((16, 16), [8, 8], [1, 1], [4, 4], 8),
    "windows that do not nest": ((2, 2), [2, 2], [3, 3], [0, 0], 1),
}


def most_parts(seed):
    def choose(options):
        most = max(x.tile.parts for x in options)
        return random.Random(seed).choice([x for x in options if x.tile.parts == most])

    return choose


@pytest.mark.parametrize(
    "name", deferred(pytest.mark.slow_on("cuda-sim"), TRANSPOSED, keep=["3x3 by 2", "5x4 by 3"])
)
@pytest.mark.parametrize("seed", deferred(pytest.mark.exhaustive, range(6), keep=[0]))
def test_phases_are_computed_from_one_staged_input(cuda_device, monkeypatch, name, seed):
    window, strides, dilations, padding, parts = TRANSPOSED[name]
    turn = seed + list(TRANSPOSED).index(name)
    precision = list(PRECISIONS)[-1 - turn % 3]
    depth, channels = [(40, 24), (9, 5)][turn // 2 % 2]
    force(monkeypatch, most_parts(turn))
    x = noise(2, *((5, 9) if strides[0] > 3 else (35, 37)), depth)
    x = x.astype(np.float16) if precision == "float16" else x

    def network(x):
        y = dml.convolution(
            dml.activation_relu(x.transpose(0, 3, 1, 2).astype("float32") + 1),
            noise(depth, channels, *window) / 8,
            direction=BACKWARD,
            strides=strides,
            dilations=dilations,
            start_padding=padding,
            end_padding=padding,
        )
        return dml.instance_normalization(y + 1) if turn % 4 < 3 else y, x + 1

    model = compare(
        cuda_device, network, x, precision, ["N", "H", "W", depth] if turn % 2 else None
    )
    assert any(f" PARTS = {parts}," in kernel.source for kernel in model.kernels)


def test_an_infinity_reaches_only_the_phases_whose_taps_read_it(cuda_device, monkeypatch):
    def network(x):
        return dml.convolution(x, np.abs(noise(8, 8, 3, 3)), direction=BACKWARD, strides=[2, 2])

    force(monkeypatch, most_parts(0))
    x = noise(1, 8, 9, 9)
    x[0, 3, 4, 4] = np.inf
    result = build(cuda_device, network, x, precision="float16")(x)
    assert np.isposinf(result[0, :, 8:11, 8:11]).all()
    assert (~np.isfinite(result)).sum() == 8 * 9


def test_a_tile_with_parts_is_right_for_groups_that_share_no_input(cuda_device, monkeypatch):
    """Contractions of equal sizes share a ranking, whatever their inputs."""

    def choose(options):
        small = next(x for x in options if x.form == 0 and x.tile.sums_per_thread <= 16)
        return replace(small, tile=replace(small.tile, parts=2))

    force(monkeypatch, choose)
    filter = noise(16, 8, 3, 3)
    compare(
        cuda_device,
        lambda x: [dml.convolution(x, filter, group_count=2), x + 1],
        noise(1, 16, 9, 9),
        "float32",
    )
