import pytest

import graphdsl as dml
from graphdsl.backends.cpu.codegen.machine import Machine
from graphdsl.backends.cpu.contraction.ranking import CpuTarget
from graphdsl.backends.cpu.contraction.tiling import Problem
from tests.support import noise, planned_kernels

MACHINES = {
    "avx2": Machine.of("x86_64-unknown-linux-gnu", "znver3", "+avx,+avx2,+fma,+sse4a"),
    "avx512": Machine.of("x86_64-unknown-linux-gnu", "skylake-avx512", "+avx,+avx512f"),
    "neon": Machine.of("aarch64-unknown-linux-gnu", "generic", "+neon"),
}


@pytest.mark.parametrize("machine", MACHINES.values(), ids=MACHINES)
@pytest.mark.parametrize(
    ("side", "depth", "channels", "window"), [(13, 512, 64, 1), (13, 256, 48, 1), (15, 48, 64, 3)]
)
def test_a_small_layer_has_work_for_several_threads(machine, side, depth, channels, window):
    builder = dml.GraphBuilder("reference")
    x = builder.input("x", [1, side, side, depth]).transpose(0, 3, 1, 2)
    y = dml.convolution(x, noise(channels, depth, window, window))
    builder.output("y", y.transpose(0, 2, 3, 1))
    (kernel,) = planned_kernels(builder, CpuTarget(machine))
    assert Problem(kernel.contract.form).items(kernel.tile) >= 2
