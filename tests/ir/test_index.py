"""Simplification must never change a value, and a range or a proof must never be wrong."""

import itertools
import operator

from hypothesis import given, settings
from hypothesis import strategies as st

from graphdsl.graph.size_text import parse_size
from graphdsl.ir import index as ix
from graphdsl.ir.evaluation import Formulas, evaluate
from graphdsl.ir.index import Symbol, Variable, maximum, minimum, never_negative, substitute
from graphdsl.ir.shapes import flatten, inside, unflatten, volume

S = Symbol("S")
LEAVES = {"i": Variable("i", 6), "j": Variable("j", 4), "k": Variable("k", S + 1), "S": S}
POINTS = [
    {"i": i, "j": j, "k": k, "S": s}
    for i, j, s in itertools.product(range(6), range(4), (0, 1, 3))
    for k in range(s + 1)
]
OPERATIONS = [operator.add, operator.add, operator.sub, operator.mul, minimum, maximum]

divisors = st.integers(1, 12) | st.just((operator.add, "S", 1))
formulas = st.recursive(
    st.sampled_from(sorted(LEAVES)) | st.integers(-8, 8),
    lambda inner: (
        st.tuples(st.sampled_from(OPERATIONS), inner, inner)
        | st.tuples(st.just(operator.mul), inner, divisors)
        | st.tuples(st.sampled_from([operator.floordiv, operator.mod]), inner, divisors)
    ),
    max_leaves=8,
)


def compute(formula, leaves):
    if isinstance(formula, tuple):
        function, a, b = formula
        return function(compute(a, leaves), compute(b, leaves))
    return leaves.get(formula, formula)


@given(formulas)
@settings(max_examples=300, derandomize=True, deadline=None, database=None)
def test_a_simplified_expression_keeps_its_value_and_its_range(formula):
    symbolic = compute(formula, LEAVES)
    proved = never_negative(symbolic)
    for point in POINTS:
        expected = compute(formula, point)
        assert substitute(symbolic, {LEAVES[name]: x for name, x in point.items()}) == expected
        assert ix.low(symbolic) <= expected <= ix.high(symbolic)
        assert expected >= 0 or not proved


@given(formulas)
@settings(max_examples=100, derandomize=True, deadline=None, database=None)
def test_the_text_of_an_expression_is_python_for_its_value(formula):
    text = str(compute(formula, LEAVES) // (LEAVES["i"] * S) + compute(formula, LEAVES))
    point = {"i": 2, "j": 1, "k": 2, "S": 3}
    assert eval(text, dict(point)) == compute(formula, point) // 6 + compute(formula, point)


def test_equal_sizes_are_one_object():
    assert (S + 1) * 2 - 2 is 2 * S
    assert (S + 1) * (S - 1) is S * S - 1
    assert (4 * S + 6) // 2 is 2 * S + 3


def test_flattening_and_unflattening_cancel_at_symbolic_sizes():
    shape = (Symbol("N"), 3, Symbol("H") - 2, (Symbol("W") + 1) // 2)
    position = tuple(Variable(f"i{axis}", size) for axis, size in enumerate(shape))
    offset = Variable("offset", volume(shape))
    assert unflatten(flatten(position, shape), shape) == position
    assert flatten(unflatten(offset, shape), shape) is offset


def test_a_crop_needs_no_bounds_check_but_padding_does():
    assert inside([Variable("y", S - 4) + 2], [S]) == ()
    assert len(inside([Variable("y", S + 2) - 1], [S])) == 2


def test_formulas_that_are_compiled_together_have_the_values_that_they_have_alone():
    texts = [
        "12*N - 7",
        "(H + 1)//2*N",
        "(3 - H)//N",
        "H % N",
        "min(H, 2*N) - max(H//3, N)",
        "in*H",
    ]
    sizes = [parse_size(text) for text in texts]
    formulas = Formulas([*sizes, 5])
    for n, h in [(0, 4), (3, 0), (7, 23)]:
        given = {Symbol("N"): n, Symbol("H"): h, Symbol("in"): 2}
        known = formulas.solve(given).values_of
        assert [known.get(size) for size in sizes] == [evaluate(size, given) for size in sizes]
