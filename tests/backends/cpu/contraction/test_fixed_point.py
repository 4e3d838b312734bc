"""One row times 4-bit codes, as integers, is as accurate as in floats whatever the row holds."""

import dataclasses

import numpy as np
import pytest

import graphdsl as dml
from graphdsl.backends.cpu import backend
from graphdsl.backends.cpu.codegen.machine import host
from graphdsl.onnx.nibbles import pack_nibbles, unpack_nibbles
from graphdsl.runtime.model import engine_of
from tests.backends.cpu.contraction.test_quantized_filters import product
from tests.support import assert_close, in_turn, noise

MACHINES = {
    "avx512": {"lanes": 16, "registers": 32, "byte_product": "vpdpbusd"},
    "avx2": {"lanes": 8, "registers": 16, "byte_product": "vpdpbusd"},
    "neon": {"lanes": 4, "registers": 32, "byte_product": "sdot"},
}
DEPTH = 160


def pretend(monkeypatch, name):
    """A processor that lacks the instruction runs plain IR in its place."""
    machine = dataclasses.replace(host(), **MACHINES[name])
    monkeypatch.setattr(backend, "host", lambda: machine)


def times(codes, zero):
    """A model of a row times `codes - zero`."""
    builder = dml.GraphBuilder("cpu")
    stored = unpack_nibbles(builder.weight("w", pack_nibbles(codes, 1)), 1)
    scales = builder.weight("scales", np.ones((len(codes), DEPTH // 32), np.float32))
    w = dml.dequantize_linear(stored, scales, builder.constant(np.uint8(zero)), 1, 32)
    model = builder.build(outputs=[builder.input("x", [DEPTH]) @ w.T])
    assert "in fixed point" in model.kernels[0].source
    (decision,) = engine_of(model).decisions()
    assert decision.chosen.tile.quantization.zeros is None  # A constant one is not stored.
    return model


@pytest.mark.parametrize(
    ("machine", "shape", "format"),
    in_turn(
        pytest.mark.slow,
        MACHINES,
        [
            ((341, 96), ("uint4", 32, 8, "float16")),
            ((130, 278), ("uint4", 256, None)),
            ((190, 90), ("uint4", 8, None)),
        ],
    ),
)
def test_any_block_and_zero_point_is_multiplied(monkeypatch, machine, shape, format):
    pretend(monkeypatch, machine)
    model, w = product("cpu", shape, *format, rows=1)
    assert "in fixed point" in model.kernels[0].source
    x = noise(1, shape[1])
    x[0, 40] = 1e-9  # Its span is summed in floats.
    assert_close(model(x), x @ w.T, 3e-7)


def test_each_input_keeps_its_own_precision_beside_any_others(monkeypatch):
    pretend(monkeypatch, "avx512")
    model, random = times(8 + np.eye(DEPTH, dtype=np.uint8), 8), np.random.default_rng(0)
    for centre in (-120, -100, -85, 0, 105, 120):
        for spread in (0, 5, 14, 15, 30):
            powers = np.clip(centre - random.uniform(0, spread, DEPTH), -125, None)
            x = (random.choice([-1, 0, 1], DEPTH) * 2**powers).astype(np.float32)
            np.testing.assert_allclose(model(x), x, rtol=2**-17 if spread > 5 else 2**-23)


@pytest.mark.parametrize("zero", [0, 15])
def test_no_sum_overflows_and_whole_numbers_are_exact(monkeypatch, zero):
    pretend(monkeypatch, "avx512")
    codes = np.random.default_rng(0).integers(16, size=(256, DEPTH))
    codes[:2] = [[0], [15]]
    model, w = times(codes, zero), codes.T - zero
    for x in (2 - 2**-23, 2 - 2**-6 - 2**-23, -2 + 2**-6 + 2**-23, 1, 0):
        assert_close(model(row := np.full(DEPTH, x, np.float32)), row @ w, 3e-7)
    whole = np.random.default_rng(1).integers(-5000, 5000, DEPTH)
    np.testing.assert_array_equal(model(whole), whole @ w)
    assert np.isnan(model(np.where(np.arange(DEPTH) == 7, np.nan, whole))).all()
