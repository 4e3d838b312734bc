"""What the tests of the importer share."""

import os

import numpy as np
import onnx
import onnx.parser

import graphdsl as dml
from tests.support import assert_close


def parse(text, opset=18, domains="", **initializers):
    """A model from ONNX's text syntax."""
    model = onnx.parser.parse_model(
        f'<ir_version: 10, opset_import: ["": {opset}{domains}]> {text}'
    )
    for name, array in initializers.items():
        model.graph.initializer.append(onnx.numpy_helper.from_array(np.asarray(array), name))
    return model


def onnx_runtime(model):
    """A function from inputs by name to outputs by name. Nothing in the graph is rewritten."""
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    options = onnxruntime.SessionOptions()
    options.log_severity_level = 3
    options.graph_optimization_level = onnxruntime.GraphOptimizationLevel.ORT_DISABLE_ALL
    source = model.SerializeToString() if isinstance(model, onnx.ModelProto) else str(model)
    session = onnxruntime.InferenceSession(source, options)
    names = [output.name for output in session.get_outputs()]
    return lambda inputs: dict(zip(names, session.run(None, inputs), strict=True))


def assert_matches(model, device, *feeds, tolerance=1e-5, **options):
    """One build gives ONNX Runtime's types, shapes and values for each dict of inputs."""
    builder = dml.from_onnx(model, device, **options)
    built, oracle = builder.build(), onnx_runtime(model)
    for inputs in feeds:
        results, expected = built.run(inputs), oracle(inputs)
        assert list(results) == list(expected)
        for name, array in expected.items():
            assert results[name].dtype == array.dtype
            assert_close(results[name], array, tolerance)
    return builder
