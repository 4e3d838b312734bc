"""Filters that stay in 16 bits, and products of a few rows, on every template and vector width."""

import dataclasses

import numpy as np
import pytest
from ml_dtypes import bfloat16

import graphdsl as dml
from graphdsl.backends.cpu import backend
from graphdsl.backends.cpu.codegen.machine import host
from graphdsl.runtime.model import engine_of
from tests.backends.cpu.contraction.test_contraction import WIDTHS, cpu, force  # noqa: F401
from tests.support import assert_close, in_turn, noise


def product(device, w, rows="T", finish=lambda y: y):
    builder = dml.GraphBuilder(device)
    y = builder.input("x", [rows, w.shape[1]]) @ builder.weight("w", w).T
    return builder.build(outputs=[finish(y)])


def filter_types(model):
    return [x.chosen.tile.filter_type for x in engine_of(model).decisions()]


@pytest.mark.parametrize(
    ("vectors", "dtype", "channels", "depth"),
    in_turn(
        pytest.mark.slow,
        WIDTHS,
        [
            ("bfloat16", 341, 50),
            ("float16", 20, 1301),
            ("float32", 130, 131),
            ("bfloat16", 70, 240),
        ],
    ),
)
def test_any_number_of_rows_is_multiplied(cpu, monkeypatch, dtype, channels, depth):  # noqa: F811
    force(monkeypatch, lambda tile: True, seed=channels)
    w, bias = noise(channels, depth, dtype=dtype), noise(channels)
    model = product(cpu, w, finish=lambda y: y + bias)
    assert filter_types(model) == [dtype]
    assert "streamed" in model.explain()
    for rows in [*range(9), *range(61, 70)]:
        x = noise(rows, depth)
        assert_close(model(x), x @ w.astype(np.float64).T + bias, 1e-6)


@pytest.mark.parametrize(("rows", "dtype"), [(1, "bfloat16"), (2, "float32"), (3, "float16")])
def test_a_known_few_rows_give_the_same_bits_on_any_number_of_threads(rows, dtype):
    w, x = noise(1000, 600, dtype=dtype), noise(rows, 600)
    one, three = (product(dml.Device("cpu", threads=n), w, rows)(x) for n in (1, 3))
    assert_close(one, x @ w.astype(np.float64).T, 1e-6)
    np.testing.assert_array_equal(one, three)


def test_a_few_rows_keep_their_side_reduction():
    w = noise(200, 100, dtype=bfloat16)
    model = product("cpu", w, finish=lambda y: y.max(0))
    assert "partial" in model.explain()
    for x in (noise(2, 100), noise(67, 100)):
        assert_close(model(x), (x @ w.astype(np.float64).T).max(0), 1e-6)


@pytest.mark.parametrize(
    ("dtype", "has_f16c"), [("bfloat16", True), ("float16", True), ("float16", False)]
)
def test_every_value_is_widened_exactly(monkeypatch, dtype, has_f16c):
    features = host().features if has_f16c else host().features.replace("+f16c", "-f16c")
    monkeypatch.setattr(backend, "host", lambda: dataclasses.replace(host(), features=features))
    w = np.arange(2**16, dtype=np.uint16).view(dtype).reshape(-1, 1).repeat(2, axis=1)
    model, wide = product(dml.Device("cpu"), w), w[:, 0].astype(np.float32)
    # A sum of products may flush float32's denormals, which are bfloat16's too.
    kept = ~(abs(wide) < 2.0**-125)
    for rows in (1, 20):
        result = model(np.full((rows, 2), 0.5, np.float32))
        np.testing.assert_array_equal(result[-1][kept], wide[kept])


@pytest.mark.parametrize(
    ("vectors", "method", "dtype"),
    in_turn(
        pytest.mark.slow,
        WIDTHS,
        [
            ("direct", "float16"),
            ("sparse", "bfloat16"),
            ("winograd", "float16"),
            ("direct", "bfloat16"),
        ],
    ),
)
def test_a_convolution_reads_a_narrow_filter(cpu, monkeypatch, method, dtype):  # noqa: F811
    def is_wanted(tile):
        return (bool(tile.winograd), tile.skips_zeros) == (method == "winograd", method == "sparse")

    force(monkeypatch, is_wanted)
    w, x = noise(45, 41, 3, 3, dtype=dtype), noise(1, 41, 11, 13)
    x[0, 0, 5, 5] = 1e6  # Winograd's template sums the windows beside this directly.

    def declare(device):
        builder = dml.GraphBuilder(device)
        input = dml.activation_relu(builder.input("x", x.shape))
        return builder.build(outputs=[dml.convolution(input, builder.weight("w", w))])

    model = declare(cpu)
    assert filter_types(model) == [dtype]
    assert_close(model(x), declare("reference")(x))
    assert_close(model(x)[..., 6:, :], declare("reference")(x)[..., 6:, :])
