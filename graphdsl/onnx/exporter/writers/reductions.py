"""Reductions and running totals."""

from collections.abc import Sequence
from typing import Any

import numpy as np

from graphdsl.graph.enums import AxisDirection, ReduceFunction
from graphdsl.ir.index import product
from graphdsl.ir.tensor import BOOL, INT64
from graphdsl.onnx.exporter.graph import Value
from graphdsl.onnx.exporter.registry import WRITERS, Result, Writer, writer
from graphdsl.ops.core.promotion import number_type
from graphdsl.ops.reduction import Axes, as_reduced_axes

_REDUCTIONS = {
    ReduceFunction.AVERAGE: ("reduce_mean", "ReduceMean"),
    ReduceFunction.L1: ("reduce_l1", "ReduceL1"),
    ReduceFunction.L2: ("reduce_l2", "ReduceL2"),
    ReduceFunction.LOG_SUM: ("reduce_log_sum", "ReduceLogSum"),
    ReduceFunction.LOG_SUM_EXP: ("reduce_log_sum_exp", "ReduceLogSumExp"),
    ReduceFunction.MAX: ("reduce_max", "ReduceMax"),
    ReduceFunction.MIN: ("reduce_min", "ReduceMin"),
    ReduceFunction.MULTIPLY: ("reduce_product", "ReduceProd"),
    ReduceFunction.SUM: ("reduce_sum", "ReduceSum"),
    ReduceFunction.SUM_SQUARE: ("reduce_sum_square", "ReduceSumSquare"),
}
_SEARCHES = {
    ReduceFunction.ARGMAX: ("argmax", "ArgMax"),
    ReduceFunction.ARGMIN: ("argmin", "ArgMin"),
}


def _widened(input: Value, result: Result) -> Value:
    """Cast the input to the type in which it is reduced.

    Engines lack kernels for uint64. A total that widens to it has the same bits in int64. They also
    refuse the largest of no bools, but not that of no bytes.
    """
    if result.dtype == BOOL:
        return input.astype(np.dtype(np.uint8))
    widens_to_unsigned = result.dtype.kind == "u" and result.dtype != input.dtype
    return input.astype(INT64 if widens_to_unsigned else result.dtype)


def _reduction(kind: str) -> Writer:
    def write(result: Result, input: Value, axes: Axes, keepdims: bool) -> Value:
        x, listed = _widened(input, result), as_reduced_axes(axes, input.rank)
        if not listed:
            # To ONNX no axes means all of them, so each element gets one to be reduced along.
            x, listed, keepdims = x.reshape([1, *x.shape]), [0], False
        return x.apply(kind, result.graph.sizes(listed), keepdims=int(keepdims))

    return write


def _search(kind: str) -> Writer:
    def write(
        result: Result,
        input: Value,
        axes: Axes,
        keepdims: bool,
        direction: AxisDirection = AxisDirection.INCREASING,
    ) -> Value:
        listed, last = as_reduced_axes(axes, input.rank), int(direction is AxisDirection.DECREASING)
        input = input.astype(number_type(input.dtype))  # ONNX does not search bools.
        if len(listed) == 1:
            return input.apply(kind, axis=listed[0], keepdims=int(keepdims), select_last_index=last)
        # ONNX searches one axis, so the others are merged into it.
        kept = [axis for axis in range(input.rank) if axis not in listed]
        merged = [product(input.shape[axis] for axis in group) for group in (kept, listed)]
        rows = input.apply("Transpose", perm=kept + listed or None).reshape(merged)
        return rows.apply(kind, axis=1, select_last_index=last).reshape(result.shape)

    return write


WRITERS.update({name: _reduction(kind) for name, kind in _REDUCTIONS.values()})
WRITERS.update({name: _search(kind) for name, kind in _SEARCHES.values()})


@writer
def reduce(
    result: Result, input: Value, function: ReduceFunction, axes: Axes, output_data_type: Any
) -> Value | Sequence[Value]:
    name, _ = (_REDUCTIONS | _SEARCHES)[function]
    return WRITERS[name](result, input, None if axes == [] else axes, keepdims=True)


@writer
def cumulative_summation(
    result: Result, input: Value, axis: int, axis_direction: AxisDirection, has_exclusive_sum: bool
) -> Value:
    return _running("CumSum", result, input, axis, axis_direction, has_exclusive_sum)


@writer
def cumulative_product(
    result: Result,
    input: Value,
    axis: int,
    axis_direction: AxisDirection,
    has_exclusive_product: bool,
) -> Value:
    return _running("CumProd", result, input, axis, axis_direction, has_exclusive_product)


def _running(
    kind: str, result: Result, input: Value, axis: int, direction: AxisDirection, exclusive: bool
) -> Value:
    along, reverse = result.graph.number(axis, INT64), int(direction is AxisDirection.DECREASING)
    return _widened(input, result).apply(kind, along, exclusive=int(exclusive), reverse=reverse)
