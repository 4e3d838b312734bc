"""Which function converts each ONNX operator."""

import functools
import importlib
import pkgutil
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias, TypeVar

from onnx.defs import OpSchema
from onnx.helper import make_attribute

from graphdsl.onnx.importer.node import Node

Converter: TypeAlias = Callable[[Node], Any]
C = TypeVar("C", bound=Converter)

_FAMILIES = "graphdsl.onnx.importer.converters"
_CONVERTERS: dict[str, Converter] = {}
_SCHEMAS: dict[str, OpSchema] = {}

MICROSOFT = "com.microsoft"
"""The domain of ONNX Runtime's own operators."""
_OPTIONS = {"?": "Optional", "*": "Variadic"}


def converter(*op_types: str) -> Callable[[C], C]:
    """Register a function from a `Node` to its result, or to a tuple of its results.

    It serves every version of these operators of the default domain. A result that the node does
    not ask for may be None or left off the end. A list is one result: an ONNX sequence.
    """

    def register(function: C) -> C:
        for op_type in op_types:
            assert op_type not in _CONVERTERS, f"{op_type} has two converters"
            _CONVERTERS[op_type] = function
        return function

    return register


def microsoft(
    op_type: str,
    inputs: str,
    outputs: str = "output",
    *,
    domain: str = MICROSOFT,
    **attributes: Any,
) -> Callable[[C], C]:
    """Register a converter for one of ONNX Runtime's operators, with the schema that onnx lacks.

    `inputs` and `outputs` name them in order, with `?` after an optional one and `*` after a list.
    An attribute is given as its default, or as its `OpSchema.AttrType` if it has none.
    """

    def formal(name: str) -> OpSchema.FormalParameter:
        option = getattr(OpSchema.FormalParameterOption, _OPTIONS.get(name[-1], "Single"))
        return OpSchema.FormalParameter(name.rstrip("?*"), "T", param_option=option)

    def attribute(name: str, given: Any) -> OpSchema.Attribute:
        if isinstance(given, OpSchema.AttrType):
            return OpSchema.Attribute(name, given, required=False)
        return OpSchema.Attribute(name, make_attribute(name, given))

    key = f"{domain}.{op_type}".removeprefix(".")
    _SCHEMAS[key] = OpSchema(
        op_type,
        domain,
        1,
        inputs=[formal(name) for name in inputs.split()],
        outputs=[formal(name) for name in outputs.split()],
        type_constraints=[("T", [], "")],
        attributes=[attribute(*item) for item in attributes.items()],
    )
    return converter(key)


def declared_schema(name: str) -> OpSchema | None:
    """Return the schema that a converter has declared, by the operator's domain and name."""
    return _SCHEMAS.get(name) if name in converters() else None


@functools.cache
def converters() -> Mapping[str, Converter]:
    """Every converter, by its operator's name, which follows the domain if there is one."""
    for module in pkgutil.iter_modules(importlib.import_module(_FAMILIES).__path__):
        importlib.import_module(f"{_FAMILIES}.{module.name}")
    return _CONVERTERS
