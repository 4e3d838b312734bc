"""`dml.view` and `graphdsl view`. What the view does in a browser is tested in display/viewer."""

import json
import re
import sys
from xml.etree import ElementTree

import numpy as np
import pytest
from click.testing import CliRunner

import graphdsl as dml
from graphdsl.cli import main

pytestmark = pytest.mark.needs("fast_sugiyama", "anywidget")


def declare(device="cpu", name="product"):
    builder = dml.GraphBuilder(device)
    weight = builder.weight("weight", np.ones((8, 4), np.float32))
    builder.output("y", dml.matmul(builder.input("x", ["N", 8]), weight, name=name))
    return builder


def scene_of(*arguments):
    return json.loads(dml.view(*arguments).widget.scene)


def scene_in(path):
    return json.loads(re.search('id="scene">(.*?)</script>', path.read_text("utf-8"))[1])


def facts_of(scene, name="product"):
    (node,) = [x for x in scene["nodes"] if x["name"] == name]
    return dict(node["facts"])


def test_a_builder_has_no_kernels_and_a_model_has_times_only_with_a_cost(device):
    builder = declare(device)
    assert not scene_of(builder)["kernels"]
    model = builder.build()
    plain = scene_of(model)
    assert len(plain["kernels"]) == (0 if model.device.name == "reference" else len(model.kernels))
    assert "Time" not in facts_of(plain)
    cost = dml.CostModel().profile_measure(model, sizes={"N": 2}, repeats=1)
    timed = scene_of(model, cost)
    assert facts_of(timed)["Time"].endswith("(100.0%)")
    assert (facts_of(plain)["FLOPs"], facts_of(timed)["FLOPs"]) == ("64·N", "128")
    assert all(x["time"] for x in timed["kernels"])


def test_an_operator_has_all_the_lines_of_its_call():
    builder = dml.GraphBuilder("reference")
    dml.sin(
        builder.input("x", [2]),  # On a line of its own.
    )
    (code,) = [x["code"] for x in scene_of(builder)["nodes"] if x["kind"] == "sin"]
    assert code == 'dml.sin(\n    builder.input("x", [2]),  # On a line of its own.\n)'


def test_a_notebook_gets_a_widget_and_a_picture_to_fall_back_on():
    view = dml.view(declare())
    assert "application/vnd.jupyter.widget-view+json" in view._repr_mimebundle_()[0]
    assert "<img" in view._repr_html_()


def test_saving_replaces_only_an_earlier_view(tmp_path):
    view, path = dml.view(declare()), tmp_path / "graph.html"
    path.write_text("<!doctype html>Mine")
    with pytest.raises(dml.ArgumentError, match="is not a view"):
        view.save(path)
    view.save(path, overwrite=True)
    dml.view(declare(name="other")).save(path)
    assert facts_of(scene_in(path), "other")
    with pytest.raises(dml.ArgumentError, match=r"\.html or \.svg"):
        view.save(tmp_path / "graph.png")


def test_wrong_arguments_are_named():
    model = declare().build()
    with pytest.raises(dml.ArgumentTypeError, match="a Model or a GraphBuilder"):
        dml.view("model.onnx")
    with pytest.raises(dml.ArgumentTypeError, match="CostModel"):
        dml.view(model, 3)
    with pytest.raises(dml.ArgumentError, match="another graph"):
        dml.view(declare(name="other"), dml.CostModel().profile_measure(model, repeats=1))


def test_without_the_extra_a_view_says_what_to_install(monkeypatch):
    monkeypatch.setitem(sys.modules, "fast_sugiyama", None)
    with pytest.raises(dml.MissingDependencyError, match=r"\.\[notebook\]"):
        dml.view(declare())


def test_without_the_extra_the_command_says_so_before_it_reads_the_model(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(sys.modules, "fast_sugiyama", None)
    (tmp_path / "net.gdsl").write_text("not a model")
    assert ".[notebook]" in CliRunner().invoke(main, ["view", "net.gdsl"]).output


def test_the_command_writes_one_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    declare().build().save("net.gdsl")

    def command(*words):
        return CliRunner().invoke(main, ["view", "net.gdsl", "-d", "cpu", *words])

    assert command("--size", "N=3").output == "Wrote net.html\n"
    scene = scene_in(tmp_path / "net.html")
    assert facts_of(scene)["Result"] == "float32[3, 4]"
    assert scene["kernels"][0]["time"]
    assert "--force" in command().output
    assert command("--graph-only", "--force").exit_code == 0
    assert not scene_in(tmp_path / "net.html")["kernels"]
    assert command("-o", "net.svg").exit_code == 0
    assert "product" in ElementTree.parse("net.svg").getroot().itertext()
    assert command("-o", "net.png").exit_code == command("--graph-only", "x.npy").exit_code == 2
