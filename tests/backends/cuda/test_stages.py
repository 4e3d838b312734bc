"""Models of several stages on CUDA: their weights, and CuPy's arrays and streams."""

import numpy as np
import pytest
from ml_dtypes import bfloat16

import graphdsl as dml
from graphdsl.backends.cuda.runner import CudaRunner
from graphdsl.runtime.model import engine_of
from tests import staged
from tests.support import assert_close, noise


def test_a_weight_is_uploaded_and_packed_once_for_all_stages(cuda_device, monkeypatch):
    uploads, upload = [], CudaRunner.upload
    monkeypatch.setattr(CudaRunner, "upload", lambda *x: uploads.append(x[1].shape) or upload(*x))
    builder, matrix, bias = dml.GraphBuilder(cuda_device), noise(64, 64) / 8, noise(64)
    x, w = builder.input("x", [32, 64]), builder.weight("w", matrix)
    y = dml.cond(x[0, 0] > 0, lambda: x @ w + builder.weight("b", bias), lambda: -(x @ w))
    builder.output("y", y @ w)
    model = builder.build()
    assert sorted(x for x in uploads if x) == [(64,), (64, 64)]
    held = {id(x) for weights in engine_of(model)._prepared.values() for x in weights}
    assert len(held) == 2
    x = abs(noise(32, 64))
    assert_close(model(x), (x @ matrix + bias) @ matrix)
    assert_close(model(-x), x @ matrix @ matrix)


@pytest.mark.parametrize(
    "network", [staged.branch, staged.growing, staged.passed_on, staged.nested]
)
def test_host_arrays_gpu_arrays_and_a_callers_stream_agree(cupy_device, network):
    import cupy

    reference = staged.declare(network).build()
    context = staged.declare(network, cupy_device).build().create_context()
    stream = cupy.cuda.Stream(non_blocking=True)
    for feed in staged.FEEDS[::2] * 2:
        on_gpu = {name: cupy.asarray(x) for name, x in feed.items()}
        runs = context.run(feed), context.run(on_gpu), context.run(on_gpu, stream=stream)
        stream.synchronize()
        for kind, results in zip([np.ndarray, cupy.ndarray, cupy.ndarray], runs, strict=True):
            for name, expected in reference.run(feed).items():
                assert (type(results[name]), results[name].shape) == (kind, expected.shape)
                assert_close(cupy.asnumpy(results[name]), expected)


def test_bools_and_bfloat16_pass_between_stages(cuda_device):
    def network(builder, x, n):
        def step(value, row):
            total, seen = value
            return (total + row, seen | (row > 2)), total

        (total, seen), totals = dml.scan(step, (x[0], x[0] > 2), x)
        return dml.cond(seen.all(), lambda: total, lambda: -total), seen, totals

    x = np.array([[1, 2, 3, 4], [0, 3, 0, 1]], bfloat16)
    total, seen, totals = staged.declare(network, cuda_device, "bfloat16").build()(x, 0)
    assert total.tolist() == [-2, -7, -6, -9]
    assert seen.tolist() == [False, True, True, True]
    assert (totals.dtype, totals.tolist()) == (bfloat16, [[1, 2, 3, 4], [2, 4, 6, 8]])


def test_a_wild_index_in_an_early_stage_fails_its_own_run(cupy_device):
    import cupy

    def network(builder, x, n):
        return [x[: dml.size_from((x[n] > 0).sum())]]

    context = staged.declare(network, cupy_device).build().create_context()
    x, stream = cupy.asarray(np.eye(4, dtype="float32")), cupy.cuda.Stream(non_blocking=True)
    for options in ({}, {"stream": stream}):
        with pytest.raises(dml.IndexRangeError):
            context.run({"x": x, "n": cupy.asarray(np.array(9))}, **options)
        assert context.run({"x": x, "n": cupy.asarray(np.array(2))}, **options)["y0"].shape == (
            1,
            4,
        )
    stream.synchronize()
