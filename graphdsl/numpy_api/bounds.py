"""Integer expressions as arguments that may be negative, which a size from data may not be.

Wherever a size is wanted, `as_size` takes such an expression as it is. For the other arguments, the
sign is dealt with in the graph, and only what is not negative becomes a size.
"""

from collections.abc import Callable
from typing import Any

from graphdsl.graph.arguments import as_size
from graphdsl.ir.index import Index
from graphdsl.ir.tensor import INT64, UINT64
from graphdsl.numpy_api.operands import as_type
from graphdsl.ops import library as ops
from graphdsl.ops.core.expression import Expression, one_integer, scope_of, tensor_of
from graphdsl.ops.core.subscripts import as_step


def as_offset(value: Any, what: str) -> Index:
    """Like `as_size`, for a shift or a diagonal. An expression is the difference of two sizes."""
    if not isinstance(value, Expression):
        return as_size(value, what)
    above = _size(value, what, "above", lambda x: ops.maximum(x, 0))
    return above - _size(value, what, "below", lambda x: ops.maximum(-x, 0))


def with_sizes(item: slice, size: Index) -> slice:
    """Return a slice of an axis of `size`, in which each bound that was an expression is a size."""
    is_forward = item.step is None or as_step(item.step) > 0

    def distance(bound: Expression) -> Expression:
        """Return how many elements come before the bound, in the slice's direction."""
        place = ops.where(bound < 0, bound + size, bound)
        return ops.clip(place if is_forward else size - 1 - ops.maximum(place, -1), 0, size)

    def converted(bound: Any) -> Any:
        if not isinstance(bound, Expression):
            return bound
        found = _size(bound, "a slice's bound", (size, is_forward), distance)
        return found if is_forward else -1 - found

    return slice(converted(item.start), converted(item.stop), item.step)


def _size(
    value: Expression, what: str, use: Any, formula: Callable[[Expression], Expression]
) -> Index:
    """Return a formula of `value`, as an int64, as a size. Each `use` of it gives one symbol."""

    def make() -> Index:
        signed = ops.minimum(value, 2**63 - 1) if value.dtype == UINT64 else value
        return ops.size_from(formula(as_type(signed, INT64)))

    return scope_of(value).graph.once((use, tensor_of(one_integer(value, what))), make)
