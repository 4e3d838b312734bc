"""Writers for operators that find elements, whose results have sizes from data."""

from graphdsl.ir.tensor import BOOL, FLOAT32, INT64
from graphdsl.onnx.exporter.graph import Inexpressible, Value
from graphdsl.onnx.exporter.registry import Result, writer


@writer
def non_zero(result: Result, input: Value) -> Value:
    # Engines have kernels for few types, and differ on a tensor with no axes.
    marks = input.astype(BOOL)
    if input.rank:
        return marks.apply("NonZero")
    bounds = (result.graph.sizes([0]) for _ in range(2))
    return marks.reshape([1]).apply("NonZero").apply("Slice", *bounds)


@writer
def unique(
    result: Result, input: Value, axis: int | None, sorted: bool, equal_nan: bool
) -> list[Value]:
    if input.dtype.kind in "biu":  # Engines have kernels for few types, and NaN is no integer.
        if input.dtype.name == "uint64":
            raise Inexpressible("engines' Unique does not take uint64")
        numbers = input.astype(INT64)
    elif not equal_nan:
        raise Inexpressible("ONNX's Unique cannot keep each NaN apart")
    else:
        numbers = input.astype(FLOAT32) if input.dtype.itemsize < 4 else input
    return result.graph.emit_several(4, "Unique", numbers, axis=axis, sorted=int(sorted))


@writer
def non_max_suppression(
    result: Result,
    boxes: Value,
    scores: Value,
    max_output_boxes_per_class: Value | None,
    iou_threshold: Value | None,
    score_threshold: Value | None,
    center_point_box: bool,
) -> Value:
    if max(boxes.dtype.itemsize, scores.dtype.itemsize) > FLOAT32.itemsize:
        raise Inexpressible("ONNX's NonMaxSuppression does not take float64")
    limit = max_output_boxes_per_class or result.graph.number(2**63 - 1, INT64)
    thresholds = (x and x.astype(FLOAT32).reshape([1]) for x in (iou_threshold, score_threshold))
    return boxes.astype(FLOAT32).apply(
        "NonMaxSuppression",
        scores.astype(FLOAT32),
        limit.astype(INT64).reshape([1]),
        *thresholds,
        center_point_box=int(center_point_box),
    )
