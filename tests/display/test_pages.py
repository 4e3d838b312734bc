"""What Jupyter shows for expressions, builders, models and kernels."""

import itertools
import random
import re
import sys

import numpy as np
import pytest

import graphdsl as dml
from benchmarks.networks import SEEDED
from graphdsl.display.layout import arrange
from graphdsl.display.markup import TIMES
from tests.display.networks import tangle, transformer
from tests.display.pictures import boxes, parsed, picture_of
from tests.optional import require


def words(thing):
    return "".join(parsed(thing).itertext())


def declare(builder, name="image"):
    image = builder.input(name, ["N", 4, 8, 8])
    x = dml.convolution(image, builder.weight("filters", np.ones((4, 4, 1, 1))))
    return builder.output("result", dml.activation_relu(x + image))


@pytest.fixture
def builder():
    return dml.GraphBuilder("cpu")


def test_a_builder_has_a_box_for_each_operator_and_end(builder):
    declare(builder)
    drawn = boxes(builder)
    assert [x[0] for x in drawn] == ["image", *(x.name for x in builder.operators), "result"]
    assert {x[-1] for x in drawn} == {TIMES.join("N488")}


def test_fused_operators_share_their_kernels_box(builder):
    declare(builder)
    model = builder.build()
    (box,) = [x for x in boxes(model) if "convolution_0" in x]
    assert {"add_1", "activation_relu_2"} < set(box)
    assert box[0] in [kernel.name for kernel in model.kernels]


def test_a_specialised_model_shows_its_fixed_sizes(builder):
    declare(builder)
    assert {x[-1] for x in boxes(builder.build().specialize(N=3))} == {TIMES.join("3488")}


@pytest.mark.parametrize("device", ["cpu", "reference"])
def test_outputs_that_need_no_operator_are_drawn(device):
    builder = dml.GraphBuilder(device)
    x = builder.input("x", [2])
    outputs = {"same": x, "twice": x, "stored": builder.weight("w", np.ones(2))}
    for name, expression in outputs.items():
        builder.output(name, expression)
    for thing in (builder, builder.build()):
        assert set(outputs) < {box[0] for box in boxes(thing)}


def test_an_empty_builder_and_a_lone_weight_display(builder):
    assert "0 operators" in words(builder)
    assert boxes(builder.weight("w", np.ones(2, np.float32))) == [["w", "float32", "2"]]


@pytest.mark.parametrize("name", ['<script>"a"&</script>', "a\x00b\ud800"])
def test_names_stay_text(builder, name):
    x = builder.input(name, [2])
    result = builder.output(name + "!", dml.activation_relu(x, name=name + "?"))
    model = builder.build()
    for thing in (x, result, builder, model):
        assert ascii(name)[1:-1] in "".join(picture_of(thing).itertext())
    for thing in (x, result, builder.summary(), model.kernels[0]):
        assert ascii(name)[1:-1] in words(thing)
    for thing in (x, result, builder, builder.summary(), model, model.kernels[0]):
        assert not [x for x in parsed(thing).iter() if "script" in x.tag]


def test_running_a_cell_again_shows_only_the_new_graph(builder):
    for _ in range(2):
        builder.input("x", [2]) + 1
    assert [box[0] for box in boxes(builder)] == ["x", "add_1"]
    old, new = declare(builder), declare(builder)
    assert len(boxes(builder)) == 5
    assert len(boxes(old)) == len(boxes(new)) == 4
    assert (builder.build()(np.ones((1, 4, 8, 8))) == 5).all()


def test_an_output_of_a_replaced_input_is_pointed_out(builder):
    declare(builder)
    builder.input("image", [1])
    assert "'image' has been declared again" in words(builder)


def test_a_long_graph_is_drawn_whole_and_an_expression_by_its_last_steps(builder):
    x, step = builder.input("x", [2]), builder.input("step", [2])
    for _ in range(500):
        x = x + step
    assert ["add_0…499", f"{TIMES}500"] in boxes(builder)
    assert boxes(x)[-1][0] == x.name
    assert "490 earlier steps" in words(x)


@pytest.mark.parametrize(
    ("declared", "count"),
    [
        (lambda: SEEDED["resnet50"].builder("reference"), 5),
        (transformer, 12),
        (lambda: transformer(scoped=False), 12),
        (lambda: tangle(400, seed=0), None),
    ],
)
def test_a_large_network_fits_a_screen_and_counts_its_repeats(declared, count):
    picture = picture_of(declared())
    assert 300 < int(picture.get("height")) < 1100
    assert int(picture.get("width")) < 1100
    assert count is None or f"{TIMES}{count}" in "".join(picture.itertext())


