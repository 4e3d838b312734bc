"""How a graph's boxes are grouped by scope, into repeats, and into runs."""

import pytest

import graphdsl as dml
from graphdsl.builder import graph_of, marked_tensors
from graphdsl.display.diagram import operator_cards
from graphdsl.display.folding import Group, fold, label
from graphdsl.display.pages import shown_declarations
from tests.display.networks import tangle, transformer


def folded(builder):
    outputs = marked_tensors(builder)
    return fold(operator_cards(shown_declarations(graph_of(builder), outputs), outputs))


def groups(group):
    yield group
    for part in group.parts:
        yield from groups(part) if isinstance(part, Group) else ()


def labels(group):
    return [label(part, group.scope) for part in group.parts]


def blocks(*steps, chained=True):
    """Declare a scope for each step, which it names, in a chain or all reading the input."""
    builder = dml.GraphBuilder("reference")
    x = first = builder.input("x", [4, 4])
    for name, step in steps:
        with builder.scope(name):
            x = step(x if chained else first)
    return builder


def residual(x):
    return x + dml.exp(dml.sin(x))


@pytest.mark.parametrize("scopes", [(), ("a", "b"), ("a.b", "a.c", "a", "d.0.e", "d.1.e")])
@pytest.mark.parametrize("seed", range(3))
def test_each_operator_is_in_the_tree_once_and_levels_are_small_and_acyclic(seed, scopes):
    builder = tangle(150, seed, scopes=scopes)
    root = folded(builder)
    assert sorted(x.name for x in root.cards) == sorted(["x", *(x.name for x in builder.operators)])
    for group in groups(root):
        assert all(source < target for source, target in group.edges)
        assert len(group.parts) <= 23
        assert all(x.scope[: len(group.scope)] == group.scope for x in group.cards)


def test_equal_layers_are_one_repeat():
    root = folded(transformer())
    assert labels(root) == ["tokens", "mask", "embed", "encoder.layer.0…11", "head", "logits"]
    assert [labels(x) for x in root.parts[3].parts] == [["attention", "mlp"]] * 12


def test_layers_are_found_in_a_graph_with_no_scopes():
    (repeat,) = [x for x in folded(transformer(scoped=False)).parts if x.kind == "repeat"]
    assert len(repeat.parts) == 12


@pytest.mark.parametrize(
    "other",
    [
        lambda x: x + dml.exp(dml.cos(x)),
        lambda x: (y := dml.sin(x)) + dml.exp(y),
        lambda x: x + dml.exp(dml.sin(x[:1])),
    ],
    ids=["operator", "edge", "shape"],
)
def test_a_block_that_differs_is_not_a_repeat(other):
    builder = blocks(("b.0", residual), ("b.1", residual), ("b.2", other))
    assert labels(folded(builder).parts[1]) == ["b.0…1", "b.2"]


def test_blocks_side_by_side_are_a_repeat_only_if_they_are_numbered():
    steps = [(name, residual) for name in ("query", "key", "head1", "head2")]
    assert labels(folded(blocks(*steps[:2], chained=False))) == ["x", "query", "key"]
    assert labels(folded(blocks(*steps[2:], chained=False))) == ["x", "head1…2"]
    assert labels(folded(blocks(*steps[:2]))) == ["x", "query … key"]


def test_interleaved_scopes_are_whole_unless_a_path_returns_to_one():
    steps = [("a", dml.sin), ("b", dml.cos), ("a", dml.exp), ("b", dml.tanh)]
    assert labels(folded(blocks(*steps, chained=False))) == ["x", "a", "b"]
    assert labels(folded(blocks(*steps))) == ["x", "a.sin_0", "b.cos_1", "a.exp_2", "b.tanh_3"]


def test_work_on_a_weight_is_drawn_with_its_reader():
    builder = dml.GraphBuilder("reference")
    x = builder.input("x", [4, 4])
    halves = [builder.weight(f"w{i}", shape=[4, 4], dtype="float16") for i in range(3)]
    for number, weight in enumerate([x.astype("float32") for x in halves]):
        with builder.scope(f"layer{number}"):
            x = x @ weight
    assert labels(folded(builder)) == ["x", "layer0…2"]


def test_many_inputs_and_outputs_are_folded_too():
    builder = dml.GraphBuilder("reference")
    for number in range(40):
        builder.output(f"y{number}", builder.input(f"x{number}", [2]) + 1)
    assert labels(folded(builder)) == ["x0 … x39", "add_0…39", "y0 … y39"]
