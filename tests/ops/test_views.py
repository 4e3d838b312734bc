import re

import numpy as np
import pytest

import graphdsl as dml
from graphdsl.ir.scalar import loads
from tests.ops.checks import assert_same, declare, refused
from tests.support import build, graph_of, noise, run


def test_a_reshaped_input_is_a_copy(device):
    x = noise(2, 6)
    result = build(device, lambda x: x.reshape(3, -1), x)(x)
    assert_same(result, x.reshape(3, 4))
    assert not np.shares_memory(result, x)


def test_a_value_and_its_view_can_both_be_outputs(device):
    x = noise(2, 3, 4)
    whole, flat = run(device, lambda x: (y := abs(x), y.reshape(-1)), x)
    assert_same(whole, abs(x))
    assert_same(flat, abs(x).ravel())


def test_reshapes_and_transposes_compose(device):
    def network(x):
        return x.transpose(2, 0, -2).reshape(6, 1, 10).transpose().reshape((4, 15))

    x = noise(3, 4, 5)
    assert_same(run(device, network, x), network(x))


def test_a_reshape_can_merge_a_symbolic_axis(device):
    model = build(device, lambda x: x.reshape(50, 12 * x.shape[1], 64), [50, "N", 12, 64])
    for n in (1, 3, 0):
        assert_same(model(noise(50, n, 12, 64)), noise(50, n, 12, 64).reshape(50, 12 * n, 64))


def test_a_symbolic_reshape_must_divide_exactly(device):
    model = build(device, lambda x: x.reshape(-1, 4).transpose(), ["N", 6])
    assert_same(model(noise(6, 6)), noise(6, 6).reshape(-1, 4).T)
    with refused(dml.ShapeError, "reshape", "[N, 6] cannot be reshaped", "N = 3"):
        model(noise(3, 6))


@pytest.mark.parametrize(
    ("shape", "target"), [((), (1, 1)), ((1, 1), ()), ((6, 0), (2, -1, 4)), ((0, 1, 0), (4, 0))]
)
def test_scalars_and_empty_tensors_reshape(device, shape, target):
    x = noise(*shape)
    assert_same(run(device, lambda x: x.reshape(target), x), x.reshape(target))


def test_shapes_and_orders_may_be_arrays():
    assert declare([6]).reshape(np.array([2, 3])).transpose(np.array([1, 0])).shape == (3, 2)


def test_two_negative_sizes_do_not_cancel():
    x, y = declare(["N"], ["M"])
    size = y.shape[0] - 3
    with refused(dml.ShapeError, "reshape", "N = 4", "M = 1"):
        x.reshape(size, size).eval({"x0": noise(4), "x1": noise(1)})


def test_reinterpret_views_the_packed_buffer_of_its_producer(device):
    x = noise(3, 4)
    result = run(
        device, lambda x: dml.reinterpret(-x.transpose(), dml.FLOAT32, [2, 3, 4], [0, 2, 1]), x
    )
    assert_same(result, np.lib.stride_tricks.as_strided(-x.T.ravel(), [2, 3, 4], [0, 8, 4]))


def test_a_reinterpret_of_a_reinterpret_views_the_original(device):
    def network(x):
        return dml.reinterpret(dml.reinterpret(x, dml.UINT8, [2], [3]), dml.FLOAT32, [6], None)

    assert_same(run(device, network, noise(2, 3)), noise(2, 3).ravel())


def test_reinterpret_views_the_buffer_bound_to_a_strided_input(device):
    builder = dml.GraphBuilder(device)
    x = dml.input_tensor(builder, 0, dml.TensorDesc(dml.FLOAT32, [2, 3], [1, 2]))
    model = builder.build(outputs=[dml.reinterpret(x, dml.FLOAT32, [2, 3], None) - x])
    assert model(np.arange(6)).tolist() == [[0, -1, -2], [2, 1, 0]]


@pytest.mark.parametrize(
    ("old", "new"),
    [
        ("float32", "int32"),
        ("uint8", "float32"),
        ("float64", "int16"),
        ("float16", "uint32"),
        ("int64", "float16"),
    ],
)
def test_a_new_type_is_a_bit_cast(device, old, new):
    x = noise(16, dtype="float16").view(old)
    expected = x.view(new)
    assert_same(run(device, lambda x: dml.reinterpret(x, new, expected.shape, None), x), expected)


@pytest.mark.parametrize(("old", "new"), [("float16", "uint16"), ("uint16", "float16")])
def test_a_bit_cast_keeps_the_bits_of_a_half_nan(device, old, new):
    bits = np.uint16([0x7C01, 0xFE55, 0x7FFF])
    result = run(device, lambda x: dml.reinterpret(x, new, [3], None), bits.view(old))
    assert_same(result.view(np.uint16), bits)


