"""Wide, masked and shuffled vectors, at lengths on either side of a whole number of them."""

import dataclasses

import numpy as np
import pytest

import graphdsl as dml
from graphdsl.backends.cpu import backend
from graphdsl.backends.cpu.codegen.machine import host
from graphdsl.backends.cpu.contraction.ranking import CpuTarget
from graphdsl.backends.cpu.executable import generate
from graphdsl.graph.arguments import as_dtype
from graphdsl.ir.shapes import extents
from tests.backends.cpu.runtime.test_machines import MACHINES, assembly_of
from tests.support import TARGETS, assert_close, deferred, noise, planned_kernels

LANES = {"uint8": 16, "float16": 8, "float32": 4, "bfloat16": 16, "int64": 8}


def moves(x):
    strided = [x[:, 1::step] for step in (2, 3, 4, 5)]
    return [x[:, 1:], x[:, ::-1], np.tile(x, (1, 3)), np.pad(x, [(0, 0), (1, 1)], "wrap"), *strided]


def totals(x):
    wide = x.astype("int32")
    return [x.max(0), x.min(1), x.max(), wide.sum(0), wide.sum(1), wide.cumsum(0), x.argmax(1)]


def declared(device, network, shape, dtype):
    builder = dml.GraphBuilder(device)
    for number, y in enumerate(network(builder.input("x", shape, dtype))):
        builder.output(f"y{number}", y)
    return builder


@pytest.fixture(params=deferred(pytest.mark.slow, LANES, keep=["uint8"]))
def dtype(request, monkeypatch):
    """A type, on a processor with some width of vector."""
    machine = dataclasses.replace(host(), lanes=LANES[request.param])
    monkeypatch.setattr(backend, "host", lambda: machine)
    return as_dtype(request.param)


def models(network, dtype, shapes):
    """A model and a shape: at symbolic sizes for each shape, and at known ones for the last."""
    symbolic = declared("cpu", network, ["N", "M"], dtype).build()
    yield from ((symbolic, shape) for shape in shapes)
    yield declared("cpu", network, shapes[-1], dtype).build(), shapes[-1]


def test_moves_keep_every_bit(dtype):
    for model, (rows, length) in models(moves, dtype, [(3, x) for x in (2, 17, 64, 127, 301)]):
        random = np.random.default_rng(0)
        bits = random.integers(0, 256, (rows, length * dtype.itemsize), np.uint8)
        bits = bits.view(f"u{dtype.itemsize}")
        for result, expected in zip(model(bits.view(dtype)), moves(bits), strict=True):
            np.testing.assert_array_equal(result.view(bits.dtype), expected)


def test_lanes_beyond_the_end_reach_no_total(dtype):
    shapes = [(1, 1), (3, 15), (2, 64), (5, 65), (67, 533)]
    for model, shape in models(totals, dtype, shapes):
        x = np.random.default_rng(0).integers(1, 120, shape).astype(dtype)
        for result, expected in zip(model(x), totals(x), strict=True):
            np.testing.assert_array_equal(result, expected)


def test_a_choice_between_halves_keeps_every_bit():
    bits = np.arange(2**16, dtype=np.uint16).reshape(2, -1)
    builder = declared("cpu", lambda x: [np.where(x[0] > 0, x[0], x[1])], bits.shape, "float16")
    halves = bits.view(np.float16)
    expected = np.where(halves[0] > 0, *bits)
    np.testing.assert_array_equal(builder.build()(halves).view(np.uint16), expected)


@pytest.mark.parametrize("dtype", ["int8", "uint8", "int16", "uint64"])
def test_scalar_extremes_hold_at_the_ends_of_the_range(dtype):
    limits = np.iinfo(dtype)
    x = np.array(np.meshgrid(*[np.array([limits.min, 0, 1, limits.max], dtype)] * 2)).reshape(2, -1)

    def network(x):
        places = np.arange(16)
        return [dml.scatter_elements(x[0], places, x[1], 0, how) for how in ("max", "min")]

    results = declared("cpu", network, x.shape, dtype).build()(x)
    np.testing.assert_array_equal(results, [x.max(0), x.min(0)])


@pytest.mark.slow
@pytest.mark.parametrize("name", ["sse2", "avx2", "avx512", "neon"])
@pytest.mark.parametrize(("dtype", "shape"), [("uint8", ["N", "M"]), ("float16", [67, 533])])
def test_other_processors_compile_them_without_a_call(name, dtype, shape):
    machine = MACHINES[name]
    builder = declared("reference", lambda x: moves(x) + totals(x), shape, dtype)
    for kernel in planned_kernels(builder, CpuTarget(machine)):
        assembly = assembly_of(generate(kernel, machine).write(), machine)
        assert "\tcall" not in assembly
        assert "\tbl\t" not in assembly


@pytest.mark.parametrize("length", [100, "M"])
def test_a_tiling_loops_over_its_copies_and_divides_nothing(length):
    builder = declared("reference", lambda x: [np.tile(x, 3)], [length], "float32")
    (kernel,) = planned_kernels(builder, TARGETS["cpu"])
    assert [str(x) for x in extents(kernel.axes)] == ["3", str(length)]


def test_a_vector_times_a_matrix_that_is_an_input_packs_nothing(compiling_device):
    builder, x = (
        declared(compiling_device, lambda x: [x[0] @ x[1:]], [201, 200], "float32"),
        noise(201, 200),
    )
    model = builder.build()
    assert len(model.kernels) == 1
    assert_close(model(x), x[0].astype(float) @ x[1:])
