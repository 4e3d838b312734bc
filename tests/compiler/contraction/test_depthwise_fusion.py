"""A depthwise convolution shares a kernel with a contraction beside it, where that is quicker."""

import numpy as np
import pytest

import graphdsl as dml
from tests.compiler.contraction.layers import (
    BOUNDS,
    SYMBOLIC,
    checked,
    conv,
    depthwise,
    linear,
    plan_of,
)
from tests.support import TARGETS, build, in_turn, noise

relu = dml.activation_relu


def swish(x):
    return x * dml.activation_sigmoid(x)


def inverted_residual(x):
    return x + conv(relu(depthwise(relu(conv(x, 6 * x.shape[1])))), x.shape[1])


def shuffle(x):
    n, c, h, w = x.shape
    return x.reshape(n, 2, c // 2, h, w).transpose(0, 2, 1, 3, 4).reshape(n, c, h, w)


def reflect(x):
    return dml.padding(x, dml.REFLECTION, 0, [0, 0, 1, 1], [0, 0, 1, 1])


def through_tokens(x):
    n, c, h, w = x.shape
    hidden = linear(x.reshape(n, c, h * w).transpose(0, 2, 1), 24)
    return depthwise(hidden.transpose(0, 2, 1).reshape(n, 24, h, w))


UNPADDED = {"start_padding": [0, 0], "end_padding": [0, 0]}
FUSED = {
    "after a pointwise": lambda x: relu(depthwise(relu(conv(x, 40)))),
    "strided": lambda x: depthwise(swish(conv(x, 24)), 5, strides=[2, 2]),
    "dilated, ragged": lambda x: depthwise(conv(x, 19), [3, 2], dilations=[2, 3]),
    "after a strided 3x3": lambda x: depthwise(relu(conv(x, 16, 3, strides=[2, 2]))),
    "after a shuffle": lambda x: depthwise(shuffle(conv(x, 16))),
    "after a slice": lambda x: depthwise(conv(x, 16)[:, 3:13, 1:]),
    "after reflections": lambda x: depthwise(reflect(conv(x, 18)), **UNPADDED),
    "after a residual": lambda x: depthwise(conv(x, 8) + x),
    "after a matrix product": through_tokens,
    "along one axis": lambda x: depthwise(conv(x[:, :, 0], 16), 5),
    "before a pointwise": lambda x: conv(swish(depthwise(x)), 12),
    "strided, before one": lambda x: conv(depthwise(x, strides=[2, 1]), 16) * 2,
}


@pytest.mark.parametrize(
    ("precision", "name"), in_turn(pytest.mark.slow_on("cuda-sim"), BOUNDS, list(FUSED))
)
def test_one_kernel_holds_a_depthwise_convolution_and_its_neighbour(cuda_device, precision, name):
    x = noise(2, 8, 13, 18)
    options = SYMBOLIC if len(name) % 2 else {}
    assert len(checked(cuda_device, FUSED[name], x, precision, **options).kernels) == 1


def test_an_infinity_reaches_only_the_windows_that_hold_it(cuda_device):
    x = noise(1, 8, 9, 9)
    x[0, 2, 0, 4] = np.inf
    model = build(cuda_device, lambda x: depthwise(conv(x, 16)), x)
    assert len(model.kernels) == 1
    spoilt = np.argwhere(~np.isfinite(model(x)).all((0, 1))).tolist()
    assert spoilt == [[row, column] for row in (0, 1) for column in (3, 4, 5)]


@pytest.mark.parametrize(("channels", "side"), [(24, 56), (96, 14), (160, 7)])
def test_an_inverted_residual_block_never_stores_its_expansion(channels, side):
    plan = plan_of(inverted_residual, [1, channels, side, side])
    assert [len(kernel.operators) for kernel in plan.kernels] == [4, 2]
    assert len(plan.temporaries) == 1


def test_a_window_is_not_summed_again_for_many_blocks_of_output_channels():
    def separable(x):
        return conv(depthwise(x), x.shape[1])

    assert len(plan_of(separable, [1, 32, 56, 56]).kernels) == 1
    plan = plan_of(separable, [8, 1024, 14, 14])
    assert len(plan.kernels) == 2
    assert "is not fused into" in plan.missed_fusions[0]
    assert "cycles, against" in plan.missed_fusions[0]


def test_a_deep_producer_is_not_repeated_under_a_wide_halo():
    plan = plan_of(lambda x: depthwise(conv(x, 256), 7), [16, 2048, 28, 28])
    assert len(plan.kernels) == 2
    assert "cycles, against" in plan.missed_fusions[0]


REFUSED = {
    "needs the result of": lambda x: (y := conv(x, 8)) + depthwise(y),
    "an output needs": lambda x: (y := depthwise(x), conv(y, 8)),
    "2 elements of": lambda x: depthwise((y := conv(x, 8))[..., 1:] - y[..., :-1]),
    "one column of a single filter": lambda x: depthwise(conv(x, 16, groups=2)),
    "too large for a prologue": lambda x: conv(depthwise(x, 5), 8),
    "is not pointwise": lambda x: conv(depthwise(x), 8, 3),
    "no tile holds its window": lambda x: depthwise(conv(x, 8), 31),
}


@pytest.mark.parametrize("reason", REFUSED)
def test_a_refusal_has_its_reason(reason):
    plan = plan_of(REFUSED[reason], [1, 8, 16, 16])
    assert len(plan.kernels) > 1
    assert reason in plan.missed_fusions[0]
    assert not any("it pads the result" in x for x in plan.missed_fusions)


def test_the_cpu_keeps_its_row_pipelines():
    plan = plan_of(inverted_residual, [1, 8, 16, 16], target=TARGETS["cpu"])
    assert [kernel.kind for kernel in plan.kernels] == ["contract", "reduce", "contract"]


@pytest.mark.slow_on("cuda-sim")
def test_a_fused_kernel_can_be_tuned_and_checked(cuda_device):
    model = build(cuda_device, FUSED["after a pointwise"], [1, 8, 6, 6], tune=True)
    assert "then depthwise" in model.explain()
    assert dml.check(model).problem is None
