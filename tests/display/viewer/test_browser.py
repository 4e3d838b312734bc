"""The interactive view, driven in headless Chromium."""

import itertools
import re
import shutil

import numpy as np
import pytest
from playwright.sync_api import expect, sync_playwright

import graphdsl as dml
from graphdsl.display.markup import duration
from tests.display.networks import tangle, transformer
from tests.support import missing

pytestmark = [pytest.mark.slow, pytest.mark.needs("fast_sugiyama")]

LAYERS = "encoder.layer.0…11"
# A stand-in for the model that anywidget passes to `render`. Python answers its messages.
RENDER_WIDGET = """async ([code, scene]) => {
  const module = await import(URL.createObjectURL(new Blob([code], { type: "text/javascript" })));
  const listeners = new Set();
  const model = {
    get: () => scene,
    on: (_, listener) => listeners.add(listener),
    off: (_, listener) => listeners.delete(listener),
    send: (request) => askPython(request).then((answer) => listeners.forEach((x) => x(answer))),
  };
  const el = document.createElement("div");
  module.default.render({ model, el });
  document.body.append(el);
}"""


@pytest.fixture(scope="module")
def browser():
    if not (program := shutil.which("chromium")):
        missing("there is no chromium on the PATH")
    with sync_playwright() as playwright:
        yield playwright.chromium.launch(executable_path=program)


@pytest.fixture
def page(browser):
    """A page with no network. The test fails if it raises, complains or asks for anything."""
    page, problems = browser.new_page(offline=True, viewport={"width": 1400, "height": 1200}), []
    page.on("pageerror", lambda error: problems.append(error))
    page.on("console", lambda message: problems.append(message.text))
    page.on("request", lambda x: x.url.startswith(("file:", "blob:")) or problems.append(x.url))
    yield page
    page.close()
    assert not problems


@pytest.fixture
def show(page, tmp_path):
    def show(*arguments):
        dml.view(*arguments).save(tmp_path / "view.html")
        page.goto((tmp_path / "view.html").as_uri())

    return show


def node(page, name):
    return page.get_by_role("treeitem", name=name, exact=True)


def toggle(page, name):
    node(page, name).locator("text").first.click()


def search(page, words):
    page.get_by_role("searchbox").fill(words)
    page.keyboard.press("Enter")


def small_model():
    builder = dml.GraphBuilder("cpu")
    x = builder.input("x", ["N", 8])
    with builder.scope("dense"):
        x = dml.matmul(x, builder.weight("weight", np.ones((8, 4), np.float32)), name="product")
        builder.output("y", dml.activation_relu(x, name="relu"))
    return builder.build()


def test_scopes_open_and_close_in_place(page, show):
    show(transformer())
    page.get_by_text("Close all").click()
    expect(page.get_by_role("treeitem")).to_have_count(6)
    top = node(page, "head").bounding_box()["y"]
    toggle(page, "head")
    expect(node(page, "head").get_by_role("treeitem")).to_have_count(2)
    assert node(page, "head").bounding_box()["y"] == pytest.approx(top, abs=2)
    page.keyboard.press("Enter")
    expect(page.get_by_role("treeitem")).to_have_count(6)


def test_a_repeat_turns_to_each_block_with_the_same_scopes_open(page, show):
    show(transformer())
    search(page, "layer.0.mlp relu")
    page.get_by_text("Fit").click()
    node(page, LAYERS).locator('[data-step="-1"]').click()
    expect(node(page, LAYERS)).to_contain_text("12 of 12")
    expect(node(page, "encoder.layer.11.mlp")).to_have_attribute("aria-expanded", "true")


def test_dragging_pans_and_opens_nothing_and_the_wheel_zooms(page, show):
    show(transformer())
    page.get_by_text("Close all").click()
    before = node(page, "head").bounding_box()
    page.mouse.move(before["x"] + 10, before["y"] + 10)
    page.mouse.down()
    page.mouse.move(before["x"] + 90, before["y"] - 30, steps=4)
    page.mouse.up()
    moved = before | {"x": before["x"] + 80, "y": before["y"] - 40}
    assert node(page, "head").bounding_box() == pytest.approx(moved, abs=2)
    page.mouse.wheel(0, -100)
    expect(page.locator("svg > g")).not_to_have_attribute("transform", re.compile(r"scale\(1\)"))
    assert node(page, "head").bounding_box()["width"] > 1.1 * before["width"]
    page.get_by_text("Fit").click()
    assert node(page, "head").bounding_box() == pytest.approx(before, abs=2)


