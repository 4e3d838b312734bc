"""Checks one of ONNX Runtime's own operators against ONNX Runtime."""

import numpy as np
import pytest
from onnx import helper

import graphdsl as dml
from graphdsl.onnx.importer.registry import MICROSOFT, declared_schema
from tests.onnx.support import assert_matches


def model_of(op_type, outputs=None, **arguments):
    """A model of one node, and its inputs. The arrays among `arguments` are the inputs, by name."""
    schema = declared_schema(f"{MICROSOFT}.{op_type}") or declared_schema(op_type)
    feed = {name: x for name, x in arguments.items() if isinstance(x, np.ndarray)}
    attributes = {name: x for name, x in arguments.items() if name not in feed}
    wanted = outputs.split() if outputs else [schema.outputs[0].name]

    def listed(formals, present):
        assert set(present) <= {x.name for x in formals}
        return " ".join(x.name if x.name in present else "" for x in formals).rstrip().split(" ")

    names = listed(schema.inputs, feed), listed(schema.outputs, wanted)
    graph = helper.make_graph(
        [helper.make_node(op_type, *names, domain=schema.domain, **attributes)],
        op_type,
        [
            helper.make_tensor_value_info(name, helper.np_dtype_to_tensor_dtype(x.dtype), x.shape)
            for name, x in feed.items()
        ],
        [helper.make_empty_tensor_value_info(name) for name in wanted],
    )
    opsets = [helper.make_opsetid("", 17), helper.make_opsetid(MICROSOFT, 1)]
    return helper.make_model(graph, opset_imports=opsets, ir_version=9), feed


def check(op_type, outputs=None, *, device="reference", tolerance=1e-5, shapes=None, **arguments):
    model, feed = model_of(op_type, outputs, **arguments)
    return assert_matches(model, device, feed, tolerance=tolerance, shapes=shapes)


def assert_refused(name, op_type, outputs=None, **arguments):
    with pytest.raises(dml.UnsupportedError, match=name):
        dml.from_onnx(model_of(op_type, outputs, **arguments)[0], "reference")


def int32(*values):
    return np.array(values, np.int32)
