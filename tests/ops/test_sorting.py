import numpy as np
import pytest

import graphdsl as dml
from graphdsl.ir.tensor import bfloat16, is_float
from tests.ops.checks import declare, refused
from tests.support import assert_close, build, in_turn, noise, run

UP, DOWN = dml.AxisDirection.INCREASING, dml.AxisDirection.DECREASING
TYPES = ["float32", "int64", "float16", bfloat16(), "float64", "bool"]
TYPES += ["int8", "uint8", "int16", "uint16", "int32", "uint32", "uint64"]


def awkward(dtype, *shape):
    """Any bit patterns of a type, with its extremes, and with many ties."""
    dtype, random = np.dtype(dtype), np.random.default_rng(0)
    if dtype.kind == "b":
        return random.random(shape) < 0.5
    pool = random.integers(0, 256, 200 * dtype.itemsize, np.uint8).view(dtype)
    if is_float(dtype):
        ends = np.array([0.0, -0.0, np.inf, -np.inf, np.nan, -np.nan]).astype(dtype)
    else:
        ends = np.array([0, 1, np.iinfo(dtype).min, np.iinfo(dtype).max], dtype)
    denormals = np.arange(1, 3, dtype=f"u{dtype.itemsize}").view(dtype)
    return random.choice(np.concatenate([pool, *[ends, denormals] * 10]), shape)


def widened(x):
    with np.errstate(invalid="ignore"):
        return x.astype(np.float64) if is_float(x.dtype) else x


def stable_order(x, axis, direction):
    ranks = np.unique(widened(x), return_inverse=True)[1].reshape(x.shape)
    return np.argsort(ranks if direction is UP else -ranks, axis, kind="stable")


def assert_first_in_order(results, x, axis, k, direction):
    expected = stable_order(x, axis, direction).take(np.arange(k), axis)
    np.testing.assert_array_equal(results[1], expected)
    assert results[0].dtype == x.dtype
    np.testing.assert_array_equal(
        widened(results[0]), widened(np.take_along_axis(x, expected, axis))
    )


@pytest.mark.parametrize(
    ("dtype", "length", "direction"),
    [
        pytest.param(
            dtype,
            length,
            [UP, DOWN][(number + (length > 100)) % 2],
            marks=[pytest.mark.slow]
            if number > 1
            else [pytest.mark.slow_on("cuda-sim")] * (number > 0),
        )
        for number, dtype in enumerate(TYPES)
        for length in (77, 200)
    ],
    ids=str,
)
def test_every_type_sorts_stably_with_nan_as_largest(device, dtype, length, direction):
    x = awkward(dtype, 2, length)
    results = run(device, lambda x: dml.top_k(x, 1, length, direction), x)
    assert_first_in_order(results, x, 1, length, direction)


@pytest.mark.parametrize(("axis", "direction"), [(0, UP), (1, DOWN), (-1, UP)])
def test_sort_and_argsort_take_any_axis(device, axis, direction):
    x = awkward("float32", 5, 1, 9)
    results = run(
        device, lambda x: (dml.sort(x, axis, direction), dml.argsort(x, axis, direction)), x
    )
    assert_first_in_order(results, x, axis, x.shape[axis], direction)


@pytest.mark.slow_on("cuda-sim")
def test_one_model_sorts_any_length(device):
    model = build(device, lambda x: dml.argsort(x.astype("int8"), 0), ["N", "M"])
    for shape in [(0, 2), (1, 1), (192, 3), (193, 3), (300, 0), (2049, 2)]:
        x = awkward("int8", *shape)
        np.testing.assert_array_equal(model(x.astype("float32")), stable_order(x, 0, UP))


@pytest.mark.slow_on("cuda-sim")
def test_top_k_takes_a_symbolic_length_and_count(device):
    def network(x, like):
        return dml.top_k(x.astype("int8"), 1, like.shape[0])

    model = build(device, network, [2, "N"], ["K"])
    for length, k in [(0, 0), (5, 0), (5, 5), (47, 2), (250, 250), (3333, 7)]:
        x = awkward("int8", 2, length)
        assert_first_in_order(model(x.astype("float32"), noise(k)), x, 1, k, DOWN)


