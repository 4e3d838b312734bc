"""ONNX Runtime, running what `to_onnx` wrote, is the oracle for the exporter."""

import os

import numpy as np
import onnx

import graphdsl as dml
from tests.support import assert_close


def declare(network, *arrays, shapes=None):
    """A builder with `network(*inputs)` as its outputs. It may also take the `builder`."""
    builder = dml.GraphBuilder("reference")
    declared = zip(arrays, shapes or [x.shape for x in arrays], strict=True)
    inputs = [builder.input(f"x{i}", shape, x.dtype) for i, (x, shape) in enumerate(declared)]
    for i, result in enumerate(results_of(network, builder, inputs)):
        builder.output(f"y{i}", result)
    return builder


def results_of(network, builder, inputs):
    code = getattr(network, "__code__", None)
    wants_builder = code and code.co_varnames[:1] == ("builder",)
    results = network(builder, *inputs) if wants_builder else network(*inputs)
    listed = results if isinstance(results, tuple | list) else [results]
    return [x for x in listed if x is not None]


def open_session(proto):
    os.environ["ORT_DISABLE_TELEMETRY"] = "1"
    import onnxruntime

    onnx.checker.check_model(proto, full_check=True)
    options = onnxruntime.SessionOptions()
    options.intra_op_num_threads, options.log_severity_level = 1, 3
    return onnxruntime.InferenceSession(proto.SerializeToString(), options)


def check_export(builder, *feeds, tolerance=1e-5):
    """One exported file gives the builder's own results for each dict of inputs."""
    session, model = open_session(dml.to_onnx(builder)), builder.build()
    for feed in feeds:
        for name, expected in model.run(feed).items():
            (result,) = session.run([name], feed)
            assert (result.dtype, result.shape) == (expected.dtype, expected.shape)
            if expected.dtype.kind == "f":
                assert_close(result, expected, tolerance)
            else:
                np.testing.assert_array_equal(result, expected)


def feed(*arrays):
    return {f"x{i}": array for i, array in enumerate(arrays)}
