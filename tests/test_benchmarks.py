import numpy as np
import pytest

import graphdsl as dml
from benchmarks import cpu, timing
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
