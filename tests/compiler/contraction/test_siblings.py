"""Contractions that read one input become one kernel, where that is quicker."""

import numpy as np
import pytest

import graphdsl as dml
from graphdsl.compiler.costs import flops
from graphdsl.compiler.pipeline import compile_graph
from tests.compiler.contraction.layers import BOUNDS, SYMBOLIC, checked, conv, linear, plan_of
from tests.support import TARGETS, assert_close, build, graph_of, in_turn, noise

relu = dml.activation_relu
TRANSPOSED = {"direction": dml.ConvolutionDirection.BACKWARD, "strides": [2, 2]}


def fire(x):
    return dml.join([relu(conv(x, 16)), dml.activation_tanh(conv(x, 16, 3, seed=1))], 1)


def tokens(x):
    return x.transpose(0, 2, 3, 1)


def gated(x):
    gate = linear(tokens(x), 20)
    return gate * dml.activation_sigmoid(gate) * linear(tokens(x), 20, seed=1)


MERGED = {
    "a 1x1 and a 3x3": fire,
    "three windows": lambda x: (
        conv(x, 8, 3),
        relu(conv(x, 24)),
        conv(x, 8, 5),
        conv(x, 8, seed=1),
    ),
    "a row and a square": lambda x: (conv(x, 8, [1, 3]), conv(x, 16, 3)),
    "one window": lambda x: (conv(x, 8, 3), -conv(x, 24, 3)),
    "ragged channels": lambda x: (conv(x, 3), relu(conv(x, 5)), conv(x, 6, 3)),
    "groups": lambda x: (conv(x, 16, groups=2), conv(x, 32, 3, groups=2)),
    "transposed": lambda x: tuple(conv(x, 8, 3, i, **TRANSPOSED) for i in range(2)),
    "q, k and v": lambda x: tuple(linear(tokens(x), n, seed=n) for n in (32, 8, 16)),
    "gate and up": gated,
    "a sum of two": lambda x: ((y := conv(x, 5, 3)) + conv(x, 5, 3, seed=1), y),
}


@pytest.mark.parametrize(
    ("precision", "name"), in_turn(pytest.mark.slow_on("cuda-sim"), BOUNDS, list(MERGED))
)
def test_siblings_share_a_kernel_and_keep_their_epilogues(cuda_device, precision, name):
    options = SYMBOLIC if len(name) % 2 else {}
    model = checked(cuda_device, MERGED[name], noise(2, 8, 9, 11), precision, **options)
    assert len(model.kernels) == 1


def test_a_strided_shortcut_merges_with_the_convolution_beside_it(cuda_device):
    def network(x):
        return conv(x, 16, 3, strides=[2, 2]), conv(x, 16, strides=[2, 2])

    assert len(checked(cuda_device, network, noise(1, 8, 9, 12)).kernels) == 1


@pytest.mark.parametrize("network", [gated, lambda x: MERGED["q, k and v"](x)], ids=["gate", "qkv"])
def test_deep_siblings_may_split_k(cuda_device, network):
    model = checked(cuda_device, network, noise(1, 9000, 1, 2))
    assert "K cut in" in model.explain()
    assert [x.name.split("_")[0] for x in model.kernels] == ["contract", "reduce"]


@pytest.mark.parametrize("name", ["gate and up", "a row and a square"])
def test_merged_results_can_be_reduced(cuda_device, name):
    def network(x):
        y = MERGED[name](x)
        return dml.reduce_sum(abs((y[1] if isinstance(y, tuple) else y)[:, :, 1:].reshape(-1)))

    assert len(checked(cuda_device, network, noise(1, 8, 9, 11)).kernels) == 2


def test_a_smaller_window_multiplies_no_padding(cuda_device):
    (kernel,) = plan_of(fire, [1, 8, 9, 11]).kernels
    assert flops(kernel) == 2 * 99 * 8 * 16 * (1 + 9)
    x = noise(1, 8, 9, 11)
    x[0, 3, 4, 5] = np.inf
    is_spoilt = ~np.isfinite(build(cuda_device, lambda x: (conv(x, 16), conv(x, 16, 3)), x)(x)[0])
    assert np.argwhere(is_spoilt.any((0, 1))).tolist() == [[4, 5]]


def test_each_sibling_is_stored_in_whole_vectors(cuda_device):
    def network(x):
        return tuple(linear(x, 16, seed=i) for i in range(2))

    (kernel,) = build(cuda_device, network, [32, 16]).kernels
    assert kernel.source.partition("struct Hooks")[2].count("store(") == 2


