import numpy as np
import pytest
from onnx import TensorProto, helper

import graphdsl as dml
from tests.onnx.exporter.checks import open_session
from tests.ops.checks import assert_same, declare, refused
from tests.support import build, run

pytestmark = pytest.mark.slow_on("cuda-sim")

NAMES = ["boxes", "scores", "limit", "overlap", "least"]


def detections(batch, classes, count, seed=0):
    """Boxes on a coarse grid, so that some are flipped or flat, and scores and overlaps tie."""
    random = np.random.default_rng([seed, batch, classes, count])
    boxes = random.integers(-2, 9, (batch, count, 4)) / 2
    scores = random.integers(-4, 17, (batch, classes, count)) / 16
    return boxes.astype(np.float32), scores.astype(np.float32)


def by_onnx_runtime(boxes, scores, limit, overlap, least=None, is_centred=False):
    given = [boxes, scores, np.array([limit]), *np.array([[overlap], [least or 0]], np.float32)]
    feed = dict(zip(NAMES[: 4 if least is None else 5], given, strict=False))
    types = {name: helper.np_dtype_to_tensor_dtype(x.dtype) for name, x in feed.items()}
    graph = helper.make_graph(
        [helper.make_node("NonMaxSuppression", feed, ["y"], center_point_box=int(is_centred))],
        "suppression",
        [helper.make_tensor_value_info(name, types[name], x.shape) for name, x in feed.items()],
        [helper.make_tensor_value_info("y", TensorProto.INT64, [None, 3])],
    )
    model = helper.make_model(graph, opset_imports=[helper.make_opsetid("", 11)], ir_version=8)
    return open_session(model).run(None, feed)[0]


@pytest.mark.parametrize("is_centred", [False, pytest.param(True, marks=pytest.mark.slow)])
def test_suppression_matches_onnx_runtime_at_any_size_and_thresholds(device, is_centred):
    def network(*operands):
        return dml.non_max_suppression(*operands, center_point_box=is_centred)

    model = build(device, network, ["B", "N", 4], ["B", "C", "N"], np.int64(0), [], [])
    for sizes, limit, overlap, least in [
        ((2, 3, 40), 100, 0.25, 0.5),
        ((1, 2, 33), 3, 0.5, -1),
        ((1, 2, 260), 12, 0.0, -0.125),
        ((2, 1, 12), 2**63 - 1, 1.0, 0.0),
        ((1, 1, 1), 1, 0.5, -1),
        ((2, 3, 40), 5, 0.5, 1.0),
        ((2, 3, 40), 0, 0.5, 0.0),
        ((2, 3, 40), -1, 0.5, 0.0),
    ]:
        arguments = *detections(*sizes), limit, overlap, least
        assert_same(model(*arguments), by_onnx_runtime(*arguments, is_centred))
    for sizes in [(0, 3, 5), (2, 0, 5), (2, 3, 0)]:
        assert model(*detections(*sizes), 5, 0.5, 0.0).shape == (0, 3)


def test_by_default_there_is_no_limit_and_no_score_threshold(device):
    boxes, scores = detections(2, 2, 30)
    scores[0, 0, :3] = -np.inf
    model = build(device, lambda *x: dml.non_max_suppression(*x, iou_threshold=0.3), boxes, scores)
    assert_same(model(boxes, scores), by_onnx_runtime(boxes, scores, 30, 0.3))


def test_numbers_serve_as_the_limit_and_thresholds_of_half_precision_boxes():
    boxes, scores = detections(1, 2, 30)
    boxes[0, :2], scores[0, 0, :2] = [[0, 0, 4, 4], [0, 0, 2, 2]], [3, 2]
    halves = boxes.astype(np.float16), scores.astype(np.float16)
    # In float16 this threshold would be 0.25, which is the overlap of the first two boxes.
    result = run("reference", lambda *x: dml.non_max_suppression(*x, 70001, 0.24999, 0), *halves)
    assert_same(result, by_onnx_runtime(boxes, scores, 70001, 0.24999, 0))
    assert not np.array_equal(result, by_onnx_runtime(boxes, scores, 70001, 0.25, 0))


def test_no_boxes_of_a_known_size(device):
    arrays = detections(1, 2, 0)
    model = build(device, lambda *x: dml.non_max_suppression(*x, 5, 0.5, 0.1), *arrays)
    assert model(*arrays).shape == (0, 3)


def test_wrong_shapes_are_refused():
    for shapes in [([9, 4], [9]), ([1, 9, 5], [1, 2, 9]), ([1, 9, 4], [1, 9, 2])]:
        with refused(dml.ShapeError, "non_max_suppression", "must be [batch, boxes, 4]"):
            dml.non_max_suppression(*declare(*shapes))
    with refused(dml.ShapeError, "score_threshold must be one number"):
        dml.non_max_suppression(*declare([1, 9, 4], [1, 2, 9]), 5, 0.5, [0.1, 0.2])
