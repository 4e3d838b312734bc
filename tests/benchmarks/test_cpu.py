import dataclasses
import json
import sys
from xml.etree import ElementTree

import pytest

from benchmarks.cpu import filters, peers, resampling, speed
from benchmarks.cpu.cases import CASES
from benchmarks.cpu.command import main
from benchmarks.networks import NETWORKS
from tests.optional import require
from tests.support import assert_close, onnx_folder, published_folder

QUICK = ["--networks", "mnist", "--threads", "1", "--rounds", "1", "--peers", "onnxruntime"]
on_linux = pytest.mark.skipif(sys.platform != "linux", reason="memory is read from /proc")


@pytest.fixture
def measure(tmp_path):
    def measure(table, *more):
        if table in ("speed", "memory"):
            require("onnxruntime")
        path = tmp_path / "figures.json"
        assert main([*QUICK, "--tables", table, "--json", str(path), *more]) == 0
        return json.loads(path.read_text())[table]

    return measure


def test_there_is_a_row_for_each_thread_count(capsys, measure):
    published_folder(), onnx_folder()
    measure("speed", "--threads", "1", "2")
    rows = [line.split(" | ") for line in capsys.readouterr().out.splitlines()[2:]]
    assert [row[:2] for row in rows] == [["| MNIST", "1"], ["| MNIST", "2"]]


def test_without_onnx_files_the_peer_runs_an_exported_network(measure, monkeypatch):
    published_folder()
    monkeypatch.delenv("GRAPHDSL_ONNX", raising=False)
    assert measure("speed")[0]["error"] < 1e-4


@pytest.mark.needs("openvino")
def test_openvino_agrees_and_its_telemetry_stays_off(measure):
    published_folder()
    assert list(measure("speed", "--peers", "openvino")[0]["milliseconds"])[1:] == ["openvino"]
    assert "openvino_telemetry" not in sys.modules


@pytest.mark.parametrize("name", ["mobilenet", "super_resolution"])
@pytest.mark.needs("onnxruntime")
def test_an_exported_network_equals_its_onnx_file(name):
    published_folder(), onnx_folder()
    cases = CASES[name], dataclasses.replace(CASES[name], published=None)
    (expected,), (result,) = (peers.onnx_runtime(x.onnx(), 1)(x.inputs()) for x in cases)
    assert_close(result, expected)


@pytest.mark.needs("onnxruntime")
def test_a_peer_that_disagrees_stops_the_benchmark(capsys, monkeypatch):
    published_folder()
    monkeypatch.setitem(peers.PEERS, "onnxruntime", lambda *_: lambda inputs: [1.0])
    assert main(QUICK) == 1
    assert "MNIST differs from ONNX Runtime" in capsys.readouterr().err


def test_a_missing_peer_is_named(capsys, monkeypatch):
    monkeypatch.setitem(sys.modules, "openvino", None)
    assert main(["--peers", "openvino"]) == 1
    assert "OpenVINO is not installed" in capsys.readouterr().err


def test_the_rival_is_the_peer_with_the_better_median():
    assert speed.Comparison([1, 2, 1], [[1, 9, 9], [3, 4, 5]], 0).ratios == [3, 2, 5]


def test_verdicts_the_mean_and_the_chart_follow_the_times(measure, monkeypatch, tmp_path):
    def compare(case, *_):
        return speed.Comparison([1], [[32 if case is CASES["mnist"] else 1]], 0)

    monkeypatch.setattr(speed, "compare", compare)
    rows = measure("speed", "--networks", *NETWORKS, "--chart", str(tmp_path / "chart.svg"))
    assert [row["met"] for row in rows] == [True, False, False, False, False, True]
    assert rows[-1]["ratio"] == pytest.approx(2)
    assert {"MNIST", "32.00", "2.00"} <= {
        *ElementTree.parse(tmp_path / "chart.svg").getroot().itertext()
    }


def test_the_kernels_share_all_of_the_time(measure):
    published_folder()
    assert sum(row["share_of_time"] for row in measure("kernels")) == pytest.approx(1)


def test_a_filter_misses_its_target_if_symbolic_sizes_are_much_slower(measure, monkeypatch):
    monkeypatch.setattr(filters, "_SIZES", (9, 21))
    monkeypatch.setattr(filters, "short_turns", lambda tasks, rounds: [[2], [3]])
    rows = measure("filters")
    assert {row["met"] for row in rows} == {False}
    assert len({(row["filter"], row["picture"]) for row in rows}) == 9


def test_resampling_agrees_with_each_of_pillows_modes(measure, monkeypatch):
    monkeypatch.setattr(resampling, "_SOURCE", (40, 50))
    monkeypatch.setattr(resampling, "_RESULTS", [(9, 31)])
    monkeypatch.setattr(resampling, "short_turns", lambda tasks, rounds: [[1], [3], [2]])
    rows = measure("resampling")
    assert {(row["mode"], row["met"]) for row in rows} == {(x, False) for x in ("RGB", "L", "F")}


@on_linux
@pytest.mark.slow
def test_memory_counts_at_least_the_weights(measure):
    published_folder()
    (row,) = measure("memory", "--networks", "squeezenet")
    assert min(row["bytes"]["graphdsl"], row["bytes"]["onnxruntime"]) > 4.9e6


@on_linux
@pytest.mark.slow
def test_scaling_goes_to_ten_times_the_batch(measure):
    assert [row["times"] for row in measure("scaling")] == [1, 2, 5, 10]
