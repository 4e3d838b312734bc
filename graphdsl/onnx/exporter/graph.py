"""Builds an ONNX graph node by node, for the writers."""

from __future__ import annotations

import contextlib
import functools
import itertools
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field, replace
from typing import Any

import numpy as np
import onnx
from onnx import helper, numpy_helper, shape_inference

from graphdsl.ir import index
from graphdsl.ir.index import Index, Shape, Symbolic
from graphdsl.ir.tensor import FLOAT32, INT64, Array, DType, is_bfloat16

OPSET = 21
"""What a model declares, unless it needs an operator that came later."""
_DEEPEST = 30
_GIVEN_BFLOAT16 = {"Concat", "Gather", "Identity", "Reshape", "Shape", "Slice", "Transpose"}
_GIVEN_BFLOAT16 |= {"BitCast", "Cast", "QuantizeLinear"}
"""Nodes that move bfloat16, or depend on its bits. For others, engines have few kernels in it."""


class Inexpressible(Exception):
    """ONNX has no form for an operator as it was called. The message says why."""


def _arithmetic(kind: str, *, reflected: bool = False) -> Callable[[Value, Any], Value]:
    def method(self: Value, other: Any) -> Value:
        other = self.graph.number(other, self.dtype)
        return self.graph.emit(kind, *((other, self) if reflected else (self, other)))

    return method


@dataclass(frozen=True)
class Value:
    """A tensor in a graph. Arithmetic on it writes nodes, in the type of the value."""

    graph: OnnxGraph
    name: str
    dtype: DType
    shape: Shape = field(default=())
    """Known only for an operator's own operands, and for what `reshape` gives."""

    __add__, __sub__ = _arithmetic("Add"), _arithmetic("Sub")
    __mul__, __truediv__ = _arithmetic("Mul"), _arithmetic("Div")
    __radd__, __rsub__ = _arithmetic("Add", reflected=True), _arithmetic("Sub", reflected=True)
    __rmul__, __rtruediv__ = _arithmetic("Mul", reflected=True), _arithmetic("Div", reflected=True)
    __lt__, __gt__ = _arithmetic("Less"), _arithmetic("Greater")

    @property
    def rank(self) -> int:
        return len(self.shape)

    def apply(self, kind: str, *others: Value | None, **attributes: Any) -> Value:
        """Emit a node of the ONNX operator `kind` on this value and `others`."""
        return self.graph.emit(kind, self, *others, **attributes)

    def astype(self, dtype: DType) -> Value:
        if dtype == self.dtype:
            return self
        return replace(self.apply("Cast", to=element_type(dtype)), shape=self.shape)

    def reshape(self, shape: Iterable[Index]) -> Value:
        sizes = tuple(shape)
        if sum(isinstance(x, Symbolic) for x in sizes) == 1 and 0 not in sizes:
            # Engines optimise a constant target better than one that is computed.
            target = self.graph.sizes(x if isinstance(x, int) else -1 for x in sizes)
            return replace(self.apply("Reshape", target), shape=sizes)
        return replace(self.apply("Reshape", self.graph.sizes(sizes), allowzero=1), shape=sizes)

    def fit(self, shape: Iterable[Index]) -> Value:
        """Reshape a value whose shape is known, but emit nothing if it has that shape already."""
        sizes = tuple(shape)
        return self if sizes == self.shape else self.reshape(sizes)

    def expand(self, shape: Iterable[Index]) -> Value:
        sizes = tuple(shape)
        return replace(self.apply("Expand", self.graph.sizes(sizes)), shape=sizes)