@pytest.mark.parametrize("k", [10, 300_000])
def test_a_long_row_gives_the_same_order_on_any_number_of_threads(k):
    x = np.round(noise(300_000), 2)
    for threads in (1, 3):
        results = run(dml.Device("cpu", threads=threads), lambda x: dml.top_k(x, 0, k), x)
        assert_first_in_order(results, x, 0, k, DOWN)


def test_weights_are_sorted_when_they_are_bound(compiling_device):
    builder, x = dml.GraphBuilder(compiling_device), awkward("uint8", 300)
    np.testing.assert_array_equal(dml.sort(builder.weight("w", x)).eval(), np.sort(x))


def test_bad_arguments_are_named():
    with pytest.raises(dml.ArgumentTypeError, match=r"x = np.sort\(x\)"):
        declare([3]).sort()
    with refused(dml.ShapeError, "top_k", "has no 5 values"):
        dml.top_k(declare([3]), 0, 5)
    with refused(dml.ShapeError, "sort", "too long to sort"):
        dml.sort(declare([2**32]))
    with refused(dml.ArgumentTypeError, "argsort", "integer type"):
        dml.argsort(declare([3]), index_type="float32")


@pytest.mark.parametrize(
    ("direction", "length", "k"),
    in_turn(
        pytest.mark.slow_on("cuda-sim"),
        dml.AxisDirection,
        [(1, 1), (9, 9), (9, 0), (700, 5), (258, 3)],
    ),
)
def test_top_k_is_a_stable_sort_cut_short(device, length, k, direction):
    x = np.round(noise(length, 2) * 2)
    x[length // 2, 1] = np.nan
    keys = np.nan_to_num(x, nan=np.inf) * (1 if direction.name == "INCREASING" else -1)
    expected = np.argsort(keys, 0, kind="stable")[:k]
    values, indices = run(device, lambda x: dml.top_k(x, 0, k, direction), x)
    np.testing.assert_array_equal(indices, expected)
    np.testing.assert_array_equal(values, np.take_along_axis(x, expected, 0))


def test_top_k_of_a_symbolic_axis_checks_its_length(device):
    model = build(device, lambda x: dml.top_k(x, -1, 3).values, [2, "N"])
    assert_close(model(noise(2, 20)), -np.sort(-noise(2, 20))[:, :3])
    with pytest.raises(dml.ShapeError, match="has no 3 values"):
        model(noise(2, 2))


def test_top_k_refuses_indices_that_would_wrap_round():
    model = build("reference", lambda x: dml.top_k(x, 0, 1, index_type="uint8").indices, ["N"])
    assert model(np.arange(256.0)) == 255
    with pytest.raises(dml.ShapeError, match="do not fit in uint8"):
        model(np.arange(257.0))


def test_top_k_of_a_short_slice_takes_as_few_steps_as_that_of_a_short_axis():
    def network(x):
        return dml.top_k(x[:, :5], 1, 2).values

    x = noise(3, 9)
    symbolic, known = (build("cpu", network, [3, width]) for width in ("W", 9))
    assert len(symbolic.kernels) == len(known.kernels)
    np.testing.assert_array_equal(symbolic(x), np.sort(x[:, :5])[:, :2:-1])


@pytest.mark.slow
@pytest.mark.parametrize("length", [1003, "N"])
def test_top_k_of_wide_keys_in_many_rows_takes_groups_within_groups(compiling_device, length):
    builder, x = dml.GraphBuilder(compiling_device), awkward("float64", 64, 1003)
    values, indices = dml.top_k(builder.input("x", [64, length], x.dtype), 1, 5)
    assert_first_in_order(builder.build(outputs=[values, indices])(x), x, 1, 5, DOWN)
