"""Times non-maximum suppression beside ONNX Runtime, on one thread and at a detector's sizes.

Boxes crowd round a few dozen objects, whose classes are mostly the first few, as a detector's do.
"""

import argparse
import functools
import sys
from collections.abc import Sequence

import numpy as np

import graphdsl as dml
from benchmarks.cpu.peers import import_peer
from benchmarks.timing import print_heading, print_row, three_digits, time_call
from graphdsl.ir.tensor import Array
from models.command_line import command

_OBJECTS, _CALLS = 40, 15
_JOBS = [
    (8400, 80, 300, 0.25),
    (8400, 80, 300, 0.001),
    (8400, 80, 100, None),
    (25200, 80, 300, 0.25),
    (25200, 80, 300, 0.001),
    (25200, 80, 100, None),
    (1000, 1, None, None),
    (25200, 1, None, None),
]
"""The boxes, the classes, the most boxes for each class, and the score threshold."""


@command
def main(argv: Sequence[str] | None) -> None:
    argparse.ArgumentParser("python -m benchmarks.suppression", description=__doc__).parse_args(
        argv
    )
    titles = "Boxes", "Classes", "Limit", "Score threshold", "Candidates", "Kept"
    print_heading(*titles, "graphdsl, ms", "ONNX Runtime, ms", "Speed ratio")
    for count, classes, limit, least in _JOBS:
        boxes, scores = _detections(count, classes)
        kept, ours, theirs = _race({"boxes": boxes, "scores": scores}, limit, least)
        sizes = count, classes, limit or "none", least or "none", (scores > (least or -1)).sum()
        print_row(*sizes, kept, three_digits(ours), three_digits(theirs), f"{theirs / ours:.2f}")


def _detections(count: int, classes: int) -> tuple[Array, Array]:
    random = np.random.default_rng(0)
    centres, sizes = random.uniform(0, 640, (count, 2)), random.uniform(10, 120, (count, 2))
    scores = random.lognormal(-11, 2, (classes, count)).clip(0, 1)
    near = random.choice(count, count // 20, replace=False)
    objects = near[random.integers(0, _OBJECTS, len(near))]
    centres[near] = centres[objects] + random.normal(0, 3, (len(near), 2))
    sizes[near] = sizes[objects] * random.uniform(0.9, 1.1, (len(near), 2))
    labels = np.minimum(random.geometric(0.3, count) - 1, classes - 1)
    scores[labels[objects], near] = random.uniform(0, 1, len(near))
    boxes = np.hstack([centres - sizes / 2, centres + sizes / 2])
    return boxes[None].astype(np.float32), scores[None].astype(np.float32)


def _race(
    feed: dict[str, Array], limit: int | None, least: float | None
) -> tuple[int, float, float]:
    """Return how many boxes both engines keep, and the least milliseconds of each."""
    builder = dml.GraphBuilder(dml.Device("cpu", threads=1))
    boxes, scores = (builder.input(name, x.shape) for name, x in feed.items())
    builder.output("kept", dml.non_max_suppression(boxes, scores, limit, 0.45, least))
    runtime = import_peer("onnxruntime")
    options = runtime.SessionOptions()
    options.intra_op_num_threads = 1
    session = runtime.InferenceSession(dml.to_onnx(builder).SerializeToString(), options)
    ours = functools.partial(builder.build(), *feed.values())
    theirs = functools.partial(session.run, None, feed)
    if not np.array_equal(kept := ours(), theirs()[0]):
        raise dml.GraphDSLError("the boxes differ from ONNX Runtime's")
    calls = _CALLS if time_call(theirs) < 100 else 2
    times = np.min([[time_call(ours), time_call(theirs)] for _ in range(calls)], axis=0)
    return len(kept), times[0], times[1]


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
