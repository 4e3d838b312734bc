"""Converters for reductions along axes."""

from collections.abc import Callable, Mapping
from typing import Any

from graphdsl.graph.records import Operator
from graphdsl.ir.tensor import FLOAT64, is_float
from graphdsl.onnx.importer.node import Node, with_type
from graphdsl.onnx.importer.registry import converter
from graphdsl.ops import library as dml
from graphdsl.ops.core.expression import Expression, scope_of, tensor_of

_EXACT_ON_INTEGERS: dict[str, Callable[..., Expression]] = {
    "ReduceL1": dml.reduce_l1,
    "ReduceMax": dml.reduce_max,
    "ReduceMin": dml.reduce_min,
    "ReduceProd": dml.reduce_product,
    "ReduceSum": dml.reduce_sum,
    "ReduceSumSquare": dml.reduce_sum_square,
}

_OF_FLOATS: dict[str, Callable[..., Expression]] = {
    "ReduceL2": dml.reduce_l2,
    "ReduceLogSum": dml.reduce_log_sum,
    "ReduceLogSumExp": dml.reduce_log_sum_exp,
    "ReduceMean": dml.reduce_mean,
}


@converter(*_EXACT_ON_INTEGERS, *_OF_FLOATS)
def reduce(node: Node) -> Expression:
    x, keepdims = node.input(0), bool(node["keepdims"])
    axes = node.integers("axes") or ([] if node["noop_with_empty_axes"] else None)
    if node.op_type in _EXACT_ON_INTEGERS:
        return with_type(_EXACT_ON_INTEGERS[node.op_type](x, axes, keepdims), x)
    if is_float(x.dtype):
        return _OF_FLOATS[node.op_type](x, axes, keepdims)
    return _OF_FLOATS[node.op_type](x.astype(FLOAT64), axes, keepdims).astype(x.dtype)


@converter("ArgMax", "ArgMin")
def place_of_extreme(node: Node) -> Expression:
    last = node["select_last_index"]
    direction = dml.AxisDirection.DECREASING if last else dml.AxisDirection.INCREASING
    find = dml.argmax if node.op_type == "ArgMax" else dml.argmin
    return find(node.input(0), node["axis"], bool(node["keepdims"]), direction)


@converter("Log")
def log(node: Node) -> Expression:
    """A log of a sum of exponentials is one reduction, which loses no small term to rounding."""
    x = node.input(0)
    if (total := _made_by("reduce_sum", x)) and (terms := _made_by("exp", total[0])):
        return dml.reduce_log_sum_exp(terms[0], **total[1])
    return dml.log(x)


def _made_by(kind: str, value: Expression) -> tuple[Expression, Mapping[str, Any]] | None:
    """Return the operand and attributes of the operator that gave `value`, if it is a `kind`."""
    scope = scope_of(value)
    declaration = scope.graph.declaration_of(tensor_of(value))
    record = declaration.subject
    if isinstance(record, Operator) and record.kind == kind:
        return scope.expression(declaration.operands[0]), record.attributes
    return None
