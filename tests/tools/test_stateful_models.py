"""Each tool takes a model that has state."""

import json
import runpy

import numpy as np
import onnx
import pytest
from click.testing import CliRunner

import graphdsl as dml
from graphdsl.cli import main
from tests.display.pictures import boxes
from tests.support import noise


def streaming(device):
    builder = dml.GraphBuilder(device)
    x = builder.input("x", [2, "T", 8])
    with builder.scope("layer"):
        new = x @ builder.weight("w", noise(8, 8))
        past = builder.update("past", dml.join([builder.state("past", [2, "P", 8]), new], 1))
        total = builder.state("total", [2, 8], initial=noise(2, 8))
        builder.update("total", total + past.max(axis=1))
    gain = builder.state("gain", [8], "float16", initial=np.inf)
    builder.output("y", total * dml.minimum(gain, 2))
    return builder


def test_check_compares_the_updates_too(device):
    model = streaming(device).build()
    x, past = noise(2, 3, 8), noise(2, 5, 8)
    for inputs in (None, x, {"x": x, "layer.past": past}):
        report = dml.check(model, inputs)
        assert report.ok
        assert list(report.outputs) == ["y", "layer.past.next", "layer.total.next"]
    past[1, 4, 7] = np.nan
    assert dml.check(model, {"x": x, "layer.past": past}).problem == "nan"


@pytest.mark.parametrize("fused", [True, False])
def test_the_cost_model_counts_a_state_that_grows_in_place_once(fused):
    sizes, model = {"T": 1, "P": 1007}, streaming("cpu").build()
    cost = dml.CostModel().profile_measure(model, sizes=sizes, repeats=1, fused=fused)
    caches = 2 * 8 * 4 * (1008 if fused else 1007 + 1008)
    assert cost.memory["state"] == caches + 2 * 64 + 16
    assert cost.flops == dml.CostModel().estimate(model, **sizes).flops == 2 * 2 * 8 * 8


def test_tuning_times_a_stateful_model():
    profile = dml.Profile(T=(1, 32, 32), P=(0, 16, 64))
    tuned, plain = (streaming("cpu").build(profiles=[profile], tune=x) for x in (True, False))
    contexts = tuned.create_context(), plain.create_context()
    for context in contexts:
        context(noise(2, 3, 8))
    assert np.allclose(*(context(noise(2, 1, 8)) for context in contexts), atol=1e-5)


def test_explain_the_summary_and_drawings_show_each_state():
    builder = streaming("cpu")
    text = builder.build().explain(T=1, P=9)
    assert "Figures are for T = 1, P = 9\n" in text
    assert "layer.past: float32[2, P, 8], appended to in place along axis 1" in text
    assert "layer.total: float32[2, 8], written whole at each run" in text
    assert "gain: float16[8], never updated" in text
    rows = [line.split()[:2] for line in repr(builder.summary()).splitlines()]
    assert ["gain", "state"] in rows and ["total.next", "output"] in rows
    for thing in (builder, builder.build()):
        drawn = [box[:2] for box in boxes(thing)]
        assert ["gain", "float16 state"] in drawn and ["total.next", "float32"] in drawn


def test_a_script_declares_the_states_and_their_updates(tmp_path):
    builder = streaming("reference")
    dml.to_script(builder, tmp_path / "network.py")
    rebuilt = runpy.run_path(str(tmp_path / "network.py"))["build"]("reference")
    ours, theirs = builder.build().create_context(), rebuilt.create_context()
    for length in (2, 1):
        assert np.array_equal(ours(noise(2, length, 8)), theirs(noise(2, length, 8)))
    assert {x: y.tolist() for x, y in ours.state.items()} == {
        x: y.tolist() for x, y in theirs.state.items()
    }


def test_the_command_line_ties_a_state_and_passes_it_from_file_to_file(tmp_path, monkeypatch):
    def command(*words):
        result = CliRunner().invoke(main, words, catch_exceptions=False)
        assert result.exit_code == 0, result.output
        return result.output

    monkeypatch.chdir(tmp_path)
    builder = dml.GraphBuilder("reference")
    total = builder.state("total", [2]) + builder.input("x", [2])
    builder.output("y", builder.update("total", total))
    onnx.save(dml.to_onnx(builder), "sum.onnx")
    np.save("a.npy", [1, 2]), np.save("b.npy", [10, 20])
    assert "State:" in command("convert", "sum.onnx", "--state", "total=total.next")
    assert list(json.loads(command("info", "sum.gdsl", "--json"))["states"]) == ["total"]
    command("run", "sum.gdsl", "a.npy", "b.npy", "-o", "{}_out.npy")
    assert np.load("b_out.npy").tolist() == [11, 22]
    command("check", "sum.gdsl", "a.npy")
    command("profile", "sum.gdsl", "--repeats", "1")
    command("view", "sum.gdsl")
