"""However a kernel cuts the values into runs, the result is NumPy's."""

import functools

import numpy as np
import pytest

from graphdsl.ir.interpreter import compute
from graphdsl.ir.primitives import Map
from graphdsl.ir.reducers import (
    Exponentials,
    FirstLargest,
    Largest,
    LesserExponentials,
    Moments,
    Product,
    Smallest,
    Total,
)
from graphdsl.ir.scalar import constant
from graphdsl.ir.tensor import FLOAT32, Tensor
from tests.support import noise


def numbers(scalars):
    maps = (Map("", (Tensor("x", (), x.dtype),), (x,)) for x in scalars)
    return [compute(map, {}, {})[0] for map in maps]


@pytest.mark.parametrize(
    "kind",
    [Total, Product, Largest, Smallest, FirstLargest, Moments, Exponentials, LesserExponentials],
)
@pytest.mark.parametrize("cuts", [[], [0, 0, 5], [3, 11, 12]])
def test_runs_and_merges_give_the_whole_result(kind, cuts):
    reducer, values = kind(FLOAT32), noise(12) + 1000
    values /= 1000 if kind is Product else 1
    values[9] = values[4] = values.max()
    operands = [values, np.arange(12)] if kind is FirstLargest else [values]
    total = reducer.start()
    for run in np.split(np.arange(12), cuts):
        state = reducer.start()
        for i in run:
            state = reducer.step(state, [constant(x[i], x.dtype) for x in operands])
        total = reducer.merge(total, state)
    expected = reducer.evaluate(operands, (0,))
    np.testing.assert_allclose(numbers(reducer.finish(total)), expected, rtol=1e-5)


@pytest.mark.parametrize("kind", [Total, Moments, Exponentials])
@pytest.mark.parametrize("cuts", [[4], [0, 0, 5], [1, 3, 11, 12]])
def test_short_runs_merged_all_at_once_give_the_whole_result(kind, cuts):
    reducer, values = kind(FLOAT32), noise(12) + 10_000
    short = reducer.for_run(12)

    def fold(run):
        return functools.reduce(short.step, ([constant(x, FLOAT32)] for x in run), short.start())

    runs = (short.merge(fold(run[:2]), fold(run[2:])) for run in np.split(values, cuts))
    total = reducer.merge_all([short.finish(run) for run in runs])
    expected = reducer.evaluate([values], (0,))
    np.testing.assert_allclose(numbers(reducer.finish(total)), expected, rtol=1e-6)


@pytest.mark.parametrize("kind", [Moments, Exponentials])
def test_two_passes_give_the_same_result(kind):
    reducer, values = kind(FLOAT32), noise(12) + 10_000
    scalars, count = [constant(x, FLOAT32) for x in values], constant(12, FLOAT32)

    def fold(by, steps):
        return by.finish(functools.reduce(by.step, steps, by.start()))

    first = fold(reducer.first_pass(), ([reducer.first_term(x, scalars[0])] for x in scalars))
    pivot = reducer.pivot(*first, scalars[0], count)
    terms = [reducer.terms(x, pivot) for x in scalars]
    results = reducer.from_sums(pivot, fold(Total(FLOAT32, len(terms[0])), terms), count)
    np.testing.assert_allclose(numbers(results), reducer.evaluate([values], (0,)), rtol=1e-6)