@pytest.mark.parametrize("query", ["SOFT_MAX", "softmax"])
def test_search_steps_through_operators_that_are_folded_away(page, show, query):
    builder = transformer()
    show(builder)
    names = [x.name for x in builder.operators if x.kind == "activation_soft_max"]
    page.get_by_role("searchbox").fill(query)
    expect(page.locator("aside h3")).to_have_text("12 matches")
    for name in names[:3]:
        page.keyboard.press("Enter")
        expect(page.locator("aside h3")).to_have_text(name)
        expect(node(page, name)).to_be_in_viewport()


@pytest.mark.parametrize("scopes", [(), ("a.b", "a.c", "d")])
def test_with_every_group_open_no_operators_overlap(page, show, scopes):
    builder = tangle(70, seed=1, scopes=scopes)
    show(builder)
    while (closed := page.locator('[aria-expanded="false"]')).count():
        closed.first.dispatch_event("click")
    found = page.locator(".node:not([aria-expanded])").evaluate_all(
        "(nodes) => nodes.map((x) => [x.ariaLabel, x.firstChild.getBoundingClientRect().toJSON()])"
    )
    assert len(found) > 50  # A repeat shows only one of its blocks.
    for (_, a), (_, b) in itertools.permutations(found, 2):
        is_level = a["top"] < b["bottom"] and b["top"] < a["bottom"]
        assert not (is_level and a["left"] <= b["left"] < a["right"])


def test_an_operator_shows_its_shapes_line_kernel_and_time(page, show):
    model = small_model()
    cost = dml.CostModel().profile_measure(model, sizes={"N": 3}, repeats=1)
    show(model, cost)
    node(page, "dense.product").click()
    time = duration(cost.get_op_time_ms("dense.product"))
    for words in ("float32[3, 8] x", "float32[3, 4]", "test_browser.py:", "x = dml.matmul(", time):
        expect(page.locator("aside")).to_contain_text(words)
    expect(node(page, "dense.relu")).to_have_class(re.compile("fused"))
    page.get_by_text("The kernel's text").click()
    expect(page.locator(".source")).to_have_js_property("textContent", model.kernels[0].source)


def test_a_number_among_the_operands_shows_its_value(page, show):
    builder = dml.GraphBuilder("reference")
    builder.output("y", dml.multiply(builder.input("x", [2]), 0.1, name="scaled"))
    show(builder)
    node(page, "scaled").click()
    expect(page.locator("dd").nth(1)).to_have_text("float32[] = 0.1")


def test_names_stay_text(page, show):
    name = "</script><!--<img src=x onerror=alert(1)>\"'&lt;$1,2$ 名\x1b\ud800"
    builder = dml.GraphBuilder("cpu")
    with builder.scope(name):
        x = dml.sin(builder.input(name, [2]), name=name + "a")
        builder.output(name, dml.cos(x, name="<b>&amp;</b>"))
    show(builder.build())
    search(page, "cos")
    shown = name.replace("\x1b", r"\x1b").replace("\ud800", r"\ud800")
    expect(page.locator("aside h3")).to_have_text(f"{shown}.<b>&amp;</b>")
    expect(page.locator(".picked text").first).to_have_text("<b>&amp;</b>")
    page.get_by_text("The kernel's text").click()
    expect(page.locator(".source")).to_contain_text("define")
    expect(page.locator("img, b")).to_have_count(0)


def test_an_empty_graph_opens(page, show):
    show(dml.GraphBuilder("reference"))
    expect(page.locator("aside")).to_contain_text("0 operators")


def test_the_widget_asks_python_for_a_kernels_text(page, monkeypatch):
    model, answers = small_model(), []
    widget = dml.view(model).widget
    monkeypatch.setattr(widget, "send", answers.append)
    page.expose_function("askPython", lambda x: widget._handle_custom_msg(x, []) or answers.pop())
    page.add_style_tag(content=widget._css)
    page.evaluate(RENDER_WIDGET, [widget._esm, widget.scene])
    node(page, "dense.relu").click()
    page.get_by_text("The kernel's text").click()
    expect(page.locator(".source")).to_have_js_property("textContent", model.kernels[0].source)
