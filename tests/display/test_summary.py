"""`builder.summary()`."""

import re

import numpy as np
import pytest

import graphdsl as dml
from graphdsl.display.markup import TIMES
from tests.display.networks import transformer
from tests.display.pictures import parsed


def rows(summary):
    """Return the cells that are not empty on each line of the text, by the line's first."""
    lines = (re.split(r" {2,}", line.strip()) for line in str(summary).splitlines())
    return {name: cells for name, *cells in lines}


@pytest.fixture
def builder():
    builder = dml.GraphBuilder("reference")
    x = builder.input("image", ["N", 3, "H", 10])
    with builder.scope("stem"):
        x = dml.convolution(x, builder.weight("w", shape=[4, 3, 3, 3]), strides=[2, 2])
        x = dml.activation_relu(x)
    builder.output("y", x)
    return builder


def test_a_repeat_has_one_line_and_its_parts_add_up_over_its_blocks():
    table = rows(transformer().summary(N=1, S=1))
    attention, mlp, shape = 3 * (8 * 8 + 8), 2 * 8 * 32 + 32 + 8, TIMES.join("118")
    assert table["attention"] == [shape, f"{12 * attention:,}", "4.99 k"]
    assert table["mlp"] == [shape, f"{12 * mlp:,}", "12.3 k"]
    assert table["encoder.layer.0…11"] == [f"{TIMES}12", shape, "9,216", "17.3 k"]
    assert table["Total"] == ["220 operators", "9,293", "17.4 k"]


def test_depth_chooses_the_levels():
    builder = transformer(2)
    shown = [{"mlp", "up"} & rows(builder.summary(depth)).keys() for depth in (1, 2, 3)]
    assert shown == [set(), {"mlp"}, {"mlp", "up"}]


def test_a_scope_round_the_whole_network_is_not_one_of_the_levels():
    builder = dml.GraphBuilder("reference")
    x = builder.input("x", [2])
    for name, step in [("first", dml.sin), ("second", dml.cos)]:
        with builder.scope(f"model.{name}"):
            x = dml.exp(step(x))
    assert {"model", "first", "second"} <= rows(builder.summary(depth=1)).keys()


def test_an_operator_with_several_results_shows_the_shape_of_one_that_is_used():
    builder = dml.GraphBuilder("reference")
    builder.output("y", dml.split(builder.input("x", [10]), 0, [3, 7], name="split")[1])
    assert rows(builder.summary())["split"] == ["7"]


def test_flops_are_a_formula_in_symbols_and_agree_with_the_cost_model():
    builder = transformer(1)
    assert rows(builder.summary())["Total"][-1] == "32·N·S^2 + 1.54 k·N·S"
    assert builder.summary(N=2, S=5).flops == 32 * 2 * 25 + 1536 * 2 * 5
    cost = dml.CostModel().profile_measure(builder, sizes={"N": 2, "S": 5}, repeats=1)
    assert builder.summary(N=2, S=5).flops == cost.flops


def test_a_symbol_that_is_rounded_gets_a_stated_value(builder):
    summary = builder.summary()
    assert rows(summary)["Total"][-1] == f"{2 * 108 * 63 * 4 / 1000:.3g} k·N"
    assert "FLOPs are for H = 128" in str(summary)
    assert "H" in str(summary.flops)
    assert "FLOPs are for" not in str(builder.summary(H=9))
    assert builder.summary(N=1, H=9).flops == 2 * 108 * 4 * 4


def test_a_tied_weight_counts_once_and_work_on_weights_alone_not_at_all():
    builder = dml.GraphBuilder("reference")
    x, tied = builder.input("x", [1, 4]), builder.weight("tied", np.ones((4, 4), np.float32))
    builder.output("y", x @ tied @ (tied @ tied))
    builder.output("stored", builder.weight("stored", shape=[3]))
    assert (builder.summary().parameters, builder.summary().flops) == (16 + 3, 2 * 2 * 16)


def test_a_notebook_shows_the_same_cells(builder):
    summary = builder.summary(H=9)
    lines = [[x.text.strip() for x in row if x.text] for row in parsed(summary).iter("tr")]
    assert lines == [[name, *cells] for name, cells in rows(summary).items() if cells]


def test_an_empty_builder_has_totals():
    assert rows(dml.GraphBuilder("reference").summary())["Total"] == ["0 operators", "0", "0"]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"W": 3}, r"symbols are \['H', 'N'\], and not \['W'\]"),
        ({"H": 1}, "with H = 1, convolution"),
        ({"N": -1}, "N"),
        ({"depth": 0}, "depth"),
    ],
)
def test_wrong_arguments_are_named(builder, arguments, message):
    with pytest.raises(dml.ArgumentError, match=message):
        builder.summary(**arguments)


def test_two_operators_that_share_a_name_are_each_counted_once():
    builder = dml.GraphBuilder("reference")
    x = dml.matmul(builder.input("x", [2, 3]), np.ones((3, 4)), name="product")
    builder.output("y", dml.matmul(x, np.ones((4, 5)), name="product"))
    assert builder.summary().flops == 2 * (2 * 3 * 4 + 2 * 4 * 5)
