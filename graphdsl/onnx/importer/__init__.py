"""`from_onnx` and `include_onnx`. Importing this module does not import `onnx`."""

from collections.abc import Mapping, Sequence
from os import PathLike
from typing import TYPE_CHECKING, Any, TypeAlias, Union

from graphdsl.builder import GraphBuilder
from graphdsl.garbage import collecting_rarely
from graphdsl.limits import reporting_exhaustion
from graphdsl.ops.core.expression import Expression
from graphdsl.ops.core.operator import declared_in
from graphdsl.runtime.device import Device

if TYPE_CHECKING:
    from onnx import ModelProto

ModelSource: TypeAlias = Union[str, PathLike[str], bytes, "ModelProto"]


def from_onnx(
    source: ModelSource,
    device: Device | str | None = None,
    *,
    shapes: Mapping[str, Sequence[Any]] | None = None,
    values: Mapping[str, Any] | None = None,
    state: Mapping[str, str] | None = None,
) -> GraphBuilder:
    """A builder that holds an ONNX model, given as a path, bytes or a `ModelProto`.

    `shapes` overrides the declared shapes of inputs, with integers and names of symbols. `values`
    turns inputs into constants, which those that name an axis must be. Float initializers become
    weights under their own names, and `builder.tensor` finds any of the model's values by name.

    `state` maps inputs to outputs. Each such input becomes a state, which its output updates.
    """
    from graphdsl.onnx.importer.model import import_model

    with reporting_exhaustion("import the ONNX model"), declared_in(source), collecting_rarely():
        return import_model(source, GraphBuilder(device), shapes, values, state=state)


def include_onnx(
    source: ModelSource,
    inputs: Mapping[str, Expression | Any],
    prefix: str = "",
) -> dict[str, Expression]:
    """Apply an ONNX model to expressions of a builder, and give its outputs by name, unmarked.

    An input may also be given an array, which fixes it. `prefix` goes before the names of the
    model's weights and values. If the model is refused, the builder is left as it was.
    """
    from graphdsl.onnx.importer.model import include_model

    with reporting_exhaustion("import the ONNX model"), declared_in(source), collecting_rarely():
        return include_model(source, inputs, prefix)
