"""Random numbers. ONNX leaves its generator to the engine, so ours is written out in integers."""

from collections.abc import Mapping
from typing import Any

import numpy as np

from graphdsl.ir.scalar import Call, Constant, Scalar, Slot
from graphdsl.ir.tensor import INT64, UINT64, computed_as
from graphdsl.onnx.exporter.graph import Value
from graphdsl.onnx.exporter.registry import Result, writer
from graphdsl.onnx.exporter.writers.fills import fill_value_sequence
from graphdsl.ops.core import draws

_KEY, _NUMBER, _PLACE = Slot("key", UINT64), Slot("number", UINT64), Slot("place", INT64)
_NODES = {
    "add": "Add",
    "and": "BitwiseAnd",
    "divide": "Div",
    "less": "Less",
    "maximum": "Max",
    "minimum": "Min",
    "multiply": "Mul",
    "negate": "Neg",
    "select": "Where",
    "shift_right": "BitShift",
    "subtract": "Sub",
    "xor": "BitwiseXor",
}


@writer
def random_uniform(result: Result, seed: Value, low: float, high: float, **_: Any) -> Value:
    formula = draws.uniform(draws.draw(_KEY, _PLACE), low, high, result.dtype)
    return _drawn(result, seed, formula)


@writer
def random_normal(result: Result, seed: Value, mean: float, scale: float, **_: Any) -> Value:
    return _drawn(result, seed, draws.normal(draws.draw(_KEY, _PLACE), mean, scale, result.dtype))


@writer
def random_categorical(result: Result, logits: Value, seed: Value, **_: Any) -> Value:
    graph, dtype = result.graph, computed_as(logits.dtype)
    scores = Result(graph, (*result.shape, logits.shape[-1]), dtype)
    noise = _drawn(scores, seed, draws.gumbel(draws.draw(_KEY, _PLACE), dtype))
    rows = logits.astype(dtype).apply("Unsqueeze", graph.sizes([-2]))
    relative = rows - rows.apply("ReduceMax", graph.sizes([-1]))
    return (relative + noise).apply("ArgMax", axis=len(result.shape), keepdims=0)


def _drawn(result: Result, seed: Value, formula: Scalar) -> Value:
    graph, (length,) = result.graph, seed.shape or [1]
    assert isinstance(length, int)
    vector = seed.astype(UINT64).reshape([length])
    key, *others = (vector.apply("Gather", graph.number(x, INT64)) for x in range(length))
    for other in others:
        key = _written(draws.folded(_KEY, _NUMBER), {_KEY: key, _NUMBER: other})
    places = fill_value_sequence(Result(graph, result.shape, INT64), 0, 1)
    return _written(formula, {_KEY: key, _PLACE: places})


def _written(formula: Scalar, slots: Mapping[Scalar, Value]) -> Value:
    """Write a node for each step of a formula, given the values of its slots."""
    graph, values = slots[_KEY].graph, dict(slots)

    def visit(node: Scalar) -> Value:
        if node not in values:
            values[node] = write(node, [visit(x) for x in node.operands])
        return values[node]

    def write(node: Scalar, operands: list[Value]) -> Value:
        if isinstance(node, Constant):
            return graph.store(np.array(node.value, node.dtype))
        assert isinstance(node, Call)
        if node.function == "cast":
            return operands[0].astype(node.dtype)
        direction = "RIGHT" if node.function == "shift_right" else None
        return graph.emit(_NODES[node.function], *operands, direction=direction)

    return visit(formula)
