"""Walks the nodes of an ONNX graph or function, and gives each to its converter."""

from __future__ import annotations

from collections import ChainMap
from collections.abc import Iterable, Mapping, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

from onnx import AttributeProto, FunctionProto, GraphProto, NodeProto
from onnx.defs import OpSchema

import graphdsl.limits as limits
from graphdsl.errors import ArgumentError, GraphDSLError, UnsupportedError
from graphdsl.onnx.importer import functions, validation
from graphdsl.onnx.importer.budget import TooManyNodesError, expect_few_nodes
from graphdsl.onnx.importer.folding import NotKnownError
from graphdsl.onnx.importer.node import Node
from graphdsl.onnx.importer.refusals import BlockedError
from graphdsl.onnx.importer.registry import converters, declared_schema
from graphdsl.onnx.importer.translation import Translation
from graphdsl.onnx.importer.upgrading import OLDEST_OPSET, has_old_rules
from graphdsl.ops.core.expression import Expression

REFUSED = object()
"""Stands for the output of a node that could not be converted."""


@dataclass
class Frame:
    """One call of a graph or a function, with the values that its nodes can see by name."""

    translation: Translation
    opsets: Mapping[str, int]
    values: ChainMap[str, Any] = field(default_factory=ChainMap)
    attributes: Mapping[str, AttributeProto] = field(default_factory=dict)
    callers: tuple[str, ...] = ()
    """The nodes that this frame is inside, outermost first."""
    functions_in_use: tuple[FunctionProto, ...] = ()
    converting: str = ""
    """The node that is being converted, as an error names it."""
    repeats: int = 1
    """How many times the loops around this frame will run it."""

    def declare_initializers(self, graph: GraphProto) -> None:
        translation = self.translation
        dense = [(x.name, x) for x in graph.initializer]
        for name, tensor in dense + [(x.values.name, x) for x in graph.sparse_initializer]:
            if name not in self.values.maps[0]:
                scope = () if self.callers else translation.scopes.of_initializer(name, tensor)
                try:
                    with translation.graph.naming("", translation.names, scope):
                        self.values[name] = translation.initializer(name, tensor)
                except GraphDSLError as error:
                    self.values[name] = REFUSED
                    self._refuse(f"the initializer {name!r}", error)

    def run(self, nodes: Iterable[NodeProto]) -> None:
        """Convert nodes in order, and carry on past refusals so that all of them are reported."""
        translation = self.translation
        for proto in nodes:
            first = next(filter(None, proto.output), proto.op_type)
            self.converting = f"{proto.op_type} {proto.name or first!r}"
            results: Sequence[Any] = [REFUSED] * len(proto.output)
            try:
                if self.callers:
                    results = self._convert(proto)
                else:
                    stem, scope = translation.prefix + first, translation.scopes.of_node(proto)
                    with translation.graph.naming(stem, translation.names, scope):
                        results = self._convert(proto)
            except BlockedError:
                pass
            except TooManyNodesError:
                raise
            except GraphDSLError as error:
                self._refuse(self.converting, error)
            self.values.update((x, y) for x, y in zip(proto.output, results, strict=False) if x)

    def look_up(self, name: str) -> Any:
        if name and name not in self.values:
            raise ArgumentError(f"no input, initializer or earlier node gives the value {name!r}")
        return self.values[name] if name else None

    def call_graph(self, graph: GraphProto, arguments: Sequence[Any], rounds: int) -> list[Any]:
        """Convert a branch or a loop's body, which is expected to run `rounds` times in all."""
        expect_few_nodes(self.repeats * rounds * (1 + len(graph.node)))
        self.translation.budget.add(1 + len(graph.initializer))
        if len(arguments) != len(graph.input):
            raise ArgumentError(f"its graph must take {len(arguments)} inputs")
        values = dict(zip((x.name for x in graph.input), arguments, strict=True))
        inner = self._nested(values=self.values.new_child(values), repeats=self.repeats * rounds)
        inner.declare_initializers(graph)
        with self.translation.sizes.apart(), self.translation.graph.guarded():
            inner.run(graph.node)
        return inner._results(x.name for x in graph.output)

    def _convert(self, proto: NodeProto) -> Sequence[Any]:
        self.translation.budget.add_node(map(self.values.get, proto.input))
        proto = functions.with_attributes(proto, self.attributes)
        domain = functions.domain_of(proto)
        values = [self.look_up(name) for name in proto.input]
        if local := self.translation.functions.get((domain, proto.op_type, proto.overload)):
            return self._call_function(local, proto, values)
        name = f"{domain}.{proto.op_type}".removeprefix(".")
        schema, convert = declared_schema(name) or self._schema(proto), converters().get(name)
        if convert is None and not functions.is_function(schema):
            self._inspect_graphs(proto)
            raise UnsupportedError(f"the operator {name} is not supported")
        if schema is not None:
            validation.check_against(schema, proto)
        elif _is_in_later_version(proto):
            raise ArgumentError(f"opset {self.opsets['']} does not have this operator")
        if any(value is REFUSED for value in values):
            self._inspect_graphs(proto)
            raise BlockedError
        node = Node(proto, schema, values, self)
        try:
            result = self._expand(node) if convert is None else convert(node)
        except NotKnownError:
            self._inspect_graphs(proto)
            raise
        results = result if isinstance(result, tuple) else (result,)
        if missing := [name for name in proto.output[len(results) :] if name]:
            raise UnsupportedError(f"its output {missing[0]!r} is not supported")
        if values and self.translation.has_nibbles(values[0]) and _keeps_type(schema):
            for kept in (x for x in results if isinstance(x, Expression)):
                self.translation.as_nibbles(kept)
        return results

    def _expand(self, node: Node) -> tuple[Any, ...]:
        """Convert a node that has no converter, by ONNX's own definition of it as a function."""
        assert node.schema
        version = self.opsets[node.schema.domain]
        function = functions.definition(node.schema, node.proto, node.values, version)
        return tuple(self._call_function(function, node.proto, node.values))

    def _schema(self, proto: NodeProto) -> OpSchema | None:
        domain = functions.domain_of(proto)
        if not domain and domain not in self.opsets:
            raise ArgumentError("the model does not say which opset it uses")
        version = self.opsets.get(domain, 0)
        if not domain and version < OLDEST_OPSET and has_old_rules(proto.op_type, version):
            raise UnsupportedError(
                f"rules from before opset {OLDEST_OPSET} are supported only in the main graph"
            )
        return functions.find_schema(proto.op_type, domain, version)

    def _inspect_graphs(self, proto: NodeProto) -> None:
        """Report the unsupported operators in the graphs of a node that cannot be converted."""
        for graph in (x.g for x in proto.attribute if x.type == AttributeProto.GRAPH):
            needed = (name for node in graph.node for name in node.input)
            self._nested(values=ChainMap(dict.fromkeys(needed, REFUSED))).run(graph.node)

    def _call_function(
        self, function: FunctionProto, caller: NodeProto, arguments: Sequence[Any]
    ) -> list[Any]:
        if len(arguments) > len(function.input) or len(caller.output) > len(function.output):
            raise ArgumentError("it has more inputs or outputs than its function")
        if any(function is outer for outer in self.functions_in_use):
            raise ArgumentError("its function calls itself")
        values = dict.fromkeys(function.input) | dict(zip(function.input, arguments, strict=False))
        inner = self._nested(
            opsets={**self.opsets, **functions.versions(function.opset_import)},
            values=ChainMap(values),
            functions_in_use=(*self.functions_in_use, function),
            attributes={x.name: x for x in (*function.attribute_proto, *caller.attribute)},
        )
        inner.run(function.node)
        pairs = zip(function.output, caller.output, strict=False)
        return inner._results(name if wanted else "" for name, wanted in pairs)

    def _nested(self, **changes: Any) -> Frame:
        if len(self.callers) >= limits.NESTING:
            raise ArgumentError(f"graphs and functions are nested more than {limits.NESTING} deep")
        return replace(self, callers=(*self.callers, self.converting), **changes)

    def _results(self, names: Iterable[str]) -> list[Any]:
        results = [self.look_up(name) for name in names]
        if any(result is REFUSED for result in results):
            raise BlockedError
        return results

    def _refuse(self, subject: str, error: GraphDSLError) -> None:
        self.translation.refuse(" in ".join([subject, *dict.fromkeys(self.callers[::-1])]), error)


def _keeps_type(schema: OpSchema | None) -> bool:
    """Whether all the results of one of ONNX's own operators have its first input's type."""
    if schema is None or schema.domain or not schema.inputs:
        return False
    return all(x.type_str == schema.inputs[0].type_str for x in schema.outputs)


def _is_in_later_version(proto: NodeProto) -> bool:
    """The retired operators have no schema in any version."""
    return functions.find_schema(proto.op_type, "", functions.LAST_VERSION) is not None
