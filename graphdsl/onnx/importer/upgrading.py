"""Brings a model from before opset 7 up to it, with onnx's own version converter."""

import re

from onnx import ModelProto, helper, shape_inference
from onnx.version_converter import convert_version

from graphdsl.errors import UnsupportedError
from graphdsl.onnx.importer import functions, validation

OLDEST_OPSET = 7
_HIDDEN = "graphdsl.hidden"
"""A domain for the nodes that the converter must pass over."""


def has_old_rules(op_type: str, version: int) -> bool:
    """Whether an operator's definition in this opset was replaced by the oldest that is read."""
    own, oldest = (functions.find_schema(op_type, "", x) for x in (version, OLDEST_OPSET))
    return bool(own and oldest and own.since_version < oldest.since_version)


def upgraded(model: ModelProto) -> ModelProto:
    """Return the model itself, or a copy in opset 7 if one of its nodes needs that."""
    version = functions.versions(model.opset_import).get("", OLDEST_OPSET)
    if version >= OLDEST_OPSET:
        return model
    nodes = [x for x in model.graph.node if not functions.domain_of(x)]
    if not any(has_old_rules(x.op_type, version) for x in nodes):
        return model
    validation.expect_text(model)
    try:
        for node in nodes:  # The converter is native code, which trusts these.
            if schema := functions.find_schema(node.op_type, "", version):
                validation.check_against(schema, node)
        # Opset 6 has the shape inference that the last step needs.
        result: ModelProto = convert_version(_pinned(model), OLDEST_OPSET - 1)
        result = convert_version(
            _with_broadcasts_hidden(_with_trailing_operands(result)), OLDEST_OPSET
        )
    # Each of its checks raises another type, and they share no base.
    except Exception as error:
        reason = re.sub(r"(?s).*failed: ", "", str(error)).strip()[:200]
        raise UnsupportedError(
            f"the model's opset {version} cannot be converted to {OLDEST_OPSET}: {reason}"
        ) from None
    for node in (x for x in result.graph.node if x.domain == _HIDDEN):
        node.domain = ""
    declared = {info.name: info for info in model.graph.input}
    for info in (x for x in result.graph.input if x.name in declared):
        info.CopyFrom(declared[info.name])
    return result


def _pinned(model: ModelProto) -> ModelProto:
    """Return a copy in which each open size is 1. The converter needs numbers, but uses ranks."""
    copy = ModelProto()
    copy.CopyFrom(model)
    del copy.graph.value_info[:]
    for info in copy.graph.output:
        info.type.tensor_type.ClearField("shape")
    for size in (x for info in copy.graph.input for x in info.type.tensor_type.shape.dim):
        size.dim_value = max(size.dim_value, 1)
    return copy


def _with_broadcasts_hidden(model: ModelProto) -> ModelProto:
    """Upgrade the nodes that broadcast, which the converter would check against pinned sizes."""
    model.opset_import.append(helper.make_opsetid(_HIDDEN, 1))
    for node in (x for x in model.graph.node if not functions.domain_of(x)):
        schema = functions.find_schema(node.op_type, "", OLDEST_OPSET - 1)
        if node.op_type == "PRelu" or (schema and "broadcast" in schema.attributes):
            node.domain = _HIDDEN
            for attribute in [x for x in node.attribute if x.name in ("broadcast", "axis")]:
                node.attribute.remove(attribute)
    return model


def _with_trailing_operands(model: ModelProto) -> ModelProto:
    """Give an operand that broadcasts from an `axis` the further axes that NumPy's rule needs.

    The converter adds too many, and leaves a slope of `PRelu` that lies along the channels alone.
    """
    graph = (model := shape_inference.infer_shapes(model)).graph
    types = {x.name: x.type.tensor_type for x in (*graph.input, *graph.value_info, *graph.output)}
    ranks = {name: len(x.shape.dim) for name, x in types.items() if x.HasField("shape")}
    ranks |= {x.name: len(x.dims) for x in graph.initializer}
    for place, node in reversed(list(enumerate(graph.node))):
        attributes = {x.name: x for x in node.attribute}
        if node.op_type == "PRelu" and ranks.get(node.input[1]) == 1:
            axis = 1
        elif attributes.keys() >= {"broadcast", "axis"}:
            axis = attributes["axis"].i
            node.attribute.remove(attributes["axis"])
        else:
            continue
        if not ranks.keys() >= set(node.input):
            raise UnsupportedError(f"the ranks of the inputs of {node.output[0]!r} are not known")
        whole, own = (ranks[name] for name in node.input)
        if axes := list(range(own, whole - axis % max(whole, 1))):
            given, node.input[1] = node.input[1], f"{node.output[0]}/broadcast"
            graph.node.insert(
                place, helper.make_node("Unsqueeze", [given], node.input[1:], axes=axes)
            )
    return model
