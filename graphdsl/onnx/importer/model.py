"""Imports a whole ONNX model: declares or binds its inputs, converts it, and gives its outputs."""

import re
from collections.abc import Container, Iterable, Mapping
from typing import Any

import onnx
from onnx import GraphProto, ModelProto, ValueInfoProto

from graphdsl.builder import GraphBuilder, builder_of
from graphdsl.errors import (
    ArgumentError,
    ArgumentTypeError,
    GraphDSLError,
    ShapeError,
    UnsupportedError,
)
from graphdsl.graph.arguments import as_array, as_declared_shape, as_mapping
from graphdsl.ir.tensor import Array, DType
from graphdsl.onnx.importer.frame import REFUSED, Frame
from graphdsl.onnx.importer.functions import versions
from graphdsl.onnx.importer.reading import NIBBLES, as_bytes, holding_type, is_nibbles, read_model
from graphdsl.onnx.importer.topological_sort import in_order
from graphdsl.onnx.importer.translation import Translation
from graphdsl.onnx.importer.upgrading import upgraded
from graphdsl.onnx.scopes import marked_scope
from graphdsl.ops import library as dml
from graphdsl.ops.core.expression import Expression, scope_of, tensor_of

# Exporters write these where they have no name, so two of them need not be one size.
_PLACEHOLDER = re.compile(r"|none|null|\?+|\*|-?\d+|unk|unknown|dynamic|dynamicdimension.*", re.I)


def import_model(
    source: Any,
    builder: GraphBuilder,
    shapes: Any,
    values: Any,
    weight_names: Container[str] | None = None,
    state: Any = None,
) -> GraphBuilder:
    model, origin = read_model(source)
    model = upgraded(model)
    frame = _open(model, Translation(model, origin, builder, "", weight_names))
    shapes, values = _by_input(shapes, "shapes", model), _by_input(values, "values", model)
    symbols, ties = _Symbols(model.graph, shapes), _checked_ties(state, values, model)
    stored = initializer_names(model.graph) - ties.keys()
    for info in model.graph.input:
        if info.name in stored and info.name not in shapes and info.name not in values:
            continue
        value: Any
        try:
            if info.name in values:
                value = _fixed(info, values[info.name], frame.translation)
            else:
                dtype = _input_type(info)
                shape = shapes[info.name] if info.name in shapes else symbols.shape_of(info)
                with frame.translation.graph.naming("", (), marked_scope(info)):
                    if info.name in ties:
                        initial = _default_of(info, model.graph, frame.translation)
                        value = builder.state(info.name, shape, dtype, initial=initial)
                    else:
                        value = builder.input(info.name, shape, dtype)
        except UnsupportedError as error:
            value = REFUSED
            frame.translation.refuse(f"the input {info.name!r}", error)
        frame.values[info.name] = value
    outputs = _translate(model.graph, frame)
    for name, output in ties.items():
        try:
            builder.update(name, outputs[output])
        except ShapeError as error:
            raise ShapeError(f"{error}, so give it one with shapes= if it should grow") from None
    for name in [x for x in outputs if x not in ties.values()]:
        builder.output(name, outputs[name])
    return builder


def include_model(source: Any, inputs: Any, prefix: Any) -> dict[str, Expression]:
    model, origin = read_model(source)
    model = upgraded(model)
    inputs = _by_input(inputs, "inputs", model)
    if not isinstance(prefix, str):
        raise ArgumentTypeError(f"prefix must be a string, not {prefix!r}")
    if missing := [x.name for x in run_time_inputs(model.graph) if x.name not in inputs]:
        raise ArgumentError(f"there is no expression for the model's inputs {missing}")
    expressions = [x for x in inputs.values() if isinstance(x, Expression)]
    if not expressions:
        raise ArgumentTypeError("one of the inputs must be an Expression, which gives the builder")
    translation = Translation(model, origin, builder_of(expressions[0]), prefix)
    frame = _open(model, translation)
    with translation.graph.transaction():
        for info in (x for x in model.graph.input if x.name in inputs):
            value = inputs[info.name]
            if not isinstance(value, Expression):
                value = _fixed(info, value, translation)
            elif tensor_of(value, scope_of(expressions[0])).dtype != (dtype := _input_type(info)):
                raise ArgumentTypeError(
                    f"the model's input {info.name!r} is {dtype}, but was given {value!r}; "
                    f"try .astype('{dtype}')"
                )
            frame.values[info.name] = value
        return _translate(model.graph, frame)


def initializer_names(graph: GraphProto) -> set[str]:
    return {x.name for x in graph.initializer} | {x.values.name for x in graph.sparse_initializer}


def run_time_inputs(graph: GraphProto) -> list[ValueInfoProto]:
    """Return the inputs that need data. Old files also list their initializers as inputs."""
    stored = initializer_names(graph)
    return [info for info in graph.input if info.name not in stored]


