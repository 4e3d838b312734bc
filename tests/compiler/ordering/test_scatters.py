import numpy as np
import pytest

import graphdsl as dml
from graphdsl.backends.cpu.contraction.ranking import CpuTarget
from graphdsl.compiler.plan import UpdateKernel
from graphdsl.ir.evaluation import evaluate
from graphdsl.ir.shapes import extents, volume
from tests.support import TARGETS, assert_close, build, deferred, noise, planned_kernels, run

UFUNCS = {"add": np.add, "multiply": np.multiply, "max": np.maximum, "min": np.minimum}
KINDS = [("add", "int32"), ("none", "float16"), ("max", "float32"), ("min", "uint8")]
KINDS += [("multiply", "int64"), ("add", "bool"), ("add", "float64")]


@pytest.fixture
def sorting_device(compiling_device, monkeypatch):
    """A device that sorts scatters. The CPU's real threads would show a race."""
    if compiling_device.name != "cpu":
        return compiling_device
    monkeypatch.setattr(CpuTarget, "sorts_scatters", True)
    return dml.Device("cpu", threads=3)


def places(size, *shape):
    """Indices with runs of one, of a few, and of several blocks. Some are outside."""
    random = np.random.default_rng(0)
    return np.where(random.random(shape) < 0.4, 1, random.integers(-size - 9, size + 9, shape))


def in_order(x, where, updates, reduction):
    """`x` with `updates` made one by one at `where`, which has an array for each axis."""
    inside = np.all([(-size <= i) & (i < size) for i, size in zip(where, x.shape, strict=False)], 0)
    result, where = x.copy(), tuple(i[inside] for i in where)
    if reduction == "none":
        result[where] = updates[inside]
    else:
        with np.errstate(invalid="ignore"):
            UFUNCS[reduction].at(result, where, updates[inside])
    return result


@pytest.mark.parametrize(("reduction", "dtype"), deferred(pytest.mark.slow, KINDS, keep=KINDS[:1]))
@pytest.mark.slow_on("cuda-sim")
def test_sorted_steps_give_what_steps_in_order_do(sorting_device, reduction, dtype):
    x, updates = ((abs(noise(n, 2)) * 30 // 2 * 2 + 1).astype(dtype) for n in (200, 4500))
    indices = places(200, 4500, 2)
    if dtype == "bool":
        x, updates = noise(200, 2) > 1, noise(4500, 2) > 2
    elif reduction == "max":
        updates[::700] = np.nan
    result = run(
        sorting_device,
        lambda *xs: dml.scatter_elements(*xs, 0, reduction, "ignore"),
        *(x, indices, updates),
    )
    columns = np.broadcast_to([0, 1], indices.shape)
    np.testing.assert_array_equal(result, in_order(x, (indices, columns), updates, reduction))


@pytest.mark.slow_on("cuda-sim")
def test_one_model_scatters_slices_at_any_size(sorting_device):
    def network(x, indices, updates):
        return dml.scatter_nd(x, indices.astype("int32"), updates, "add", "ignore")

    model = build(sorting_device, network, ["M", 20, 3], [2, "N", 2], [2, "N", 3])
    for rows, count in [(5, 0), (5, 2047), (0, 2048), (1, 2048), (30, 2600)]:
        x, indices, updates = noise(rows, 20, 3), places(20, 2, count, 2), noise(2, count, 3)
        expected = in_order(x.astype(float), np.moveaxis(indices, 2, 0), updates, "add")
        assert_close(model(x, indices.astype("float32"), updates), expected)


@pytest.mark.slow
def test_a_sorted_scatter_reports_an_index_outside_and_keeps_negative_zero(sorting_device):
    x, indices, updates = -np.zeros(3), np.zeros(5000, int), -np.zeros(5000)
    model = build(
        sorting_device, lambda *xs: dml.scatter_elements(*xs, 0, "add"), x, indices, updates
    )
    assert np.signbit(model(x, indices, updates)).all()
    indices[4321] = 3
    with pytest.raises(dml.GraphDSLError, match="scatter_elements"):
        model(x, indices, updates)


@pytest.mark.parametrize("length", [2**22, "N"])
def test_no_thread_of_a_gpu_takes_many_of_a_scatters_steps(length):
    builder = dml.GraphBuilder("reference")
    indices = builder.input("indices", [length], "int64")
    x, updates = builder.input("x", [1000]), builder.input("updates", [length])
    builder.output("y", dml.scatter_elements(x, indices, updates, 0, "add"))
    for kernel in planned_kernels(builder, TARGETS["cuda"]):
        sizes = dict.fromkeys(kernel.symbols, 2**22)
        if isinstance(kernel, UpdateKernel) and evaluate(volume(extents(kernel.axes)), sizes):
            assert evaluate(volume(extents(kernel.over)), sizes) <= 2**13
    assert len(planned_kernels(builder, TARGETS["cpu"])) == 2
