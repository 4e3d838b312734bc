"""Which of a transformer's tensors lie in half precision between kernels."""

import numpy as np
import pytest

import graphdsl as dml
from graphdsl.backends.cuda.codegen.tiling import CudaTarget
from graphdsl.backends.cuda.simulator import SIMULATED_CARD
from graphdsl.compiler.pipeline import compile_graph
from tests.support import assert_close, build, deferred, graph_of, noise, run

WIDTH = 32
NORMS = {"layer": dml.layer_normalization, "rms": dml.rms_normalization}


def linear(x, outputs, seed, gain=1):
    return x @ (noise(x.shape[-1], outputs, seed=seed) * np.float32(gain / x.shape[-1] ** 0.5))


def attend(x, gain=1, mask=None):
    heads = (linear(x, WIDTH, i).reshape(1, -1, 2, 16).transpose(0, 2, 1, 3) for i in range(3))
    mixed = dml.attention(*heads, mask).transpose(0, 2, 1, 3).reshape(x.shape)
    return linear(mixed, WIDTH, 3, gain)


def feed(x):
    return linear(dml.activation_gelu(linear(x, 2 * WIDTH, 4)), WIDTH, 5)


def pre_norm(x, norm):
    x = x + attend(norm(x))
    return x + feed(norm(x))


def post_norm(x, norm):
    x = norm(x + attend(x))
    return norm(x + feed(x))


@pytest.mark.parametrize("tokens", [19, "T"])
@pytest.mark.parametrize("norm", NORMS.values(), ids=NORMS)
@pytest.mark.parametrize("block", [pre_norm, post_norm])
def test_only_what_a_statistic_is_taken_from_stays_in_float32(block, norm, tokens):
    builder = dml.GraphBuilder("reference")
    builder.output("y", block(builder.input("x", [1, tokens, WIDTH]), norm))
    plan = compile_graph(graph_of(builder), CudaTarget(SIMULATED_CARD, "float16")).running
    wide = {x for x in plan.temporaries if x.dtype == np.float32}
    reduced = {x for kernel in plan.kernels if kernel.kind == "reduce" for x in kernel.reads}
    assert wide <= reduced
    assert len(wide) == (1 if block is pre_norm else 2)  # Each sum that is normed.


@pytest.mark.parametrize(
    "block", deferred(pytest.mark.slow_on("cuda-sim"), [pre_norm, post_norm], keep=[post_norm])
)
def test_a_block_in_half_stays_near_the_reference(cuda_device, block):
    def network(x):
        return block(x, dml.layer_normalization)

    x = noise(1, 19, WIDTH)
    model = build(cuda_device, network, [1, "T", WIDTH], precision="float16")
    assert_close(model(x), run("reference", network, x), 1e-2)


@pytest.mark.parametrize("norm", deferred(pytest.mark.slow_on("cuda-sim"), NORMS, keep=["rms"]))
def test_a_residual_stream_and_masked_scores_may_pass_the_range_of_half(cuda_device, norm):
    def network(x):
        stream = x * 1e5 + attend(NORMS[norm](x), 1e4, np.full((8, 8), -1e6, np.float32))
        return feed(NORMS[norm](stream)), stream + feed(NORMS[norm](stream))

    x = noise(1, 8, WIDTH)
    results = run(cuda_device, network, x, precision="float16")
    for pair in zip(results, run("reference", network, x), strict=True):
        assert_close(*pair, 1e-2)


def test_probabilities_that_a_logarithm_reads_too_keep_their_smallest_values(cuda_device):
    def network(x):
        shares = dml.activation_soft_max(x * 8)
        return linear(shares, 8, 0), dml.log(shares[:, 1:] * shares[:, :-1])

    x = noise(8, 16)
    results = run(cuda_device, network, x, precision="float16")
    assert_close(results[1], run("reference", network, x)[1], 1e-4)


def test_moments_of_groups_of_channels_are_not_taken_for_pooling():
    builder = dml.GraphBuilder("reference")
    y = dml.convolution(builder.input("x", [1, 8, 8, 8]), noise(16, 8, 1, 1))
    builder.output("y", dml.group_normalization(dml.max_pooling(y, [2, 2], [2, 2]).values, 4))
    plan = compile_graph(graph_of(builder), CudaTarget(SIMULATED_CARD, "float16")).running
    pooling, moments = (kernel for kernel in plan.kernels if kernel.kind == "reduce")
    assert {x.dtype.name for x in pooling.reads} == {"float16"}
    assert {x.dtype.name for x in moments.buffers} == {"float32"}


def test_a_long_row_of_masked_scores_may_pass_the_range_of_half(cuda_device):
    def network(x):
        return dml.activation_soft_max(linear(x, 16384, 0) - 1e5)

    x = noise(1, 8)
    results = run(cuda_device, network, x, precision="float16")
    assert_close(results, run("reference", network, x), 1e-2)
