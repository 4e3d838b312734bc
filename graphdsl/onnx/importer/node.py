"""Node: a converter's view of an ONNX node, with its inputs as expressions."""

from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NoReturn, Protocol

import numpy as np
import onnx
from onnx import AttributeProto, GraphProto, NodeProto
from onnx.defs import OpSchema

import graphdsl.limits as limits
from graphdsl.builder import GraphBuilder, graph_of
from graphdsl.errors import ArgumentError, ArgumentTypeError, ShapeError, UnsupportedError
from graphdsl.graph.records import Requirement
from graphdsl.ir.index import Index, high
from graphdsl.ir.shapes import unproven
from graphdsl.ir.tensor import Array, DType
from graphdsl.onnx.importer.reading import element_type
from graphdsl.onnx.importer.sizes import Integer, as_integers
from graphdsl.onnx.importer.translation import Translation
from graphdsl.ops import library as dml
from graphdsl.ops.core.expression import Expression, tensor_of

Key = int | str
"""An input's position, or the name that the schema gives to an input or an attribute."""


class Enclosing(Protocol):
    """What a node needs from the graph or function that it is in. `Frame` provides it."""

    translation: Translation
    opsets: Mapping[str, int]

    def call_graph(self, graph: GraphProto, arguments: Sequence[Any], rounds: int) -> list[Any]: ...