def test_a_joined_weight_is_rebound_read_and_saved_on_its_own(cuda_device, tmp_path):
    builder, x = dml.GraphBuilder(cuda_device), noise(5, 16)
    weights = {name: noise(8, 16, seed=seed) for seed, name in enumerate("qk")}
    input = builder.input("x", x.shape)
    for name, values in weights.items():
        builder.output(f"y{name}", input @ builder.weight(name, values).transpose())
    model = builder.build()
    assert len(model.kernels) == 1
    weights["k"] = noise(8, 16, seed=2)
    model.bind({"k": weights["k"]}, strict=False)
    model.save(tmp_path / "model")
    for each in (model, dml.load(tmp_path / "model", cuda_device)):
        for result, (name, values) in zip(each(x), weights.items(), strict=True):
            assert_close(result, x @ values.T)
            np.testing.assert_array_equal(each.weights[name], values)


REFUSED = {
    "neither window lies within": lambda x: (conv(x, 8, [1, 3]), conv(x, 8, [3, 1])),
    "their results meet in a map": lambda x: conv(x, 8) + conv(x, 8, 3),
    "take no statistics": lambda x: (dml.instance_normalization(conv(x, 8)), conv(x, 8, 3)),
    "is not known until a run": lambda x: (x @ x.transpose(0, 1, 3, 2), x @ noise(16, 8)),
    "whole vectors of channels": lambda x: (conv(x, 8), conv(x, 3)),
}


@pytest.mark.parametrize("reason", REFUSED)
def test_a_refusal_has_its_reason(reason):
    plan = plan_of(REFUSED[reason], [1, 8, 16, 16])
    assert sum(x.kind == "contract" for x in plan.kernels) == 2
    assert any("is not merged with" in x and reason in x for x in plan.missed_fusions)


def test_siblings_stay_apart_where_narrow_parts_would_cost_more_than_a_launch():
    def network(x):
        return conv(x, 256, 3), conv(x, 8)

    assert len(plan_of(network, [1, 16, 8, 8]).kernels) == 1
    plan = plan_of(network, [32, 64, 56, 56])
    assert len(plan.kernels) == 2
    assert "cycles, against" in plan.missed_fusions[0]


def test_a_wide_fan_out_makes_several_families():
    plan = plan_of(lambda x: tuple(linear(x, 8, seed=i) for i in range(40)), [4, 16])
    assert len(plan.kernels) == 5


def test_the_cpu_has_no_launch_to_save():
    assert len(plan_of(fire, [1, 8, 9, 11], target=TARGETS["cpu"]).kernels) == 2


@pytest.mark.parametrize("shape", [[2, "T", 256], [1, 1, 256]], ids=str)
def test_the_cpu_merges_q_k_and_v(shape):
    def network(x):
        def heads(n, seed):
            y = linear(x, n, seed=seed) + noise(n)
            return y.reshape(*x.shape[:2], n // 32, 32).swapaxes(1, 2)

        return heads(192, 0) / 8, heads(64, 1), np.tanh(heads(64, 2))

    model, reference = (build(device, network, shape) for device in ("cpu", "reference"))
    assert len(model.kernels) == 1
    assert "llvm.masked" not in model.kernels[0].source
    for rows in (1, 3, 37) if "T" in shape else [1]:
        x = noise(shape[0], rows, 256)
        for pair in zip(model(x), reference(x), strict=True):
            assert_close(*pair)


@pytest.mark.parametrize(
    ("network", "reason"),
    [
        (lambda x: (conv(x, 128), conv(x, 128, seed=1)), "only products with large matrices"),
        (lambda x: linear(tokens(x), 128) * linear(tokens(x), 128, seed=1), "meet in a map"),
        (lambda x: (linear(tokens(x), 130), linear(tokens(x), 131)), "not whole vectors"),
    ],
)
def test_the_cpu_keeps_apart_what_would_not_gain(network, reason):
    builder = dml.GraphBuilder("reference")
    results = network(builder.input("x", [1, 128, 4, 4]))
    for number, result in enumerate(results if isinstance(results, tuple) else [results]):
        builder.output(f"y{number}", result)
    plan = compile_graph(graph_of(builder), TARGETS["cpu"]).running
    assert len(plan.kernels) == 2
    assert any(reason in x for x in plan.missed_fusions)
