import pytest

import graphdsl as dml
from graphdsl.compiler.passes.cropping import crop_unread
from graphdsl.compiler.passes.simplify import fold_constants
from tests.random_graphs import declare_random_network
from tests.support import TARGETS, assert_close, deferred, graph_of, planned_kernels

SMALL = dml.Profile(N=(1, 2, 3), H=(5, 12, 19), W=(5, 12, 23))
"""Sizes at which it pays to save a launch."""


def compare_with_reference(
    device, seed, symbolic, precision="float32", tolerance=1e-5, blocks=False, wasteful=False
):
    results = []
    for each in (device, "reference"):
        builder = dml.GraphBuilder(each)
        data = declare_random_network(
            builder, seed, symbolic=symbolic, blocks=blocks, wasteful=wasteful
        )
        profiles = [SMALL] * (symbolic and blocks)
        results.append(builder.build(precision=precision, profiles=profiles)(data))
    for result, expected in zip(*results, strict=True):
        assert_close(result, expected, tolerance)


@pytest.mark.parametrize(
    "seed", deferred(pytest.mark.slow_on("cuda-sim"), range(24), keep=range(6))
)
def test_fused_kernels_match_the_reference(compiling_device, seed):
    compare_with_reference(compiling_device, seed, symbolic=seed % 3 == 0)


@pytest.mark.parametrize(
    "seed", deferred(pytest.mark.slow_on("cuda-sim"), range(24, 34), keep=range(24, 27))
)
def test_half_precision_stays_near_the_reference(cuda_device, seed):
    compare_with_reference(cuda_device, seed, seed % 3 == 0, "float16", 1e-2)


@pytest.mark.parametrize(
    "seed", deferred(pytest.mark.slow_on("cuda-sim"), range(100, 116), keep=range(100, 103))
)
def test_contractions_that_share_a_kernel_match_the_reference(cuda_device, seed):
    precision = ("float16", 1e-2) if seed % 4 == 1 else ("float32", 1e-5)
    compare_with_reference(cuda_device, seed, seed % 3 == 0, *precision, blocks=True)


def test_those_networks_reach_every_way_to_share_one():
    ways = set()
    for seed in range(100, 116):
        builder = dml.GraphBuilder("reference")
        declare_random_network(builder, seed, blocks=True)
        for kernel in planned_kernels(builder, TARGETS["cuda"]):
            if kernel.kind == "contract":
                contract, is_depthwise = kernel.contract, "depthwise" in str(kernel.tile)
                has_parts = any(x.used is not None for x in contract.windows)
                ways.add((is_depthwise, bool(contract.operators), len(contract.outputs), has_parts))
    assert len(ways) == 6  # Plain, two kinds of merge, and a depthwise alone, after and before.


@pytest.mark.parametrize("seed", deferred(pytest.mark.slow, range(200, 216), keep=range(200, 203)))
def test_leaving_out_zeros_and_unread_results_changes_nothing(compiling_device, seed):
    compare_with_reference(compiling_device, seed, seed % 3 == 0, wasteful=True)


def test_those_networks_reach_zero_skipping_and_cropping():
    skips = crops = 0
    for seed in range(200, 208):
        builder = dml.GraphBuilder("reference")
        declare_random_network(builder, seed, wasteful=True)
        kernels, graph = planned_kernels(builder, TARGETS["cpu"]), fold_constants(graph_of(builder))
        skips += any(x.kind == "contract" and x.tile.skips_zeros for x in kernels)
        crops += crop_unread(graph) is not graph
    assert skips and crops
