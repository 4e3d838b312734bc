"""Every tile that the model or the tuner may choose."""

import functools
import itertools
import random
from dataclasses import replace

import numpy as np
import pytest

import graphdsl as dml
from graphdsl.backends.cuda.codegen import geometry, hooks
from graphdsl.backends.cuda.codegen.tiling import CudaTarget
from graphdsl.backends.cuda.simulator import SIMULATED_CARD
from graphdsl.compiler.pipeline import compile_graph
from graphdsl.compiler.target import Option
from tests.support import assert_close, build, deferred, graph_of, in_turn, noise

PRECISIONS = {"float32": 1e-5, "tf32": 1e-3, "float16": 2e-3}
WINDOWS, STRIDES = ((3, 3), (2, 3), (3, 1)), ([1, 1], [1, 1], [2, 2], [1, 3])
BACKWARD = dml.ConvolutionDirection.BACKWARD


def force(monkeypatch, choose):
    """Have `choose(options)` pick the option of each contraction."""
    rank = CudaTarget.rank
    monkeypatch.setattr(CudaTarget, "rank", lambda *given: [choose(rank(*given))])


def offer(target, tile, original, forms):
    ways = (geometry.stage(forms[0], tile, along_pixels=x) for x in (False, True))
    if max(x.shared_bytes for x in ways) > target.card.shared_bytes:
        raise OverflowError("this problem is too large for the tile")
    return [Option(0, tile)]


def compare(device, network, x, precision, shape=None):
    model = build(device, network, shape or x, precision=precision)
    for pair in zip(model(x), build("reference", network, x)(x), strict=True):
        assert_close(*pair, PRECISIONS[precision])
    return model


class Problem:
    """A ragged convolution of a channels-last input, with a seeded choice of everything else."""

    def __init__(self, seed, depth, channels, windows=WINDOWS, strides=STRIDES):
        dice = random.Random(seed)
        window, self.strides = dice.choice(windows), dice.choice(strides)
        self.backward = window != (1, 1) and dice.random() < 0.2
        self.transforms, self.normalizes = dice.random() < 0.5, dice.random() < 0.5
        ends = (depth, channels) if self.backward else (channels, depth)
        self.filter = noise(*ends, *window) / 8
        self.x = noise(2, 19, 21, depth)

    def __call__(self, x):
        x = x.transpose(0, 3, 1, 2)
        x = dml.activation_relu(x * 2 + 1) if self.transforms else x
        options = {"direction": BACKWARD} if self.backward else {}
        if self.filter.shape[-2] > 1:
            options["start_padding"] = [1, 0]
        y = dml.convolution(x, self.filter, strides=self.strides, **options)
        return y, dml.reduce_max(y, [2, 3]) if self.normalizes else y.transpose(0, 2, 3, 1) + 1


def every_tile(precision):
    """Each block of threads at each depth, with pipelines and shapes of tile taken in turn."""
    builder = dml.GraphBuilder("reference")
    for depth, channels in itertools.product([3, 8, 200], [4, 200]):
        x = builder.input(f"x{depth}.{channels}", [1, depth, 64, 64])
        builder.output(f"y{depth}.{channels}", dml.convolution(x, noise(channels, depth, 3, 3)))
    decisions = compile_graph(graph_of(builder), CudaTarget(SIMULATED_CARD, precision)).decisions
    tiles = {}
    for option in (x for decision in decisions for x in decision.options):
        tile = option.tile
        if tile.split_k == 1:
            tiles.setdefault((tile.rows * tile.columns, tile.channels, tile.depth), []).append(tile)
    return [sorted(set(x), key=repr) for _, x in sorted(tiles.items())]


@pytest.mark.slow
@pytest.mark.parametrize("precision", PRECISIONS)
@pytest.mark.parametrize("share", deferred(pytest.mark.exhaustive, ["some", "all"], keep=["some"]))
def test_every_tile_is_right(cuda_device, monkeypatch, precision, share):
    """For some, the precisions take turns at the blocks, each in one shape and pipeline."""
    groups = every_tile(precision)
    assert {(x[0].rows * x[0].columns, x[0].channels) for x in groups} >= {
        block[:2]
        for block in geometry._BLOCKS
        if 8 <= block[1] <= 64 and block[0] * block[1] <= 8192
    }
    tiles = [tile for group in groups for tile in group]
    if share == "some":
        turn = groups[list(PRECISIONS).index(precision) :: len(PRECISIONS)]
        tiles = [x[number % len(x)] for number, x in enumerate(turn)]
    for seed, tile in enumerate(tiles):
        monkeypatch.setattr(CudaTarget, "rank", functools.partialmethod(offer, tile))
        ragged, is_flat = 5 if seed % 5 == 0 else 8, tile.rows == 1
        depth, channels = 2 * tile.depth + ragged, tile.channels + ragged
        symbolic = ["N", "H", "W"] if seed % 2 else [2, 19, 21]
        try:
            problem = Problem(seed, depth, channels, [(1, 1)] if is_flat else WINDOWS)
            compare(cuda_device, problem, problem.x, precision, [*symbolic, depth])
        except OverflowError:
            problem = Problem(seed, tile.depth, channels, [(1, 1) if is_flat else (3, 2)], [[1, 1]])
            compare(cuda_device, problem, problem.x, precision, [*symbolic, tile.depth])


