"""Sizes from data, branches and loops in drawings, views and summaries."""

import numpy as np
import pytest

import graphdsl as dml
from graphdsl.builder import graph_of, marked_tensors
from graphdsl.display.diagram import operator_cards
from graphdsl.display.pages import shown_declarations
from graphdsl.runtime.model import model_cards
from tests import staged
from tests.display.pictures import boxes
from tests.optional import require


def cards_of(builder):
    outputs = marked_tensors(builder)
    return operator_cards(shown_declarations(graph_of(builder), outputs), outputs)


def find(cards, kind):
    return next(x for x in cards if any(kind in row.path.split(".")[-1] for row in x.rows))


@pytest.mark.parametrize("network", staged.NETWORKS)
def test_every_stages_kernels_are_drawn_and_joined(network, tmp_path):
    require("fast_sugiyama")
    builder = staged.declare(network, "cpu")
    model = builder.build()
    cards = model_cards(model)
    assert [x.name for x in cards if x.kind == "kernel"] == [x.name for x in model.kernels]
    assert all(x.reads for x in cards if x.kind in ("operator", "output"))
    assert all(boxes(x) for x in (builder, model, *builder.outputs.values()))
    cost = dml.CostModel().estimate(model)
    dml.view(model, cost).save(tmp_path / "view.html")
    assert model.kernels[0].name in (tmp_path / "view.html").read_text()


def test_an_operator_has_an_edge_from_what_gives_its_size():
    builder = staged.declare(staged.cut, "cpu")
    for cards in (cards_of(builder), model_cards(builder.build())):
        (giver,) = find(cards, "fill_value_sequence").reads
        assert (giver.name, giver.rows[0].shape) == ("size_from_0", "u0")


def test_arms_and_loops_are_groups():
    builder = staged.declare(staged.nested, "cpu")
    for cards in (cards_of(builder), model_cards(builder.build())):
        words = {x: [y.split()[0] for y in find(cards, x).scope] for x in ("abs", "divide")}
        assert words["abs"] == []
        assert words["divide"] == ["outer", "repeat", "choice", "if", "repeat"]
    assert find(cards, "subtract").scope[-1].startswith("else branch")


def test_an_unfinished_graph_is_drawn_too():
    require("fast_sugiyama")
    builder, shown = dml.GraphBuilder("reference"), []

    def grow(y):
        shown.append(boxes(np.exp(y)))
        return np.concatenate([y, y])

    dml.while_loop(lambda y: y.sum() < 9, grow, builder.input("x", [2]))
    assert all(shown)
    assert any(x.scope for x in cards_of(builder))
    assert boxes(builder)


def test_a_summary_counts_a_loops_rounds_and_says_what_it_assumes():
    product = 2 * staged.MATRIX.size
    scanned, growing = (staged.declare(x).summary(N=5) for x in (staged.scanned, staged.growing))
    assert (scanned.flops, scanned.parameters, growing.flops) == (5 * product, 16, product)
    assert "repeat loop_end" in str(scanned)
    assert "FLOPs are for" not in str(scanned)
    assert "FLOPs are for one round of each loop with a condition" in str(growing)
