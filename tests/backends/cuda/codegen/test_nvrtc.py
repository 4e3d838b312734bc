"""The samples' kernels compile for real GPUs, which needs no GPU."""

import functools
import itertools
import re

import pytest

import graphdsl as dml
from benchmarks.kernels.audit import ARCHITECTURES, LEAST_USE, audit, plan_of, share_used
from benchmarks.kernels.command import PRECISIONS
from benchmarks.kernels.machine_code import inspect
from benchmarks.networks import SEEDED
from graphdsl.backends.cuda.codegen.tiling import CudaTarget
from graphdsl.backends.cuda.executable import generate
from graphdsl.backends.cuda.runtime.driver import Card
from graphdsl.backends.cuda.simulator import SIMULATED_CARD
from graphdsl.backends.cuda.simulator.counting import total
from graphdsl.compiler.pipeline import compile_graph
from graphdsl.graph.schedule import Stage, each_action, schedule_of
from tests.nvrtc import compile_cubin, require_disassembler
from tests.random_graphs import declare_random_network
from tests.support import deferred, in_turn, network_of

CARDS = {
    75: Card("T4", 75, 40, 64 * 1024),
    80: Card("A100", 80, 108, 163 * 1024),
    90: SIMULATED_CARD,
    120: Card("RTX 5090", 120, 170, 99 * 1024),
}

compile_once = functools.cache(compile_cubin)


def kernels_of(builder, precision, card=SIMULATED_CARD):
    """Each kernel, those for binding included, with its text."""
    schedule = schedule_of(network_of(builder))
    for stage in (
        x for x in (*each_action(schedule.prelude), schedule.last) if isinstance(x, Stage)
    ):
        compiled = compile_graph(stage.graph, CudaTarget(card, precision))
        for plan in (compiled.binding, compiled.running):
            for kernel in plan.kernels:
                yield kernel, generate(kernel, {*plan.inputs, *plan.outputs}, card).text


@pytest.mark.slow
@pytest.mark.parametrize(
    ("network", "precision"),
    deferred(
        pytest.mark.exhaustive,
        list(itertools.product(SEEDED, PRECISIONS)),
        keep=[
            *itertools.product(["mnist", "super_resolution"], PRECISIONS),
            ("style", "float16"),
            ("squeezenet", "tf32"),
        ],
    ),
)
def test_the_samples_neither_spill_nor_conflict_nor_waste_fetches(network, precision):
    require_disassembler()
    # The architectures take turns, to halve the time. `python -m benchmarks.kernels` tries both.
    turn = list(SEEDED).index(network) + PRECISIONS.index(precision)
    architecture = ARCHITECTURES[turn % len(ARCHITECTURES)]
    audits = audit(plan_of(SEEDED[network].builder("reference"), precision), 2, [architecture])
    for one in audits:
        misses = f"kernel {one.number}: {list(one.misses())}"
        assert one.machine_codes[architecture].spilled_bytes == 0, misses
        assert total(one.shared_sites(main_loop=True)).conflicts == 0, misses
        assert not one.divisions(main_loop=True), misses
        if one.is_contraction:
            assert total(one.shared_sites(main_loop=True)).requests > 0
            assert one.has("HMMA") == one.has("LDSM") == (precision != "float32")
            assert one.has("LDGSTS")
    assert share_used(audits, "load", "copy_async") >= LEAST_USE


@pytest.mark.slow
@pytest.mark.parametrize(
    ("architecture", "precision"),
    [*itertools.product(CARDS, ["float16", "float32"]), (120, "tf32")],
)
@pytest.mark.parametrize("network", ["mnist", "squeezenet", "style"])
def test_kernels_fit_each_generation_of_card(network, architecture, precision):
    card = CARDS[architecture]
    for kernel, text in kernels_of(SEEDED[network].builder("reference"), precision, card):
        _, log = compile_once(text.source, card.architecture)
        assert text.shared_bytes <= card.shared_bytes
        assert re.findall(r"(\d+) bytes spill", log) == ["0", "0"], f"{kernel.operators}: {log}"


PLANTED = """\
__device__ __forceinline__ {type} share({type} a, {type} b) {{ return {expression}; }}
extern "C" __global__ void planted({type}* x) {{
  x[0] = share(x[1], x[2]);
}}"""


@pytest.mark.parametrize(
    ("architecture", "type", "expression", "expected"),
    in_turn(
        pytest.mark.slow,
        ARCHITECTURES,
        [
            ("int", "a / b", {(1, 3)}),
            ("unsigned", "a % b", {(1, 3)}),
            ("long long", "a / b", {(3,), (4,)}),  # A quick path in place, and a subroutine.
            ("int", "a / 7 + b % 3", set()),
            ("float", "a / b", set()),
        ],
    ),
)
def test_a_division_by_a_run_time_integer_is_traced_to_its_lines(
    type, expression, expected, architecture
):
    require_disassembler()
    code = inspect(PLANTED.format(type=type, expression=expression), architecture)
    assert {x.lines for x in code.instructions if x.divides} == expected


@pytest.mark.slow
def test_a_card_without_asynchronous_copies_stages_16_bytes_at_once():
    require_disassembler()
    kernels = kernels_of(SEEDED["mnist"].builder("reference"), "float16", CARDS[75])
    sources = [text.source for _, text in kernels if text.entry == "contract"]
    opcodes = {x.opcode for source in sources for x in inspect(source, 75).instructions}
    assert "STS.128" in opcodes
    assert not [opcode for opcode in opcodes if re.match(r"(LDG|STS)\S*\.U8", opcode)]


def test_spills_are_reported():
    require_disassembler()
    source = """extern "C" __global__ void __launch_bounds__(1024, 2) planted(volatile float* x) {
      float held[64];
      for (int i = 0; i < 64; ++i) held[i] = x[i];
      for (int i = 0; i < 64; ++i) x[i] = held[63 - i];
    }"""
    code = inspect(source, 80)
    assert code.registers == 32
    assert code.spilled_bytes > 0


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(12))
def test_kernels_of_random_graphs_compile(seed):
    builder = dml.GraphBuilder("reference")
    declare_random_network(builder, seed, symbolic=seed % 3 == 0)
    for _, text in kernels_of(builder, ["float32", "float16"][seed % 2]):
        assert compile_once(text.source, 80)[0]


@pytest.mark.parametrize(
    "dtype",
    deferred(
        pytest.mark.slow,
        [x.value for x in dml.TensorDataType if x is not dml.UNKNOWN],
        keep=["float16", "int8", "uint64"],
    ),
)
def test_scalar_functions_compile_for_every_type(dtype):
    builder = dml.GraphBuilder("reference")
    x, y = builder.input("x", [2, 8], dtype), builder.input("y", [2, 8], dtype)
    results = [x + y, dml.divide(x, y), x % y, x**y, abs(-x), x < y, dml.where(x == y, x, y)]
    results += [
        dml.activation_softplus(x).astype(dtype),
        dml.activation_elu(dml.activation_tanh(x)),
    ]
    results += [
        dml.reinterpret(x, dml.UINT8, [2, 8]),
        dml.max_pooling(x, [8], output_indices=True).indices,
    ]
    for number, result in enumerate(results):
        builder.output(f"y{number}", result)
    for _, text in kernels_of(builder, "float32"):
        assert compile_once(text.source, 90)[0]
