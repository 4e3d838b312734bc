"""Checks that an ONNX model is well formed, so that converters need not."""

import functools
from typing import Any

from onnx import ModelProto, NodeProto
from onnx.defs import OpSchema

from graphdsl.errors import ArgumentError

_NEED_NOT_BE_TEXT = {
    "doc_string",
    "metadata_props",
    "producer_name",
    "producer_version",
    "value_info",
}


def check_against(schema: OpSchema, node: NodeProto) -> None:
    """Check a node's numbers of inputs and outputs, and its attributes, against its schema."""
    for what, count, least, most in (
        ("inputs", len(node.input), schema.min_input, schema.max_input),
        ("outputs", len(node.output), schema.min_output, schema.max_output),
    ):
        if not least <= count <= most:
            bound = f"at least {least}" if count < least else f"at most {most}"
            raise ArgumentError(f"it has {count} {what}, but must have {bound}")
    for formal_input, name in zip(schema.inputs, node.input, strict=False):
        if not name and formal_input.option == OpSchema.FormalParameterOption.Single:
            raise ArgumentError(f"the input {formal_input.name!r} is missing")
    given = {attribute.name: attribute for attribute in node.attribute}
    formals: dict[str, Any] = schema.attributes
    # Ignoring one would give a wrong answer, as with `axes` left over from an older version.
    if unknown := [name for name in given if name not in formals and not name.startswith("__")]:
        raise ArgumentError(f"version {schema.since_version} has no attribute {unknown[0]!r}")
    for name, formal in formals.items():
        if name not in given and formal.required:
            raise ArgumentError(f"the attribute {name!r} is missing")
        if name in given and given[name].type != int(formal.type):
            raise ArgumentError(f"the attribute {name!r} must be of type {formal.type.name}")


def expect_text(model: ModelProto) -> None:
    """Check that the model's strings are UTF-8. Protobuf gives bytes for one that is not."""
    pending: list[Any] = [model]
    while pending:
        message = pending.pop()
        for name, is_message in _fields(message.DESCRIPTOR):
            value = getattr(message, name)
            if not is_message:
                for text in [value] if isinstance(value, str | bytes) else value:
                    if isinstance(text, bytes):
                        raise ArgumentError(f"the ONNX model is damaged: {text[:80]!r} is not text")
            elif not hasattr(value, "DESCRIPTOR"):
                pending.extend(value)
            elif message.HasField(name):
                pending.append(value)


@functools.cache
def _fields(descriptor: Any) -> list[tuple[str, bool]]:
    """Return the name of each field that may hold text, and whether it is a message.

    `ListFields` would be simpler, but would copy the weights.
    """
    return [
        (x.name, x.type == x.TYPE_MESSAGE)
        for x in descriptor.fields
        if x.type in (x.TYPE_STRING, x.TYPE_MESSAGE) and x.name not in _NEED_NOT_BE_TEXT
    ]
