"""The direct template on bytes, wider integers and float64, on every shape of vector."""

import dataclasses
import re

import numpy as np
import pytest

import graphdsl as dml
from graphdsl.backends.cpu import backend
from graphdsl.backends.cpu.codegen.machine import Machine, host
from graphdsl.backends.cpu.contraction.ranking import CpuTarget
from graphdsl.backends.cpu.executable import generate
from graphdsl.compiler.plan import ContractKernel
from graphdsl.runtime.model import engine_of
from tests.backends.cpu.contraction.test_contraction import WIDTHS, force
from tests.backends.cpu.runtime.test_machines import assembly_of
from tests.compiler.contraction.test_integers import extremes
from tests.support import in_turn, planned_kernels

SHAPES = {
    "sse": ("sse", "pmaddwd"),
    "avx2": ("avx2", "pmaddwd"),
    "avx512": ("avx512", "pmaddwd"),
    "avx-vnni": ("avx2", "vpdpbusd"),
    "avx512-vnni": ("avx512", "vpdpbusd"),
    "dotprod": ("neon", "sdot"),
}


@pytest.fixture
def cpu(shape, monkeypatch):
    """An instruction that this processor lacks is written out in plain IR."""
    vectors, product = SHAPES[shape]
    lanes, registers = WIDTHS[vectors]
    machine = dataclasses.replace(host(), lanes=lanes, registers=registers, byte_product=product)
    monkeypatch.setattr(backend, "host", lambda: machine)
    return dml.Device("cpu")


def compare(cpu, network, inputs, feeds):
    """Compare bit for bit, given each input's shape and type. Return the tiles that were used."""
    models = []
    for device in (cpu, "reference"):
        builder = dml.GraphBuilder(device)
        builder.output("y", network(*(builder.input(f"x{i}", *x) for i, x in enumerate(inputs))))
        models.append(builder.build())
    for arrays in feeds:
        np.testing.assert_array_equal(*(model(*arrays) for model in models), strict=True)
    return [x.chosen.tile for x in engine_of(models[0]).decisions()]


@pytest.mark.parametrize(
    ("shape", "types", "depth", "channels", "window", "stride", "symbolic"),
    in_turn(
        pytest.mark.slow,
        SHAPES,
        [
            (("uint8", "int8"), 3, 17, (7, 7), 2, False),
            (("int8", "int8"), 32, 40, (3, 3), 1, True),
            (("uint8", "uint8"), 17, 9, (3, 2), 1, False),
            (("int8", "uint8"), 8, 70, (1, 1), 2, True),
            (("uint8", "int8"), 37, 33, (3, 3), 1, True),
            (("uint8", "uint8"), 1, 5, (5, 3), 1, False),
        ],
    ),
)
def test_a_convolution_of_bytes_is_exact(
    cpu, monkeypatch, types, depth, channels, window, stride, symbolic
):
    force(monkeypatch, lambda tile: True, seed=depth)
    rng = np.random.default_rng(depth)
    filter = extremes(rng, (channels, depth, *window), types[1])
    zeros = extremes(rng, channels, types[1])
    geometry = {"strides": [stride] * 2, "start_padding": [1, 2], "end_padding": [2, 0]}

    def network(x, zero):
        return dml.convolution_integer(x, zero, filter, zeros, **geometry)

    sizes = [(2, depth, 13, 21), (1, depth, 5, 6)][: 1 + symbolic]
    inputs = [(["N", depth, "H", "W"] if symbolic else sizes[0], types[0]), ([1], types[0])]
    feeds = [(extremes(rng, x, types[0]), np.array([101], types[0])) for x in sizes]
    (tile,) = compare(cpu, network, inputs, feeds)
    assert tile.types.are_bytes


@pytest.mark.parametrize(("shape", "window"), [("avx2", (3, 5)), ("avx512-vnni", (1, 4))])
def test_phases_with_unequal_numbers_of_taps_multiply_bytes_exactly(cpu, monkeypatch, window):
    force(monkeypatch, lambda tile: True, seed=window[0])
    rng = np.random.default_rng(0)
    filter = extremes(rng, (5, 9, *window), "uint8")

    def network(x):
        w = dml.dequantize_linear(np.array(filter, like=x), 1.0, np.arange(9, dtype="uint8"))
        options = {"strides": [2, 3], "direction": dml.ConvolutionDirection.BACKWARD}
        return dml.convolution(dml.dequantize_linear(x, 1.0, -7), w, **options)

    x = extremes(rng, (1, 5, 6, 7), "int8")
    (tile,) = compare(cpu, network, [(x.shape, "int8")], [(x,)])
    assert tile.types.are_bytes


