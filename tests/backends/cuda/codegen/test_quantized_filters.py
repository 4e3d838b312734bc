"""Filters that stay as 4-bit or 8-bit codes in device memory, and are widened when staged."""

import functools
import itertools
import random

import numpy as np
import pytest
from ml_dtypes import bfloat16

import graphdsl as dml
from benchmarks.kernels.audit import audit, plan_of
from benchmarks.kernels.machine_code import inspect
from graphdsl.backends.cuda.simulator.counting import total
from graphdsl.compiler.passes.arena import byte_size
from graphdsl.runtime.model import engine_of
from tests.backends.cpu.contraction.test_quantized_filters import bits_of, quantized
from tests.backends.cuda.codegen.test_contraction import PRECISIONS, force
from tests.backends.cuda.codegen.test_nvrtc import CARDS, kernels_of
from tests.nvrtc import require_disassembler
from tests.support import assert_close, deferred, in_turn, noise

SLOW = pytest.mark.slow_on("cuda-sim")
PRODUCTS = [
    ((341, 96), ("uint4", 32, 8, "float16")),
    ((130, 278), ("uint4", 256, None)),
    ((130, 131), ("int8", 0, 0)),
    ((70, 243), ("uint8", 16, None, bfloat16)),
    ((70, 243), ("int8", 8, -128)),
]


def product(device, shape, format, rows="T"):
    builder = dml.GraphBuilder(device)
    w, value = quantized(builder, "w", shape, *format)
    builder.output("y", builder.input("x", [rows, shape[1]]) @ w.T)
    return builder, value


def convolution(device, format, shape=(40, 64, 3, 3), **options):
    builder = dml.GraphBuilder(device)
    w, _ = quantized(builder, "w", shape, *format)
    x = np.maximum(builder.input("x", [1, 64, 9, 7]), 0)
    builder.output("y", dml.convolution(x, w, start_padding=[1, 1], **options))
    return builder


def device_bytes(model):
    return sum(byte_size(x, {}) for x in engine_of(model).programs[0].compiled.running.weights)


@pytest.mark.parametrize(
    ("precision", "shape", "format"), in_turn(pytest.mark.slow, PRECISIONS, PRODUCTS)
)
def test_any_number_of_rows_is_multiplied(cuda_device, precision, shape, format):
    builder, w = product(cuda_device, shape, format)
    model = builder.build(precision=precision)
    assert bits_of(model) == [4 if format[0] == "uint4" else 8]
    for rows in (0, 1, 37):
        x = noise(rows, shape[1])
        assert_close(model(x), x @ w.T, PRECISIONS[precision])


@pytest.mark.parametrize(
    ("format", "bits"),
    [(("uint4", 32, None, "float16"), 4.75), pytest.param(("int8", 0, None), 8.3125, marks=SLOW)],
)
def test_a_tied_table_takes_its_codes_and_scales_once(cuda_device, format, bits):
    builder = dml.GraphBuilder(cuda_device)
    table, w = quantized(builder, "w", (2048, 256), *format)
    model = builder.build(outputs=[dml.take(table, builder.input("i", [2], "int64")) @ table.T])
    assert_close(model([5, 255]), w[[5, 255]] @ w.T, 1e-6)
    assert bits <= 8 * device_bytes(model) / w.size < bits + 0.2


def test_a_split_of_k_falls_between_scales(cuda_device, monkeypatch):
    def regrouped(options):
        return next(x for x in options if x.tile.split_k > 1 and x.tile.quantization.group < 128)

    force(monkeypatch, regrouped)
    builder, w = product(cuda_device, (16, 1310), ("uint4", 128, None), rows=2)
    x = noise(2, 1310)
    assert_close(builder.build()(x), x @ w.T, 1e-6)


@SLOW
@pytest.mark.parametrize("format", [("int8", 0, 0), ("uint4", 32, None)])
def test_a_grouped_convolution_reads_codes(cuda_device, format):
    network = functools.partial(convolution, format=format, shape=(80, 32, 3, 3), group_count=2)
    model, x = network(cuda_device).build(), noise(1, 64, 9, 7)
    assert all(bits_of(model))
    assert_close(model(x), network("reference").build()(x), 1e-6)


