"""Writers for operators that find elements, whose results have sizes from data."""

from graphdsl.ir.index import product
from graphdsl.ir.tensor import BOOL, FLOAT32, INT64, UINT64, computed_as, is_float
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
    if input.dtype == UINT64:
        raise Inexpressible("engines' Unique does not take uint64")
    graph, order = result.graph, int(sorted)
    if not is_float(input.dtype):  # Engines have kernels for few types.
        return graph.emit_several(4, "Unique", input.astype(INT64), axis=axis, sorted=order)

    # Engines cannot order NaN, so they are given integers that are in the same order.
    input = input.reshape([product(input.shape)]) if axis is None else input
    axis = (axis or 0) % input.rank
    length, others = input.shape[axis], [x for x in range(input.rank) if x != axis]
    shape = length, product(input.shape[x] for x in others)
    wide = input.astype(computed_as(input.dtype))
    rows = wide.apply("Transpose", perm=[axis, *others]).reshape(shape)
    is_nan = rows.apply("IsNaN")
    numbers = is_nan.apply("Where", graph.number(0, rows.dtype), rows)
    ranks = graph.emit_several(4, "Unique", numbers)[2].reshape(shape)
    keys = is_nan.apply("Where", graph.number(product(shape), INT64), ranks)
    if not equal_nan:  # One more column sets apart each row that holds NaN.
        places = graph.emit("Range", *(graph.number(x, INT64) for x in (1, length + 1, 1)))
        counts = is_nan.astype(INT64).apply("ReduceSum", graph.sizes([1]))
        keys = keys.apply("Concat", counts * places.reshape([length, 1]), axis=1)
    along = None if equal_nan and not others else 0
    _, firsts, *rest = graph.emit_several(4, "Unique", keys, axis=along, sorted=order)
    return [input.apply("Gather", firsts, axis=axis), firsts, *rest]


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
