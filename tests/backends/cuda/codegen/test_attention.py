"""Fused attention on CUDA, in each precision and each way of dividing its work."""

import functools
import itertools
from dataclasses import replace

import numpy as np
import pytest

import graphdsl as dml
from benchmarks.kernels.audit import audit, plan_of
from benchmarks.kernels.instructions import walk_kernels
from benchmarks.kernels.machine_code import inspect
from graphdsl.backends.cuda.codegen import attention_tiling, tiling
from graphdsl.backends.cuda.codegen.attention_tiling import Blocking
from graphdsl.backends.cuda.codegen.tiling import CudaTarget
from graphdsl.backends.cuda.executable import generate
from graphdsl.backends.cuda.simulator import SIMULATED_CARD
from graphdsl.backends.cuda.simulator.counting import total
from graphdsl.compiler.passes.arena import place_buffers
from graphdsl.compiler.pipeline import compile_graph
from graphdsl.ir.evaluation import evaluate
from tests.backends.cuda.codegen.test_nvrtc import CARDS
from tests.nvrtc import require_disassembler
from tests.support import assert_close, build, deferred, graph_of, in_turn, noise

PRECISIONS = {"float16": 2e-3, "tf32": 2e-3, "float32": 1e-5}
LOWEST = np.finfo(np.float32).min


def tile_for(monkeypatch, card):
    """Choose tiles as if for `card`. Even a small problem fills one with few multiprocessors."""
    choose = attention_tiling.choose_tile
    monkeypatch.setattr(tiling, "choose_tile", lambda x, _, operands: choose(x, card, operands))


def compare(device, network, shapes, precision, *runs):
    """Check each run's arrays against the unfused graph, and return the model."""
    model = build(device, network, *shapes, precision=precision)
    oracle = build("reference", network, *shapes)
    assert any(x.name.startswith("attention") for x in model.kernels)
    for arrays in runs:
        result, expected = model(*arrays), oracle(*arrays)
        finite = np.isfinite(expected)
        np.testing.assert_array_equal(np.where(finite, 0, result), np.where(finite, 0, expected))
        assert_close(result[finite], expected[finite], PRECISIONS[precision])
    return model


def declare(batch, heads, rows, keys, width, *, group=1, dtype="float16", mask=None, **options):
    builder = dml.GraphBuilder("reference")
    query = builder.input("query", [batch, heads * group, rows, width], dtype)
    key, value = (builder.input(x, [batch, heads, keys, width], dtype) for x in ("key", "value"))
    mask = mask and builder.input("mask", [batch, 1, rows, keys], mask)
    builder.output("output", dml.attention(query, key, value, mask, **options))
    return builder


def planned(builder, precision="float16", card=SIMULATED_CARD):
    return compile_graph(graph_of(builder), CudaTarget(card, precision)).running


@pytest.mark.parametrize("precision", deferred(pytest.mark.slow, [*PRECISIONS], keep=["float16"]))
def test_one_model_takes_prompts_tokens_and_empty_axes(cuda_device, monkeypatch, precision):
    def network(q, k, v, mask):
        return dml.attention(q, k, v, mask > 0, causal=True)

    def arrays(seed, n, rows, keys):
        mask = noise(n, 1, rows, keys, seed=seed) + noise(n, 1, rows, 1, seed=seed)
        mask[:, :, 1::5] = -1
        return noise(n, 6, rows, 24), noise(n, 2, keys, 24), noise(n, 2, keys, 16), mask

    tile_for(monkeypatch, replace(SIMULATED_CARD, multiprocessors=6))
    shapes = ["N", 6, "L", 24], ["N", 2, "S", 24], ["N", 2, "S", 16], ["N", 1, "L", "S"]
    sizes = [(1, 90, 90), (1, 1, 801), (2, 5, 131), (1, 6, 530), (1, 50, 7), (1, 1, 1)]
    sizes += [(0, 3, 5), (1, 0, 5), (1, 3, 0)]
    runs = [arrays(seed, *x) for seed, x in enumerate(sizes)]
    model = compare(cuda_device, network, shapes, precision, *runs)
    np.testing.assert_array_equal(model(*runs[1]), model(*runs[1]))


def test_a_cache_that_is_state_grows_into_being_cut(cuda_device):
    builder = dml.GraphBuilder(cuda_device)
    query, new = builder.input("query", [2, "L", 16]), builder.input("new", [1, "L", 16], "float16")
    cache = dml.join([builder.state("cache", [1, "P", 16], "float16"), new], 1)
    builder.update("cache", cache)
    builder.output("y", dml.attention(query, cache, cache, causal=True))
    context = builder.build(precision="float16").create_context()
    queries, keys = noise(2, 771, 16), noise(1, 771, 16, dtype=np.float16)
    oracle = build("reference", functools.partial(dml.attention, causal=True), queries, keys, keys)
    expected = oracle(queries, keys, keys)
    for begin, end in itertools.pairwise([0, 509, 510, 511, 512, 513, 766, 767, 768, 771]):
        result = context.run({"query": queries[:, begin:end], "new": keys[:, begin:end]})["y"]
        assert_close(result, expected[:, begin:end], PRECISIONS["float16"])


