"""Walks a builder's records, and gives each operator to its writer."""

import inspect
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import replace
from typing import Any

import onnx
from onnx import helper

from graphdsl.builder import GraphBuilder, graph_of
from graphdsl.errors import ArgumentError, UnsupportedError
from graphdsl.graph.attributes import from_json
from graphdsl.graph.records import Declaration, Operand, Operator, Source
from graphdsl.graph.regions import Nesting
from graphdsl.ir.control import Branch, Repeat
from graphdsl.ir.index import Symbol, Symbolic
from graphdsl.ir.tensor import BOOL, INT64, Tensor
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
        self._nesting = Nesting(self._network)
        self._values: dict[Tensor, Value] = {}
        self._refusals: list[str] = []

    def export(self) -> onnx.ModelProto:
        for source in self._inputs:
            self._declare_input(source)
        self._write_block(self._nesting.outermost)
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

    def _write_block(self, declarations: Iterable[Declaration]) -> None:
        for declaration in declarations:
            assert isinstance(declaration.subject, Operator)
            self._write(declaration.subject, declaration)

    def _write(self, operator: Operator, declaration: Declaration) -> None:
        self._onnx.stem = operator.name
        tensors, earlier = list(declaration.results.values()), len(self._onnx.nodes)
        try:
            match declaration.controls:
                case [Branch() as branch]:
                    values = self._branch(branch, declaration)
                case [Repeat() as loop]:
                    values = self._loop(loop, declaration)
                case _:
                    values = self._call_writer(operator, declaration)
            values = [x.astype(tensor.dtype) for x, tensor in zip(values, tensors, strict=True)]
        except Inexpressible as reason:
            self._refusals.append(f"{operator}: {reason}")
            # Stand-ins let the walk go on, to find every other refusal.
            values = [Value(self._onnx, operator.name, x.dtype) for x in tensors]
            for symbol in declaration.defined_sizes:
                self._onnx.define(symbol, self._onnx.number(0, INT64))
        for node in self._onnx.nodes[earlier:]:
            mark(node, operator.scope)
        self._bind(declaration, values)

    def _bind(self, declaration: Declaration, values: Sequence[Value]) -> None:
        tensors = declaration.results.values()
        for value, tensor in zip(values, tensors, strict=True):
            self._values[tensor] = replace(value, shape=tensor.shape)
        if declaration.defined_sizes:
            self._onnx.measure(self._values[x] for x in tensors)

    def _call_writer(self, operator: Operator, declaration: Declaration) -> list[Value]:
        if operator.kind not in WRITERS:
            raise Inexpressible("graphdsl has no ONNX writer for this operator")
        arguments = _attributes(operator) | each_operand(declaration.arguments, self._operand)
        activation = arguments.pop("fused_activation", None)
        first = next(iter(declaration.results.values()))
        result = Result(self._onnx, first.shape, first.dtype, declaration.defined_sizes)
        written = WRITERS[operator.kind](result, **arguments)
        return [activate(written, activation)] if isinstance(written, Value) else list(written)

    def _branch(self, branch: Branch, declaration: Declaration) -> list[Value]:
        graph, arms = self._onnx, {}
        for number, (key, side) in enumerate([("if_true", "then"), ("if_false", "else")]):
            with graph.subgraph():
                self._write_block(self._nesting.arm(branch, number))
                results = self._operands(declaration, key)
                arms[f"{side}_branch"] = self._subgraph(declaration, side, [], results)
        condition = self._operands(declaration, "condition")
        return graph.emit_control("If", condition, [x.dtype for x in branch.outputs], **arms)

    def _loop(self, loop: Repeat, declaration: Declaration) -> list[Value]:
        graph, start = self._onnx, self._nesting.start(loop)
        with graph.subgraph():
            index, *carried = (
                Value(graph, graph.fresh_name(name), x.dtype, x.shape)
                for name, x in start.results.items()
            )
            going = Value(graph, graph.fresh_name(f"{start.subject.name}/condition"), BOOL)
            self._bind(start, [index, *carried])
            self._write_block(self._nesting.body(loop))
            results = self._operands(declaration, "conditions", slice(1, 2)) or [going]
            results += self._operands(declaration, "following")
            results += self._operands(declaration, "rows")
            body = self._subgraph(declaration, "body", [index, going, *carried], results)
        count = None if loop.count is None else graph.number(loop.count, INT64)
        first = next(iter(self._operands(declaration, "conditions", slice(1))), None)
        inputs = [count, first, *self._operands(start, "initial")]
        values = graph.emit_control("Loop", inputs, [x.dtype for x in loop.outputs], body=body)
        for place, output in list(enumerate(loop.outputs))[len(carried) :]:
            # With no round there is no row to see, and engines take its symbolic sizes to be 0.
            if any(isinstance(x, Symbolic) and x not in loop.symbols for x in output.shape[1:]):
                sizes = (
                    values[place].apply("Shape", start=axis, end=axis + 1)
                    if size in loop.symbols
                    else graph.size(size)
                    for axis, size in enumerate(output.shape)
                )
                shape = graph.emit("Concat", *sizes, axis=0)
                values[place] = values[place].apply("Reshape", shape, allowzero=1)
        return values

    def _subgraph(
        self, owner: Declaration, part: str, inputs: Sequence[Value], results: Sequence[Value]
    ) -> onnx.GraphProto:
        """Return the nodes of the open subgraph. Each of its outputs must be a node's own."""
        self._onnx.stem = name = f"{owner.subject.name}/{part}"
        outputs = [replace(x.apply("Identity"), shape=x.shape) for x in results]
        taken, given = ([_describe(x, is_named=False) for x in side] for side in (inputs, outputs))
        return helper.make_graph(self._onnx.nodes, name, taken, given)

    def _operands(self, of: Declaration, key: str, part: slice = slice(None)) -> list[Value]:
        given = of.arguments[key]
        return [self._operand(x) for x in (given[part] if isinstance(given, list) else [given])]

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
        for node in _each_node(self._onnx.nodes):
            for names in (node.input, node.output):
                names[:] = [renamed.get(name, name) for name in names]
        return [Value(self._onnx, name, x.dtype, x.shape) for name, x in self._outputs.items()]


def _each_node(nodes: Iterable[onnx.NodeProto]) -> Iterator[onnx.NodeProto]:
    for node in nodes:
        yield node
        yield from _each_node(x for attribute in node.attribute for x in attribute.g.node)


def _attributes(operator: Operator) -> dict[str, Any]:
    """Return the operator's recorded attributes, with defaults for the other parameters."""
    parameters = inspect.signature(OPERATORS[operator.kind]).parameters
    defaults = {key: x.default for key, x in parameters.items() if key not in _NOT_ARGUMENTS}
    return defaults | {key: from_json(value) for key, value in operator.attributes.items()}


def _describe(value: Value, *, is_named: bool = True) -> onnx.ValueInfoProto:
    """Describe an input or an output. ONNX has no formulas, so a size like `2*N` is left open.

    To ONNX a name is one size for a whole run, which in a subgraph a symbol may not be.
    """
    sizes = [
        x if isinstance(x, int) else x.name if is_named and isinstance(x, Symbol) else None
        for x in value.shape
    ]
    return helper.make_tensor_value_info(value.name, element_type(value.dtype), sizes)
