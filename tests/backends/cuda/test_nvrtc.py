"""The samples' kernels compile for real GPUs, which needs no GPU."""

import functools
import re

import pytest

import graphdsl as dml
from graphdsl.backends.cuda.executable import generate
from graphdsl.backends.cuda.simulator import SIMULATED_CARD
from graphdsl.backends.cuda.tiling import CudaTarget
from graphdsl.compiler.pipeline import compile_graph
from graphdsl.compiler.plan import ContractKernel
from tests.models.networks import NETWORKS, declare
from tests.nvrtc import compile_cubin
from tests.random_graphs import declare_random_network
from tests.support import graph_of

compile_once = functools.cache(compile_cubin)


def kernels_of(builder, precision):
    """Each kernel, those for binding included, with its text."""
    compiled = compile_graph(graph_of(builder), CudaTarget(SIMULATED_CARD, precision))
    for plan in (compiled.binding, compiled.running):
        for kernel in plan.kernels:
            yield kernel, generate(kernel, {*plan.inputs, *plan.outputs}, SIMULATED_CARD).text


@pytest.mark.slow
@pytest.mark.parametrize("architecture", [75, 80, 90, 120])
@pytest.mark.parametrize("precision", ["float32", "float16"])
@pytest.mark.parametrize("network", NETWORKS)
def test_every_kernel_of_the_samples_compiles(network, precision, architecture):
    for kernel, text in kernels_of(declare(network, "reference"), precision):
        _, log = compile_once(text.source, architecture)
        assert text.shared_bytes <= 48 * 1024
        assert re.findall(r"(\d+) bytes spill", log) == ["0", "0"], f"{kernel.operators}: {log}"
        if isinstance(kernel, ContractKernel):
            assert ("run_contract<HalfMultiplier" in text.source) == (precision == "float16")


@pytest.mark.slow
@pytest.mark.parametrize("seed", range(12))
def test_kernels_of_random_graphs_compile(seed):
    builder = dml.GraphBuilder("reference")
    declare_random_network(builder, seed, symbolic=seed % 3 == 0)
    for _, text in kernels_of(builder, ["float32", "float16"][seed % 2]):
        assert compile_once(text.source, 80)[0]


@pytest.mark.parametrize("dtype", [x.value for x in dml.TensorDataType if x is not dml.UNKNOWN])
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