def test_many_branches_side_by_side_fit_a_screens_width(builder):
    x, results = builder.input("x", [1, 8]), []
    for number in range(8):
        with builder.scope(f"expert.{number}"):
            results.append(dml.exp(x @ builder.weight("weight", shape=[8, 4 + number])))
    builder.output("y", dml.join(results, 1))
    assert int(picture_of(builder).get("width")) < 1200


def test_an_open_group_names_what_it_reads_by_where_that_comes_from(builder):
    x, skips = builder.input("x", [2]), []
    for number, step in enumerate([dml.sin, dml.cos, dml.tan, dml.abs]):
        with builder.scope(f"down.{number}"):
            skips.append(x := step(x))
    with builder.scope("up"):
        for skip in reversed(skips):
            x = dml.exp(x) + skip
    assert {f"down.{x}" for x in range(4)} <= set(picture_of(builder).itertext())


def test_an_open_group_shows_which_of_its_first_boxes_reads_its_input(builder):
    x = builder.input("x", [2, 4])
    with builder.scope("linear"):
        builder.output("y", x @ builder.weight("weight", shape=[3, 4]).T)
    assert list(picture_of(builder).itertext()).count("x") == 2


@pytest.mark.parametrize("edges", [[(0, 1), (0, 2), (0, 3)], [(1, 0), (2, 0), (3, 0)]])
def test_boxes_side_by_side_are_in_the_order_of_their_declaration(edges):
    require("fast_sugiyama")
    across = [x for x, _ in arrange([(50, 20)] * 4, edges).tops[1:]]
    assert across == sorted(across)


def test_a_models_kernels_are_folded_by_their_operators_scopes(builder):
    x = builder.input("x", [4, 8])
    for layer in range(9):
        with builder.scope(f"layer.{layer}"):
            for name in ("up", "down"):
                x = dml.activation_tanh(x @ builder.weight(name, shape=[8, 8]))
    builder.output("y", x)
    drawn = boxes(builder.build())
    assert ["layer.0…8", f"{TIMES}9"] in drawn
    assert [x[0] for x in drawn if "contract" in x[0]] == ["contract_0", "contract_1"]


def test_a_pictures_words_are_in_its_image_and_its_tooltips_lie_over_their_boxes(builder):
    declare(builder)
    picture, page = picture_of(builder), parsed(builder)
    assert "convolution_0" not in "".join(page.itertext())
    (tip,) = [x for x in page.iter("span") if "filters: 4" in x.get("title", "")]
    (box,) = [x for x in picture.findall("{*}g") if "convolution_0" in x.itertext()]
    top = float(re.search(r"top:([\d.]+)%", tip.get("style"))[1]) / 100 * int(picture.get("height"))
    assert top == pytest.approx(int(box.get("transform").split()[1][:-1]), abs=3)


def test_a_kernel_shows_its_source_in_colour(builder):
    declare(builder)
    kernel = builder.build().kernels[0]
    code = parsed(kernel).find("pre")
    assert "".join(code.itertext()).split() == kernel.source.split()
    assert code.findall("span")


def test_without_the_extra_displays_say_what_to_install(builder, monkeypatch):
    declare(builder)
    model = builder.build()
    monkeypatch.setitem(sys.modules, "fast_sugiyama", None)
    monkeypatch.setitem(sys.modules, "pygments.lexers", None)
    for thing in (builder, model, model.kernels[0]):
        assert 'pip install ".[notebook]"' in words(thing)
        assert "convolution_0" in words(thing)


@pytest.mark.parametrize("seed", range(30))
def test_boxes_never_overlap_and_edges_point_down(seed):
    chance = random.Random(seed)
    sizes = [(chance.randint(50, 300), chance.randint(20, 90)) for _ in range(25)]
    edges = chance.sample(list(itertools.combinations(range(25), 2)), 2 * seed)
    layout = arrange(sizes, edges)
    spans = [
        [(x - width / 2, x + width / 2), (y, y + height)]
        for (x, y), (width, height) in zip(layout.tops, sizes, strict=True)
    ]
    for one, other in itertools.combinations(spans, 2):
        assert any(a[1] <= b[0] or b[1] <= a[0] for a, b in zip(one, other, strict=True))
    assert set(layout.routes) == set(edges)
    assert all(spans[source][1][1] < spans[target][1][0] for source, target in edges)
