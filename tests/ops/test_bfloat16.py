"""bfloat16 is a storage format: exact to load, computed in float32, and rounded once to store."""

import subprocess
import sys

import numpy as np
import pytest
from ml_dtypes import bfloat16

import graphdsl as dml
from tests.onnx.exporter import checks as exporting
from tests.onnx.exporter.test_writers import CASES
from tests.ops.checks import assert_same, declare, refused
from tests.support import assert_close, build, deferred, noise, run

EVERY_VALUE = np.arange(2**16, dtype=np.uint16)


def bits(array):
    return array.view(f"u{array.itemsize}")


def narrow(x):
    return x.astype("bfloat16")


def test_every_value_is_widened_and_moved_bit_for_bit(device):
    def network(x):
        wide = x.astype("float32")
        return wide, x[::-1], narrow(wide), dml.reinterpret(x, "uint16", x.shape)

    wide, moved, back, cast = run(device, network, EVERY_VALUE.view(bfloat16))
    assert_same(bits(wide), EVERY_VALUE.astype(np.uint32) << 16)
    assert_same(bits(moved), EVERY_VALUE[::-1])
    assert_same(bits(back), EVERY_VALUE)
    assert_same(cast, EVERY_VALUE)


def test_a_cast_rounds_to_the_nearest_and_a_tie_to_even(device):
    upper = EVERY_VALUE[(EVERY_VALUE & 0x7FFF) < 0x7F80]
    lower = np.uint32([[1], [0x7FFF], [0x8000], [0x8001]])
    x = (upper.astype(np.uint32) << 16 | lower).view(np.float32)
    assert_same(
        bits(run(device, narrow, x)), np.stack([upper, upper, upper + upper % 2, upper + 1])
    )


def test_a_nan_stays_one_whatever_its_payload(device):
    x = np.uint32([0x7F80_0001, 0xFF80_8000, 0x7FFF_FFFF, 0xFFFF_FFFF]).view(np.float32)
    assert np.all(bits(run(device, narrow, x)) & 0x7FFF > 0x7F80)


def test_a_long_number_is_rounded_only_once(device):
    arrays = [
        np.float64([1 + 2**-8 + 2**-40, 1 + 2**-8]),
        np.int32([2**30 + 2**22 + 1, 2**30 + 2**22]),
        np.int64([-(2**62 + 2**54 + 1), -(2**62 + 2**54)]),
        np.uint64([2**63 + 2**55 + 1, 2**63 + 2**55]),
        np.float16([1 + 2**-8 + 2**-10, 1 + 2**-8]),
    ]
    results = run(device, lambda *inputs: tuple(map(narrow, inputs)), *arrays)
    for result, power in zip(results, [1, 2**30, -(2**62), 2**63, 1], strict=True):
        assert_same(result.astype(np.float64), np.float64([power * (1 + 2**-7), power]))


@pytest.mark.parametrize(
    ("other", "expected"),
    [
        ("bfloat16", "bfloat16"),
        ("bool", "bfloat16"),
        ("float16", "float32"),
        ("int8", "float32"),
        ("float32", "float32"),
        ("float64", "float64"),
    ],
)
def test_it_promotes_as_float16_does(other, expected):
    builder = dml.GraphBuilder("reference")
    x, y = builder.input("x", [2], dml.BFLOAT16), builder.input("y", [2], other)
    assert (x + y).dtype == (y * x).dtype == np.result_type(x, y) == expected
    assert (x * 2 + 0.5 - np.ones(2)).dtype == dml.activation_elu(x, bfloat16(2)).dtype == bfloat16


def test_it_is_a_float_wherever_floats_are_refused():
    with refused(dml.ArgumentTypeError, "bfloat16"):
        declare([2], dtype="bfloat16") & 1
    with refused(dml.ArgumentTypeError, "int32", "bfloat16"):
        build("reference", abs, np.int32([1]))(np.ones(1, bfloat16))