BLOCKINGS = [
    Blocking(2, 32, 4, 1),
    Blocking(1, 64, 4, 1),
    Blocking(1, 16, 2, 2),
    Blocking(1, 32, 1, 4),
    Blocking(1, 16, 1, 2),
    Blocking(1, 16, 1, 1),
]


@pytest.mark.parametrize(
    ("precision", "blocking"), in_turn(pytest.mark.slow, [*PRECISIONS], BLOCKINGS), ids=str
)
def test_each_blocking_follows_a_sliding_window(cuda_device, monkeypatch, precision, blocking):
    """The window starts at odd keys, and the operands are copied as they lie."""

    def choose(*given):
        tile = attention_tiling.choose_tile(*given)
        rows, keys = blocking.block_rows, blocking.block_keys
        return replace(tile, rows=rows, keys=keys, many_rows=blocking, few_rows=blocking)

    def network(q, k, v, bias):
        ahead = np.arange(230, like=q) - np.arange(150, like=q)[:, None]
        scores = np.where((ahead > -98) & (ahead <= 80), q @ k.T / 5 + bias, -np.inf)
        return (dml.activation_soft_max(scores) @ v).astype("float32")

    monkeypatch.setattr(tiling, "choose_tile", choose)
    dtype = np.float16 if precision == "float16" else np.float32
    arrays = [noise(*x, dtype=dtype) for x in ((150, 24), (230, 24), (230, 40))]
    arrays.append(noise(150, 230))
    compare(cuda_device, network, arrays, precision, arrays)


@pytest.mark.slow
@pytest.mark.parametrize(
    ("precision", "depth", "width", "architecture"),
    in_turn(
        pytest.mark.exhaustive,
        [*PRECISIONS],
        [(1, 1, 90), (13, 7, 90), (80, 72, 80), (8, 300, 90), (256, 256, 75), (512, 512, 120)],
    ),
)
def test_heads_of_any_size(cuda_device, monkeypatch, precision, depth, width, architecture):
    tile_for(monkeypatch, CARDS[architecture])
    arrays = noise(2, 35, depth), noise(2, 70, depth), noise(2, 70, width)
    compare(cuda_device, dml.attention, arrays, precision, arrays)


def test_heads_that_no_tile_holds_stay_unfused():
    plan = planned(declare(1, 1, 64, 64, 4096))
    assert "attention" not in [x.kind for x in plan.kernels]
    assert "heads of 4096 are too large" in plan.missed_fusions[0]


@pytest.mark.slow
@pytest.mark.parametrize("precision", PRECISIONS)
def test_operands_with_prologues_and_in_other_layouts(cuda_device, precision):
    def network(q, k, v, angle):
        q = q * np.cos(angle) + np.roll(q, 8, axis=-1) * np.sin(angle)
        # The padding of the values must stay zero, though their prologue makes infinity of it.
        return dml.attention(q, k.swapaxes(-1, -2), 1 / v).swapaxes(-1, -2)

    dtype = np.float16 if precision == "float16" else np.float32
    arrays = (
        noise(3, 40, 16),
        noise(3, 16, 50),
        abs(noise(3, 50, 8, dtype=dtype)) + 1,
        noise(40, 16),
    )
    compare(cuda_device, network, arrays, precision, arrays)


@pytest.mark.parametrize("precision", deferred(pytest.mark.slow, [*PRECISIONS], keep=["tf32"]))
def test_extreme_scores_give_what_the_formula_gives(cuda_device, precision):
    """The operands are whole numbers, so scores of ten thousand are exact in every precision."""

    def network(q, k, v, added):
        return dml.activation_soft_max(q @ k.T + added) @ v

    q, k, added = np.rint(noise(20, 8)), np.rint(noise(600, 8)), np.zeros((20, 600), np.float32)
    q[8:, 0], k[:, 0] = np.where(q[8:, 0] < 0, -100, 100), 100
    added[0], added[1], added[2, :-1], added[3, 1:] = -np.inf, LOWEST, -np.inf, -np.inf
    added[4, 290], added[5, 3], added[6, :400], added[7, 100:] = np.nan, np.inf, LOWEST, LOWEST
    arrays = q, k, noise(600, 5), added
    compare(cuda_device, network, arrays, precision, arrays)


@pytest.mark.parametrize("precision", deferred(pytest.mark.slow, [*PRECISIONS], keep=["float32"]))
def test_the_largest_score_weighs_exactly_one(cuda_device, precision):
    """A scale that is no power of two would leave a rounding error in a fused `x * s - largest`."""
    q, k = np.full((3, 1), 30000, np.float32), np.arange(40, dtype=np.float32)[:, None] * 100
    v = np.rint(noise(40, 4) * 100)
    model = build(
        cuda_device, functools.partial(dml.attention, scale=0.37), q, k, v, precision=precision
    )
    np.testing.assert_array_equal(model(q, k, v), np.tile(v[-1], (3, 1)))


