"""Code for processors other than this one."""

import dataclasses
import re
import subprocess
import sys

import pytest

import graphdsl as dml
from graphdsl.backends.cpu import backend
from graphdsl.backends.cpu.codegen.machine import Machine, host
from graphdsl.backends.cpu.contraction.ranking import CpuTarget
from graphdsl.backends.cpu.executable import generate
from graphdsl.backends.cpu.runtime.compilation import Compilation
from tests.backends.cpu.contraction.test_contraction import WIDTHS
from tests.compiler.test_random_graphs import compare_with_reference
from tests.models.networks import declare
from tests.support import in_turn, noise, planned_kernels

MACHINES = {
    "sse2": Machine.of("x86_64-unknown-linux-gnu", "x86-64", "+sse2"),
    "avx2": Machine.of("x86_64-unknown-linux-gnu", "haswell", "+avx,+avx2,+fma"),
    "avx2 on windows": Machine.of("x86_64-pc-windows-msvc", "haswell", "+avx,+avx2,+fma"),
    "avx512": Machine.of("x86_64-unknown-linux-gnu", "skylake-avx512", "+avx,+avx512f"),
    "neon": Machine.of("aarch64-unknown-linux-gnu", "generic", "+neon"),
    "apple": Machine.of("arm64-apple-darwin23.0.0", "apple-m1", ""),
}


def assembly_of(source, machine):
    return Compilation(source, machine, assembly=True).result().decode()


@pytest.mark.parametrize(("vectors", "seed"), in_turn(pytest.mark.slow, WIDTHS, range(8)))
def test_tiles_for_any_vector_width_are_right(monkeypatch, vectors, seed):
    """LLVM splits or pads the vectors to fit this processor, so any shape of tile can run."""
    lanes, registers = WIDTHS[vectors]
    machine = dataclasses.replace(host(), lanes=lanes, registers=registers)
    monkeypatch.setattr(backend, "host", lambda: machine)
    compare_with_reference(dml.Device("cpu"), 100 + seed, symbolic=seed % 3 == 0)


@pytest.mark.parametrize(
    ("name", "instruction"),
    [("sse2", "mulps"), ("avx2 on windows", "vfmadd"), ("avx512", "%zmm"), ("neon", "fmla")],
)
def test_kernels_cross_compile_to_vector_code(name, instruction):
    machine = MACHINES[name]
    kernels = planned_kernels(declare("mnist", "reference"), CpuTarget(machine))
    sources = [generate(kernel, machine).write() for kernel in kernels]
    assert instruction in "".join(assembly_of(x, machine) for x in sources)


@pytest.mark.parametrize(
    ("machine", "instruction"),
    [
        (Machine.of("x86_64-unknown-linux-gnu", "haswell", "+avx,+avx2,+f16c"), "vcvtph2ps"),
        (Machine.of("x86_64-unknown-linux-gnu", "skylake-avx512", "+avx512f,+f16c"), "vcvtph2ps"),
        (MACHINES["neon"], "fcvtl"),
        (MACHINES["sse2"], "pslld"),
    ],
    ids=["avx2", "avx512", "neon", "sse2"],
)
def test_a_float16_filter_is_widened_in_vectors_and_without_a_call(machine, instruction):
    builder = dml.GraphBuilder("reference")
    w = builder.weight("w", shape=[256, 128], dtype="float16")
    builder.output("y", builder.input("x", [1, 256]) @ w)
    (kernel,) = planned_kernels(builder, CpuTarget(machine))
    assembly = assembly_of(generate(kernel, machine).write(), machine)
    assert instruction in assembly
    assert "extendhf" not in assembly


def compile_narrowing_to_bytes(name):
    for dtype, length in [("int64", 3), ("uint64", 7), ("float64", 3), ("int32", 3)]:
        builder = dml.GraphBuilder("reference")
        builder.output("y", builder.input("x", [length], dtype).astype("uint8"))
        (kernel,) = planned_kernels(builder, CpuTarget(MACHINES[name]))
        assembly_of(generate(kernel, MACHINES[name]).write(), MACHINES[name])


def test_three_lanes_narrow_to_bytes_on_arm():
    """LLVM would end the process, so this is in one of its own."""
    script = "from tests.backends.cpu.runtime.test_machines import *\n"
    script += "compile_narrowing_to_bytes('neon'); compile_narrowing_to_bytes('apple')"
    subprocess.run([sys.executable, "-c", script], check=True, timeout=120)


@pytest.mark.parametrize("name", ["neon", "apple"])
def test_arm_code_reaches_its_constants_at_any_distance(name):
    """The linker maps each section on its own, and `adrp` spans only 4 GB. The GOT is in reach."""
    builder = dml.GraphBuilder("reference")
    builder.output(
        "y", dml.padding(dml.atan(builder.input("x", [61])), dml.PaddingMode.CONSTANT, 0, [3], [0])
    )
    (kernel,) = planned_kernels(builder, CpuTarget(MACHINES[name]))
    assembly = assembly_of(generate(kernel, MACHINES[name]).write(), MACHINES[name])
    assert "CPI0_0" in assembly
    assert all(x.endswith("@GOTPAGE") for x in re.findall(r"adrp.*", assembly))


@pytest.mark.parametrize(
    ("name", "channels", "depth", "window", "stride", "rectified"),
    in_turn(
        pytest.mark.slow,
        ["avx2", "avx512", "neon"],
        [
            (96, 64, 1, 1, False),
            (64, 64, 3, 1, False),
            (32, 16, 3, 2, False),
            (16, 3, 9, 1, False),
            (3, 16, 9, 1, False),
            (64, 3, 7, 2, False),
            (96, 200, 1, 1, True),
            (40, 64, 3, 1, True),
        ],
    ),
)
def test_no_multiplying_loop_spills_a_vector(name, channels, depth, window, stride, rectified):
    machine = MACHINES[name]
    builder = dml.GraphBuilder("reference")
    x, filter = builder.input("x", [1, 96, 96, depth]), noise(channels, depth, window, window)
    x = dml.activation_relu(x) if rectified else x
    y = dml.convolution(x.transpose(0, 3, 1, 2), filter, strides=[stride] * 2)
    builder.output("y", y.transpose(0, 2, 3, 1))
    (kernel,) = planned_kernels(builder, CpuTarget(machine))
    assert kernel.tile.skips_zeros == rectified
    assembly = assembly_of(generate(kernel, machine).write(), machine)
    # Such a loop is a block that branches to itself, and has multiply-adds but no transform's adds.
    blocks = re.findall(r"^(\.LBB\w+):((?:\n(?!\.LBB).*)*)", assembly, re.MULTILINE)
    bodies = (re.match(rf"(?s).*{label}\b", body) for label, body in blocks)
    loops = [
        body[0]
        for body in bodies
        if body and re.search("fmadd|fmla", body[0]) and not re.search("vaddps|fadd", body[0])
    ]
    assert loops
    assert not re.findall(r".*(?:%[xyz]mm.*%rsp|%rsp.*%[xyz]mm|\bq\d+, .*\[sp).*", "".join(loops))