@SLOW
def test_siblings_with_different_windows_read_only_their_own_taps(cuda_device):
    def network(device):
        builder = dml.GraphBuilder(device)
        x, padding = (
            builder.input("x", [1, 128, 9, 7]),
            {"start_padding": [1, 1], "end_padding": [1, 1]},
        )
        a, b = (quantized(builder, f"w{k}", (128, 128, k, k), "int8", 0, 0)[0] for k in (3, 1))
        return builder.build(outputs=[dml.convolution(x, a, **padding), dml.convolution(x, b)])

    model, x = network(cuda_device), noise(1, 128, 9, 7)
    assert bits_of(model) == [8]
    for pair in zip(model(x), network("reference")(x), strict=True):
        assert_close(*pair, 1e-6)


@SLOW
@pytest.mark.parametrize(("second", "expected"), [("uint4", [4]), ("int8", [4, 8])])
def test_siblings_merge_only_if_they_stay_narrow(cuda_device, second, expected):
    builder = dml.GraphBuilder(cuda_device)
    x = builder.input("x", [2, 128])
    a, first = quantized(builder, "a", (256, 128), "uint4", 32, 8)
    b, other = quantized(builder, "b", (272, 128), second, 32, 8)
    model = builder.build(outputs=[x @ a.T, x @ b.T])
    assert bits_of(model) == expected
    for result, w in zip(model(data := noise(2, 128)), (first, other), strict=True):
        assert_close(result, data @ w.T, 1e-6)


def test_a_quantised_convolution_is_not_widened_to_join_a_depthwise_one():
    builder = dml.GraphBuilder("reference")
    w, _ = quantized(builder, "w", (384, 64, 1, 1), "int8", 0, 0)
    x = dml.convolution(builder.input("x", [1, 64, 14, 14]), w)
    builder.output("y", dml.convolution(x, noise(384, 1, 3, 3), group_count=384))
    plan = plan_of(builder, "float16")
    assert plan.kernels[0].tile.quantization.bits == 8
    assert any("would not stay narrow" in x for x in plan.missed_fusions)


@pytest.mark.slow
@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("count", deferred(pytest.mark.exhaustive, [3, 60], keep=[3]))
def test_any_tile_that_tuning_may_choose_is_right(cuda_device, monkeypatch, precision, count):
    dice, x = random.Random(precision), noise(1, 64, 9, 7)
    force(monkeypatch, dice.choice)
    for _, (_, format) in zip(range(count), itertools.cycle(PRODUCTS), strict=False):
        shape = dice.choice([(141, 64, 3, 2), (40, 64, 3, 3), (16, 64, 5, 4)])
        network = functools.partial(convolution, format=format, shape=shape)
        model = network(cuda_device).build(precision=precision)
        assert all(bits_of(model))
        assert_close(model(x), network("reference").build()(x), PRECISIONS[precision])


def large_products():
    builder = dml.GraphBuilder("reference")
    for rows, format in (1, PRODUCTS[0][1]), (4096, PRODUCTS[1][1]), (4096, PRODUCTS[2][1]):
        name = f"{rows}{format[0]}"
        w, _ = quantized(builder, name, (1024, 1024), *format)
        builder.output(f"{name}.y", builder.input(f"{name}.x", [rows, 1024], "float16") @ w.T)
    return builder


@pytest.mark.slow
@pytest.mark.parametrize(
    ("architecture", "precision"),
    deferred(
        pytest.mark.exhaustive,
        list(itertools.product(CARDS, PRECISIONS)),
        keep=[(75, "float32"), (90, "float16")],
    ),
)
def test_the_kernels_compile_with_no_spills(architecture, precision):
    require_disassembler()
    kernels = kernels_of(large_products(), precision, CARDS[architecture])
    codes = [inspect(x.source, architecture) for _, x in kernels if x.entry == "contract"]
    assert [x.spilled_bytes for x in codes] == [0] * 3


@pytest.mark.slow
def test_widening_for_the_tensor_cores_has_no_bank_conflicts():
    audits = [x for x in audit(plan_of(large_products(), "float16"), 1, []) if x.is_contraction]
    traffic = [total(x.shared_sites(main_loop=True)) for x in audits]
    assert [(x.requests > 0, x.conflicts) for x in traffic] == [(True, 0)] * 3
