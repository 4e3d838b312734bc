"""Files with a batch of 1 written into a Reshape."""

import numpy as np
import pytest

import graphdsl as dml
from tests.onnx.support import onnx_runtime, parse
from tests.support import assert_close, noise


def reshaper(target, batch=1, order=(0, 1, 2)):
    text = f"""g (float[{batch}, 4, 6] x) => (float[] y) {{
        moved = Transpose<perm = {list(order)}>(x)
        flat = Reshape(moved, target)
        y = Softmax(flat)
    }}"""
    return parse(text, target=np.int64(target))


@pytest.mark.parametrize("target", [[1, 24], [1, -1], [1, 2, -1], [-1, 24], [0, 3, 8]])
def test_each_item_gets_the_result_that_it_would_alone(device, target):
    model, batch = reshaper(target), noise(3, 4, 6)
    built, alone = (
        dml.from_onnx(model, device, shapes={"x": ["N", 4, 6]}).build(),
        onnx_runtime(model),
    )
    assert_close(built(batch), np.concatenate([alone({"x": x[None]})["y"] for x in batch]))


@pytest.mark.parametrize(
    ("target", "batch", "order"),
    [
        ([4, -1], "N", (0, 1, 2)),
        ([1, 1, 24], "N", (0, 1, 2)),
        ([4, 1, 6], "N", (1, 0, 2)),
        ([1, -1], "N", (1, 0, 2)),
        ([1, -1], 3, (0, 1, 2)),
        ([4, -1], 3, (0, 1, 2)),
        ([1, 24], 3, (0, 1, 2)),
    ],
)
def test_otherwise_the_error_names_the_node_and_the_remedy(target, batch, order):
    with pytest.raises(dml.GraphDSLError, match=r"batch of 1.*dynamic batch axis.*Reshape 'flat'"):
        dml.from_onnx(reshaper(target, order=order), "reference", shapes={"x": [batch, 4, 6]})


@pytest.mark.parametrize("target", [[-1, 24], [0, -1], [0, 3, 8]])
def test_a_fixed_batch_is_taken_where_the_target_leaves_it_open(target):
    builder = dml.from_onnx(reshaper(target), "reference", shapes={"x": [3, 4, 6]})
    assert builder.outputs["y"].shape[0] == 3


def test_a_file_that_declares_a_symbolic_batch_means_what_it_says():
    builder = dml.from_onnx(reshaper([1, -1], batch="N"), "reference")
    assert builder.build()(noise(3, 4, 6)).shape == (1, 72)


def test_inclusion_is_guarded_too():
    x = dml.GraphBuilder("reference").input("x", ["N", 4, 6])
    assert dml.include_onnx(reshaper([1, -1]), {"x": x})["y"].shape == (x.shape[0], 24)
