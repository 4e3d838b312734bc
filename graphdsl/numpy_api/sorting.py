"""NumPy's sorting functions. Every `kind` gives the stable order, which suits them all."""

from typing import Any

from graphdsl.graph.arguments import as_choice
from graphdsl.numpy_api.dispatch import implements
from graphdsl.numpy_api.operands import along
from graphdsl.ops import library as ops
from graphdsl.ops.core.expression import Expression

_KINDS = ("quicksort", "mergesort", "heapsort", "stable")


@implements("sort")
def _sort(
    a: Expression, axis: Any = -1, kind: Any = None, order: None = None, *, stable: Any = None
) -> Expression:
    _expect_kind(kind)
    return ops.sort(*along(a, axis))


@implements("argsort")
def _argsort(
    a: Expression, axis: Any = -1, kind: Any = None, order: None = None, *, stable: Any = None
) -> Expression:
    _expect_kind(kind)
    return ops.argsort(*along(a if a.ndim else a.ravel(), axis))


def _expect_kind(kind: Any) -> None:
    if kind is not None:
        as_choice(kind, _KINDS, "kind")