@pytest.mark.parametrize(
    ("shape", "dtype", "rows", "depth", "columns", "symbolic"),
    in_turn(
        pytest.mark.slow,
        SHAPES,
        [
            ("int32", 13, 37, 21, True),
            ("int8", 9, 35, 19, True),
            ("float64", 2, 1100, 37, False),
            ("uint8", 2, 256, 100, False),
            ("int64", 11, 40, 2, False),
            ("uint16", 7, 12, 35, False),
            ("uint64", 7, 9, 13, True),
        ],
    ),
)
def test_a_product_of_any_type_is_tiled_and_wraps(cpu, dtype, rows, depth, columns, symbolic):
    rng = np.random.default_rng(depth)

    def data(*shape):
        is_float = dtype == "float64"  # These sums are exact in float64, and not in float32.
        return extremes(rng, shape, "int16" if is_float else dtype).astype(dtype)

    sizes = [(rows, depth, columns), (1, 2, 70)][: 1 + symbolic]
    m, k, n = "MKN" if symbolic else sizes[0]
    feeds = [(data(m, k), data(k, n)) for m, k, n in sizes]
    assert compare(cpu, dml.matmul, [([m, k], dtype), ([k, n], dtype)], feeds)


@pytest.mark.parametrize(("shape", "depth"), [("avx2", 3), ("dotprod", 9)])
def test_a_convolution_of_float64_is_tiled(cpu, depth):
    dtype = "float64"
    rng = np.random.default_rng(depth)
    x, filter = (
        extremes(rng, size, "int16").astype(dtype) for size in [(2, depth, 9, 19), (7, depth, 3, 3)]
    )

    def network(x):
        return dml.convolution(x, filter, start_padding=[1, 1], end_padding=[0, 2])

    assert compare(cpu, network, [(x.shape, dtype)], [[x]])


@pytest.mark.parametrize("shape", ["avx2"])
def test_a_sum_of_bytes_that_is_cut_in_parts_wraps_like_any_int32(cpu):
    depth = 70_001
    a, b = np.full((5, depth), 255, "uint8"), np.full((depth, 17), -128, "int8")
    zero = np.array([127], "int8")
    (tile,) = compare(
        cpu, lambda x: dml.matmul_integer(x, None, b, zero), [(a.shape, a.dtype)], [[a]]
    )
    assert tile.split_k > 1


X86 = "x86_64-unknown-linux-gnu"


@pytest.mark.parametrize(
    ("machine", "instruction"),
    [
        (Machine.of(X86, "x86-64", "+sse2"), r"pmaddwd.*%xmm"),
        (Machine.of(X86, "haswell", "+avx,+avx2"), r"vpmaddwd.*%ymm"),
        (Machine.of(X86, "skylake-avx512", "+avx512f,+avx512bw"), r"vpmaddwd.*%zmm"),
        (Machine.of(X86, "alderlake", "+avx,+avx2,+avxvnni"), r"vpdpbusd.*%ymm"),
        (Machine.of(X86, "cascadelake", "+avx512f,+avx512vnni"), r"vpdpbusd.*%zmm"),
        (Machine.of("aarch64-unknown-linux-gnu", "generic", "+neon,+dotprod"), "sdot"),
        (Machine.of("aarch64-unknown-linux-gnu", "generic", "+neon"), "smlal"),
        (Machine.of("arm64-apple-darwin23.0.0", "apple-m1", ""), "sdot"),
    ],
    ids=["sse2", "avx2", "avx512", "avx-vnni", "avx512-vnni", "dotprod", "neon", "apple"],
)
def test_bytes_cross_compile_to_dot_products_that_spill_no_vector(machine, instruction):
    builder = dml.GraphBuilder("reference")
    w = builder.weight("w", shape=[256, 192], dtype="int8")
    builder.output("y", dml.matmul_integer(builder.input("x", [96, 256], "uint8"), None, w))
    (kernel,) = planned_kernels(builder, CpuTarget(machine))
    assert isinstance(kernel, ContractKernel)
    assert kernel.contract.filter.tensor.dtype == "int8"
    assembly = assembly_of(generate(kernel, machine).write(), machine)
    blocks = re.findall(r"^(\.?LBB\w+):((?:\n(?!\.?LBB).*)*)", assembly, re.MULTILINE)
    bodies = (re.match(rf"(?s).*{label}\b", body) for label, body in blocks)
    loops = "".join(x[0] for x in bodies if x and re.search(instruction, x[0]))
    assert loops
    assert "maddubsw" not in assembly
    assert not re.findall(r".*(?:%[xyz]mm.*%rsp|%rsp.*%[xyz]mm|\bq\d+, .*\[sp).*", loops)
