import numpy as np
import pytest

import graphdsl as dml
from benchmarks import cpu, sizes, timing
from benchmarks.networks import NETWORKS
from tests.support import assert_close, onnx_folder, published_folder


def test_the_cpu_benchmark_prints_a_row_for_each_thread_count(capsys):
    published_folder(), onnx_folder()
    assert cpu.main(["--networks", "mnist", "--threads", "1", "2", "--rounds", "1"]) == 0
    rows = [line.split(" | ") for line in capsys.readouterr().out.splitlines()[2:]]
    assert [row[:2] for row in rows] == [["| MNIST", "1"], ["| MNIST", "2"]]


def test_without_onnx_files_the_peer_runs_an_exported_network(capsys, monkeypatch):
    published_folder()
    monkeypatch.delenv("GRAPHDSL_ONNX", raising=False)
    assert cpu.main(["--networks", "mnist", "--threads", "1", "--rounds", "1"]) == 0
    assert "| MNIST | 1 |" in capsys.readouterr().out


@pytest.mark.parametrize("name", ["mobilenet", "super_resolution"])
def test_an_exported_network_equals_its_onnx_file(name, monkeypatch):
    published_folder(), onnx_folder()
    network = NETWORKS[name]
    expected = cpu.onnx_runtime(network, threads=1)(network.input())
    monkeypatch.delenv("GRAPHDSL_ONNX")
    assert_close(cpu.onnx_runtime(network, threads=1)(network.input()), expected)


@pytest.mark.parametrize("wrong", [1.001, np.nan])
def test_a_wrong_result_is_not_timed(wrong):
    with pytest.raises(dml.GraphDSLError, match="differs"):
        timing.check("net", np.full(4, wrong), np.ones(4), "the oracle")


def test_new_sizes_are_new_and_inside_the_profile():
    assert sorted(sizes.FAMILIES["squeezenet"].other_sizes(100)) == [(n,) for n in range(1, 32)]


@pytest.mark.slow
def test_the_sizes_benchmark_prints_its_three_tables(capsys):
    published_folder()
    assert sizes.main(["--networks", "squeezenet", "--rounds", "1", "--sizes", "2"]) == 0
    tables = capsys.readouterr().out.strip().split("\n\n")
    static, first, start = ([row.split(" | ") for row in x.splitlines()[2:]] for x in tables)
    assert [row[:2] for row in static] == [["| SqueezeNet", "N=32"]]
    assert [row[1:3] for row in first] == [["yes", "2"], ["no", "2"]]
    assert [row[0] for row in start] == ["| N=1", "| Symbolic N, two profiles"]
