import re

import pytest

import graphdsl as dml
from tests.models.networks import declare
from tests.support import noise


@pytest.fixture
def model(compiling_device):
    builder = dml.GraphBuilder(compiling_device)
    x = dml.convolution(builder.input("x", ["N", 8, 10, 10]), noise(16, 8, 3, 3), name="conv")
    x = dml.activation_relu(x, name="relu")
    builder.output("y", dml.max_pooling(x, [3, 3], name="pool").values)
    return builder.build()


def test_each_kernel_is_listed_with_its_operators_cost_and_layout(model):
    text = model.explain(N=2)
    assert "contract_0: conv, relu\n  cost    295 kFLOP" in text
    assert "float32[N, 16, 8, 8], axis 1 innermost" in text
    assert "an arena of 8.19 kB" in text
    assert "pool is not fused after conv: it does not read the result one-to-one" in text


def test_an_unknown_symbol_is_an_error(model):
    with pytest.raises(dml.ArgumentError, match="symbols are"):
        model.explain(M=2)


@pytest.mark.parametrize(
    ("network", "work"),
    [("squeezenet", "70"), pytest.param("style_transfer", "40.[78] G", marks=pytest.mark.slow)],
)
def test_flops_are_those_of_direct_convolution(network, work):
    assert re.search(f"a run, {work}", declare(network, "cpu").build().explain())


def test_users_names_stay_out_of_kernel_text(compiling_device):
    builder = dml.GraphBuilder(compiling_device)
    x = builder.input("*/ strange\n", ["peculiar", 4])
    builder.output("odd", dml.activation_relu(x, name="; curious"))
    (kernel,) = builder.build().kernels
    assert kernel.operators == ("; curious",)
    assert not any(word in kernel.source for word in ("strange", "peculiar", "curious"))


def test_there_are_no_figures_for_sizes_that_a_run_would_refuse():
    builder = dml.GraphBuilder("cpu")
    x = builder.input("x", ["N", 1, "H", 9])
    builder.output("y", dml.convolution(x, builder.constant([[[[1.0], [2.0], [1.0]]]])))
    model = builder.build()
    assert "H = 3" in model.explain(H=3)
    with pytest.raises(dml.ShapeError, match="when H = 1"):
        model.explain(H=1)
