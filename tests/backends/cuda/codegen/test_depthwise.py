"""The depthwise template, with any tile that the model or the tuner may choose."""

import math
import random

import numpy as np
import pytest

import graphdsl as dml
from graphdsl.backends.cuda.codegen.fusion_model import CudaFusionModel
from tests.compiler.contraction.layers import BOUNDS, checked, conv, depthwise, plan_of
from tests.support import build, deferred, noise


@pytest.mark.parametrize("seed", deferred(pytest.mark.slow, range(18), keep=range(4)))
def test_any_tile_on_offer_is_right(cuda_device, monkeypatch, seed):
    dice, rank = random.Random(seed), CudaFusionModel.rank_depthwise
    has_producer, channels = seed % 2, dice.choice([1, 3, 6, 17, 24, 40][seed % 2 :])

    def any_option(model, form, producer):
        options = rank(model, form, producer)
        return [dice.choice(options)] if bool(producer) == has_producer else []

    monkeypatch.setattr(CudaFusionModel, "rank_depthwise", any_option)
    monkeypatch.setattr(CudaFusionModel, "reduction_cycles", lambda *_: math.inf)
    window = dice.choice([[7, 7], [3, 3], [5, 2], [1, 9], [4, 1]])
    options = {x: [dice.choice([1, 1, 2, 3]) for _ in "yx"] for x in ("strides", "dilations")}
    reads_last, writes_last = dice.random() < 0.5, dice.random() < 0.5

    def network(x):
        x = x.transpose(0, 3, 1, 2) if reads_last else x
        x = dml.activation_relu(conv(x, channels) if has_producer else x) + 1
        y = depthwise(x, window, **options)
        return y.transpose(0, 2, 3, 1) if writes_last else y

    depth = dice.choice([5, 40]) if has_producer else channels
    shape, declared = [2, depth, 23, 29], ["N", depth, "H", "W"]
    if reads_last:
        shape, declared = ([x[i] for i in (0, 2, 3, 1)] for x in (shape, declared))
    precision = list(BOUNDS)[seed % 3]
    model = checked(
        cuda_device, network, noise(*shape), precision, declared if seed % 4 > 1 else None
    )
    assert len(model.kernels) == 1
    assert "depthwise" in model.explain()


@pytest.mark.parametrize(
    "shape", [[1, 96, 56, 56], [1, 768, 7, 7], [32, 384, 14, 14], [1, 3, 99, 99]]
)
@pytest.mark.parametrize("precision", ["float32", "float16"])
def test_a_large_window_is_tiled(shape, precision):
    (kernel,) = plan_of(lambda x: depthwise(x, 7), shape, precision=precision).kernels
    assert "depthwise" in str(kernel.tile)


def test_a_tiled_window_keeps_a_nan_to_itself_at_any_size(cuda_device):
    model = build(cuda_device, lambda x: depthwise(x, 7), ["N", 4, "H", "W"])
    assert "depthwise" in model.explain()
    x = noise(1, 4, 9, 20)
    x[0, 1, 8, 10] = np.nan
    expected = np.zeros(x.shape, bool)
    expected[0, 1, 5:, 7:14] = True
    np.testing.assert_array_equal(np.isnan(model(x)), expected)
    assert np.isfinite(model(x[..., :1, :1])).all()
    assert model(x[:0]).shape == (0, 4, 9, 20)


def test_a_filter_of_float32_data_is_not_stored_as_half(cuda_device):
    def network(x):
        return depthwise(depthwise(x, 7), 7, seed=1)

    checked(cuda_device, network, noise(1, 4, 12, 12) * 1e6, "float16")
