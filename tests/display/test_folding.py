"""How a graph's boxes are grouped by scope, into repeats, and into runs."""

import numpy as np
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


def nested(builder, x, which):
    with builder.scope("p"):
        values = [first := dml.sin(x), dml.cos(first)]
    with builder.scope("q"):
        return dml.exp(values[which]) * values[1 - which]


def weighted(builder, x, is_weight):
    ones = np.ones((4, 4), np.float32)
    return dml.exp(x) @ (builder.weight("w", ones) if is_weight else ones)


VARIANTS = {
    "number": lambda _, x, which: dml.exp(x * (2 + which)),
    "array": lambda _, x, which: dml.exp(x)[[which, 1, 2, 3]],
    "weight or constant": weighted,
    "order of operands": lambda _, x, which: dml.exp(x) - x if which else x - dml.exp(x),
    "which input": lambda builder, x, which: dml.exp(x) + (x if which else builder.inputs["x"]),
    "which result": lambda _, x, which: x + dml.split(x, 0, [1, 1, 2])[which],
    "edges between inner scopes": nested,
}


@pytest.mark.parametrize("variant", VARIANTS.values(), ids=VARIANTS)
def test_blocks_that_only_look_alike_are_not_a_repeat(variant):
    builder = dml.GraphBuilder("reference")
    x = dml.abs(builder.input("x", [4, 4]))
    for number in range(4):
        with builder.scope(f"b.{number}"):
            x = variant(builder, x, number // 2)
    assert labels(folded(builder).parts[-1]) == ["b.0…1", "b.2…3"]


def test_a_repeat_ends_where_a_block_reads_another_part_of_the_one_before():
    builder = dml.GraphBuilder("reference")
    x = builder.input("x", [2])
    for number, which in enumerate([1, 1, 0, 0]):
        with builder.scope(f"b{number}"):
            x = [inner := dml.sin(x), dml.cos(inner)][which]
    assert labels(folded(builder)) == ["x", "b0…2", "b3"]


def test_quantized_layers_are_a_repeat_whatever_their_scales_and_zero_points():
    def layer(seed):
        zero = np.int8(seed)
        return lambda x: x @ dml.dequantize_linear(x.astype("int8"), 0.1 + seed, zero)

    assert labels(folded(blocks(("a0", layer(0)), ("a1", layer(1))))) == ["x", "a0…1"]


@pytest.mark.parametrize("differ", [False, True])
def test_no_level_has_a_long_row_of_boxes(differ):
    builder = dml.GraphBuilder("reference")
    x = builder.input("x", [2])
    builder.output("y", dml.join([x * (number if differ else 2) for number in range(18)], 0))
    for group in (x for x in groups(folded(builder)) if x.kind != "repeat"):
        assert len([target for source, target in group.edges if source == 0]) <= 5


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
