import numpy as np
import pytest

import graphdsl as dml
from tests.support import assert_close, build, noise, run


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
    for length in (0, 1, 37, 1024, 2049):
        assert_close(model(noise(length)), noise(length).astype(np.float64).cumsum())


@pytest.mark.slow_on("cuda-sim")
def test_long_running_totals_carry_from_block_to_block(device):
    x = np.random.default_rng(0).integers(-(2**31), 2**31, (2100, 3), np.int32) | 1

    def network(x):
        backwards = dml.cumulative_summation(x, 0, dml.AxisDirection.DECREASING, True)
        return backwards, dml.cumulative_product(x.T, 1)

    backwards, products = run(device, network, x)
    np.testing.assert_array_equal(backwards, x[::-1].cumsum(0, x.dtype)[::-1] - x)
    np.testing.assert_array_equal(products, x.T.cumprod(1, x.dtype))


def test_a_long_running_sum_stays_accurate_and_never_falls():
    x = abs(noise(3_000_000)) * (noise(3_000_000) > 0)
    totals = run("cpu", lambda x: dml.cumulative_summation(x, 0), x)
    assert_close(totals, x.cumsum(dtype=np.float64))
    assert (np.diff(totals) >= 0).all()


def test_a_running_product_that_reaches_zero_stays_there():
    x = np.float32([0, *[10] * 3000])
    assert not run("cpu", lambda x: dml.cumulative_product(x, 0), x).any()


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
    ("declare", "message"),
    [
        (lambda x, i: dml.scatter_elements(x, x, x), "must be integers"),
        (lambda x, i: dml.scatter_elements(x, i, x[:2]), "must be alike"),
        (lambda x, i: dml.scatter_elements(x, i, x, 0, "mean"), "reduction must be"),
        (lambda x, i: dml.scatter_nd(x, i, x), "last axis of the indices"),
    ],
)
def test_bad_arguments_are_named(declare, message):
    with pytest.raises(dml.GraphDSLError, match=message):
        build("reference", declare, noise(3, 3), np.zeros((3, 3), np.int64))
