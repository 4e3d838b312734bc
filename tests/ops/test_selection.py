import numpy as np
import pytest

import graphdsl as dml
from tests.ops.checks import assert_same, declare, refused
from tests.support import build, noise, run

pytestmark = pytest.mark.slow_on("cuda-sim")

ODD = [0.0, -0.0, np.nan, 1e-45, -np.inf, 2, -np.nan, 2, 0.0, np.inf]


def few_values(*shape, high=4, dtype=np.int32):
    return np.random.default_rng([high, *shape]).integers(-1, high, shape).astype(dtype)


def symbolic(device, network, shape, dtype):
    builder = dml.GraphBuilder(device)
    results = network(builder.input("x", shape, dtype))
    return builder.build(outputs=list(results) if isinstance(results, tuple) else [results])


def expected_unique(x, axis=None, is_sorted=True, equal_nan=True):
    values, firsts, inverse, counts = np.unique(x, True, True, True, axis, equal_nan=equal_nan)
    order = np.arange(len(firsts)) if is_sorted else np.argsort(firsts)
    inverse = np.argsort(order)[inverse.ravel()]
    return values.take(order, axis or 0), firsts[order], inverse, counts[order]


def assert_all_same(results, expected):
    for result, wanted in zip(results, expected, strict=True):
        assert_same(result, wanted)


def test_non_zero_lists_coordinates_in_order_at_any_size(device):
    model = symbolic(device, dml.non_zero, ["A", 3, "B"], "int32")
    dense = [few_values(*x) for x in [(2, 3, 5), (1, 3, 1), (0, 3, 4), (2, 3, 0), (7, 3, 1601)]]
    sparse = (noise(5, 3, 64) > 2).astype(np.int32)
    for x in [*dense, sparse, sparse * 0, sparse * 0 + 1]:
        assert_same(model(x), np.array(np.nonzero(x)))


@pytest.mark.parametrize("dtype", ["float32", "float16", "float64", "bool"])
def test_non_zero_finds_nan_and_denormals_but_neither_zero(device, dtype):
    x = np.array(ODD).astype(dtype)
    assert_same(build(device, dml.non_zero, x)(x), np.array(np.nonzero(x)))


def test_non_zero_of_a_scalar_or_of_nothing(device):
    one, nothing = np.array(3, np.float32), noise(2, 0)
    assert build(device, dml.non_zero, one)(one).shape == (0, 1)
    assert build(device, dml.non_zero, nothing)(nothing).shape == (2, 0)


def test_the_records_are_whole():
    x = few_values(4, 5)
    assert_same(run("reference", dml.non_zero, x), np.array(np.nonzero(x)))
    results = run("reference", lambda x: dml.unique(x, 1, False), x[:2] // 2)
    assert_all_same(results, expected_unique(x[:2] // 2, 1, False))


@pytest.mark.slow_on("cpu")
@pytest.mark.parametrize("is_sorted", [True, False])
def test_unique_of_any_length(device, is_sorted):
    model = symbolic(device, lambda x: dml.unique(x, sorted=is_sorted), ["N", 2], "int16")
    for length, high in [(0, 4), (1, 0), (16, 4), (40, 1000), (600, 300)]:
        x = few_values(length, 2, high=high, dtype=np.int16)
        assert_all_same(model(x), expected_unique(x, None, is_sorted))


@pytest.mark.parametrize(("dtype", "equal_nan"), [("float32", True), ("float16", False)])
def test_unique_takes_nan_and_zeros_as_numpy_does(device, dtype, equal_nan):
    x = np.array(ODD[1:], dtype)
    results = build(device, lambda x: dml.unique(x, equal_nan=equal_nan), x)(x)
    assert_all_same(results, expected_unique(x, equal_nan=equal_nan))
    assert np.signbit(results[0][1])


@pytest.mark.slow_on("cpu")
def test_unique_slices_of_any_size_are_in_lexicographic_order(device):
    model = symbolic(device, lambda x: dml.unique(x, 1), ["A", "N", 2], "int8")
    for shape in [(2, 30, 2), (1, 5, 2), (2, 250, 2), (3, 0, 2), (0, 3, 2)]:
        x = few_values(*shape, high=2, dtype=np.int8)
        assert_all_same(model(x), expected_unique(x, 1))


def test_unique_slices_of_a_known_size(device):
    x = few_values(300, 3, dtype=np.int8)
    results = build(device, lambda x: dml.unique(x, 0, False), x)(x)
    assert_all_same(results, expected_unique(x, 0, False))


def test_unique_needs_an_axis_that_exists():
    with refused(dml.ShapeError, "unique", "no axis 2"):
        dml.unique(declare([3, 4]), 2)
