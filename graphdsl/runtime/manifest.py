"""A model as JSON and a list of arrays, and back. docs/saving.md describes the JSON."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, get_args

from graphdsl.compiler.target import Choices
from graphdsl.errors import ArgumentError, UnsupportedError
from graphdsl.graph.arguments import as_choice, as_dtype, as_integer, as_name, as_size
from graphdsl.graph.attributes import from_json, to_json
from graphdsl.graph.descriptions import TensorDesc
from graphdsl.graph.operator_graph import Network, OperatorGraph, declare_source
from graphdsl.graph.records import Declaration, Operand, Operator, Requirement, Role, Source
from graphdsl.ir.evaluation import Sizes
from graphdsl.ir.index import Symbol
from graphdsl.ir.primitives import Precision
from graphdsl.ir.shapes import symbols_in
from graphdsl.ir.tensor import Array, Tensor
from graphdsl.limits import DECLARATIONS
from graphdsl.ops.library import OPERATORS
from graphdsl.ops.recording import Invocation, each_operand, record
from graphdsl.runtime.profiles import Range, Ranges

Json = dict[str, Any]
Tuning = Mapping[str, Choices]
"""By the description of the device that they were timed on."""


@dataclass(frozen=True)
class Saved:
    """Everything about a model that does not depend on its device."""

    network: Network
    weights: Mapping[Source, Array]
    precision: Precision
    profiles: tuple[Ranges, ...]
    fixed: Sizes
    tuning: Tuning = field(default_factory=dict)


def describe(saved: Saved) -> tuple[Json, list[Array]]:
    network = saved.network
    _expect_few(len(network.declarations))
    arrays: list[Array] = []
    numbers: dict[Tensor, int] = {}
    sources, operators = [], []
    for declaration in network.declarations:
        if isinstance(subject := declaration.subject, Source):
            sources.append(_describe_source(subject, saved.weights, arrays))
        else:
            operators.append(_describe_operator(subject, declaration, numbers))
        for tensor in declaration.results.values():
            numbers[tensor] = len(numbers)
    checks = [
        {"value": numbers[tensor], "never_negative": to_json(x.conditions), "message": x.complaint}
        for tensor, x in network.further_requirements
    ]
    return {
        "precision": saved.precision,
        "profiles": [{str(key): x for key, x in ranges.of.items()} for ranges in saved.profiles],
        "fixed": {str(symbol): size for symbol, size in saved.fixed.items()},
        "sources": sources,
        "operators": operators,
        "checks": checks,
        "outputs": {name: numbers[tensor] for name, tensor in network.outputs.items()},
        **({"tuning": saved.tuning} if saved.tuning else {}),
    }, arrays


def restore(manifest: Json, read_array: Callable[[int, Tensor], Array]) -> Saved:
    """Declare everything again, so that each operator checks its arguments as it first did."""
    _expect_few(len(manifest["sources"]) + len(manifest["operators"]))
    graph = OperatorGraph()
    values: list[Tensor] = []
    weights: dict[Source, Array] = {}
    for entry in manifest["sources"]:
        values += _restore_source(graph, entry, read_array, weights).results.values()
    for entry in manifest["operators"]:
        values += record(graph, _invocation(entry, values))[1].results.values()
    for check in manifest["checks"]:
        conditions = tuple(as_size(x, "a check") for x in from_json(check["never_negative"]))
        graph.require(_value(values, check["value"]), Requirement(conditions, check["message"]))
    outputs = {as_name(name): _value(values, x) for name, x in manifest["outputs"].items()}
    profiles = tuple(
        Ranges({Symbol(name): Range(*limits) for name, limits in profile.items()})
        for profile in manifest["profiles"]
    )
    precision: Any = as_choice(manifest["precision"], get_args(Precision), "the precision")
    fixed: Sizes = {Symbol(name): as_integer(x, name, 0) for name, x in manifest["fixed"].items()}
    tuning = {
        device: {key: as_name(option) for key, option in choices.items()}
        for device, choices in manifest.get("tuning", {}).items()
    }
    return Saved(graph.extract(outputs), weights, precision, profiles, fixed, tuning)


def _expect_few(declarations: int) -> None:
    if declarations > DECLARATIONS:
        raise UnsupportedError(
            f"the model has {declarations:,} sources and operators, but the limit for a saved one "
            f"is {DECLARATIONS:,}"
        )


def _describe_source(source: Source, weights: Mapping[Source, Array], arrays: list[Array]) -> Json:
    desc, array = source.desc, weights.get(source, source.array)
    entry = {
        "name": source.name,
        "role": source.role,
        "type": desc.data_type.value,
        "sizes": to_json(desc.sizes),
    }
    if desc.strides is not None:
        entry["strides"] = desc.strides
    least = TensorDesc(desc.data_type, desc.sizes, desc.strides).total_tensor_size_in_bytes
    if desc.total_tensor_size_in_bytes != least:
        entry["bytes"] = desc.total_tensor_size_in_bytes
    if array is not None:
        entry["array"] = len(arrays)
        arrays.append(array)
    return entry


def _restore_source(
    graph: OperatorGraph,
    entry: Json,
    read_array: Callable[[int, Tensor], Array],
    weights: dict[Source, Array],
) -> Declaration:
    name = as_name(entry["name"])
    role: Any = as_choice(entry["role"], get_args(Role), "a source's role")
    desc = TensorDesc(
        entry["type"],
        sizes=from_json(entry["sizes"]),
        strides=entry.get("strides"),
        total_tensor_size_in_bytes=entry.get("bytes"),
    )
    if graph.find(name) or (role != "input" and symbols_in(desc.sizes)):
        raise ArgumentError(f"{name!r} is declared twice, or is stored but has symbolic sizes")
    declaration = declare_source(name, role, desc, None)
    source = declaration.subject
    assert isinstance(source, Source)
    if role == "constant":
        declaration = declare_source(name, role, desc, read_array(entry["array"], source.buffer))
    elif role == "weight" and "array" in entry:
        weights[source] = read_array(entry["array"], source.buffer)
    graph.add(declaration)
    return declaration


def _describe_operator(
    operator: Operator, declaration: Declaration, numbers: Mapping[Tensor, int]
) -> Json:
    def reference(operand: Operand) -> Any:
        value, dtype = operand.value, operand.dtype
        if not isinstance(value, Tensor):
            return {"size": str(value), "type": dtype.name}
        number = numbers[value]
        return number if value.dtype == dtype else {"value": number, "type": dtype.name}

    return {
        "name": operator.name,
        "kind": operator.kind,
        "inputs": each_operand(declaration.arguments, reference),
        "attributes": operator.attributes,
        "location": operator.location,
    }


def _invocation(entry: Json, values: list[Tensor]) -> Invocation:
    def operand(reference: Any) -> Operand:
        match reference:
            case {"size": _, "type": dtype}:
                return Operand(from_json(reference), as_dtype(dtype))
            case {"value": number, "type": dtype}:
                return Operand(_value(values, number), as_dtype(dtype))
        return Operand(tensor := _value(values, reference), tensor.dtype)

    kind, name = entry["kind"], as_name(entry["name"])
    if kind not in OPERATORS:
        raise UnsupportedError(f"there is no operator {kind!r}; a newer graphdsl may have it")
    attributes = {key: from_json(value) for key, value in entry["attributes"].items()}
    if "builder" in inspect.signature(OPERATORS[kind]).parameters:
        attributes["builder"] = None
    arguments = each_operand(entry["inputs"], operand)
    return Invocation(kind, name, str(entry["location"]), arguments, attributes)


def _value(values: list[Tensor], number: Any) -> Tensor:
    return values[as_integer(number, "a value's number", 0)]
