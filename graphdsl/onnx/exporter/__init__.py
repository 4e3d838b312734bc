"""Writing a builder's graph as ONNX. The `onnx` package is imported only when that is asked for."""

from __future__ import annotations

from typing import TYPE_CHECKING

from graphdsl.builder import GraphBuilder
from graphdsl.errors import ArgumentTypeError

if TYPE_CHECKING:
    from onnx import ModelProto


def to_onnx(builder: GraphBuilder) -> ModelProto:
    """An ONNX model of the builder's marked outputs, with its weights and symbolic sizes.

    A state `keys` becomes the input `keys` and the output `keys.next`.
    One error names every operator that ONNX cannot express.
    """
    if not isinstance(builder, GraphBuilder):
        raise ArgumentTypeError(f"to_onnx takes a GraphBuilder, not {type(builder).__name__}")
    from graphdsl.onnx.exporter.model import Exporter

    return Exporter(builder).export()
