import numpy as np
import pytest

import graphdsl as dml
from benchmarks import cpu
from tests.support import onnx_folder, published_folder


def test_the_cpu_benchmark_prints_a_row_for_each_thread_count(capsys):
    published_folder(), onnx_folder()
    assert cpu.main(["--networks", "mnist", "--threads", "1", "2", "--rounds", "1"]) == 0
    rows = [line.split(" | ") for line in capsys.readouterr().out.splitlines()[2:]]
    assert [row[:2] for row in rows] == [["| MNIST", "1"], ["| MNIST", "2"]]


@pytest.mark.parametrize("wrong", [1.001, np.nan])
def test_a_wrong_result_is_not_timed(wrong):
    with pytest.raises(dml.GraphDSLError, match="differs"):
        cpu.check("net", np.full(4, wrong), np.ones(4))
