"""Lowers one call of an operator, whose operands have their types, and adds it to a graph."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any

from graphdsl.graph.attributes import to_json
from graphdsl.graph.operator_graph import OperatorGraph
from graphdsl.graph.records import Declaration, Operand, Operator, Requirement, ScopePath
from graphdsl.ir.scalar import cast, number
from graphdsl.ir.size_limits import expect_indices_to_fit, expect_loops_in_limits
from graphdsl.ir.tensor import Tensor
from graphdsl.ops.core.lowering import Lowering, map_over, read
from graphdsl.ops.core.registry import OPERATORS


@dataclass(frozen=True)
class Invocation:
    """A call to be recorded, whether it was made by a user or read from a saved model."""

    kind: str
    name: str
    location: str
    arguments: Mapping[str, Operand | list[Operand]]
    attributes: Mapping[str, Any]
    scope: ScopePath = ()
    source_line: str = ""
    sizes: Sequence[str] = ()
    """The names for its sizes from data, if it repeats a record."""


def record(
    graph: OperatorGraph, call: Invocation, constants: Sequence[Declaration] = ()
) -> tuple[Any, Declaration]:
    """Lower `call` and add it to `graph`, along with the `constants` that its operands need.

    Returns what the operator's function returned, and the new declaration.
    """
    lowering = Lowering(name=call.name, graph=graph, names_of_sizes=call.sizes)
    with lowering.writing():
        tensors = each_operand(call.arguments, _as_tensor)
        result = inspect.unwrap(OPERATORS[call.kind])(**tensors, **call.attributes)
    for primitive in lowering.primitives:
        expect_loops_in_limits(primitive)
        expect_indices_to_fit(primitive)
    attributes = {key: to_json(x) for key, x in call.attributes.items() if key != "builder"}
    for constant in constants:
        graph.add(constant)
    results = _named_results(call.name, result)
    inputs = each_operand(call.arguments, lambda x: _name(x, graph))
    sizes = tuple(map(str, lowering.sizes))
    subject = Operator(
        call.name, call.kind, inputs, attributes, tuple(results), call.location, call.scope, sizes
    )
    requirements = tuple(
        Requirement(x.conditions, f"{subject}: {x.message}") for x in lowering.requirements
    )
    declaration = Declaration(
        subject,
        results,
        call.arguments,
        tuple(lowering.primitives),
        requirements,
        lowering.views,
        call.source_line,
        tuple(lowering.controls),
    )
    graph.add(declaration)
    return result, declaration


def each_operand(arguments: Mapping[str, Any], change: Callable[[Any], Any]) -> dict[str, Any]:
    """Apply `change` to each parameter's operand, or to each in its list."""
    return {
        key: [change(x) for x in given] if isinstance(given, list) else change(given)
        for key, given in arguments.items()
    }


def _as_tensor(operand: Operand) -> Tensor:
    """Return an operand as a tensor of its promoted type."""
    value, dtype = operand.value, operand.dtype
    if not isinstance(value, Tensor):
        return map_over((), dtype, lambda _: number(value, dtype))
    if value.dtype != dtype:
        return map_over(value.shape, dtype, lambda at: cast(read(value, at), dtype))
    return value


def _name(operand: Operand, graph: OperatorGraph) -> str:
    value = operand.value
    return graph.name_of(value) if isinstance(value, Tensor) else f"({value})"


def _named_results(name: str, result: Any) -> dict[str, Tensor]:
    """Name the results: `name` for the first, and `name.field` or `name.position` for others."""
    if isinstance(result, Tensor):
        return {name: result}
    labelled = enumerate(result) if isinstance(result, list) else result._asdict().items()
    present = [(label, tensor) for label, tensor in labelled if tensor]
    return {f"{name}.{label}" if i else name: x for i, (label, x) in enumerate(present)}
