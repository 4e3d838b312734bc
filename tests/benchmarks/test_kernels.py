"""The counting of the instructions that a warp executes."""

import pytest

import graphdsl as dml
from benchmarks.kernels import command, fusion
from benchmarks.kernels.audit import plan_of
from benchmarks.kernels.instructions import walk_kernels
from benchmarks.kernels.machine_code import inspect
from benchmarks.kernels.walk import ARCHITECTURE, walk
from benchmarks.networks import SEEDED
from tests.nvrtc import require_disassembler
from tests.support import noise

LOOP = """extern "C" __global__ void planted(volatile float* x, long long size) {{
  const int n = size, thread = threadIdx.x, block = blockIdx.x;
#pragma unroll 1
  for (int i = {start}; i < {end}; i += {step}) x[i] = x[i] / x[i + 1];
}}"""


def stores(start, end, step):
    require_disassembler()
    code = inspect(LOOP.format(start=start, end=end, step=step), ARCHITECTURE).instructions
    times = walk(code, 64, 5, [2**40, 100])
    assert not any(n for x, n in zip(code, times, strict=True) if x.name == "CALL")
    return sum(n for x, n in zip(code, times, strict=True) if x.name == "STG")


def test_a_warp_stays_in_a_loop_until_its_last_thread_leaves():
    # Up to 100 / 7 + 60 = 74 by 64s, the first warp goes round twice and the second once.
    assert stores("thread", "n / 7 + 12 * block", 64) == 1.5


@pytest.mark.parametrize(
    ("end", "expected"),
    [
        ("n / block + n % (block + 2)", 22),
        ("(1000 - n * n) / -(block + 4) % 37", 1),
        ("((size << 33) - 8 * block * size * size >> 31) - 390", 9),
    ],
)
def test_integers_are_computed_as_on_a_card(end, expected):
    assert stores(0, end, 1) == expected


def test_a_loop_whose_length_is_data_is_refused():
    with pytest.raises(dml.DeviceError, match="Cannot tell where the branch"):
        stores(0, "int(x[0])", 1)


def test_a_convolution_executes_one_hmma_for_each_2048_products():
    require_disassembler()
    builder = dml.GraphBuilder("reference")
    x = builder.input("x", [1, 66, 66, 128], "float16").transpose(0, 3, 1, 2)
    builder.output("y", dml.convolution(x, noise(64, 128, 3, 3).astype("float16")))
    (one,) = walk_kernels(plan_of(builder, "float16"))
    products = 64 * 64 * 64 * 128 * 9
    assert one.executed.count("multiply", "HMMA") * one.executed.warps == products / 2048
    assert one.executed.count("fetch", "LDGSTS") == one.executed.count(name="LDGSTS") > 0
    assert one.executed.count("epilogue", "ST") == one.executed.count(name="ST") > 0


@pytest.mark.slow
def test_the_command_prints_each_table(capsys):
    require_disassembler()
    assert command.main(["--networks", "super_resolution", "--precisions", "float16"]) == 0
    rows = [x for x in capsys.readouterr().out.split("\n") if x.startswith("| Super-resolution")]
    assert len(rows) == 3
    assert rows[0].endswith(("| met |", "| missed |"))


def test_a_tiled_7x7_window_loads_each_input_about_twice():
    require_disassembler()
    # As a reduction, each of 49 taps loads a half and a float.
    assert fusion.loaded_bytes(plan_of(fusion.depthwise_layer(96, 56), "float16")) < 3 * 2


def test_the_samples_launches_meet_their_targets():
    builder = SEEDED["mobilenet"].builder("reference")
    assert len(plan_of(builder, "float16").kernels) <= 37 + 2  # With the classifier and softmax.
    assert len(plan_of(SEEDED["squeezenet"].builder("reference"), "float16").kernels) <= 23
