"""A detector's head, with its filtering and suppression, as PyTorch exports it."""

import functools
import io
import warnings

import numpy as np
import onnx
import pytest
import torch
from torch import nn

import graphdsl as dml
from tests.onnx.exporter.checks import open_session
from tests.ops.checks import assert_same
from tests.support import assert_close, noise

CLASSES = 5


class Suppression(torch.autograd.Function):
    """Stands for ONNX's operator while the older exporter traces a module."""

    @staticmethod
    def forward(context, boxes, scores, limit, overlap):
        return torch.zeros(2, 3, dtype=torch.int64)

    @staticmethod
    def symbolic(graph, *operands):
        return graph.op("NonMaxSuppression", *operands)


def suppress(*operands):
    if torch.jit.is_tracing():
        return Suppression.apply(*operands)
    count = operands[1].nonzero().shape[0]  # Any size from data will do for the newer exporter.
    return torch.onnx.ops.symbolic(
        "::NonMaxSuppression", operands, dtype=torch.int64, shape=(count, 3), version=18
    )


def at_most(limit, size):
    if torch.jit.is_tracing():
        return torch.minimum(size, torch.tensor(limit))
    return torch.sym_min(size, limit)


class Head(nn.Module):
    def __init__(self):
        super().__init__()
        torch.manual_seed(0)
        self.predict = nn.Conv2d(8, 4 + CLASSES, 3, padding=1)

    def forward(self, features, threshold):
        cells = self.predict(features)[0]
        rows, columns = (torch.arange(x, dtype=torch.float32) for x in cells.shape[1:])
        centres = torch.stack(torch.meshgrid(rows, columns, indexing="ij")).flatten(1).T
        cells = cells.flatten(1).T
        reach = cells[:, :4].exp() * 2
        boxes = torch.cat([centres - reach[:, :2], centres + reach[:, 2:]], 1)
        scores, labels = cells[:, 4:].sigmoid().max(1)

        is_likely = scores > threshold
        boxes, scores, labels = boxes[is_likely], scores[is_likely], labels[is_likely]
        scores, best = scores.topk(at_most(60, scores.shape[0]))
        boxes, labels = boxes[best], labels[best]

        apart = boxes + labels[:, None] * 1000
        kept = suppress(apart[None], scores[None, None], torch.tensor([50]), torch.tensor([0.3]))
        kept = kept[:, 2][:25]
        return boxes[kept], scores[kept], labels[kept]


@functools.cache
def exported(is_dynamo):
    example = torch.from_numpy(noise(1, 8, 9, 11)), torch.tensor(0.6)
    names, axes = ["features", "threshold"], {2: "H", 3: "W"}
    with warnings.catch_warnings():
        warnings.simplefilter("ignore")
        if is_dynamo:
            options = {"input_names": names, "dynamic_shapes": (axes, None), "verbose": False}
            return torch.onnx.export(Head().eval(), example, **options).model_proto
        options = {"input_names": names, "dynamic_axes": {"features": axes}, "dynamo": False}
        torch.onnx.export(Head().eval(), example, file := io.BytesIO(), **options)
        return onnx.load_from_string(file.getvalue())


@pytest.mark.parametrize(
    "device",
    [
        pytest.param("cpu", marks=pytest.mark.slow),
        pytest.param("cuda-sim", marks=pytest.mark.exhaustive),
    ],
    indirect=True,
)
@pytest.mark.parametrize("is_dynamo", [False, True], ids=["traced", "dynamo"])
def test_a_detector_gives_the_boxes_of_onnx_runtime(device, is_dynamo):
    proto = exported(is_dynamo)
    assert {"NonZero", "TopK", "NonMaxSuppression"} <= {x.op_type for x in proto.graph.node}
    session, model = open_session(proto), dml.from_onnx(proto, device).build()
    counts = []
    for size, threshold in [((9, 11), 0.7), ((20, 16), 0.5), ((9, 11), 1), ((1, 1), 0)]:
        feed = {"features": noise(1, 8, *size), "threshold": np.array(threshold, np.float32)}
        (*numbers, labels), expected = model.run(feed).values(), session.run(None, feed)
        assert_same(labels, expected[2])
        for result, wanted in zip(numbers, expected, strict=False):
            assert result.shape == wanted.shape
            assert_close(result, wanted)
        counts.append(len(labels))
    assert 1 < counts[0] < 25
    assert counts[1:] == [25, 0, 1]
