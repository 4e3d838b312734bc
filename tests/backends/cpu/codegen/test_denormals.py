"""Where the CPU counts denormal numbers as zero, and where it must not."""

import numpy as np
import pytest

import graphdsl as dml
from graphdsl.backends.cpu.codegen.machine import host
from tests.support import assert_close, build, run

TINY = np.float32(1e-40)
on_x86 = pytest.mark.skipif(not host().is_x86, reason="other processors keep denormals")


def ones(*shape):
    return np.ones(shape, np.float32)


@on_x86
@pytest.mark.parametrize("threads", [1, 2])
@pytest.mark.parametrize("groups", [1, 32])
def test_a_convolution_flushes_on_every_thread_and_restores_the_callers_mode(groups, threads):
    def network(x, w):
        return dml.activation_sigmoid(y := dml.convolution(x, w, group_count=groups)), y

    x, w = ones(2, 32, 64, 64), ones(32, 32 // groups, 3, 3)
    model = build(dml.Device("cpu", threads=threads), network, x, w)
    assert not model(x * TINY, w)[1].any()
    assert not model(x, w * TINY)[1].any()
    assert (TINY * np.float32(2)).view(np.uint32) == 2 * TINY.view(np.uint32) > 0


@on_x86
def test_softmax_gives_no_denormal_shares():
    shares = run("cpu", dml.activation_soft_max, np.float32([[0, -80, -90, -np.inf]]))
    np.testing.assert_allclose(shares, [[1, np.exp(-80), 0, 0]], rtol=1e-6)


@pytest.mark.parametrize(
    "network",
    [lambda x: x * 2 - x, lambda x: dml.reduce_max(x, [1]), lambda x: dml.reduce_mean(x, [1])],
)
def test_other_kernels_keep_them(network):
    assert (run("cpu", network, ones(3, 4) * TINY) == TINY).all()


@pytest.mark.parametrize(
    ("network", "right"),
    [
        (lambda x, y: dml.matmul(dml.log(x), y), 4 * np.log(float(TINY))),
        (lambda x, y: dml.log(dml.matmul(x, y)), np.log(4 * float(TINY))),
        (lambda x, y: dml.matmul(x, y) / x, 4),
        (lambda x, y: dml.sqrt(dml.matmul(x, y)), np.sqrt(4 * float(TINY))),
        (lambda x, y: dml.matmul(x, y) / (x + TINY), 2),
        (lambda x, y: dml.reduce_sum(y * dml.log(x), [1]), 4 * np.log(float(TINY))),
    ],
)
def test_a_kernel_that_would_magnify_them_keeps_them(network, right):
    result = run("cpu", network, ones(4, 4) * TINY, ones(4, 4))
    assert_close(result, np.full(result.shape, right))


def test_the_logarithm_of_a_denormal_share_is_finite():
    result = run("cpu", lambda x: dml.log(dml.activation_soft_max(x)), np.float32([[0, -90]]))
    assert_close(result, [[0, -90]])


def test_shares_are_kept_for_a_later_kernel_that_magnifies_them():
    def likelihood(x):
        return dml.log(dml.gather_elements(dml.activation_soft_max(x), np.int32([[1]] * 4), 1))

    def renormalized(x):
        shares = dml.activation_soft_max(x)[:, 1::2]
        return shares / dml.reduce_sum(shares, [1], keepdims=True)

    x = np.float32([[0, -90] * 32] * 4)
    run("cpu", lambda x: dml.activation_soft_max(x) + 0, x)  # The cache must not confuse the two.
    assert_close(run("cpu", likelihood, x), np.full((4, 1), -90 - np.log(32)))
    assert_close(run("cpu", renormalized, x), np.full((4, 32), 1 / 32))


@on_x86
def test_a_normalisation_after_a_product_does_not_stop_it_flushing():
    def network(x, w):
        return (y := dml.matmul(x, w)), dml.layer_normalization(y)

    assert not run("cpu", network, ones(4, 40) * TINY, ones(40, 40))[0].any()


def test_float64_keeps_its_own():
    x = np.full((4, 4), 1e-310)
    np.testing.assert_array_equal(run("cpu", dml.matmul, x, np.eye(4)), x)


def test_halfs_denormals_pass_through_a_product_whole():
    x = np.arange(1024, dtype=np.uint16).view(np.float16).reshape(32, 32)
    np.testing.assert_array_equal(run("cpu", dml.matmul, x, np.eye(32, dtype=np.float16)), x)