class OnnxGraph:
    """The nodes and initializers written so far. New values avoid the `reserved` names."""

    def __init__(self, reserved: Iterable[str]) -> None:
        self.nodes: list[onnx.NodeProto] = []
        self.initializers: list[onnx.TensorProto] = []
        self.inputs: list[Value] = []
        self.opset = OPSET
        self.stem = "value"
        """New values are named after this."""
        self._taken = set(reserved)
        self._sizes: dict[Index, Value] = {}
        self._measured: list[Value] = []
        self._depth = 0

    def fresh_name(self, wanted: str) -> str:
        candidates = itertools.chain([wanted], (f"{wanted}/{i}" for i in itertools.count(1)))
        name = next(x for x in candidates if x not in self._taken)
        self._taken.add(name)
        return name

    def emit(self, kind: str, *inputs: Value | None, **attributes: Any) -> Value:
        return self.emit_several(1, kind, *inputs, **attributes)[0]

    def emit_several(
        self, count: int, kind: str, *inputs: Value | None, **attributes: Any
    ) -> list[Value]:
        """Emit a node with `count` outputs. Attributes that are None keep their defaults."""
        schema = self._schema(kind)
        if kind not in _GIVEN_BFLOAT16 or any(x and x.dtype == FLOAT32 for x in inputs):
            inputs = tuple(x and x.astype(_arithmetic_type(x.dtype)) for x in inputs)
        given = [x for x in inputs if x]
        names = [x.name if x else "" for x in inputs]
        while names and not names[-1]:
            names.pop()
        outputs = [self.fresh_name(f"{self.stem}/{kind}") for _ in range(count)]
        node = helper.make_node(kind, names, outputs, outputs[0], **attributes)
        known = {x.name: helper.make_tensor_type_proto(element_type(x.dtype), None) for x in given}
        try:
            types = shape_inference.infer_node_outputs(schema, node, known)
        except (onnx.checker.ValidationError, shape_inference.InferenceError):
            found = " and ".join(dict.fromkeys(str(x.dtype) for x in given))
            raise Inexpressible(f"ONNX's {kind} does not take {found}") from None
        self.nodes.append(node)
        dtypes = (helper.tensor_dtype_to_np_dtype(types[x].tensor_type.elem_type) for x in outputs)
        return [Value(self, name, dtype) for name, dtype in zip(outputs, dtypes, strict=True)]

    def emit_control(
        self, kind: str, inputs: Sequence[Value | None], types: Sequence[DType], **subgraphs: Any
    ) -> list[Value]:
        """Emit a node that has subgraphs, and whose outputs have these types."""
        names = [x.name if x else "" for x in inputs]
        outputs = [self.fresh_name(f"{self.stem}/{kind}") for _ in types]
        self.nodes.append(helper.make_node(kind, names, outputs, outputs[0], **subgraphs))
        return [Value(self, name, dtype) for name, dtype in zip(outputs, types, strict=True)]

    @contextlib.contextmanager
    def subgraph(self) -> Iterator[list[onnx.NodeProto]]:
        """Within the block, put nodes in a new list. Initializers still go in the main graph."""
        if self._depth == _DEEPEST:
            raise Inexpressible(f"protobuf cannot hold subgraphs that are over {_DEEPEST} deep")
        before = self.nodes, self._sizes, self._measured, self.stem
        self._depth += 1
        self.nodes, self._sizes, self._measured = [], dict(self._sizes), list(self._measured)
        try:
            yield self.nodes
        finally:
            self.nodes, self._sizes, self._measured, self.stem = before
            self._depth -= 1

    def define(self, symbol: index.Symbol, value: Value) -> None:
        """Give a size from data the value of an int64 that has one element."""
        self._sizes[symbol] = value.reshape([1])

    def measure(self, values: Iterable[Value]) -> None:
        """Let later nodes take sizes from data from the shapes of these values."""
        self._measured += values

    def store(self, array: Array, name: str | None = None) -> Value:
        """Add an array as an initializer."""
        name = self.fresh_name(name or f"{self.stem}/constant")
        self.initializers.append(numpy_helper.from_array(array, name))
        return Value(self, name, array.dtype, array.shape)

    def number(self, number: Value | Symbolic | float, dtype: DType) -> Value:
        """Return a value, a symbolic size or a plain number as a value of this type."""
        if isinstance(number, Symbolic):
            number = self.size(number).reshape(())
        if isinstance(number, Value):
            return number.astype(dtype)
        with np.errstate(over="ignore"):
            return self.store(np.array(number).astype(_arithmetic_type(dtype)))

    def sizes(self, sizes: Iterable[Index]) -> Value:
        """Return sizes as an int64 vector, which is computed at run time if any is symbolic."""
        listed = list(sizes)
        if all(isinstance(x, int) for x in listed):
            return self.store(np.array(listed, INT64))
        return self.emit("Concat", *map(self.size, listed), axis=0)

    def size(self, size: Index) -> Value:
        """Return a size as an int64 vector of one element. Symbols come from shapes."""
        if size not in self._sizes:
            self._sizes[size] = self._compute(size)
        return self._sizes[size]

    def _compute(self, size: Index) -> Value:
        if isinstance(size, int):
            return self.sizes([size])
        for value in self._measured if not isinstance(size, index.Symbol) else ():
            if size in value.shape:  # Its symbols may be in no shape by themselves.
                return value.apply("Shape", start=(axis := value.shape.index(size)), end=axis + 1)
        operands = [self.size(x) for x in size.operands]
        match size:
            case index.Symbol():
                return self._read(size)
            case index.Sum():
                scaled = zip(operands, size.terms, strict=True)
                terms = [x if scale == 1 else x * scale for x, (_, scale) in scaled]
                total = functools.reduce(Value.__add__, terms)
                return total + size.constant if size.constant else total
            case index.Product() | index.Extent():
                return functools.reduce(Value.__mul__, operands)
            case index.Quotient():
                # Div rounds towards zero, so it must be left nothing to round.
                return (operands[0] - self.emit("Mod", *operands)) / operands[1]
        kinds = {index.Remainder: "Mod", index.Minimum: "Min", index.Maximum: "Max"}
        return self.emit(kinds[type(size)], *operands)

    def _read(self, symbol: index.Symbol) -> Value:
        """Solve for a symbol from an axis of size `a * symbol + b`."""
        for input in (*self.inputs, *self._measured):
            for axis, size in enumerate(input.shape):
                terms, offset = index.split_terms(size)
                if list(terms) == [symbol]:
                    found = input.apply("Shape", start=axis, end=axis + 1)
                    return found if size is symbol else (found - offset) / terms[symbol]
        raise Inexpressible(f"no input gives the size {symbol}")

    def _schema(self, kind: str) -> onnx.defs.OpSchema:
        """Find an operator's schema, and raise the model's opset to the first that has it."""
        for opset in range(self.opset, onnx.defs.onnx_opset_version() + 1):
            if onnx.defs.has(kind, opset):
                self.opset = opset
                return onnx.defs.get_schema(kind, opset)
        raise Inexpressible(f"onnx {onnx.__version__} is too old to have {kind}")


def _arithmetic_type(dtype: DType) -> DType:
    return FLOAT32 if is_bfloat16(dtype) else dtype


def element_type(dtype: DType) -> int:
    return helper.np_dtype_to_tensor_dtype(dtype)