class Node:
    """One use of an ONNX operator.

    Many arguments were attributes until some version made them inputs. `known`, `integers`, `sizes`
    and `number` take either by name, so `node.integers("axes")` serves every version.
    """

    def __init__(
        self, proto: NodeProto, schema: OpSchema | None, values: Sequence[Any], frame: Enclosing
    ) -> None:
        self.proto, self.schema, self._frame = proto, schema, frame
        self.translation = frame.translation
        self.values = list(values)
        """The inputs as they are: expressions, lists for sequences, and None where left out."""
        self._attributes = {attribute.name: attribute for attribute in proto.attribute}

    @property
    def op_type(self) -> str:
        return self.proto.op_type

    @property
    def opset(self) -> int:
        """The version of the operator set whose rules apply."""
        return self._frame.opsets[""]

    @property
    def builder(self) -> GraphBuilder:
        return self.translation.builder

    @property
    def output_count(self) -> int:
        return len(self.proto.output)

    def wants(self, output: int) -> bool:
        """Whether the node asks for this optional output."""
        return output < self.output_count and bool(self.proto.output[output])

    def __getitem__(self, name: str) -> Any:
        """An attribute, or else its default in the schema, or else None.

        Strings are `str`, tensors are arrays, and repeated values are lists.
        """
        attribute = self._attributes.get(name)
        if attribute is None and self.schema and name in self.schema.attributes:
            attribute = self.schema.attributes[name].default_value
        if attribute is None or attribute.type == AttributeProto.UNDEFINED:
            return None
        return self._decode(onnx.helper.get_attribute_value(attribute))

    def get(self, name: str, default: Any) -> Any:
        """An attribute, with a default for versions or schemas that give none."""
        return default if (value := self[name]) is None else value

    def dtype(self, name: str, default: Any = None) -> DType:
        """The element type that an attribute names. One that is 0 or absent gives `default`."""
        code = self[name]
        return np.dtype(default) if not code and default is not None else element_type(code or 0)

    @property
    def inputs(self) -> list[Expression]:
        """Every input, of an operator that has no optional ones."""
        return [self.input(place) for place in range(len(self.values))]

    def input(self, key: Key) -> Expression:
        if (value := self.optional(key)) is None:
            raise ArgumentError(f"the input {key!r} is missing")
        return value

    def optional(self, key: Key) -> Expression | None:
        """An input, or None if it is left out or this version has no such input."""
        if isinstance(key, str):
            names = [formal.name for formal in self.schema.inputs] if self.schema else []
            key = names.index(key) if key in names else len(self.values)
        value = self.values[key] if key < len(self.values) else None
        if not isinstance(value, Expression | None):
            raise ArgumentTypeError(f"the input {self.proto.input[key]!r} must be a tensor")
        return value

    def with_inputs(self, *values: Expression) -> "Node":
        """This node with other inputs, for the converter of an operator with its attributes."""
        return Node(self.proto, self.schema, values, self._frame)

    def known(self, key: Key) -> Array | None:
        """Return an attribute or an input as an array, or None if it is absent.

        An input that is not known at build is refused.
        """
        if isinstance(key, str) and (attribute := self[key]) is not None:
            return np.asarray(attribute)
        value = self.optional(key)
        return None if value is None else self.value_of(value, self._describe(key))

    def value_of(self, expression: Expression, what: str) -> Array:
        """Return an expression's value, which must be known at build."""
        return self.translation.folder.value(expression, what)

    def known_size(self, size: Index, what: str) -> int:
        """Return a size that must be known at build."""
        if not isinstance(size, int):
            raise self.translation.folder.not_known(what, size.symbols)
        return size

    def is_known(self, key: Key) -> bool:
        """Whether an input is present and is a constant. A weight can be rebound, so it is not."""
        value = self.optional(key)
        return value is not None and self.translation.folder.is_constant(value)

    def integers(self, key: Key, default: Any = None) -> Any:
        """An argument as a flat list of `int`, or `default` if it is absent."""
        if (array := self.known(key)) is None:
            return default
        self.expect_few_parts(array.size, self._describe(key))
        return as_integers(array, self._describe(key))

    def elements(self, key: Key, default: Any = None) -> Any:
        """Like `integers`, but an item may be a symbolic size, or an expression if it is unknown.

        A converter gives special values their meaning with operators, and then calls `as_size`.
        """
        if (value := self.optional(key)) is None:
            return self.integers(key, default)
        what = self._describe(key)
        self.expect_few_parts(self.known_size(value.size, f"the length of {what}"), what)
        return self.translation.sizes.integers(value, what)

    def element(self, key: Key) -> Integer:
        """The one item of `elements`, for an argument that must be present."""
        items: list[Integer] = self.elements(key, [])
        if len(items) != 1:
            raise ArgumentError(f"{self._describe(key)} must be one number, but has {len(items)}")
        return items[0]

    def as_size(self, value: Integer, *, clamped: bool = False) -> Index:
        """Return an integer as a size, which is a size from data if no formula gives it.

        With `clamped` a negative one becomes 0. Otherwise a run that finds one raises.
        """
        return self.translation.sizes.size(value, clamped=clamped)

    def as_tensor(self, value: Integer) -> Expression:
        """Return an integer as an int64 with no axes."""
        if isinstance(value, Expression):
            return value
        return dml.fill_value_constant(self.builder, [], "int64", value)

    def sizes(self, key: Key, default: Any = None) -> Any:
        """Like `integers`, but an item may be a symbolic size, or a size from data."""
        items = self.elements(key)
        return default if items is None else list(map(self.as_size, items))

    def size(self, key: Key) -> Index:
        """The one item of `sizes`, for an argument that must be present."""
        return self.as_size(self.element(key))

    def integer(self, key: Key, default: Any = None) -> Any:
        """An argument with one element as an `int`, or `default` if it is absent."""
        return default if self.number(key) is None else self.integers(key)[0]

    def number(self, key: Key, default: Any = None) -> Any:
        """An argument with one element as a Python number, or `default` if it is absent."""
        if (array := self.known(key)) is None:
            return default
        if array.size != 1:
            raise ArgumentError(f"{self._describe(key)} must be one number, but has {array.size}")
        return array.item()

    def constant(self, value: Any, dtype: Any = None) -> Expression:
        """Declare an array or a number as a constant, whose type no operator will change."""
        return self.translation.constant(np.asarray(value, dtype))

    def call(self, graph: GraphProto, arguments: Sequence[Any] = (), rounds: int = 1) -> list[Any]:
        """Convert a graph attribute on these arguments, and return its results.

        It also sees the values around this node. A loop says how many `rounds` it expects, so that
        too many are refused before the first.
        """
        return self._frame.call_graph(graph, arguments, rounds)

    def expect_few_parts(self, count: int, what: str) -> None:
        if count > limits.PARTS:
            self.refuse(f"{what} has {count:,} items, but the limit is {limits.PARTS:,}")

    def require(self, result: Expression, message: str, conditions: Iterable[Index]) -> None:
        """Require each condition to be zero or more, in any model that needs `result`."""
        open_conditions = unproven(conditions)
        if any(high(condition) < 0 for condition in open_conditions):
            raise ShapeError(message)
        requirement = Requirement(open_conditions, f"{self.op_type} {result.name!r}: {message}")
        graph_of(self.builder).require(tensor_of(result), requirement)

    def refuse(self, reason: str) -> NoReturn:
        """Give up on this node. The error names the node, so `reason` need not."""
        raise UnsupportedError(reason)

    def refuse_any(self, *names: str) -> None:
        """Give up if the node has one of these inputs or outputs, or changes such an attribute."""
        assert self.schema
        outputs = [formal.name for formal in self.schema.outputs]
        for name in names:
            if name in outputs and self.wants(outputs.index(name)):
                self.refuse(f"its output {name!r} is not supported")
            if self.optional(name) is not None:
                self.refuse(f"its input {name!r} is not supported")
            if name in self._attributes:
                default = self.schema.attributes[name].default_value
                if self[name] != self._decode(onnx.helper.get_attribute_value(default)):
                    self.refuse(f"its attribute {name}={self[name]!r} is not supported")

    def _describe(self, key: Key) -> str:
        if isinstance(key, int) and self.schema and key < len(self.schema.inputs):
            key = self.schema.inputs[key].name
        return f"its {key!r}" if isinstance(key, str) else f"its input {key}"

    def _decode(self, value: Any) -> Any:
        match value:
            case bytes():
                return value.decode(errors="replace")
            case list():
                return [self._decode(item) for item in value]
            case onnx.TensorProto() | onnx.SparseTensorProto():
                return self.translation.read(value)
        return value


def with_type(result: Expression, model: Expression) -> Expression:
    """Cast `result` to the type of `model`, for ONNX does not promote where graphdsl does."""
    return result if result.dtype == model.dtype else result.astype(model.dtype)
