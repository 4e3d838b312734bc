"""Sizes from data, branches and loops are exported as what ONNX Runtime runs alike."""

import numpy as np
import pytest

import graphdsl as dml
from tests import staged
from tests.onnx.exporter.checks import check_export


@pytest.mark.parametrize("network", staged.NETWORKS)
def test_onnx_runtime_gives_the_same_results(network):
    check_export(staged.declare(network), *staged.FEEDS)


def test_an_arm_holds_what_only_it_needs():
    (node,) = (
        x for x in dml.to_onnx(staged.declare(staged.branch)).graph.node if x.op_type == "If"
    )
    kinds = {x.name: {y.op_type for y in x.g.node} for x in node.attribute}
    assert "MatMul" in kinds["then_branch"] - kinds["else_branch"]
    assert "Exp" in kinds["else_branch"] - kinds["then_branch"]


def test_a_refusal_in_a_loop_names_its_operator():
    def network(builder, x, n):
        def step(y, _):
            return dml.reinterpret(y, "float32", [2, 2], [1, 2], name="odd").reshape(4), None

        return dml.scan(step, x[0] * np.float32(2), x)[:1]

    with pytest.raises(dml.UnsupportedError, match=r"'odd'.*no strides"):
        dml.to_onnx(staged.declare(network))
