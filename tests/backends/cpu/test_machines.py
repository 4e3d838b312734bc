"""Code for processors other than this one."""

import dataclasses

import pytest

import graphdsl as dml
from graphdsl.backends.cpu import backend
from graphdsl.backends.cpu.executable import generate
from graphdsl.backends.cpu.machine import Machine, compile_object, host
from graphdsl.backends.cpu.tiling import CpuTarget
from graphdsl.compiler.pipeline import compile_graph
from tests.compiler.test_random_graphs import compare_with_reference
from tests.models.networks import declare
from tests.support import graph_of


@pytest.mark.parametrize("seed", range(8))
@pytest.mark.parametrize(("lanes", "registers"), [(4, 16), (4, 32), (8, 16), (16, 32)])
def test_tiles_for_any_vector_width_are_right(monkeypatch, lanes, registers, seed):
    """LLVM splits or pads the vectors to fit this processor, so any shape of tile can run."""
    machine = dataclasses.replace(host(), lanes=lanes, registers=registers)
    monkeypatch.setattr(backend, "host", lambda: machine)
    compare_with_reference(dml.Device("cpu"), 100 + seed, symbolic=seed % 3 == 0)


@pytest.mark.parametrize(
    ("machine", "instruction"),
    [
        (Machine.of("x86_64-unknown-linux-gnu", "x86-64", "+sse2"), "mulps"),
        (Machine.of("x86_64-pc-windows-msvc", "haswell", "+avx,+avx2,+fma"), "vfmadd"),
        (Machine.of("x86_64-unknown-linux-gnu", "skylake-avx512", "+avx,+avx512f"), "%zmm"),
        (Machine.of("aarch64-unknown-linux-gnu", "generic", "+neon"), "fmla"),
    ],
    ids=["sse2", "avx2 on windows", "avx512", "neon"],
)
def test_kernels_cross_compile_to_vector_code(machine, instruction):
    plan = compile_graph(graph_of(declare("mnist", "reference")), CpuTarget(machine)).running
    sources = [generate(kernel, machine).write() for kernel in plan.kernels]
    assert instruction in "".join(compile_object(x, machine, assembly=True) for x in sources)
