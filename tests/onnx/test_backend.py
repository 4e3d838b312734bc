import numpy as np
import onnx
import pytest

import graphdsl as dml
from graphdsl.onnx import backend
from tests.onnx.support import parse
from tests.support import assert_close, noise

RESHAPE = "g (float[6] x, int64[2] s) => (float[A, B] y) { y = Reshape(x, s) }"


def test_it_specialises_on_the_inputs_that_a_build_must_know_and_on_no_others(device, monkeypatch):
    text = """g (float[6] x, int64[2] s, int64[1] axes) => (float[] y) {
        matrix = Reshape(x, s)
        y = Unsqueeze(matrix, axes)
    }"""
    prepared, fixed = backend.prepare(parse(text), device), []

    def recording(*arguments, shapes, values):
        fixed.append({name: value.tolist() for name, value in values.items()})
        return dml.from_onnx(*arguments, shapes=shapes, values=values)

    monkeypatch.setattr(backend, "from_onnx", recording)
    for seed, (shape, axis) in enumerate([([2, 3], 0), ([3, 2], 1), ([1, 6], 0)]):
        x = noise(6, seed=seed)
        (y,) = prepared.run([x, np.int64(shape), np.int64([axis])])
        assert_close(y, np.expand_dims(x.reshape(shape), axis))
    assert fixed == [{"axes": [0]}, {"axes": [1]}]


def test_a_size_from_data_that_is_one_broadcasts():
    text = "g (float[3] x, int64[1] s) => (float[] y) { t = ConstantOfShape(s) y = Add(x, t) }"
    prepared, x = backend.prepare(parse(text), "reference"), noise(3)
    assert_close(prepared.run([x, np.int64([1])])[0], x)
    with pytest.raises(dml.ShapeError, match="do not broadcast"):
        prepared.run([x, np.int64([2])])


@pytest.mark.parametrize("declared", ["float[]", "float[A, B]"])
def test_it_fixes_shapes_where_the_graph_needs_them(declared):
    model = parse(f"g ({declared} x) => (float[] y) {{ y = Squeeze(x) }}")
    prepared = backend.prepare(model, "reference")
    assert [prepared.run(noise(n, 3))[0].shape for n in (1, 2)] == [(3,), (2, 3)]


def test_one_node_runs_by_the_rules_of_a_version():
    node, x = onnx.helper.make_node("Softmax", ["x"], ["y"], axis=0), np.zeros((2, 4), "float32")
    assert backend.run_node(node, [x])[0][0, 0] == 1 / 2
    assert backend.run_node(node, [x], opset_version=11)[0][0, 0] == 1 / 8


def test_what_it_supports():
    assert issubclass(backend.GraphDSLBackend, onnx.backend.base.Backend)
    assert backend.supports_device("CPU")
    assert not backend.supports_device("abacus")
    assert backend.is_compatible(parse(RESHAPE))
    assert not backend.is_compatible(parse("g (float[2, 2] x) => (float y) { y = Det(x) }"))


def test_missing_inputs():
    prepared = backend.prepare(parse(RESHAPE), "reference")
    with pytest.raises(dml.ArgumentTypeError, match=r"takes \['x', 's'\], but got 1"):
        prepared.run([noise(6)])
    with pytest.raises(dml.ArgumentError, match=r"no data for the inputs \['s'\]"):
        prepared.run({"x": noise(6)})
