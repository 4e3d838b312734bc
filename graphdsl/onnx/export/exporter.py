"""Walks a builder's records, and gives each operator to its writer."""

import inspect
from dataclasses import replace
from typing import Any

import onnx
from onnx import helper

from graphdsl.builder import GraphBuilder
from graphdsl.errors import ArgumentError, UnsupportedError
from graphdsl.graph.attributes import from_json
from graphdsl.graph.records import Operator, Source
from graphdsl.graph.size_text import parse_size
from graphdsl.ir.index import Symbol
from graphdsl.ir.tensor import FLOAT64, DType, Tensor
from graphdsl.onnx.export.draft import Draft, Inexpressible, Value, element_type
from graphdsl.onnx.export.registry import WRITERS, Result
from graphdsl.onnx.export.writers.activations import activate
from graphdsl.ops.expression import OPERATORS, scope_of, tensor_of
from graphdsl.ops.promotion import float_beside, size_type

_NOT_ARGUMENTS = ("name", "builder")


class Exporter:
    def __init__(self, builder: GraphBuilder) -> None:
        if not builder.outputs:
            raise ArgumentError("there is nothing to export: mark a result with builder.output")
        self._outputs = {name: tensor_of(x) for name, x in builder.outputs.items()}
        self._graph = scope_of(next(iter(builder.outputs.values()))).graph
        self._network = self._graph.extract(self._outputs)
        # A weight that has no value yet can only be an input.
        unbound = [x for x in self._network.weights if x.array is None]
        self._inputs = [*self._network.inputs, *unbound]
        self._draft = Draft([*(x.name for x in self._inputs), *self._outputs])
        self._values: dict[Tensor, Value] = {}
        self._refusals: list[str] = []

    def export(self) -> onnx.ModelProto:
        for source in self._inputs:
            self._declare_input(source)
        for operator in self._needed_operators():
            self._write(operator)
        if self._refusals:
            raise UnsupportedError("\n  ".join(["ONNX cannot express:", *self._refusals]))
        draft = self._draft
        inputs, outputs = (
            [_describe(x) for x in xs] for xs in (draft.inputs, self._name_outputs())
        )
        graph = helper.make_graph(draft.nodes, "graphdsl", inputs, outputs, draft.initializers)
        opsets = [helper.make_opsetid("", draft.opset)]
        # Engines refuse a newer format than they know, and onnx would write its own newest.
        version = helper.find_min_ir_version_for(opsets)
        return helper.make_model(
            graph, opset_imports=opsets, ir_version=version, producer_name="graphdsl"
        )

    def _declare_input(self, source: Source) -> None:
        tensor = self._graph.find(source.name)
        assert tensor
        if tensor is not source.buffer:
            self._refusals.append(f"the input {source.name!r}: ONNX tensors have no strides")
        self._values[tensor] = Value(self._draft, source.name, tensor.dtype, tensor.shape)
        self._draft.inputs.append(self._values[tensor])

    def _needed_operators(self) -> list[Operator]:
        names = {self._graph.name_of(tensor) for tensor in self._outputs.values()}
        needed = []
        for operator in reversed(list(self._graph.operators())):
            if not names.isdisjoint(operator.outputs):
                needed.append(operator)
                names.update(_operand_names(operator))
        return needed[::-1]

    def _write(self, operator: Operator) -> None:
        self._draft.stem = operator.name
        tensors = [x for name in operator.outputs if (x := self._graph.find(name))]
        try:
            values = self._call_writer(operator, tensors[0])
            values = [x.astype(tensor.dtype) for x, tensor in zip(values, tensors, strict=True)]
        except Inexpressible as reason:
            self._refusals.append(f"{operator}: {reason}")
            # Stand-ins let the walk go on, to find every other refusal.
            values = [Value(self._draft, operator.name, x.dtype) for x in tensors]
        for value, tensor in zip(values, tensors, strict=True):
            self._values[tensor] = replace(value, shape=tensor.shape)

    def _call_writer(self, operator: Operator, first: Tensor) -> list[Value]:
        if operator.kind not in WRITERS:
            raise Inexpressible("it has no such operator")
        arguments = self._arguments(operator)
        activation = arguments.pop("fused_activation", None)
        written = WRITERS[operator.kind](Result(self._draft, first.shape, first.dtype), **arguments)
        return [activate(written, activation)] if isinstance(written, Value) else list(written)

    def _arguments(self, operator: Operator) -> dict[str, Any]:
        parameters = inspect.signature(OPERATORS[operator.kind]).parameters
        arguments = {key: x.default for key, x in parameters.items() if key not in _NOT_ARGUMENTS}
        arguments |= {key: from_json(value) for key, value in operator.attributes.items()}
        tensors = [x for name in _operand_names(operator) if (x := self._graph.find(name))]
        beside = [x.dtype for x in tensors if not self._is_stored_double(x)] or [FLOAT64]
        for key, names in operator.inputs.items():
            if isinstance(names, list):
                arguments[key] = [self._operand(name, beside) for name in names]
            else:
                arguments[key] = self._operand(names, beside)
        return arguments

    def _operand(self, name: str, beside: list[DType]) -> Value:
        """An operand in the type that `@operator` gave it. A size is recorded as its formula."""
        tensor = self._graph.find(name)
        if tensor is None:
            return self._draft.number(parse_size(name), size_type(beside))
        value = self._value(tensor)
        return value.astype(float_beside(beside)) if self._is_stored_double(tensor) else value

    def _value(self, tensor: Tensor) -> Value:
        if tensor not in self._values:
            source = self._graph.source_of(tensor)
            assert source and source.array is not None
            self._values[tensor] = self._draft.store(source.array, source.name)
        return self._values[tensor]

    def _is_stored_double(self, tensor: Tensor) -> bool:
        source = self._graph.source_of(tensor)
        return tensor.dtype == FLOAT64 and source is not None and source.array is not None

    def _name_outputs(self) -> list[Value]:
        """Give each output's name to the node that makes it, or else to an Identity."""
        made = {name for node in self._draft.nodes for name in node.output}
        input_names = {x.name for x in self._inputs}
        renamed: dict[str, str] = {}
        for name, tensor in self._outputs.items():
            value = self._value(tensor)
            if name in input_names:
                if value.name != name:
                    raise ArgumentError(f"in ONNX, {name!r} cannot name an input and an output")
            elif value.name in made and value.name not in renamed:
                renamed[value.name] = name
            else:
                renamed[value.apply("Identity").name] = name
        for node in self._draft.nodes:
            for names in (node.input, node.output):
                names[:] = [renamed.get(name, name) for name in names]
        return [Value(self._draft, name, x.dtype, x.shape) for name, x in self._outputs.items()]


def _operand_names(operator: Operator) -> list[str]:
    return [name for x in operator.inputs.values() for name in ([x] if isinstance(x, str) else x)]


def _describe(value: Value) -> onnx.ValueInfoProto:
    """ONNX has names for sizes but no arithmetic, so a compound size is left unknown."""
    sizes = [
        x if isinstance(x, int) else x.name if isinstance(x, Symbol) else None for x in value.shape
    ]
    return helper.make_tensor_value_info(value.name, element_type(value.dtype), sizes)
