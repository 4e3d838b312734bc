"""Walks a builder's records, and gives each operator to its writer."""

import inspect
from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import onnx
from onnx import helper

from graphdsl.builder import GraphBuilder, graph_of
from graphdsl.errors import ArgumentError, UnsupportedError
from graphdsl.graph.attributes import from_json
from graphdsl.graph.records import Declaration, Operand, Operator, Source
from graphdsl.ir.index import Symbol
from graphdsl.ir.tensor import Tensor
from graphdsl.onnx.exporter.graph import Inexpressible, OnnxGraph, Value, element_type
from graphdsl.onnx.exporter.registry import WRITERS, Result
from graphdsl.onnx.exporter.writers.activations import activate
from graphdsl.onnx.scopes import PRODUCER, mark
from graphdsl.ops.core.expression import tensor_of
from graphdsl.ops.core.recording import each_operand
from graphdsl.ops.core.registry import OPERATORS

_NOT_ARGUMENTS = ("name", "builder")


class Exporter:
    def __init__(self, builder: GraphBuilder) -> None:
        self._graph = graph_of(builder)
        self._network = self._graph.extract({x: tensor_of(y) for x, y in builder.outputs.items()})
        self._outputs = self._network.results
        if not self._outputs:
            raise ArgumentError("there is nothing to export: mark a result with builder.output")
        # A weight that has no value yet can only be an input.
        unbound = [x for x in self._network.weights if self._graph.value_of(x) is None]
        self._inputs = [*self._network.inputs, *(x.source for x in self._network.states), *unbound]
        self._onnx = OnnxGraph([*(x.name for x in self._inputs), *self._outputs])
        self._values: dict[Tensor, Value] = {}
        self._refusals: list[str] = []

    def export(self) -> onnx.ModelProto:
        for source in self._inputs:
            self._declare_input(source)
        for declaration in self._network.declarations:
            if isinstance(declaration.subject, Operator):
                self._write(declaration.subject, declaration)
        if self._refusals:
            raise UnsupportedError("\n  ".join(["ONNX cannot express:", *self._refusals]))
        written = self._onnx
        inputs, outputs = (
            [_describe(x) for x in xs] for xs in (written.inputs, self._name_outputs())
        )
        for info, source in zip(inputs, self._inputs, strict=True):
            mark(info, source.scope)
        graph = helper.make_graph(written.nodes, "graphdsl", inputs, outputs, written.initializers)
        opsets = [helper.make_opsetid("", written.opset)]
        # Engines refuse a newer format than they know, and onnx would write its own newest.
        version = helper.find_min_ir_version_for(opsets)
        return helper.make_model(
            graph, opset_imports=opsets, ir_version=version, producer_name=PRODUCER
        )

    def _declare_input(self, source: Source) -> None:
        tensor = self._graph.find(source.name)
        assert tensor
        if tensor is not source.buffer:
            self._refusals.append(f"the input {source.name!r}: ONNX tensors have no strides")
        self._values[tensor] = Value(self._onnx, source.name, tensor.dtype, tensor.shape)
        self._onnx.inputs.append(self._values[tensor])

    def _write(self, operator: Operator, declaration: Declaration) -> None:
        self._onnx.stem = operator.name
        tensors, earlier = list(declaration.results.values()), len(self._onnx.nodes)
        try:
            values = self._call_writer(operator, declaration.arguments, tensors[0])
            values = [x.astype(tensor.dtype) for x, tensor in zip(values, tensors, strict=True)]
        except Inexpressible as reason:
            self._refusals.append(f"{operator}: {reason}")
            # Stand-ins let the walk go on, to find every other refusal.
            values = [Value(self._onnx, operator.name, x.dtype) for x in tensors]
        for node in self._onnx.nodes[earlier:]:
            mark(node, operator.scope)
        for value, tensor in zip(values, tensors, strict=True):
            self._values[tensor] = replace(value, shape=tensor.shape)

    def _call_writer(
        self, operator: Operator, operands: Mapping[str, Any], first: Tensor
    ) -> list[Value]:
        if operator.kind not in WRITERS:
            raise Inexpressible("graphdsl has no ONNX writer for this operator")
        arguments = _attributes(operator) | each_operand(operands, self._operand)
        activation = arguments.pop("fused_activation", None)
        written = WRITERS[operator.kind](Result(self._onnx, first.shape, first.dtype), **arguments)
        return [activate(written, activation)] if isinstance(written, Value) else list(written)

    def _operand(self, operand: Operand) -> Value:
        """Return a tensor or a size in the type that its operator promoted it to."""
        value = self._value(operand.value) if isinstance(operand.value, Tensor) else operand.value
        return self._onnx.number(value, operand.dtype)

    def _value(self, tensor: Tensor) -> Value:
        if tensor not in self._values:
            source = self._graph.source_of(tensor)
            array = self._graph.value_of(source) if source else None
            assert source and array is not None
            self._values[tensor] = self._onnx.store(array, source.name)
            mark(self._onnx.initializers[-1], source.scope)
        return self._values[tensor]

    def _name_outputs(self) -> list[Value]:
        """Give each output's name to the node that makes it, or else to an Identity."""
        made = {name for node in self._onnx.nodes for name in node.output}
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
        for node in self._onnx.nodes:
            for names in (node.input, node.output):
                names[:] = [renamed.get(name, name) for name in names]
        return [Value(self._onnx, name, x.dtype, x.shape) for name, x in self._outputs.items()]


def _attributes(operator: Operator) -> dict[str, Any]:
    """Return the operator's recorded attributes, with defaults for the other parameters."""
    parameters = inspect.signature(OPERATORS[operator.kind]).parameters
    defaults = {key: x.default for key, x in parameters.items() if key not in _NOT_ARGUMENTS}
    return defaults | {key: from_json(value) for key, value in operator.attributes.items()}


def _describe(value: Value) -> onnx.ValueInfoProto:
    """Describe an input or an output. ONNX has no formulas, so a size like `2*N` is left open."""
    sizes = [
        x if isinstance(x, int) else x.name if isinstance(x, Symbol) else None for x in value.shape
    ]
    return helper.make_tensor_value_info(value.name, element_type(value.dtype), sizes)
