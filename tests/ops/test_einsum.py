import numpy as np
import pytest

import graphdsl as dml
from tests.ops.checks import assert_same, declare, refused
from tests.support import assert_close, build, noise, run

PRODUCTS = {
    "bhqd,bhkd->bhqk": [(2, 3, 5, 7), (2, 3, 9, 7)],
    "abcd,dxbe->eca": [(2, 3, 4, 5), (5, 2, 3, 6)],
    "ij,jk,kl,i->l": [(3, 4), (4, 5), (5, 6), (3,)],
    "...ii->...i": [(2, 4, 4)],
}

NOTATION = {
    "ji": [(2, 3)],
    "aB": [(2, 3)],
    "ii": [(3, 3)],
    "i,i": [(4,), (4,)],
    "i , j -> j i": [(2,), (3,)],
    ",": [(), ()],
    "...ij,...jk": [(2, 1, 3, 4), (5, 4, 2)],
    "i...,i...->...": [(3, 2), (3, 4, 2)],
    "ij,jk->ik": [(2, 1), (3, 4)],
    "ij,kj->ik": [(2, 0), (3, 0)],
    "ij,ij->ij": [(1, 3), (2, 1)],
}


def check(device, equation, shapes):
    arrays = [noise(*shape, seed=seed) for seed, shape in enumerate(shapes)]
    result = run(device, lambda *x: dml.einsum(equation, *x), *arrays)
    assert_close(result, np.einsum(equation, *arrays, dtype=np.float64))


@pytest.mark.parametrize("equation", PRODUCTS)
def test_products_match_numpy(device, equation):
    check(device, equation, PRODUCTS[equation])


@pytest.mark.parametrize("equation", NOTATION)
def test_the_notation_is_numpys(equation):
    check("reference", equation, NOTATION[equation])


def test_sizes_may_be_symbolic(device):
    model = build(device, lambda a, b: dml.einsum("nsd,ntd->st", a, b), ["N", "S", 4], ["N", 5, 4])
    for n, s in [(1, 1), (3, 7)]:
        a, b = noise(n, s, 4), noise(n, 5, 4)
        assert_close(model(a, b), np.einsum("nsd,ntd->st", a, b, dtype=np.float64))


def test_integers_are_exact(device):
    x = np.int64([[2**30 + 1, 3], [5, 7]])
    assert_same(run(device, lambda x: dml.einsum("ij,jk", x, x), x), x @ x)


@pytest.mark.parametrize(
    ("equation", "phrase"),
    [
        ("ij,jk", "'j' has the sizes 3 and 4"),
        ("ij", "1 terms for 2 operands"),
        ("ijk,ab", "'ijk' does not fit the operand [2, 3]"),
        ("ij,ab->ii", "repeats a letter"),
        ("ij,ab->z", "has a new one"),
        ("i..j,ab", "is not an equation"),
        (None, "is not an equation"),
    ],
)
def test_bad_equations_are_refused(equation, phrase):
    with refused(dml.GraphDSLError, "einsum", "test_einsum.py", phrase):
        dml.einsum(equation, *declare([2, 3], [4, 5]))