@pytest.mark.parametrize(
    ("precision", "seed"), in_turn(pytest.mark.slow_on("cuda-sim"), PRECISIONS, range(5))
)
def test_any_option_on_offer_is_right(cuda_device, monkeypatch, precision, seed):
    force(monkeypatch, random.Random(f"{seed}{precision}").choice)
    problem = Problem(seed, [1, 3, 16, 17, 40][seed], [17, 9, 3, 40, 24][seed])

    def network(x):
        return problem(x @ np.eye(x.shape[3]))  # In half precision, so that it can be copied.

    shape = ["N", "H", "W", problem.x.shape[3]] if seed % 2 else None
    compare(cuda_device, network, problem.x, precision, shape)


@pytest.mark.parametrize(
    "precision", deferred(pytest.mark.slow_on("cuda-sim"), PRECISIONS, keep=["float16"])
)
def test_a_deep_product_with_few_results_is_split_among_blocks(cuda_device, precision):
    def network(x):
        return [dml.activation_tanh(x @ (noise(40_003, 9) / 200) + 1) @ noise(9, 8), x[0]]

    model = compare(cuda_device, network, noise(3, 40_003), precision)
    assert "K cut in" in model.explain()
    assert [x.name.split("_")[0] for x in model.kernels if x.operators != ("subscript_4",)] == [
        "contract",
        "reduce",
        "contract",
    ]


def test_tf32_is_rounded_to_the_nearest_and_not_cut_short(cuda_device, driver):
    if driver.card.architecture < 80:
        pytest.skip("this card has no tf32")
    x = np.abs(noise(32, 64))
    model = build(cuda_device, lambda x: x @ np.abs(noise(64, 32)), x, precision="tf32")
    ratios = model(x) / (x.astype(np.float64) @ np.abs(noise(64, 32)))
    assert abs(ratios.mean() - 1) < 5e-5
    assert ratios.std() > 1e-5


@pytest.mark.parametrize("precision", ["tf32", "float16"])
def test_tensor_cores_carry_nan_and_infinity_to_their_own_results_alone(cuda_device, precision):
    x, matrix = np.abs(noise(3, 9)), np.abs(noise(9, 5))
    x[0, 0], x[1, 8] = np.uint32(0x7FFF_FFFF).view(np.float32), np.inf
    matrix[2, 4] = x[0, 0]
    result = build(cuda_device, lambda x: x @ matrix, x, precision=precision)(x)
    # Not `@`: some BLAS kernels multiply the infinity by their own padding, and NumPy then warns.
    np.testing.assert_allclose(result, (x[:, :, None] * matrix).sum(1), rtol=1e-2)


def test_a_card_before_sm_80_computes_tf32_in_float32():
    builder = dml.GraphBuilder("reference")
    builder.output("y", builder.input("x", [64, 64]) @ noise(64, 64))
    card = replace(SIMULATED_CARD, architecture=75, shared_bytes=64 * 1024)
    (decision,) = compile_graph(graph_of(builder), CudaTarget(card, "tf32")).decisions
    assert {option.tile.operands for option in decision.options} == {"float32"}


def test_pictures_share_tiles_unless_their_statistics_are_wanted(cuda_device):
    def kernels(finish):
        return build(
            cuda_device, lambda x: finish(dml.convolution(x, noise(64, 64, 1, 1))), [256, 64, 9, 9]
        ).kernels

    assert "rows() const { return 1; }" in kernels(abs)[0].source
    assert "columns() const { return 20736; }" in kernels(abs)[0].source
    assert "REDUCES = true" in kernels(dml.instance_normalization)[0].source


@pytest.mark.parametrize(
    ("right", "wrong"),
    [
        ("buffers.\n      __syncthreads();", "buffers."),
        ("wait_for_copies<Hooks::STAGES - 2>", "wait_for_copies<Hooks::STAGES - 1>"),
        ("IS_INTERIOR || (row < hooks.rows() && column < hooks.columns())", "true"),
    ],
    ids=["missing barrier", "missing wait", "out of bounds"],
)
def test_a_fault_planted_in_the_real_skeleton_is_caught(cuda_device, monkeypatch, right, wrong):
    if cuda_device.name != "cuda-sim":
        pytest.skip("only the simulator can run a faulty kernel safely")
    skeleton, x = hooks._skeleton, noise(1, 37, 11, 13)
    assert right in skeleton("contract") + skeleton("epilogue")
    monkeypatch.setattr(hooks, "_skeleton", lambda name: skeleton(name).replace(right, wrong))
    try:
        result = build(cuda_device, lambda x: dml.convolution(x, noise(19, 37, 2, 3)), x)(x)
    except dml.KernelFaultError:
        return
    assert np.isnan(result).any()
