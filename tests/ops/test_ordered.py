import numpy as np
import pytest

import graphdsl as dml
from tests.support import assert_close, build, in_turn, noise, run


@pytest.mark.parametrize("axis", [0, 1, -1])
def test_running_sums_and_products_go_either_way(device, axis):
    x = noise(3, 5, 9)

    def network(x):
        backwards = dml.cumulative_summation(x, axis, dml.AxisDirection.DECREASING, True)
        return dml.cumulative_summation(x, axis), backwards, dml.cumulative_product(x, axis)

    forwards, backwards, products = run(device, network, x)
    exact = x.astype(np.float64)
    assert_close(forwards, exact.cumsum(axis))
    assert_close(backwards, exact.sum(axis, keepdims=True) - exact.cumsum(axis))
    assert_close(products, exact.cumprod(axis))


def test_a_running_sum_takes_any_length(device):
    model = build(device, lambda x: dml.cumulative_summation(x, 0), ["N"])
    for length in (0, 1, 37):
        assert_close(model(noise(length)), noise(length).astype(np.float64).cumsum())


@pytest.mark.parametrize(
    ("reduction", "combine"),
    [
        ("none", lambda old, new: new),
        ("add", np.add),
        ("multiply", np.multiply),
        ("max", np.maximum),
    ],
)
def test_scatters_apply_repeated_indices_in_order_and_can_ignore_those_outside(
    device, reduction, combine
):
    x, updates, rows = noise(4, 11), noise(6, 9), noise(6, 11)
    indices = np.random.default_rng(0).integers(-6, 6, (6, 9))

    def network(x, indices, updates, rows):
        y = x * 2
        whole_rows = dml.scatter_nd(y, indices[:, :1], rows, reduction, "ignore")
        return dml.scatter_elements(y, indices, updates, 0, reduction, "ignore"), whole_rows, y

    elements, whole_rows = x * 2, x * 2
    for (row, column), index in np.ndenumerate(indices):
        if -4 <= index < 4:
            elements[index, column] = combine(elements[index, column], updates[row, column])
            if column == 0:
                whole_rows[index] = combine(whole_rows[index], rows[row])
    results = run(device, network, x, indices, updates, rows)
    for result, expected in zip(results, [elements, whole_rows, x * 2], strict=True):
        assert_close(result, expected)


def test_a_scatter_may_take_its_updates_from_its_input(device):
    x, indices = noise(5), np.array([[1], [2], [3], [4], [0]])
    assert_close(
        run(device, lambda x, i: dml.scatter_nd(y := -x, i, y), x, indices), np.roll(-x, 1)
    )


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


@pytest.mark.parametrize(
    ("declare", "message"),
    [
        (lambda x, i: dml.scatter_elements(x, x, x), "must be integers"),
        (lambda x, i: dml.scatter_elements(x, i, x[:2]), "must be alike"),
        (lambda x, i: dml.scatter_elements(x, i, x, 0, "mean"), "reduction must be"),
        (lambda x, i: dml.scatter_nd(x, i, x), "last axis of the indices"),
        (lambda x, i: dml.top_k(x, 0, 5), "has no 5 values"),
    ],
)
def test_bad_arguments_are_named(declare, message):
    with pytest.raises(dml.GraphDSLError, match=message):
        build("reference", declare, noise(3, 3), np.zeros((3, 3), np.int64))


def test_top_k_of_a_short_slice_takes_as_few_steps_as_that_of_a_short_axis():
    def network(x):
        return dml.top_k(x[:, :5], 1, 2).values

    x = noise(3, 9)
    symbolic, known = (build("cpu", network, [3, width]) for width in ("W", 9))
    assert len(symbolic.kernels) == len(known.kernels)
    np.testing.assert_array_equal(symbolic(x), np.sort(x[:, :5])[:, :2:-1])