def test_folding_keeps_the_bits_of_every_half():
    """On Arm, NumPy would quiet the signalling NaNs."""
    bits, builder = np.arange(2**16, dtype=np.uint16), dml.GraphBuilder("cpu")
    halves = dml.reinterpret(builder.constant(bits), "float16", [2**16], None)
    assert_same(halves[::-1].eval().view(np.uint16), bits[::-1])


def test_a_symbolic_view_cannot_step_backwards():
    x = declare(["N"])
    with refused(dml.ShapeError, "reinterpret", "negative", "N = 2"):
        dml.reinterpret(x, dml.FLOAT32, [2], [x.shape[0] - 3]).eval(noise(2))


def test_a_view_describes_its_strides():
    desc = dml.reinterpret(declare([6]), dml.INT32, [2, 3], [1, 2]).get_output_desc()
    assert (desc.data_type, desc.sizes, desc.strides) == (dml.INT32, [2, 3], [1, 2])


@pytest.mark.parametrize(
    ("network", "phrase"),
    [
        (lambda x: x.reshape(4, -1), "[2, 3] cannot be reshaped to [4, -1]"),
        (lambda x: x.reshape(-1, -1), "cannot be reshaped"),
        (lambda x: x.reshape(-2, -3), "cannot be reshaped"),
        (lambda x: x.reshape(0, -1), "cannot be reshaped"),
        (lambda x: x.reshape(2.0, 3), "must be an integer"),
        (lambda x: x.transpose(0), "every axis of [2, 3]"),
        (lambda x: x.transpose(0, 0), "twice"),
        (lambda x: dml.reinterpret(x, dml.FLOAT64, [4], None), "32 bytes"),
        (lambda x: dml.reinterpret(x, dml.FLOAT32, [2, 3], [4, 1]), "28 bytes"),
        (lambda x: dml.reinterpret(x, dml.FLOAT32, [2, 3], [1]), "need 2 strides"),
        (lambda x: dml.reinterpret(x, dml.UNKNOWN, [6], None), "UNKNOWN"),
    ],
)
def test_impossible_views_are_refused(network, phrase):
    with refused(dml.GraphDSLError, "test_views.py", phrase):
        network(declare([2, 3]))


@pytest.mark.parametrize(
    ("order", "blocks", "axes"),
    [
        ("DEPTH_COLUMN_ROW", (2, 2, 3), (0, 3, 4, 1, 5, 2)),
        ("COLUMN_ROW_DEPTH", (3, 2, 2), (0, 1, 4, 2, 5, 3)),
    ],
)
def test_depth_and_space_trade_places(device, order, blocks, axes):
    deep, order = noise(2, 12, 3, 5), dml.DepthSpaceOrder[order]
    wide = deep.reshape(2, *blocks, 3, 5).transpose(axes).reshape(2, 3, 6, 10)

    def network(deep, wide):
        return dml.depth_to_space(deep, 2, order), dml.space_to_depth(wide, 2, order)

    widened, deepened = build(device, network, ["N", 12, "H", "W"], ["N", 3, "Y", "X"])(deep, wide)
    assert_same(widened, wide)
    assert_same(deepened, deep)


def test_broadcast_to_stretches_only_ones(device):
    x = noise(3, 1)
    result = run(device, lambda x: dml.broadcast_to(x, [2, 3, 4]), x)
    assert_same(result, np.broadcast_to(x, (2, 3, 4)))
    with refused(dml.ShapeError, "[3, 2] does not broadcast to [3, 4]"):
        dml.broadcast_to(declare([3, 2]), [3, 4])


@pytest.mark.parametrize(
    "network",
    [
        lambda x: x[:, 1:, 1:].reshape(-1, x.shape[1] - 1, x.shape[2] - 1),
        lambda x: x[:, 1:].reshape(x.shape[0], 1, x.shape[1] - 1, x.shape[2]),
        lambda x: x[:4].reshape(2, 2, *x.shape[1:]),
    ],
)
def test_reshaping_a_slice_divides_by_no_symbolic_size(network):
    builder = dml.GraphBuilder("cpu")
    builder.output("y", network(builder.input("x", ["N", "H", "W"])))
    (load,) = loads(graph_of(builder).primitives[-1].value)
    assert not any(re.search(r"(//|%) ?\(?(m..\()?[NHW]", str(index)) for index in load.indices)
    model = builder.build()
    for x in (noise(5, 3, 4), noise(4, 2, 2)):
        assert_same(model(x), network(x))
