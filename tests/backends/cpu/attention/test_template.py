"""The attention template on each shape of vector. tests/compiler/attention has its results."""

import dataclasses
import re

import numpy as np
import pytest

import graphdsl as dml
from graphdsl.backends.cpu import backend
from graphdsl.backends.cpu.codegen.machine import host
from graphdsl.backends.cpu.contraction.ranking import CpuTarget
from graphdsl.backends.cpu.executable import generate
from tests.backends.cpu.contraction.test_contraction import WIDTHS
from tests.backends.cpu.runtime.test_machines import MACHINES, assembly_of
from tests.support import assert_close, build, deferred, noise, planned_kernels


def windowed(q, k, v):
    behind = np.arange(k.shape[-2] - q.shape[-2], k.shape[-2], like=q)[:, None]
    behind = behind - np.arange(k.shape[-2], like=q)
    return dml.attention(q, k, v, (behind >= 0) & (behind < 290))


@pytest.mark.parametrize("vectors", deferred(pytest.mark.slow, WIDTHS, keep=["avx512"]))
def test_any_vector_width_is_right(monkeypatch, vectors):
    lanes, registers = WIDTHS[vectors]
    machine = dataclasses.replace(host(), lanes=lanes, registers=registers)
    monkeypatch.setattr(backend, "host", lambda: machine)
    shapes = [2, "L", 37], [1, "S", 37], [1, "S", 70]
    model, oracle = (build(x, windowed, *shapes) for x in (dml.Device("cpu"), "reference"))
    for length, keys in [(1, 600), (4, 5), (5, 33), (203, 601)]:
        arrays = noise(2, length, 37), noise(1, keys, 37), noise(1, keys, 70)
        assert_close(model(*arrays), oracle(*arrays))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "multiply", "count"),
    [("avx2", "vfmadd", 48), ("avx512", "vfmadd", 96), ("neon", "fmla", 96)],
)
def test_both_products_keep_their_sums_in_registers(name, multiply, count):
    builder = dml.GraphBuilder("reference")
    builder.output("y", dml.attention(*(builder.input(x, [12, 256, 64]) for x in "qkv")))
    (kernel,) = planned_kernels(builder, CpuTarget(MACHINES[name]))
    assembly = assembly_of(generate(kernel, MACHINES[name]).write(), MACHINES[name])
    loops = [
        x
        for x in re.split(r"\n\s+(?:j\w+|b\.\w+)\s.*|\n\.LBB.*", assembly)
        if x.count(multiply) == count
    ]
    assert len(loops) == 2
    assert not any(re.search(r"%rsp|\[sp", loop) for loop in loops)