def _open(model: ModelProto, translation: Translation) -> Frame:
    """Return the frame of the model's main graph, after checking its opset."""
    opsets, newest = versions(model.opset_import), onnx.defs.onnx_opset_version()
    if opsets.get("", newest) > newest:
        raise UnsupportedError(
            f"the model uses opset {opsets['']}, but the installed onnx knows only up to {newest}"
        )
    return Frame(translation, opsets)


def _translate(graph: GraphProto, frame: Frame) -> dict[str, Expression]:
    """Convert the main graph, whose inputs are in `frame`. Raise every refusal as one error."""
    translation = frame.translation
    for info in graph.input:
        if isinstance(given := frame.values.get(info.name), Expression):
            translation.batches.note(info, given)
            if info.type.tensor_type.elem_type in NIBBLES:
                frame.values[info.name] = translation.as_nibbles(dml.identity(given))
    frame.declare_initializers(graph)
    frame.run(in_order(graph.node, frame.values))
    outputs = {}
    for name in (info.name for info in graph.output):
        try:
            outputs[name] = frame.look_up(name)
            if outputs[name] is not REFUSED and not isinstance(outputs[name], Expression):
                raise UnsupportedError("only a tensor can be an input or an output")
        except GraphDSLError as error:
            translation.refuse(f"the output {name!r}", error)
    translation.raise_refusals()
    for name, value in frame.values.items():
        if isinstance(value, Expression):
            translation.graph.alias(translation.prefix + name, tensor_of(value))
    return outputs


def _by_input(given: Any, what: str, model: ModelProto) -> Mapping[str, Any]:
    """Check that an argument is a dict whose keys are the names of inputs."""
    values = {} if given is None else as_mapping(given, what)
    declared = {info.name for info in model.graph.input}
    if unknown := [name for name in values if name not in declared]:
        names = [info.name for info in run_time_inputs(model.graph)]
        raise ArgumentError(f"{what} names {unknown}, but the model's inputs are {names}")
    return values


def _checked_ties(given: Any, values: Container[str], model: ModelProto) -> Mapping[str, str]:
    """Check that `state=` is a dict from the names of inputs to those of outputs."""
    ties, outputs = _by_input(given, "state", model), [x.name for x in model.graph.output]
    if unknown := [x for x in ties.values() if not isinstance(x, str) or x not in outputs]:
        raise ArgumentError(f"state names {unknown}, but the model's outputs are {outputs}")
    if fixed := [name for name in ties if name in values]:
        raise ArgumentError(f"the inputs {fixed} are named in both state and values")
    return ties


def _default_of(info: ValueInfoProto, graph: GraphProto, translation: Translation) -> Array | None:
    """Return the array that the file gives an input for want of another, if there is one."""
    found = (x for x in graph.initializer if x.name == info.name)
    return next((as_bytes(x) if is_nibbles(x) else x for x in map(translation.read, found)), None)


def _input_type(info: ValueInfoProto) -> DType:
    if not info.type.HasField("tensor_type"):
        raise UnsupportedError("only a tensor can be an input or an output")
    return holding_type(info.type.tensor_type.elem_type)


def _fixed(info: ValueInfoProto, value: Any, translation: Translation) -> Expression:
    """Declare a value that the user gave for an input as a constant."""
    array = as_array(value, f"the value of {info.name!r}", _input_type(info))
    with translation.graph.naming(translation.prefix + info.name, translation.names):
        return translation.constant(array)


class _Symbols:
    """Gives the dimensions of a model's inputs names that are identifiers."""

    def __init__(self, graph: GraphProto, shapes: Mapping[str, Any]) -> None:
        self._sizes: dict[str, Any] = {}
        self._taken = {x for info in graph.input for x in _names(info) if x.isidentifier()}
        for info in (x for x in graph.input if x.name in shapes):
            shape = as_declared_shape(shapes[info.name], f"the shape of {info.name!r}")
            self._taken.update(map(str, shape))
            if len(shape) == len(info.type.tensor_type.shape.dim):
                # What an override makes of a named dimension holds for the other inputs too.
                self._sizes.update(zip(_names(info), shape, strict=True))

    def shape_of(self, info: ValueInfoProto) -> list[Any]:
        if not info.type.tensor_type.HasField("shape"):
            raise UnsupportedError("it has no declared shape; give it one with shapes=")
        shape = []
        for axis, dimension in enumerate(info.type.tensor_type.shape.dim):
            name = dimension.dim_param
            if dimension.HasField("dim_value") and dimension.dim_value >= 0:
                shape.append(dimension.dim_value)
            elif _PLACEHOLDER.fullmatch(name):
                shape.append(self._fresh(f"{info.name}_{axis}"))
            else:
                if name not in self._sizes:
                    self._sizes[name] = name if name.isidentifier() else self._fresh(name)
                shape.append(self._sizes[name])
        return shape

    def _fresh(self, text: str) -> str:
        name = re.sub(r"\W+", "_", text, flags=re.ASCII)
        while not name.isidentifier() or name in self._taken:
            name = f"_{name}"
        self._taken.add(name)
        return name


def _names(info: ValueInfoProto) -> Iterable[str]:
    return (dimension.dim_param for dimension in info.type.tensor_type.shape.dim)
