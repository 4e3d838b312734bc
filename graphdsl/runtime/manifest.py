"""Converts a model to and from a JSON manifest and a list of arrays. See docs/saving.md."""

import inspect
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from typing import Any, get_args

from graphdsl.compiler.target import Choices
from graphdsl.errors import ArgumentError, UnsupportedError
from graphdsl.garbage import collecting_rarely
from graphdsl.graph.arguments import as_choice, as_dtype, as_integer, as_name, as_scope, as_size
from graphdsl.graph.attributes import from_json, to_json
from graphdsl.graph.descriptions import TensorDesc
from graphdsl.graph.operator_graph import Network, OperatorGraph, declare_source
from graphdsl.graph.records import (
    Declaration,
    Operand,
    Operator,
    Requirement,
    Role,
    ScopePath,
    Source,
)
from graphdsl.ir.evaluation import Sizes
from graphdsl.ir.index import Shape, Symbol
from graphdsl.ir.primitives import Precision
from graphdsl.ir.shapes import symbols_in
from graphdsl.ir.tensor import Array, Tensor
from graphdsl.limits import DECLARATIONS, SCOPE_DEPTH
from graphdsl.ops.core.recording import Invocation, each_operand, record
from graphdsl.ops.library import OPERATORS
from graphdsl.runtime.profiles import Range, Ranges

Json = dict[str, Any]
ReadArray = Callable[[int, Tensor], Array]
Tuning = Mapping[str, Choices]
"""Tuned choices, by the description of the device that they were timed on."""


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
    """Return a model's manifest, and the arrays that it refers to by number."""
    network = saved.network
    _expect_in_limit(len(network.declarations))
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
        {"value": numbers[tensor], "never_negative": to_json(x.conditions), "message": x.message}
        for tensor, x in network.further_requirements
    ]
    updates = {x.name: numbers[x.update] for x in network.states if x.is_updated}
    return {
        "precision": saved.precision,
        "profiles": [{str(key): x for key, x in ranges.of.items()} for ranges in saved.profiles],
        "fixed": {str(symbol): size for symbol, size in saved.fixed.items()},
        "sources": sources,
        "operators": operators,
        "checks": checks,
        "outputs": {name: numbers[tensor] for name, tensor in network.outputs.items()},
        **({"updates": updates} if updates else {}),
        **({"tuning": saved.tuning} if saved.tuning else {}),
    }, arrays


@collecting_rarely()
def restore(manifest: Json, read_array: ReadArray) -> Saved:
    """Rebuild a model by replaying its declarations, so that each is checked again."""
    replay = Replay(manifest, read_array)
    for entry in manifest["operators"]:
        replay.declare(entry)
    graph, values = replay.graph, replay.values
    for check in manifest["checks"]:
        conditions = tuple(as_size(x, "a check") for x in from_json(check["never_negative"]))
        graph.require(_value(values, check["value"]), Requirement(conditions, check["message"]))
    for name, number in manifest.get("updates", {}).items():
        graph.update(name, _value(values, number))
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
    return Saved(graph.extract(outputs), replay.weights, precision, profiles, fixed, tuning)


class Replay:
    """Rebuilds a manifest's graph: all of its sources first, and then an operator at a time.

    Without `read_array` the sources have no data, which is enough to learn types and shapes.
    """

    def __init__(self, manifest: Json, read_array: ReadArray | None) -> None:
        _expect_in_limit(len(manifest["sources"]) + len(manifest["operators"]))
        self.graph = OperatorGraph()
        self.values: list[Tensor] = []
        self.weights: dict[Source, Array] = {}
        for entry in manifest["sources"]:
            source = _restore_source(self.graph, entry, read_array, self.weights)
            self.values += source.results.values()

    def declare(self, entry: Json) -> list[int]:
        """Add the operator of this record, and return the numbers of its results."""
        kind, name = entry["kind"], as_name(entry["name"])
        if kind not in OPERATORS:
            raise UnsupportedError(f"there is no operator {kind!r}; a newer graphdsl may have it")
        attributes = {key: from_json(value) for key, value in entry["attributes"].items()}
        if "builder" in inspect.signature(OPERATORS[kind]).parameters:
            attributes["builder"] = None
        arguments = each_operand(entry["inputs"], self.operand)
        location, scope = str(entry["location"]), _restore_scope(entry)
        sizes = [as_name(x) for x in entry.get("sizes", ())]
        call = Invocation(kind, name, location, arguments, attributes, scope, sizes=sizes)
        first = len(self.values)
        self.values += record(self.graph, call)[1].results.values()
        return list(range(first, len(self.values)))

    def operand(self, reference: Any) -> Operand:
        """Resolve a record's input: a value's number, a converted value or a symbolic size."""
        match reference:
            case {"size": _, "type": dtype}:
                return Operand(from_json(reference), as_dtype(dtype))
            case {"value": number, "type": dtype}:
                return Operand(_value(self.values, number), as_dtype(dtype))
        return Operand(tensor := _value(self.values, reference), tensor.dtype)

    def shape(self, reference: Any) -> Shape:
        value = self.operand(reference).value
        return value.shape if isinstance(value, Tensor) else ()


def _expect_in_limit(declarations: int) -> None:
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
        **_describe_scope(source.scope),
    }
    if source.is_frozen:
        entry["frozen"] = True
    if desc.strides is not None:
        entry["strides"] = desc.strides
    least = TensorDesc(desc.data_type, desc.sizes, desc.strides).total_tensor_size_in_bytes
    if desc.total_tensor_size_in_bytes != least:
        entry["bytes"] = desc.total_tensor_size_in_bytes
    if array is not None and source.role == "state":
        entry["initial_sizes"] = list(array.shape)
    if array is not None:
        entry["array"] = len(arrays)
        arrays.append(array)
    return entry


def _restore_source(
    graph: OperatorGraph,
    entry: Json,
    read_array: ReadArray | None,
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
    if graph.find(name) or (role in ("weight", "constant") and symbols_in(desc.sizes)):
        raise ArgumentError(f"{name!r} is declared twice, or is stored but has symbolic sizes")
    if role == "state" and desc.strides is not None:
        raise ArgumentError(f"the state {name!r} has strides")
    scope = _restore_scope(entry)
    declaration = declare_source(name, role, desc, None, scope)
    source = declaration.subject
    assert isinstance(source, Source)
    if read_array and role == "constant":
        array = read_array(entry["array"], source.buffer)
        declaration = declare_source(name, role, desc, array, scope)
    elif read_array and role == "state" and "array" in entry:
        shape = tuple(as_integer(size, "a size", 0) for size in entry["initial_sizes"])
        array = read_array(entry["array"], Tensor(name, shape, source.buffer.dtype))
        declaration = declare_source(name, role, desc, array, scope)
    elif read_array and role == "weight" and "array" in entry:
        weights[source] = read_array(entry["array"], source.buffer)
    graph.add(declaration)
    if role == "constant" and entry.get("frozen"):
        graph.freeze(*declaration.results.values())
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
        **_describe_scope(operator.scope),
        **({"sizes": operator.sizes} if operator.sizes else {}),
    }


def _describe_scope(scope: ScopePath) -> Json:
    return {"scope": ".".join(scope)} if scope else {}


def _restore_scope(entry: Json) -> ScopePath:
    return as_scope(entry["scope"])[:SCOPE_DEPTH] if "scope" in entry else ()


def _value(values: list[Tensor], number: Any) -> Tensor:
    return values[as_integer(number, "a value's number", 0)]