def test_sums_are_taken_in_float32(device):
    ones = np.ones((2, 4096), bfloat16)
    product, total = run(device, lambda x: (x @ x.T, x.sum(1)), ones)
    assert_same(product, np.full((2, 2), 4096, bfloat16))
    assert_same(total, np.full(2, 4096, bfloat16))


def test_a_weight_is_saved_and_multiplied_exactly(device, tmp_path):
    w, x = noise(48, 40, dtype=bfloat16), noise(5, 40)
    builder = dml.GraphBuilder(device)
    weight = builder.weight("w", shape=w.shape, dtype="bfloat16")
    builder.output("y", builder.input("x", ["T", 40]) @ weight.T)
    model = builder.build()
    model.bind({"w": w})
    model.save(tmp_path / "model.gdsl")
    for each in (model, dml.load(tmp_path / "model.gdsl", device)):
        assert_same(each.weights["w"], w)
        assert each(x).dtype == np.float32
        assert_close(each(x), x @ w.astype(np.float64).T, 1e-6)


@pytest.mark.parametrize(
    "number", deferred(pytest.mark.slow, range(len(CASES)), keep=range(0, len(CASES), 12))
)
def test_each_operator_gives_what_float32_does_and_is_exported(number):
    network, *arrays = CASES[number]
    kinds = {x.kind for x in exporting.declare(network, *arrays).operators}
    if kinds & {"cast", "reinterpret", "quantize_linear"}:
        return  # Their results depend on a float's width.
    arrays = [x.astype(bfloat16) if x.dtype == np.float32 else x for x in arrays]
    wide = [x.astype(np.float32) if x.dtype == bfloat16 else x for x in arrays]
    expected = exporting.declare(network, *wide).build().run(exporting.feed(*wide))
    builder = exporting.declare(network, *arrays)
    for name, result in builder.build().run(exporting.feed(*arrays)).items():
        assert result.dtype == expected[name].dtype or result.dtype == bfloat16
        assert_close(result, expected[name], 1e-2)

    # ONNX Runtime takes no bfloat16 from NumPy, so the file has casts at both ends.
    def between_casts(builder, *inputs):
        inputs = [x.astype(array.dtype) for x, array in zip(inputs, arrays, strict=True)]
        results = exporting.results_of(network, builder, inputs)
        return [x.astype("float32") if x.dtype == bfloat16 else x for x in results]

    builder = exporting.declare(between_casts, *wide)
    exporting.check_export(builder, exporting.feed(*wide), tolerance=1e-2)


@pytest.mark.parametrize(
    ("x", "w", "tolerance"),
    [("bfloat16", "bfloat16", 8e-2), ("float16", "float16", 1e-2), ("float32", "bfloat16", 1e-4)],
)
def test_a_check_allows_for_rounding_only_where_there_is_any(x, w, tolerance):
    builder = dml.GraphBuilder("reference")
    builder.output("y", builder.input("x", [2, 3], x) @ builder.weight("w", noise(4, 3), w).T)
    assert dml.check(builder.build()).tolerance == tolerance


def test_gpu_arrays_stay_on_the_gpu(cupy_device):
    import cupy

    x = noise(4, 6, dtype=bfloat16)
    result = build(cupy_device, lambda x: -x, x)(cupy.asarray(x))
    assert_same(result.get(), -x)


def test_pytorch_s_tensors_go_in_and_come_out():
    import torch

    x, out = torch.arange(6, dtype=torch.bfloat16), torch.zeros(12, dtype=torch.bfloat16)
    build("reference", lambda x: x * 3, np.ones(6, bfloat16))(x, out=out[::2])
    assert torch.equal(out[::2], x * 3)


def test_its_library_is_imported_only_when_it_is_named():
    program = """
import sys, graphdsl as dml
builder = dml.GraphBuilder("reference")
builder.input("x", [1], "float16").astype("float32").eval([1])
assert "ml_dtypes" not in sys.modules
assert builder.input("y", [1], "bfloat16").eval({"y": [1.5]}).dtype == "bfloat16"
"""
    subprocess.run([sys.executable, "-c", program], check=True)
