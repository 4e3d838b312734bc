"""Each test pins how many kernels a pattern takes, and that they are right."""

import numpy as np
import pytest

import graphdsl as dml
from tests.models.networks import NETWORKS, declare
from tests.support import TARGETS, assert_close, build, noise, planned_kernels

PICTURE = noise(2, 8, 12, 12)


def conv(x, outputs=8, window=3, padding=1, seed=0, **options):
    filters = noise(outputs, x.shape[1], window, window, seed=seed) / (3 * window)
    pad = [padding] * 2
    return dml.convolution(
        x, filters, noise(outputs), start_padding=pad, end_padding=pad, **options
    )


def kinds(device, network, x=PICTURE, declared=None):
    """The kinds of the kernels, once their results have been checked."""
    model = build(device, network, declared or x)
    results, expected = model(x), build("reference", network, x)(x)
    for pair in (
        zip(results, expected, strict=True) if isinstance(results, tuple) else [(results, expected)]
    ):
        assert_close(*pair)
    return [kernel.name.split("_")[0] for kernel in model.kernels]


def pixel_shuffle(x):
    n, c, h, w = x.shape
    return x.reshape(n, c // 4, 2, 2, h, w).transpose(0, 1, 4, 2, 5, 3).reshape(n, -1, 2 * h, 2 * w)


def reflect(x):
    return dml.padding(x, dml.REFLECTION, 0, [0, 0, 2, 1], [0, 0, 1, 2])


EPILOGUES = {
    "activation": lambda x: dml.activation_relu(conv(x)),
    "residual": lambda x: dml.activation_relu(conv(x) + x),
    "diamond": lambda x: (y := conv(x)) * dml.activation_sigmoid(y),
    "crop": lambda x: conv(x)[:, :, 2:-2, 1::2] + 1,
    "channel split": lambda x: ((y := conv(x))[:, :3], dml.activation_tanh(y[:, 3:])),
    "pixel shuffle": lambda x: pixel_shuffle(conv(x)) * 2,
    "two outputs": lambda x: ((y := conv(x)), abs(y).reshape(2, -1)),
    "batch norm": lambda x: dml.batch_normalization(conv(x), *abs(noise(4, 8))),
    "transposed, cropped": lambda x: conv(
        x, direction=dml.ConvolutionDirection.BACKWARD, strides=[2, 2]
    )[..., 1:, :-1],
    "value prologue under padding": lambda x: conv(reflect(x * 2 + 1)),
}


@pytest.mark.parametrize("name", EPILOGUES)
def test_one_kernel_holds_a_convolution_and_what_surrounds_it(compiling_device, name):
    assert kinds(compiling_device, EPILOGUES[name]) == ["contract"]


@pytest.mark.parametrize("declared", [None, ("N", 8, "H", "W")], ids=["static", "symbolic"])
def test_normalisation_leaves_only_a_merge_between_two_convolutions(compiling_device, declared):
    def network(x):
        return conv(dml.activation_relu(dml.instance_normalization(conv(x), noise(8), noise(8))))

    assert kinds(compiling_device, network, declared=declared) == ["contract", "reduce", "contract"]


@pytest.mark.parametrize("axes", [[0, 2, 3], [1, 2, 3]])
def test_statistics_across_images_or_channels_join_the_convolution(compiling_device, axes):
    def network(x):
        return conv(dml.mean_variance_normalization(conv(x)[..., 1:], axes=axes), seed=1)

    assert kinds(compiling_device, network) == ["contract", "reduce", "contract"]


def test_global_pooling_stores_no_picture(compiling_device):
    def network(x):
        return dml.average_pooling(dml.activation_relu(conv(x)), [1, 1], [12, 12]).reshape(2, 8)

    assert kinds(compiling_device, network) == ["contract", "reduce"]
    assert (
        "[2, 8, 12, 12]"
        not in build(compiling_device, network, PICTURE).explain().split("\n", 1)[1]
    )


def test_joins_need_no_kernel_even_when_nested(compiling_device):
    def network(x):
        inner = dml.join([conv(x, 3), conv(-x, 5, seed=1)], 1)
        return conv(dml.join([inner, conv(inner, 4)], 1))

    assert kinds(compiling_device, network) == ["contract"] * 4


def test_a_tensor_in_two_joins_is_stored_twice_by_its_producer(compiling_device):
    def network(x):
        y = conv(x)
        return dml.join([y, y], 1), dml.join([y, -y], 3)

    assert kinds(compiling_device, network) == ["contract"]


@pytest.mark.parametrize("axis", [1, 3])
def test_softmax_is_one_kernel(compiling_device, axis):
    assert kinds(compiling_device, lambda x: dml.activation_soft_max(x * 3, axis) + 1) == ["reduce"]


def test_a_long_reduction_is_split(compiling_device):
    x = noise(1, 2, 131, 257) + 100
    assert kinds(compiling_device, dml.instance_normalization, x) == ["reduce", "reduce", "map"]


def test_a_costly_map_is_stored_rather_than_computed_for_each_tap(compiling_device):
    def network(x):
        return dml.max_pooling(dml.activation_tanh(x), [3, 3]).values

    assert kinds(compiling_device, network) == ["map", "reduce"]


def test_work_on_weights_alone_is_not_part_of_a_run(compiling_device):
    builder = dml.GraphBuilder(compiling_device)
    w = builder.weight("w", noise(8, 8))
    builder.output("y", builder.input("x", [5, 8]) @ dml.activation_tanh(w @ w))
    model, x, other = builder.build(), noise(5, 8), noise(8, 8, seed=1)
    model.bind({"w": other})
    assert [kernel.operators for kernel in model.kernels] == [("matmul_2",)]
    assert_close(model(x), x @ np.tanh(other @ other))


def test_weight_values_are_not_in_kernel_text(compiling_device):
    def sources(value):
        builder = dml.GraphBuilder(compiling_device)
        builder.output("y", builder.input("x", [4]) * builder.weight("w", np.float32(value)))
        return [kernel.source for kernel in builder.build().kernels]

    assert sources(2) == sources(3)


@pytest.mark.slow
def test_deep_chains_and_diamonds_neither_recurse_nor_explode():
    def network(x):
        for _ in range(400):
            x = (x * 0.5 + abs(x) * 0.25).reshape(6, 4).transpose().reshape(4, 6) + 1
        return x

    assert len(kinds("cpu", network, noise(4, 6))) < 200


def test_a_wide_fan_out_stays_within_a_gpus_limit_on_arguments():
    builder = dml.GraphBuilder("reference")
    y = builder.input("x", [2, 4]) @ noise(4, 600)
    for i in range(600):
        builder.output(f"y{i}", y[:, i])
    assert max(len(kernel.buffers) for kernel in planned_kernels(builder, TARGETS["cuda"])) < 400


COUNTS = {"cpu": [6, 31, 36], "cuda": [6, 23, 36]}


@pytest.mark.parametrize("target", TARGETS)
@pytest.mark.parametrize("network", NETWORKS)
def test_the_samples_keep_their_kernel_counts(target, network):
    count = COUNTS[target][list(NETWORKS).index(network)]
    builder = declare(network, "reference")
    kind_of = {operator.name: operator.kind for operator in builder.operators}
    kernels = planned_kernels(builder, TARGETS[target])
    assert len(kernels) == count
    for kernel in kernels:
        held = " ".join(kind_of[name] for name in kernel.operators)
        assert any(
            x in held for x in ("convolution", "gemm", "pooling", "normalization", "soft_max")
        )


@pytest.mark.parametrize("shape", [[2, 8, 30, 30], ["N", 8, "H", "W"]], ids=str)
def test_loops_are_not_merged_at_the_price_of_a_division(shape):
    def network(x):
        y = dml.convolution(x, noise(24, 8, 3, 3), strides=[2, 2])
        pooled = dml.max_pooling(y, [3, 3], strides=[2, 2]).values
        return dml.convolution(pooled, noise(8, 24, 1, 1))

    assert "of 3 x 3 values" in build("cpu", network, shape).explain()
