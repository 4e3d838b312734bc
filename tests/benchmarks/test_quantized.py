import json
import sys

import numpy as np
import pytest

import graphdsl as dml
from benchmarks import quantized
from models import imagenet
from models.command_line import DATA
from tests.support import onnx_folder, published_folder

pytestmark = [pytest.mark.slow, pytest.mark.needs("onnxruntime")]


@pytest.mark.parametrize("form", ["QDQ", "QOperator"])
@pytest.mark.parametrize("name", ["squeezenet", "resnet18"])
def test_a_classifier_keeps_its_top_class(name, form):
    """The file was calibrated on the cat alone."""
    onnx_folder()
    exact, model = quantized.ORIGINALS[name].build(2), quantized.case_for(name, form).build(2)
    assert "uint8 x int8" in model.explain() or "int8 x int8" in model.explain()
    for path in (DATA / "cat.png", published_folder() / "dog2.jpg"):
        x = np.ascontiguousarray(imagenet.to_input(dml.read_picture(path)))
        assert model(x).argmax() == exact(x).argmax()


@pytest.mark.skipif(sys.platform != "linux", reason="memory is read from /proc")
def test_each_table_has_rows_for_both_forms(tmp_path):
    published_folder(), onnx_folder()
    path, tables = tmp_path / "figures.json", ["speed", "memory", "kernels"]
    quick = ["--networks", "squeezenet", "--threads", "1", "--rounds", "1"]
    assert quantized.main([*quick, "--tables", *tables, "--json", str(path)]) == 0
    figures = json.loads(path.read_text())
    for table in tables:
        networks = {row["network"] for row in figures[table]}
        assert networks == {"SqueezeNet, QDQ", "SqueezeNet, QOperator"}
