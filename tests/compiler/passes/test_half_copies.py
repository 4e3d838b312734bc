"""A float32 operand that many blocks would round to half is rounded once."""

import numpy as np
import pytest

import graphdsl as dml
from graphdsl.backends.cuda.codegen.tiling import CudaTarget
from graphdsl.backends.cuda.simulator import SIMULATED_CARD
from graphdsl.compiler.passes import half_copies
from tests.support import build, noise, planned_kernels


def kinds(network, shape, precision="float16"):
    builder = dml.GraphBuilder("reference")
    builder.output("y", network(builder.input("x", shape)))
    return [x.kind for x in planned_kernels(builder, CudaTarget(SIMULATED_CARD, precision))]


def widen(x):
    return x @ noise(x.shape[-1], 1024) + x[:, :1]


def attend(x):
    return dml.attention(x[0], x[1], x[2])


def test_an_input_is_copied_only_where_that_saves_more_than_a_launch():
    assert kinds(widen, [16384, 256]) == ["map", "contract"]
    assert kinds(widen, [128, 256]) == kinds(widen, [16384, 256], "tf32") == ["contract"]
    assert kinds(lambda x: x @ noise(256, 64), [10**6, 256]) == ["contract"]
    assert kinds(attend, [3, 12, 4096, 64]) == ["map", "attention"]


def test_a_cache_is_not_copied_for_what_may_be_one_token():
    builder = dml.GraphBuilder("reference")
    query, cache = builder.input("q", [12, "L", 64]), builder.input("cache", [12, 10**5, 64])
    builder.output("y", dml.attention(query, cache, cache))
    assert planned_kernels(builder, CudaTarget(SIMULATED_CARD, "float16"))[0].kind == "attention"


@pytest.mark.slow_on("cuda-sim")
@pytest.mark.parametrize(("network", "shape"), [(widen, (20, 24)), (attend, (3, 2, 200, 16))])
def test_a_copy_changes_no_bit(cuda_device, monkeypatch, network, shape):
    x = noise(*shape)
    plain = build(cuda_device, network, x, precision="float16")
    monkeypatch.setattr(half_copies, "_BYTES_IN_LAUNCH", 0)
    copying = build(cuda_device, network, x, precision="float16")
    assert len(copying.kernels) == len(plain.kernels) + 1
    np.testing.assert_array_equal(copying(x), plain(x))
    assert dml.check(copying).ok
