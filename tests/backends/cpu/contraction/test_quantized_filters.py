"""Filters that stay as 4-bit or 8-bit codes with scales, in float products and convolutions."""

import numpy as np
import pytest
from ml_dtypes import bfloat16

import graphdsl as dml
from graphdsl.runtime.model import engine_of
from tests.backends.cpu.contraction.test_contraction import WIDTHS, cpu, force  # noqa: F401
from tests.runtime.test_weights import resident
from tests.support import assert_close, in_turn, noise


def quantized(builder, name, shape, kind, block, zero, scales="float32"):
    """Declare a weight whose blocks lie along axis 1. Return it, and its value in float64."""
    random = np.random.default_rng([*shape, *name.encode()])
    low, high = {"uint4": (0, 16), "int8": (-128, 128), "uint8": (0, 256)}[kind]
    dtype = "int8" if kind == "int8" else "uint8"
    codes = random.integers(low, high, shape).astype(dtype)
    if kind == "uint4":
        pairs = builder.weight(name, codes[:, ::2] | codes[:, 1::2] << 4)
        stored = np.stack([pairs & 15, pairs >> 4], 2).reshape(shape)
    else:
        stored = builder.weight(name, codes)
    sizes = (shape[0], -(-shape[1] // block), *shape[2:]) if block else shape[:1]
    scale = (random.normal(size=sizes) / high).astype(scales)
    zeros = random.integers(low, high, sizes) if zero is None else np.full(sizes, zero)
    point = builder.weight(f"{name}.zero", zeros, dtype) if zero is None else zero
    wide = builder.weight(f"{name}.scale", scale).astype("float32")

    def spread(x):
        if block:
            return np.repeat(x, block, 1)[:, : shape[1]]
        return x.reshape(-1, *[1] * (len(shape) - 1))

    result = dml.dequantize_linear(stored, wide, point, 1 if block else 0, block)
    return result, (codes - spread(zeros)) * spread(scale).astype(np.float64)


def bits_of(model):
    tiles = (x.chosen.tile for x in engine_of(model).decisions())
    return [x.quantization and x.quantization.bits for x in tiles]


def product(device, shape, *format, rows="T"):
    builder = dml.GraphBuilder(device)
    w, value = quantized(builder, "w", shape, *format)
    return builder.build(outputs=[builder.input("x", [rows, shape[1]]) @ w.T]), value


@pytest.mark.parametrize(
    ("vectors", "shape", "format"),
    in_turn(
        pytest.mark.slow,
        WIDTHS,
        [
            ((341, 96), ("uint4", 32, 8, "float16")),
            ((130, 278), ("uint4", 256, None)),
            ((130, 131), ("int8", 0, 0)),
            ((70, 243), ("uint8", 16, None, bfloat16)),
        ],
    ),
)
def test_any_number_of_rows_is_multiplied(cpu, monkeypatch, shape, format):  # noqa: F811
    force(monkeypatch, lambda tile: True, seed=shape[0])
    model, w = product(cpu, shape, *format)
    assert bits_of(model) == [4 if format[0] == "uint4" else 8]
    for rows in [*range(6), 67]:
        x = noise(rows, shape[1])
        assert_close(model(x), x @ w.T, 1e-6)


@pytest.mark.parametrize("rows", [1, 2])
def test_a_long_sum_is_split_between_groups(rows):
    model, w = product("cpu", (32, 12_010), "uint4", 64, 8, rows=rows)
    assert "K cut in" in model.explain()
    assert bits_of(model) == [4]
    x = noise(rows, 12_010)
    assert_close(model(x), x @ w.T, 1e-6)


def test_an_infinite_input_gives_what_the_floats_would():
    model, w = product("cpu", (341, 96), "uint4", 32, 8, "float16")
    for rows in (1, 9):
        x = noise(rows, 96)
        x[:, 37] = np.inf
        with np.errstate(invalid="ignore"):
            np.testing.assert_array_equal(model(x), np.tile(np.inf * w[:, 37], (rows, 1)))


@pytest.mark.parametrize(
    ("format", "skips"), [(("int8", 0, 0), True), (("uint4", 32, None), False)]
)
def test_a_convolution_reads_codes(monkeypatch, format, skips):
    force(monkeypatch, lambda tile: not tile.winograd and tile.skips_zeros == skips)
    results = []
    for device in ("reference", "cpu"):
        builder = dml.GraphBuilder(device)
        w, _ = quantized(builder, "w", (40, 64, 3, 3), *format)
        x = np.maximum(builder.input("x", [1, 64, 9, 7]), 0)
        model = builder.build(outputs=[dml.convolution(x, w, start_padding=[1, 1])])
        results.append(model(noise(1, 64, 9, 7)))
    assert bits_of(model) == [4 if format[0] == "uint4" else 8]
    assert_close(results[1], results[0], 1e-6)


@pytest.mark.parametrize(("codes", "block"), [("uint4", 32), ("int8", 0)])
def test_sums_of_codes_that_overflow_are_taken_again_as_weights(codes, block):
    builder = dml.GraphBuilder("cpu")
    weight, w = quantized(builder, "w", (256, 128), codes, block, 8)
    model = builder.build(outputs=[builder.input("x", ["M", 128]) @ weight.T])
    assert bits_of(model) == [4 if block else 8]
    for rows in (1, 3):
        x = np.zeros((rows, 128), "float32")
        x[:, 5] = 3e38 / max(abs(w[:, 5]).max(), 1)
        assert_close(model(x).astype("float64"), x.astype("float64") @ w.T, 1e-6)


@pytest.mark.parametrize(("second", "expected"), [("uint4", [4]), ("int8", [4, 8])])
def test_siblings_merge_only_if_they_stay_narrow(second, expected):
    builder = dml.GraphBuilder("cpu")
    x = builder.input("x", [2, 128])
    a, first = quantized(builder, "a", (256, 128), "uint4", 32, 8)
    b, other = quantized(builder, "b", (272, 128), second, 32, 8)
    model = builder.build(outputs=[x @ a.T, x @ b.T])
    assert bits_of(model) == expected
    for result, w in zip(model(data := noise(2, 128)), (first, other), strict=True):
        assert_close(result, data @ w.T, 1e-6)


@pytest.mark.parametrize("device", ["cpu", "cuda-sim"])
def test_a_tied_table_is_kept_once(device):
    builder = dml.GraphBuilder(device)
    table, w = quantized(builder, "w", (256, 128), "uint4", 32, 8)
    rows = dml.take(table, builder.input("tokens", [2], "int64"))
    stored = builder.weights["w"].eval().copy()
    model = builder.build(outputs=[rows @ table.T])
    del builder, table, rows
    assert ("w" in resident(model)) == (device != "cpu")
    assert_close(model([5, 255]), w[[5, 255]] @ w.T, 1e-6)
    np.testing.assert_array_equal(model.weights["w"], stored)