@pytest.mark.slow
@pytest.mark.parametrize("rise", [0, 1, 40])
def test_a_long_sum_in_one_block_keeps_its_accuracy(monkeypatch, rise):
    """Scores that rise a little at every step rescale the sums at every step."""
    tile_for(monkeypatch, replace(SIMULATED_CARD, multiprocessors=0))
    ramp = np.linspace(0, 1, 200_000, dtype=np.float32)[:, None]
    arrays = np.full((1, 1), rise, np.float32), ramp, np.hstack([0 * ramp + 0.1, ramp - 0.4])
    model = compare("cuda-sim", dml.attention, arrays, "float32", arrays)
    assert len(model.kernels) == 1


def test_keys_are_cut_only_until_the_card_is_full():
    plan = planned(declare("N", 3, "L", "S", 64, group=3, causal=True))
    symbols = {x.name: x for x in plan.kernels[0].symbols}

    def parts_and_bytes(**named):
        sizes = {symbols[name]: size for name, size in named.items()}
        parts = evaluate(plan.kernels[0].attention.tile.parts, sizes)
        return parts, place_buffers(plan, sizes).size

    assert parts_and_bytes(N=1, L=1, S=100) == parts_and_bytes(N=1, L=16384, S=16384) == (1, 0)
    assert parts_and_bytes(N=100, L=1, S=16384) == (1, 0)
    assert parts_and_bytes(N=1, L=1, S=16384)[0] == 64
    assert max(parts_and_bytes(N=1, L=2**x, S=10**6)[1] for x in range(14)) < 16e6
    assert [x.kind for x in planned(declare("N", 3, "L", "L", 64)).kernels] == ["attention"]


def test_projections_are_stored_as_half_and_a_mask_is_not():
    builder = dml.GraphBuilder("reference")
    x = builder.input("x", [4, 96, 32])
    q, k, v, bias = (x @ builder.weight(f"w{n}", noise(32, n)) for n in (32, 32 * 2, 48, 96))
    mixed = dml.attention(q, k[..., :32], v, bias * 1e5)
    builder.output("y", mixed @ builder.weight("mix", noise(48, 8)))
    (kernel,) = (x for x in planned(builder).kernels if x.kind == "attention")
    dtypes = [x.dtype.name for x in (*kernel.reads, *kernel.writes)]
    assert dtypes == ["float16", "float16", "float32", "float16", "float16"]


PROBLEMS = {
    "encoder": functools.partial(declare, 32, 12, 512, 512, 64, mask="float32"),
    "causal": functools.partial(declare, 8, 12, 20000, 20000, 128, causal=True),
    "decoder": functools.partial(declare, "N", 3, "L", "S", 64, group=3, mask="bool", causal=True),
    "wide decoder": functools.partial(declare, "N", 8, "L", "S", 128, group=4, mask="float32"),
    "wide": functools.partial(declare, 4, 8, 1000, 1000, 256),
}


@pytest.mark.slow
@pytest.mark.parametrize(
    ("architecture", "precision", "problem"),
    in_turn(pytest.mark.exhaustive, [*CARDS], [*itertools.product(PRECISIONS, PROBLEMS)]),
)
def test_kernels_use_tensor_cores_and_do_not_spill(architecture, precision, problem):
    require_disassembler()
    card, dtype = CARDS[architecture], "float16" if precision == "float16" else "float32"
    plan = planned(PROBLEMS[problem](dtype=dtype), precision, card)
    text = generate(plan.kernels[0], {*plan.inputs, *plan.outputs}, card).text
    code = inspect(text.source, architecture)
    names = {x.name for x in code.instructions}
    assert (text.entry, code.spilled_bytes) == ("attention", 0)
    assert text.shared_bytes <= card.shared_bytes
    assert ("HMMA" in names) == (
        precision == "float16" or (precision == "tf32" and architecture > 75)
    )
    assert ("LDGSTS" in names) == (architecture > 75)


@pytest.mark.slow
@pytest.mark.parametrize("precision", PRECISIONS)
def test_the_main_loop_has_no_bank_conflicts(precision):
    dtype = "float16" if precision == "float16" else "float32"
    (one,) = audit(plan_of(declare(16, 12, 128, 128, 64, dtype=dtype), precision), 1, ())
    traffic = total(one.shared_sites(main_loop=True))
    assert traffic.requests > 0
    assert traffic.conflicts == 0, list(one.misses())


@pytest.mark.slow
def test_a_causal_mask_halves_the_products_and_is_tested_only_on_the_diagonal():
    require_disassembler()
    plans = (plan_of(declare(4, 12, 4096, 4096, 64, causal=x), "float16") for x in (False, True))
    full, causal = (walk_kernels(plan)[0].executed for plan in plans)
    assert full.count(name="HMMA") * full.warps == 2 * 4 * 12 * 4096**2 * 64 / 2048
    assert causal.count(name="HMMA") <= 0.6 * full.count(name="HMMA")
    assert full.per_hmma() < causal.per_hmma() < 6.5
