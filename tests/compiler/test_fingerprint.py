import pytest

import graphdsl as dml
from graphdsl.backends.cpu.codegen.machine import host
from graphdsl.backends.cpu.contraction.ranking import CpuTarget
from graphdsl.backends.cpu.executable import generate
from graphdsl.compiler.fingerprint import fingerprint
from graphdsl.compiler.pipeline import compile_graph
from tests.random_graphs import declare_random_network
from tests.support import graph_of


def kernels(builder):
    compiled = compile_graph(graph_of(builder), CpuTarget(host()))
    return compiled.binding.kernels + compiled.running.kernels


def fingerprint_of(formula, shape=("N", "M"), name="x", dtype="float32"):
    builder = dml.GraphBuilder("reference")
    builder.output(f"{name}.out", formula(builder.input(name, shape, dtype)))
    (kernel,) = kernels(builder)
    return fingerprint(kernel)


def test_names_make_no_difference():
    assert fingerprint_of(abs) == fingerprint_of(lambda x: dml.abs(x, name="y"), ["A", "B"], "z")


def test_anything_else_does():
    found = [
        fingerprint_of(lambda x: x * 0.0),
        fingerprint_of(lambda x: x * -0.0),
        fingerprint_of(lambda x: x * 0.0, dtype="float16"),
        fingerprint_of(lambda x: x * 0.0, ["N", "N"]),
        fingerprint_of(lambda x: dml.reduce_max(x, [0])),
        fingerprint_of(lambda x: dml.reduce_min(x, [0])),
        fingerprint_of(lambda x: dml.reduce_min(x, [1])),
        fingerprint_of(lambda x: dml.reduce_min(x, [1]), ["M", "N"]),
    ]
    assert len(set(found)) == len(found)


@pytest.mark.slow
def test_kernels_with_one_fingerprint_have_one_text():
    texts, count = {}, 0
    for seed in [*range(20), 0, 1]:
        builder = dml.GraphBuilder("reference")
        declare_random_network(builder, seed, symbolic=seed % 2)
        for kernel in kernels(builder):
            text, count = generate(kernel, host()).write(), count + 1
            assert texts.setdefault(fingerprint(kernel), text) == text
    assert len(texts) < count
