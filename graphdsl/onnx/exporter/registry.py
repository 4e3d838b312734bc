"""The table of writers. A writer emits the ONNX nodes for one kind of operator."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, TypeAlias, TypeVar

from graphdsl.ir.index import Shape, Symbol
from graphdsl.ir.tensor import DType
from graphdsl.onnx.exporter.graph import OnnxGraph, Value


@dataclass(frozen=True)
class Result:
    """What a writer must produce: the shape and type of its operator's first result."""

    graph: OnnxGraph
    shape: Shape
    dtype: DType
    sizes: Sequence[Symbol] = ()
    """Its sizes from data. Any that no result has as an axis must be given to `graph.define`."""


Writer: TypeAlias = Callable[..., Value | Sequence[Value]]
"""Takes a `Result`, then its operator's arguments by name with every default filled in.

The exporter applies any `fused_activation`, and casts each result to the operator's type.
"""

WRITERS: dict[str, Writer] = {}

F = TypeVar("F", bound=Callable[..., Any])


def writer(function: F) -> F:
    """Register a function as the writer of the operator that has its name."""
    WRITERS[function.__name__] = function
    return function
